"""Finds a case that upstream's old commit could run and its new commit can't."""

from functools import partial

from buildtool import events
from buildtool.errors import BuildError, SmokeError
from buildtool.search.first_regression import find_first_regression
from buildtool.targets import planning
from buildtool.targets.build_fixes import build_base
from buildtool.targets.project import Project
from buildtool.targets.verify_request import VerifyRequest


def find_base_regression(
    request: VerifyRequest, old_project: Project, new_project: Project
) -> SmokeError | None:
    """Return the error for the first case that the new base has lost, on any arch that this machine can run.

    A base is a recipe's source with no patch but the build fixes. The old base is compiled only if the new base
    fails a case.
    """
    for arch in new_project.arches:
        try:
            new_base = build_base(new_project, arch)
            if new_base.why_cannot_run:
                continue
            plan = planning.plan_between_commits(request, new_base)
            build_old_base = partial(build_base, old_project, arch)
            regression = find_first_regression(plan, build_old_base, new_base, request.timeout)
        except BuildError as error:
            events.warn(f"The old and the new base can't be compared on {arch}. {error.message}")
            continue
        if regression:
            return SmokeError(
                f"Upstream has regressed at {new_project.base.commit[:9]}, since {regression}. The old base ran it.",
                "Stay on the old commit until upstream has fixed this, or name another with --onto.",
                id="upstream-regressed",
            )
    return None
