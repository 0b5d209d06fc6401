"""Putting the outcomes of a plan's groups together as each profile's evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from buildtool.coverage.report import Reach
from buildtool.server.profile import Profile
from buildtool.verify import evidence, judge, outcome
from buildtool.verify.evidence import Evidence, Reference
from buildtool.verify.execute import Execution
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.results import CaseOutcome, CaseResult, PlanSummary
from buildtool.verify.runners.protocol import GroupOutcome


@dataclass(frozen=True)
class ProfileEvidence:
    profile: Profile
    evidence: Evidence


def case_outcomes(execution: Execution) -> tuple[CaseOutcome, ...]:
    """Return what became of every case of the plan, in the plan's order."""
    cases = [case for group in execution.plan.groups for case in execution.outcome_of(group).cases]
    return tuple({case.id: case for case in cases}.values())


def plan_summary(execution: Execution) -> PlanSummary:
    not_applicable = {
        case.id for case in case_outcomes(execution) if case.id and case.outcome == "not applicable"
    }
    return execution.plan.summary(not_applicable)


def profile_evidence(
    execution: Execution, reach: Mapping[ProfileCheck, tuple[Reach, ...]]
) -> list[ProfileEvidence]:
    """Return the evidence of each profile whose candidate was started."""
    pair = execution.setup.pair
    reference = Reference.of(pair.reference, pair.kind)
    if pair.fixes:
        reference = reference.replace(fixes=pair.fixes)
    summary = plan_summary(execution)
    assembled = []
    for check in execution.plan.checks:
        groups = [group for group in execution.plan.groups if group.check is check]
        outcomes = [execution.outcome_of(group) for group in groups]
        smoke_results = [group_outcome.smoke for group_outcome in outcomes if group_outcome.smoke]
        if not smoke_results:
            continue
        results = []
        for variant in check.variants:
            in_variant = [execution.outcome_of(group) for group in groups if group.variant == variant]
            if result := _sum_of_variant(check, in_variant):
                results.append(result)
        cases = [case for group_outcome in outcomes for case in group_outcome.cases]
        entry = Evidence(
            **dict(evidence.conditions(pair.candidate, reference, check.profile, check.settings)),
            smoke=next((smoke for smoke in smoke_results if smoke.status == "failed"), smoke_results[0]),
            results=tuple(results),
            no_effect=pair.no_effect,
            reach=reach.get(check),
            plan=summary,
            completed=tuple(case.id for case in cases if case.id and case.is_completed),
        )
        assembled.append(ProfileEvidence(check.profile, entry))
    return assembled


def _sum_of_variant(check: ProfileCheck, outcomes: Sequence[GroupOutcome]) -> CaseResult | None:
    """Return one result for all of a profile's groups in one variant; None if none of them compared anything."""
    parts = [group_outcome.result for group_outcome in outcomes if group_outcome.result]
    if not parts:
        return None
    result = outcome.merge(parts)
    cases = tuple(case for group_outcome in outcomes for case in group_outcome.cases)
    return result.replace(passed=judge.accepts(result, check.settings.require), cases=cases)
