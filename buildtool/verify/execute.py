"""Executing a plan. Only this module reads the clock: a deadline stops the work, and never shrinks a case."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

from buildtool import events
from buildtool.verify import side_by_side, smoke
from buildtool.verify.outcome_store import OutcomeStore
from buildtool.verify.plan.verify_plan import Batch, CaseGroup, VerifyPlan
from buildtool.verify.runners import choose, server
from buildtool.verify.runners.protocol import GroupOutcome, Runner, RunSetup
from buildtool.verify.runners.scenarios import AFTER_FAILURE
from buildtool.verify.session import Stopped
from buildtool.verify.side_by_side import Job

AFTER_DEADLINE = "the deadline had passed"


class Deadline:
    """The time after which no further request is sent."""

    def __init__(self, seconds: float | None) -> None:
        self._end = None if seconds is None else time.monotonic() + seconds

    def check(self) -> None:
        """Raise `Stopped` if the deadline has passed."""
        if self._end is not None and time.monotonic() >= self._end:
            raise Stopped


@dataclass
class Execution:
    """A plan, and the outcomes of its groups so far."""

    plan: VerifyPlan
    setup: RunSetup
    outcomes: dict[str, GroupOutcome] = field(default_factory=dict)  # by the group's id
    reused: set[str] = field(default_factory=set)  # the ids of those that an earlier run stored

    @property
    def failed_groups(self) -> list[CaseGroup]:
        return [
            group
            for group in self.plan.groups
            if group.id in self.outcomes and not self.outcomes[group.id].passes(group.check.settings.require)
        ]

    @property
    def has_passed(self) -> bool:
        """Whether every group has an outcome, and none failed."""
        return all(group.id in self.outcomes for group in self.plan.groups) and not self.failed_groups

    @property
    def completed_cases(self) -> int:
        cases = [case for outcome in self.outcomes.values() for case in outcome.cases]
        return len({case.id for case in cases if case.is_completed})

    def outcome_of(self, group: CaseGroup) -> GroupOutcome:
        """Return a group's outcome. If it has none, its cases are listed as not run."""
        if group.id in self.outcomes:
            return self.outcomes[group.id]
        reason = AFTER_FAILURE if self.failed_groups else AFTER_DEADLINE
        return GroupOutcome.without_comparison(group, "not run", reason)


def execute(plan: VerifyPlan, setup: RunSetup, store: OutcomeStore | None = None) -> Execution:
    """Run the plan's groups until one fails or the setup's checkpoint stops them.

    An outcome that the store has is taken from there, and each new one that passes is put there at once.
    """
    setup = replace(setup, patch_switches=plan.patch_switches)
    execution = Execution(plan, setup)
    if store:
        _take_stored(execution, store)
    cancel = threading.Event()

    def checkpoint() -> None:
        if cancel.is_set():
            raise Stopped
        setup.checkpoint()

    stoppable = replace(setup, checkpoint=checkpoint)
    # Scenarios depend on what the basic cases show, so those all end first.
    for _, batches in itertools.groupby(plan.batches, key=lambda batch: batch[0].kind == "basic"):
        jobs = [
            Job(
                side_by_side.share_of_machine(batch[0], has_cuda=setup.pair.candidate.cuda),
                partial(_run_batch, execution, stoppable, batch),
            )
            for batch in batches
        ]
        with closing(side_by_side.run_jobs(jobs, cancel)) as finished:
            for group, outcome in finished:
                execution.outcomes[group.id] = outcome
                if not outcome.passes(group.check.settings.require):
                    cancel.set()
                    continue
                if store:
                    store.save_outcome(group, outcome)
                if group.kind != "basic":
                    events.note(f"{execution.completed_cases:,} of {len(plan.cases):,} cases are done.")
    return execution


def _take_stored(execution: Execution, store: OutcomeStore) -> None:
    case_ids = set()
    for group in execution.plan.groups:
        outcome = store.load_outcome(group)
        if outcome and outcome.passes(group.check.settings.require):
            execution.outcomes[group.id] = outcome
            execution.reused.add(group.id)
            case_ids |= {case.id for case in group.cases}
    if case_ids:
        events.note(f"Using the stored outcomes of {len(case_ids):,} of {len(execution.plan.cases):,} cases.")


def _run_batch(
    execution: Execution, setup: RunSetup, batch: Batch
) -> Iterator[tuple[CaseGroup, GroupOutcome]]:
    """Yield the outcome of each group of a batch that has none, until one fails or the work is stopped."""
    basic = execution.outcomes.get(execution.plan.basic_group(batch[0].check).id)
    if all(group.id in execution.outcomes for group in batch) or (basic is None and batch[0].kind != "basic"):
        return
    without_variant = None
    with choose.new_runner(setup, batch[0], basic.result if basic else None) as runner:
        for group in batch:
            outcome = execution.outcomes.get(group.id)
            if outcome is None:
                try:
                    outcome = _not_applicable(group, basic, without_variant) or _run_group(
                        setup, runner, group
                    )
                except Stopped:
                    return
                yield group, outcome
            if not outcome.passes(group.check.settings.require):
                return
            if not group.variant:
                without_variant = outcome
                basic = basic or outcome


def _not_applicable(
    group: CaseGroup, basic: GroupOutcome | None, without_variant: GroupOutcome | None
) -> GroupOutcome | None:
    """Return the outcome of a group that running could add nothing to; None if it has to run."""
    if basic and basic.cases[0].outcome == "not applicable":
        return GroupOutcome.without_comparison(group, "not applicable", basic.cases[0].reason)
    # The basic case of a recipe's own profile runs in every variant, to look for the lines that prove a switch.
    if without_variant is None or (group.kind == "basic" and not group.check.is_added):
        return None
    if without_variant.unread_switches.issuperset(group.variant):
        reason = "without this variant, the server never asked for its variables"
        return GroupOutcome.without_comparison(group, "not applicable", reason)
    return None


def _run_group(setup: RunSetup, runner: Runner, group: CaseGroup) -> GroupOutcome:
    """Compare a group. The first one of a profile that the user wrote begins with the smoke test."""
    setup.checkpoint()
    candidate = setup.pair.candidate
    if group.kind != "basic" or group.variant or group.check.is_added:
        return runner.compare(candidate, group)
    smoked = smoke.smoke(candidate, group.check.profile, setup.timeout, check_logits=False)
    if smoked.status != "passed":
        return server.crashed(candidate, group, smoked.error())
    outcome = runner.compare(candidate, group)
    return outcome if outcome.has_crashed else outcome.replace(smoke=smoked)
