"""Measuring how much of each patch the compared cases reached.

The compared runs listed the CUDA kernels that they launched. To find the host lines that ran, the same cases are
run again on the side build, which is the candidate compiled with line counters.

A trace is the `Coverage` of some runs. A patch's reach is its `PatchCoverage`: the part of its changes in a trace.
"""

from dataclasses import dataclass, field

from buildtool import events
from buildtool.changes.change_set import Coverage, CoveragePlan, PatchCoveragePlan
from buildtool.coverage import counters
from buildtool.coverage.coverage_report import PatchCoverage
from buildtool.errors import SmokeError
from buildtool.recipe.schema import ReachRule
from buildtool.server.server_build import ServerBuild
from buildtool.state import store
from buildtool.system import gpu
from buildtool.verify import judge
from buildtool.verify.cases.request_session import WorkStopped
from buildtool.verify.execute import Execution
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.runners.choose_runner import open_runner_to_repeat
from buildtool.verify.storage.outcome_store import OutcomeStore

# The priority of the basic case of a recipe's own profile, without a variant.
_FIRST_PRIORITY = 0
_DEEP_TOKENS = 2**16


@dataclass(frozen=True)
class MeasuredCoverage:
    """How much of each patch ran on each profile."""

    reach: dict[ProfileCheck, tuple[PatchCoverage, ...]] = field(default_factory=dict)
    # Whether the deadline stopped the counting before the reach rule was met.
    was_stopped: bool = False


def measure_coverage(
    coverage_plan: CoveragePlan, execution: Execution, rule: ReachRule, outcome_store: OutcomeStore
) -> MeasuredCoverage:
    """Return how much of each patch ran in an execution that has passed.

    The groups are run on the side build one after another, the cheapest first, until the rule is met. Unless the
    plan is quick, the basic case of each of the recipe's profiles is counted even after that.
    """
    candidate = execution.setup.pair.candidate
    traces = _traces_of_kernels(coverage_plan, execution)
    uncounted_groups = [
        group for group in execution.plan.groups if execution.outcome_of(group).shows_coverage
    ]
    uncounted_groups.sort(key=_counting_priority)

    was_stopped = False
    while uncounted_groups:
        group = uncounted_groups[0]
        growable_reaches = _reaches_that_can_grow(candidate, coverage_plan, sum(traces.values(), Coverage()))
        is_rule_met = all(judge.meets_reach_rule(reach, rule) for reach in growable_reaches)
        if is_rule_met and not _is_counted_beyond_rule(execution, group, growable_reaches):
            break
        try:
            traces[group.check] += _count_lines(coverage_plan, execution, group, outcome_store)
        except WorkStopped:
            was_stopped = not is_rule_met
            break
        uncounted_groups.pop(0)

    partly_counted_checks = {group.check for group in uncounted_groups}
    reach_by_check = {}
    for check, trace in traces.items():
        is_lower_bound = check in partly_counted_checks
        reach_by_check[check] = tuple(
            _reach_of_change(candidate, change, trace, is_lower_bound=is_lower_bound)
            for change in coverage_plan.changes
        )
    return MeasuredCoverage(reach_by_check, was_stopped)


def _traces_of_kernels(coverage_plan: CoveragePlan, execution: Execution) -> dict[ProfileCheck, Coverage]:
    """Return a trace for each profile, with the CUDA kernels that its compared runs launched.

    A kernel is left out if the patches don't change it for this machine's cards.
    """
    card_sms = [card.sm for card in gpu.list_cards()] if execution.setup.pair.candidate.cuda else []
    unchanged_kernels = coverage_plan.kernels_unchanged_on(card_sms)
    traces = dict.fromkeys(execution.plan.checks, Coverage())
    for group in execution.plan.groups:
        traces[group.check] += Coverage(kernels=execution.outcome_of(group).kernels - unchanged_kernels)
    return traces


def _counting_priority(group: CaseGroup) -> int:
    """Return a group's place in the order of counting. Cheap groups, and those likely to run new code, come first."""
    if group.kind == "basic" and not group.check.is_added:
        return _FIRST_PRIORITY + 1 if group.variant else _FIRST_PRIORITY
    priority = {"basic": 2, "operators": 3, "scenarios": 4}[group.kind]
    if group.variant:
        priority += 3
    # Thin models and the added case of full depth take the longest by far.
    is_added_and_deep = group.check.is_added and any(case.size > _DEEP_TOKENS for case in group.cases)
    return priority + 6 if group.check.is_thin or is_added_and_deep else priority


def _reaches_that_can_grow(
    candidate: ServerBuild, coverage_plan: CoveragePlan, trace: Coverage
) -> list[PatchCoverage]:
    """Return the reach of each patch that has lines which have not run, and which the side build could count."""
    growable_changes = [change for change in coverage_plan.changes if trace.can_cover_more_of(change)]
    return [_reach_of_change(candidate, change, trace) for change in growable_changes]


def _is_counted_beyond_rule(
    execution: Execution, group: CaseGroup, growable_reaches: list[PatchCoverage]
) -> bool:
    """Return whether a group's lines are worth counting although the reach rule is already met."""
    if execution.plan.quick or _counting_priority(group) != _FIRST_PRIORITY:
        return False
    return any(not reach.needs_cuda for reach in growable_reaches)


def _reach_of_change(
    candidate: ServerBuild, change: PatchCoveragePlan, trace: Coverage, *, is_lower_bound: bool = False
) -> PatchCoverage:
    """Return how much of one patch a trace shows. With `is_lower_bound`, some groups were not counted."""
    is_for_cuda = any(proof.name == change.patch and proof.backend == "cuda" for proof in candidate.proofs)
    reach = PatchCoverage.from_trace(candidate.arch, change, trace)
    return reach.replace(
        at_least=is_lower_bound and trace.can_cover_more_of(change),
        needs_cuda=is_for_cuda and not candidate.cuda,
    )


def _count_lines(
    coverage_plan: CoveragePlan, execution: Execution, group: CaseGroup, outcome_store: OutcomeStore
) -> Coverage:
    """Run a group on the side build, unless its trace is stored, and return the trace of the changed lines.

    The trace is empty if the side build's server fails. Raises `WorkStopped`.
    """
    assert coverage_plan.side_build is not None
    stored_trace = outcome_store.load_trace(group, coverage_plan.side_build)
    if stored_trace is not None:
        return stored_trace

    execution.setup.checkpoint()
    with (
        store.scratch_folder("counts") as counts_folder,
        events.step(f"Count the lines that run on {group.title}"),
        open_runner_to_repeat(execution.setup, group, execution.outcome_of(group)) as runner,
    ):
        try:
            runner.replay_on_side_build(
                coverage_plan.side_build, group, counters.counting_environment(counts_folder)
            )
        except SmokeError as error:
            store.raise_if_disk_full()
            events.warn(
                f"The build with line counters failed on {group.title}, so no line counts as run there. "
                f"{error.message}"
            )
            return Coverage()
        trace = counters.read_coverage(coverage_plan, counts_folder)
    outcome_store.save_trace(group, coverage_plan.side_build, trace)
    return trace
