"""Executing a plan. Only this module reads the clock: a deadline stops the work, and never shrinks a case."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from buildtool import events
from buildtool.system import diagnosis
from buildtool.verify.cases.request_session import WorkStopped
from buildtool.verify.plan.estimate import estimate_group_seconds
from buildtool.verify.plan.verify_plan import CaseGroup, GroupBatch, VerifyPlan
from buildtool.verify.runners import vram_shortage
from buildtool.verify.runners.choose_runner import open_runner
from buildtool.verify.runners.protocol import AFTER_FAILURE, GroupOutcome, Runner, RunSetup
from buildtool.verify.runners.server_steps import outcome_of_crash
from buildtool.verify.runners.side_by_side import ParallelJob, run_jobs, share_of_machine
from buildtool.verify.runners.smoke_test import run_smoke_test
from buildtool.verify.storage.outcome_store import OutcomeStore

_AFTER_DEADLINE = "the deadline had passed"
_SWITCHES_FIT = "the switches fit the card on the profile itself"


class Deadline:
    """The time after which no further request is sent. It is `seconds` from now, or never if that is None."""

    def __init__(self, seconds: float | None) -> None:
        self._end = None if seconds is None else time.monotonic() + seconds

    def check(self) -> None:
        """Raise `WorkStopped` if the deadline has passed."""
        if self._end is not None and time.monotonic() >= self._end:
            raise WorkStopped


@dataclass
class Execution:
    """A plan, and the outcomes that its groups have so far."""

    plan: VerifyPlan
    setup: RunSetup
    # The outcomes are filed by the group's id.
    outcomes: dict[str, GroupOutcome] = field(default_factory=dict)
    # The ids of the groups whose outcomes an earlier run stored.
    reused: set[str] = field(default_factory=set)

    @property
    def failed_groups(self) -> list[CaseGroup]:
        """Return the groups that have an outcome which does not pass, in the plan's order."""
        failed_groups = []
        for group in self.plan.groups:
            outcome = self.outcomes.get(group.id)
            if outcome is not None and not outcome.passes(group.check.settings.require):
                failed_groups.append(group)
        return failed_groups

    @property
    def has_passed(self) -> bool:
        """Return whether every group has an outcome, and none failed."""
        is_finished = all(group.id in self.outcomes for group in self.plan.groups)
        return is_finished and not self.failed_groups

    def outcome_of(self, group: CaseGroup) -> GroupOutcome:
        """Return a group's outcome. If the group has none, its cases are listed as not run."""
        if group.id in self.outcomes:
            return self.outcomes[group.id]
        reason = AFTER_FAILURE if self.failed_groups else _AFTER_DEADLINE
        return GroupOutcome.without_comparison(group, "not run", reason)


def execute(plan: VerifyPlan, setup: RunSetup, outcome_store: OutcomeStore | None = None) -> Execution:
    """Run the plan's groups until one fails or the setup's checkpoint stops them, and return the execution.

    A group is not run if the store has a passing outcome for it, and each new outcome that passes is stored at
    once.
    """
    setup = replace(setup, patch_switches=plan.patch_switches)
    execution = Execution(plan, setup)
    if outcome_store:
        _take_stored_outcomes(execution, outcome_store)
    cancel = threading.Event()

    def checkpoint() -> None:
        if cancel.is_set():
            raise WorkStopped
        setup.checkpoint()

    cancellable_setup = replace(setup, checkpoint=checkpoint)
    with _showing_progress(execution) as report_progress:
        for _, batches in itertools.groupby(plan.batches, key=_stage_of):
            with closing(_run_stage(execution, cancellable_setup, batches, cancel)) as finished_groups:
                for group, outcome in finished_groups:
                    execution.outcomes[group.id] = outcome
                    report_progress()
                    if not outcome.passes(group.check.settings.require):
                        cancel.set()
                    elif outcome_store and not _depends_on_free_vram(group, outcome):
                        outcome_store.save_outcome(group, outcome)
    return execution


