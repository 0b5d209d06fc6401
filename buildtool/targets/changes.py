"""What a candidate changes: patch by patch for a recipe's build, and as a whole for any other."""

from dataclasses import replace
from pathlib import Path

from buildtool import gpu
from buildtool.builder.products import Built
from buildtool.changes import affected, switches
from buildtool.changes.affected import AffectedParts
from buildtool.changes.change_set import CoveragePlan
from buildtool.changes.series import SeriesBuilds
from buildtool.coverage import launches, side_build
from buildtool.server import environment
from buildtool.server.target import Target
from buildtool.targets import fixes
from buildtool.targets.project import Project
from buildtool.targets.resolve import Origin
from buildtool.verify.pair import BuildPair


def find_changes(origin: Origin, pair: BuildPair) -> AffectedParts:
    """Return the parts of llama.cpp that the candidate's patches change. This makes no side build.

    Nothing is known of a candidate from elsewhere. Only the switches are given if the reference is from
    elsewhere, or has the candidate's own bytes.
    """
    built = pair.candidate.built
    reference = pair.reference.built
    if not (built and isinstance(origin, Project)):
        return AffectedParts()
    git, series = origin.git, origin.series
    own_switches = switches.find_switches(git, series.base_tree, series.tree)
    if reference is None or reference.files == built.files:
        return AffectedParts(switches=own_switches)
    parts = AffectedParts()
    if builds := _series_builds(origin, built):
        parts = affected.find_affected(git, series.tree, built.inputs(), builds.change_set())
    files = tuple(git.changes(reference.record.tree, built.record.tree))
    return replace(parts, files=files, switches=own_switches)


def require_tracing(origin: Origin, pair: BuildPair, parts: AffectedParts) -> None:
    """Raise `MachineError` if kernels have changed and CUPTI, which shows their launches, doesn't start."""
    if not (pair.candidate.cuda and gpu.cards()):
        return
    was_surveyed = pair.candidate.built and pair.reference.built
    if parts.changes_kernels or (
        not was_surveyed and any(change.kernels for change in plan(origin, pair).changes)
    ):
        launches.require_cupti()


def plan(origin: Origin, pair: BuildPair) -> CoveragePlan:
    """Return the code that a check of this pair should reach. For a recipe, this makes the side build."""
    built = pair.candidate.built
    if not (built and isinstance(origin, Project)):
        return side_build.for_binaries(_files(pair.reference), _files(pair.candidate))
    builds = _series_builds(origin, built)
    return side_build.for_series(builds) if builds else CoveragePlan()


def _series_builds(project: Project, built: Built) -> SeriesBuilds | None:
    """Return the patches after the build fixes with their jobs, or None if there is no such patch."""
    series = project.series
    first = fixes.count(project, built.arch)
    if not series.steps[first:]:
        return None
    patched = project.job(series, built.arch)
    prefixes = [series.prefix(count) for count in range(first, len(series.steps))]
    earlier = [replace(patched, tree=prefix.tree, cut=project.cut(prefix, built.arch)) for prefix in prefixes]
    names = [step.name for step in series.steps[first:]]
    return SeriesBuilds(project.git, names, [*earlier, patched], project.jobs)


def _files(target: Target) -> list[Path]:
    return [target.binary, *environment.own_libraries(target.binary)]
