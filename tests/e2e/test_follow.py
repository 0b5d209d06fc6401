"""`follow`, with three real commits of llama.cpp as the moving upstream."""

import os
import shutil
from pathlib import Path

import pytest
from editing import each_kill, files
from support import Repo, Series, write_recipe

pytestmark = pytest.mark.slow  # three trees are fetched, and two are built in full

OLDEST = "4df29be4f4c3673f428170fda944a5b19f743bb8"
MIDDLE = "0c1e57098bba43ac29e6e3b677cdceebdd22334f"
NEWEST = "f5e6915c28f10330885fcb9243a93ae98d3115ab"
FILE, CALL = "src/llama-impl.cpp", "    ggml_log_set(log_callback, user_data);"


@pytest.fixture
def upstream(cli, home, tmp_path):
    """A repository with the three commits, which come with no history. `main` is at the oldest."""
    repo = Repo(tmp_path / "upstream")
    for commit in (OLDEST, MIDDLE, NEWEST):  # the repository lacks them, so a source distribution is asked
        cli(
            "patch",
            "check",
            write_recipe(tmp_path / "fetch.yaml", source={"repo": repo.path, "commit": commit}),
        ).exits(0)
    (repo.path / ".git/objects/info/alternates").write_text(f"{home}/git/objects\n")
    (repo.path / ".git/shallow").write_text(f"{OLDEST}\n{MIDDLE}\n{NEWEST}\n")
    repo.git("update-ref", "HEAD", OLDEST)
    return repo


@pytest.fixture
def patches(upstream, tmp_path):
    return Series(tmp_path / "patches", lambda name: upstream.git("show", f"{OLDEST}:{name}"))


def pin(commit):
    write_recipe(
        Path("recipe.yaml"),
        source={"repo": "upstream", "commit": commit},
        patches=["patches"],
        build={"arch": "cpu"},
        models={"m": {"fixture": "draft-q2_0"}},
        profiles={"p": {"target": "m", "args": "-c 2048 -t 1"}},
        verify={"quick": True},
        bench={"rounds": 3, "tokens": 32},
    )


def harmless(patches):
    return patches.insert("harmless", FILE, CALL, '    if (getenv("never first")) abort();')


def outdated(patches):
    """A patch that applies to each commit, and calls a function that the newest has removed."""
    return patches.insert(
        "outdated", FILE, CALL, '    if (getenv("never"))\nllama_set_warmup(nullptr, false);'
    )


def clashing(patches):
    """A patch to a line that the newest commit has removed."""
    return patches.replace("clashing", FILE, "#include <sstream>", "#include <sstream>  // for arrays")


def test_current_and_then_ready(cli, upstream, patches):
    kept = harmless(patches)
    taken = patches.write("taken", ".editorconfig", upstream.git("show", f"{NEWEST}:.editorconfig"))
    pin(OLDEST)
    answer = cli("follow", "--write").exits(0)
    assert (answer["status"], answer["commit"]) == ("current", OLDEST) and "Compile" not in answer.said

    upstream.git("update-ref", "HEAD", NEWEST)
    answer = cli("follow", "--write", "--no-compare").exits(0)
    assert (answer["status"], answer["commit"], answer["dropped"]) == ("ready", NEWEST, [taken])
    assert (answer["parity"]["verdict"], os.listdir("patches")) == ("identical", [kept])
    assert cli("build").exits(0)["builds"][0]["cached"]
    assert cli("follow").exits(0)["status"] == "current"


@pytest.mark.parametrize(
    ("patch", "code", "status"), [(clashing, 4, "conflict"), (outdated, 5, "build-failed")]
)
def test_a_patch_that_has_rotted(cli, upstream, patches, patch, code, status):
    name = patch(patches)
    pin(MIDDLE)
    before = files()
    answer = cli("follow", "--onto", NEWEST[:9], "--write").exits(code)
    assert (answer["status"], answer["commit"], answer["culprit"], files()) == (status, NEWEST, name, before)


def test_the_patch_that_rots_later_is_ready_on_the_middle_commit(cli, upstream, patches):
    outdated(patches)
    pin(OLDEST)
    answer = cli("follow", "--onto", MIDDLE[:9], "--write", "--no-compare").exits(0)
    assert (answer["status"], answer["parity"]["verdict"]) == ("ready", "identical")
    assert cli("patch", "check").exits(0)["commit"] == MIDDLE


def test_the_newest_commit_that_works(cli, upstream, patches):
    line = []
    for commit in (OLDEST, MIDDLE, NEWEST):  # their trees, with a history
        parent = ["-p", line[-1]] if line else []
        line.append(upstream.git("commit-tree", *parent, "-m", commit, upstream.tree(commit)).strip())
    upstream.git("update-ref", "HEAD", line[-1])
    name = clashing(patches)
    harmless(patches)
    pin(line[0])
    answer = cli("follow").exits(4)
    assert (answer["culprit"], answer["last_good"], answer["first_bad"]) == (name, line[1], line[2])


def test_what_upstream_itself_changed(cli, upstream, patches):
    harmless(patches)
    pin(MIDDLE)
    (change,) = cli("follow", "--onto", NEWEST).exits(0)["upstream"]
    assert change["decode"]["rounds"] == change["prefill"]["rounds"] == 3
    shutil.rmtree("patches")
    os.mkdir("patches")
    old = cli("build").exits(0)["builds"][0]["bin_dir"]
    pin(NEWEST)
    assert cli("verify", "--reference", f"{old}/llama-server")["verdict"] == change["bits"] != "inconclusive"


def test_a_kill_at_each_change_to_the_users_files(cli, upstream, patches, home, tmp_path):
    harmless(patches)
    for name in (".editorconfig", "CODEOWNERS"):
        patches.write("taken", name, upstream.git("show", f"{NEWEST}:{name}"))
    pin(OLDEST)
    cli("lock").exits(0)
    before = files()
    for _ in each_kill(tmp_path, home, "follow", "--onto", NEWEST, "--write", "--no-compare"):
        assert (cli("patch", "check", "--locked").exits(0)["commit"], files()) == (OLDEST, before)
    assert cli("patch", "check", "--locked").exits(0)["commit"] == NEWEST
