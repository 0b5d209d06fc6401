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

Item = TypeVar("Item")

# A server of a larger model has the machine to itself.
_SMALL_MODEL_BYTES = 2**30
# This includes the model's caches and CUDA's own context, with room to spare.
_VRAM_FOR_A_SMALL_MODEL_MIB = 4096
_CORES_FOR_A_GPU_SERVER = 2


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
    outline = group.check.outline
    if group.tests or outline.model_bytes is None or outline.model_bytes > _SMALL_MODEL_BYTES:
        return 1

    cores = len(os.sched_getaffinity(0))
    if has_cuda and not group.check.profile.cpu_only:
        free_mib = min((card.free_mib for card in gpu.read_memory_per_card()), default=0)
        share_of_cores = _CORES_FOR_A_GPU_SERVER / cores
        share_of_vram = _VRAM_FOR_A_SMALL_MODEL_MIB / max(free_mib, 1)
        return min(1, max(share_of_cores, share_of_vram))

    threads = outline.flags.number("--threads") or cores
    batch_threads = outline.flags.number("--threads-batch") or 0
    return min(1, max(threads, batch_threads) / cores)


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
