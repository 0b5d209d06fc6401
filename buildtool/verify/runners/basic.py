"""The runner of the basic case: the same few requests on every profile, twice."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from buildtool import events
from buildtool.errors import SmokeError
from buildtool.server.target import Target
from buildtool.verify import outcome, parity, rows, smoke, workload
from buildtool.verify.pair import BuildPair
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.results import BASIC, CaseOutcome, CaseResult
from buildtool.verify.runners import server
from buildtool.verify.runners.protocol import GroupOutcome, RunSetup


class BasicRunner:
    def __init__(self, setup: RunSetup, group: CaseGroup) -> None:
        self._setup = setup
        self._stack = ExitStack()
        case = server.basic_case(setup, group)
        recording = parity.baseline(setup.pair.reference, case, setup.timeout, setup.checkpoint)
        self._baseline = self._stack.enter_context(recording)

    def record(self, group: CaseGroup) -> dict[str, str]:
        try:
            problem = rows.degenerate(self._baseline.first())
        except parity.ReferenceFailed as failure:
            problem = str(failure)
        return {BASIC: problem} if problem else {}

    def compare(self, candidate: Target, group: CaseGroup) -> GroupOutcome:
        reference = self._setup.pair.reference
        case = server.basic_case(self._setup, group)
        try:
            runs = self._baseline.runs(candidate, case)
        except SmokeError as error:
            return server.crashed(candidate, group, error)
        except parity.ReferenceFailed as failure:
            if group.check.is_added:
                return _not_served(group, str(failure))
            log = f" Log: {failure.error.log}" if failure.error.log else ""
            events.warn(f"The reference did not run. {failure.error.hint}{log}")
            return _with_result(group, outcome.not_compared(candidate, reference, case, str(failure)))
        if group.check.is_added and (doubt := runs.doubt()):
            return _not_served(group, doubt)
        result = outcome.conclude(candidate, reference, case, runs)
        if result.verdict == "identical" and not group.variant and _is_same_build(self._setup.pair, result):
            result = result.replace(verdict="skipped", reason="the reference is the very same build")
        _warn_of_a_short_prompt(group.check, result)
        return _with_result(group, result).replace(
            smoke=smoke.result_of_run(candidate, case.profile, runs.candidate),
            kernels=result.launched,
            shows_coverage=True,
            unread_switches=runs.candidate.capture.unread_variables(),
        )

    def replay(self, side_build: Path, group: CaseGroup, env: Mapping[str, str]) -> None:
        server.run_side_build(self._setup, side_build, server.basic_case(self._setup, group), env)

    def close(self) -> None:
        self._stack.close()


def _with_result(group: CaseGroup, result: CaseResult) -> GroupOutcome:
    (case,) = group.cases
    reason = result.reason or result.kind
    listed = CaseOutcome.of_case(
        case, result.outcome, reason, depth=result.long_prompt, rows=result.rows_compared
    )
    return GroupOutcome(cases=(listed,), result=result)


def _not_served(group: CaseGroup, reason: str) -> GroupOutcome:
    name = group.check.outline.name
    events.warn(f"Profile {name} is left out, since the reference can't serve it: {reason}")
    return GroupOutcome.without_comparison(group, "not applicable", reason)


def _is_same_build(pair: BuildPair, result: CaseResult) -> bool:
    """Return whether both arms are one build. Builds from elsewhere are, if they loaded the same bytes."""
    if pair.built_here or result.loaded is None:
        return pair.built_here and pair.candidate.key == pair.reference.key
    return result.loaded.own("reference") == result.loaded.own("candidate")


def _warn_of_a_short_prompt(check: ProfileCheck, result: CaseResult) -> None:
    wanted = check.settings.long_prompt or 2 * workload.micro_batch(check.outline.flags) + 1
    if 0 < result.long_prompt < wanted:
        events.warn(
            f"The context leaves room for a long prompt of only {result.long_prompt} tokens, not {wanted}."
        )
