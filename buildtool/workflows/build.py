"""`build`: fetches, patches and compiles a recipe, and smoke-tests the builds if asked to."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from buildtool.builder.build_store import StoredBuild
from buildtool.targets.project import Project

# The modules of the smoke test bring NumPy, which a plain build does without.
if TYPE_CHECKING:
    from buildtool.verify.result_types import SmokeResult


def build(
    project: Project,
    show_builds: Callable[[list[StoredBuild]], None],
    *,
    with_smoke_test: bool,
    timeout: float,
) -> tuple[list[StoredBuild], "tuple[SmokeResult, ...]"]:
    """Return a build for each arch, compiled unless it is stored, and the results of any smoke tests.

    `show_builds` is called before the smoke tests start.
    """
    builds = [project.build(arch) for arch in project.arches]
    show_builds(builds)
    if not with_smoke_test:
        return builds, ()
    return builds, _smoke_test_where_runnable(project, timeout)


def _smoke_test_where_runnable(project: Project, timeout: float) -> "tuple[SmokeResult, ...]":
    """Do as the `smoke` command, but download no model if this machine can run none of the builds."""
    from buildtool.targets import resolve
    from buildtool.targets.verify_request import VerifyRequest
    from buildtool.verify.result_types import SmokeResult
    from buildtool.workflows.smoke import smoke

    candidates = resolve.build_candidates(project)
    not_run = []
    for candidate in candidates:
        if candidate.why_cannot_run:
            not_run.append(SmokeResult.from_error(candidate.arch, None, candidate.why_cannot_run))
    if len(not_run) == len(candidates):
        return tuple(not_run)
    return smoke(VerifyRequest.for_project(project, timeout))
