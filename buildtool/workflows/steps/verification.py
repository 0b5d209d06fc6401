"""The result of `verify`, and the step that stores it as evidence."""

from dataclasses import dataclass

from buildtool.server.server_build import ServerBuild
from buildtool.verify import judge
from buildtool.verify.execute import Execution
from buildtool.verify.judge import CheckResults, Verdict, VerdictPolicy
from buildtool.verify.measure_coverage import MeasuredCoverage
from buildtool.verify.reporting.summary import VerifySummary
from buildtool.verify.result_types import CaseOutcome, PlannedCase, PlanSummary, SmokeResult
from buildtool.verify.storage import evidence_assembly, evidence_store
from buildtool.verify.storage.evidence import Evidence
from buildtool.verify.storage.evidence_store import StoredDifference
from buildtool.verify.storage.outcome_store import OutcomeStore


@dataclass(frozen=True)
class CheckedBuild:
    """A build, its plan, and all that is known once the plan has run. A build that can't run here has no plan."""

    build: ServerBuild
    planned_cases: tuple[PlannedCase, ...] = ()
    plan: PlanSummary | None = None
    outcomes: tuple[CaseOutcome, ...] = ()
    # There is an entry for each profile that was begun.
    evidence: tuple[Evidence, ...] = ()
    # The known differences that count against the build, those of this run included.
    differences: tuple[StoredDifference, ...] = ()
    # The symbols of the CUDA kernels that the candidate was seen to launch.
    launched: frozenset[str] = frozenset()

    @property
    def results(self) -> CheckResults:
        """This build's evidence, plan and known differences, in the form that the judge takes."""
        known_differences = CheckResults(
            known=tuple(difference.as_known_difference() for difference in self.differences)
        )
        if self.build.why_cannot_run:
            not_run = SmokeResult.from_error(self.build.arch, None, self.build.why_cannot_run)
            return CheckResults((not_run,)) + known_differences
        plans = (self.plan,) if self.plan else ()
        return CheckResults.from_evidence(self.evidence) + CheckResults(plans=plans) + known_differences


@dataclass(frozen=True)
class Verification:
    """The checked builds of one request, with the rules to judge them by."""

    policy: VerdictPolicy
    builds: tuple[CheckedBuild, ...] = ()
    # The profiles that were certain not to load. If there are any, nothing was built.
    certain_failures: tuple[SmokeResult, ...] = ()

    @property
    def results(self) -> CheckResults:
        """The results of all the builds and the certain failures, in the form that the judge takes."""
        return sum((checked.results for checked in self.builds), CheckResults(self.certain_failures))

    @property
    def verdict(self) -> Verdict:
        """The verdict on all the builds together."""
        return judge.judge(self.results, self.policy)

    @property
    def evidence(self) -> list[Evidence]:
        """The evidence of all the builds."""
        return [entry for checked in self.builds for entry in checked.evidence]

    def summarize(self) -> VerifySummary:
        """Return the summary that `verify` prints, as text or as JSON."""
        patches_without_effect = {}
        outcomes: list[CaseOutcome] = []
        for checked in self.builds:
            if checked.build.built and checked.evidence:
                patches_without_effect[str(checked.build.arch)] = checked.evidence[0].no_effect
            outcomes += checked.outcomes
        launched = {str(checked.build.arch): checked.launched for checked in self.builds if checked.launched}
        return VerifySummary.from_results(
            self.results, self.policy, patches_without_effect, outcomes, launched
        )


def record_evidence(
    execution: Execution,
    coverage: MeasuredCoverage,
    stored_outcomes: OutcomeStore,
    policy: VerdictPolicy,
    *,
    may_clear_differences: bool,
) -> CheckedBuild:
    """Store what a run has shown, and return that together with the build's known differences.

    If any group failed, the build's earlier passes are deleted. With `may_clear_differences`, a known difference is
    removed if this run repeated its case and the outputs matched.
    """
    candidate = execution.setup.pair.candidate
    evidence_by_profile = evidence_assembly.assemble_evidence(execution, coverage.reach)
    evidence = tuple(entry.evidence for entry in evidence_by_profile)
    is_finished = execution.has_passed and not coverage.was_stopped

    evidence_store.record_differences(candidate, evidence_by_profile)
    if execution.failed_groups:
        evidence_store.revoke_passes(candidate)
    else:
        evidence_store.record_passes(candidate, evidence_by_profile, is_finished=is_finished)
    if is_finished:
        stored_outcomes.settle()
    if may_clear_differences:
        whole_recipe = is_finished and execution.plan.whole_recipe
        evidence_store.clear_differences(candidate, evidence, whole_recipe=whole_recipe)

    case_results = [result for entry in evidence for result in entry.results]
    return CheckedBuild(
        build=candidate,
        planned_cases=tuple(execution.plan.cases),
        plan=evidence_assembly.summarize_plan(execution),
        outcomes=evidence_assembly.list_case_outcomes(execution),
        evidence=evidence,
        differences=tuple(evidence_store.known_differences(candidate, case_results, policy.require)),
        launched=frozenset().union(*(outcome.kernels for outcome in execution.outcomes.values())),
    )
