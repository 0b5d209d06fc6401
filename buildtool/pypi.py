"""Calling pip, so that the user's index, proxy and certificate settings hold."""

import os
import sys
from pathlib import Path

from buildtool import process


def pip(arguments: list[str | Path], log: Path) -> process.Result:
    # PIP_USER would clash with --target; nothing here is installed into an environment.
    env = {**os.environ, "PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0", "PIP_ROOT_USER_ACTION": "ignore"}
    command: process.Command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input"]
    return process.run_logged([*command, *arguments], log, env=env, cwd=log.parent)
