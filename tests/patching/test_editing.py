from pathlib import Path

import pytest
from editing import RECIPE, changed, files, statuses
from support import Repo, diff, write_recipe

from buildtool.recipe import loading, rewriting


def test_saving_without_a_change_changes_no_byte(cli, checkout):
    before = files()
    assert checkout.git("log", "--format=%an: %s", "base..").splitlines() == [
        "buildtool: 0002-thirty",
        "test: Say five",
    ]
    checkout.git("commit", "-q", "--amend", "--no-edit", "--date=now")
    assert set(statuses(cli("patch", "save")).values()) == {"unchanged"}
    assert files() == before


def test_a_message_that_git_would_refuse(cli, repo):
    Path("patches/0003-odd.patch").write_text("Not\0text\n" + diff("odd", None, "x\n"))
    assert Path(cli("patch", "edit").exits(0)["path"], "odd").read_text() == "x\n"


def test_an_amended_and_a_new_commit(cli, checkout):
    before = files()
    cli("lock").exits(0)
    (checkout.path / "file").write_text(changed(l5="five", l30="THIRTY"))
    checkout.git("commit", "-qa", "--amend", "--no-edit")
    checkout.commit({"new.bin": bytes(range(256))}, "Add a table")
    saved = cli("patch", "save")
    assert statuses(saved) == {
        "0001-five.patch": "unchanged",
        "0002-thirty.patch": "changed",
        "0003-add-a-table.patch": "added",
    }
    assert saved["tree"] == cli("patch", "check", "--locked").exits(0)["tree"] == checkout.tree()
    assert files()["recipe.yaml"] == before["recipe.yaml"]
    assert b"Patch-File" not in files()["0002-thirty.patch"]
    assert set(statuses(cli("patch", "save")).values()) == {"unchanged"}


@pytest.mark.compile
def test_a_new_commit_keeps_its_file_when_it_is_amended(cli, checkout):
    checkout.commit({"one": "1\n"}, "Work")
    checkout.commit({"two": "2\n"}, "Work")
    cli("patch", "save").exits(0)
    (checkout.path / "two").write_text("22\n")
    checkout.git("commit", "-qa", "--amend", "--no-edit")
    saved = cli("patch", "save")
    assert list(statuses(saved).items())[2:] == [
        ("0003-work.patch", "unchanged"),
        ("0004-work.patch", "changed"),
    ]
    assert saved["tree"] == checkout.tree()


def test_reordering_and_dropping(cli, checkout, home):
    first, second = checkout.git("rev-list", "--reverse", "base..").split()
    before = files()
    checkout.git("reset", "-q", "--hard", "base")
    checkout.git("cherry-pick", second, first)
    cli("patch", "save").exits(0)
    assert files() == before | {"series": b"0002-thirty.patch\n0001-five.patch\n"}
    checkout.git("reset", "-q", "--hard", "HEAD~")
    assert statuses(cli("patch", "save"))["0001-five.patch"] == "dropped"
    assert cli("patch", "check")["tree"] == checkout.tree()
    assert before["0001-five.patch"] in [path.read_bytes() for path in home.glob("backups/*/*")]


def test_no_work_is_ever_lost(cli, checkout):
    (checkout.path / "file").write_text("work in progress")
    assert cli("patch", "save").exits(2).error_id == "checkout-has-uncommitted-changes"
    cli("patch", "rebase", "--onto", "main").exits(2)
    cli("patch", "edit").exits(0)
    assert (checkout.path / "file").read_text() == "work in progress"
    head = checkout.commit({})
    Path("patches/0003-by-hand.patch").write_text(diff("other", None, "x\n"))
    assert cli("patch", "save").exits(2).error_id == "patches-changed-since-checkout"
    cli("patch", "edit").exits(0)
    assert checkout.git("rev-parse", "HEAD").strip() == head


def test_inherited_patches_are_copied_before_they_change(cli, repo, tmp_path):
    before, child = files(), write_recipe(tmp_path / "sub/child.yaml", extends="../recipe.yaml")
    checkout = Repo.at(Path(cli("patch", "edit", child)["path"]))
    checkout.git("commit", "-q", "--amend", "-m", "Reworded\n\nPatch-File: 0002-thirty.patch")
    cli("patch", "save", child).exits(0)
    assert files() == before
    assert loading.load_recipe(child).recipe.patches == (tmp_path / "sub/patches",)
    assert Path("sub/patches/0001-five.patch").read_bytes() == before["0001-five.patch"]
    assert b"Reworded" in Path("sub/patches/0002-thirty.patch").read_bytes()


