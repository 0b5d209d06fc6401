"""Checking profiles on one pair of targets: the smoke test and the basic case of each, then their scenarios."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from buildtool import events
from buildtool.errors import SmokeError
from buildtool.recipe.schema import Verify
from buildtool.server.profile import Profile
from buildtool.server.target import Target
from buildtool.source import proofs
from buildtool.verify import evidence, history, judge, outcome, parity, smoke, workload
from buildtool.verify.budget import Budget
from buildtool.verify.case import Case
from buildtool.verify.deployed import Deployment, Found
from buildtool.verify.evidence import Evidence, Reference
from buildtool.verify.operators import OperatorRun
from buildtool.verify.outcome import Compared
from buildtool.verify.pair import BuildPair
from buildtool.verify.results import BASIC, CaseResult, ScenarioResult, SmokeResult
from buildtool.verify.scenarios import Scenario, planned
from buildtool.verify.workload import Workload


@dataclass(frozen=True)
class Check:
    """One profile under one recipe's settings."""

    profile: Profile
    settings: Verify
    optional: bool = False  # whether it is left out if the reference can't serve it
    switches: tuple[dict[str, str], ...] = ()  # the variants that come from patches, not from the recipe
    own_scenarios: tuple[Scenario, ...] = ()  # in place of those that the settings ask for

    @property
    def scenarios(self) -> Sequence[Scenario]:
        speculates = self.profile.must_draft or bool(self.profile.speculation)
        return self.own_scenarios or planned(self.settings, speculation=speculates)

    def cases(self, candidate: Target) -> list[Case]:
        """The basic case of the profile as it is, then in each variant."""
        requests = Workload(self.settings.tokens, self.settings.long_prompt)
        claimed = candidate.proofs + proofs.of_variants(self.settings.variants)
        variants = [{}, *(variant.env for variant in self.settings.variants if variant.env)]
        return [
            Case(
                self.profile,
                requests,
                variant=variant,
                proofs=claimed,
                must_prove=variant not in self.switches,
            )
            for variant in variants
        ]


@dataclass(frozen=True)
class Ran:
    """A check, and what it has shown so far."""

    check: Check
    evidence: Evidence
    compared: tuple[Compared, ...] = ()
    is_stored: bool = False  # whether the evidence is an earlier pass, so that nothing was run
    operators: tuple[OperatorRun, ...] = ()  # the operator tests that were compared beside its cases
    is_played: bool = False  # whether its scenarios have had their turn

    @property
    def passed(self) -> bool:
        return self.evidence.smoke.status == "passed" and all(
            result.passed for result in self.evidence.results
        )


def basics(pair: BuildPair, checks: Sequence[Check], timeout: float, *, reuse: bool) -> list[Ran]:
    """Run each check's smoke test and basic case. With `reuse`, a stored pass under the same conditions is taken."""
    found = []
    for check in checks:
        ran = _stored(pair, check) if reuse else None
        if ran is None:
            ran = _basic(pair, check, timeout)
        if check.optional and (why := _unserved(pair, ran, timeout)):
            events.warn(
                f"Profile {check.profile.name} is left out, since the reference can't serve it: {why}"
            )
            continue
        if not ran.is_stored:
            history.remember(pair.candidate, check.profile, ran.evidence, is_whole=False)
        found.append(ran)
    return found


def scenarios(pair: BuildPair, so_far: Sequence[Ran], budget: Budget, timeout: float) -> list[Ran]:
    """Run each check's scenarios in its share of the budget, until anything has failed. Store each difference."""
    found = list(so_far)
    due = [n for n, ran in enumerate(found) if ran.evidence.results and not (ran.is_stored or ran.is_played)]
    for done, number in enumerate(due):
        ran = replace(found[number], is_played=True)
        settings, cases = ran.check.settings, ran.check.cases(pair.candidate)
        deployment = Deployment(pair.candidate, pair.reference, cases, ran.check.scenarios, settings, timeout)
        if not all(each.passed for each in found):
            found[number] = _with_scenarios(ran, deployment.skip())
            continue
        try:
            shown = deployment.run(ran.evidence.results[0], budget.share(len(due) - done))
            found[number] = _with_scenarios(ran, shown)
        except SmokeError as error:
            failed = SmokeResult.of_error(pair.candidate.arch, ran.check.profile.name, error)
            found[number] = replace(ran, evidence=ran.evidence.replace(smoke=failed))
            if scenario := error.data.get("request"):
                history.remember_crash(pair.candidate, ran.check.profile, ran.evidence, scenario)
        history.remember(pair.candidate, ran.check.profile, found[number].evidence, is_whole=False)
    return found


