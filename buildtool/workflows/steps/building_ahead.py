"""Making, before --pause stops a service, all that the later steps would otherwise make while it is stopped.

Everything that is made here goes into the state folder, where those steps then find it.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from buildtool.errors import BuildError
from buildtool.server.server_build import ServerBuild
from buildtool.system import pausing
from buildtool.targets import planning, series_changes
from buildtool.targets.build_fixes import build_base
from buildtool.targets.project import Project
from buildtool.targets.verify_request import VerifyRequest, build_pair
from buildtool.verify.plan.make import make_plan
from buildtool.verify.runners import tree_programs
from buildtool.verify.runners.unit_tests import UnitTestSuite


def build_checks_then_pause(request: VerifyRequest, candidates: Sequence[ServerBuild]) -> None:
    """Make what verifying these builds needs, and then stop the units of --pause. Without that, do nothing.

    Nothing is stopped if this machine can run none of the builds.
    """
    for candidate in candidates:
        if not candidate.why_cannot_run:
            pausing.build_before_stopping(partial(_build_checks, request, candidate))
    if not all(candidate.why_cannot_run for candidate in candidates):
        pausing.stop_units()


def _build_checks(request: VerifyRequest, candidate: ServerBuild) -> None:
    """Make a candidate's reference, its side build, and the models and test programs of its plan."""
    pair = build_pair(request, candidate)
    affected_parts = series_changes.find_changes(request.origin, pair)
    series_changes.plan_coverage(request.origin, pair)
    plan = make_plan(planning.gather_plan_request(request, pair, affected_parts, []))

    for check in plan.checks:
        # A stand-in is seldom needed.
        if check.is_thin and not check.stands_in_for:
            check.load_profile()

    reference = pair.reference.built
    if not (isinstance(request.origin, Project) and candidate.built and reference):
        return
    git = request.origin.git
    for group in plan.groups:
        # The group's runner will report a program that doesn't compile.
        with suppress(tree_programs.TreeProgramUnavailable):
            if group.kind == "operators":
                tree_programs.compile_operator_tests(git, reference, reference)
                tree_programs.compile_operator_tests(git, candidate.built, reference)
            elif group.tests:
                UnitTestSuite(git, reference, group.tests, request.timeout).compile_for(candidate.built)


def build_bases_before_pause(project: Project) -> None:
    """Have a recipe's base compiled before the units of --pause are stopped, if they ever are."""

    def build_bases() -> None:
        for arch in project.arches:
            # The step that needs the base will report this.
            with suppress(BuildError):
                build_base(project, arch)

    pausing.build_before_stopping(build_bases)
