"""What a candidate changes: patch by patch for a recipe's build, and as a whole for any other."""

from dataclasses import replace
from pathlib import Path

from buildtool.changes.affected import AffectedParts
from buildtool.changes.change_set import CoveragePlan
from buildtool.coverage import launches, side_build
from buildtool.server import environment
from buildtool.server.target import Target
from buildtool.targets import fixes
from buildtool.targets.project import Project
from buildtool.targets.resolve import Origin
from buildtool.verify import edits
from buildtool.verify.pair import BuildPair


def plan(origin: Origin, pair: BuildPair) -> CoveragePlan:
    """Return the code that a check of this pair should reach. For a recipe, this makes the side build.

    Raises `MachineError` if kernels have changed and CUPTI, which shows their launches, doesn't start.
    """
    coverage_plan = _changed_code(origin, pair)
    launches.require_tracing_of(coverage_plan)
    return coverage_plan


def _changed_code(origin: Origin, pair: BuildPair) -> CoveragePlan:
    built = pair.candidate.built
    if not (built and isinstance(origin, Project)):
        return side_build.for_binaries(_files(pair.reference), _files(pair.candidate))
    series = origin.series
    first = fixes.count(origin, built.arch)
    if not series.steps[first:]:
        return CoveragePlan()
    patched = origin.job(series, built.arch)
    earlier = [series.prefix(count) for count in range(first, len(series.steps))]
    stages = [
        *(replace(patched, tree=each.tree, cut=origin.cut(each, built.arch)) for each in earlier),
        patched,
    ]
    return side_build.for_series(
        origin.git, [step.name for step in series.steps[first:]], stages, origin.jobs
    )


def _files(target: Target) -> list[Path]:
    return [target.binary, *environment.own_libraries(target.binary)]


def find_changes(origin: Origin, pair: BuildPair) -> AffectedParts:
    """Return the parts of llama.cpp that the candidate's patches change. Nothing is known of a foreign binary."""
    built, reference = pair.candidate.built, pair.reference.built
    if not (isinstance(origin, Project) and built and reference) or built.files == reference.files:
        return AffectedParts()
    git, series = origin.git, origin.series
    hunks = edits.read(git, series.prefix(len(pair.fixes)).tree, series.tree, built.inputs())
    ggml_h = b"".join(git.read(series.tree, git.files(series.tree, "ggml/include/ggml.h")).values())
    in_kernels = sorted((hunk for hunk in hunks if hunk.in_kernels), key=lambda hunk: hunk.in_cuda)
    operators = {}
    for device, in_cuda in (("CUDA0", True), ("CPU", False)):
        own = [hunk for hunk in in_kernels if hunk.in_cuda == in_cuda]
        if names := edits.operators(ggml_h.decode("latin-1"), own):
            operators[device] = tuple(names)
    return AffectedParts(
        files=tuple(git.changes(reference.record.tree, built.record.tree)),
        architectures=tuple(edits.architectures(git, built.record.tree, hunks)),
        multi_token_prediction=any("mtp" in hunk.function.lower() for hunk in hunks),
        tensor_types={name: hunk.in_cuda for hunk in in_kernels for name in hunk.types()},
        operators=operators,
        shared_host_code=any(hunk.in_shared_host_code for hunk in hunks),
        several_gpus=any(hunk.concerns_several_gpus for hunk in hunks),
    )
