"""Measuring how much of each patch the compared cases reached.

The compared runs listed the CUDA kernels that they launched. To find the host lines that ran, the same cases are
run again on the side build, which is the candidate compiled with line counters.

A trace is the `Coverage` of some runs. A patch's reach is its `PatchCoverage`: the part of its changes in a trace.
"""

import itertools
import shutil
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from buildtool import events
from buildtool.changes.change_set import Coverage, CoveragePlan, PatchCoveragePlan
from buildtool.coverage import counters
from buildtool.coverage.coverage_report import PatchCoverage
from buildtool.errors import SmokeError
from buildtool.recipe.schema import ReachRule
from buildtool.server.server_build import ServerBuild
from buildtool.state import store
from buildtool.system import diagnosis, gpu
from buildtool.verify import judge
from buildtool.verify.cases.request_session import WorkStopped
from buildtool.verify.execute import Execution
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.runners.choose_runner import open_runner_to_repeat
from buildtool.verify.runners.side_by_side import ParallelJob, run_jobs, share_of_machine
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

    The groups are run on the side build, the cheapest first, until the rule is met. Unless the
    plan is quick, the basic case of each of the recipe's profiles is counted even after that.
    """
    candidate = execution.setup.pair.candidate
    traces = _traces_of_kernels(coverage_plan, execution)
    priorities = _counting_priorities(coverage_plan, execution)
    uncounted_groups = sorted(priorities, key=lambda group: priorities[group])
    replays = _SideBuildReplays(coverage_plan, execution, outcome_store)

    was_stopped = False
    with closing(replays.list_traces(uncounted_groups.copy(), priorities)) as counted_traces:
        while uncounted_groups:
            group = uncounted_groups[0]
            growable_reaches = _reaches_that_can_grow(
                candidate, coverage_plan, sum(traces.values(), Coverage())
            )
            is_rule_met = all(judge.meets_reach_rule(reach, rule) for reach in growable_reaches)
            if is_rule_met and not _is_counted_beyond_rule(execution, priorities[group], growable_reaches):
                break
            try:
                traces[group.check] += next(counted_traces)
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


def _counting_priorities(coverage_plan: CoveragePlan, execution: Execution) -> dict[CaseGroup, int]:
    """Return the priority of each group whose lines count as checked, in the plan's order."""
    changed_kernels = {kernel.symbol for change in coverage_plan.changes for kernel in change.kernels}
    # Only a variant can lead to the host code that launches one of these.
    switched_kernels = changed_kernels.difference(
        *(execution.outcome_of(group).kernels for group in execution.plan.groups if not group.variant)
    )
    priorities = {}
    for group in execution.plan.groups:
        outcome = execution.outcome_of(group)
        if outcome.shows_coverage:
            priorities[group] = _counting_priority(group, bool(outcome.kernels & switched_kernels))
    return priorities


def _counting_priority(group: CaseGroup, launches_switched_kernel: bool) -> int:
    """Return a group's place in the order of counting. Cheap groups, and those likely to run new code, come first."""
    if group.kind == "basic" and not group.check.is_added:
        return _FIRST_PRIORITY + 1 if group.variant else _FIRST_PRIORITY
    priority = {"basic": 2, "operators": 3, "scenarios": 4}[group.kind]
    if group.check.is_added and not (group.check.is_thin or group.check.outline.has_small_models):
        # This is one of the user's own models again, such as split over two devices. It is slow and seldom needed.
        priority += 10
    elif group.kind == "scenarios" and any(case.size > _DEEP_TOKENS for case in group.cases):
        # A thin model goes deep quickly. A full-size model, or any model on the CPU, takes the longest by far.
        priority += 3 if group.check.is_thin else 8
    elif group.check.is_thin and group.kind == "scenarios":
        priority += 2
    # A variant comes after its group without one, whose counters it may build on.
    if group.variant and launches_switched_kernel:
        priority += 1
    elif group.variant:
        priority += 3 if group.kind == "basic" else 4
    return priority


def _reaches_that_can_grow(
    candidate: ServerBuild, coverage_plan: CoveragePlan, trace: Coverage
) -> list[PatchCoverage]:
    """Return the reach of each patch that has lines which have not run, and which the side build could count."""
    growable_changes = [change for change in coverage_plan.changes if trace.can_cover_more_of(change)]
    return [_reach_of_change(candidate, change, trace) for change in growable_changes]


def _is_counted_beyond_rule(
    execution: Execution, priority: int, growable_reaches: list[PatchCoverage]
) -> bool:
    """Return whether a group's lines are worth counting although the reach rule is already met."""
    if execution.plan.quick or priority != _FIRST_PRIORITY:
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


