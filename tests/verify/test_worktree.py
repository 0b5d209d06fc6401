"""A user's checkout in place of a recipe's source and patches."""

import os

import pytest
from support import Repo, run

ROW = "/* after each row */"
HARMLESS = 'if (getenv("never")) abort();'
FAULT = "((uint32_t *)row)[1] ^= 1;"


@pytest.fixture
def clone(mini, tmp_path):
    run("git", "clone", "-q", "--origin", "upstream", mini.path, tmp_path / "mine")
    return Repo.at(tmp_path / "mine")


def with_code(clone, code):
    return (clone.path / "src/llama.c").read_text().replace(ROW, f"{code}\n{ROW}")


def everything(clone):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in clone.path.rglob("*") if path.is_file()
    }


def built_tree(cli, clone, *words):
    return cli("build", "--arch", "cpu", "--worktree", clone.path, *words).exits(0)["builds"][0]["tree"]


@pytest.mark.compile
def test_an_uncommitted_fault_is_blamed_and_the_checkout_is_only_read(cli, clone):
    commit = clone.commit({"src/llama.c": with_code(clone, HARMLESS)}, "Add a check")
    (clone.path / "src/llama.c").write_text("stashed")
    clone.git("stash", "-q")
    answer = cli("verify", "--arch", "cpu", "--quick", "--worktree", clone.path / "src").exits(0)
    assert [(each["patch"], each["functions"]["run"]) for each in answer["reach"]] == [
        (f"{commit[:9]} Add a check", 1)
    ]
    # Git itself is told to overlook this file.
    clone.git("update-index", "--assume-unchanged", "src/llama.c")
    (clone.path / "src/llama.c").write_text(with_code(clone, FAULT))
    before = everything(clone)
    assert (
        cli("verify", "--arch", "cpu", "--quick", "--worktree", clone.path).exits(7)["culprit"]
        == "uncommitted work"
    )
    assert everything(clone) == before


@pytest.mark.compile
def test_the_tree_is_what_git_would_commit(cli, clone):
    clone.commit({"gone": "a", "unstaged": "b", "folder": "c", "file/inside": "d", ".gitignore": "*.log\n"})
    clone.git("rm", "-q", "gone", "folder", "file/inside")
    (clone.path / "unstaged").unlink()
    (clone.path / "folder").mkdir()
    for name in ("folder/new é.c", "file", "ignored.log"):
        (clone.path / name).write_bytes(b"\0\r\n")
    (clone.path / "file").chmod(0o755)
    os.symlink("src", clone.path / "link")
    clone.git("add", "-N", "folder", "file", "link")
    assert built_tree(cli, clone) == clone.tree(clone.commit({}))


@pytest.mark.compile
def test_a_merge_of_upstream_stands_for_the_work_before_it(cli, clone):
    clone.git("checkout", "-q", "-b", "topic")
    clone.commit({"src/llama.c": with_code(clone, HARMLESS)})
    clone.git("checkout", "-q", "main")
    newer = clone.commit({"news": "upstream moved"})
    clone.git("checkout", "-q", "topic")
    clone.git("merge", "-q", "-m", "Catch up", "main")
    answer = cli("verify", "--arch", "cpu", "--quick", "--worktree", clone.path, "--base", "main").exits(0)
    assert f"The base is {newer[:9]}" in answer.said
    assert [each["patch"][10:] for each in answer["reach"]] == ["Catch up"]


@pytest.mark.compile
def test_a_recipe_gives_the_profiles_and_not_its_patches(cli, clone, recipe, patches):
    patches.after_each_row("fault", FAULT)
    path = recipe(models={"m": {"fixture": "draft"}}, profiles={"own": {"target": "m"}})
    answer = cli("verify", path, "--worktree", clone.path).exits(0)
    assert [(each["profile"], each["verdict"]) for each in answer["results"]] == [("own", "skipped")]
    assert "Nothing in" in answer.said


@pytest.mark.compile
def test_untracked_files_that_the_build_does_not_read_are_not_in_the_report(cli, clone, tmp_path):
    (clone.path / "src/new.c").write_text("int never(void) { return 0; }\n")
    (clone.path / "src/llama.c").write_text(with_code(clone, "int never(void); if (never()) abort();"))
    (clone.path / ".env").write_text("DOOR=open-sesame\n")
    (clone.path / "start.sh").write_text("llama-server --alias open-sesame\n")
    report = tmp_path / "report.md"
    answer = cli("verify", "--arch", "cpu", "--quick", "--worktree", clone.path, "--save", report).exits(0)
    assert "left out since the build doesn't refer to them: .env, start.sh." in answer.said
    assert "int never(void) { return 0; }" in report.read_text()
    assert [word for word in ("open-sesame", ".env", "start.sh") if word in report.read_text()] == []


@pytest.mark.compile
def test_pushed_commits_of_a_fork_are_not_taken_for_upstreams(cli, clone, recipe, tmp_path):
    fault = clone.commit({"src/llama.c": with_code(clone, FAULT)}, "Go faster")
    run("git", "clone", "-q", clone.path, tmp_path / "of-fork")
    checkout = Repo.at(tmp_path / "of-fork")
    checkout.commit({"src/llama.c": with_code(checkout, HARMLESS)})
    words = ("--arch", "cpu", "--quick", "--worktree", checkout.path)
    assert cli("verify", recipe(), *words).exits(7)["culprit"] == f"{fault[:9]} Go faster"
    assert "--base" in cli("verify", *words).exits(2).error
    assert built_tree(cli, checkout) == checkout.tree()


def test_mistakes(cli, clone, tmp_path):
    assert cli("build", "--worktree", tmp_path / "none").exits(2).error_id == "not-a-git-checkout"
    assert "no commit 'nope'" in cli("build", "--worktree", clone.path, "--base", "nope").exits(2).error
    assert cli("build", "--base", "main").exits(2).error_id == "base-needs-worktree"
    assert "--worktree" in cli("publish", "--worktree", clone.path).exits(2).error


@pytest.mark.compile
def test_a_checkout_that_is_not_used_is_named(cli, clone, recipe, monkeypatch):
    clone.commit({"ggml/x": "", "include/llama.h": ""})
    os.replace(recipe(), clone.path / "recipe.yaml")
    monkeypatch.chdir(clone.path)
    assert f"The checkout {clone.path} is not used" in cli("build").exits(0).said
    os.remove(clone.path / "recipe.yaml")
    assert f"--worktree {clone.path}" in cli("verify").exits(2).error
