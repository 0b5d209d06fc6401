"""Deciding what an outcome means to a search, whether the search is over patches or over commits."""

from buildtool.recipe.schema import Requirement
from buildtool.source.git_bisect import BisectMark
from buildtool.verify import judge
from buildtool.verify.result_types import BASIC
from buildtool.verify.runners.protocol import GroupOutcome


def classify_outcome(outcome: GroupOutcome, require: Requirement) -> tuple[BisectMark, str]:
    """Return whether a build is `good` or `bad` in a group of cases, or `skip` if that can't be told, and why."""
    if outcome.smoke and outcome.has_crashed:
        return "bad", str(outcome.smoke.reason)

    result = outcome.result
    if result and judge.breaks_requirement(result, require):
        differing_case = next(case for case in outcome.cases if case.verdict == "differs")
        reason = str(result.reason or result.kind)
        if differing_case.name != BASIC:
            reason += f", in the scenario '{differing_case.name}'"
        return "bad", reason

    if outcome.passes(require):
        return "good", "its bits are equal"
    if result:
        return "skip", str(result.reason)
    return "skip", str(outcome.cases[-1].reason)
