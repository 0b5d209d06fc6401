"""Preprocesses and compiles a build's units as they were at any stage of a series.

A stage is a number of patches: stage 0 is the unpatched tree, and the last stage has them all. So the patch at
index N leads from stage N to stage N + 1.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from buildtool.builder.build_store import StoredBuild
from buildtool.builder.workspace import Workspace
from buildtool.changes import attribution, cubins
from buildtool.changes.attribution import UnitVersion
from buildtool.changes.change_set import ChangedToken, Kernel
from buildtool.changes.compile_commands import BuildCommands, CompileFailure, CompileUnit, UnitCompiler
from buildtool.changes.preprocessed import PreprocessedUnit
from buildtool.source.gitstore import GitStore
from buildtool.state import store


@dataclass(frozen=True)
class BuildWithCommands:
    """A build with the commands that made it."""

    built: StoredBuild
    commands: BuildCommands


@dataclass(frozen=True)
class UnitFinding:
    """What one patch changes in one unit. Its sites have the line numbers of the compiled tree."""

    patch: int  # its index in the series
    unit: CompileUnit
    sites: frozenset[ChangedToken] = frozenset()
    kernels: tuple[Kernel, ...] = ()
    may_have_only_moved: bool = False  # as in `UnitChange`


class SeriesStages:
    """The trees of all stages of a series, with the means to run the build's commands on each."""

    def __init__(
        self,
        git: GitStore,
        trees: Sequence[str],
        old: BuildWithCommands,
        new: BuildWithCommands,
        workspace: Workspace,
        scratch: Path,
    ) -> None:
        """`trees` has the tree of each stage. The workspace is at the last, and `scratch` is an empty folder."""
        self._git = git
        self._trees = trees
        self._scratch = scratch
        self.workspace = workspace
        self.last_stage = len(trees) - 1
        self.old_units = {unit.output: unit for unit in old.commands.units}
        self.edits_by_patch = [git.changed_paths(before, after) for before, after in pairwise(trees)]

        files_of_new_units = _files_read_by(new.commands)
        self._files_of_all_units = files_of_new_units | _files_read_by(old.commands)
        # These are CMake's files, and the files from which code is generated.
        configuration_files = new.built.read_tree_inputs() - files_of_new_units
        self.configuring_patches = self._patches_that_edit(configuration_files)

    def _patches_that_edit(self, files: set[str] | frozenset[str]) -> list[int]:
        return [patch for patch, edits in enumerate(self.edits_by_patch) if files & edits.keys()]

    def patches_touching(self, unit: CompileUnit) -> list[int]:
        """Return the patches that may have changed a unit. If nothing points to any patch, return them all."""
        old_unit = self.old_units.get(unit.output)
        files = unit.reads
        if old_unit is not None:
            files = files | old_unit.reads
        patches = set(self._patches_that_edit(files))
        if old_unit is None or old_unit.command != unit.command:
            patches.update(self.configuring_patches)
        if not patches:
            return list(range(self.last_stage))
        return sorted(patches)

    def unit_at(self, unit: CompileUnit, stage: int) -> CompileUnit:
        """Return a unit with its unpatched command until a patch changes the configuration, and else as it is."""
        if all(patch >= stage for patch in self.configuring_patches):
            return self.old_units.get(unit.output, unit)
        return unit

    def compiler_with_edits(self, edits: Mapping[str, bytes]) -> UnitCompiler:
        """Return a compiler for a copy of the patched tree in which some files are replaced."""
        return self._compiler_for_tree(self._git.edit_tree(self._trees[-1], edits))

    def _compiler_at(self, stage: int) -> UnitCompiler:
        if self._trees[stage] == self._trees[-1]:
            return UnitCompiler(self.workspace, self.workspace.root)
        return self._compiler_for_tree(self._trees[stage])

    def _compiler_for_tree(self, tree: str) -> UnitCompiler:
        """Return a compiler for a tree. The first call checks out those of its files that a unit may read."""
        root = self._scratch / tree
        if not root.exists():
            root.mkdir()
            self._git.check_out_files(
                tree, self._files_of_all_units.union(*self.edits_by_patch), root / "src"
            )
        return UnitCompiler(self.workspace, root)

    def preprocess_versions(self, unit: CompileUnit, sm: str | None = None) -> list[PreprocessedUnit | None]:
        """Return a unit's text before each patch that touches it, and then its final text.

        The text is the host's, or with `sm` that of the device pass. It is None where an earlier stage fails.
        """
        texts: list[PreprocessedUnit | None] = []
        for stage in self._stages_of(unit):
            try:
                texts.append(self._compiler_at(stage).preprocess(self.unit_at(unit, stage), sm))
            except CompileFailure:
                if stage == self.last_stage:
                    raise
                texts.append(None)
        return texts

    def preprocess_in_parallel(
        self, units: Sequence[CompileUnit], jobs: int
    ) -> dict[CompileUnit, list[PreprocessedUnit | None]]:
        """Return the result of `preprocess_versions` for the host code of each of these units."""
        stages: set[int] = set()
        for unit in units:
            stages.update(self._stages_of(unit))
        # The trees are checked out before the threads start.
        for stage in stages:
            self._compiler_at(stage)
        with ThreadPoolExecutor(jobs) as pool:
            return dict(zip(units, pool.map(self.preprocess_versions, units), strict=True))

    def _stages_of(self, unit: CompileUnit) -> list[int]:
        """Return the stage before each patch that touches a unit, and then the last stage."""
        return [*self.patches_touching(unit), self.last_stage]

    def sites_by_patch(
        self, unit: CompileUnit, texts: Sequence[PreprocessedUnit | None]
    ) -> Mapping[int, set[ChangedToken]]:
        """Return the sites that each patch made in a unit, given the result of `preprocess_versions`."""
        *earlier_texts, final_text = texts
        assert final_text is not None
        versions = [
            UnitVersion(patch, self._trees[patch], text)
            for patch, text in zip(self.patches_touching(unit), earlier_texts, strict=True)
        ]
        return attribution.sites_by_patch(self._git, versions, self._trees[-1], final_text)

    def has_same_object_code(self, unit: CompileUnit, first_stage: int, second_stage: int) -> bool:
        """Return whether a unit compiles at two stages, and to the same object file, line numbers aside."""
        try:
            return self._object_code(unit, first_stage) == self._object_code(unit, second_stage)
        except CompileFailure:
            return False

    def _object_code(self, unit: CompileUnit, stage: int) -> bytes:
        compiler = self._compiler_at(stage)
        object_file = compiler.compile_without_line_numbers(
            self.unit_at(unit, stage), self._scratch / "unit.o"
        )
        return object_file.read_bytes()

    def compile_kernels(self, unit: CompileUnit, stage: int) -> cubins.CodeBySymbol:
        """Return a unit's kernels at a stage. There are none if the unit doesn't compile there."""
        with store.scratch_folder("cubins") as folder:
            try:
                object_file = self._compiler_at(stage).compile(self.unit_at(unit, stage), folder / "unit.o")
            except CompileFailure:
                return {}
            return cubins.read_kernels(cubins.extract_cubins([object_file], folder / "cubins"))


def _files_read_by(commands: BuildCommands) -> set[str]:
    files: set[str] = set()
    for unit in commands.units:
        files |= unit.reads
    return files
