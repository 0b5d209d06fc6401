"""What an outcome means to a search, whether over patches or over commits."""

from buildtool.recipe.schema import Requirement
from buildtool.source.bisection import Mark
from buildtool.verify import judge
from buildtool.verify.results import BASIC
from buildtool.verify.runners.protocol import GroupOutcome


def classify(outcome: GroupOutcome, require: Requirement) -> tuple[Mark, str]:
    """Return whether a build is good or bad in a group of cases, or `skip` if that can't be told, and why."""
    if outcome.smoke and outcome.has_crashed:
        return "bad", str(outcome.smoke.reason)
    if outcome.result and judge.breaks(outcome.result, require):
        case = next(case for case in outcome.cases if case.verdict == "differs")
        where = "" if case.name == BASIC else f", in the scenario '{case.name}'"
        return "bad", f"{outcome.result.reason or outcome.result.kind}{where}"
    if not outcome.passes(require):
        return "skip", str(outcome.result.reason if outcome.result else outcome.cases[-1].reason)
    return "good", "its bits are equal"
