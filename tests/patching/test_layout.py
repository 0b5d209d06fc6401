"""Where a changed series is written."""

import random
from pathlib import Path

import pytest
from editing import changed, files, statuses
from support import diff, write_recipe

from buildtool.patching import layout
from buildtool.patching.export import ExportedPatch
from buildtool.recipe import journal, loading, rewriting
from buildtool.source import patches


def names(cli, recipe):
    return [patch["name"] for patch in cli("patch", "check", recipe).exits(0)["patches"]]


@pytest.mark.compile
def test_a_folder_after_a_shared_one_stays_through_two_rebases(cli, repo):
    before = files()
    Path("sub/mine").mkdir(parents=True)
    Path("sub/mine/0001-mine.patch").write_text(diff("mine", None, "x\n"))
    child = write_recipe(Path("sub/child.yaml"), extends="../recipe.yaml", patches=["../patches", "mine"])
    for context in ({"l32": "new"}, {"l32": "new", "l7": "newer"}):
        answer = cli("patch", "rebase", child, "--onto", repo.commit({"file": changed(**context)}))
        assert list(statuses(answer).values()).count("changed") == 1
        assert ("its own copy" in answer.said) == (len(context) == 1)
    assert files() == before
    Path("sub/mine/0002-later.patch").write_text(diff("later", None, "x\n"))
    Path("sub/patches/0003-later.patch").write_text(diff("also", None, "x\n"))
    assert [name[:4] for name in names(cli, child)] == ["0001", "0002", "0003", "0001", "0002"]


def test_a_folder_stays_when_upstream_takes_all_of_it(cli, repo):
    tip = repo.commit({"file": changed(l5="five", l30="thirty")})
    assert set(statuses(cli("patch", "rebase", "--onto", tip)).values()) == {"dropped"}
    Path("patches/later.patch").write_text(diff("later", None, "x\n"))
    assert names(cli, "recipe.yaml") == ["later.patch"]


def test_files_of_one_name_in_two_folders_are_told_apart(cli, repo):
    for folder in "ab":
        Path(folder).mkdir()
        Path(folder, "fix.patch").write_text(diff(folder, None, "x\n"))
    write_recipe(Path("two.yaml"), source={"repo": "upstream", "commit": repo.first}, patches=["a", "b"])
    cli("patch", "rebase", "two.yaml", "--onto", repo.commit({"a": "x\n"})).exits(0)
    assert (list(Path("a").iterdir()), Path("b/fix.patch").read_text()) == ([], diff("b", None, "x\n"))


def test_a_commit_with_the_subject_of_a_dropped_one_keeps_its_own_file(cli, checkout):
    checkout.commit({"one": "1\n"}, "Work")
    checkout.commit({"two": "2\n"}, "Work")
    cli("patch", "save").exits(0)
    checkout.git("rebase", "-q", "--onto", "HEAD~2", "HEAD~1")
    assert list(statuses(cli("patch", "save")).items())[2:] == [
        ("0004-work.patch", "unchanged"),
        ("0003-work.patch", "dropped"),
    ]


@pytest.mark.parametrize("seed", range(60))
def test_any_change_to_any_layout_gives_the_series_and_keeps_the_folders(seed, tmp_path):
    rng = random.Random(seed)
    for folder, count in (("shared", 3), ("patches", 3), ("listed/sub", 2), ("loose", 2), ("empty", 0)):
        Path(folder).mkdir(parents=True)
        for number in range(count):
            Path(folder, f"{number:04}.patch").write_text(f"{folder} {number}")
    Path("listed/series").write_text("# A remark.\nsub/0001.patch\nsub/0000.patch\n")
    write_recipe(Path("parent.yaml"), source={"branch": "main"}, patches=["shared"])
    entries = ["shared", "patches", "listed", "empty", "loose/0000.patch", "loose/0001.patch"]
    entries = rng.sample(entries, rng.randint(0, len(entries)))
    file = loading.load_recipe(write_recipe(Path("r.yaml"), extends="parent.yaml", patches=entries))
    series = [ExportedPatch(patch.content, patch.path) for patch in patches.read_patches(file.recipe.patches)]
    for step in range(rng.randint(1, 4)):
        taken = series.pop(rng.randrange(len(series))) if series and rng.random() < 0.7 else None
        fresh = ExportedPatch(b"new %d" % step, taken and taken.origin, changed=True, subject="New")
        if chosen := rng.choice([taken, fresh, fresh, None]):
            series.insert(rng.randint(0, len(series)), chosen)

    plan = layout.plan_layout(file, series)
    journal.write_files(plan.files)
    if plan.entries is not None:
        file.path.write_bytes(rewriting.rewrite_keys(file.path, {"patches": plan.entries}))
    now = loading.load_recipe(file.path).recipe.patches
    assert list(patches.read_patches(now)) == plan.patches
    assert [patch.content for patch in plan.patches] == [patch.content for patch in series]
    assert all(now.count(tmp_path / name) == 1 for name in {"patches", "listed", "empty"} & set(entries))
    assert [path.read_text() for path in sorted(Path("shared").iterdir())] == [
        f"shared {n}" for n in range(3)
    ]
    assert Path("listed/series").read_text().startswith("# A remark.\n")
