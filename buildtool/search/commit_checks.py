"""Marks the build of a commit as good or bad: by whether it loads, or by whether its bits equal a good commit's."""

from dataclasses import dataclass

from buildtool.errors import SmokeError
from buildtool.search.classify import classify_outcome
from buildtool.search.first_regression import find_first_regression
from buildtool.server.server_build import ServerBuild
from buildtool.source.git_bisect import BisectMark
from buildtool.targets.verify_request import VerifyRequest
from buildtool.verify.execute import execute
from buildtool.verify.plan.build_pair import BuildPair
from buildtool.verify.plan.verify_plan import VerifyPlan
from buildtool.verify.runners import smoke_test
from buildtool.verify.runners.protocol import RunSetup


def require_profiles_load(request: VerifyRequest, build: ServerBuild) -> None:
    """Smoke-test each profile on a build, and raise `SmokeError` for the first that fails or can't be run."""
    if build.why_cannot_run:
        raise build.why_cannot_run
    for profile in request.prepare_profiles():
        result = smoke_test.run_smoke_test(build, profile, request.timeout)
        if result.status != "passed":
            raise result.as_error()


def mark_by_loading(request: VerifyRequest, build: ServerBuild) -> tuple[BisectMark, str]:
    """Return a build's mark by the smoke test alone, and the reason for that mark."""
    try:
        require_profiles_load(request, build)
    except SmokeError as error:
        return "bad", error.message
    return "good", "it loads"


@dataclass
class BitsCheck:
    """Compares builds with the good commit's. Once a build is bad, the plan shrinks to the case that failed."""

    plan: VerifyPlan
    good_build: ServerBuild
    timeout: float

    def mark_build(self, build: ServerBuild) -> tuple[BisectMark, str]:
        """Return a build's mark, and the reason for that mark."""
        if build.why_cannot_run:
            return "bad", build.why_cannot_run.message

        execution = execute(self.plan, RunSetup(BuildPair(build, self.good_build, "binary"), self.timeout))
        if execution.failed_groups:
            failed_group = execution.failed_groups[0]
            outcome = execution.outcome_of(failed_group)
            mark, reason = classify_outcome(outcome, "bitwise")
            if mark == "bad":
                self.plan = self.plan.cut_down_to(failed_group)
            if mark == "skip" or outcome.has_crashed:
                return mark, reason
            return mark, f"its bits differ: {reason}"

        regression = find_first_regression(self.plan, lambda: self.good_build, build, self.timeout)
        if regression:
            self.plan = self.plan.cut_down_to(regression.group)
            return "bad", str(regression)
        return "good", "its bits are equal"
