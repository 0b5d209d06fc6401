"""What was once seen of a build stays with it, and is said wherever it is used."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import with_flags

pytestmark = pytest.mark.compile

FLIP = "((uint32_t *)row)[1] ^= 1;"
RACE = "row[1] += getpid() % 4096 / 8192.0f;"


@pytest.fixture
def fault(patches, tmp_path_factory):
    """Plants code that runs only while the returned file exists, and only with ON set if `switched`.

    The file is the same for all tests, so that those with the same fault share its build.
    """
    switch = tmp_path_factory.getbasetemp() / "fault"

    def plant(code, *, switched=False):
        condition = f'!access("{switch}", 0)' + ' && getenv("ON")' * switched
        patches.after_each_row("fault", f"rand();\nif ({condition})\n{code}")
        switch.touch()
        return switch

    return plant


@pytest.fixture
def model(cli, tmp_path):
    """Puts a fixture at model.gguf, and gives the recipe keys that run it."""

    def put(name):
        shutil.copyfile(cli("fixture", name).exits(0)["path"], tmp_path / "model.gguf")
        return {"models": {"m": {"path": "model.gguf"}}, "profiles": {"p": {"target": "m"}}}

    return put


def test_another_file_of_the_same_name_hides_no_difference(cli, recipe, fault, model):
    switch = fault(FLIP)
    cli("verify", recipe(**model("dense")), "--no-blame").exits(7)
    switch.unlink()
    path = recipe(**model("draft"))
    assert "an earlier check saw this build differ" in cli("verify", path).exits(7).error
    refusal = cli("publish", path, "--allow-unverified").exits(9).error
    assert "on profile p, with model.gguf" in refusal
    assert cli("serve", path, "--print").exits(0)["verdict"] == "differs"
    named = Path(re.search(r"deleting (.*)\.$", refusal)[1])
    for file in named.parent.glob(named.name):
        file.unlink()
    assert cli("publish", path).exits(0)["verdict"] == "identical"


def test_a_difference_follows_the_bytes_into_archives_and_installs(cli, recipe, fault, published):
    switch = fault(FLIP, switched=True)
    archive = cli("publish", recipe()).exits(0)["artifacts"][0]["path"]
    assert "verdict" not in cli("install", archive, "--prefix", "opt").exits(0).said
    cli("verify", recipe(), "--variant", "ON=1", "--no-blame").exits(7)

    assert cli("install", archive, "--prefix", "other").exits(9).error_id == "install-failed-build"
    cli("publish", "--from", archive, "--to", "next", "--allow-unverified").exits(9)
    cli("install", published("elsewhere")["path"], "--prefix", "opt").exits(0)
    for words in (
        ("rollback", "--prefix", "opt"),
        ("install", archive, "--prefix", "other", "--force"),
        ("serve", "--prefix", "opt", "--print"),
        ("serve", "--binary", "opt/current/llama-server", "--target", "fixture:dense", "--print"),
        ("deploy", "--prefix", "opt"),
    ):
        answer = cli(*words).exits(0)
        assert answer["verdict"] == "differs"
        assert "verdict is: differs" in answer.said and "ON=1" in answer.said

    switch.unlink()
    cli("verify", recipe(), "--variant", "ON=1").exits(0)
    assert cli("deploy", "--prefix", "opt").exits(0)["verdict"] == "identical"


def test_a_build_that_was_never_verified_says_so(cli, recipe, patches, tmp_path):
    patches.harmless()
    answer = cli("serve", recipe(), "--print").exits(0)
    assert answer["verdict"] == "unverified" and "has not been compared" in answer.said
    binary = Path(cli("build", recipe())["builds"][0]["bin_dir"], "llama-server")
    cli("verify", recipe(), "--reference", binary).exits(0)  # with itself
    assert cli("serve", recipe(), "--print")["verdict"] == "unverified"
    cli("verify", recipe(), "--profile", "fixture").exits(0)
    assert "on profile fixture-draft" in cli("serve", recipe(), "--print").exits(0).said
    cli("install", cli("publish", recipe())["artifacts"][0]["path"], "--prefix", "opt").exits(0)
    assert "verdict is" not in cli("serve", recipe(), "--print").exits(0).said

    with next((tmp_path / "opt/current").glob("libllama.so.*.*")).open("ab") as library:
        library.write(b"other")
    assert cli("serve", "--prefix", "opt", "--print").exits(0)["verdict"] == "unverified"


def test_an_allowed_difference_is_published_and_served_as_one(cli, recipe, fault):
    fault(FLIP, switched=True)
    cli("verify", recipe(), "--variant", "ON=1", "--no-blame").exits(7)
    answer = cli("publish", recipe(verify={"require": "tokens"})).exits(0)
    assert (answer["verdict"], answer["artifacts"][0]["verified"]) == ("differs", True)
    shutil.rmtree(Path(cli("build", recipe())["builds"][0]["bin_dir"]).parents[2] / "evidence")
    assert "gives other bits" in cli("install", "artifacts", "--prefix", "opt").exits(0).said


def test_a_difference_from_another_reference_only_warns(cli, recipe, patches):
    patches.after_each_row("bit", FLIP)
    other = Path(cli("build", recipe())["builds"][0]["bin_dir"], "llama-server")
    shutil.rmtree(patches.folder)
    type(patches)(patches.folder).harmless()
    cli("verify", recipe(), "--reference", other, "--no-blame").exits(7)
    assert "differ from another reference" in cli("publish", recipe()).exits(0).said


@pytest.mark.parametrize(
    "words",
    [("--variant", "ON=1"), ("--target", "fixture:draft", "--env", "ON=1")],
    ids=["variant", "profile"],
)
def test_a_race_stays_until_its_own_case_passes(cli, recipe, fault, words):
    switch = fault(RACE, switched=True)
    cli("verify", recipe(), "--no-blame", *words).exits(7)
    assert "disagree with itself" in cli("publish", recipe()).exits(9).error
    assert "race" in cli("verify", recipe(), "--no-blame").exits(7).error  # it is run again
    switch.unlink()
    assert cli("verify", recipe(), "--profile", "fixture").exits(7).error_id == "build-known-to-differ"
    cli("publish", recipe()).exits(9)
    cli("verify", recipe()).exits(0)
    cli("publish", recipe()).exits(0)


def test_a_damaged_record_of_a_difference_is_no_pass(cli, recipe, fault, home):
    fault(FLIP, switched=True)
    cli("verify", recipe(), "--variant", "ON=1", "--no-blame").exits(7)
    for path in home.glob("evidence/*/difference-*"):
        path.write_text("{")
    assert "damaged" in cli("publish", recipe()).exits(9).error


def test_the_mark_of_a_race_that_the_first_release_left(cli, recipe, patches, home):
    patches.harmless()
    folder = home / "evidence" / cli("build", recipe())["builds"][0]["key"]
    folder.mkdir(parents=True)
    (folder / "command-line.race").touch()
    assert "disagree with itself on profile command-line" in cli("publish", recipe()).exits(9).error
    cli("verify", recipe()).exits(0)
    cli("publish", recipe()).exits(0)


def test_a_stored_verdict_is_not_taken_after_any_change(cli, recipe, patches, model, monkeypatch):
    def count_evidence_after_new_run():
        answer = cli("publish", recipe(**keys)).exits(0)
        assert "stored outcomes" not in answer.said
        return len(json.loads(Path(answer["artifacts"][0]["manifest"]).read_text())["evidence"])

    patches.harmless()
    keys = model("dense")
    assert count_evidence_after_new_run() == 1
    # The code holds the prompts.
    monkeypatch.setattr("buildtool.verify.storage.code_version.comparing_code_digest", lambda: "another")
    assert count_evidence_after_new_run() == 2
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(1000)))
    assert count_evidence_after_new_run() == 3
    monkeypatch.setenv("LD_LIBRARY_PATH", "/nowhere")
    assert count_evidence_after_new_run() == 4
    keys["verify"] = {"tokens": 33}
    assert count_evidence_after_new_run() == 5
    # None of those settings keeps an outcome from being stored, so each run above was due to its own change.
    assert "stored outcomes" in cli("publish", recipe(**keys)).exits(0).said
    # Another model makes another release, which has its own evidence.
    model("draft")
    assert count_evidence_after_new_run() == 1


def test_equalling_another_faulty_binary_hides_no_difference(cli, recipe, fault, patches):
    fault(FLIP)
    faulty = Path(cli("build", recipe()).exits(0)["builds"][0]["bin_dir"], "llama-server")
    patches.harmless()
    cli("verify", recipe(), "--no-blame").exits(7)
    cli("verify", recipe(), "--reference", faulty).exits(0)
    assert cli("serve", recipe(), "--print").exits(0)["verdict"] == "differs"


def test_every_command_gives_a_known_difference_the_same_verdict(cli, recipe, fault, tmp_path):
    fault(FLIP, switched=True)
    path = recipe(bench={"rounds": 1, "tokens": 4})
    cli("verify", path, "--variant", "ON=1", "--no-blame").exits(7)

    verified = cli("verify", path, "--profile", "fixture-draft", "--save", "report.json").exits(7)
    assert verified["profile_verdicts"] == {"fixture": "differs", "fixture-draft": "identical"}
    key = cli("build", path)["builds"][0]["key"]
    verdicts = [
        verified["verdict"],
        json.loads((tmp_path / "report.json").read_text())["verdict"],
        cli("bench", path, "--profile", "fixture-draft", "--against", "none").exits(7)["parity"]["verdict"],
        next(build["verdict"] for build in cli("list")["builds"] if build["key"] == key),
        cli("serve", path, "--print")["verdict"],
        cli("publish", path).exits(9)["verdict"],
    ]
    assert verdicts == ["differs"] * 6


def test_a_quick_plan_is_named_wherever_its_verdict_is_shown(cli, recipe, patches, tmp_path):
    patches.harmless()
    path = recipe(verify={"quick": False})
    verified = cli("verify", path, "--quick", "--save", "report.md").exits(0)
    key = cli("build", path)["builds"][0]["key"]
    published = cli("publish", path, "--quick").exits(0)
    (entry,) = json.loads((tmp_path / "artifacts/index.json").read_text())["builds"]
    assert (entry["planned"], entry["completed"]) == (verified["planned"], verified["completed"]) == (2, 2)
    for shown in (
        verified.said.splitlines()[-2],
        (tmp_path / "report.md").read_text(),
        next(build["reached"] for build in cli("list")["builds"] if build["key"] == key),
        cli("serve", path, "--print").exits(0).said,
        published["artifacts"][0]["reached"],
        entry["reached"],
        cli("install", "artifacts", "--prefix", "opt").exits(0).said,
        cli("deploy", "--prefix", "opt").exits(0).said,
    ):
        assert "2 of 2 cases of a quick plan" in shown


def test_a_changed_profile_is_not_shown_as_verified(cli, recipe, patches, tmp_path):
    def verdicts(*words):
        commands = (
            ("serve", path, "--print"),
            ("serve", "--prefix", "opt", "--print"),
            ("deploy", "--prefix", "opt", "--force"),
        )
        return {cli(*command, *words).exits(0)["verdict"] for command in commands}

    patches.harmless()
    path = recipe(**with_flags("-c 1024 -ub 64"))
    cli("install", cli("publish", path).exits(0)["artifacts"][0]["path"], "--prefix", "opt").exits(0)
    assert verdicts() == {"identical"}
    machine = (
        "--env",
        "CUDA_VISIBLE_DEVICES=1",
        "--",
        "--api-key",
        "k",
        "--port",
        9,
        "--alias",
        "a",
        "-c",
        1024,
    )
    assert verdicts(*machine) == {"identical"}
    for change in (
        ("--", "-ub", 32),
        ("--env", "A=1"),
        ("--target", "fixture:dense", "--", "-c", 1024, "-ub", 64),
    ):
        assert verdicts(*change) == {"unverified"}

    added = with_flags("-c 1024 -ub 64")
    added["profiles"]["later"] = {"target": "small", "args": "-ub 16"}
    answer = cli("deploy", recipe("added", **added), "--prefix", "opt", "--profile", "later", "--force")
    assert (answer["verdict"], "on profile later" in answer.said) == ("unverified", True)

    cli("verify", path, "--", "-ub", 32).exits(0)
    assert verdicts("--", "-ub", 32) == {"identical"}
