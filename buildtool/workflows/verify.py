"""`verify`: build the pair, find the changes, make the plan, execute it, measure coverage, judge, and explain."""

from dataclasses import dataclass

from buildtool import events
from buildtool.changes.affected import AffectedParts
from buildtool.server.target import Target
from buildtool.targets import changes, planning, resolve
from buildtool.targets.inputs import Inputs
from buildtool.targets.project import Project
from buildtool.verify import assemble, evidence_store, judge
from buildtool.verify.evidence import Evidence
from buildtool.verify.evidence_store import Difference
from buildtool.verify.execute import Deadline, Execution, execute
from buildtool.verify.explain.differences import explain_differences
from buildtool.verify.judge import Policy, Results, Verdict
from buildtool.verify.measure_coverage import Coverage, measure_coverage
from buildtool.verify.outcome_store import OutcomeStore
from buildtool.verify.pair import BuildPair
from buildtool.verify.plan.make import make_plan
from buildtool.verify.results import CaseOutcome, PlannedCase, PlanSummary, SmokeResult
from buildtool.verify.runners.protocol import RunSetup
from buildtool.verify.summary import Summary
from buildtool.workflows import blame


@dataclass(frozen=True)
class CheckedBuild:
    """One build, its plan, and all that is known of it once that has run. One that can't run here has no plan."""

    target: Target
    planned: tuple[PlannedCase, ...] = ()
    plan: PlanSummary | None = None
    outcomes: tuple[CaseOutcome, ...] = ()
    evidence: tuple[Evidence, ...] = ()  # one for each profile that was begun
    known: tuple[Difference, ...] = ()  # those that count against it, this run's own included

    @property
    def results(self) -> Results:
        known = Results(known=tuple(difference.as_known() for difference in self.known))
        if self.target.obstacle:
            return Results((SmokeResult.of_error(self.target.arch, None, self.target.obstacle),)) + known
        return Results.of(self.evidence) + Results(plans=(self.plan,) if self.plan else ()) + known


@dataclass(frozen=True)
class Verification:
    policy: Policy
    targets: tuple[CheckedBuild, ...] = ()
    refused: tuple[SmokeResult, ...] = ()  # profiles that were certain to fail, so that nothing was built

    @property
    def results(self) -> Results:
        return sum((checked.results for checked in self.targets), Results(self.refused))

    @property
    def verdict(self) -> Verdict:
        return judge.judge(self.results, self.policy)

    def summary(self) -> Summary:
        ran = [checked for checked in self.targets if checked.target.built and checked.evidence]
        no_effect = {str(checked.target.arch): checked.evidence[0].no_effect for checked in ran}
        outcomes = [outcome for checked in self.targets for outcome in checked.outcomes]
        return Summary.of(self.results, self.policy, no_effect, outcomes)


def verify(inputs: Inputs, *, find_culprit: bool = True, reuse: bool = False) -> Verification:
    """Check each of the inputs' builds against its reference.

    A run always carries on from one that was stopped. With `reuse` it also takes the outcomes of runs that
    ended. Without it, the cases of known differences are repeated, and a difference that is gone is cleared.
    """
    policy = Policy(inputs.recipe.verify.require, inputs.recipe.verify.reach_rule)
    inputs.require_reference()
    if refused := inputs.preflight():
        return Verification(policy, refused=refused)
    checked = []
    for target in resolve.resolve_all(inputs.origin):
        if target.obstacle:
            known = evidence_store.known_differences(target, (), policy.require)
            checked.append(CheckedBuild(target, known=tuple(known)))
        else:
            checked.append(_verify_build(inputs, target, policy, find_culprit=find_culprit, reuse=reuse))
    return Verification(policy, tuple(checked))


def _verify_build(
    inputs: Inputs, candidate: Target, policy: Policy, *, find_culprit: bool, reuse: bool
) -> CheckedBuild:
    pair = inputs.pair(candidate)

    changed = changes.find_changes(inputs.origin, pair)
    changes.require_tracing(inputs.origin, pair, changed)

    to_repeat = planning.differences_to_repeat(inputs, pair) if not reuse else []
    plan = make_plan(planning.plan_request(inputs, pair, changed, to_repeat))

    stored = OutcomeStore(pair, take_settled=reuse)
    execution = execute(plan, _run_setup(inputs, pair), stored)

    coverage = Coverage()
    if execution.has_passed:
        coverage = measure_coverage(changes.plan(inputs.origin, pair), execution, policy.reach, stored)

    checked = _record(execution, coverage, stored, policy, may_clear=not reuse)
    verdict = judge.judge(checked.results, policy)

    if find_culprit and any(result.verdict == "differs" for result in checked.results.cases):
        _announce(verdict)
        _explain(inputs, execution, changed, stored)
        checked = _record(execution, coverage, stored, policy, may_clear=False)
    return checked


def _run_setup(inputs: Inputs, pair: BuildPair) -> RunSetup:
    """Return what the cases run with. The deadline starts now."""
    git = inputs.origin.git if isinstance(inputs.origin, Project) else None
    return RunSetup(pair, inputs.timeout, git, checkpoint=Deadline(inputs.recipe.verify.budget).check)


def _record(
    execution: Execution, coverage: Coverage, stored: OutcomeStore, policy: Policy, *, may_clear: bool
) -> CheckedBuild:
    """Store what a run has shown, and return that together with the build's known differences."""
    candidate = execution.setup.pair.candidate
    shown = assemble.profile_evidence(execution, coverage.reach)
    evidence = tuple(entry.evidence for entry in shown)
    is_finished = execution.has_passed and not coverage.was_stopped
    evidence_store.record_differences(candidate, shown)
    if execution.failed_groups:
        evidence_store.revoke(candidate)
    else:
        evidence_store.record_passes(candidate, shown, is_finished=is_finished)
    if is_finished:
        stored.settle()
    if may_clear:
        whole_recipe = is_finished and execution.plan.whole_recipe
        evidence_store.clear_differences(candidate, evidence, whole_recipe=whole_recipe)
    compared = [result for entry in evidence for result in entry.results]
    return CheckedBuild(
        target=candidate,
        planned=tuple(execution.plan.cases),
        plan=assemble.plan_summary(execution),
        outcomes=assemble.case_outcomes(execution),
        evidence=evidence,
        known=tuple(evidence_store.known_differences(candidate, compared, policy.require)),
    )


def _announce(verdict: Verdict) -> None:
    """Say the verdict as soon as it is known, since explaining it can take much longer."""
    what = (
        verdict.error.message if verdict.error else "The build gives other bits, which verify.require allows."
    )
    events.note(f"{verdict.status}: {what}")
    events.note("Looking for the patch and the tensor at fault; --no-blame skips this.")


def _explain(inputs: Inputs, execution: Execution, changed: AffectedParts, stored: OutcomeStore) -> None:
    """Add the culprit, the first tensor and the drift to the outcomes that differ."""
    if isinstance(inputs.origin, Project):
        blame.name_culprit(inputs.origin, execution, inputs.recipe.verify.require)
    explain_differences(execution, changed)
    if not execution.failed_groups:
        for group in execution.plan.groups:
            if group.id in execution.outcomes:
                stored.save_outcome(group, execution.outcomes[group.id])
