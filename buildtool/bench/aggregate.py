"""Turning samples into figures: a row for each arm, prompt and state, the paired comparisons and the ranking."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import chain, product

from buildtool.bench import acceptance, kernel_times, stats, timed_server
from buildtool.bench.arms import Arm, BenchPlan
from buildtool.bench.bench_report import (
    ALL_PROMPTS,
    FRESH,
    AcceptanceComparison,
    AcceptanceRow,
    ArmComparison,
    ArmPair,
    ArmRank,
    ArmResult,
    BenchGroup,
    BenchRow,
    BenchSample,
    BenchSettings,
    KernelSample,
    MissedDepth,
    PairedChange,
    WidthResult,
    WidthSample,
)
from buildtool.bench.rounds import OutcomesByArm
from buildtool.bench.runner import ArmFailure, BenchRunOutcome
from buildtool.server import flags
from buildtool.state import store

DEPTH_HINT = "Lower --depth, or give the server more context or memory."
# The other fields of a row are each the spread of the sample's figure of that name.
_ROW_LABELS = ("arm", "prompt", "state", "depth", "output_hashes")
_ROW_FIGURES = [name for name in BenchRow.model_fields if name not in _ROW_LABELS]

_Cell = list[BenchSample]
"""The samples of one arm, prompt, state and depth, in the order of the rounds."""
_Cells = dict[tuple[str, str, str], _Cell]
"""The cells of one depth, by arm, prompt and state."""


def summarize_group(plan: BenchPlan, outcomes: OutcomesByArm, settings: BenchSettings) -> BenchGroup:
    """Return the rows, comparisons and ranking of a plan's arms, given the outcomes of their runs.

    An arm that failed in any round gets no row and no comparison, nor does a depth that it missed.
    """
    all_outcomes = list(chain.from_iterable(outcomes.values()))
    failures = {name: _find_failure(arm_outcomes, settings) for name, arm_outcomes in outcomes.items()}
    misses: list[MissedDepth] = []
    width_samples: list[WidthSample] = []
    kernel_samples: list[KernelSample] = []
    warnings: list[str] = []
    for outcome in all_outcomes:
        misses += outcome.missed
        width_samples += [sample for sample in outcome.widths if not failures[sample.arm]]
        kernel_samples += [sample for sample in outcome.kernels if not failures[sample.arm]]
        warnings += outcome.warnings
    samples = _samples_in_order_of_running(plan, all_outcomes)
    is_sweep = any(pair.kind == "sweep" for pair in plan.pairs)

    rows: list[BenchRow] = []
    comparisons: list[ArmComparison] = []
    ranking: list[ArmRank] = []
    acceptance_rows: list[AcceptanceRow] = []
    acceptance_comparisons: list[AcceptanceComparison] = []
    for depth in settings.depths or [None]:
        absent_arms = {miss.arm for miss in misses if miss.depth == depth}
        measured_arms = [
            arm.name for arm in plan.arms if not failures[arm.name] and arm.name not in absent_arms
        ]
        cells = _cells_at_depth(samples, depth)
        for prompt, state, arm_name in product(settings.prompts, settings.states, measured_arms):
            rows.append(_summarize_cell(cells[arm_name, prompt, state]))
        for pair in plan.pairs:
            if pair.arm in measured_arms and pair.against in measured_arms:
                comparisons += _compare_pair(pair, cells, settings, depth)
        if measured_arms and is_sweep:
            ranking += _rank_arms(measured_arms, cells, settings.prompts, depth)

        fresh_samples = {
            arm: {prompt: cells[arm, prompt, FRESH] for prompt in settings.prompts} for arm in measured_arms
        }
        new_rows, new_comparisons = acceptance.summarize_acceptance(fresh_samples, plan.pairs, depth)
        acceptance_rows += new_rows
        acceptance_comparisons += new_comparisons

    return BenchGroup(
        arch=plan.arms[0].build.arch,
        profile=plan.arms[0].profile.name,
        arms=tuple(_describe_arm(arm, failures[arm.name], settings) for arm in plan.arms),
        rows=tuple(rows),
        comparisons=tuple(comparisons),
        pairs=tuple(plan.pairs),
        warnings=tuple(dict.fromkeys(warnings)),
        samples=tuple(samples),
        missed=tuple(misses),
        ranking=tuple(ranking),
        widths=tuple(_summarize_widths(width_samples, plan.pairs)),
        acceptance=tuple(acceptance_rows),
        acceptance_comparisons=tuple(acceptance_comparisons),
        kernel_times=tuple(kernel_times.compare_kernels(plan, kernel_samples)),
    )


def _samples_in_order_of_running(plan: BenchPlan, outcomes: Sequence[BenchRunOutcome]) -> list[BenchSample]:
    arm_indexes = {arm.name: index for index, arm in enumerate(plan.arms)}

    def round_and_turn(sample: BenchSample) -> tuple[int, int]:
        # Each round starts one arm further on.
        turn = (arm_indexes[sample.arm] - sample.round + 1) % len(arm_indexes)
        return sample.round, turn

    return sorted(chain.from_iterable(outcome.samples for outcome in outcomes), key=round_and_turn)


def _cells_at_depth(samples: Sequence[BenchSample], depth: int | None) -> _Cells:
    """Group the samples of one depth, or all of them if the benchmark has no depths."""
    cells: _Cells = {}
    for sample in samples:
        if depth is None or sample.depth == depth:
            cells.setdefault((sample.arm, sample.prompt, sample.state), []).append(sample)
    return cells


def _find_failure(outcomes: Sequence[BenchRunOutcome], settings: BenchSettings) -> ArmFailure | None:
    """Return why an arm has no figures: a run failed, or it reached no depth. None if it has figures."""
    misses: list[MissedDepth] = []
    for outcome in outcomes:
        if outcome.failure:
            return outcome.failure
        misses += outcome.missed
    if misses and {miss.depth for miss in misses} == set(settings.depths):
        shallowest = min(misses, key=lambda miss: miss.depth)
        reason = f"It did not reach a depth of {shallowest.depth:,}. {shallowest.reason}"
        return ArmFailure(reason=reason, hint=DEPTH_HINT, log=None)
    return None


def _describe_arm(arm: Arm, failure: ArmFailure | None, settings: BenchSettings) -> ArmResult:
    profile = arm.profile
    server_flags = flags.apply_overrides(profile.flags, flags.ACCESS_OVERRIDES)
    return ArmResult(
        name=arm.name,
        status="failed" if failure else "measured",
        reason=failure.reason if failure else None,
        hint=failure.hint if failure else None,
        log=failure.log if failure else None,
        binary_sha256=store.cached_sha256(arm.build.binary),
        target=profile.target.header.path.name,
        draft=profile.draft.header.path.name if profile.draft else None,
        args=server_flags.args,
        env=server_flags.env,
        key=arm.build.key,
        fingerprint=arm.build.fingerprint,
        commit=arm.build.commit,
        patches=arm.build.patches,
        temperature=timed_server.sampling_temperature(profile, settings),
    )


def _summarize_cell(cell: _Cell) -> BenchRow:
    first = cell[0]
    fields: dict[str, object] = {
        "arm": first.arm,
        "prompt": first.prompt,
        "state": first.state,
        "depth": first.depth,
    }
    for figure in _ROW_FIGURES:
        fields[figure] = stats.median_and_range([getattr(sample, figure) for sample in cell])
    fields["output_hashes"] = tuple(dict.fromkeys(sample.output_hash for sample in cell))
    return BenchRow.model_validate(fields)


def _compare_pair(
    pair: ArmPair, cells: _Cells, settings: BenchSettings, depth: int | None
) -> Iterator[ArmComparison]:
    """Yield, for each state, a comparison for each prompt and then one over all prompts together."""
    prompts = settings.prompts
    prompts_by_label = {prompt: [prompt] for prompt in prompts}
    if len(prompts) > 1:
        prompts_by_label[ALL_PROMPTS] = list(prompts)
    for state in settings.states:
        for label, compared_prompts in prompts_by_label.items():
            arm_cells = [cells[pair.arm, prompt, state] for prompt in compared_prompts]
            baseline_cells = [cells[pair.against, prompt, state] for prompt in compared_prompts]
            rate_change = _change_in_figure(arm_cells, baseline_cells, "rate")
            assert rate_change
            yield ArmComparison(
                **dict(pair),
                **dict(rate_change),
                prompt=label,
                state=state,
                same_output=_output_hashes(arm_cells) == _output_hashes(baseline_cells),
                depth=arm_cells[0][0].depth if len(compared_prompts) == 1 else depth,
                prefill=_change_in_figure(arm_cells, baseline_cells, "prefill_tps"),
            )


def _output_hashes(cells: Sequence[_Cell]) -> list[str]:
    return [sample.output_hash for cell in cells for sample in cell]


def _change_in_figure(
    arm_cells: Sequence[_Cell], baseline_cells: Sequence[_Cell], figure: str
) -> PairedChange | None:
    """Return the paired change of a figure between two arms, or None if a sample lacks that figure."""
    arm_means = _mean_of_each_round(arm_cells, figure)
    if arm_means is None:
        return None
    baseline_means = _mean_of_each_round(baseline_cells, figure)
    if baseline_means is None:
        return None
    return stats.paired_change(
        [mean / baseline for mean, baseline in zip(arm_means, baseline_means, strict=True)]
    )


def _mean_of_each_round(cells: Sequence[_Cell], figure: str) -> list[float] | None:
    """Return a figure's mean over the prompts in each round, or None if a sample lacks that figure.

    The mean is geometric, so that no fast prompt outweighs the rest.
    """
    means = []
    for round_samples in zip(*cells, strict=True):
        values = [getattr(sample, figure) for sample in round_samples]
        if not all(values):
            return None
        means.append(statistics.geometric_mean(values))
    return means


def _rank_arms(
    arm_names: Sequence[str], cells: _Cells, prompts: Sequence[str], depth: int | None
) -> Iterator[ArmRank]:
    """Yield the arms' ranks, fastest first, by the geometric mean of their median fresh rates."""
    fresh_cells: dict[str, list[_Cell]] = {}
    rates: dict[str, float] = {}
    for arm in arm_names:
        fresh_cells[arm] = [cells[arm, prompt, FRESH] for prompt in prompts]
        rates[arm] = statistics.geometric_mean(map(_median_rate, fresh_cells[arm]))
    fastest_first = sorted(arm_names, key=lambda arm: -rates[arm])
    fastest = fastest_first[0]
    for place, arm in enumerate(fastest_first, 1):
        behind = _change_in_figure(fresh_cells[arm], fresh_cells[fastest], "rate") if place > 1 else None
        yield ArmRank(place=place, arm=arm, depth=depth, rate=rates[arm], behind=behind)


