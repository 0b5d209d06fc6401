"""`follow` on the miniature project: each status, and what it says of the cause."""

import os
import shutil
from pathlib import Path

import pytest
from editing import each_kill

from buildtool.workflows.steps import trial

ROW, LIBRARY, SERVER = "/* after each row */", "src/llama.c", "server/main.c"
FLIP = "((uint32_t *)row)[1] ^= "


def files():
    return {path: path.read_bytes() for path in (*Path().glob("patches/*"), *Path().glob("recipe.*"))}


@pytest.fixture
def fails(cli):
    """Runs `follow --write`, which must fail and leave every file alone."""

    def call(code, status, *words):
        before = files()
        answer = cli("follow", "--write", "--no-compare", *words).exits(code)
        assert (answer["status"], answer["written"], files()) == (status, [], before)
        return answer

    return call


def test_nothing_new_compiles_nothing(cli, recipe, upstream, patches, fresh_home):
    patches.harmless()
    recipe()
    before = files()
    for words in ((), ("--onto", "main", "--write"), ("--onto", upstream.first[:9])):
        answer = cli("follow", *words).exits(0)
        assert (answer["status"], answer["commit"], answer["dropped"]) == ("current", upstream.first, [])
    assert files() == before
    assert [name for name in ("builds", "workspaces", "fixtures") if any(fresh_home.glob(f"{name}/*"))] == []


@pytest.mark.compile
def test_a_move_drops_what_upstream_took_and_says_what_upstream_changed(cli, recipe, upstream, patches):
    taken, kept = patches.write("taken", "notes", "text\n", new=True), patches.harmless()
    for number in (1, 2):
        upstream.pull(number, upstream.first, [{f"pull-{number}": "first\n"}])
    recipe({"commit": upstream.first, "merge": [{"pr": 1}, {"pr": 2}]}, bench={"max_slowdown": "5%"})
    cli("lock").exits(0)
    upstream.pull(2, upstream.first, [{"pull-2": "second\n"}])
    upstream.commit({"pull-1": "first\n", "notes": "text\n"}, "Squash (#1)")
    upstream.edit(LIBRARY, "row[best] = 4.05f", "row[best] = 4.06f")
    tip = upstream.edit(SERVER, "cost = 1", "cost = 2")
    before = files()

    answer = cli("follow").exits(0)
    assert (answer["status"], answer["commit"], answer["commits"]) == ("ready", tip, 3)
    assert (answer["dropped"], files()) == (["PR 1", taken], before)
    assert [pull["status"] for pull in answer["pulls"]] == ["merged", "updated"]
    assert (answer["parity"]["verdict"], answer["gate"]["status"]) == ("identical", "held")
    (change,) = answer["upstream"]
    assert (change["bits"], change["decode"]["verdict"], change["decode"]["delta"]) == (
        "differs",
        "slower",
        -0.5,
    )
    assert "PR 1 has merged" in answer.said

    assert cli("follow", "--write", "--no-compare").exits(0)["written"]
    assert os.listdir("patches") == [kept]
    checked = cli("patch", "check", "--locked").exits(0)
    assert (checked["commit"], [each["commit"] for each in checked["merges"]]) == (
        tip,
        [upstream.git("rev-parse", "refs/pull/2/head").strip()],
    )
    assert cli("build").exits(0)["builds"][0]["cached"]  # so it is the build that was verified
    assert cli("follow").exits(0)["status"] == "current"


@pytest.mark.compile
def test_upstream_left_the_bits_and_the_speed_alone(cli, recipe, upstream):
    recipe()
    upstream.edit(LIBRARY, ROW, 'if (getenv("never")) abort();')
    (change,) = cli("follow").exits(0)["upstream"]
    assert (change["bits"], change["decode"]["verdict"]) == ("identical", "not separated")


@pytest.mark.compile
def test_a_conflict(fails, recipe, upstream, patches):
    patches.write("other", "notes", "text\n", new=True)
    name = patches.harmless()
    recipe()
    good, bad = upstream.idle(), upstream.edit(LIBRARY, ROW, "/* gone */", "Remove the marker")
    upstream.idle()
    answer = fails(4, "conflict")
    assert (answer["culprit"], answer["last_good"], answer["first_bad"]) == (name, good, bad)
    assert "Remove the marker" in answer.said and "patch rebase" in answer.error
    quick = fails(4, "conflict", "--no-blame")
    assert (quick["culprit"], quick["last_good"]) == (name, None)


