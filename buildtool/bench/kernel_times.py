"""The time of each CUDA kernel that differs between two arms, before and after."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from buildtool import events
from buildtool.bench import stats
from buildtool.bench.arms import BenchPlan
from buildtool.bench.bench_report import (
    KERNEL_PHASES,
    ArmPair,
    KernelChange,
    KernelComparison,
    KernelDifference,
    KernelSample,
    KernelUse,
)
from buildtool.changes import cubins
from buildtool.coverage.launches import KernelLaunch
from buildtool.server import environment
from buildtool.state import store

_NOT_LAUNCHED = KernelUse(launches=0, ms=0)
_SamplePairs = Sequence[tuple[KernelSample, KernelSample]]
"""For each round, the sample from before and the one from after."""


def list_timed_pairs(pairs: Sequence[ArmPair]) -> list[ArmPair]:
    """Return the pairs whose kernels are compared. An arm without the draft does other work altogether."""
    return [pair for pair in pairs if pair.kind != "no-draft"]


def add_up_launches(launches: Sequence[KernelLaunch]) -> dict[str, KernelUse]:
    """Return each kernel's launches and time, by its symbol.

    Time in which kernels overlap counts for the one that started first, so the sum is the time that the card was busy.
    """
    durations: dict[str, list[int]] = defaultdict(list)
    busy_until_by_card: dict[int, int] = defaultdict(int)
    for launch in sorted(launches, key=lambda launch: launch.start_ns):
        busy_until = busy_until_by_card[launch.card]
        durations[launch.symbol].append(max(0, launch.end_ns - max(launch.start_ns, busy_until)))
        busy_until_by_card[launch.card] = max(busy_until, launch.end_ns)
    return {
        symbol: KernelUse(launches=len(nanoseconds), ms=sum(nanoseconds) / 1e6)
        for symbol, nanoseconds in durations.items()
    }


def compare_kernels(plan: BenchPlan, samples: Sequence[KernelSample]) -> Iterator[KernelComparison]:
    """Yield a comparison for each pair of arms and each phase that both arms were timed in."""
    binaries = {arm.name: arm.build.binary for arm in plan.arms}
    samples_by_run = {(sample.arm, sample.phase, sample.round): sample for sample in samples}
    rounds = sorted({sample.round for sample in samples})
    for pair in list_timed_pairs(plan.pairs):
        for phase in KERNEL_PHASES:
            sample_pairs = []
            for round_number in rounds:
                before = samples_by_run.get((pair.against, phase, round_number))
                after = samples_by_run.get((pair.arm, phase, round_number))
                if before and after:
                    sample_pairs.append((before, after))
            if sample_pairs:
                changed_symbols = find_changed_symbols(binaries[pair.against], binaries[pair.arm])
                yield _compare_phase(pair, sample_pairs, changed_symbols)


@cache
def find_changed_symbols(binary_before: Path, binary_after: Path) -> frozenset[str]:
    """Return the symbols of the kernels whose machine code is new in the second of two servers."""
    if binary_before == binary_after:
        return frozenset()
    with store.scratch_folder("cubins") as scratch, events.step("Find the kernels that changed"):
        files_before = [binary_before, *environment.find_own_libraries(binary_before)]
        files_after = [binary_after, *environment.find_own_libraries(binary_after)]
        cubins_before = cubins.extract_cubins(files_before, scratch / "before")
        cubins_after = cubins.extract_cubins(files_after, scratch / "after")
        kernels_before = cubins.read_kernels(cubins_before, unless_in=cubins_after)
        kernels_after = cubins.read_kernels(cubins_after, unless_in=cubins_before)
    return frozenset(cubins.changed_symbols(kernels_before, kernels_after))


def _compare_phase(
    pair: ArmPair, sample_pairs: _SamplePairs, changed_symbols: Collection[str]
) -> KernelComparison:
    """Return the kernels that differ in one phase, with the largest change in time first, and the sums."""
    all_symbols = {symbol for before, after in sample_pairs for symbol in (*before.kernels, *after.kernels)}
    differences: dict[str, KernelDifference] = {}
    for symbol in all_symbols:
        if difference := _find_difference(symbol, sample_pairs, changed_symbols):
            differences[symbol] = difference

    kernels = []
    for kernel in cubins.demangle_kernels(differences):
        change = _compare_symbols(kernel.name, {kernel.symbol}, sample_pairs)
        kernels.append(change.replace(symbol=kernel.symbol, difference=differences[kernel.symbol]))
    kernels.sort(key=lambda kernel: -abs(kernel.after.ms - kernel.before.ms))
    return KernelComparison(
        **dict(pair),
        phase=sample_pairs[0][0].phase,
        same_output=all(before.output_hash == after.output_hash for before, after in sample_pairs),
        kernels=tuple(kernels),
        differing=_compare_symbols("all that differ", differences.keys(), sample_pairs),
        total=_compare_symbols("all kernels", all_symbols, sample_pairs),
    )


def _find_difference(
    symbol: str, sample_pairs: _SamplePairs, changed_symbols: Collection[str]
) -> KernelDifference | None:
    """Return how a kernel differs between the arms, or None if the same code is launched equally often.

    A patch that replaces or fuses kernels leaves the old ones' code alone, so launches count as well as code.
    """
    launches_before = [before.kernels.get(symbol, _NOT_LAUNCHED).launches for before, _ in sample_pairs]
    launches_after = [after.kernels.get(symbol, _NOT_LAUNCHED).launches for _, after in sample_pairs]
    if not any(launches_before):
        return "only after"
    if not any(launches_after):
        return "only before"
    if symbol in changed_symbols:
        return "code"
    return "launches" if launches_before != launches_after else None


def _compare_symbols(name: str, symbols: Collection[str], sample_pairs: _SamplePairs) -> KernelChange:
    """Return the medians of some kernels' sum before and after, and its paired change in speed."""
    uses_before = [_add_up(before.kernels, symbols) for before, _ in sample_pairs]
    uses_after = [_add_up(after.kernels, symbols) for _, after in sample_pairs]
    change = None
    if all(use.ms for use in (*uses_before, *uses_after)):
        ratios = [before.ms / after.ms for before, after in zip(uses_before, uses_after, strict=True)]
        change = stats.paired_change(ratios)
    return KernelChange(
        name=name, before=_median_use(uses_before), after=_median_use(uses_after), change=change
    )


def _add_up(kernels: Mapping[str, KernelUse], symbols: Collection[str]) -> KernelUse:
    uses = [kernels[symbol] for symbol in symbols if symbol in kernels]
    return KernelUse(launches=sum(use.launches for use in uses), ms=sum(use.ms for use in uses))


def _median_use(uses: Sequence[KernelUse]) -> KernelUse:
    return KernelUse(
        launches=statistics.median_low(use.launches for use in uses),
        ms=statistics.median(use.ms for use in uses),
    )
