"""A state folder that also holds the user's own files."""

import os
import shutil
from pathlib import Path

import pytest
from support import run

from buildtool.builder import managed_tools
from buildtool.errors import MachineError
from buildtool.net import download
from buildtool.state import store

USERS_FILES = [
    "tmp/notes.txt",
    "tmp/1234-abcdef12/review.md",
    "downloads/model.gguf",
    "downloads/0123456789abcdef0123456789abcdef/model.gguf",
    "builds/mine/llama-server",
    "builds/0123456789abcdef01234567/llama-server",
    "logs/server.log",
    "logs/20260101-120000-run-training.log",
    "workspaces/project/main.c",
    "toolkits/cuda-12.9/version.txt",
    "fixtures/1/model-q4_0.gguf",
    "converted/model.gguf",
    "references/paper.pdf",
    "pages/index.html",
    "progress/week.md",
    "ccache/a/b/result",
    "sccache/README.md",
    "git/config",
    "git/HEAD",
    "journal.json",
    "models/large.gguf",
]
CONTENT = b"mine\n" * 20_000


@pytest.fixture
def shared(fresh_home):
    for name in USERS_FILES:
        (fresh_home / name).parent.mkdir(parents=True, exist_ok=True)
        (fresh_home / name).write_bytes(CONTENT)
    return fresh_home


def lost_files(home):
    return [
        name for name in USERS_FILES if not (home / name).is_file() or (home / name).read_bytes() != CONTENT
    ]


def test_gc_neither_counts_nor_removes_the_users_files(cli, shared):
    for flags in (["--dry-run"], []):
        answer = cli("gc", "--max-size", 0, *flags).exits(0)
        assert (answer["bytes_before"], answer["removed"], lost_files(shared)) == (0, [], [])


@pytest.mark.compile
def test_a_build_leaves_the_users_files_alone_and_is_collected(cli, shared, recipe):
    bin_dir = Path(cli("build", recipe()).exits(0)["builds"][0]["bin_dir"])
    assert lost_files(shared) == []
    removed = [Path(entry["path"]) for entry in cli("gc", "--max-size", 0).exits(0)["removed"]]
    assert bin_dir.parent in removed
    assert lost_files(shared) == []
    for folder in (
        "builds",
        "logs",
        "workspaces",
        "git",
        "ccache",
        "sccache",
        "buildtool-ccache",
        "buildtool-sccache",
    ):
        left = {str(path.relative_to(shared)) for path in (shared / folder).rglob("*") if path.is_file()}
        assert left <= set(USERS_FILES)


def test_a_managed_toolkit_does_not_replace_the_users(shared):
    with pytest.raises(MachineError, check=lambda error: error.id == "toolkit-folder-in-the-way"):
        managed_tools.install_toolkit("12.9")
    assert lost_files(shared) == []


def test_a_toolkit_whose_setup_was_killed_is_cleared(fresh_home):
    folder = fresh_home / "toolkits/cuda-12.9"
    managed_tools.clear_toolkit_folder(folder)
    (folder / "lib").mkdir(parents=True)
    managed_tools.clear_toolkit_folder(folder)
    assert not folder.exists()


@pytest.mark.compile
def test_a_state_folder_that_was_moved_is_still_collected(
    cli, fresh_home, recipe, web, monkeypatch, tmp_path
):
    cli("build", recipe()).exits(0)
    cli("fixture", "draft-q2_0").exits(0)
    web.files["/file"] = os.urandom(100)
    download.fetch_file(f"{web.url}/file", None)
    store.end_command()
    (fresh_home / "logs/20260101-120000-build-cpu-rxiwitx5.log").touch()  # as 0.1.0 named them
    shutil.rmtree(fresh_home / "seals")  # which the first release did not write
    moved = fresh_home.rename(tmp_path / "moved")
    monkeypatch.setenv("BUILDTOOL_HOME", str(moved))
    cli("gc", "--max-size", 0).exits(0)
    kept = {name.split("/")[1] for name in run("find", ".", "-type", "f", cwd=moved).split()}
    assert kept <= {"git", "locks", "memo"}
