"""`verify`: proves that a build gives the same logits as its reference, or says where it doesn't."""

from functools import partial

from buildtool import events
from buildtool.changes.affected import AffectedParts
from buildtool.search.patches import blame_first_difference
from buildtool.server.server_build import ServerBuild
from buildtool.targets import planning, resolve, series_changes
from buildtool.targets.project import Project
from buildtool.targets.verify_request import VerifyRequest, build_pair
from buildtool.verify import judge
from buildtool.verify.execute import Deadline, Execution, execute
from buildtool.verify.explain.differences import explain_differences
from buildtool.verify.judge import Verdict, VerdictPolicy
from buildtool.verify.measure_coverage import MeasuredCoverage, measure_coverage
from buildtool.verify.plan.build_pair import BuildPair
from buildtool.verify.plan.make import make_plan
from buildtool.verify.plan.verify_plan import VerifyPlan
from buildtool.verify.runners import spare_cores
from buildtool.verify.runners.protocol import RunSetup
from buildtool.verify.storage import evidence_store
from buildtool.verify.storage.outcome_store import OutcomeStore
from buildtool.workflows.steps import building_ahead
from buildtool.workflows.steps.verification import CheckedBuild, Verification, record_evidence


def verify(request: VerifyRequest, *, find_culprit: bool = True, reuse: bool = False) -> Verification:
    """Compile the request's builds, check each against its reference, and return all that is known of them.

    A failed check is not raised; it shows in the result's `verdict`.

    The outcomes of an earlier run that was stopped midway are always taken from the store. With `reuse`, so are
    those of finished runs, if both builds were made here. Without `reuse`, the cases of known differences are
    repeated, and a difference that is gone is cleared. With `find_culprit`, a difference is traced to its patch and
    its first tensor.
    """
    policy = VerdictPolicy(request.recipe.verify.require, request.recipe.verify.reach_rule)

    # Whatever is certain to fail is found before the long compile.
    request.require_reference()
    certain_failures = request.fetch_and_preflight()
    if certain_failures:
        return Verification(policy, certain_failures=certain_failures)

    candidates = resolve.build_candidates(request.origin)
    building_ahead.build_checks_then_pause(request, candidates)

    checked_builds = []
    for candidate in candidates:
        if candidate.why_cannot_run:
            # This machine can't run the build, but differences that were seen earlier still count against it.
            differences = evidence_store.known_differences(candidate, (), policy.require)
            checked = CheckedBuild(candidate, differences=tuple(differences))
        else:
            checked = _verify_candidate(request, candidate, policy, find_culprit=find_culprit, reuse=reuse)
        checked_builds.append(checked)
    return Verification(policy, tuple(checked_builds))


def _verify_candidate(
    request: VerifyRequest, candidate: ServerBuild, policy: VerdictPolicy, *, find_culprit: bool, reuse: bool
) -> CheckedBuild:
    """Take one build through the seven steps of a verification, store the evidence, and return what was found."""
    # 1. Build the pair. This compiles or unpacks the reference.
    pair = build_pair(request, candidate)

    # 2. Find what the patches change.
    affected_parts = series_changes.find_changes(request.origin, pair)
    series_changes.require_tracing(request.origin, pair, affected_parts)

    # 3. Make the plan. Gathering its inputs generates the models of the cases that the changes add.
    differences_to_repeat = [] if reuse else planning.differences_to_repeat(request, pair)
    plan_request = planning.gather_plan_request(request, pair, affected_parts, differences_to_repeat)
    plan = make_plan(plan_request)

    # 4. Execute the plan. A case whose outcome is stored is not run again.
    stored_outcomes = OutcomeStore(pair, take_settled=reuse)
    execution = _execute_beside_side_build(request, pair, plan, stored_outcomes)

    # 5. Measure which of the changed code ran. This needs a side build with line counters.
    coverage = MeasuredCoverage()
    if execution.has_passed:
        coverage_plan = series_changes.plan_coverage(request.origin, pair)
        coverage = measure_coverage(coverage_plan, execution, policy.reach, stored_outcomes)

    # 6. Store the evidence, and judge it together with the build's known differences.
    checked = record_evidence(execution, coverage, stored_outcomes, policy, may_clear_differences=not reuse)
    verdict = judge.judge(checked.results, policy)

    # 7. Explain the first difference. This may compile every prefix of the series.
    has_difference = any(result.verdict == "differs" for result in checked.results.cases)
    if find_culprit and has_difference:
        _announce_verdict(verdict)
        _explain_outcomes(request, execution, affected_parts, stored_outcomes)
        checked = record_evidence(execution, coverage, stored_outcomes, policy, may_clear_differences=False)
    return checked


def _execute_beside_side_build(
    request: VerifyRequest, pair: BuildPair, plan: VerifyPlan, stored_outcomes: OutcomeStore
) -> Execution:
    """Execute a plan. Beside a full plan, spare cores compile the side build, which is given up if a case fails."""
    setup = _start_run(request, pair)
    if plan.quick or not (pair.is_built_here and spare_cores.has_cores_to_spare()):
        return execute(plan, setup, stored_outcomes)
    with spare_cores.working_ahead(partial(series_changes.plan_coverage, request.origin, pair)) as wait:
        execution = execute(plan, setup, stored_outcomes)
        if execution.has_passed:
            with events.step("Finish the build with counters"):
                wait()
    return execution


def _start_run(request: VerifyRequest, pair: BuildPair) -> RunSetup:
    """Start the clock of --budget, and return what the cases are run with."""
    git = request.origin.git if isinstance(request.origin, Project) else None
    deadline = Deadline(request.recipe.verify.budget)
    return RunSetup(pair, request.timeout, git, checkpoint=deadline.check)


def _announce_verdict(verdict: Verdict) -> None:
    """Tell the user the verdict as soon as it is known, since explaining it can take much longer."""
    if verdict.error:
        events.note(f"{verdict.status}: {verdict.error.message}")
    else:
        events.note(f"{verdict.status}: The build gives other bits, which verify.require allows.")
    events.note("Looking for the patch and the tensor at fault; --no-blame skips this.")


def _explain_outcomes(
    request: VerifyRequest, execution: Execution, affected_parts: AffectedParts, stored_outcomes: OutcomeStore
) -> None:
    """Add the culprit patch, the first differing tensor and the drift to the outcomes that differ."""
    if isinstance(request.origin, Project):
        blame_first_difference(request.origin, execution, request.recipe.verify.require)
    explain_differences(execution, affected_parts)

    # Differences that verify.require allows are reused by later runs, which should get the explanation too.
    if not execution.failed_groups:
        for group in execution.plan.groups:
            if group.id in execution.outcomes:
                stored_outcomes.save_outcome(group, execution.outcomes[group.id])
