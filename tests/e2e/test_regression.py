"""`follow` and `bisect` on real llama.cpp, with an upstream commit that aborts deep in the context."""

from pathlib import Path

import pytest
from support import Repo, write_recipe

from buildtool.recipe import loading

FILE = "src/llama-batch.cpp"
PLACE = "    out_ids.clear();\n\n    n_used = 0;"
ABORT = "    if (!seq_pos[0].empty() && *seq_pos[0].rbegin() >= 1500) abort();\n"


@pytest.fixture
def upstream(cli, home, tmp_path):
    """Returns the pin, and the three commits after it, of which the second aborts."""
    cli("patch", "check", "upstream").exits(0)
    pin = loading.load_recipe("upstream").recipe.source.commit
    repo = Repo(tmp_path / "upstream")
    (repo.path / ".git/objects/info/alternates").write_text(f"{home}/git/objects\n")
    (repo.path / ".git/shallow").write_text(f"{pin}\n")
    repo.git("reset", "-q", "--hard", pin)
    source = (repo.path / FILE).read_text()
    assert source.count(PLACE) == 1
    commits = [
        repo.commit({"notes": "before\n"}),
        repo.commit({FILE: source.replace(PLACE, ABORT + PLACE)}, "Abort at depth"),
        repo.commit({"notes": "after\n"}),
    ]
    return pin, commits


@pytest.mark.slow  # several builds and whole plans
def test_follow_stays_put_and_bisect_names_the_commit(cli, upstream):
    pin, commits = upstream
    path = write_recipe(
        Path("recipe.yaml"),
        source={"repo": "upstream", "commit": pin},
        build={"arch": "cpu"},
        models={"m": {"fixture": "tiny"}},
        profiles={"p": {"target": "m", "args": "-c 2048 -np 1 -t 1 -ub 128"}},
        verify={"tokens": 8},
    )
    before = path.read_bytes()
    followed = cli("follow", "--write", "--no-compare", "--no-blame").exits(6)
    assert (followed["status"], followed["written"], path.read_bytes()) == ("regression", [], before)
    assert "the case 'depth'" in followed.error

    bisected = cli("bisect", "--bad", "main").exits(0)
    assert (bisected["first_bad"], bisected["subject"]) == (commits[1], "Abort at depth")
