"""Where a failed trial's fault lies: in which patch, and since which commit."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace

from buildtool import events
from buildtool.errors import BuildError, SmokeError
from buildtool.recipe.schema import Source
from buildtool.source import upstream
from buildtool.source.bisection import Mark
from buildtool.targets import resolve
from buildtool.targets.inputs import Inputs
from buildtool.targets.moved import Moved
from buildtool.targets.project import Project
from buildtool.verify import smoke
from buildtool.workflows import bases, trial
from buildtool.workflows.trial import Failure

_MARKS = {"good": "is free of it", "bad": "fails in the same way", "skip": "fails in another way"}


@dataclass(frozen=True)
class Boundary:
    last_good: str  # on which all holds
    first_bad: str  # the commit after it


def culprit(inputs: Inputs, project: Project, moved: Moved, failure: Failure) -> str | None:
    """Return the patch after the longest prefix that is free of the failure.

    The shortest prefix that fails would not do: a patch may build only together with a later one.
    """
    names = [patch.name for patch in moved.project.patches]

    def holds(length: int) -> bool:
        return _mark(inputs, project, moved.prefix(length), failure) == "good"

    if not names or (failure.status == "build-failed" and holds(len(names))):
        return None  # it is the reference, or a later check, that fails
    start = 0
    if not holds(0):
        needed = max(bases.count_fixes(project, arch) for arch in project.arches)
        start = sum(patch.name in names for patch in project.patches[:needed])
        if not (start and holds(start)):
            but = " but the build fixes" if start else ""
            events.note(f"It fails without any patch{but} too, so no patch is blamed.")
            return None
    return names[next((length for length in range(len(names) - 1, start, -1) if holds(length)), start)]


def boundary(
    inputs: Inputs, project: Project, source: Source, line: Sequence[str], failure: Failure
) -> Boundary | None:
    """Search a line of commits, whose last has this failure, for the newest on which all holds.

    It bisects for the start of the failure, and tries the commit before that in full. If another failure
    shows there, it goes on with that one. None means that the recipe fails on the line's first commit too.
    """

    def has_failure(commit: str) -> bool:
        moved = trial.move(project, upstream.at(source, commit))
        mark: Mark
        if failure.status == "conflict":
            mark = "bad" if isinstance(moved, Failure) else "good"
        elif isinstance(moved, Failure):
            mark = "skip"
        else:
            mark = _mark(inputs, project, moved.project, failure)
        events.note(f"{failure.status}: {commit[:9]} {_MARKS[mark]}.")
        return mark == "bad"

    bad = len(line) - 1
    while bad > 0 and not has_failure(line[0]):
        bad = bisect.bisect_left(line, True, lo=1, hi=bad, key=has_failure)
        other = trial.run(inputs, project, upstream.at(source, line[bad - 1]), find_culprit=False).failure
        if other is None:
            return Boundary(line[bad - 1], line[bad])
        if other.of_machine:
            raise other.error
        failure, bad = other, bad - 1
    return None


def _mark(inputs: Inputs, pinned: Project, moved: Project, failure: Failure) -> Mark:
    """Return whether a moved recipe has this failure, by the cheapest check; `skip` if another hides it."""
    inputs = replace(inputs, origin=moved)
    if isinstance(failure.error, SmokeError) and inputs.preflight():
        return "bad"
    try:
        targets = resolve.resolve_all(inputs.origin)
    except BuildError:
        return "bad" if isinstance(failure.error, BuildError) else "skip"
    if isinstance(failure.error, BuildError):
        return "good"
    if failure.status == "regression":
        return "bad" if trial.check_base(inputs, pinned, moved) else "good"
    if isinstance(failure.error, SmokeError):
        runs = [(target, profile) for target in targets if not target.obstacle for profile in inputs.profiles]
        loads = all(smoke.smoke(*each, inputs.timeout).status == "passed" for each in runs)
        return "good" if loads else "bad"
    if inputs.preflight():
        return "skip"
    _, found = trial.check_speed(inputs) if failure.status == "slower" else trial.check_parity(inputs)
    if found is None:
        return "good"
    if found.of_machine:
        raise found.error
    return "bad" if found.status == failure.status else "skip"
