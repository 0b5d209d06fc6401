"""Tracing where the card's time goes in one request of hybrid_speed.py."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from seeded_conversations import Timing

from buildtool.bench.kernel_times import add_up_launches
from buildtool.coverage.launches import KernelTimer


@dataclass(frozen=True)
class Trace:
    """The GPU's time for one unit of work. Time in which kernels or copies overlap counts for the earlier one."""

    kernel_ms: dict[str, float]
    launches: float
    wall_ms: float


def trace_request(request: Callable[[], Timing], timer: KernelTimer) -> Trace:
    """Run one more request with every kernel and copy recorded."""
    with timer.record() as recorded:
        timing = request()

    # A request may do other work before the part that the server times.
    timed_start_ns = max(launch.end_ns for launch in recorded) - round(timing.ms * 1e6)
    timed_launches = [launch for launch in recorded if launch.start_ns >= timed_start_ns]
    microseconds: Counter[str] = Counter()
    for symbol, use in add_up_launches(timed_launches).items():
        microseconds[function_name(symbol)] += round(1000 * use.ms)
    ms_per_unit = {name: total / 1000 / timing.work for name, total in microseconds.most_common()}
    kernel_count = sum(not launch.is_copy for launch in timed_launches)
    return Trace(ms_per_unit, kernel_count / timing.work, timing.ms / timing.work)


def function_name(mangled: str) -> str:
    """A kernel's name without its template arguments."""
    if prefix := re.match(r"_Z(\d+)", mangled):
        return mangled[prefix.end() :][: int(prefix[1])]
    return mangled
