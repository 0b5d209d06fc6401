"""Two runs of `publish` with state folders of their own, which overlap at a chosen request."""

import os
import re
import subprocess
import sys

# The program itself, except that it pauses for a hundredth of each time, and never takes a lease over.
_PROGRAM = """
import time
from buildtool.cli import main
from buildtool.net import retrying, write_lease
from buildtool.release.oci import base_images
retrying.sleep = lambda seconds: time.sleep(seconds / 100)
write_lease._TAKEOVER_SECONDS = 10**6
base_images.DEFAULT_BASE_IMAGE = {base!r}
main.main()
"""


def publish_overlapping(server, place, pattern, folder):
    """Carry the folders `one` and `two` to a place. The request of the first run that matches is held back until
    the second run has ended or says that it waits.
    """
    from buildtool.release.oci.base_images import DEFAULT_BASE_IMAGE

    def start(name):
        command = [sys.executable, "-c", _PROGRAM.format(base=DEFAULT_BASE_IMAGE), "publish", "--from", name]
        env = os.environ | {"BUILDTOOL_HOME": str(folder / f"home-{name}")}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        runs.append(subprocess.Popen([*command, "--to", place], env=env, **output))
        return runs[-1]

    def hold_back(line):
        if len(runs) == 1 and re.match(pattern, line):
            any("Waiting for another run" in said for said in start("two").stdout)

    runs, server.before = [], hold_back
    start("one")
    try:
        for child in runs:
            said = child.communicate(timeout=120)[0]
            assert child.returncode == 0, said
    finally:
        for child in runs:
            child.kill()
    assert len(runs) == 2