@contextmanager
def _showing_progress(execution: Execution) -> Iterator[Callable[[], None]]:
    """Show an execution as one step, and yield the function to call when a group has ended.

    Groups count by their estimated times, since one may take a hundred times as long as another.
    """
    plan = execution.plan
    seconds_by_id = estimate_group_seconds(
        plan, cores=len(os.sched_getaffinity(0)), on_a_card=execution.setup.pair.candidate.cuda
    )
    milliseconds_by_id = {
        group_id: round(1000 * seconds)
        for group_id, seconds in seconds_by_id.items()
        if group_id not in execution.reused
    }
    noun = "case" if len(plan.cases) == 1 else "cases"
    with events.step(f"Compare both builds in {len(plan.cases):,} {noun}") as advance:

        def report_progress() -> None:
            done = sum(milliseconds_by_id.get(group_id, 0) for group_id in execution.outcomes)
            advance(done, sum(milliseconds_by_id.values()))

        report_progress()
        yield report_progress


def _stage_of(batch: GroupBatch) -> tuple[bool, bool]:
    """Return a key that is equal for neighbouring batches which may run at the same time.

    Scenarios depend on what the basic cases show, and a stand-in on what fitted the profile that it stands in for.
    """
    return batch[0].kind == "basic", batch[0].check.stands_in_for is not None


def _is_unneeded_stand_in(group: CaseGroup, outcome: GroupOutcome) -> bool:
    return group.check.stands_in_for is not None and outcome.cases[0].reason == _SWITCHES_FIT


def _depends_on_free_vram(group: CaseGroup, outcome: GroupOutcome) -> bool:
    """Return whether a group might have another outcome on the same card with more or less of its memory free."""
    return vram_shortage.has_run_out_of_vram(outcome) or _is_unneeded_stand_in(group, outcome)


def _take_stored_outcomes(execution: Execution, outcome_store: OutcomeStore) -> None:
    """Copy into the execution each stored outcome that passes under its group's `verify.require`."""
    case_ids = set()
    for group in execution.plan.groups:
        outcome = outcome_store.load_outcome(group)
        if outcome and outcome.passes(group.check.settings.require):
            execution.outcomes[group.id] = outcome
            execution.reused.add(group.id)
            case_ids |= {case.id for case in group.cases}
    if case_ids:
        events.note(f"Using the stored outcomes of {len(case_ids):,} of {len(execution.plan.cases):,} cases.")


def _run_stage(
    execution: Execution, setup: RunSetup, batches: Iterable[GroupBatch], cancel: threading.Event
) -> Generator[tuple[CaseGroup, GroupOutcome], None, None]:
    """Run batches side by side as far as the machine allows, and yield each group with its outcome.

    A batch that runs out of VRAM beside others carries on afterwards, with the card to itself.
    """
    crowded_out: list[GroupBatch] = []

    def run_beside_others(batch: GroupBatch) -> Iterator[tuple[CaseGroup, GroupOutcome]]:
        with closing(_run_batch(execution, setup, batch)) as finished_groups:
            for group, outcome in finished_groups:
                if vram_shortage.has_run_out_of_vram(outcome):
                    crowded_out.append(batch)
                    return
                yield group, outcome

    def make_job(batch: GroupBatch, share: float) -> ParallelJob[tuple[CaseGroup, GroupOutcome]]:
        if share < 1:
            return ParallelJob(share, partial(run_beside_others, batch))
        return ParallelJob(share, partial(_run_batch, execution, setup, batch, is_alone=True))

    # The shares follow from the VRAM that is free before any server has started.
    has_cuda = setup.pair.candidate.cuda
    jobs = [make_job(batch, share_of_machine(batch[0], has_cuda=has_cuda)) for batch in batches]
    yield from run_jobs(jobs, cancel)
    yield from run_jobs([make_job(batch, 1) for batch in crowded_out], cancel)


