"""The runner of the basic case, which sends the same few requests on every profile, twice."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from buildtool import events
from buildtool.errors import SmokeError
from buildtool.server.server_build import ServerBuild
from buildtool.verify.cases.basic_requests import micro_batch_size
from buildtool.verify.plan.build_pair import BuildPair
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.result_types import BASIC, CaseOutcome, CaseResult
from buildtool.verify.runners.captured_rows import why_rows_are_degenerate
from buildtool.verify.runners.conclude import result_of_runs, result_without_comparison
from buildtool.verify.runners.protocol import GroupOutcome, RunSetup
from buildtool.verify.runners.server_baseline import ReferenceFailed, open_baseline
from buildtool.verify.runners.server_steps import make_basic_case, outcome_of_crash, run_on_side_build
from buildtool.verify.runners.smoke_test import passed_smoke_result


class BasicRunner:
    """The `Runner` that compares the basic case of one profile, in any of its variants."""

    def __init__(self, setup: RunSetup, group: CaseGroup) -> None:
        self._setup = setup
        self._cleanup = ExitStack()
        case = make_basic_case(setup, group)
        self._baseline = self._cleanup.enter_context(
            open_baseline(setup.pair.reference, case, setup.timeout, setup.checkpoint)
        )

    def record_reference(self, group: CaseGroup) -> dict[str, str]:
        """Run the reference. Return the reason, under the basic case's name, if it fails or its rows are useless."""
        try:
            problem = why_rows_are_degenerate(self._baseline.reference_run())
        except ReferenceFailed as failure:
            problem = str(failure)
        return {BASIC: problem} if problem else {}

    def compare(self, candidate: ServerBuild, group: CaseGroup) -> GroupOutcome:
        """Run the basic case on a candidate, and return how it compares with the reference."""
        reference = self._setup.pair.reference
        case = make_basic_case(self._setup, group)
        try:
            runs = self._baseline.run_candidate(candidate, case)
        except SmokeError as error:
            return outcome_of_crash(candidate, group, error)
        except ReferenceFailed as failure:
            if group.check.is_added:
                return _leave_profile_out(group, str(failure))
            log_note = f" Log: {failure.error.log}" if failure.error.log else ""
            events.warn(f"The reference did not run. {failure.error.hint}{log_note}")
            result = result_without_comparison(candidate, reference, case, str(failure))
            return _outcome_with_result(group, result)

        if group.check.is_added:
            reference_problem = runs.why_reference_is_unusable()
            if reference_problem:
                return _leave_profile_out(group, reference_problem)

        result = result_of_runs(candidate, reference, case, runs)
        if result.verdict == "identical" and not group.variant and _is_same_build(self._setup.pair, result):
            result = result.replace(verdict="skipped", reason="the reference is the very same build")
        _warn_if_long_prompt_was_cut(group.check, result)
        return _outcome_with_result(group, result).replace(
            smoke=passed_smoke_result(candidate, case.profile, runs.candidate),
            kernels=result.launched,
            shows_coverage=True,
            unread_switches=runs.candidate.capture.unread_variables(),
        )

    def replay_on_side_build(self, side_build: Path, group: CaseGroup, env: Mapping[str, str]) -> None:
        """Send the basic requests to the side build's server. Raises `SmokeError`."""
        run_on_side_build(self._setup, side_build, make_basic_case(self._setup, group), env)

    def close(self) -> None:
        """Delete the captured rows."""
        self._cleanup.close()


def _outcome_with_result(group: CaseGroup, result: CaseResult) -> GroupOutcome:
    """Return the outcome of a group whose only case has this result."""
    (case,) = group.cases
    reason = result.reason or result.kind
    case_outcome = CaseOutcome.for_case(
        case, result.outcome, reason, depth=result.long_prompt, rows_compared=result.rows_compared
    )
    return GroupOutcome(cases=(case_outcome,), result=result)


def _leave_profile_out(group: CaseGroup, reason: str) -> GroupOutcome:
    """Return the outcome of a profile that buildtool added, and that the reference can't serve."""
    profile_name = group.check.outline.name
    # The verdict names the profile.
    events.detail(f"Profile {profile_name} is left out, since the reference can't serve it: {reason}")
    return GroupOutcome.without_comparison(group, "not applicable", reason)


def _is_same_build(pair: BuildPair, result: CaseResult) -> bool:
    """Return whether both arms are one build. Builds from elsewhere are the same if they loaded the same bytes."""
    if pair.is_built_here:
        return pair.candidate.key == pair.reference.key
    if result.loaded is None:
        return False
    return result.loaded.own_hashes("reference") == result.loaded.own_hashes("candidate")


def _warn_if_long_prompt_was_cut(check: ProfileCheck, result: CaseResult) -> None:
    """Warn if the context cut the long prompt short.

    It should be as long as the recipe asks or, by default, longer than two micro-batches.
    """
    wanted_length = check.settings.long_prompt
    if not wanted_length:
        wanted_length = 2 * micro_batch_size(check.outline.flags) + 1
    # The user can't change the context of a profile that buildtool added.
    if 0 < result.long_prompt < wanted_length and not check.is_added:
        events.warn(
            f"The context leaves room for a long prompt of only {result.long_prompt} tokens, not {wanted_length}."
        )
