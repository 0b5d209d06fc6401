"""Measuring how much of each patch the compared cases reached.

The compared runs listed their own kernels. For host lines, the side build runs the same cases again.
"""

from dataclasses import dataclass, field

from buildtool import events, gpu, store
from buildtool.changes.change_set import Change, CoveragePlan, Trace
from buildtool.coverage import counters
from buildtool.coverage.report import Reach
from buildtool.errors import SmokeError
from buildtool.recipe.schema import ReachRule
from buildtool.server.target import Target
from buildtool.verify import judge
from buildtool.verify.execute import Execution
from buildtool.verify.outcome_store import OutcomeStore
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.runners import choose
from buildtool.verify.session import Stopped


@dataclass(frozen=True)
class Coverage:
    reach: dict[ProfileCheck, tuple[Reach, ...]] = field(default_factory=dict)  # of each patch, by profile
    was_stopped: bool = False  # by the deadline, before the rule was met


def measure_coverage(
    changes: CoveragePlan, execution: Execution, rule: ReachRule, outcome_store: OutcomeStore
) -> Coverage:
    """Return what an execution that passed has reached.

    Groups are counted, the cheapest first, until the rule is met. A full plan also counts
    the basic case of each of the recipe's profiles.
    """
    candidate = execution.setup.pair.candidate
    not_changed_here = changes.unchanged_on([card.sm for card in gpu.cards()] if candidate.cuda else [])
    traces = dict.fromkeys(execution.plan.checks, Trace())
    for group in execution.plan.groups:
        traces[group.check] += Trace(kernels=execution.outcome_of(group).kernels - not_changed_here)
    pending = [group for group in execution.plan.groups if execution.outcome_of(group).shows_coverage]
    pending.sort(key=_counting_order)
    was_stopped = False
    while pending:
        whole = sum(traces.values(), Trace())
        open_patches = [
            _reach(candidate, change, whole) for change in changes.changes if whole.can_grow(change)
        ]
        is_rule_met = all(judge.reaches(reach, rule) for reach in open_patches)
        is_worth_more = not execution.plan.quick and _counting_order(pending[0]) == 0
        if is_rule_met and (not is_worth_more or all(reach.needs_cuda for reach in open_patches)):
            break
        try:
            traces[pending[0].check] += _lines_run(changes, execution, pending[0], outcome_store)
        except Stopped:
            was_stopped = not is_rule_met
            break
        pending.pop(0)
    uncounted = {group.check for group in pending}
    reach = {
        check: tuple(
            _reach(candidate, change, trace, at_least=check in uncounted) for change in changes.changes
        )
        for check, trace in traces.items()
    }
    return Coverage(reach, was_stopped)


def _counting_order(group: CaseGroup) -> int:
    """Return a group's turn. Those that are cheap, or likely to run something new, come first."""
    if group.kind == "basic" and not group.check.is_added:
        return 1 if group.variant else 0
    turn = {"basic": 2, "operators": 3, "scenarios": 4}[group.kind]
    return turn + 3 if group.variant else turn


def _reach(candidate: Target, change: Change, trace: Trace, *, at_least: bool = False) -> Reach:
    is_for_cuda = any(proof.name == change.patch and proof.backend == "cuda" for proof in candidate.proofs)
    return Reach.of(candidate.arch, change, trace).replace(
        at_least=at_least and trace.can_grow(change), needs_cuda=is_for_cuda and not candidate.cuda
    )


def _lines_run(
    changes: CoveragePlan, execution: Execution, group: CaseGroup, outcome_store: OutcomeStore
) -> Trace:
    """Return what the side build runs for a group. A run that fails shows nothing. Raises `Stopped`."""
    assert changes.side_build is not None
    if stored := outcome_store.load_trace(group, changes.side_build):
        return stored
    execution.setup.checkpoint()
    with (
        store.scratch("counts") as counts,
        events.step(f"Count the lines that run on {group.title}"),
        choose.runner_to_repeat(execution.setup, group, execution.outcome_of(group)) as runner,
    ):
        try:
            runner.replay(changes.side_build, group, counters.environment(counts))
        except SmokeError as error:
            store.raise_if_full()
            events.warn(
                f"The side build failed on {group.title}, so no line counts as run there. {error.message}"
            )
            return Trace()
        trace = counters.trace(changes, counts)
    outcome_store.save_trace(group, changes.side_build, trace)
    return trace