def _run_batch(
    execution: Execution, setup: RunSetup, batch: GroupBatch, *, is_alone: bool = False
) -> Generator[tuple[CaseGroup, GroupOutcome], None, None]:
    """Run the groups of a batch that have no outcome yet, and yield each with its outcome.

    The batch ends early if a group fails or the work is stopped. `is_alone` says that nothing runs beside it.
    """
    first_group = batch[0]
    basic_outcome = execution.outcomes.get(execution.plan.basic_group(first_group.check).id)
    if all(group.id in execution.outcomes for group in batch):
        return
    # The profile's basic case was stopped, and every other case builds on it.
    if basic_outcome is None and first_group.kind != "basic":
        return
    if first_group.check.stands_in_for:
        own_outcomes = [
            execution.outcomes.get(group.id)
            for group in execution.plan.groups
            if group.check is first_group.check.stands_in_for
        ]
        # The work was stopped, so it is not known whether the switches fit.
        if None in own_outcomes:
            return
        if not any(vram_shortage.has_run_out_of_vram(outcome) for outcome in own_outcomes if outcome):
            for group in batch:
                yield group, GroupOutcome.without_comparison(group, "not applicable", _SWITCHES_FIT)
            return

    basic_result = basic_outcome.result if basic_outcome else None
    outcome_without_variant = None
    with open_runner(setup, first_group, basic_result) as runner:
        for group in batch:
            outcome = execution.outcomes.get(group.id)
            if outcome is None:
                outcome = _outcome_if_not_applicable(group, basic_outcome, outcome_without_variant)
                if outcome is None:
                    try:
                        outcome = _run_group(setup, runner, group)
                    except WorkStopped:
                        return
                if is_alone:
                    outcome = _excuse_lack_of_vram(group, outcome)
                yield group, outcome
            if not outcome.passes(group.check.settings.require):
                return
            if not group.variant:
                outcome_without_variant = outcome
                if basic_outcome is None:
                    basic_outcome = outcome


def _excuse_lack_of_vram(group: CaseGroup, outcome: GroupOutcome) -> GroupOutcome:
    """Return `not applicable` if the candidate had no VRAM for what buildtool itself chose, or else the outcome."""
    if not (outcome.has_crashed and vram_shortage.has_run_out_of_vram(outcome)):
        return outcome
    if vram_shortage.is_bound_to_fit(group):
        return outcome
    reason = diagnosis.describe_vram_shortage()
    # The verdict names what was left out for this reason.
    events.detail(f"Not compared: {group.title}, since {reason}.")
    return GroupOutcome.without_comparison(group, "not applicable", reason)


def _outcome_if_not_applicable(
    group: CaseGroup, basic_outcome: GroupOutcome | None, outcome_without_variant: GroupOutcome | None
) -> GroupOutcome | None:
    """Return the outcome `not applicable` if running a group could show nothing, or None if it has to run.

    A group shows nothing if its profile's basic case did not apply, or if the same cases without a variant never
    read the variant's variables.
    """
    if basic_outcome and basic_outcome.cases[0].outcome == "not applicable":
        return GroupOutcome.without_comparison(group, "not applicable", basic_outcome.cases[0].reason)
    if outcome_without_variant is None:
        return None
    # The basic case of a recipe's own profile runs in every variant, to look for the lines that prove a switch.
    if group.kind == "basic" and not group.check.is_added:
        return None
    if outcome_without_variant.unread_switches.issuperset(group.variant):
        reason = "without this variant, the server never asked for its variables"
        return GroupOutcome.without_comparison(group, "not applicable", reason)
    return None


def _run_group(setup: RunSetup, runner: Runner, group: CaseGroup) -> GroupOutcome:
    """Compare a group on both arms, and return its outcome.

    The first group of a profile that the user wrote begins with the smoke test.
    """
    setup.checkpoint()
    candidate = setup.pair.candidate
    needs_smoke_test = group.kind == "basic" and not group.variant and not group.check.is_added
    if not needs_smoke_test:
        return runner.compare(candidate, group)

    smoke_result = run_smoke_test(candidate, group.check.profile, setup.timeout, check_logits=False)
    if smoke_result.status != "passed":
        return outcome_of_crash(candidate, group, smoke_result.as_error())
    outcome = runner.compare(candidate, group)
    if outcome.has_crashed:
        return outcome
    return outcome.replace(smoke=smoke_result)
