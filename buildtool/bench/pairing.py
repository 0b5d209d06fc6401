"""Measuring one build's speed against another's, in paired rounds that go on until the answer is clear."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from buildtool import store
from buildtool.bench import arms, prompts, results, rounds, stats
from buildtool.bench.progress import Progress
from buildtool.bench.report import ALL_PROMPTS, FRESH, Change, Group, Settings
from buildtool.bench.rounds import Outcomes
from buildtool.errors import SmokeError
from buildtool.recipe.schema import Bench
from buildtool.server.profile import Profile
from buildtool.server.target import Target

MAX_BATCHES = 3

Figure = Literal["decode", "prefill"]


@dataclass(frozen=True)
class Speeds:
    """The changes in speed over the shipped prompts, on a server that has not seen them."""

    decode: Change
    prefill: Change | None


def settings(bench: Bench, timeout: float, depths: tuple[int, ...] = ()) -> Settings:
    """Return the settings of a plain `bench`, with enough rounds for a confidence interval."""
    return Settings(
        prompts=tuple(prompts.SHIPPED),
        rounds=max(bench.rounds, stats.MIN_ROUNDS),
        tokens=bench.tokens,
        prompt_tokens=None,
        streams=1,
        temperature=0.0,
        depths=depths,
        chat=True,
        timeout=timeout,
    )


def measure(
    candidate: Target,
    reference: Target,
    profile: Profile,
    batch: Settings,
    is_settled: Callable[[Speeds], bool],
) -> Speeds:
    """Return the candidate's change in speed against the reference, over all the rounds that were run.

    The rounds of `batch` are repeated until `is_settled` accepts the result, at most `MAX_BATCHES` times.
    Raises `SmokeError` if either server fails.
    """
    plan = arms.plan(candidate, reference, profile, (), (), no_draft=False)
    outcomes: Outcomes = {arm.name: [] for arm in plan.arms}
    for _ in range(MAX_BATCHES):
        with store.scratch("rounds") as folder:
            (new_outcomes,) = rounds.measure([plan], prompts.choose(batch.prompts), batch, Progress(folder))
        outcomes = {name: earlier + new_outcomes[name] for name, earlier in outcomes.items()}
        group = results.summarize(plan, outcomes, batch)
        if group.failed_arms:
            arm = group.failed_arms[0]
            raise SmokeError(
                f"The {arm.name} could not be measured. {arm.reason}", str(arm.hint), id="speed-not-measured"
            )
        speeds = _fresh_speed_changes(group)
        if is_settled(speeds):
            break
    return speeds


def _fresh_speed_changes(group: Group) -> Speeds:
    (overall,) = (
        comparison
        for comparison in group.comparisons
        if comparison.prompt == ALL_PROMPTS and comparison.state == FRESH
    )
    decode = Change(**{name: getattr(overall, name) for name in Change.model_fields})
    return Speeds(decode, overall.prefill)
