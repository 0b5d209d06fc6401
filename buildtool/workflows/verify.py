"""`verify`: build, check each profile against the reference, find the culprit, and judge."""

from dataclasses import dataclass

from buildtool.server.target import Target
from buildtool.targets import changes, resolve
from buildtool.targets.inputs import Inputs
from buildtool.verify import check, history, judge, races, reaching
from buildtool.verify.budget import Budget
from buildtool.verify.check import Ran
from buildtool.verify.evidence import Evidence
from buildtool.verify.judge import Cause, Policy, Results, Verdict
from buildtool.verify.pair import BuildPair
from buildtool.verify.results import SmokeResult
from buildtool.verify.summary import Summary
from buildtool.workflows import blame, explain, further


@dataclass(frozen=True)
class Checked:
    """One target, and what its checks showed."""

    target: Target
    evidence: tuple[Evidence, ...] = ()  # one for each profile; none if this machine can't run it

    @property
    def results(self) -> Results:
        if self.target.obstacle:
            return Results((SmokeResult.of_error(self.target.arch, None, self.target.obstacle),))
        return Results.of(self.evidence)


@dataclass(frozen=True)
class Verification:
    policy: Policy
    targets: tuple[Checked, ...] = ()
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
        return Summary.of(self.results, self.policy, no_effect)


def verify(inputs: Inputs, *, find_culprit: bool = True, reuse: bool = False) -> Verification:
    """With `reuse`, stored passes are taken. Without it, a case that now passes is cleared of what it showed before."""
    policy = Policy(inputs.recipe.verify.require, inputs.recipe.verify.reach)
    inputs.require_reference()
    if refused := inputs.preflight():
        return Verification(policy, refused=refused)
    targets = []
    for target in resolve.resolve_all(inputs.origin):
        if target.obstacle:
            targets.append(Checked(target))
            continue
        pair = inputs.pair(target)
        checks = inputs.checks(target)
        if inputs.is_whole_recipe and not reuse:
            checks += races.to_repeat(target, checks)
        ran = check.basics(pair, checks, inputs.timeout, reuse=reuse)
        budget = Budget.of(inputs.recipe.verify.budget)
        ran = further.cases(inputs, pair, ran, budget, reuse=reuse, find_culprit=find_culprit)
        ran = check.scenarios(pair, ran, budget, inputs.timeout)
        ran = _with_reach(inputs, pair, ran, policy)
        if not reuse:
            history.clear(target, [each.evidence for each in ran], whole_recipe=inputs.is_whole_recipe)
            history.warn_of_others(target, [each.evidence for each in ran])
        if find_culprit:
            ran = blame.with_culprit(inputs, pair, ran)
            ran = explain.with_explanations(pair, ran, inputs.timeout)
        targets.append(Checked(target, tuple(each.evidence for each in ran)))
    return Verification(policy, tuple(targets))


def _with_reach(inputs: Inputs, pair: BuildPair, ran: list[Ran], policy: Policy) -> list[Ran]:
    """Measure reach if every check has passed. Only then, and only if it is enough, are the passes stored."""
    if not all(each.passed for each in ran):
        history.revoke(pair.candidate)
        return ran
    if all(each.is_stored for each in ran):
        return ran
    plan = changes.plan(inputs.origin, pair)
    ran = reaching.measure(pair.candidate, plan, ran, inputs.recipe.verify, inputs.timeout)
    if judge.judge(Results.of([each.evidence for each in ran]), policy).cause is not Cause.UNREACHED:
        for each in ran:
            history.remember(pair.candidate, each.check.profile, each.evidence)
    return ran
