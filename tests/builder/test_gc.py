import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import BUILDTOOL, free_port, run, service

from buildtool.state import store

pytestmark = pytest.mark.compile


@pytest.fixture
def builds(cli, recipe, patches, fresh_home):
    """Two builds, of which the first was used long ago."""
    old = Path(cli("build", recipe("old"))["builds"][0]["bin_dir"]).parent
    patches.harmless()
    new = Path(cli("build", recipe())["builds"][0]["bin_dir"]).parent
    run("find", old, "-exec", "touch", "-h", "-d", "last year", "{}", "+")
    return old, new


def test_the_least_recently_used_goes_first(cli, builds):
    old, new = builds
    size = cli("gc").exits(0)["bytes_after"]
    assert old.exists()
    planned = cli("gc", "--max-size", size - 8192, "--dry-run")
    assert ([entry["path"] for entry in planned["removed"]], old.exists()) == ([str(old)], True)
    assert cli("gc", "--max-size", size - 8192)["bytes_after"] <= size - 8192
    assert (old.exists(), new.exists()) == (False, True)


def test_a_pinned_commit_outlives_everything_else(cli, builds, recipe, mini, fresh_home):
    assert "over the budget" in cli("gc", "--max-size", "0").exits(0).said
    assert not [*fresh_home.glob("builds/*"), *fresh_home.glob("workspaces/*"), *fresh_home.glob("logs/*")]
    assert not cli("build", recipe(source={"repo": "gone", "commit": mini.first})).exits(0)["builds"][0][
        "cached"
    ]


def test_a_running_server_keeps_its_build(cli, builds):
    old, new = builds
    port = free_port()
    with service([old / "bin/llama-server", "--port", port], port):
        assert str(old) in [entry["path"] for entry in cli("gc", "--max-size", "0")["in_use"]]
    assert (old.exists(), new.exists()) == (True, False)


def test_what_another_run_holds_stays(builds, fresh_home):
    old, new = builds
    killed = (
        "import os; from buildtool.state import store; print(store.command_folder(), flush=True); os._exit(0)"
    )
    abandoned = Path(run(sys.executable, "-c", killed).strip())
    assert abandoned.is_dir()
    store.mark_in_use(old)
    log = store.create_log("live")
    with store.scratch_folder("live") as live:
        subprocess.run([*BUILDTOOL, "gc", "--max-size", "0"], check=True)
        assert [path.exists() for path in (old, live, log, new, abandoned)] == [
            True,
            True,
            True,
            False,
            False,
        ]
    store.end_command()


def test_a_toolkit_stays_while_a_build_links_to_it(cli, builds, fresh_home):
    old, _ = builds
    used, spare = (fresh_home / "toolkits" / name for name in ("cuda-13.0", "cuda-12.9"))
    for toolkit in (used, spare):
        toolkit.mkdir(parents=True)
        (toolkit / "libcudart.so.13").touch()
        (toolkit / "complete").touch()
        os.utime(toolkit, (0, 0))
    (old / "bin/libcudart.so.13").symlink_to(used / "libcudart.so.13")
    with (old / "build.json").open():
        cli("gc", "--max-size", "0").exits(0)
    assert (used.exists(), spare.exists()) == (True, False)
