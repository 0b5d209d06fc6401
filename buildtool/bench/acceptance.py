"""How much of each arm's draft the target accepts, and whether two arms differ in that.

Acceptance depends on the text, so arms are paired by prompt, and every prompt weighs the same: a rate pooled over
all tokens can even have the wrong sign. A round that repeats an earlier round's text, as greedy sampling does,
is no new evidence, and counts once.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from buildtool.bench import stats
from buildtool.bench.bench_report import (
    ALL_PROMPTS,
    AcceptanceComparison,
    AcceptanceRow,
    ArmPair,
    BenchSample,
    PairedDifference,
)

SamplesByPrompt = Mapping[str, Sequence[BenchSample]]
"""One arm's fresh samples at one depth, for each prompt in the order of the rounds."""
_AcceptanceFigure = Literal["acceptance", "mean_accepted_length"]
_RoundPair = tuple[BenchSample, BenchSample]


def summarize_acceptance(
    samples_by_arm: Mapping[str, SamplesByPrompt], pairs: Sequence[ArmPair], depth: int | None
) -> tuple[list[AcceptanceRow], list[AcceptanceComparison]]:
    """Return the rows of the arms that drafted at one depth, and the comparisons of those that are paired.

    The two points of a sweep that are accepted most are compared too.
    """
    rows: list[AcceptanceRow] = []
    for arm, samples_by_prompt in samples_by_arm.items():
        rows += _summarize_arm(arm, samples_by_prompt, depth)
    drafting_arms = {row.arm for row in rows}

    compared_pairs = [pair for pair in pairs if {pair.arm, pair.against} <= drafting_arms]
    leaders = rank_sweep_points(rows, pairs)[:2]
    if len(leaders) == 2 and not any({pair.arm, pair.against} == set(leaders) for pair in compared_pairs):
        compared_pairs.append(ArmPair(arm=leaders[0], against=leaders[1], kind="sweep"))

    comparisons: list[AcceptanceComparison] = []
    for pair in compared_pairs:
        comparisons += _compare_pair(pair, samples_by_arm[pair.arm], samples_by_arm[pair.against], depth)
    return rows, comparisons


def rank_sweep_points(rows: Sequence[AcceptanceRow], pairs: Sequence[ArmPair]) -> list[str]:
    """Return the points of a sweep that drafted, with the highest rate first. The rows are those of one depth."""
    points = {name for pair in pairs if pair.kind == "sweep" for name in (pair.arm, pair.against)}
    overall_rows = [row for row in rows if row.prompt == ALL_PROMPTS and row.arm in points]
    return [row.arm for row in sorted(overall_rows, key=lambda row: -row.rate)]


def _summarize_arm(arm: str, samples_by_prompt: SamplesByPrompt, depth: int | None) -> list[AcceptanceRow]:
    """Return a row for each prompt on which an arm drafted, and one with the means of those rows."""
    rows = []
    for prompt, samples in samples_by_prompt.items():
        distinct_samples = {sample.output_hash: sample for sample in samples}.values()
        rate = _mean_of_known([sample.acceptance for sample in distinct_samples])
        if rate is None:
            continue
        mean_length = _mean_of_known([sample.mean_accepted_length for sample in distinct_samples])
        rows.append(
            AcceptanceRow(
                arm=arm,
                prompt=prompt,
                depth=depth,
                rate=rate,
                mean_length=mean_length,
                texts=len(distinct_samples),
            )
        )
    if not rows:
        return []
    overall_row = AcceptanceRow(
        arm=arm,
        prompt=ALL_PROMPTS,
        depth=depth,
        rate=statistics.fmean(row.rate for row in rows),
        mean_length=_mean_of_known([row.mean_length for row in rows]),
        texts=sum(row.texts for row in rows),
    )
    return [*rows, overall_row]


def _mean_of_known(values: Sequence[float | None]) -> float | None:
    known_values = [value for value in values if value is not None]
    return statistics.fmean(known_values) if known_values else None


def _compare_pair(
    pair: ArmPair, arm_samples: SamplesByPrompt, baseline_samples: SamplesByPrompt, depth: int | None
) -> Iterator[AcceptanceComparison]:
    """Yield a comparison for each prompt on which both arms drafted, and then one over all of those.

    With enough prompts, the interval of the last is over the prompts, and so says what to expect of other prompts.
    Otherwise it is over the rounds, and holds only for these.
    """
    rounds_by_prompt: dict[str, list[_RoundPair]] = {}
    for prompt, samples in arm_samples.items():
        rounds_by_prompt[prompt] = list(zip(samples, baseline_samples[prompt], strict=True))

    by_prompt = []
    for prompt, round_pairs in rounds_by_prompt.items():
        if comparison := _compare_over_rounds(pair, prompt, [round_pairs], depth):
            by_prompt.append(comparison)
    yield from by_prompt

    if len(by_prompt) >= stats.MIN_ROUNDS:
        length_means = [comparison.mean_length.mean for comparison in by_prompt if comparison.mean_length]
        yield AcceptanceComparison(
            **dict(pair),
            prompt=ALL_PROMPTS,
            depth=depth,
            paired_over="prompts",
            rate=stats.paired_difference([comparison.rate.mean for comparison in by_prompt]),
            mean_length=stats.paired_difference(length_means) if length_means else None,
        )
    elif by_prompt:
        rounds_of_each_prompt = [rounds_by_prompt[comparison.prompt] for comparison in by_prompt]
        if overall := _compare_over_rounds(pair, ALL_PROMPTS, rounds_of_each_prompt, depth):
            yield overall


def _compare_over_rounds(
    pair: ArmPair, label: str, rounds_of_each_prompt: Sequence[Sequence[_RoundPair]], depth: int | None
) -> AcceptanceComparison | None:
    """Return the comparison over the rounds that gave distinct texts, or None if both arms drafted in none."""
    rounds_by_texts = {}
    for prompts_of_round in zip(*rounds_of_each_prompt, strict=True):
        texts = tuple((sample.output_hash, baseline.output_hash) for sample, baseline in prompts_of_round)
        rounds_by_texts[texts] = prompts_of_round
    distinct_rounds = list(rounds_by_texts.values())
    rate = _difference_in_figure(distinct_rounds, "acceptance")
    if rate is None:
        return None
    return AcceptanceComparison(
        **dict(pair),
        prompt=label,
        depth=depth,
        paired_over="rounds",
        rate=rate,
        mean_length=_difference_in_figure(distinct_rounds, "mean_accepted_length"),
    )


def _difference_in_figure(
    rounds: Sequence[Sequence[_RoundPair]], figure: _AcceptanceFigure
) -> PairedDifference | None:
    """Return the paired difference of a figure over the rounds in which every sample has it."""
    differences = []
    for prompts_of_round in rounds:
        values = [
            (getattr(sample, figure), getattr(baseline, figure)) for sample, baseline in prompts_of_round
        ]
        if all(None not in pair_of_values for pair_of_values in values):
            differences.append(statistics.fmean(value - baseline for value, baseline in values))
    return stats.paired_difference(differences) if differences else None
