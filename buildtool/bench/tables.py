"""The results as tables of text, which the terminal, Markdown and HTML all show.

The template bench.html.j2 calls this module's public functions by their names.
"""

import shlex
from collections.abc import Iterable

from buildtool.bench.bench_report import (
    ALL_PROMPTS,
    FRESH,
    AcceptanceComparison,
    ArmComparison,
    ArmResult,
    BenchGroup,
    BenchMachine,
    BenchReport,
    BenchRow,
    KernelChange,
    KernelComparison,
    PairedChange,
    PairedDifference,
    Spread,
)
from buildtool.formats.report_pages import TextTable
from buildtool.recipe import cuda_arch

# These headings name a row, if their columns come first.
LABEL_HEADINGS = ("profile", "depth", "width", "place", "prompt", "state", "arm", "against", "kernel")


def format_number(value: float) -> str:
    """Format a figure, with one decimal if it is below 100."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _format_median(spread: Spread | None) -> str:
    return format_number(spread.median) if spread else ""


def _format_count(value: int | None) -> str:
    return "" if value is None else f"{value:,}"


def _format_interval(speed_change: PairedChange) -> str:
    return "" if speed_change.low is None else f"{speed_change.low:+.1%} to {speed_change.high:+.1%}"


def format_delta(speed_change: PairedChange) -> str:
    """Format a paired change with its interval if it has one, as in `+2.0% (+1.0% to +3.0%)`."""
    interval = _format_interval(speed_change)
    return f"{speed_change.delta:+.1%}" + (f" ({interval})" if interval else "")


def format_change(speed_change: PairedChange | None) -> str:
    """Format a paired change with its interval and its verdict, as in `+2.0% (+1.0% to +3.0%), faster`."""
    return f"{format_delta(speed_change)}, {speed_change.verdict}" if speed_change else ""


def format_points(difference: PairedDifference) -> str:
    """Format a difference between two shares with its interval, as in `+2.0 points (+1.0 to +3.0)`."""
    text = f"{100 * difference.mean:+.1f} points"
    if difference.low is not None and difference.high is not None:
        text += f" ({100 * difference.low:+.1f} to {100 * difference.high:+.1f})"
    return text


def _format_length_difference(difference: PairedDifference | None) -> str:
    if difference is None:
        return ""
    interval = "" if difference.low is None else f" ({difference.low:+.2f} to {difference.high:+.2f})"
    return f"{difference.mean:+.2f}{interval}, {difference.verdict}"


def figures(group: BenchGroup, streams: int) -> TextTable:
    """Return the table of all medians over the rounds. An arm that failed has a row that says so."""
    rate_heading = "engine tok/s" if streams == 1 else "total tok/s"

    def cells(row: BenchRow) -> dict[str, str]:
        return {
            "depth": _format_count(row.depth),
            "prompt": row.prompt,
            "state": row.state,
            "arm": row.arm,
            rate_heading: _format_median(row.rate),
            "min-max": f"{format_number(row.rate.min)}-{format_number(row.rate.max)}",
            "end-to-end tok/s": _format_median(row.end_to_end_tps) if streams == 1 else "",
            "decode tok/s": _format_median(row.decode_tps) if streams > 1 else "",
            "first token ms": _format_median(row.ttft_ms),
            "prefill tok/s": _format_median(row.prefill_tps),
            "last stretch tok/s": _format_median(row.last_prefill_tps),
            "accepted": f"{row.accepted.median:.0f}/{row.drafted.median:.0f}" if row.acceptance else "",
            "mean length": f"{row.mean_accepted_length.median:.2f}" if row.mean_accepted_length else "",
            "VRAM MiB": format_number(row.peak_vram_mib.max) if row.peak_vram_mib else "",
            "W": _format_median(row.power_w),
            "output": "varies" if len(row.output_hashes) > 1 else row.output_hashes[0][:8],
        }

    measured_rows = [cells(row) for row in group.rows]
    failed_rows = [{"arm": arm.name, rate_heading: "failed"} for arm in group.failed_arms]
    return TextTable.from_rows(measured_rows + failed_rows)


def comparisons(group: BenchGroup) -> TextTable:
    """Return the table of paired changes, with a row for each pair of arms, prompt, state and depth."""
    rows = [
        {
            "arm": comparison.arm,
            "against": comparison.against,
            "prompt": comparison.prompt,
            "state": comparison.state,
            "depth": _format_count(comparison.depth),
            "paired change": f"{comparison.delta:+.1%}",
            "95% interval": _format_interval(comparison),
            "verdict": comparison.verdict,
            "output": "same" if comparison.same_output else "differs",
        }
        for comparison in group.comparisons
    ]
    return TextTable.from_rows(rows)


def depths(group: BenchGroup) -> TextTable:
    """Return the table of each arm's fresh speed at each depth, with its change in the main comparison."""
    rows = []
    for row in sorted(group.rows, key=lambda row: row.depth or 0):
        if row.state != FRESH:
            continue
        comparison = _main_comparison(group, row)
        change_heading = "decode" if row.engine_tps else "whole request"
        rows.append(
            {
                "depth": _format_count(row.depth),
                "prompt": row.prompt,
                "arm": row.arm,
                "decode tok/s": _format_median(row.decode_tps or row.rate),
                "prefill tok/s": _format_median(row.prefill_tps),
                "against": comparison.against if comparison else "",
                change_heading: format_change(comparison),
                "prefill": format_change(comparison.prefill) if comparison else "",
            }
        )
    return TextTable.from_rows(rows)


