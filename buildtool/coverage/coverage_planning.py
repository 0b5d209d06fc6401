"""Making the coverage plan: the side build for a series, and the counters that show each change running."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from buildtool import events
from buildtool.changes import cubins, series_builds, uncompiled
from buildtool.changes.build_diff import BuildDiff
from buildtool.changes.change_set import (
    ChangedLine,
    ChangedToken,
    ChangeSet,
    CounterRequirement,
    CoverageCondition,
    CoveragePlan,
    LineProbe,
    PatchChanges,
    PatchCoveragePlan,
)
from buildtool.changes.compile_commands import CompileFailure, UnitCompiler
from buildtool.changes.series_builds import SeriesBuilds
from buildtool.coverage import counters, instrumented_build
from buildtool.coverage.counters import CountedLines
from buildtool.source.gitstore import GitStore
from buildtool.state import integrity, store

_ALL_CHANGES = "all changes"  # stands for the patches of a binary from elsewhere
# Only programs that train a model call these functions.
_TRAINING_FUNCTIONS = frozenset(
    {
        "llama_opt_init",
        "llama_opt_epoch",
        "llama_context::opt_init",
        "llama_context::opt_epoch",
        "llama_context::opt_epoch_iter",
    }
)
_TRAINING_NAMES = "opt_(init|epoch)"
_SERVER_FOLDERS = ("common", "tools/mtmd", "tools/server")


def plan_for_series(builds: SeriesBuilds, before_storing: Callable[[], None] = lambda: None) -> CoveragePlan:
    """Return the coverage plan of a series. It is made once, and kept in the folder of the patched build.

    `before_storing` raises if the plan must not be kept, as when the compilers that made it were killed.
    """
    code_version = series_builds.package_digest(Path(__file__).parent)
    folder = builds.folder / store.digest_json([code_version, builds.key()])[:16]
    with store.named_lock(f"reach-{builds.patched.key}", "the side build"):
        stored_plan = series_builds.load_stored_value(CoveragePlan, folder / "plan.json")
        if stored_plan and integrity.is_intact(folder) and _has_its_files(stored_plan):
            return stored_plan
        with store.scratch_folder("side-build") as scratch:
            staging_folder = scratch / "entry"
            staging_folder.mkdir()
            plan = _make_plan(builds, staging_folder, folder)
            before_storing()
            # A plan in which something could not be counted is not kept, so that the next run tries again.
            if not any(change.unknown for change in plan.changes):
                (staging_folder / "plan.json").write_bytes(TypeAdapter(CoveragePlan).dump_json(plan))
                integrity.move_into_store(staging_folder, folder)
    return plan


def plan_for_binaries(reference: Sequence[Path], candidate: Sequence[Path]) -> CoveragePlan:
    """Return the plan of a binary from elsewhere, given the program and the libraries of each side."""
    if set(map(store.cached_sha256, reference)) == set(map(store.cached_sha256, candidate)):
        return CoveragePlan((PatchCoveragePlan(_ALL_CHANGES),))
    with store.scratch_folder("cubins") as scratch:
        reference_cubins = cubins.extract_cubins(reference, scratch / "old")
        candidate_cubins = cubins.extract_cubins(candidate, scratch / "new")
        changed_by_arch = cubins.changed_symbols_by_arch(
            cubins.read_kernels(reference_cubins),
            cubins.read_kernels(candidate_cubins, unless_in=reference_cubins),
        )
    changed_symbols = set[str]().union(*changed_by_arch.values())
    kernels = cubins.with_changed_arches(cubins.demangle_kernels(changed_symbols), changed_by_arch)
    sms = tuple({cubins.arch_of_cubin(path) for path in candidate_cubins.values()})
    return CoveragePlan(
        (PatchCoveragePlan(_ALL_CHANGES, kernels=kernels, unknown="it was built elsewhere"),), sms=sms
    )


def _has_its_files(plan: CoveragePlan) -> bool:
    """Return whether the gcov and the programs that a stored plan names are still there."""
    if plan.side_build is None or plan.gcov is None:
        return True
    if not (plan.gcov.exists() and plan.side_build.is_dir()):
        return False
    return all(path.exists() for path in plan.side_build.iterdir())


def _make_plan(builds: SeriesBuilds, staging_folder: Path, folder: Path) -> CoveragePlan:
    """Make the side build in `staging_folder`, and return the plan that holds once that is moved to `folder`."""
    change_set = builds.find_change_set()
    branches = uncompiled.find_changed_branches(builds.git, builds.patched.read_tree_inputs(), builds.stages)
    if not branches and not any(patch.units for patch in change_set.patches):
        changes = [
            PatchCoveragePlan(patch.patch, uncompiled=patch.uncompiled) for patch in change_set.patches
        ]
        return CoveragePlan(tuple(changes))
    gcov = counters.find_gcov(builds.stages[-1].toolchain.host.cxx.path)
    with builds.open_build_diff() as survey:
        change_set = _without_moved_units(survey, change_set)
        counted_lines, why_uncounted = _make_side_build(survey, change_set, gcov, staging_folder)
        uncompiled_branches = uncompiled.find_uncompiled_branches(survey, branches)
        can_train = _can_server_train(builds.git, builds.trees[0], builds.trees[-1])
        changes = []
        for patch_index, patch in enumerate(change_set.patches):
            uncompiled_files = set(patch.uncompiled)
            uncompiled_files.update(
                branch.file for branch in uncompiled_branches if branch.patch == patch_index
            )
            change = _plan_patch(survey, patch_index, patch, counted_lines, why_uncounted)
            if not can_train:
                change = _without_training(change)
            changes.append(replace(change, uncompiled=tuple(sorted(uncompiled_files))))
    plan = CoveragePlan(tuple(changes), sms=builds.patched.record.sms)
    if not counted_lines:
        return plan
    return replace(plan, side_build=folder / "bin", gcov=gcov)


def _can_server_train(git: GitStore, unpatched_tree: str, patched_tree: str) -> bool:
    """Return whether the server's code names a function for training, or a patch changes a line that names one."""
    if git.grep(patched_tree, _TRAINING_NAMES, *_SERVER_FOLDERS):
        return True
    return git.grep(patched_tree, _TRAINING_NAMES) != git.grep(unpatched_tree, _TRAINING_NAMES)


