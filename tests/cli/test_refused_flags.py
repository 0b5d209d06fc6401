"""A flag that a server would refuse is named before the build, and one that it has refused is explained."""

from types import SimpleNamespace

import pytest
from support import Repo, write_recipe

from buildtool.recipe import retired_flags
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import failure_cause

# The shapes in which upstream declares its flags.
PARSER = """
add({"-c", "--ctx-size"}, "N", "the context");
add({"-fa", "--flash-attn"}, "[on|off|auto]", "attention");
add({"--load-mode"}, "MODE", "loading").set_env("LLAMA_ARG_LOAD_MODE");
add({"--spec-type"}, "TYPES", "drafting"); add({"--spec-draft-n-max"}, "N", "length");
if (arg == "--draft-params") {}
add({"--old", "--older"}, "N",
    "the argument has been removed. use --new");
kinds = {{"draft-simple", 1}, {"ngram-mod", 2}};
"""


@pytest.fixture
def recipe_with(tmp_path, no_gpu):
    repo = Repo(tmp_path / "tree")
    source = {"repo": repo.path, "commit": repo.commit({"common/arg.cpp": PARSER})}

    def write(args, **env):
        profiles = {"p": {"target": "m", "args": args, "env": env}}
        models = {"m": {"fixture": "tiny"}}
        return write_recipe(
            tmp_path / "r.yaml", source=source, build={"arch": "cpu"}, models=models, profiles=profiles
        )

    return write


@pytest.mark.compile
@pytest.mark.parametrize(("command", "code"), [("plan", 6), ("doctor", 5), ("smoke", 6)])
def test_all_refused_flags_are_named_before_a_build(cli, recipe_with, fresh_home, command, code):
    args = (
        "-c 9 --no-mmap --mlock -ctr f16 --older 1 -fa --jinja --spec-type draft-dflash --ngl 9 --api-key k"
    )
    refusal = cli(command, recipe_with(args)).exits(code)
    for words in (
        "--no-mmap: Write --load-mode none",
        "--mlock: Write --load-mode mmap+mlock",
        "-ctr: Remove it",
        "--older: It was removed: use --new",
        "Write -fa on",
        "--jinja: The source is too old",
        "b10f9ca58",
        "--ngl: Correct it",
    ):
        assert words in refusal.error or (command == "smoke" and words in refusal.said)
    assert "--api-key" not in refusal.error and "-c:" not in refusal.error
    assert not (fresh_home / "workspaces").exists()


@pytest.mark.compile
def test_a_variable_that_is_not_read_is_only_a_warning(cli, recipe_with):
    path = recipe_with(
        "--ctx_size 9 --draft-params '-t 1' -fa on --spec-type ngram-mod",
        LLAMA_ARG_MLOCK=1,
        LLAMA_ARG_LOAD_MODE="none",
    )
    said = cli("plan", path).exits(0).said
    assert "doesn't read LLAMA_ARG_MLOCK" in said and "doesn't read LLAMA_ARG_LOAD_MODE" not in said


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("--no-mmap -c 1 --mlock", "--load-mode mlock -c 1"),
        ("--mmap -dio", "--load-mode dio"),
        ("-fa --draft-min 2 -dt 0.1", "-fa on --spec-draft-n-min 2"),
        ("--lora a --lora a", "--lora a --lora a"),
    ],
)
def test_retired_flags_are_respelled(old, new):
    flags, changes = retired_flags.respell_for_default_pin(ServerFlags.parse(old.split()))
    assert (" ".join(flags.args), bool(changes)) == (new, old != new)


def test_retired_variables_are_respelled():
    env = {"LLAMA_ARG_MLOCK": "true", "LLAMA_ARG_MMAP": "0", "LLAMA_ARG_DRAFT_MAX": "8", "GGML_A": "1"}
    flags, changes = retired_flags.respell_for_default_pin(ServerFlags.parse(env=env))
    assert (" ".join(flags.args), flags.env) == ("--load-mode mlock --spec-draft-n-max 8", {"GGML_A": "1"})
    assert changes[0].startswith("LLAMA_ARG_MLOCK means")


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("error: invalid argument: --spec-type", "too old for --spec-type draft-dflash"),
        ('error while handling argument "--spec-type": unknown speculative type: draft-dflash', "b10f9ca58"),
        ("unknown speculative decoding type without draft model\nusage: llama-server [options]", "b10f9ca58"),
        ("error: invalid argument: --fit", "too old for the flag --fit"),
        ("error: invalid argument: --no-mmap", "--load-mode none"),
        ("error: invalid argument: --ngl", "Correct the profile's args"),
    ],
)
def test_a_refusal_is_explained(log, words):
    profile = SimpleNamespace(flags=ServerFlags.parse(["--spec-type", "draft-dflash"]))
    explanation, _ = failure_cause.explain_failure(log, "exited with code 1", profile)
    assert words in f"{explanation.cause} {explanation.fix}"
