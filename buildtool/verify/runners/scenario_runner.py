"""The runner of scenarios, which use a profile with the flags that it is deployed with."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from buildtool import events
from buildtool.errors import SmokeError
from buildtool.server import flags, launch
from buildtool.server.hold import CANNOT_HOLD
from buildtool.server.overlap import HoldFailure, HoldUnsupported
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.verify import judge
from buildtool.verify.cases import overlap_scenarios
from buildtool.verify.cases.record_replay import RecordingWorkload, ReplayWorkload
from buildtool.verify.cases.request_session import PlayedScenario
from buildtool.verify.cases.scenarios import DRAFTS
from buildtool.verify.cases.server_case import ServerCase
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.result_types import CaseOutcome, CaseResult, OutcomeKind
from buildtool.verify.runners.captured_rows import why_rows_are_degenerate, why_rows_are_missing
from buildtool.verify.runners.conclude import (
    CaseRuns,
    merge_results,
    result_of_runs,
    result_without_comparison,
)
from buildtool.verify.runners.protocol import AFTER_FAILURE, GroupOutcome, RunSetup
from buildtool.verify.runners.server_baseline import ReferenceFailed, ServerBaseline, open_baseline
from buildtool.verify.runners.server_run import hold_failure_of
from buildtool.verify.runners.server_steps import make_basic_case, outcome_of_crash, run_on_side_build

# With this flag, the server accepts drafted tokens at random.
_SYNTHETIC_ACCEPTANCE_FLAG = "--spec-synth-len"
# A short scenario can't count on an event that happens to a smaller share of the drafted tokens.
_RARE_SHARE = 0.1
# Slots are saved in the server's own empty folder, and never among those that the user has saved.
_OWN_SLOT_FOLDER = flags.FlagOverride("saved slots", ("--slot-save-path",), ("--slot-save-path", "."))


class _ReferenceUnusable(Exception):
    """The reference can't show a scenario or, if no scenario is named, any scenario."""

    def __init__(self, scenario_name: str | None, reason: str) -> None:
        self.scenario_name = scenario_name
        self.reason = reason


def must_accept_at_random(setup: RunSetup, group: CaseGroup, basic_result: CaseResult | None) -> bool:
    """Return whether the servers must be told to accept drafted tokens at random in a group.

    That is so for the `drafts` scenario if the draft was nearly always right, or nearly always wrong, in the basic
    case, and both servers have the flag for it.
    """
    if [case.name for case in group.cases] != [DRAFTS]:
        return False
    if basic_result is None or not basic_result.drafted:
        return False
    acceptance = basic_result.accepted / basic_result.drafted
    if _RARE_SHARE <= acceptance <= 1 - _RARE_SHARE:
        return False
    # The profile may set synthetic acceptance itself.
    if group.check.outline.flags.settings_of(_SYNTHETIC_ACCEPTANCE_FLAG, "--spec-synth-rates"):
        return False
    builds = (setup.pair.candidate, setup.pair.reference)
    return all(_SYNTHETIC_ACCEPTANCE_FLAG in launch.read_known_flags(build.binary) for build in builds)


def make_recording_case(
    setup: RunSetup, group: CaseGroup, accepts_at_random: bool, dropped_names: Collection[str] = ()
) -> ServerCase:
    """Return the case in which a server plays a group's scenarios, except the dropped scenarios."""
    case = make_basic_case(setup, group)
    overrides: tuple[flags.FlagOverride, ...] = flags.ACCESS_AND_LOGGING_OVERRIDES + flags.SCENARIO_OVERRIDES
    if case.profile.flags.settings_of(_OWN_SLOT_FOLDER.remove[0]):
        overrides += (_OWN_SLOT_FOLDER,)
    if accepts_at_random:
        acceptance_args = (_SYNTHETIC_ACCEPTANCE_FLAG, _synthetic_acceptance_length(case.profile))
        overrides += (flags.FlagOverride("acceptance", add=acceptance_args),)
    kept_scenarios = [scenario for scenario in group.scenarios if scenario.name not in dropped_names]
    return replace(case, workload=RecordingWorkload(kept_scenarios), overrides=overrides)


