"""A lock gives the same tree after an upgrade has changed the shipped patches or the shipped pin."""

import runpy
import shutil
from pathlib import Path

import pytest
import yaml
from support import CHECKOUT, Repo, diff, write_recipe

from buildtool.recipe import loading, lockfile, recipe_paths
from buildtool.source import patches, pinning
from buildtool.targets import project_loading

RELEASED_LOCKS = sorted((Path(__file__).parent / "released_locks").glob("*.lock"))
RUN_EDITION = "Run `./run edition`, and commit what it writes. See docs/development.md."


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(CHECKOUT / "scripts/record_edition.py"))


def test_what_is_shipped_now_is_the_newest_edition(script):
    recorded = list(script["editions"].read_editions().values())
    assert script["describe_current_edition"]() == recorded[0], RUN_EDITION
    for name, hashes in recorded[0].sets.items():
        applied = patches.read_patches([recipe_paths.shipped_sets_folder() / name])
        assert [(patch.name, patch.sha256) for patch in applied] == list(hashes.items())
    for path in recipe_paths.SHIPPED.glob("recipes/*.lock"):
        file = loading.load_recipe(path.with_suffix(".yaml"))
        pinning.check_changes_since_lock(
            file, lockfile.read_lock(file), patches.read_patches(file.recipe.patches), strict=True
        )


def test_every_patch_and_recipe_that_was_ever_shipped_can_still_be_had(script):
    obtainable = script["editions"].index_patches()
    for edition in script["editions"].read_editions().values():
        for hashes in edition.sets.values():
            assert [name for name, sha256 in hashes.items() if sha256 not in obtainable] == [], RUN_EDITION
        assert [
            name for name in edition.recipes if not (recipe_paths.SHIPPED / f"recipes/{name}.yaml").exists()
        ] == []


@pytest.mark.parametrize("how", ["extends", "names the sets"])
@pytest.mark.parametrize("released_lock", RELEASED_LOCKS, ids=lambda path: path.stem)
def test_a_lock_that_a_release_wrote_gives_its_pin_and_patches(released_lock, how, tmp_path):
    shipped_recipe = released_lock.stem.partition("-")[2]
    keys = {"extends": shipped_recipe}
    if how == "names the sets":
        keys["patches"] = [shipped_recipe] + ["fastdraft"] * (released_lock.stem == "99c145e-fastfork")
    shutil.copy(released_lock, tmp_path / "mine.lock")
    project = project_loading.open_project(str(write_recipe(tmp_path / "mine.yaml", **keys)))
    locked = yaml.safe_load(released_lock.read_text())
    assert lockfile.record_pin(project.file) == locked["source"]["asked"]
    assert [{"name": patch.name, "sha256": patch.sha256} for patch in project.patches] == locked["patches"]


def adding(name, content="first\n"):
    return diff(name, None, content)


class Shipped:
    """A clone of buildtool with small sets on a small upstream, which a test can upgrade."""

    def __init__(self, folder, script):
        self.script = script
        self.upstream = Repo(folder / "upstream")
        self.old_pin = self.upstream.commit({"file": "old"})
        self.new_pin = self.upstream.commit({"file": "new"})
        self.clone = Repo(folder / "buildtool")

    def upstream_recipe(self, pin):
        return f"source: {{repo: {self.upstream.path}, commit: '{pin}'}}"

    def release(self, files):
        self.clone.commit(files)
        self.script["record_edition"]()
        self.clone.commit({})


def default_recipe(*sets):
    return f"extends: upstream.yaml\npatches: [{', '.join(f'../patches/{name}' for name in sets)}]"


@pytest.fixture
def shipped(tmp_path, monkeypatch, script):
    shipped = Shipped(tmp_path, script)
    monkeypatch.setattr(recipe_paths, "SHIPPED", shipped.clone.path)
    shipped.release(
        {
            "recipes/upstream.yaml": shipped.upstream_recipe(shipped.old_pin),
            "recipes/default.yaml": default_recipe("one", "two"),
            "patches/one/1-a.patch": adding("a"),
            "patches/one/2-b.patch": adding("b"),
            "patches/two/3-c.patch": adding("c"),
        }
    )
    return shipped