def _without_training(change: PatchCoveragePlan) -> PatchCoveragePlan:
    """Leave out a patch's lines in the functions for training, unless it changes no other line."""
    served_places = tuple(place for place in change.places if place.function not in _TRAINING_FUNCTIONS)
    return replace(change, places=served_places) if served_places else change


def _without_moved_units(survey: BuildDiff, change_set: ChangeSet) -> ChangeSet:
    """Leave out the units whose statements were rewritten and still compile to the same instructions."""
    doubtful_outputs: set[str] = set()
    for patch in change_set.patches:
        doubtful_outputs.update(unit.output for unit in patch.units if unit.may_have_only_moved)
    moved_outputs = {
        output for output in doubtful_outputs if survey.has_only_moved(survey.unit_for_object(output))
    }
    patches = []
    for patch in change_set.patches:
        changed_units = tuple(unit for unit in patch.units if unit.output not in moved_outputs)
        patches.append(replace(patch, units=changed_units))
    return ChangeSet(tuple(patches))


def _make_side_build(
    survey: BuildDiff, change_set: ChangeSet, gcov: Path | None, folder: Path
) -> tuple[CountedLines, str | None]:
    """Make the side build in `folder`. Return the lines that have counters, or none and the reason."""
    counted_units = set()
    for patch in change_set.patches:
        for unit in patch.units:
            if any(token.probes for token in unit.sites):
                counted_units.add(survey.unit_for_object(unit.output))
    if not counted_units:
        return {}, None
    if gcov is None:
        return {}, "the compiler has no gcov (gcc 9 or newer has)"
    compiler = UnitCompiler(survey.workspace, survey.workspace.root)
    try:
        instrumented_build.build_with_counters(
            compiler, survey.new.built, counted_units, survey.new.commands.links, folder, survey.jobs
        )
        # With no counts to read, gcov lists the lines that have counters.
        with store.scratch_folder("counts") as no_counts:
            return counters.read_counted_lines(gcov, folder, no_counts), None
    except CompileFailure as failure:
        events.warn(failure.message)
        return {}, "the side build that counts lines failed"


