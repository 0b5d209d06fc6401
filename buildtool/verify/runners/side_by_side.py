"""Running jobs at the same time, as far as the machine's cores and its card allow."""

import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from buildtool import events
from buildtool.system import gpu, process
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.runners import operator_tests, vram_shortage

Item = TypeVar("Item")

_CORES_FOR_A_GPU_SERVER = 2
# Operator tests on a card run beside servers only if they take no more than this share of its free VRAM.
_MOST_SHARE_FOR_OPERATOR_TESTS = 0.5
# With fewer cores, work that can use them all gains nothing by running beside other work.
MANY_CORES = 8


@dataclass(frozen=True)
class ParallelJob(Generic[Item]):
    """Work that yields items, and that needs a share of the machine while it runs."""

    # The share is 1 for the whole machine.
    share: float
    run: Callable[[], Iterator[Item]]


@dataclass(frozen=True)
class _JobEnded:
    """The last message of a job, with the error that ended the job if there was any."""

    share: float
    error: BaseException | None


def share_of_machine(group: CaseGroup, *, has_cuda: bool) -> float:
    """Return the share of this machine, from 0 to 1, that a group needs.

    The share follows from the profile's flags, which are never changed to make a server fit.
    """
    cores = len(os.sched_getaffinity(0))
    if group.tests:
        return _share_for_tests(group, cores)

    check = group.check
    outline = check.outline
    # A server of a model that is neither small nor thin has the machine to itself.
    ample_vram_mib = vram_shortage.ample_vram_mib(check)
    if ample_vram_mib is None:
        return 1

    if has_cuda and (check.is_thin or not check.profile.cpu_only):
        share_of_cores = _CORES_FOR_A_GPU_SERVER / cores
        share_of_vram = ample_vram_mib / max(gpu.read_least_free_mib(outline.flags.env), 1)
        return min(1, max(share_of_cores, share_of_vram))

    threads = outline.flags.number("--threads") or cores
    batch_threads = outline.flags.number("--threads-batch") or 0
    return min(1, max(threads, batch_threads) / cores)


def _share_for_tests(group: CaseGroup, cores: int) -> float:
    """Return the share of this machine that a group of operator tests or unit tests needs."""
    if cores < MANY_CORES or group.device == "CPU":
        return 1
    # Unit tests are compiled and run one at a time, and see no card.
    if group.kind == "unit tests":
        return 1 / cores
    # Operator tests keep the cores busy and leave the card idle, and servers on the card do the opposite.
    share_of_vram = operator_tests.ample_vram_mib() / max(gpu.read_least_free_mib({}), 1)
    return share_of_vram if share_of_vram <= _MOST_SHARE_FOR_OPERATOR_TESTS else 1


def run_jobs(jobs: Iterable[ParallelJob[Item]], cancel: threading.Event) -> Generator[Item, None, None]:
    """Begin the jobs in order, and yield their items as they come. No job begins once `cancel` is set.

    A job that needs the whole machine runs in the caller's thread. If the caller or a job raises, `cancel`
    is set and the other jobs' processes are killed.
    """
    pool = _JobPool[Item]()
    try:
        for job in jobs:
            yield from pool.wait_for_room(job.share)
            if cancel.is_set():
                break
            if job.share >= 1:
                yield from job.run()
            else:
                pool.start(job)
        yield from pool.wait_for_room(1)
    except BaseException:
        cancel.set()
        pool.kill()
        raise


class _JobPool(Generic[Item]):
    """Runs each job in a thread of its own, and collects the items that the jobs yield."""

    def __init__(self) -> None:
        self._messages: queue.SimpleQueue[Item | _JobEnded] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._running_shares: list[float] = []

    def start(self, job: ParallelJob[Item]) -> None:
        """Begin a job in a new thread."""
        thread = threading.Thread(
            target=self._run_job, args=(job, events.WorkerThreadListener()), daemon=True
        )
        thread.start()
        self._threads.append(thread)
        self._running_shares.append(job.share)

    def wait_for_room(self, share: float) -> Iterator[Item]:
        """Yield the jobs' items until this share of the machine is free. Raises the error of a job that fails."""
        while self._running_shares and round(sum(self._running_shares) + share, 6) > 1:
            message = self._messages.get()
            if not isinstance(message, _JobEnded):
                yield message
            elif message.error:
                raise message.error
            else:
                self._running_shares.remove(message.share)

    def kill(self) -> None:
        """Kill this command's child processes until every job's thread has ended."""
        for thread in self._threads:
            while thread.is_alive():
                process.kill_children()
                thread.join(0.05)

    def _run_job(self, job: ParallelJob[Item], listener: events.ProgressListener) -> None:
        """Run a job, and put its items and then its end in the queue."""
        try:
            with events.reporting_to(listener):
                for item in job.run():
                    self._messages.put(item)
        except BaseException as error:
            self._messages.put(_JobEnded(job.share, error))
        else:
            self._messages.put(_JobEnded(job.share, None))