@pytest.mark.compile
def test_an_upstream_whose_history_begins_at_the_pin(fails, recipe, upstream, patches, fresh_home):
    patches.harmless()
    recipe()
    (upstream.path / ".git/shallow").write_text(f"{upstream.first}\n")
    upstream.idle()
    upstream.edit(LIBRARY, ROW, "/* gone */")
    assert fails(4, "conflict", "--no-blame")["commits"] == 2


@pytest.mark.compile
def test_a_pull_request_that_no_longer_merges(fails, recipe, upstream):
    upstream.pull(7, upstream.first, [{"notes": "theirs\n"}])
    recipe({"commit": upstream.first, "merge": [{"pr": 7}]})
    upstream.commit({"notes": "ours\n"})
    answer = fails(4, "conflict", "--no-blame")
    assert answer["culprit"] == "PR 7" and "notes" in answer.error


def test_a_branch_with_no_lock_that_has_left_the_series_behind(fails, recipe, upstream, patches):
    name = patches.harmless()
    recipe({"branch": "main"})
    upstream.edit(LIBRARY, ROW, "/* gone */")
    answer = fails(4, "conflict")
    assert answer["culprit"] == name and "buildtool lock" in answer.said


@pytest.mark.compile
def test_a_patch_that_no_longer_compiles_behind_one_that_differs(fails, recipe, upstream, patches):
    patches.write("before", "before", "text\n", new=True)
    name = patches.after_each_row("knob", f"{FLIP}KNOB;")
    patches.write("after", "after", "text\n", new=True)
    recipe()
    differs = upstream.knob("#define KNOB 1")
    upstream.knob("#define RENAMED 1")
    answer = fails(5, "build-failed")
    assert (answer["culprit"], answer["last_good"], answer["first_bad"]) == (name, upstream.first, differs)
    assert "KNOB" in answer.error


@pytest.mark.compile
def test_other_bits_after_a_commit_that_does_not_build(fails, recipe, upstream, patches):
    name = patches.after_each_row("knob", f"{FLIP}KNOB;")
    recipe()
    upstream.commit({"src/broken.c": "not C"})
    good, bad = upstream.commit({"src/broken.c": None}), upstream.knob("#define KNOB 1")
    answer = fails(7, "differs")
    assert (answer["culprit"], answer["last_good"], answer["first_bad"]) == (name, good, bad)


@pytest.mark.compile
def test_upstream_itself_stops_loading(fails, recipe, upstream, patches):
    patches.harmless()
    recipe()
    upstream.edit(SERVER, "/* before loading */", 'fputs("error loading model\\n", stderr); return 1;')
    answer = fails(6, "build-failed")
    assert (answer["culprit"], answer["last_good"]) == (None, upstream.first)
    assert "without any patch too" in answer.said


@pytest.mark.compile
def test_a_tree_that_compiles_only_with_a_fix(cli, fails, recipe, upstream, patches):
    upstream.first = upstream.edit(LIBRARY, "<math.h>", "<maths.h>")
    fix = patches.folder / patches.replace("fix", LIBRARY, "<maths.h>", "<math.h>")
    fix.write_text(f"Subject: Fix\n\nBuild-Fix: a typo\n---\n{fix.read_text()}")
    name = patches.after_each_row("knob", f"{FLIP}KNOB;")
    recipe()
    upstream.edit(LIBRARY, "row[best] = 4.05f", "row[best] = 4.06f")
    assert cli("follow", "--write").exits(0)["upstream"][0]["bits"] == "differs"
    upstream.knob("#define RENAMED 0")
    assert fails(5, "build-failed")["culprit"] == name


@pytest.mark.compile
def test_a_patch_whose_code_no_longer_runs(fails, recipe, upstream, patches):
    name = patches.insert("loading", SERVER, "/* before loading */", 'if (getenv("never")) abort();')
    recipe()
    text = upstream.read(SERVER).replace("int main(", "int unused(")
    copy = upstream.read(SERVER).partition("int main(")[2].replace("/* before loading */", "")
    upstream.commit({SERVER: text + '#include "moved.h"\n', "server/moved.h": f"int main({copy}"})
    assert fails(8, "inconclusive", "--no-blame")["culprit"] == name