def _plan_patch(
    survey: BuildDiff,
    patch_index: int,
    patch: PatchChanges,
    counted_lines: CountedLines,
    why_uncounted: str | None,
) -> PatchCoveragePlan:
    """Return one patch's changed lines, each with the conditions on the counters that show it running."""
    # The launch of a kernel is a use of the constants that it names, so no host statement has to use them too.
    kernel_files = {kernel.file for kernel in patch.kernels}
    tokens = [
        token
        for token in patch.sites
        if not (token.function is None and token.device and token.file in kernel_files)
    ]
    if not any(token.probes for token in tokens):
        # The patch needs no counters, so it doesn't matter that there are none.
        why_uncounted = None
    changed_lines = _find_changed_lines(tokens, counted_lines, keep_probed=bool(why_uncounted))
    if not why_uncounted and not patch.kernels and not any(line.witnesses for line in changed_lines):
        changed_lines = _find_uncountable_lines(survey, patch_index, patch)
    return PatchCoveragePlan(patch.patch, tuple(changed_lines), patch.kernels, why_uncounted)


def _find_changed_lines(
    tokens: Iterable[ChangedToken], counted_lines: CountedLines, *, keep_probed: bool
) -> list[ChangedLine]:
    """Turn changed tokens into changed lines, leaving out the tokens that the compiler made no code for.

    With `keep_probed`, a token that has a probe is kept even without a counter.
    """
    counted_lines_by_file = defaultdict(list)
    for file, line in sorted(counted_lines):
        counted_lines_by_file[file].append(line)

    changed_lines = set()
    # What a declaration is used for differs from unit to unit, and any of those uses counts.
    conditions_by_declaration: dict[tuple[str, int], set[CoverageCondition]] = defaultdict(set)
    for token in tokens:
        conditions: set[CoverageCondition] = set()
        for probe in token.probes:
            conditions.update(_conditions_for_probe(probe, counted_lines_by_file))
        if not (conditions or token.required or (keep_probed and token.probes)):
            continue
        if token.function is None:
            conditions_by_declaration[token.file, token.line] |= conditions
        else:
            changed_lines.add(ChangedLine(token.file, token.line, token.function, frozenset(conditions)))
    changed_lines |= {
        ChangedLine(file, line, None, frozenset(conditions))
        for (file, line), conditions in conditions_by_declaration.items()
    }
    return sorted(changed_lines, key=lambda changed_line: (changed_line.file, changed_line.line))


def _conditions_for_probe(
    probe: LineProbe, counted_lines_by_file: Mapping[str, list[int]]
) -> list[CoverageCondition]:
    """Return the coverage conditions of which any one shows that a probe ran.

    They are about the probe's own line if that has a counter, and else about the lines of its statement.
    A probe of branches always takes the whole statement.
    """
    counted_in_file = counted_lines_by_file.get(probe.file, [])
    if probe.line and probe.line in counted_in_file and probe.need is not CounterRequirement.BRANCHES:
        return [CoverageCondition(probe.file, (probe.line,), probe.need)]
    first_line, last_line = probe.statement
    counted_in_statement = tuple(line for line in counted_in_file if first_line <= line <= last_line)
    if not counted_in_statement:
        return []
    if probe.need is CounterRequirement.LINE:
        return [CoverageCondition(probe.file, (line,), probe.need) for line in counted_in_statement]
    return [CoverageCondition(probe.file, counted_in_statement, probe.need)]


def _find_uncountable_lines(survey: BuildDiff, patch_index: int, patch: PatchChanges) -> list[ChangedLine]:
    """Return the changed lines of a patch that no run can show, or none if the patch changes no machine code."""
    for unit in patch.units:
        host_lines = {
            (token.file, token.line, token.function or "") for token in unit.sites if not token.device
        }
        if host_lines and not survey.leaves_code_alone(patch_index, survey.unit_for_object(unit.output)):
            return [ChangedLine(file, line, function or None) for file, line, function in sorted(host_lines)]
    return []
