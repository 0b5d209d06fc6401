"""The file and the recipe that the tests of `patch` work on, and killing a command that changes them."""

import itertools
import os
import shutil
import signal
from pathlib import Path

from support import run_watched

TEXT = "".join(f"line {n}\n" for n in range(1, 41))
RECIPE = """\
# My fork.
source:
  repo: upstream
  commit: {commit}  # a good one

# In order.
patches: [patches]
"""


def changed(**words):
    text = TEXT
    for name, word in words.items():
        text = text.replace(f"line {name[1:]}\n", f"{word}\n")
    return text


def files():
    return {path.name: path.read_bytes() for path in (*Path("patches").iterdir(), Path("recipe.yaml"))}


def statuses(answer):
    return {patch["name"]: patch["status"] for patch in answer.exits(0)["patches"]}


def killed(step, home, *words):
    """Run a command, and kill it before its `step`th change outside the state folder. False if it ends first."""
    changes = itertools.count()

    def watch(event, arguments):
        if event in ("os.rename", "os.remove"):
            path = Path(os.fsdecode(arguments[0]))
            ours = path.is_relative_to(home) and path.name != "journal.json"
            if path.is_absolute() and path.exists() and not ours and next(changes) == step:
                os.kill(os.getpid(), signal.SIGKILL)

    status = run_watched(words, watch).returncode
    assert status in (0, -signal.SIGKILL)
    return status != 0


def each_kill(tmp_path, home, *words):
    """Yields after each kill of the command, which starts every time from the files as they are now."""
    start = tmp_path.with_name(f"{tmp_path.name}-start")
    shutil.copytree(tmp_path, start, ignore=shutil.ignore_patterns("home"))
    for step in itertools.count():
        if not killed(step, home, *words):
            assert step > 4
            return
        yield
        for name in ("patches", "recipe.edit"):
            shutil.rmtree(name, ignore_errors=True)
        shutil.copytree(start, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("upstream"))
