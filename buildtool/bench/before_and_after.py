"""A build's speed and VRAM beside those of the server that it would replace."""

from dataclasses import dataclass

from buildtool.bench import overview, stats
from buildtool.bench.bench_report import BenchGroup, BenchReport, PairedChange, PairedDifference
from buildtool.bench.overview import ArmSpeed
from buildtool.errors import SmokeError


@dataclass(frozen=True)
class BeforeAndAfter:
    """The figures of two servers under one profile, and whether they were shown to differ.

    A difference is shown unless its `verdict` is `not separated`. Each is None if a side lacks that figure.
    """

    report: BenchReport  # which `report_files.save_report` can write
    depth: int
    after: ArmSpeed
    before: ArmSpeed | None = None
    why_no_before: str | None = None
    decode: PairedChange | None = None
    prefill: PairedChange | None = None
    vram_mib: PairedDifference | None = None  # after less before


def from_report(report: BenchReport) -> BeforeAndAfter:
    """Return the figures of a benchmark of a candidate and its reference at one depth.

    Raises `SmokeError` if the candidate was not measured.
    """
    group = report.groups[0]
    (depth,) = report.settings.depths
    candidate, *other_arms = group.arms
    after = overview.find_arm_speed(group, candidate.name, depth)
    if after is None:
        raise SmokeError(
            f"The build could not be measured. {candidate.reason}",
            str(candidate.hint),
            id="speed-not-measured",
        )
    if not other_arms:
        return BeforeAndAfter(report, depth, after, why_no_before="It is the same build.")
    (reference,) = other_arms
    before = overview.find_arm_speed(group, reference.name, depth)
    if before is None:
        return BeforeAndAfter(report, depth, after, why_no_before=reference.reason)

    (comparison,) = overview.list_overall_comparisons(group, depth)
    peaks_before = _peak_vram_by_round(group, reference.name)
    peaks_after = _peak_vram_by_round(group, candidate.name)
    vram_differences = [
        mib - peaks_before[number] for number, mib in peaks_after.items() if number in peaks_before
    ]
    return BeforeAndAfter(
        report,
        depth,
        after,
        before,
        decode=comparison.rate_change,
        prefill=comparison.prefill,
        vram_mib=stats.paired_difference(vram_differences) if vram_differences else None,
    )


def _peak_vram_by_round(group: BenchGroup, arm: str) -> dict[int, float]:
    peaks: dict[int, float] = {}
    for sample in group.samples:
        if sample.arm == arm and sample.peak_vram_mib:
            peaks[sample.round] = max(sample.peak_vram_mib, peaks.get(sample.round, 0))
    return peaks
