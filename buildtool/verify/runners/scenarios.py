"""The runner of scenarios, which use a profile as it is deployed."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from buildtool import events
from buildtool.errors import SmokeError
from buildtool.server import flags, launch
from buildtool.server.profile import Profile
from buildtool.server.target import Target
from buildtool.verify import judge, outcome, parity, rows, scenarios
from buildtool.verify.case import Case
from buildtool.verify.outcome import Runs
from buildtool.verify.parity import Baseline
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.results import CaseOutcome, CaseResult, Outcome
from buildtool.verify.runners import server
from buildtool.verify.runners.protocol import GroupOutcome, RunSetup
from buildtool.verify.script import Recording, Replay

AFTER_FAILURE = "an earlier case failed"

_SYNTHETIC = "--spec-synth-len"
_RARE = 0.1  # a share of drafted tokens too small to count on in a short scenario


class _ReferenceUnusable(Exception):
    """The reference can't show a scenario; with no name, any of them."""

    def __init__(self, scenario: str | None, reason: str) -> None:
        self.scenario = scenario
        self.reason = reason


def must_accept_at_random(setup: RunSetup, group: CaseGroup, basic: CaseResult | None) -> bool:
    """Return whether `drafts` needs synthetic acceptance, since the draft was nearly always right or wrong."""
    if [case.name for case in group.cases] != [scenarios.DRAFTS] or basic is None or not basic.drafted:
        return False
    if _RARE <= basic.accepted / basic.drafted <= 1 - _RARE:
        return False
    if group.check.outline.flags.of(_SYNTHETIC, "--spec-synth-rates"):
        return False
    arms = (setup.pair.candidate, setup.pair.reference)
    return all(_SYNTHETIC in launch.known_flags(arm.binary) for arm in arms)


def recording_case(
    setup: RunSetup, group: CaseGroup, accepts_at_random: bool, dropped: Collection[str] = ()
) -> Case:
    """Return the case in which a server plays a group's scenarios, less the dropped ones."""
    case = server.basic_case(setup, group)
    overrides: tuple[flags.Override, ...] = flags.PLUMBING + flags.DEPLOYED
    if accepts_at_random:
        overrides += (flags.Override("acceptance", add=(_SYNTHETIC, _synthetic_length(case.profile))),)
    kept = [scenario for scenario in group.scenarios if scenario.name not in dropped]
    return replace(case, workload=Recording(kept), overrides=overrides)