def _main_comparison(group: BenchGroup, row: BenchRow) -> ArmComparison | None:
    """Return a row's comparison with the reference, or else the first comparison that it has."""
    labels = (row.arm, row.prompt, row.state, row.depth)
    matching = [
        comparison
        for comparison in group.comparisons
        if (comparison.arm, comparison.prompt, comparison.state, comparison.depth) == labels
    ]
    return min(matching, key=lambda comparison: comparison.kind != "reference", default=None)


def widths(group: BenchGroup) -> TextTable:
    """Return the table of each arm's speed at each batch width."""
    rows = [
        {
            "width": _format_count(result.width),
            "arm": result.arm,
            "tok/s": _format_median(result.tps),
            "ms a batch": f"{1000 * result.width / result.tps.median:.2f}",
            "compared with": result.against or "",
            "paired change": format_change(result.change),
        }
        for result in group.widths
    ]
    return TextTable.from_rows(rows)


def ranking(group: BenchGroup) -> TextTable:
    """Return the table of a sweep's arms, fastest first at each depth."""
    rows = [
        {
            "depth": _format_count(rank.depth),
            "place": str(rank.place),
            "arm": rank.arm,
            "fresh tok/s": format_number(rank.rate),
            "against the first": format_change(rank.behind),
        }
        for rank in group.ranking
    ]
    return TextTable.from_rows(rows)


def acceptance(group: BenchGroup) -> TextTable:
    """Return the table of each arm's acceptance for each prompt, with the means over all prompts last."""
    prompts = [*dict.fromkeys(row.prompt for row in group.rows), ALL_PROMPTS]
    rows = [
        {
            "depth": _format_count(row.depth),
            "prompt": row.prompt,
            "arm": row.arm,
            "accepted": f"{row.rate:.1%}",
            "mean length": f"{row.mean_length:.2f}" if row.mean_length else "",
            "distinct texts": str(row.texts),
        }
        for row in sorted(group.acceptance, key=lambda row: (row.depth or 0, prompts.index(row.prompt)))
    ]
    return TextTable.from_rows(rows)


def list_acceptance_differences(group: BenchGroup) -> list[AcceptanceComparison]:
    """Return the comparisons of acceptance, without those of a pair of arms that accepted just the same tokens."""
    differing_pairs = {
        (comparison.arm, comparison.against)
        for comparison in group.acceptance_comparisons
        if comparison.rate.mean or (comparison.mean_length and comparison.mean_length.mean)
    }
    return [
        comparison
        for comparison in group.acceptance_comparisons
        if (comparison.arm, comparison.against) in differing_pairs
    ]


def acceptance_differences(group: BenchGroup, *, by_prompt: bool = True) -> TextTable:
    """Return the table of paired differences in acceptance. Without `by_prompt`, it has those over all prompts."""
    rows = [
        {
            "depth": _format_count(comparison.depth),
            "arm": comparison.arm,
            "against": comparison.against,
            "prompt": comparison.prompt if by_prompt else "",
            "accepted": f"{format_points(comparison.rate)}, {comparison.rate.verdict}",
            "median": f"{100 * comparison.rate.median:+.1f}" if comparison.rate.pairs > 1 else "",
            "mean length": _format_length_difference(comparison.mean_length),
            f"paired {comparison.paired_over}": str(comparison.rate.pairs),
        }
        for comparison in list_acceptance_differences(group)
        if by_prompt or comparison.prompt == ALL_PROMPTS
    ]
    return TextTable.from_rows(rows)


def kernel_title(comparison: KernelComparison) -> str:
    """Return the heading of a table of kernel times, which says which arm is the one before."""
    heading = f"Kernels in {comparison.phase}, from {comparison.against} to {comparison.arm}"
    return heading if comparison.same_output else f"{heading} (their texts differ, and so does their work)"


