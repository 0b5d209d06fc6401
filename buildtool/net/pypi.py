"""Calling pip, so that the user's index, proxy and certificate settings hold."""

import os
import sys
from pathlib import Path

from buildtool.net.download import DownloadError
from buildtool.state import store
from buildtool.system import diagnosis, process


def run_pip(arguments: list[str | Path], log: Path) -> process.ProcessResult:
    """Run pip with these arguments, logging to `log`, and return its result."""
    # PIP_USER would clash with --target; nothing here is installed into an environment.
    env = {**os.environ, "PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0", "PIP_ROOT_USER_ACTION": "ignore"}
    command: process.CommandLine = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input"]
    return process.run_logged([*command, *arguments], log, env=env, cwd=log.parent)


def download_sdist(release: str, sha256: str, work: Path) -> Path:
    """Download the source distribution NAME==VERSION into `work`, and return its path.

    Pip checks the hash before it unpacks the file.
    """
    requirements_file = work / "wanted.txt"
    requirements_file.write_text(f"{release} --hash=sha256:{sha256}\n")
    log = store.create_log("pip")
    package = release.partition("==")[0]
    flags = ["--no-deps", "--no-binary", package, "--require-hashes", "--progress-bar", "off"]
    download_folder = work / "download"
    result = run_pip(["download", *flags, "-r", requirements_file, "-d", download_folder], log)
    if not result.ok:
        raise DownloadError(f"{diagnosis.diagnose(result.output).cause} (log: {log})")
    return next(download_folder.iterdir())
