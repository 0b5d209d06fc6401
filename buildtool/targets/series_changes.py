"""Finds what a candidate changes: patch by patch for a recipe's build, and as a whole for any other."""

from dataclasses import replace
from pathlib import Path

from buildtool.builder.build_store import StoredBuild
from buildtool.changes import affected, switches
from buildtool.changes.affected import AffectedParts
from buildtool.changes.change_set import CoveragePlan
from buildtool.changes.series_builds import SeriesBuilds
from buildtool.coverage import coverage_planning, launches
from buildtool.server import environment
from buildtool.server.server_build import ServerBuild
from buildtool.system import gpu
from buildtool.targets.build_fixes import count_build_fixes
from buildtool.targets.project import Project
from buildtool.targets.resolve import BuildOrigin
from buildtool.verify.cases.request_session import Checkpoint, never_stop
from buildtool.verify.plan.build_pair import BuildPair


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
        parts = affected.find_affected_parts(
            git, patched.tree, candidate.read_tree_inputs(), builds.find_change_set()
        )
    changed_files = tuple(git.changed_paths(reference.record.tree, candidate.record.tree))
    return replace(parts, files=changed_files, switches=patch_switches)


def require_tracing(origin: BuildOrigin, pair: BuildPair, parts: AffectedParts) -> None:
    """Raise `MachineError` if kernels have changed and CUPTI, which shows their launches, doesn't start."""
    if not (pair.candidate.cuda and gpu.list_cards()):
        return
    changes_kernels = parts.changes_kernels
    # `find_changes` looks at the kernels only if both builds were made here.
    are_both_built_here = pair.candidate.built and pair.reference.built
    if not changes_kernels and not are_both_built_here:
        changes_kernels = any(change.kernels for change in plan_coverage(origin, pair).changes)
    if changes_kernels:
        launches.require_cupti()


def plan_coverage(origin: BuildOrigin, pair: BuildPair, checkpoint: Checkpoint = never_stop) -> CoveragePlan:
    """Return the code that a check of this pair should reach. For a recipe, this makes the side build.

    Nothing is stored if the checkpoint raises.
    """
    candidate = pair.candidate.built
    if not (candidate and isinstance(origin, Project)):
        return coverage_planning.plan_for_binaries(
            _binary_files(pair.reference), _binary_files(pair.candidate)
        )
    builds = _series_builds(origin, candidate)
    return coverage_planning.plan_for_series(builds, checkpoint) if builds else CoveragePlan()


def _series_builds(project: Project, built: StoredBuild) -> SeriesBuilds | None:
    """Return the patches after the build fixes, with a build job for the tree before and after each.

    Return None if the series has no such patch.
    """
    patched = project.series
    fix_count = count_build_fixes(project, built.arch)
    patch_names = [step.name for step in patched.steps[fix_count:]]
    if not patch_names:
        return None
    last_job = project.make_job(patched, built.arch)
    earlier_jobs = []
    for length in range(fix_count, len(patched.steps)):
        prefix = patched.first_patches(length)
        earlier_jobs.append(
            replace(last_job, tree=prefix.tree, cut=project.prune_kernels(prefix, built.arch))
        )
    return SeriesBuilds(project.git, patch_names, [*earlier_jobs, last_job], project.jobs)


def _binary_files(build: ServerBuild) -> list[Path]:
    """Return a build's llama-server and its llama.cpp libraries."""
    return [build.binary, *environment.find_own_libraries(build.binary)]