class _SideBuildReplays:
    """Runs groups on the side build, and stores their traces."""

    def __init__(
        self, coverage_plan: CoveragePlan, execution: Execution, outcome_store: OutcomeStore
    ) -> None:
        self._coverage_plan = coverage_plan
        self._execution = execution
        self._outcome_store = outcome_store
        self._cancel = threading.Event()
        # Each folder has the counters of a profile's basic case without a variant.
        self._basic_counts: dict[ProfileCheck, Path] = {}

    def list_traces(
        self, groups: Sequence[CaseGroup], priorities: Mapping[CaseGroup, int]
    ) -> Generator[Coverage, None, None]:
        """Yield the trace of each group in turn. Raises `WorkStopped`.

        Groups of one priority run side by side. Their traces still come in order, so that what is counted does not
        depend on the machine. Closing the generator ends the runs that are under way.
        """
        stored_count = 0
        for group in groups:
            stored_trace = self._load_trace(group)
            if stored_trace is None:
                break
            stored_count += 1
            yield stored_trace

        with events.step("Count the lines that run"), store.scratch_folder("basic-counts") as folder:
            for number, check in enumerate(self._execution.plan.checks):
                self._basic_counts[check] = folder / str(number)
            for _, equals in itertools.groupby(groups[stored_count:], key=lambda group: priorities[group]):
                yield from self._count_side_by_side(list(equals))

    def _count_side_by_side(self, groups: Sequence[CaseGroup]) -> Iterator[Coverage]:
        """Yield the traces of groups in turn. A group that runs out of VRAM beside others runs again alone."""

        def count(group: CaseGroup, share: float) -> Iterator[tuple[CaseGroup, Coverage | None]]:
            yield group, self._count_lines(group, is_alone=share >= 1)

        has_cuda = self._execution.setup.pair.candidate.cuda
        jobs = []
        for group in groups:
            share = share_of_machine(group, has_cuda=has_cuda)
            jobs.append(ParallelJob(share, partial(count, group, share)))

        awaited_groups = list(groups)
        traces: dict[CaseGroup, Coverage] = {}
        with closing(run_jobs(jobs, self._cancel)) as finished_groups:
            for group, trace in finished_groups:
                if trace is not None:
                    traces[group] = trace
                while awaited_groups and awaited_groups[0] in traces:
                    yield traces[awaited_groups.pop(0)]
        for group in awaited_groups:
            yield traces.get(group) or self._count_lines(group, is_alone=True) or Coverage()

    def _load_trace(self, group: CaseGroup) -> Coverage | None:
        assert self._coverage_plan.side_build is not None
        return self._outcome_store.load_trace(group, self._coverage_plan.side_build)

    def _stop_if_cancelled(self) -> None:
        if self._cancel.is_set():
            raise WorkStopped

    def _checkpoint(self) -> None:
        self._stop_if_cancelled()
        self._execution.setup.checkpoint()

    def _replay(self, group: CaseGroup, counts_folder: Path) -> None:
        """Run a group on the side build, which adds to the counters in a folder. Raises `SmokeError`."""
        side_build = self._coverage_plan.side_build
        assert side_build is not None
        setup = replace(self._execution.setup, checkpoint=self._checkpoint)
        with open_runner_to_repeat(setup, group, self._execution.outcome_of(group)) as runner:
            runner.replay_on_side_build(side_build, group, counters.counting_environment(counts_folder))

    def _add_basic_counts(self, check: ProfileCheck, counts_folder: Path) -> None:
        """Put the counters of a profile's basic case without a variant in a folder. Raises `SmokeError`.

        A variant adds to them, since no single server runs all of a line such as `env ? atoi(env) : DEFAULT`.
        """
        basic_group = self._execution.plan.basic_group(check)
        if self._basic_counts[check].exists():
            shutil.copytree(self._basic_counts[check], counts_folder, dirs_exist_ok=True)
        elif self._execution.outcome_of(basic_group).shows_coverage:
            self._replay(basic_group, counts_folder)

    def _count_lines(self, group: CaseGroup, *, is_alone: bool) -> Coverage | None:
        """Run a group on the side build, unless its trace is stored, and return the trace of the changed lines.

        The trace is empty if the side build's server fails, and None if it lacked VRAM beside other servers.
        Raises `WorkStopped`.
        """
        side_build = self._coverage_plan.side_build
        assert side_build is not None
        stored_trace = self._load_trace(group)
        if stored_trace is not None:
            return stored_trace

        self._checkpoint()
        with (
            store.scratch_folder("counts") as counts_folder,
            events.step(f"Run the build with counters on {group.title}"),
        ):
            try:
                if group.kind == "basic" and group.variant:
                    self._add_basic_counts(group.check, counts_folder)
                self._replay(group, counts_folder)
            except SmokeError as error:
                self._stop_if_cancelled()
                store.raise_if_disk_full()
                if not is_alone and diagnosis.describe_vram_shortage() in error.message:
                    return None
                events.warn(
                    f"The build with line counters failed on {group.title}, so no line counts as run there. "
                    f"{error.message}"
                )
                return Coverage()
            # A run that was cancelled may have been killed before it wrote its counters.
            self._stop_if_cancelled()
            if group.kind == "basic" and not group.variant:
                shutil.copytree(counts_folder, self._basic_counts[group.check])
            trace = counters.read_coverage(self._coverage_plan, counts_folder)
        self._outcome_store.save_trace(group, side_build, trace)
        return trace
