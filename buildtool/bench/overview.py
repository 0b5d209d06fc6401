"""A benchmark in brief: each arm's figures over all prompts, and the sentence that says what it found."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from buildtool.bench import acceptance, tables
from buildtool.bench.bench_report import (
    ALL_PROMPTS,
    FRESH,
    ArmComparison,
    BenchGroup,
    BenchReport,
    PairKind,
)
from buildtool.formats.report_pages import TextTable

# Of the comparisons that a group has, the first of these kinds is the one that its user asked about.
_KINDS_BY_INTEREST: tuple[PairKind, ...] = ("sweep", "profile", "variant", "reference", "no-draft")
_PARITY_CLAUSES = {"identical": "the logits are identical", "differs": "the logits differ"}


@dataclass(frozen=True)
class ArmSpeed:
    """An arm's fresh figures at one depth. A speed is the geometric mean of the prompts' medians, in tokens a second.

    With several streams, `decode` is their total over the whole request.
    """

    decode: float
    prefill: float | None
    vram_mib: float | None  # at its peak; None without a card


def find_arm_speed(group: BenchGroup, arm: str, depth: int | None) -> ArmSpeed | None:
    """Return an arm's figures, or None if it has none at this depth. The depth is None in a run without depths."""
    rows = [row for row in group.rows if row.arm == arm and row.state == FRESH and depth in (None, row.depth)]
    if not rows:
        return None
    prefill_rates = [row.prefill_tps.median for row in rows if row.prefill_tps]
    return ArmSpeed(
        decode=statistics.geometric_mean(row.rate.median for row in rows),
        prefill=statistics.geometric_mean(prefill_rates) if prefill_rates else None,
        vram_mib=max((row.peak_vram_mib.max for row in rows if row.peak_vram_mib), default=None),
    )


def list_overall_comparisons(group: BenchGroup, depth: int | None) -> list[ArmComparison]:
    """Return each pair's fresh comparison over all prompts at one depth, with the kind of most interest first."""
    fresh = [
        comparison
        for comparison in group.comparisons
        if comparison.state == FRESH and depth in (None, comparison.depth)
    ]
    # A single prompt has no comparison over all prompts.
    overall = [comparison for comparison in fresh if comparison.prompt == ALL_PROMPTS] or fresh
    return sorted(overall, key=lambda comparison: _KINDS_BY_INTEREST.index(comparison.kind))


def make_table(report: BenchReport) -> TextTable:
    """Return a row for each profile, depth and arm. An arm's further comparisons follow on rows of their own."""
    rows: list[dict[str, str]] = []
    for group in report.groups:
        for depth in report.settings.depths or [None]:
            for arm in group.arms:
                labels = {
                    "profile": _name_group(report, group) if len(report.groups) > 1 else "",
                    "depth": f"{depth:,}" if depth else "",
                    "arm": arm.name,
                }
                rows += _rows_of_arm(group, labels, depth, report.settings.streams)
    table = TextTable.from_rows(rows)
    return TextTable(table.headings, [[cell.strip() for cell in row] for row in table.rows])


def _rows_of_arm(
    group: BenchGroup, labels: dict[str, str], depth: int | None, streams: int
) -> list[dict[str, str]]:
    arm = labels["arm"]
    rate_name = "decode" if streams == 1 else "total"
    speed = find_arm_speed(group, arm, depth)
    if speed is None:
        return [labels | {f"{rate_name} tok/s": "failed"}]
    accepted = [
        row for row in group.acceptance if (row.arm, row.prompt, row.depth) == (arm, ALL_PROMPTS, depth)
    ]
    figures = labels | {
        f"{rate_name} tok/s": tables.format_number(speed.decode),
        "prefill tok/s": tables.format_number(speed.prefill) if speed.prefill else "",
        "VRAM MiB": f"{speed.vram_mib:,.0f}" if speed.vram_mib else "",
        "accepted": f"{accepted[0].rate:.1%}" if accepted else "",
    }
    comparisons = [
        {"against": comparison.against, "change": tables.format_change(comparison)}
        for comparison in list_overall_comparisons(group, depth)
        if comparison.arm == arm
    ]
    first_comparison, *further_comparisons = comparisons or [{}]
    # A space keeps a cell blank, where an empty one would get a dash.
    blanks = {heading: " " for heading, cell in figures.items() if cell}
    return [figures | first_comparison, *(blanks | comparison for comparison in further_comparisons)]