class ScenarioRunner:
    def __init__(self, setup: RunSetup, accepts_at_random: bool, dropped: Collection[str] = ()) -> None:
        self._setup = setup
        self._accepts_at_random = accepts_at_random
        self._dropped = dict.fromkeys(dropped, "the reference can't show it")  # the reason, by name
        self._stack = ExitStack()
        self._baseline: Baseline | None = None

    def record(self, group: CaseGroup) -> dict[str, str]:
        while len(self._dropped) < len(group.scenarios):
            try:
                recorded = self._recorded(self._case(group)).first()
            except parity.ReferenceFailed as failure:
                self._drop(group, _ReferenceUnusable(failure.error.data.get("request"), str(failure)))
                continue
            problems = dict(self._dropped)
            for played in recorded.played:
                # Whether an untrained draft is ever accepted is a matter of chance.
                not_shown = None if played.name == scenarios.DRAFTS else played.not_shown
                if problem := rows.degenerate(recorded.only(played.name)) or not_shown:
                    problems[played.name] = problem
            return problems
        return dict(self._dropped)

    def compare(self, candidate: Target, group: CaseGroup) -> GroupOutcome:
        while len(self._dropped) < len(group.scenarios):
            try:
                return self._compare(candidate, group)
            except _ReferenceUnusable as unusable:
                self._drop(group, unusable)
            except SmokeError as error:
                return server.crashed(candidate, group, error)
        return self._outcome(candidate, group, [], [])

    def replay(self, side_build: Path, group: CaseGroup, env: Mapping[str, str]) -> None:
        case = self._case(group)
        try:
            requests = Replay(self._recorded(case).first().exchanges)
        except parity.ReferenceFailed as failure:
            raise failure.error from failure
        server.run_side_build(self._setup, side_build, replace(case, workload=requests), env)

    def close(self) -> None:
        self._stack.close()
        self._baseline = None

    def _case(self, group: CaseGroup) -> Case:
        return recording_case(self._setup, group, self._accepts_at_random, self._dropped)

    def _recorded(self, case: Case) -> Baseline:
        if self._baseline is None:
            setup = self._setup
            recording = parity.baseline(setup.pair.reference, case, setup.timeout, setup.checkpoint)
            self._baseline = self._stack.enter_context(recording)
        return self._baseline

    def _drop(self, group: CaseGroup, unusable: _ReferenceUnusable) -> None:
        """Give up a scenario. It may have spoiled the reference's server, so the others start again."""
        names = [scenario.name for scenario in group.scenarios if scenario.name not in self._dropped]
        if unusable.scenario in names:
            names = [unusable.scenario]
        profile = group.check.outline.name
        events.warn(f"Not compared on {profile}: {', '.join(names)}, since {unusable.reason.rstrip('.')}.")
        self._dropped |= dict.fromkeys(names, unusable.reason)
        self.close()

    def _compare(self, candidate: Target, group: CaseGroup) -> GroupOutcome:
        case = self._case(group)
        baseline = self._recorded(case)
        try:
            runs = baseline.runs(candidate, case, bitwise=group.check.settings.require == "bitwise")
        except parity.ReferenceFailed as failure:
            raise _ReferenceUnusable(failure.error.data.get("request"), str(failure)) from failure
        listed, results = self._conclude(candidate, group, runs, baseline)
        concluded = self._outcome(candidate, group, listed, results)
        if not results:
            return concluded
        return concluded.replace(
            kernels=runs.candidate.launched,
            shows_coverage=True,
            unread_switches=runs.candidate.capture.unread_variables(),
        )

    def _conclude(
        self, candidate: Target, group: CaseGroup, runs: Runs, baseline: Baseline
    ) -> tuple[list[CaseOutcome], list[CaseResult]]:
        """Return the outcome and the result of each scenario that the candidate came to."""
        planned = {case.name: case for case in group.cases}
        listed: list[CaseOutcome] = []
        results: list[CaseResult] = []
        for played in runs.reference.played:
            own = runs.only(played.name)
            has_failed = not all(judge.accepts(result, group.check.settings.require) for result in results)
            if reason := own.doubt() or rows.gap(own.reference, whole_rows=False):
                if has_failed:
                    continue
                raise _ReferenceUnusable(played.name, reason)
            is_whole = len(own.candidate.exchanges) == len(baseline.first().only(played.name).exchanges)
            result = None
            if own.candidate.exchanges:
                result = outcome.conclude(candidate, self._setup.pair.reference, self._case(group), own)
                results.append(result)
            status: Outcome
            if result and result.verdict != "identical":
                status, reason = result.outcome, result.reason or result.kind
            elif not is_whole:
                continue
            elif played.not_shown or result is None:
                status, reason = "not applicable", played.not_shown
            else:
                status, reason = "identical", played.remark
            compared_rows = result.rows_compared if result else 0
            listed.append(
                CaseOutcome.of_case(
                    planned[played.name], status, reason, depth=own.candidate.depth, rows=compared_rows
                )
            )
        return listed, results

    def _outcome(
        self, candidate: Target, group: CaseGroup, listed: list[CaseOutcome], results: list[CaseResult]
    ) -> GroupOutcome:
        """Complete the outcomes with those of the scenarios that were dropped or never begun."""
        by_name = {case.name: case for case in listed}
        cases = []
        for case in group.cases:
            reason = self._dropped.get(case.name)
            if case.name in by_name:
                cases.append(by_name[case.name])
            elif reason is None:
                cases.append(CaseOutcome.of_case(case, "not run", AFTER_FAILURE))
            elif group.check.is_added:
                cases.append(CaseOutcome.of_case(case, "not applicable", reason))
            else:
                # A reference that fails on the user's own profile can't vouch for the candidate there.
                cases.append(CaseOutcome.of_case(case, "inconclusive", reason))
                if all(judge.accepts(result, group.check.settings.require) for result in results):
                    reference = self._setup.pair.reference
                    results = [
                        *results,
                        outcome.not_compared(candidate, reference, self._case(group), reason),
                    ]
        return GroupOutcome(
            cases=tuple(cases),
            result=outcome.merge(results) if results else None,
            accepts_at_random=self._accepts_at_random,
            dropped=tuple(self._dropped),
        )


def _synthetic_length(profile: Profile) -> str:
    """Return a mean length of acceptance at which drafts are accepted whole, in part and not at all."""
    longest = profile.flags.number("--spec-draft-n-max")
    if longest is None:
        return "2"
    return f"{min(3.0, 1 + longest / 2):g}"
