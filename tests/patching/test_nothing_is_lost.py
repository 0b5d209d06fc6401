"""The user's work outlives rebases, kills and other runs."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from editing import changed, each_kill, files, statuses
from support import BUILDTOOL, Repo, diff

from buildtool.recipe import journal

IDEA = "an idea\n"


def backups(home):
    return [path.read_bytes() for path in home.glob("backups/*/*")]


@pytest.fixture
def conflicted(cli, repo):
    """The checkout that a rebase made for itself, stopped at the second patch."""
    repo.commit({"file": changed(l30="other"), "notes": "upstream's\n", ".gitignore": "*.gguf\n"})
    return Repo.at(Path(cli("patch", "rebase", "--onto", "main").exits(4)["path"]))


def resolve(checkout):
    (checkout.path / "file").write_text(changed(l5="five", l30="both"))
    checkout.git("add", "file")


def stash(checkout):
    (checkout.path / "idea").write_text(IDEA)
    checkout.git("add", "idea")
    checkout.git("stash", "store", checkout.git("stash", "create").strip())
    checkout.git("rm", "-qf", "idea")
    return lambda: checkout.git("show", "stash:idea")


def ref(name):
    def make(checkout):
        checkout.git("update-ref", name, checkout.git("commit-tree", "-m", IDEA, "HEAD^{tree}").strip())
        return lambda: checkout.git("log", "-1", "--format=%s", name)

    return make


def worktree(checkout):
    checkout.git("worktree", "add", "-q", "--detach", "../other")
    other = Repo.at(checkout.path.parent / "other")
    other.commit({"idea": IDEA})
    return lambda: other.git("show", "HEAD:idea")


def ignored(checkout):
    (checkout.path / "mine.gguf").write_text(IDEA)
    return (checkout.path / "mine.gguf").read_text


WORK = {
    "stash": stash,
    "branch": ref("refs/heads/side"),
    "tag": ref("refs/tags/good"),
    "worktree": worktree,
    "ignored file": ignored,
}


@pytest.mark.compile
@pytest.mark.parametrize("end", ["--continue", "--abort"])
@pytest.mark.parametrize("kind", WORK)
def test_work_in_a_rebases_own_checkout(cli, conflicted, kind, end):
    resolve(conflicted)
    read = WORK[kind](conflicted)
    assert "stays, since it holds" in cli("patch", "rebase", end).exits(0).said
    assert read() == IDEA


def test_an_abort_keeps_commits_and_uncommitted_files(cli, conflicted, home):
    before = files()
    resolve(conflicted)
    mine = conflicted.commit({"idea": IDEA})
    (conflicted.path / "untracked").write_text(IDEA)
    (conflicted.path / "notes").write_text("fits only the new base\n")
    cli("patch", "rebase", "--abort").exits(0)
    assert f"kept-{mine[:9]}" in conflicted.git("branch", "--contains", mine)
    assert (conflicted.path / "untracked").read_text() == IDEA
    assert b"fits only the new base\n" in backups(home)
    assert (files(), conflicted.tree()) == (before, cli("patch", "check")["tree"])


@pytest.mark.compile
def test_an_abort_leaves_an_edit_to_another_file_in_place(cli, repo):
    cli("patch", "rebase", "--onto", repo.commit({"notes": "old\n"})).exits(0)
    stopped = cli("patch", "rebase", "--onto", repo.commit({"file": changed(l30="other")})).exits(4)
    Path(stopped["path"], "notes").write_text(IDEA)
    cli("patch", "rebase", "--abort").exits(0)
    assert Path(stopped["path"], "notes").read_text() == IDEA


@pytest.mark.compile
def test_no_branch_of_the_users_is_moved_or_lost(cli, repo, checkout, fresh_home):
    saved, unsaved = checkout.git("rev-parse", "HEAD").strip(), checkout.commit({"idea": IDEA})
    checkout.git("checkout", "-q", "-b", "bookmark", saved)
    (checkout.path / ".git/info/exclude").write_text("notes\n")
    (checkout.path / "notes").write_text("mine, and ignored\n")
    cli("patch", "rebase", "--onto", repo.commit({"notes": "upstream's\n"})).exits(0)
    assert checkout.git("rev-parse", "bookmark", f"kept-{unsaved[:9]}").split() == [saved, unsaved]
    assert b"mine, and ignored\n" in backups(fresh_home)
    cli("gc", "--max-size", "0").exits(0)
    assert b"mine, and ignored\n" in backups(fresh_home)
    checkout.git("fsck", "--strict")


@pytest.mark.compile
def test_an_ignored_folder_where_upstream_adds_a_file_is_backed_up(cli, repo, checkout, fresh_home):
    (checkout.path / ".git/info/exclude").write_text("notes\n")
    (checkout.path / "notes").mkdir()
    (checkout.path / "notes/monday").write_text(IDEA)
    cli("patch", "rebase", "--onto", repo.commit({"notes": "upstream's\n"})).exits(0)
    assert IDEA.encode() in backups(fresh_home)


def test_the_users_git_variables_do_not_reach_the_checkout(cli, repo, monkeypatch):
    for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR"):
        monkeypatch.setenv(name, str(Path("nowhere").absolute()))
    assert set(statuses(cli("patch", "rebase", "--onto", repo.commit({"new": ""}))).values()) == {"unchanged"}
    assert not Path("nowhere").exists()


@pytest.mark.compile
def test_a_killed_save(cli, fresh_home, checkout, tmp_path):
    cli("lock").exits(0)
    old = cli("patch", "check")["tree"]
    checkout.git("rebase", "-q", "--onto", "base", "HEAD~")
    checkout.commit({"one": "1\n"}, "One")
    checkout.commit({"two": "2\n"}, "Two")
    for _ in each_kill(tmp_path, fresh_home, "patch", "save"):
        assert cli("patch", "check", "--locked").exits(0)["tree"] == old
        assert cli("patch", "save").exits(0)["tree"] == checkout.tree()
        assert sorted(os.listdir("patches")) == ["0002-thirty.patch", "0003-one.patch", "0004-two.patch"]


@pytest.mark.compile
def test_a_killed_rebase(cli, fresh_home, repo, tmp_path):
    cli("lock").exits(0)
    tip = repo.commit({"file": changed(l5="five", l32="new")})
    repo.commit({"file": changed(l5="five", l30="thirty", l32="new")})
    for _ in each_kill(tmp_path, fresh_home, "patch", "rebase", "--onto", tip):
        cli("patch", "rebase", "--onto", tip).exits(0)
        checked = cli("patch", "check", "--locked").exits(0)
        assert (checked["commit"], checked["tree"]) == (tip, repo.tree())
        assert (os.listdir("patches"), list(tmp_path.glob("*recipe.edit*"))) == (["0002-thirty.patch"], [])


@pytest.mark.compile
@pytest.mark.parametrize("then", ["--continue", "--onto=main", "--abort"])
def test_a_kill_inside_git_keeps_the_resolved_conflict(cli, repo, then):
    before, both = files(), changed(l5="both", l30="thirty")
    repo.commit({"file": changed(l5="other")})
    checkout = Repo.at(Path(cli("patch", "rebase", "--onto", "main").exits(4)["path"]))
    (checkout.path / "file").write_text(changed(l5="both"))
    checkout.git("add", "file")
    checkout.git("config", "merge.default", "fatal")
    checkout.git("config", "merge.fatal.driver", "rm %O %A %B; touch .git/index.lock; kill -KILL 0")
    run = subprocess.run([*BUILDTOOL, "patch", "rebase", "--continue"], start_new_session=True, check=False)
    assert run.returncode == -signal.SIGKILL
    checkout.git("config", "--unset", "merge.default")
    cli("patch", "rebase", then).exits(0)
    if then == "--abort":
        kept = checkout.git("branch", "--list", "kept-*").strip()
        assert (files(), checkout.git("show", f"{kept}:file")) == (before, changed(l5="both"))
    else:
        repo.commit({"file": both})
        assert cli("patch", "check", "--locked").exits(0)["tree"] == repo.tree()


def test_a_file_edited_after_a_kill_is_not_undone(cli, fresh_home, tmp_path, monkeypatch):
    one, two = tmp_path / "one", tmp_path / "two"
    one.write_text("old")
    with monkeypatch.context() as stopped:
        stopped.setattr(journal, "_undo_unfinished_write", lambda: None)
        with pytest.raises(Exception, match="not a folder") as caught:
            journal.write_files({one: b"new", two: b"new", one / "not a folder": b""})
    assert caught.value.id == "recipe-file-not-writable"
    one.write_text("mine")
    journal.recover_unfinished_write()
    assert (one.read_text(), two.exists()) == ("mine", False)


def test_a_rebase_left_by_the_first_release_goes_on(cli, conflicted):
    path = conflicted.path / ".git/buildtool.json"
    state = json.loads(path.read_text())
    rebase = {"base": state["rebase"]["base"], "pin": state["rebase"]["pin"], "temporary": True}
    path.write_text(
        json.dumps({key: state[key] for key in ("format", "base", "head", "files")} | {"rebase": rebase})
    )
    resolve(conflicted)
    assert statuses(cli("patch", "rebase", "--continue"))["0002-thirty.patch"] == "changed"


def test_backups_of_one_second_and_one_name(fresh_home, tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda pattern: "now-")
    paths = [tmp_path / top / "patches/fix.patch" for top in "ab"]
    for version in range(3):
        journal.write_files({path: f"{path}{version}".encode() for path in paths})
    assert sorted(backups(fresh_home)) == [f"{path}{n}".encode() for path in paths for n in range(2)]


@pytest.mark.compile
@pytest.mark.parametrize("listed", ["[patches]", "[patches/0001-five.patch]"])
def test_imports_at_once(cli, repo, listed):
    Path("recipe.yaml").write_text(Path("recipe.yaml").read_text().replace("[patches]", listed))
    cli("lock").exits(0)
    before = len(cli("patch", "check")["patches"])
    for name in "abc":
        Path(f"{name}.diff").write_text("Subject: Fix\n\n" + diff(name, None, "x\n"))
    runs = [subprocess.Popen([*BUILDTOOL, "patch", "import", f"{name}.diff"]) for name in "abc"]
    assert [run.wait() for run in runs] == [0, 0, 0]
    assert [patch["status"] for patch in cli("patch", "check", "--locked").exits(0)["patches"]] == [
        "applies"
    ] * (before + 3)