def _conditions(pair: BuildPair, check: Check) -> evidence.Conditions:
    reference = Reference.of(pair.reference, pair.kind)
    if pair.fixes:
        reference = reference.replace(fixes=pair.fixes)
    return evidence.conditions(pair.candidate, reference, check.profile, check.settings)


def _stored(pair: BuildPair, check: Check) -> Ran | None:
    if not (pair.built_here and (stored := history.stored_pass(pair.candidate, _conditions(pair, check)))):
        return None
    events.note(f"Using the stored verdict for arch {pair.candidate.arch}, profile {check.profile.name}.")
    return Ran(check, stored, is_stored=True)


def _unserved(pair: BuildPair, ran: Ran, timeout: float) -> str | None:
    """Say why a check that showed nothing is the reference's fault; None if it showed something, or is not."""
    if ran.passed or any(result.verdict == "differs" for result in ran.evidence.results):
        return None
    with parity.baseline(pair.reference, ran.check.cases(pair.candidate)[0], timeout) as baseline:
        return baseline.doubt()


def _basic(pair: BuildPair, check: Check, timeout: float) -> Ran:
    conditions = _conditions(pair, check)
    smoked = smoke.smoke(
        pair.candidate, check.profile, timeout, check_logits=False, advise=not check.optional
    )
    compared: list[Compared] = []
    if smoked.status == "passed":
        cases = check.cases(pair.candidate)
        try:
            with parity.baseline(pair.reference, cases[0], timeout) as baseline:
                for case in cases:
                    compared.append(
                        Compared(case, _as_basic(pair, check, baseline.check(pair.candidate, case)))
                    )
        except SmokeError as error:
            smoked = SmokeResult.of_error(pair.candidate.arch, check.profile.name, error)
    results = tuple(each.result for each in compared)
    found = Evidence(**dict(conditions), smoke=smoked, results=results, no_effect=pair.no_effect)
    return Ran(
        check, found, tuple(each for each in compared if each.result.rows_compared or each.result.kind)
    )


def _as_basic(pair: BuildPair, check: Check, result: CaseResult) -> CaseResult:
    """Return the result of a basic case, judged and listed as the first of its cases."""
    if result.verdict == "identical" and not result.variant and _is_same_build(pair, result):
        result = result.replace(verdict="skipped", reason="the reference is the very same build")
    wanted = check.settings.long_prompt or 2 * workload.micro_batch(check.profile) + 1
    if 0 < result.long_prompt < wanted:
        events.warn(
            f"The context leaves room for a long prompt of only {result.long_prompt} tokens, not {wanted}."
        )
    listed = ScenarioResult(
        name=BASIC,
        arch=result.arch,
        profile=result.profile,
        variant=result.variant,
        depth=result.long_prompt,
        rows_compared=result.rows_compared,
        verdict=result.verdict,
        reason=result.reason or result.kind,
    )
    return result.replace(passed=judge.accepts(result, check.settings.require), cases=(listed,))


def _is_same_build(pair: BuildPair, result: CaseResult) -> bool:
    """Builds from elsewhere count as the same if they loaded the same bytes."""
    if pair.built_here or result.loaded is None:
        return pair.built_here and pair.candidate.key == pair.reference.key
    return result.loaded.own("reference") == result.loaded.own("candidate")


def _with_scenarios(ran: Ran, shown: Sequence[Found]) -> Ran:
    """Add what scenarios showed to the result of each variant."""
    results = []
    for basic in ran.evidence.results:
        own = [found for found in shown if found.variant == basic.variant]
        listed = [entry for found in own for entry in found.listed]
        if basic.verdict == "skipped":
            listed = [
                each.replace(verdict="skipped") if each.verdict == "identical" else each for each in listed
            ]
        result = outcome.merge([basic, *(found.compared.result for found in own if found.compared)])
        passed = judge.accepts(result, ran.check.settings.require)
        results.append(result.replace(passed=passed, cases=(*basic.cases, *listed)))
    compared = (*ran.compared, *(found.compared for found in shown if found.compared))
    return replace(ran, evidence=ran.evidence.replace(results=tuple(results)), compared=compared)
