"""Running jobs at the same time, as far as the machine's cores and its card allow."""

import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from buildtool import events, gpu, process
from buildtool.verify.plan.verify_plan import CaseGroup

Item = TypeVar("Item")

_SMALL_MODEL_BYTES = 2**30  # servers of larger models have the machine to themselves
_VRAM_FOR_A_SMALL_MODEL_MIB = 4096  # with its caches and CUDA's own context, and room to spare
_CORES_BESIDE_A_CARD = 2


@dataclass(frozen=True)
class Job(Generic[Item]):
    share: float  # of the machine that it needs, up to 1
    run: Callable[[], Iterator[Item]]


@dataclass(frozen=True)
class _Ended:
    """A job's last message."""

    share: float
    error: BaseException | None


def share_of_machine(group: CaseGroup, *, has_cuda: bool) -> float:
    """Return how much of this machine a group's server needs. The flags are never changed to make it fit."""
    outline = group.check.outline
    if group.tests or outline.model_bytes is None or outline.model_bytes > _SMALL_MODEL_BYTES:
        return 1
    cores = len(os.sched_getaffinity(0))
    if has_cuda and not group.check.profile.cpu_only:
        free_mib = min((card.free_mib for card in gpu.usage()), default=0)
        return min(1, max(_CORES_BESIDE_A_CARD / cores, _VRAM_FOR_A_SMALL_MODEL_MIB / max(free_mib, 1)))
    threads = outline.flags.number("--threads") or cores
    return min(1, max(threads, outline.flags.number("--threads-batch") or 0) / cores)


def run_jobs(jobs: Iterable[Job[Item]], cancel: threading.Event) -> Generator[Item, None, None]:
    """Begin the jobs in order, and yield their items as they come. No job begins once `cancel` is set.

    A job that needs the whole machine runs in the caller's thread. If the caller or a job raises, `cancel`
    is set and the other jobs' processes are killed.
    """
    pool = _Pool[Item]()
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


class _Pool(Generic[Item]):
    """Jobs that run in threads of their own."""

    def __init__(self) -> None:
        self._messages: queue.SimpleQueue[Item | _Ended] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._shares: list[float] = []  # of the jobs that have not ended

    def start(self, job: Job[Item]) -> None:
        thread = threading.Thread(target=self._work, args=(job, events.SideBySide()), daemon=True)
        thread.start()
        self._threads.append(thread)
        self._shares.append(job.share)

    def wait_for_room(self, share: float) -> Iterator[Item]:
        """Yield the jobs' items until this share of the machine is free."""
        while self._shares and round(sum(self._shares) + share, 6) > 1:
            message = self._messages.get()
            if not isinstance(message, _Ended):
                yield message
            elif message.error:
                raise message.error
            else:
                self._shares.remove(message.share)

    def kill(self) -> None:
        for thread in self._threads:
            while thread.is_alive():
                process.kill_children()
                thread.join(0.05)

    def _work(self, job: Job[Item], listener: events.Listener) -> None:
        try:
            with events.listening(listener):
                for item in job.run():
                    self._messages.put(item)
        except BaseException as error:
            self._messages.put(_Ended(job.share, error))
        else:
            self._messages.put(_Ended(job.share, None))
