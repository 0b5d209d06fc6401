"""Real llama.cpp. Its state is kept between runs, outside the checkout."""

import os
from pathlib import Path

import platformdirs
import pytest
from support import Series, run, write_recipe

from buildtool.recipe import loading

# These need the card, or run servers whose threads spin, which crawl beside any other work.
ALONE = ("test_bench", "test_gpu", "test_gpu_faults", "test_gpu_sanitizer", "test_ik", "test_tune")


def pytest_itemcollected(item):
    if item.path.stem in ALONE:
        item.add_marker(pytest.mark.alone)
    # A file's tests share their builds, so side by side each would see the differences that the other records.
    if item.path.stem != "test_faults":  # whose tests have a state folder each
        item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    path = Path(os.environ.get("BUILDTOOL_E2E_HOME") or platformdirs.user_cache_path("buildtool-e2e"))
    monkeypatch.setenv("BUILDTOOL_HOME", str(path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.chdir(tmp_path)
    for found in path.glob("evidence/*/difference-*"):  # another test's fault may be in the same build
        found.unlink(missing_ok=True)
    return path


@pytest.fixture
def patches(cli, home, tmp_path):
    """A series against the default pin."""
    cli("patch", "check", "upstream").exits(0)
    commit = loading.load_recipe("upstream").recipe.source.commit
    return Series(
        tmp_path / "patches", lambda name: run("git", "-C", home / "git", "show", f"{commit}:{name}")
    )


@pytest.fixture
def recipe(patches, tmp_path):
    def write(**keys):
        keys.setdefault("build", {"arch": "cpu"})
        keys.setdefault("patches", [patches.folder] if any(patches.folder.iterdir()) else [])
        return write_recipe(tmp_path / "e2e.yaml", extends="upstream", **keys)

    return write
