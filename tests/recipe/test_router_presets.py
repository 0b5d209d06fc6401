import pytest

from buildtool.errors import UsageError
from buildtool.recipe import router_presets
from buildtool.recipe.serverflags import ServerFlags


@pytest.fixture
def models(tmp_path):
    def list_models(presets="", args="", files=(), env=None):
        folder = tmp_path / "models"
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        (tmp_path / "models.ini").write_bytes(presets.encode())
        sources = ["--models-dir", str(folder), "--models-preset", str(tmp_path / "models.ini")]
        flags = ServerFlags.parse([*sources, *args.split()], env)
        return {model.name: model for model in router_presets.list_router_models(flags)}

    return list_models


def test_a_folder_has_single_files_and_subfolders_with_companions(models, tmp_path):
    companions = ["v/mmproj-f16.gguf", "v/dflash-v.gguf", "mmproj-stray.gguf", "notes.txt", "empty/a.txt"]
    listed = models(files=["a.gguf", "v/m-00001-of-00002.gguf", "v/m-00002-of-00002.gguf", *companions])
    assert list(listed) == ["a", "v"]
    named_files = {named.option.name: named.path.name for named in listed["v"].flags.named_paths}
    assert named_files == {
        "--model": "m-00001-of-00002.gguf",
        "--mmproj": "mmproj-f16.gguf",
        "--spec-draft-model": "dflash-v.gguf",
    }


def test_the_routers_flags_overrule_a_section_which_overrules_the_shared_one_and_the_variables(models):
    presets = (
        "version = 1\r\n[*]\r\nc = 1\r\nub = 1\r\nb = 1 ; why\r\n[a]\r\nLLAMA_ARG_CTX_SIZE = 2\r\nub = 2\r\n"
    )
    env = {"LLAMA_ARG_BATCH": "0", "OTHER": "kept"}
    listed = models(presets, "-ub 3 --models-max 1", ["a.gguf"], env)
    assert list(listed) == ["a"]
    flags = listed["a"].flags
    assert [flags.number(flag) for flag in ("-b", "-c", "-ub", "--models-max")] == [1, 2, 3, None]
    assert flags.env["OTHER"] == "kept"


@pytest.mark.parametrize(
    ("lines", "args"),
    [
        ("jinja = true", ("--jinja",)),
        ("jinja = off", ("--no-jinja",)),
        ("no-jinja = false", ("--jinja",)),
        ("nkvo = 0", ("--kv-offload",)),
        ("embeddings = 1\nembedding = false", ()),
        ("flag-of-a-fork = true\nload-on-startup = true", ("--flag-of-a-fork",)),
    ],
)
def test_a_switch_is_turned_on_or_off_by_its_value(models, lines, args):
    assert models(f"[a]\n{lines}")["a"].flags.args == args


def test_a_model_to_download_or_with_a_relative_path_is_not_on_this_machine(models):
    listed = models("[a]\nm = /a.gguf\n[b]\nm = b.gguf\n[c]\nhf = o/n\n[d]\nm = /a.gguf\nlora = l.gguf\n")
    assert [name for name, model in listed.items() if model.is_on_this_machine] == ["a"]


def test_a_line_that_the_router_refuses_is_named(models):
    with pytest.raises(UsageError, match=r"models\.ini:2:") as error:
        models("[a]\njinja\n")
    assert error.value.id == "router-preset-unreadable"


def test_a_server_that_is_given_a_model_is_no_router():
    assert router_presets.is_router(ServerFlags.parse(env={"LLAMA_ARG_MODELS_DIR": "/m"}))
    assert not router_presets.is_router(ServerFlags.parse(["--models-dir", "/m", "-m", "a.gguf"]))
