"""Finding the cases that one build runs and another can't. The two may differ in their bits, as two commits do."""

from collections.abc import Callable
from dataclasses import dataclass

from buildtool.server.server_build import ServerBuild
from buildtool.verify.plan.build_pair import BuildPair
from buildtool.verify.plan.verify_plan import CaseGroup, VerifyPlan
from buildtool.verify.runners.choose_runner import open_runner
from buildtool.verify.runners.protocol import RunSetup
from buildtool.verify.runners.server_baseline import REFERENCE_FAILED_PREFIX


@dataclass(frozen=True)
class Regression:
    """A regression is a case that an old build runs and a new build can't."""

    group: CaseGroup
    case_name: str
    reason: str

    def __str__(self) -> str:
        profile_name = self.group.check.outline.name
        return f"it can't run the case '{self.case_name}' of profile {profile_name}: {self.reason}"


def find_first_regression(
    plan: VerifyPlan, get_old_build: Callable[[], ServerBuild], new_build: ServerBuild, timeout: float
) -> Regression | None:
    """Return the plan's first case that the old build runs and the new build doesn't, or None if there is none.

    The old build is asked for only if the new build can't run some case.
    """
    for group in plan.groups:
        if group.variant or group.tests:
            continue
        new_problems = _find_problems(new_build, group, timeout)
        if not new_problems:
            continue
        old_problems = _find_problems(get_old_build(), group, timeout)
        for case_name, problem in new_problems.items():
            if case_name not in old_problems:
                reason = problem.removeprefix(REFERENCE_FAILED_PREFIX).rstrip(".")
                return Regression(group, case_name, reason)
    return None


def _find_problems(build: ServerBuild, group: CaseGroup, timeout: float) -> dict[str, str]:
    """Return the reason for each case of a group that a build can't run, by the case's name.

    The build runs in the role of a reference, so its run is stored.
    """
    setup = RunSetup(BuildPair(build, build, "binary"), timeout)
    with open_runner(setup, group, None) as runner:
        return runner.record_reference(group)