def describe_finding(report: BenchReport) -> str:
    """Return one sentence with the main result, at the greatest depth that was reached, and the verdict on parity."""
    measured_groups = [group for group in report.groups if group.rows]
    if not measured_groups:
        return "No arm could be measured."
    if len(measured_groups) == 1:
        clauses = _describe_group(report, measured_groups[0])
    else:
        clauses = [_describe_groups(report, measured_groups)]
    if failed_count := sum(len(group.failed_arms) for group in report.groups):
        clauses.append("1 arm failed" if failed_count == 1 else f"{failed_count} arms failed")
    if report.gate:
        clauses.append(f"the limit on slowdown: {report.gate.status}")
    if report.parity:
        clauses.append(_PARITY_CLAUSES.get(report.parity.verdict, f"parity is {report.parity.verdict}"))
    else:
        clauses.append("parity was not checked")
    return f"{'; '.join(clauses)}."


def _name_group(report: BenchReport, group: BenchGroup) -> str:
    has_several_arches = len({other.arch for other in report.groups}) > 1
    return f"{group.profile} on arch {group.arch}" if has_several_arches else group.profile


def _greatest_depth(report: BenchReport, group: BenchGroup) -> int | None:
    """Return the greatest depth at which arms were compared, or else measured. A run without depths has None."""
    if not report.settings.depths:
        return None
    return max(result.depth or 0 for result in group.comparisons or group.rows)


def _describe_group(report: BenchReport, group: BenchGroup) -> list[str]:
    """Return the clauses on one profile: its speed, and what is known of its drafts and its kernels."""
    depth = _greatest_depth(report, group)
    place = f"On {_name_group(report, group)}" + (f" at a depth of {depth:,}" if depth else "")
    speed = _describe_sweep(group, depth) or _describe_main_comparison(group, depth)
    clauses = [f"{place}, {speed}", _describe_acceptance(group, depth), _describe_kernels(group)]
    return [clause for clause in clauses if clause]


def _describe_sweep(group: BenchGroup, depth: int | None) -> str | None:
    """Name the fastest arm of a sweep if it is separated from the rest. Return None unless two arms are ranked."""
    ranks = [rank for rank in group.ranking if rank.depth == depth]
    if len(ranks) < 2:
        return None
    first, *others = ranks
    close_ranks = [rank for rank in others if rank.behind and rank.behind.verdict != "slower"]
    rival = (close_ranks or others)[0]
    rates = f"{tables.format_number(first.rate)} against {tables.format_number(rival.rate)} tok/s"
    if close_ranks:
        return f"no arm is shown to be the fastest: {first.arm} is not separated from {rival.arm}, at {rates}"
    return f"{first.arm} is the fastest of {len(ranks)} arms, ahead of {rival.arm} at {rates}"


def _describe_main_comparison(group: BenchGroup, depth: int | None) -> str:
    comparisons = list_overall_comparisons(group, depth)
    if not comparisons:
        arm = next(row.arm for row in group.rows if depth in (None, row.depth))
        lone_speed = find_arm_speed(group, arm, depth)
        assert lone_speed
        return f"{_refer_to(arm)} runs at {tables.format_number(lone_speed.decode)} tok/s, with nothing to compare"

    # Of several variants, the fastest is reported.
    rivals = [comparison for comparison in comparisons if comparison.kind == comparisons[0].kind]
    comparison = max(rivals, key=lambda comparison: comparison.delta)
    speed = find_arm_speed(group, comparison.arm, depth)
    baseline = find_arm_speed(group, comparison.against, depth)
    assert speed and baseline
    relation = "not separated from" if comparison.verdict == "not separated" else f"{comparison.verdict} than"
    description = (
        f"{_refer_to(comparison.arm)} is {relation} {_refer_to(comparison.against)}: "
        f"{tables.format_number(speed.decode)} against {tables.format_number(baseline.decode)} tok/s, "
        f"{tables.format_delta(comparison)}"
    )
    prefill = comparison.prefill
    if prefill and prefill.verdict != "not separated":
        description += f", and its prefill is {prefill.verdict}, {tables.format_delta(prefill)}"
    return description


