import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from support import CHECKOUT

from buildtool.errors import UsageError
from buildtool.recipe import cuda_arch, loading, recipe_paths

TYPED = """\
source:
  commit: 1234e56
build:
  arch: 8.6
  cuda_toolkit: 12.10
  cuda_graphs: off
  cmake: {A: ON, B: off, C: 010}
models:
  m: {path: ~/é.gguf}
profiles:
  p:
    target: m
    args: [-fa, on, -c 4096, --temp, 0.70]
    env: {X: 1}
"""
SOURCE = "source: {branch: main}\n"


def read(text, name="r.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return loading.load_recipe(name).recipe


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_values_are_read_as_the_person_meant(encoding):
    recipe = read(TYPED.replace("\n", "\r\n").encode(encoding))
    assert recipe.source.commit == "1234e56"
    assert (recipe.build.cuda_toolkit, recipe.build.cuda_graphs) == ("12.10", False)
    assert recipe.build.cmake == {"A": "ON", "B": "off", "C": "010"}
    assert recipe.models["m"].path == Path.home() / "é.gguf"
    assert recipe.profiles["p"].args == ("-fa", "on", "-c", "4096", "--temp", "0.70")
    assert recipe.profiles["p"].env == {"X": "1"}


def test_extends_merges_maps_replaces_lists_and_keeps_each_files_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELS", "/models")
    (tmp_path / "base").mkdir()
    (tmp_path / "base/chat.jinja").touch()
    base = """
    source: {repo: clone, commit: abcdef1}
    patches: [a.patch]
    build: {arch: [86, 89], cmake: {A: 1, B: 1, C: 1}}
    models: {m: {fixture: dense}}
    profiles: {p: {target: m, args: "--chat-template-file chat.jinja \\\\\\n -c 9"}}
    """
    read(base, "base/base.yaml")
    recipe = read("""
    extends: base/base.yaml
    source: {pr: 5}
    build: {arch: [120], cmake: {B: 2, C: null}}
    models: {m: {path: "${MODELS}/m.gguf"}}
    """)
    assert (recipe.source.repo, recipe.source.commit, recipe.source.pr) == (
        str(tmp_path / "base/clone"),
        None,
        5,
    )
    assert recipe.patches == (tmp_path / "base/a.patch",)
    assert (recipe.build.arch, recipe.build.cmake) == (("120",), {"A": "1", "B": "2"})
    assert recipe.models["m"].path == Path("/models/m.gguf")
    assert recipe.profiles["p"].args == ("--chat-template-file", str(tmp_path / "base/chat.jinja"), "-c", "9")


def test_shipped_names():
    assert [folder.name for folder in read("extends: fastfork").patches] == [
        "fastfork",
        "fastdraft",
        "fastprompt",
    ]
    assert read(f"{SOURCE}patches: [fastfork]").patches == (recipe_paths.SHIPPED / "patches/fastfork",)
    assert loading.load_recipe(None).name == "fastfork"


@pytest.mark.parametrize(
    ("text", "error_id", "words"),
    [
        (
            f"{SOURCE}build:\n  cuda_grahps: on",
            "unknown-key",
            "r.yaml:3: unknown key 'build.cuda_grahps'. Did you mean 'cuda_graphs'?",
        ),
        ("sorce: {branch: main}", "unknown-key", "Did you mean 'source'?"),
        (
            f"{SOURCE}profiles: {{p: {{target: m, expect: {{loder: {{}}}}}}}}",
            "unknown-key",
            "Did you mean 'loader'?",
        ),
        ("source: {branch: x, mirrors: [{pypy: x}]}", "unknown-key", "Did you mean 'pypi'?"),
        (
            f"{SOURCE}patches: []\npatches: []",
            "yaml-duplicate-key",
            "r.yaml:3: 'patches' is given twice (first on line 2)",
        ),
        ("source:\n\tbranch: main", "yaml-tab", "r.yaml:2: "),
        ("extends: r.yaml", "extends-cycle", "r.yaml -> r.yaml"),
        ("extends: nothing", "recipe-not-found", "r.yaml:1: No recipe 'nothing'"),
        (f"schema: 2\n{SOURCE}", "unsupported-recipe-schema", "r.yaml:1: "),
        ("", "yaml-empty", "r.yaml"),
        ("patches: []", "missing-key", "'source'"),
        ("source: {repo: x}", "invalid-value", "commit, tag, branch or pr"),
        ("source: {tag: a, branch: b}", "invalid-value", "can't be combined"),
        ("source: {branch: --upload-pack=x}", "invalid-value", "not a valid git ref name"),
        ("source: {branch: x, repo: 'ext::sh -c x'}", "invalid-value", "not a git URL or a path"),
        (f"{SOURCE}build: {{arch: 130}}", "invalid-value", "looks like a toolkit version"),
        (f"{SOURCE}profiles: {{p: {{target: m}}}}", "profile-model-not-defined", "'m'"),
        (f"{SOURCE}profiles: {{p: {{target: m, args: -x 'a}}}}", "unclosed-quote-in-args", "r.yaml:2: "),
        (f"{SOURCE}patches: ['${{NOT_SET}}/a']", "variable-not-set", "r.yaml:2: ${NOT_SET}"),
        ("a: &a [*a]", "yaml-too-large", "r.yaml"),
        ("a: " + "[" * 5000, "yaml-too-large", "r.yaml"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_placed_and_explained(cli, text, error_id, words):
    Path("r.yaml").write_text(text)
    refusal = cli("plan", "r.yaml").exits(2)
    assert refusal.error_id == error_id
    assert words in refusal.error


def test_the_json_schema_takes_what_the_loader_does_and_is_up_to_date(cli):
    schema = cli("schema").exits(0).data
    assert schema == json.loads((CHECKOUT / "docs/recipe.schema.json").read_text())
    validator = jsonschema.Draft202012Validator(schema)
    example = (CHECKOUT / "docs/recipes.md").read_text().split("```yaml")[1].split("```")[0]
    for text in (TYPED, example, *(path.read_text() for path in recipe_paths.SHIPPED.glob("recipes/*.yaml"))):
        validator.validate(yaml.safe_load(text))
    for wrong in ({"sorce": {}}, {"build": {"cpu": "fast"}}, {"profiles": {"p": {"targte": "m"}}}):
        assert not validator.is_valid(wrong)


@pytest.mark.parametrize(
    ("given", "builds"),
    [
        *((name, "86") for name in ("8.6", "sm_86", "SM86", "86-real", "3090", "RTX 3080 Ti", "86,86")),
        *((name, "120") for name in ("120a", "12.0", "RTX 5080")),
        *((name, "86 120") for name in ("86;120", "86, 120", "86 120")),
        ("120+86,cpu", "86+120 cpu"),
        ("sm_90a 120f+86", "90a 86+120f"),
        ("NVIDIA A100-SXM4-80GB, NVIDIA H100 80GB HBM3, Tesla V100-PCIE-32GB, NVIDIA GB10", "80 90 70 121"),
        ("Quadro RTX 6000, RTX A6000, NVIDIA RTX 6000 Ada Generation", "75 86 89"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition, Jetson AGX Orin", "120 87"),
        ("GeForce RTX 2050, rtx4070tisuper, NVIDIA TITAN RTX, GTX 1080 Ti, GTX 970", "86 89 75 61 52"),
        (
            "NVIDIA GeForce RTX 4090 Laptop GPU, RTX 5090 D, NVIDIA A10G, GB300, GH200 480GB",
            "89 120 86 103 90",
        ),
    ],
)
def test_arch_spellings(given, builds):
    assert " ".join(map(str, cuda_arch.choose_arches([given]))) == builds


def test_native_needs_a_gpu(no_gpu):
    with pytest.raises(UsageError, match="needs an NVIDIA GPU"):
        cuda_arch.choose_arches(["native"])


def test_which_cards_an_arch_runs_on():
    assert [sm for sm in cuda_arch.KNOWN_SMS if cuda_arch.Arch((86, 120)).runs_on(sm)] == [
        86,
        87,
        88,
        89,
        120,
    ]


@pytest.mark.parametrize(
    ("name", "cards"), [("100", [100, 101, 103, 107]), ("100a", [100]), ("120f", [120, 121])]
)
def test_which_cards_a_suffix_runs_on(name, cards):
    assert [sm for sm in cuda_arch.KNOWN_SMS if cuda_arch.parse_arch(name).runs_on(sm)] == cards


@pytest.mark.parametrize("name", ["86a", "90f", "90+90a"])
def test_suffixes_that_nvcc_would_refuse(name):
    with pytest.raises(UsageError):
        cuda_arch.choose_arches([name])