CHANGED = {"patches/one/1-a.patch": adding("a", "second\n")}
UPGRADES = {
    "changed": lambda shipped: CHANGED,
    "added": lambda shipped: {"patches/one/4-d.patch": adding("d")},
    "removed": lambda shipped: {"patches/one/2-b.patch": None},
    "renamed": lambda shipped: {"patches/one/1-a.patch": None, "patches/one/9-a.patch": adding("a")},
    "pin moved": lambda shipped: {"recipes/upstream.yaml": shipped.upstream_recipe(shipped.new_pin)},
}


def series_of(cli, path, *words):
    answer = cli("patch", "check", path, *words).exits(0)
    return answer["commit"], answer["tree"], answer["patches"]


def locked_recipe(cli, path, **keys):
    (path.parent / "own.patch").write_text(adding("own"))
    cli("lock", write_recipe(path, **keys)).exits(0)
    return path


@pytest.mark.compile
@pytest.mark.parametrize("upgrade", UPGRADES)
def test_an_upgrade_leaves_the_locked_series_until_update(cli, shipped, tmp_path, upgrade):
    recipes = [
        locked_recipe(cli, tmp_path / "extending.yaml", extends="default"),
        locked_recipe(cli, tmp_path / "naming.yaml", extends="upstream", patches=["one", "own.patch"]),
    ]
    before = [series_of(cli, path) for path in recipes]
    shipped.release(UPGRADES[upgrade](shipped))
    for path, series in zip(recipes, before, strict=True):
        assert f"lock --update {path}" in cli("lock", path).exits(0).said
        assert series_of(cli, path) == series_of(cli, path, "--locked") == series
        cli("lock", path, "--update").exits(0)
        assert series_of(cli, path, "--locked") != series


def test_a_set_that_is_gone_and_a_patch_that_changed_twice(cli, shipped, tmp_path):
    shipped.release(CHANGED)
    path = locked_recipe(cli, tmp_path / "r.yaml", extends="upstream", patches=["two", "one/1-a.patch"])
    child = write_recipe(tmp_path / "child.yaml", extends="r.yaml")
    before = series_of(cli, path)
    shutil.rmtree(shipped.clone.path / "patches/two")
    shipped.release(
        {"patches/one/1-a.patch": adding("a", "third\n"), "recipes/default.yaml": default_recipe("one")}
    )
    assert series_of(cli, path, "--locked") == series_of(cli, child) == before


def test_the_users_own_changes_still_count_after_an_upgrade(cli, shipped, tmp_path):
    path = locked_recipe(cli, tmp_path / "r.yaml", extends="upstream", patches=["one", "own.patch"])
    before = series_of(cli, path)[2]
    shipped.release(CHANGED)
    (tmp_path / "own.patch").write_text(adding("own", "edited\n"))
    write_recipe(path, extends="upstream", patches=["one", "two", "own.patch"])
    assert "written: 3-c.patch, own.patch." in cli("patch", "check", path, "--locked").exits(3).error
    after = series_of(cli, path)[2]
    assert [patch["name"] for patch in after if patch not in before] == ["3-c.patch", "own.patch"]


def test_a_recipe_that_begins_to_use_shipped_patches_gets_the_current_ones(cli, shipped, tmp_path):
    shipped.release(
        {
            "patches/three/4-d.patch": adding("d"),
            "recipes/default.yaml": default_recipe("one", "two", "three"),
        }
    )
    path = locked_recipe(cli, tmp_path / "r.yaml", extends="upstream")
    assert series_of(cli, write_recipe(path, extends="default")) == series_of(cli, "default")


def test_an_edit_to_a_shipped_patch_in_a_clone_is_built(cli, shipped, tmp_path):
    path = locked_recipe(cli, tmp_path / "r.yaml", extends="default")
    shipped.release(CHANGED)
    (shipped.clone.path / "patches/one/1-a.patch").write_text(adding("a", "the user's\n"))
    assert series_of(cli, path) == series_of(cli, "default")
    cli("patch", "check", path, "--locked").exits(3)


def test_a_patch_added_to_a_held_series_leaves_the_rest_held(cli, shipped, tmp_path):
    path = locked_recipe(cli, tmp_path / "r.yaml", extends="default")
    commit, _, before = series_of(cli, path)
    shipped.release(CHANGED | UPGRADES["pin moved"](shipped))
    cli("patch", "import", path, "own.patch").exits(0)
    assert yaml.safe_load(path.read_text())["patches"] == ["one", "two", "patches"]
    new_commit, _, after = series_of(cli, path, "--locked")
    assert (new_commit, after[:-1]) == (commit, before)
