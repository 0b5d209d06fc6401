"""Children that must not outlive the process that started them."""

import signal
import subprocess
import sys
import time

import pytest

from buildtool.system import process

# Starts a child that has a child of its own, and is killed: in the block, or before `Popen` has returned.
DYING = """
import os, signal, subprocess, sys
from buildtool.system import process

class DyingPopen(subprocess.Popen):
    def __init__(self, command, **options):
        super().__init__(command, **options)
        if command[0] == "sh" and sys.argv[1] == "while starting":
            os.kill(os.getpid(), signal.SIGKILL)

subprocess.Popen = DyingPopen
with process.spawn(["sh", "-c", "sleep 100 & wait"], output=1):
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("moment", ["while starting", "in the block"])
def test_a_child_and_its_own_child_end_with_a_killed_parent(moment):
    # The output ends only when every process that holds it has ended.
    killed = subprocess.run([sys.executable, "-c", DYING, moment], stdout=subprocess.PIPE, timeout=60)
    assert killed.returncode == -signal.SIGKILL


def test_a_signal_does_not_wait_for_the_children_of_threads(tmp_path):
    started = tmp_path / "started"
    command = ["sh", "-c", 'touch "$0"; sleep 30', started]
    with pytest.raises(KeyboardInterrupt), process.threads_for_children(1) as pool:
        running, queued = [pool.submit(process.run_captured, command) for _ in range(2)]
        while not started.exists():
            time.sleep(0.01)
        raise KeyboardInterrupt
    assert running.result().code == -signal.SIGKILL
    assert queued.cancelled()