class ScenarioRunner:
    """The `Runner` that compares the scenarios that share one server, in any of the profile's variants.

    A scenario that the reference can't show is dropped, and the other scenarios are then played again.
    """

    def __init__(self, setup: RunSetup, accepts_at_random: bool, dropped_names: Collection[str] = ()) -> None:
        self._setup = setup
        self._accepts_at_random = accepts_at_random
        self._drop_reasons_by_name = dict.fromkeys(dropped_names, "the reference can't show it")
        for name in overlap_scenarios.NAMES.intersection(dropped_names):
            self._drop_reasons_by_name[name] = CANNOT_HOLD
        self._cleanup = ExitStack()
        self._baseline: ServerBaseline | None = None

    def record_reference(self, group: CaseGroup) -> dict[str, str]:
        """Play the scenarios on the reference. Return the reason for each that it can't show, by name."""
        while self._has_scenarios_left(group):
            try:
                reference_run = self._get_baseline(self._make_case(group)).reference_run()
            except ReferenceFailed as failure:
                self._drop_after_failure(group, failure)
                continue

            problems = dict(self._drop_reasons_by_name)
            for scenario in reference_run.played_scenarios:
                degenerate_rows = why_rows_are_degenerate(reference_run.only_scenario(scenario.name))
                if degenerate_rows:
                    problems[scenario.name] = degenerate_rows
                # Whether an untrained draft is ever accepted is a matter of chance.
                elif scenario.not_shown and scenario.name != DRAFTS:
                    problems[scenario.name] = scenario.not_shown
            return problems
        return dict(self._drop_reasons_by_name)

    def compare(self, candidate: ServerBuild, group: CaseGroup) -> GroupOutcome:
        """Send the reference's requests to a candidate, and return how it compares with the reference."""
        while self._has_scenarios_left(group):
            try:
                return self._compare_remaining_scenarios(candidate, group)
            except _ReferenceUnusable as unusable:
                self._drop_scenario(group, unusable.scenario_name, unusable.reason)
            except ReferenceFailed as failure:
                self._drop_after_failure(group, failure)
            except SmokeError as error:
                # A candidate that can be held, and then ignores what the reference took up, has failed.
                hold_failure = hold_failure_of(error)
                if not isinstance(hold_failure, HoldUnsupported):
                    return outcome_of_crash(candidate, group, error)
                self._leave_out_overlaps(group, hold_failure)
        return self._make_group_outcome(candidate, group, [], [])

    def replay_on_side_build(self, side_build: Path, group: CaseGroup, env: Mapping[str, str]) -> None:
        """Send the reference's requests to the side build's server. Raises `SmokeError`."""
        case = self._make_case(group)
        try:
            reference_run = self._get_baseline(case).reference_run()
        except ReferenceFailed as failure:
            raise failure.error from failure
        replay_case = replace(case, workload=ReplayWorkload(reference_run.exchanges))
        run_on_side_build(self._setup, side_build, replay_case, env)

    def close(self) -> None:
        """Delete the captured rows, and forget the reference's run."""
        self._cleanup.close()
        self._baseline = None

    def _has_scenarios_left(self, group: CaseGroup) -> bool:
        """Return whether any of the group's scenarios has not been dropped."""
        return len(self._drop_reasons_by_name) < len(group.scenarios)

    def _make_case(self, group: CaseGroup) -> ServerCase:
        """Return the case that plays those of the group's scenarios that have not been dropped."""
        return make_recording_case(self._setup, group, self._accepts_at_random, self._drop_reasons_by_name)

    def _get_baseline(self, case: ServerCase) -> ServerBaseline:
        """Return the open baseline, or open a new baseline for this case."""
        if self._baseline is None:
            setup = self._setup
            self._baseline = self._cleanup.enter_context(
                open_baseline(setup.pair.reference, case, setup.timeout, setup.checkpoint)
            )
        return self._baseline

    def _drop_after_failure(self, group: CaseGroup, failure: ReferenceFailed) -> None:
        """Give up the scenarios that a failure of the reference's server rules out."""
        if hold_failure := hold_failure_of(failure.error):
            self._leave_out_overlaps(group, hold_failure)
        else:
            self._drop_scenario(group, failure.request_name, str(failure))

    def _leave_out_overlaps(self, group: CaseGroup, failure: HoldFailure) -> None:
        """Give up every scenario that needs the tap to hold the server. That counts against neither build."""
        for scenario in group.scenarios:
            if scenario.name in overlap_scenarios.NAMES and scenario.name not in self._drop_reasons_by_name:
                self._drop_scenario(group, scenario.name, f"{CANNOT_HOLD}, which {failure}")

    def _drop_scenario(self, group: CaseGroup, scenario_name: str | None, reason: str) -> None:
        """Give up the named scenario, or all the remaining scenarios if the name is not among them."""
        names = [
            scenario.name for scenario in group.scenarios if scenario.name not in self._drop_reasons_by_name
        ]
        if scenario_name in names:
            names = [scenario_name]
        profile_name = group.check.outline.name
        events.warn(f"Not compared on {profile_name}: {', '.join(names)}, since {reason.rstrip('.')}.")
        self._drop_reasons_by_name |= dict.fromkeys(names, reason)
        # The scenario may have spoiled the reference's server, so the other scenarios start again.
        self.close()

    def _compare_remaining_scenarios(self, candidate: ServerBuild, group: CaseGroup) -> GroupOutcome:
        """Compare the scenarios that have not been dropped, and return the group's outcome.

        Raises `_ReferenceUnusable` or `ReferenceFailed`, or `SmokeError` if the candidate's server fails.
        """
        case = self._make_case(group)
        baseline = self._get_baseline(case)
        is_bitwise = group.check.settings.require == "bitwise"
        runs = baseline.run_candidate(candidate, case, stop_at_difference=is_bitwise)

        case_outcomes, results = self._conclude_scenarios(candidate, group, runs, baseline)
        group_outcome = self._make_group_outcome(candidate, group, case_outcomes, results)
        if not results:
            return group_outcome
        return group_outcome.replace(
            kernels=runs.candidate.launched,
            shows_coverage=True,
            unread_switches=runs.candidate.capture.unread_variables(),
        )

    def _conclude_scenarios(
        self, candidate: ServerBuild, group: CaseGroup, runs: CaseRuns, baseline: ServerBaseline
    ) -> tuple[list[CaseOutcome], list[CaseResult]]:
        """Return the outcomes and the results of the scenarios that the candidate came to.

        Raises `_ReferenceUnusable` if the reference's rows are of no use, unless an earlier scenario failed.
        """
        reference = self._setup.pair.reference
        planned_cases = {case.name: case for case in group.cases}
        case_outcomes: list[CaseOutcome] = []
        results: list[CaseResult] = []
        for scenario in runs.reference.played_scenarios:
            scenario_runs = runs.only_scenario(scenario.name)
            reference_problem = scenario_runs.why_reference_is_unusable()
            if not reference_problem:
                reference_problem = why_rows_are_missing(scenario_runs.reference, whole_rows=False)
            if reference_problem:
                # Starting again without this scenario would discard a failure that was already seen.
                if not _all_pass(results, group):
                    continue
                raise _ReferenceUnusable(scenario.name, reference_problem)

            recorded_exchanges = baseline.reference_run().only_scenario(scenario.name).exchanges
            ran_to_end = len(scenario_runs.candidate.exchanges) == len(recorded_exchanges)
            result = None
            if scenario_runs.candidate.exchanges:
                result = result_of_runs(candidate, reference, self._make_case(group), scenario_runs)
                if scenario.not_shown and _is_only_equal_refusals(result):
                    result = None
                else:
                    results.append(result)

            # A part of a scenario can show a failure, but it can't show that the builds are identical.
            has_failed = result is not None and result.verdict != "identical"
            if not ran_to_end and not has_failed:
                continue
            outcome, reason = _scenario_outcome(scenario, result)
            case_outcome = CaseOutcome.for_case(
                planned_cases[scenario.name],
                outcome,
                reason,
                depth=scenario_runs.candidate.depth,
                rows_compared=result.rows_compared if result else 0,
            )
            case_outcomes.append(case_outcome)
        return case_outcomes, results

    def _make_group_outcome(
        self,
        candidate: ServerBuild,
        group: CaseGroup,
        concluded_cases: Sequence[CaseOutcome],
        concluded_results: Sequence[CaseResult],
    ) -> GroupOutcome:
        """Return the group's outcome, which also lists the scenarios that were dropped or never finished."""
        concluded_by_name = {case.name: case for case in concluded_cases}
        results = list(concluded_results)
        case_outcomes = []
        for case in group.cases:
            drop_reason = self._drop_reasons_by_name.get(case.name)
            if case.name in concluded_by_name:
                case_outcomes.append(concluded_by_name[case.name])
            elif drop_reason is None:
                case_outcomes.append(CaseOutcome.for_case(case, "not run", AFTER_FAILURE))
            elif group.check.is_added or drop_reason.startswith(CANNOT_HOLD):
                case_outcomes.append(CaseOutcome.for_case(case, "not applicable", drop_reason))
            else:
                # A reference that fails on the user's own profile can't vouch for the candidate there.
                case_outcomes.append(CaseOutcome.for_case(case, "inconclusive", drop_reason))
                if _all_pass(results, group):
                    reference = self._setup.pair.reference
                    server_case = self._make_case(group)
                    results.append(result_without_comparison(candidate, reference, server_case, drop_reason))
        return GroupOutcome(
            cases=tuple(case_outcomes),
            result=merge_results(results) if results else None,
            accepts_at_random=self._accepts_at_random,
            dropped=tuple(self._drop_reasons_by_name),
        )


def _all_pass(results: Sequence[CaseResult], group: CaseGroup) -> bool:
    """Return whether every result passes under the group's requirement."""
    return all(judge.accepts_result(result, group.check.settings.require) for result in results)


def _is_only_equal_refusals(result: CaseResult) -> bool:
    """Return whether both servers gave the same answers without computing anything, as when they refuse an image."""
    return (
        result.verdict == "inconclusive" and result.is_equal and not (result.rows_compared or result.tokens)
    )


def _scenario_outcome(scenario: PlayedScenario, result: CaseResult | None) -> tuple[OutcomeKind, str | None]:
    """Return the outcome, with its reason, of a scenario that failed or ran to its end."""
    if result is not None and result.verdict != "identical":
        return result.outcome, result.reason or result.kind
    if scenario.not_shown or result is None:
        return "not applicable", scenario.not_shown
    return "identical", scenario.remark


def _synthetic_acceptance_length(profile: ServerProfile) -> str:
    """Return a value for --spec-synth-len at which some drafts are accepted whole, some in part and some not."""
    longest_draft = profile.flags.number("--spec-draft-n-max")
    if longest_draft is None:
        return "2"
    return f"{min(3.0, 1 + longest_draft / 2):g}"
