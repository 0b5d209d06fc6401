"""`tune` on the miniature server, patched so that its flags decide whether it works."""

import shlex
from pathlib import Path

import pytest

from buildtool.bench import timed_server
from buildtool.recipe import loading, profile_writer
from buildtool.recipe.schema import Model

LOAD = ("--depth", 600, "--tokens", 4, "--raw", "--rounds", 3, "--sweep", "ub=16,32,64,128")
# 32 is the fastest that works. 64 loads, and dies only in a long prompt. 128 doesn't load.
LOADING = """for (int i = 1; i + 1 < argc; i++) if (!strcmp(argv[i], "-ub")) setenv("UB", argv[i + 1], 1);
if (atoi(getenv("UB")) == 128)
return 1;"""
SERVING = """if (length > 500 && atoi(getenv("UB")) == 64)
abort();"""
PROFILES = """\
models:
  main: {fixture: dense}  # the model
profiles:
  # as deployed
  qwen3.8:
    target: main
    args: -c 2048 -ub 16 -ctk q8_0
    keys_checked_by: llama-swap
"""


@pytest.fixture
def path(recipe, patches):
    patches.insert("loading", "server/main.c", "/* before loading */", LOADING)
    patches.insert("serving", "server/main.c", "/* before each request */", SERVING)
    path = recipe()
    path.write_text(f"# mine\n{path.read_text()}{PROFILES}")
    return path


@pytest.fixture
def starts(monkeypatch):
    names, start = [], timed_server.start
    monkeypatch.setattr(timed_server, "start", lambda arm, *rest: names.append(arm.name) or start(arm, *rest))
    return names


@pytest.fixture
def steady_clock(monkeypatch):
    """Makes a trial's score 200 ms with the profile's own micro-batch, and else 50 ms, however busy the machine is."""
    start = timed_server.start
    micro_batches = []

    def noting_start(arm, *rest):
        micro_batches.append(arm.profile.flags.value("-ub"))
        return start(arm, *rest)

    monkeypatch.setattr(timed_server, "start", noting_start)
    monkeypatch.setattr(
        timed_server, "wall_seconds", lambda replies: 0.2 if micro_batches[-1] == "16" else 0.05
    )


@pytest.mark.compile
def test_failures_are_results_and_the_winner_is_confirmed_written_and_compared(cli, path, steady_clock):
    before = path.read_text()
    answer = cli("tune", path, *LOAD, "--write", quiet=True).exits(0)
    assert [(each["name"], each["status"]) for each in answer["trials"]] == [
        ("the profile", "measured"),
        ("ub=32", "measured"),
        ("ub=64", "failed"),
        ("ub=128", "failed"),
    ]
    assert answer["best"]["args"] == ["-c", "2048", "-ctk", "q8_0", "-ub", "32"]
    confirmation = answer["confirmation"]
    assert (answer["verdict"], confirmation["against"], confirmation["change"]["delta"]) == (
        "faster",
        "the profile",
        3,
    )
    assert path.read_text().startswith(before)
    written = loading.load_recipe(path).recipe.profiles[answer["written"]]
    assert (list(written.args), written.keys_checked_by) == (answer["best"]["args"], "llama-swap")
    assert answer["serve_command"] == f"buildtool deploy {path} --profile qwen3.8-tuned --now"
    assert answer.said.splitlines()[-2:] == [f"  {answer['serve_command']}", answer["summary"]]
    assert "ub=64" not in answer.said

    _, *hinted_words = shlex.split(answer.said.splitlines()[-4])
    measured = cli(*hinted_words, "--rounds", 1, "--raw", "--no-verify", "--fresh-only").exits(0)
    (group,) = measured["groups"]
    assert {"arm": "candidate", "against": "profile qwen3.8", "kind": "profile"} in group["pairs"]
    assert group["arms"][-1]["args"] == ["-c", "2048", "-ub", "16", "-ctk", "q8_0"]
    assert "the profile qwen3.8" in measured["summary"]


