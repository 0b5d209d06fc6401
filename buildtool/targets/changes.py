"""Finds what a candidate changes: patch by patch for a recipe's build, and as a whole for any other."""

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
from buildtool.targets.build_fixes import count_build_fixes
from buildtool.targets.project import Project
from buildtool.targets.resolve import BuildOrigin
from buildtool.verify.pair import BuildPair


def find_changes(origin: BuildOrigin, pair: BuildPair) -> AffectedParts:
    """Return the parts of llama.cpp that the candidate's patches change. This makes no side build.

    The result is empty unless the candidate was built from a recipe. It has only the patches' switches if the
    reference was not built here, or has the same files as the candidate.
    """
    candidate = pair.candidate.built
    reference = pair.reference.built
    if not (candidate and isinstance(origin, Project)):
        return AffectedParts()
    git = origin.git
    patched = origin.series
    patch_switches = switches.find_switches(git, patched.base_tree, patched.tree)
    if reference is None or reference.files == candidate.files:
        return AffectedParts(switches=patch_switches)

    parts = AffectedParts()
    if builds := _series_builds(origin, candidate):
        parts = affected.find_affected(git, patched.tree, candidate.inputs(), builds.change_set())
    changed_files = tuple(git.changes(reference.record.tree, candidate.record.tree))
    return replace(parts, files=changed_files, switches=patch_switches)


def require_tracing(origin: BuildOrigin, pair: BuildPair, parts: AffectedParts) -> None:
    """Raise `MachineError` if kernels have changed and CUPTI, which shows their launches, doesn't start."""
    if not (pair.candidate.cuda and gpu.cards()):
        return
    changes_kernels = parts.changes_kernels
    # `find_changes` looks at the kernels only if both builds were made here.
    are_both_built_here = pair.candidate.built and pair.reference.built
    if not changes_kernels and not are_both_built_here:
        changes_kernels = any(change.kernels for change in plan(origin, pair).changes)
    if changes_kernels:
        launches.require_cupti()


def plan(origin: BuildOrigin, pair: BuildPair) -> CoveragePlan:
    """Return the code that a check of this pair should reach. For a recipe, this makes the side build."""
    candidate = pair.candidate.built
    if not (candidate and isinstance(origin, Project)):
        return side_build.for_binaries(_binary_files(pair.reference), _binary_files(pair.candidate))
    builds = _series_builds(origin, candidate)
    return side_build.for_series(builds) if builds else CoveragePlan()


def _series_builds(project: Project, built: Built) -> SeriesBuilds | None:
    """Return the patches after the build fixes, with a build job for the tree before and after each.

    Return None if the series has no such patch.
    """
    patched = project.series
    fix_count = count_build_fixes(project, built.arch)
    patch_names = [step.name for step in patched.steps[fix_count:]]
    if not patch_names:
        return None
    last_job = project.job(patched, built.arch)
    earlier_jobs = []
    for length in range(fix_count, len(patched.steps)):
        prefix = patched.prefix(length)
        earlier_jobs.append(
            replace(last_job, tree=prefix.tree, cut=project.prune_kernels(prefix, built.arch))
        )
    return SeriesBuilds(project.git, patch_names, [*earlier_jobs, last_job], project.jobs)


def _binary_files(build: Target) -> list[Path]:
    """Return a build's llama-server and its llama.cpp libraries."""
    return [build.binary, *environment.own_libraries(build.binary)]
