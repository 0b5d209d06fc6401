"""Measuring one build's speed against another's, in paired rounds that go on until the answer is clear."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from buildtool.bench import aggregate, arms, bench_prompts, rounds, stats
from buildtool.bench.bench_report import ALL_PROMPTS, FRESH, BenchGroup, BenchSettings, PairedChange
from buildtool.bench.rounds import OutcomesByArm
from buildtool.bench.run_store import SavedRuns
from buildtool.errors import SmokeError
from buildtool.recipe.schema import Bench
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.state import store

MAX_BATCHES = 3

Figure = Literal["decode", "prefill"]


@dataclass(frozen=True)
class PairedSpeeds:
    """The changes in speed over the shipped prompts, on a server that has not seen them."""

    decode: PairedChange
    prefill: PairedChange | None


def default_settings(bench: Bench, timeout: float, depths: tuple[int, ...] = ()) -> BenchSettings:
    """Return the settings of a plain `bench`, with enough rounds for a confidence interval."""
    return BenchSettings(
        prompts=tuple(bench_prompts.SHIPPED_PROMPTS),
        rounds=max(bench.rounds, stats.MIN_ROUNDS),
        tokens=bench.tokens,
        prompt_tokens=None,
        streams=1,
        temperature=0.0,
        depths=depths,
        chat=True,
        timeout=timeout,
    )


def measure_speed_change(
    candidate: ServerBuild,
    reference: ServerBuild,
    profile: ServerProfile,
    batch: BenchSettings,
    is_settled: Callable[[PairedSpeeds], bool],
) -> PairedSpeeds:
    """Return the candidate's change in speed against the reference, over all the rounds that were run.

    The rounds of `batch` are repeated until `is_settled` accepts the result, at most `MAX_BATCHES` times.
    Raises `SmokeError` if either server fails.
    """
    plan = arms.plan_arms(candidate, reference, profile, (), (), no_draft=False)
    outcomes: OutcomesByArm = {arm.name: [] for arm in plan.arms}
    for _ in range(MAX_BATCHES):
        with store.scratch_folder("rounds") as folder:
            (new_outcomes,) = rounds.run_rounds(
                [plan], bench_prompts.load_prompts(batch.prompts), batch, SavedRuns(folder)
            )
        outcomes = {name: earlier + new_outcomes[name] for name, earlier in outcomes.items()}
        group = aggregate.summarize_group(plan, outcomes, batch)
        if group.failed_arms:
            arm = group.failed_arms[0]
            raise SmokeError(
                f"The {arm.name} could not be measured. {arm.reason}", str(arm.hint), id="speed-not-measured"
            )
        speeds = _fresh_speed_changes(group)
        if is_settled(speeds):
            break
    return speeds


def _fresh_speed_changes(group: BenchGroup) -> PairedSpeeds:
    (overall,) = (
        comparison
        for comparison in group.comparisons
        if comparison.prompt == ALL_PROMPTS and comparison.state == FRESH
    )
    return PairedSpeeds(overall.rate_change, overall.prefill)