def _refer_to(arm: str) -> str:
    """Return an arm's name as a sentence uses it."""
    if arm == "no draft":
        return "the same with no draft"
    return f"the {arm}" if arm.partition(" ")[0] in ("candidate", "reference", "profile") else arm


def _describe_acceptance(group: BenchGroup, depth: int | None) -> str | None:
    """Say which of a sweep's two best drafts is accepted more. Return None unless the sweep has several drafts."""
    leaders = acceptance.rank_sweep_points(
        [row for row in group.acceptance if row.depth == depth], group.pairs
    )
    if len({arm.draft for arm in group.arms if arm.name in leaders}) < 2:
        return None
    for comparison in group.acceptance_comparisons:
        is_overall = comparison.prompt == ALL_PROMPTS and comparison.depth == depth
        if not is_overall or {comparison.arm, comparison.against} != set(leaders[:2]):
            continue
        rate = comparison.rate
        relation = {"higher": "accepted more than", "lower": "accepted less than"}.get(
            rate.verdict, "not separated in acceptance from"
        )
        evidence = f"over {rate.pairs} {comparison.paired_over}"
        if rate.low is None:
            evidence = "from too few distinct texts for an interval"
        return f"{comparison.arm} is {relation} {comparison.against}, {tables.format_points(rate)} {evidence}"
    return None


def _describe_kernels(group: BenchGroup) -> str | None:
    """Give the time in decode of the kernels that differ, for the first pair whose kernels were timed."""
    comparison = next((comparison for comparison in group.kernel_times if comparison.phase == "decode"), None)
    if comparison is None:
        return None
    if not comparison.kernels:
        return "no kernel that decode launches differs"
    differing = comparison.differing
    return (
        f"in decode, the kernels that differ take {differing.after.ms:,.2f} ms in {_refer_to(comparison.arm)} "
        f"and {differing.before.ms:,.2f} ms in {_refer_to(comparison.against)}"
    )


def _describe_groups(report: BenchReport, groups: Sequence[BenchGroup]) -> str:
    """Say on how many profiles the arm of most interest is faster, slower or not separated."""
    comparisons_by_group = [
        list_overall_comparisons(group, _greatest_depth(report, group)) for group in groups
    ]
    # What the most profiles have in common is reported.
    pair_counts = Counter(
        (comparison.arm, comparison.against)
        for comparisons in comparisons_by_group
        for comparison in comparisons
    )
    if not pair_counts:
        return f"{len(groups)} profiles were measured, with nothing to compare"
    ((arm, against), profile_count), *_ = pair_counts.most_common()

    deltas_by_verdict: dict[str, list[float]] = {"faster": [], "slower": [], "not separated": []}
    for comparisons in comparisons_by_group:
        for comparison in comparisons:
            if (comparison.arm, comparison.against) == (arm, against):
                deltas_by_verdict[comparison.verdict].append(comparison.delta)
    parts = []
    for verdict, deltas in deltas_by_verdict.items():
        if deltas:
            extremes = " to ".join(dict.fromkeys(f"{delta:+.1%}" for delta in (min(deltas), max(deltas))))
            parts.append(f"{verdict} on {len(deltas)} ({extremes})")
    scope = f"Of {profile_count} profiles compared" if profile_count > 1 else "Of 1 profile compared"
    return f"{scope} with {_refer_to(against)}, {_refer_to(arm)} is {' and '.join(parts)}"
