"""Tracing where the card's time goes in one request of hybrid_speed.py."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from seeded_conversations import Timing

from buildtool.bench.kernel_times import add_up_launches
from buildtool.changes.cubins import demangle_kernels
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
    kernel_symbols = [launch.symbol for launch in timed_launches if not launch.is_copy]
    # All instances of a template count as one kernel.
    names_by_symbol = {
        kernel.symbol: kernel.name.partition("<")[0] for kernel in demangle_kernels(set(kernel_symbols))
    }
    microseconds: Counter[str] = Counter()
    for symbol, use in add_up_launches(timed_launches).items():
        microseconds[names_by_symbol.get(symbol, symbol)] += round(1000 * use.ms)
    ms_per_unit = {name: total / 1000 / timing.work for name, total in microseconds.most_common()}
    return Trace(ms_per_unit, len(kernel_symbols) / timing.work, timing.ms / timing.work)