@pytest.mark.compile
def test_a_rebase_merges_three_ways_and_drops_what_upstream_took(cli, repo):
    tip = repo.commit({"file": changed(l5="five", l32="new context")})
    answer = cli("patch", "rebase", "--onto", tip[:10])
    assert statuses(answer) == {"0002-thirty.patch": "changed", "0001-five.patch": "dropped"}
    assert Path("recipe.yaml").read_text() == RECIPE.format(commit=tip)
    repo.commit({"file": changed(l5="five", l30="thirty", l32="new context")})
    assert cli("patch", "check")["tree"] == repo.tree()
    assert not Path("recipe.edit").exists()


@pytest.mark.compile
def test_200_patches_are_edited_saved_and_rebased(cli, repo):
    for number in range(3, 201):
        Path(f"patches/{number:04}.patch").write_text(diff(f"file{number}", None, "x\n"))
    checkout = Repo.at(Path(cli("patch", "edit").exits(0)["path"]))
    (checkout.path / "file200").write_text("amended\n")
    checkout.git("commit", "-qa", "--amend", "--no-edit")
    (checkout.path / "file3").write_text("an idea\n")
    checkout.git("stash")
    assert list(statuses(cli("patch", "save")).values()) == ["unchanged"] * 199 + ["changed"]

    tip = repo.commit({"file": changed(l32="new context")})
    rebased = list(statuses(cli("patch", "rebase", "--onto", tip)).values())
    assert rebased == ["unchanged", "changed"] + ["unchanged"] * 198
    assert Path("recipe.yaml").read_text() == RECIPE.format(commit=tip)
    assert checkout.git("show", "stash:file3") == "an idea\n"

    Path("patches/0201-later.patch").write_text(diff("later", None, "x\n"))
    checkout.commit({"later": "x\n"})
    assert (checkout.path / "file").read_text() == changed(l5="five", l30="thirty", l32="new context")
    assert cli("patch", "check").exits(0)["tree"] == checkout.tree()


@pytest.mark.compile
def test_a_conflict_can_be_abandoned_or_finished(cli, repo):
    before, tip = files(), repo.commit({"file": changed(l30="other")})
    stopped = cli("patch", "rebase", "--onto", "main").exits(4)
    assert (stopped["patch"], stopped["conflicts"], files()) == ("0002-thirty.patch", ["file"], before)
    cli("patch", "rebase", "--abort").exits(0)
    assert (files(), Path(stopped["path"]).exists()) == (before, False)

    checkout = Repo.at(Path(cli("patch", "rebase", "--onto", "main").exits(4)["path"]))
    cli("patch", "rebase", "--continue").exits(4)
    (checkout.path / "file").write_text(changed(l5="five", l30="both"))
    checkout.git("add", "file")
    answer = cli("patch", "rebase", "--continue")
    assert statuses(answer) == {"0001-five.patch": "unchanged", "0002-thirty.patch": "changed"}
    assert loading.load_recipe(None).recipe.source.branch == "main"
    repo.commit({"file": changed(l5="five", l30="both")})
    checked = cli("patch", "check", "--locked").exits(0)
    assert (checked["commit"], checked["tree"]) == (tip, repo.tree())


def test_importing_a_patch_that_needs_fuzz(cli, repo):
    theirs = "top\n" * 4 + changed(l12="twelve")
    Path("theirs.diff").write_text(
        diff("file", theirs, theirs.replace("line 15\n", "fifteen\n").replace("line 36\n", ""))
    )
    before = files()
    assert cli("patch", "import", "theirs.diff", "--fuzz", "0").exits(4).error_id == "hunk-fits-nowhere"
    assert files() == before
    answer = cli("patch", "import", "recipe.yaml", "theirs.diff").exits(0)
    assert [(hunk["stated_line"], hunk["line"], hunk["fuzz"]) for hunk in answer["hunks"]] == [
        (19, 15, 1),
        (40, 36, 0),
    ]
    assert "hunk 1 landed at line 15, written for 19, fuzz 1" in answer.said
    repo.commit({"file": changed(l5="five", l15="fifteen", l30="thirty").replace("line 36\n", "")})
    assert cli("patch", "check")["tree"] == repo.tree()
    assert cli("patch", "import", answer["path"]).exits(4).error_id == "patch-already-applied"


@pytest.mark.parametrize(
    "text",
    [
        "extends: upstream",
        "{extends: upstream}",
        "extends: upstream\r\nsource: {pr: 5}\r\n",
        "source:\n    pr: 5\n    mirrors:\n    - a\n# end",
    ],
)
def test_a_recipe_is_rewritten_in_any_style(text):
    path = Path("r.yaml")
    path.write_bytes(text.encode())
    path.write_bytes(
        rewriting.rewrite_keys(path, {"source.pr": None, "source.tag": "b1", "patches": ["a b: c"]})
    )
    recipe = loading.load_recipe(path).recipe
    assert (recipe.source.ref, recipe.patches[0].name) == ("refs/tags/b1", "a b: c")
    assert ("# end" in text) == ("# end" in path.read_text())