def kernels(comparison: KernelComparison, most_kernels: int | None = None) -> TextTable:
    """Return the table of the kernels that differ, as far as `most_kernels` allows, and then of the sums."""

    def cells(kernel: KernelChange) -> dict[str, str]:
        return {
            "kernel": kernel.name,
            "what differs": kernel.difference or "",
            "ms before": f"{kernel.before.ms:,.3f}",
            "ms after": f"{kernel.after.ms:,.3f}",
            "launches before": _format_count(kernel.before.launches),
            "launches after": _format_count(kernel.after.launches),
            "change in speed": format_change(kernel.change),
        }

    rows = [cells(kernel) for kernel in comparison.kernels[:most_kernels]]
    if hidden_count := len(comparison.kernels) - len(rows):
        rows.append({"kernel": f"{hidden_count} more, with --verbose"})
    if comparison.kernels:
        rows.append(cells(comparison.differing))
    return TextTable.from_rows([*rows, cells(comparison.total)])


def facts(report: BenchReport) -> list[tuple[str, str]]:
    """Return what was measured, and on what machine, as a name and a value for each fact that is known."""
    candidates = [group.arms[0] for group in report.groups]
    references: list[ArmResult] = []
    models: list[str | None] = []
    for group in report.groups:
        reference_names = {pair.against for pair in group.pairs if pair.kind == "reference"}
        references += [arm for arm in group.arms if arm.name in reference_names]
        for arm in group.arms:
            models += [arm.target, arm.draft]
    patches = [patch for arm in candidates for patch in arm.patches]
    # Of a binary from elsewhere, neither the commit nor the patches are known.
    if not patches and candidates[0].commit:
        patches = ["none"]
    values_by_fact = {
        "Commit": _join_distinct(arm.commit for arm in candidates),
        "Patches": _join_distinct(patches),
        "Build": _join_distinct(arm.key or arm.fingerprint for arm in candidates),
        "Reference": _join_distinct(arm.key or arm.fingerprint for arm in references),
        "Machine": _describe_hardware(report.machine),
        "Models": _join_distinct(models),
        "Date": report.date,
    }
    return [(name, value) for name, value in values_by_fact.items() if value]


def _join_distinct(values: Iterable[str | None]) -> str:
    return ", ".join(dict.fromkeys(value for value in values if value))


def command(arm: ArmResult) -> str:
    """Return the shell command that runs an arm's server, with its variables, models and flags."""
    variables = [f"{name}={shlex.quote(value)}" for name, value in arm.env.items()]
    draft = ["-md", arm.draft] if arm.draft else []
    return " ".join([*variables, shlex.join(["llama-server", "-m", arm.target, *draft, *arm.args])])


def _describe_hardware(machine: BenchMachine) -> str:
    cards = [card.name_with_driver for card in machine.cards]
    return f"{', '.join([*cards, machine.cpu])}, {machine.cores} cores"


def title(group: BenchGroup) -> str:
    """Return the heading of a group's results, which names its profile and its arch."""
    return f"Profile {group.profile}" + (f", arch {group.arch}" if group.arch else "")


def method(report: BenchReport) -> str:
    """Return the paragraph that says on what hardware, and with what requests, the figures were measured."""
    settings = report.settings
    streams = f" in each of {settings.streams} streams" if settings.streams > 1 else ""
    all_arms = [arm for group in report.groups for arm in group.arms]
    arm_temperatures = {arm.temperature for arm in all_arms if arm.temperature is not None}
    temperatures = " or ".join(f"{value:g}" for value in sorted(arm_temperatures or {settings.temperature}))
    imitations = cuda_arch.describe_imitations(group.arch for group in report.groups)
    hardware = "; ".join([_describe_hardware(report.machine), *imitations])
    cache = "no prompt cache"
    if settings.depths:
        cache = "first token and end-to-end with the time to fill the context"
    rounds = f"Medians of {settings.rounds} interleaved rounds" if settings.rounds > 1 else "One round"
    states = "Fresh is the first time that a server sees a prompt" + (
        "" if settings.fresh_only else ", warm the second"
    )
    return (
        f"{hardware}. {rounds}, "
        f"{settings.tokens} tokens a request{streams}, temperature {temperatures}, {cache}. "
        f"{states}."
    )


def remarks(group: BenchGroup) -> list[str]:
    """Return a line for each arm that failed, for each depth that another arm missed, and for each warning."""
    failures = {arm.name: f"{arm.name} failed: {arm.reason}" for arm in group.failed_arms}
    misses = [
        f"{miss.arm} did not reach a depth of {miss.depth:,}. {miss.reason}"
        for miss in group.missed
        if miss.arm not in failures
    ]
    warnings = [f"Warning: {warning}" for warning in group.warnings]
    return [*failures.values(), *misses, *warnings]


def conclusions(report: BenchReport) -> list[str]:
    """Return a line with the verdict on parity, and another for the limit on slowdown if there is one."""
    lines = ["Parity was not checked."]
    if parity := report.parity:
        lines = [
            f"Parity: {parity.verdict}, {parity.rows_compared:,} rows of logits compared; {parity.reached}."
        ]
    if gate := report.gate:
        reason = f": {gate.reason}" if gate.reason else ""
        lines.append(f"The limit of {100 * gate.max_slowdown:g}% on slowdown: {gate.status}{reason}.")
    return lines
