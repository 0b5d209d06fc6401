"""Putting a benchmark's runs in order, and performing those that are not saved yet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from buildtool import events
from buildtool.bench import kernel_times, runner
from buildtool.bench.arms import Arm, BenchPlan
from buildtool.bench.bench_prompts import BenchPrompt
from buildtool.bench.bench_report import BenchSettings
from buildtool.bench.run_store import SavedRuns
from buildtool.bench.runner import BenchRun, BenchRunOutcome

OutcomesByArm = dict[str, list[BenchRunOutcome]]
"""The outcomes of each arm's runs, by the arm's name."""


@dataclass(frozen=True)
class _ScheduledRun:
    """A run, with the index of the plan that it belongs to."""

    plan_index: int
    run: BenchRun

    @property
    def key(self) -> object:
        """The key under which the run's outcome is saved."""
        key = self.plan_index, self.run.arm.name, self.run.round, self.run.depths, self.run.widths
        return (*key, "kernels") if self.run.times_kernels else key

    def outcomes_of_arm(self, outcomes: Sequence[OutcomesByArm]) -> list[BenchRunOutcome]:
        """Return the list that collects the outcomes of this run's arm."""
        return outcomes[self.plan_index][self.run.arm.name]


def run_rounds(
    plans: Sequence[BenchPlan], prompts: Sequence[BenchPrompt], settings: BenchSettings, saved_runs: SavedRuns
) -> list[OutcomesByArm]:
    """Run every round of the plans, and return each plan's outcomes. Saved runs are not repeated.

    An arm that fails, or a depth that it misses, is not tried again.
    """
    schedule: list[_ScheduledRun] = []
    outcomes: list[OutcomesByArm] = []
    for plan_index, plan in enumerate(plans):
        schedule += [_ScheduledRun(plan_index, run) for run in _interleaved_runs(plan, settings)]
        outcomes.append({arm.name: [] for arm in plan.arms})

    waiting = []
    for scheduled in schedule:
        saved_outcome = saved_runs.read(scheduled.key, BenchRunOutcome)
        if saved_outcome:
            scheduled.outcomes_of_arm(outcomes).append(saved_outcome)
        else:
            waiting.append(scheduled)
    saved_count = len(schedule) - len(waiting)
    if saved_count:
        events.note(f"Carrying on after {saved_count} of {len(schedule)} runs; --fresh starts again.")

    profile_names = ", ".join(dict.fromkeys(plan.arms[0].profile.name for plan in plans))
    arm_count = sum(len(plan.arms) for plan in plans)
    arms_text = "1 arm" if arm_count == 1 else f"{arm_count} arms"
    rounds_text = "1 round" if settings.rounds == 1 else f"{settings.rounds} rounds"
    with events.step(f"Bench {profile_names}: {arms_text}, {rounds_text}") as advance:
        run_count = 0
        waiting = list(_runs_still_needed(waiting, outcomes))
        while waiting:
            advance(run_count, run_count + len(waiting))
            scheduled = waiting.pop(0)
            arm_outcomes = scheduled.outcomes_of_arm(outcomes)
            outcome = runner.perform_run(
                _without_missed_depths(scheduled.run, arm_outcomes), prompts, settings
            )
            saved_runs.write(scheduled.key, outcome)
            arm_outcomes.append(outcome)
            run_count += 1
            waiting = list(_runs_still_needed(waiting, outcomes))
    return outcomes


def _interleaved_runs(plan: BenchPlan, settings: BenchSettings) -> Iterator[BenchRun]:
    """Yield a plan's runs in order. Each round starts one arm further on, so that drift favours no arm."""
    no_draft_arms = {pair.against for pair in plan.pairs if pair.kind == "no-draft"}
    timed_pairs = kernel_times.list_timed_pairs(plan.pairs) if settings.kernel_times else []
    traced_arms = {name for pair in timed_pairs for name in (pair.arm, pair.against)}
    for round_index in range(settings.rounds):
        first_arm = round_index % len(plan.arms)
        rotated_arms = [*plan.arms[first_arm:], *plan.arms[:first_arm]]
        for arm in rotated_arms:
            for depths in _depths_by_server(arm, settings.depths):
                yield BenchRun(arm, round_index + 1, depths)
        for arm in rotated_arms:
            if settings.widths and arm.name not in no_draft_arms:
                yield BenchRun(arm, round_index + 1, widths=settings.widths)
            if arm.name in traced_arms:
                yield BenchRun(arm, round_index + 1, times_kernels=True)


def _depths_by_server(arm: Arm, depths: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return the depths that each of an arm's servers measures in a round. Usually one server takes them all."""
    # N-gram speculation would remember its answer from the previous depth.
    if depths and "ngram" in arm.profile.speculation:
        return [(depth,) for depth in depths]
    return [depths]


def _without_missed_depths(run: BenchRun, arm_outcomes: Sequence[BenchRunOutcome]) -> BenchRun:
    missed_depths = {miss.depth for outcome in arm_outcomes for miss in outcome.missed}
    return replace(run, depths=tuple(depth for depth in run.depths if depth not in missed_depths))


def _runs_still_needed(
    schedule: Sequence[_ScheduledRun], outcomes: Sequence[OutcomesByArm]
) -> Iterator[_ScheduledRun]:
    """Yield the runs whose arm has neither failed nor missed all of the run's depths."""
    for scheduled in schedule:
        run = scheduled.run
        arm_outcomes = scheduled.outcomes_of_arm(outcomes)
        has_missed_all_depths = run.depths and not _without_missed_depths(run, arm_outcomes).depths
        has_failed = any(outcome.failure for outcome in arm_outcomes)
        if not (has_missed_all_depths or has_failed):
            yield scheduled
