"""With any one file of the state emptied, cut short or deleted, the next run gives what it would have given.

One file of each kind is tried. The slow tier tries every file in all three ways, or with BUILDTOOL_DAMAGE=PATTERN
those that match.
"""

import os
import re
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import MINI, Repo, Series, write_recipe

from buildtool.cli import main
from buildtool.state import integrity, store


def emptied(path):
    path.chmod(path.stat().st_mode | 0o200)
    os.truncate(path, 0)


def cut_short(path):
    path.chmod(path.stat().st_mode | 0o200)
    os.truncate(path, path.stat().st_size // 2)


def deleted(path):
    path.unlink()


@dataclass
class Filled:
    """A state folder in which a patched recipe was published, and two other builds were seen to fail."""

    root: Path

    @property
    def home(self):
        return self.root / "home"

    def recipe(self, name):
        return self.root / name / "recipe.yaml"

    def restore(self):
        for folder in (self.home, self.root / "out"):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.root / "copy", self.home, symlinks=True)


@pytest.fixture(scope="module")
def filled_once(tmp_path_factory):
    filled = Filled(tmp_path_factory.mktemp("damage"))
    repo = Repo(filled.root / "repo", MINI)
    repo.commit({f"notes/{number}": str(number) for number in range(100)})  # so that git keeps a pack
    faults = {"differs": "((uint32_t *)row)[1] ^= 1;", "races": "row[1] += getpid() % 4096 / 8192.0f;"}
    for name in ("good", "next", *faults):
        series = Series(filled.root / name / "patches")
        series.harmless()
        if name in faults:
            series.after_each_row(name, f'if (getenv("ON"))\n{faults[name]}')
        elif name == "next":
            series.harmless("more")
        write_recipe(
            filled.recipe(name),
            source={"repo": repo.path, "commit": repo.git("rev-parse", "HEAD").strip()},
            patches=[series.folder],
            build={"arch": "cpu"},
            models={"m": {"fixture": "draft"}},
            profiles={"p": {"target": "m"}},
            verify={"quick": True},
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BUILDTOOL_HOME", str(filled.home))
        patch.setenv("XDG_CONFIG_HOME", str(filled.root / "config"))
        for name in faults:
            recipe = str(filled.recipe(name))
            assert main.run(["verify", recipe, "--variant", "ON=1", "--no-blame"]) == 7
        assert main.run(["verify", str(filled.recipe("differs")), "--profile", "p"]) == 7
        assert main.run(["publish", str(filled.recipe("good")), "--to", str(filled.root / "first")]) == 0
    shutil.copytree(filled.home, filled.root / "copy", symlinks=True)
    return filled


@pytest.fixture
def filled(filled_once, monkeypatch):
    monkeypatch.setenv("BUILDTOOL_HOME", str(filled_once.home))
    filled_once.restore()
    return filled_once


def contents(folder):
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as packed:
        return {each.name: each.isfile() and packed.extractfile(each).read() for each in packed}


def publishes(cli, filled):
    """What is stored is used again, and gives the same archive."""
    answer = cli("publish", filled.recipe("good"), "--to", filled.root / "out").exits(0)
    assert answer["verdict"] == "identical"
    assert contents(filled.root / "out") == contents(filled.root / "first")


def verifies(cli, filled):
    """The stored programs are run again."""
    answer = cli("verify", filled.recipe("good")).exits(0)
    assert (answer["verdict"], answer["reach"][0]["lines"]) == ("identical", {"changed": 1, "run": 1})


def compiles(cli, filled):
    """A new patch needs the git store, the workspace and the compiler cache."""
    answer = cli("verify", filled.recipe("next")).exits(0)
    assert answer["verdict"] == "identical"
    assert [each["lines"] for each in answer["reach"]] == [{"changed": 1, "run": 1}] * 2


def refuses(cli, filled):
    """What was seen to fail stays refused, even after a run whose own cases pass."""
    (result,) = cli("verify", filled.recipe("differs"), "--profile", "p").exits(7)["results"]
    assert result["verdict"] == "identical"
    for name, words in (("differs", "differ from its reference"), ("races", "disagree with itself")):
        assert words in cli("publish", filled.recipe(name), "--to", filled.root / "out").exits(9).error


def files(filled, pattern):
    return sorted(path for path in filled.home.glob(pattern) if path.is_file() and not path.is_symlink())


# Kinds that are mended apart from each other are damaged together, which saves runs.
@pytest.mark.compile
@pytest.mark.parametrize(
    ("kinds", "check"),
    [
        ({"builds/*/licenses/*": cut_short, "evidence/*/pass-*": cut_short, "git/HEAD": emptied}, publishes),
        ({"builds/*/inputs.json": emptied, "seals/*": cut_short, "workspaces/*/index": emptied}, publishes),
        (
            {"fixtures/*/*": cut_short, "tap/*": emptied, "references/*": cut_short, "**/memo/*": cut_short},
            verifies,
        ),
        ({"builds/*/reach/*/units/*.gcno": emptied, "git/refs/pins/*": emptied}, compiles),
        ({"git/objects/??/*": emptied, "workspaces/*/build/**/*.o": cut_short}, compiles),
        ({"git/objects/pack/*.pack": cut_short, "workspaces/*/build/build.ninja": cut_short}, compiles),
        ({"evidence/*/difference-*.json": emptied}, refuses),
        ({"evidence/*/difference-*.json": deleted}, refuses),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else None,
)
def test_each_kind_of_file(cli, filled, kinds, check):
    for pattern, damage in kinds.items():
        assert files(filled, pattern), pattern
        for path in files(filled, pattern):
            damage(path)
    check(cli, filled)


def reader(name):
    """A run that reads a file of this name."""
    if "difference-" in name:
        return refuses
    if name.startswith(("git/", "workspaces/", "ccache/", "memo/")) or "/reach/commands-" in name:
        return compiles
    if name.startswith(("fixtures/", "tap/", "references/")) or "/reach/" in name:
        return verifies
    return publishes


@pytest.mark.slow
def test_every_file(cli, filled):
    """The file `progress` in the temporary folder has a line for each trial."""
    names = [str(path.relative_to(filled.home)) for path in files(filled, "**/*")]
    results = {}
    for name in filter(re.compile(os.environ.get("BUILDTOOL_DAMAGE", "")).match, names):
        for damage in (emptied, cut_short, deleted):
            filled.restore()
            damage(filled.home / name)
            result = "ok"
            try:
                reader(name)(cli, filled)
            except AssertionError as error:
                result = str(error)[-600:]
            results[name, damage.__name__] = result
            with (filled.root / "progress").open("a") as progress:
                print(name, damage.__name__, result, file=progress)
    assert results and {trial: result for trial, result in results.items() if result != "ok"} == {}


@pytest.mark.compile
def test_a_repair_keeps_the_pins_that_are_whole(cli, fresh_home, tmp_path):
    recipes = {}
    for name in ("gone", "hurt"):
        repo = Repo(tmp_path / name)
        repo.commit({"file": "first\n"})
        source = {"repo": repo.path, "commit": repo.commit({"file": f"{name}\n"})}
        recipes[name] = write_recipe(tmp_path / f"{name}.yaml", source=source, patches=[f"{name}-patches"])
        series = Series(tmp_path / f"{name}-patches", lambda _, name=name: f"{name}\n")
        series.write("one", "other", "new\n", new=True)
        cli("patch", "check", recipes[name]).exits(0)
        series.write("two", "file", "patched\n")
    blob = repo.git("rev-parse", "HEAD:file").strip()
    (fresh_home / "git/objects" / blob[:2] / blob[2:]).unlink()
    shutil.rmtree(tmp_path / "gone")
    assert "The git store is damaged" in cli("patch", "check", recipes["hurt"]).exits(0).said
    cli("patch", "check", recipes["gone"]).exits(0)


@pytest.mark.parametrize("lost", ["shallow", "commit"])
def test_a_merge_on_a_store_that_has_lost_its_bearings(cli, fresh_home, tmp_path, lost):
    repo = Repo(tmp_path / "upstream")
    repo.pull(1, repo.commit({"file": "first"}), [{"pulled": "x"}])
    source = {"repo": repo.path, "commit": (commit := repo.commit({"file": "second"}))}
    cli("patch", "check", write_recipe(tmp_path / "r.yaml", source=source)).exits(0)
    (fresh_home / "git" / ("shallow" if lost == "shallow" else f"objects/{commit[:2]}/{commit[2:]}")).unlink()
    answer = cli("patch", "check", write_recipe(tmp_path / "r.yaml", source=source | {"merge": [{"pr": 1}]}))
    repo.git("merge", "refs/pull/1/head")
    assert answer.exits(0)["tree"] == repo.tree()


def test_a_seal_goes_by_content(fresh_home):
    with store.scratch_folder("entry") as work:
        (work / "made").mkdir()
        (work / "made/file").write_text("whole")
        integrity.move_into_store(work / "made", entry := fresh_home / "things/one")
    os.utime(entry / "file", (0, 0))
    (entry / "later").touch()
    assert integrity.is_intact(entry)
    (entry / "file").write_text("wh0le")
    assert integrity.is_damaged(entry)
    store.end_command()


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o755])
def test_a_rewritten_file_keeps_its_mode(cli, recipe, patches, mode):
    lock = recipe().with_suffix(".lock")
    cli("lock", recipe()).exits(0)
    lock.chmod(mode)
    name = patches.harmless()
    cli("lock", recipe()).exits(0)
    assert name in lock.read_text() and lock.stat().st_mode & 0o777 == mode
