"""What --worktree takes for the build's own files, against what a real build of llama.cpp reads."""

from support import run

from buildtool.builder import build_store
from buildtool.source import untracked

STRAYS = [".env", "start.sh", "index.html", "scratch.cpp", "src/keys.h", "tools/server/api-keys.txt"]


def test_every_input_of_a_real_build_is_found_and_no_stray(cli, home, tmp_path):
    (build,) = cli("build", "upstream", "--arch", "cpu").exits(0)["builds"]
    run("git", "-C", home / "git", "archive", "-o", tmp_path / "tree.tar", build["tree"])
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    run("tar", "-xf", tmp_path / "tree.tar", "-C", checkout)
    files = set(untracked.list_untracked(checkout, set()))
    inputs = build_store.find_build(build["key"]).read_tree_inputs() & files
    # The folders are known, as in a clone. Of the files, only the top CMakeLists.txt is.
    tracked = {"CMakeLists.txt", *(f"{name.rpartition('/')[0]}/.keep" for name in files if "/" in name)}
    read = untracked.find_build_inputs(checkout, tracked, [*sorted(files - tracked), *STRAYS])
    assert len(inputs) > 300
    assert (inputs - tracked - read, read.intersection(STRAYS)) == (set(), set())
