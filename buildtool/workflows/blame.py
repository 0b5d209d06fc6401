"""Finding the patch that changed the bits, by taking the road again with fewer patches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from buildtool import events
from buildtool.builder.products import Built
from buildtool.errors import BuildError, SmokeError
from buildtool.recipe.schema import Requirement
from buildtool.targets import resolve
from buildtool.targets.inputs import Inputs
from buildtool.targets.project import Project
from buildtool.verify import history, judge, parity
from buildtool.verify.case import Case
from buildtool.verify.check import Ran
from buildtool.verify.pair import BuildPair
from buildtool.verify.parity import Baseline


def with_culprit(inputs: Inputs, pair: BuildPair, so_far: Sequence[Ran]) -> list[Ran]:
    """Name a culprit on the first case that breaks what is required, or else changes any bit.

    Only one case is blamed, since each search may build the whole series.
    """
    project, built, found = inputs.origin, pair.candidate.built, list(so_far)
    if not (built and isinstance(project, Project)):
        return found
    for require in (inputs.recipe.verify.require, "bitwise"):
        for index, ran in enumerate(found):
            case = next((each.case for each in ran.compared if judge.breaks(each.result, require)), None)
            if case is None:
                continue
            with parity.baseline(pair.reference, case, inputs.timeout) as baseline:
                # The unpatched build can't differ from itself, unless a variant makes it.
                is_clear = pair.kind == "unpatched" and not case.variant
                breaks = partial(_breaks, baseline, case, require)
                culprit = search(project, built, breaks, len(pair.fixes), start_is_clear=is_clear)
            blamed = (
                r.replace(culprit=culprit) if r.variant == case.variant else r for r in ran.evidence.results
            )
            found[index] = replace(ran, evidence=ran.evidence.replace(results=tuple(blamed)))
            is_whole = all(each.passed for each in found)
            history.remember(pair.candidate, ran.check.profile, found[index].evidence, is_whole=is_whole)
            return found
    return found


def _breaks(baseline: Baseline, case: Case, require: Requirement, prefix: Built) -> bool:
    return judge.breaks(baseline.check(resolve.resolve(prefix), case, bitwise=require == "bitwise"), require)


def search(
    project: Project,
    built: Built,
    breaks: Callable[[Built], bool],
    start: int,
    *,
    start_is_clear: bool = False,
) -> str | None:
    """The last patch of the shortest prefix that builds and breaks the requirement, after the first `start`.

    Prefixes are tried in order, not bisected: a later patch can undo what an earlier one did.
    """
    steps = project.series.steps
    tried: list[dict[str, str]] = []
    for length in range(start + start_is_clear, len(steps)):
        try:
            prefix = project.build(built.arch, length)
            if prefix.files in tried:
                continue
            tried.append(prefix.files)
            broken = prefix.files == built.files or breaks(prefix)
        except (BuildError, SmokeError) as error:
            upto = f"up to {steps[length - 1].name}" if length else "without its patches"
            events.note(
                f"The series {upto} can't be judged, so a later patch may be blamed for it. {error.message}"
            )
            continue
        if broken and length == start:
            events.note("The source differs from the reference before any patch, so no patch is blamed.")
            return None
        if broken:
            return steps[length - 1].name
    return next((step.name for step in reversed(steps[start:]) if step.changes), None)