@pytest.mark.compile
def test_it_stops_at_the_budget_and_carries_on(cli, path, steady_clock, starts):
    before = path.read_text()
    cut_short = cli("tune", path, *LOAD, "--budget", 0, "--write").exits(0)
    assert (cut_short["finished"], cut_short["verdict"], path.read_text()) == (False, "unknown", before)
    assert starts == ["the profile"]
    assert cli("tune", path, *LOAD).exits(0)["finished"]
    paired_rounds = ["ub=32", "the profile", "the profile", "ub=32", "ub=32", "the profile"]
    assert starts == ["the profile", "ub=32", "ub=64", "ub=128", *paired_rounds]
    assert cli("tune", path, *LOAD, "--write").exits(0)["written"] == "qwen3.8-tuned"
    assert len(starts) == 10
    cli("tune", path, *LOAD, "--budget", 0).exits(0)
    assert len(starts) == 11
    assert cli("tune", path, *LOAD[:-1], "ub=16").exits(0)["verdict"] == "unchanged"
    assert len(starts) == 11


@pytest.mark.compile
def test_nothing_serves(cli, path):
    answer = cli("tune", path, *LOAD[:-1], "ub=64", "--write", "--", "-ub", "64").exits(6)
    assert (answer["best"], "tuned" in path.read_text()) == (None, False)
    # The server crashed, so more VRAM would not help.
    assert (answer["trials"][-1]["log"] in answer.said, "--vram" in answer.said) == (True, False)
    assert "1,024 tokens of context" in cli("tune", path, "--depth", "1k", "--", "-np", "2").exits(2).error


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("--vram", "24"), "as in 24G"),
        (("--vram", "lots"), "not a size"),
        (("--depth", "1k,2k"), "one depth"),
        (("upstream", "--write"), "extends: upstream"),
        (("--profile", "a", "--profile", "b"), "one profile"),
    ],
)
def test_bad_input(cli, words, said):
    assert said in cli("tune", *words).exits(2).error


@pytest.mark.parametrize(
    "profiles",
    [
        "profiles:\n  p:\n    target: m\n    expect: &e {log: a}  # one\n    args: ARGS\n"
        "  q:\n    target: m\n    expect: *e\n# two\nbench: {rounds: 2}",
        "profiles:\r\n    p:  # one\r\n        target: m\r\n        args: >-\r\n            ARGS\r\n\r\n# two\r\n",
        "profiles: {  # one\n  p: {target: m, args: 'ARGS'},  # two\n}\n",
    ],
)
def test_a_new_profile_keeps_the_comments_and_the_spellings(profiles, monkeypatch):
    monkeypatch.setenv("KEY", "s3cret-value")
    args = "--api-key ${KEY} --chat-template-file t.jinja -ub 1"
    path = Path("r.yaml").absolute()
    path.write_text(f"extends: upstream\nmodels: {{m: {{fixture: dense}}}}\n{profiles.replace('ARGS', args)}")
    file = loading.load_recipe(path)
    own = file.recipe.profiles["p"]
    tuned = own.model_copy(
        update={"draft": "d", "args": own.flags.without("-ub").with_added(["-r", "a # b"]).args}
    )
    assert profile_writer.add_tuned_profile(file, "p", tuned, {"d": Model(fixture="draft")}) == "p-tuned"
    assert loading.load_recipe(path).recipe.profiles == file.recipe.profiles | {"p-tuned": tuned}
    text = path.read_text()
    assert [text.count(part) for part in ("# one", "# two", "${KEY}", " t.jinja", "s3cret")] == [
        1,
        1,
        2,
        2,
        0,
    ]
    assert profile_writer.add_tuned_profile(file, "p", tuned, {}) == "p-tuned"
    assert profile_writer.add_tuned_profile(file, "p", own, {}) == "p-tuned-2"
