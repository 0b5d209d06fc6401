"""Whether a new base still runs every case that the old one did."""

from functools import partial

from buildtool import events
from buildtool.errors import BuildError, SmokeError
from buildtool.targets import planning
from buildtool.targets.inputs import Inputs
from buildtool.targets.project import Project
from buildtool.verify.regressions import first_regression
from buildtool.workflows import bases


def find_regression(inputs: Inputs, old: Project, new: Project) -> SmokeError | None:
    """Return the error for the first case that the new base has lost, on any arch that this machine can run."""
    for arch in new.arches:
        try:
            after = bases.base_of(new, arch)
            if after.obstacle:
                continue
            plan = planning.plan_between_commits(inputs, after)
            regression = first_regression(plan, partial(bases.base_of, old, arch), after, inputs.timeout)
        except BuildError as error:
            events.warn(f"The old and the new base can't be compared on {arch}. {error.message}")
            continue
        if regression:
            return SmokeError(
                f"Upstream has regressed at {new.base.commit[:9]}, since {regression}. The old base ran it.",
                "Stay on the old commit until upstream has fixed this, or name another with --onto.",
            )
    return None
