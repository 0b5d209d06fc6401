"""Finding the cases that one build runs and another can't. Their bits may differ, as two commits' do."""

from collections.abc import Callable
from dataclasses import dataclass

from buildtool.server.target import Target
from buildtool.verify.pair import BuildPair
from buildtool.verify.plan.verify_plan import CaseGroup, VerifyPlan
from buildtool.verify.runners import choose
from buildtool.verify.runners.protocol import RunSetup


@dataclass(frozen=True)
class Regression:
    group: CaseGroup
    case: str  # its name
    reason: str

    def __str__(self) -> str:
        return (
            f"it can't run the case '{self.case}' of profile {self.group.check.outline.name}: {self.reason}"
        )


def first_regression(
    plan: VerifyPlan, old: Callable[[], Target], new: Target, timeout: float
) -> Regression | None:
    """Return the plan's first case that the old build runs and the new one doesn't; None if there is none.

    The old build is asked for only if the new one can't run some case.
    """
    for group in plan.groups:
        if group.variant or group.tests:
            continue
        new_problems = _problems(new, group, timeout)
        old_problems = _problems(old(), group, timeout) if new_problems else {}
        for case, reason in new_problems.items():
            if case not in old_problems:
                return Regression(group, case, reason.removeprefix("the reference did not run: ").rstrip("."))
    return None


def _problems(build: Target, group: CaseGroup, timeout: float) -> dict[str, str]:
    """Return why a build can't run each case of a group that it can't. Its run is stored like a reference's."""
    alone = RunSetup(BuildPair(build, build, "binary"), timeout)
    with choose.new_runner(alone, group, None) as runner:
        return runner.record(group)
