"""Putting the outcomes of a plan's groups together as the evidence of each profile."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from buildtool.coverage.coverage_report import PatchCoverage
from buildtool.server.profile import ServerProfile
from buildtool.verify import judge
from buildtool.verify.cases.feature_scenarios import FEATURE_NAMES
from buildtool.verify.execute import Execution
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.result_types import CaseOutcome, CaseResult, PlanSummary, SmokeResult
from buildtool.verify.runners import vram_shortage
from buildtool.verify.runners.conclude import merge_results
from buildtool.verify.storage.evidence import Evidence, ReferenceFacts, current_conditions


@dataclass(frozen=True)
class ProfileEvidence:
    """A profile, with the evidence that was taken on it."""

    profile: ServerProfile
    evidence: Evidence


def list_case_outcomes(execution: Execution) -> tuple[CaseOutcome, ...]:
    """Return what became of every case of the plan, once for each id and in the plan's order."""
    cases_by_id = {case.id: case for case in _cases_of_groups(execution, execution.plan.groups)}
    return tuple(cases_by_id.values())


def summarize_plan(execution: Execution) -> PlanSummary:
    """Return the summary of the executed plan, with the cases that turned out not to apply or not to fit."""
    not_applicable_ids = set()
    unused_parts = []
    for case in list_case_outcomes(execution):
        if case.id and case.outcome == "not applicable":
            not_applicable_ids.add(case.id)
        # The scenario of a feature that passes gives as its reason the parts that the server didn't use.
        if case.name in FEATURE_NAMES and case.outcome == "identical" and case.reason and not case.variant:
            unused_parts.append(f"{case.reason} of profile {case.profile}")
    summary = execution.plan.summary(not_applicable_ids)
    did_not_fit = vram_shortage.list_what_did_not_fit(execution.plan, execution.outcomes)
    not_served = _list_profiles_that_reference_cannot_serve(execution)
    return summary.replace(
        left_out=(*summary.left_out, *unused_parts, *not_served, *dict.fromkeys(did_not_fit))
    )


def _list_profiles_that_reference_cannot_serve(execution: Execution) -> Iterator[str]:
    """Yield a few words on each added profile that was left out for another reason than a lack of VRAM."""
    for check in execution.plan.checks:
        outcome = execution.outcomes.get(execution.plan.basic_group(check).id)
        if outcome is None or check.stands_in_for or vram_shortage.has_run_out_of_vram(outcome):
            continue
        if outcome.cases[0].outcome == "not applicable":
            yield f"profile {check.outline.name}, which the reference can't serve"


def assemble_evidence(
    execution: Execution, reach_by_check: Mapping[ProfileCheck, tuple[PatchCoverage, ...]]
) -> list[ProfileEvidence]:
    """Return the evidence of each profile on which the candidate was started."""
    pair = execution.setup.pair
    reference_facts = ReferenceFacts.from_build(pair.reference, pair.kind)
    if pair.fixes:
        reference_facts = reference_facts.replace(fixes=pair.fixes)
    summary = summarize_plan(execution)

    entries = []
    for check in execution.plan.checks:
        groups = [group for group in execution.plan.groups if group.check is check]
        smoke_result = _deciding_smoke_result(execution, groups)
        if smoke_result is None:
            continue
        conditions = current_conditions(pair.candidate, reference_facts, check.profile, check.settings)
        cases = _cases_of_groups(execution, groups)
        evidence = Evidence(
            **dict(conditions),
            smoke=smoke_result,
            results=_results_by_variant(execution, check, groups),
            no_effect=pair.no_effect,
            reach=reach_by_check.get(check),
            plan=summary,
            completed=tuple(case.id for case in cases if case.id and case.is_completed),
        )
        entries.append(ProfileEvidence(check.profile, evidence))
    return entries


def _cases_of_groups(execution: Execution, groups: Sequence[CaseGroup]) -> tuple[CaseOutcome, ...]:
    """Return the outcome of every case of some groups."""
    cases: list[CaseOutcome] = []
    for group in groups:
        cases += execution.outcome_of(group).cases
    return tuple(cases)


def _deciding_smoke_result(execution: Execution, groups: Sequence[CaseGroup]) -> SmokeResult | None:
    """Return the groups' first smoke result that failed, else their first, or None if they started no server."""
    outcomes = [execution.outcome_of(group) for group in groups]
    smoke_results = [outcome.smoke for outcome in outcomes if outcome.smoke]
    for smoke_result in smoke_results:
        if smoke_result.status == "failed":
            return smoke_result
    return smoke_results[0] if smoke_results else None


def _results_by_variant(
    execution: Execution, check: ProfileCheck, groups: Sequence[CaseGroup]
) -> tuple[CaseResult, ...]:
    """Return one merged result for each variant in which any of a profile's groups compared something."""
    merged_results = []
    for variant in check.variants:
        variant_groups = [group for group in groups if group.variant == variant]
        outcomes = [execution.outcome_of(group) for group in variant_groups]
        group_results = [outcome.result for outcome in outcomes if outcome.result]
        if not group_results:
            continue
        merged = merge_results(group_results)
        has_passed = judge.accepts_result(merged, check.settings.require)
        merged_results.append(
            merged.replace(passed=has_passed, cases=_cases_of_groups(execution, variant_groups))
        )
    return tuple(merged_results)
