"""Doing work beside a plan's cases, on a machine that has cores and memory to spare."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from buildtool.system import process
from buildtool.verify.cases.request_session import Checkpoint, WorkStopped
from buildtool.verify.runners.side_by_side import MANY_CORES

# Compilers on every core must leave enough memory for the servers.
_AMPLE_BYTES_FOR_A_CORE = 4 * 2**30


def has_cores_to_spare() -> bool:
    """Return whether this machine can compile and run a plan's cases at the same time."""
    cores = len(os.sched_getaffinity(0))
    return cores >= MANY_CORES and psutil.virtual_memory().available >= cores * _AMPLE_BYTES_FOR_A_CORE


@contextmanager
def working_ahead(work: Callable[[Checkpoint], object]) -> Iterator[Callable[[], None]]:
    """Do work in a silent thread during the block, and yield a function that waits for its end.

    The work's only effect must be to fill the store. Its errors are dropped, since whoever needs its result does
    it again. If the block ends first, this command's child processes are killed, and the work's checkpoint raises.
    """
    cancel = threading.Event()

    def checkpoint() -> None:
        if cancel.is_set():
            raise WorkStopped

    def work_silently() -> None:
        with suppress(Exception, WorkStopped):
            work(checkpoint)

    thread = threading.Thread(target=work_silently, daemon=True)
    thread.start()
    try:
        yield thread.join
    finally:
        cancel.set()
        while thread.is_alive():
            process.kill_children()
            thread.join(0.05)