@pytest.mark.compile
def test_a_patch_that_has_become_slow(fails, recipe, upstream, patches):
    name = patches.insert("knob", SERVER, "/* before each request */", "cost += KNOB;")
    patches.write("after", "after", "text\n", new=True)
    recipe(bench={"max_slowdown": "5%"})
    upstream.knob("#define KNOB 1")
    answer = fails(10, "slower")
    assert (answer["gate"]["status"], answer["culprit"], answer["last_good"]) == (
        "failed",
        name,
        upstream.first,
    )


@pytest.mark.compile
def test_a_gate_that_noise_leaves_undecided(fails, recipe, upstream, patches):
    patches.insert("noise", SERVER, "/* before each request */", upstream.by_turns(0.5, 2))
    recipe(bench={"max_slowdown": "5%"})
    upstream.idle()
    answer = fails(8, "inconclusive")
    assert (answer["gate"]["status"], answer["culprit"], answer["last_good"]) == ("undecided", None, None)


def test_a_full_disk_is_not_laid_to_upstream(cli, recipe, upstream, monkeypatch):
    recipe()
    upstream.commit({"unseen": str(upstream.path)})
    full = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    assert "status" not in cli("follow").exits(5).data


@pytest.mark.compile
def test_an_edit_during_the_trial_is_kept(cli, recipe, upstream, monkeypatch):
    path, check_speed = recipe(), trial.check_speed
    edited = path.read_text() + "# mine\n"
    monkeypatch.setattr(
        trial, "check_speed", lambda inputs: (path.write_text(edited), check_speed(inputs))[1]
    )
    upstream.idle()
    assert cli("follow", "--write", "--no-compare").exits(2).error_id == "recipe-edited-during-follow"
    assert path.read_text() == edited


@pytest.mark.compile
def test_a_kill_at_each_change_to_the_users_files(cli, recipe, upstream, patches, home, tmp_path):
    patches.write("taken", "notes", "text\n", new=True)
    patches.harmless()
    recipe(patches=["patches"])  # or the copy that each kill starts from would share them
    cli("lock").exits(0)
    upstream.commit({"notes": "text\n"})
    tip, before = upstream.edit(LIBRARY, "row[best] = 4.05f", "row[best] = 4.06f"), files()
    for _ in each_kill(tmp_path, home, "follow", "--write", "--no-compare"):
        assert cli("patch", "check", "--locked").exits(0)["commit"] == upstream.first
        assert files() == before
    assert cli("patch", "check", "--locked").exits(0)["commit"] == tip


def test_what_cannot_be_followed(cli, recipe, upstream):
    recipe()
    assert cli("follow", "--onto", "a b").exits(2).error_id == "ref-name-invalid"
    assert "has no refs/heads/nowhere" in cli("follow", "--onto", "nowhere").exits(3).error
    recipe({"commit": upstream.idle()})
    cli("patch", "check").exits(0)
    upstream.git("reset", "-q", "--hard", upstream.first)
    upstream.commit({"elsewhere": ""})
    assert cli("follow").exits(2).error_id == "pin-not-on-upstream"
    shutil.rmtree(upstream.path)
    assert cli("follow").exits(3).error_id == "git-remote-unreachable"  # and not `current`
    recipe({"archive": "source.tar.gz", "sha256": "0" * 64})
    assert cli("follow").exits(2).error_id == "source-has-no-repo"


@pytest.mark.compile
@pytest.mark.parametrize(
    ("marker", "code", "case", "is_patched"),
    [
        ("/* before each request */", "if (length > 1700) abort();", "depth", False),
        ("/* before each request */", "if (length > 1700) abort();", "depth", True),
        ("/* before reusing a prefix */", "kept = 0;", "second turn", False),
    ],
)
def test_a_case_that_the_new_base_has_lost_is_a_regression(
    recipe, upstream, patches, fails, marker, code, case, is_patched
):
    if is_patched:
        patches.harmless()
    recipe(verify={"quick": False})
    last_good = upstream.idle()
    first_bad = upstream.edit(SERVER, marker, f"{code}\n{marker}")
    answer = fails(6, "regression")
    assert f"the case '{case}'" in answer.error
    assert (answer["last_good"], answer["first_bad"], answer["culprit"]) == (last_good, first_bad, None)


@pytest.mark.compile
def test_a_bit_that_upstream_changed_only_at_depth_is_reported(cli, recipe, upstream):
    recipe(verify={"quick": False})
    upstream.edit(LIBRARY, ROW, f"if (pos > 1700) {FLIP}1;")
    (change,) = cli("follow").exits(0)["upstream"]
    assert (change["bits"], "'depth'" in change["reason"]) == ("differs", True)
