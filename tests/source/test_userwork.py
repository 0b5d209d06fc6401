"""Which commits and which files of a user's checkout make up the series. Nothing is built here."""

import hashlib

import pytest
from support import Repo, run

from buildtool.errors import UsageError
from buildtool.source import user_checkout
from buildtool.source.gitstore import GitStore

CMAKE_LISTS = """
# start.sh shows how to run it.
set(KERNELS ${CMAKE_CURRENT_SOURCE_DIR}/kernels)
file(GLOB SOURCES src/*.c ${KERNELS}/*.cu)
include(Tuning OPTIONAL)
add_library(llama ${SOURCES} "two words.c")
add_executable(tool ${name}.sh)
target_include_directories(llama PUBLIC override src)
if (EXISTS ${PROJECT_SOURCE_DIR}/private)
    add_subdirectory(private)
endif()
"""


@pytest.fixture
def repo(tmp_path):
    repo = Repo(tmp_path / "repo")
    files = {"CMakeLists.txt": CMAKE_LISTS, "src/a.c": '#include "a.h"\n', "src/a.h": "", "cmake/x.cmake": ""}
    repo.first = repo.commit(files | {".gitignore": "local*\nprivate/\n"})
    return repo


def read(repo, base=None, pins=()):
    return user_checkout.read_user_checkout(GitStore(), repo.path, base, pins)


def write(repo, files):
    for name, content in files.items():
        (repo.path / name).parent.mkdir(parents=True, exist_ok=True)
        (repo.path / name).write_text(content)


def test_only_untracked_files_that_the_build_reads_are_taken_in(repo):
    read_by_build = {
        "src/new.c": '#include "tables/values.def"\n#if __has_include(<local.h>)\n#endif\n',
        "src/tables/values.def": "",
        "src/local-ignored.c": "",
        "override/local.h": "",
        "override/a.h": "",
        "kernels/new.cu": "",
        "two words.c": "",
        "cmake/Tuning.cmake": "",
        "private/CMakeLists.txt": "configure_file(config.h.in config.h)",
        "private/config.h.in": "",
    }
    unread = [".env", "start.sh", "src/.env", "src/keys.h", "scratch.c", "scratch.cu", "private/notes.txt"]
    unread += ["backup/CMakeLists.txt", "backup/src/a.c", "backup/src/a.h", "tool"]
    write(repo, read_by_build | dict.fromkeys(unread, ""))
    (repo.path / "tool").chmod(0o755)
    run("git", "init", "-q", repo.path / "private")
    (step,) = read(repo, "HEAD").series.steps
    assert step.changes == dict.fromkeys(read_by_build, "A")


def test_a_sparse_checkout_deletes_nothing_and_hides_no_edit(repo):
    repo.git("update-index", "--skip-worktree", "src/a.c", "src/a.h")
    (repo.path / "src/a.h").unlink()
    write(repo, {"src/a.c": "edited\n"})
    (step,) = read(repo, "HEAD").series.steps
    assert step.changes == {"src/a.c": "M"}


@pytest.mark.compile
def test_each_step_has_its_own_version_of_a_submodule(repo):
    library = Repo(repo.path / "library")
    library.commit({"sum.c": "first\n"})
    base = repo.commit({})
    library.commit({"sum.c": "second\n"})
    repo.commit({})
    write(library, {"sum.c": "third\n", ".env": ""})
    series = read(repo, base).series
    trees = [series.base_tree, *(step.tree for step in series.steps)]
    versions = [GitStore().read_files(tree, ["library/sum.c"])["library/sum.c"] for tree in trees]
    assert versions == [b"first\n", b"second\n", b"third\n"]
    assert [step.changes for step in series.steps] == [{"library/sum.c": "M"}] * 2


def test_the_base_has_an_lfs_files_content_and_not_its_pointer(repo):
    sha256 = hashlib.sha256(b"1, 2, 3\n").hexdigest()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize 8\n"
    repo.commit({".gitattributes": "*.inc filter=lfs\n", "table.inc": pointer})
    stored = f".git/lfs/objects/{sha256[:2]}/{sha256[2:4]}/{sha256}"
    write(repo, dict.fromkeys(["table.inc", stored], "1, 2, 3\n"))
    series = read(repo, "HEAD").series
    assert (series.steps, GitStore().read_files(series.tree, ["table.inc"])) == (
        (),
        {"table.inc": b"1, 2, 3\n"},
    )


def add_remote(repo, name, url, commit):
    repo.git("remote", "add", name, url)
    repo.git("update-ref", f"refs/remotes/{name}/master", commit)


@pytest.mark.compile
def test_the_base_is_the_pin_or_upstream_and_never_a_branch_of_the_users(repo):
    later_upstream = repo.commit({"news": "upstream's"})
    pushed = repo.commit({"src/a.c": "mine"})
    repo.git("checkout", "-q", "-b", "topic")
    repo.commit({"src/a.c": "mine too"})
    unknown = "1" * 40
    with pytest.raises(UsageError, check=lambda error: error.id == "checkout-base-unknown"):
        read(repo, pins=[unknown]).require_known_base()
    add_remote(repo, "origin", "https://github.com/me/llama.cpp", pushed)
    with pytest.raises(UsageError, check=lambda error: error.id == "checkout-base-unknown"):
        read(repo).require_known_base()
    assert read(repo, pins=[unknown, repo.first]).series.base.commit == repo.first

    add_remote(repo, "theirs", "git@github.com:ggml-org/llama.cpp.git", later_upstream)
    assert read(repo).series.base.commit == later_upstream
    assert read(repo, pins=[repo.first]).series.base.commit == later_upstream
    assert read(repo, pins=[pushed]).series.base.commit == pushed
    assert read(repo, base=repo.first).series.base.commit == repo.first