def _median_rate(cell: _Cell) -> float:
    return statistics.median(sample.rate for sample in cell)


def _summarize_widths(samples: Sequence[WidthSample], pairs: Sequence[ArmPair]) -> Iterator[WidthResult]:
    """Yield each arm's speed at each width, compared with its reference or else its first paired arm."""
    # By width and arm, and then by round.
    rates: dict[tuple[int, str], dict[int, float]] = {}
    for sample in sorted(samples, key=lambda sample: sample.width):
        rates.setdefault((sample.width, sample.arm), {})[sample.round] = sample.tps
    for (width, arm), arm_rates in rates.items():
        arm_pairs = [pair for pair in pairs if pair.arm == arm and (width, pair.against) in rates]
        arm_pairs.sort(key=lambda pair: pair.kind != "reference")
        against = arm_pairs[0].against if arm_pairs else None
        baseline_rates = rates[width, against] if against else {}
        shared_rounds = [number for number in arm_rates if number in baseline_rates]
        ratios = [arm_rates[number] / baseline_rates[number] for number in shared_rounds]
        spread = stats.median_and_range(list(arm_rates.values()))
        assert spread
        yield WidthResult(
            arm=arm,
            width=width,
            tps=spread,
            against=against,
            change=stats.paired_change(ratios) if ratios else None,
        )
