"""Preprocesses and compiles a build's units as they were at any stage of a series.

A stage is a number of patches: stage 0 is the unpatched tree, and the last stage has them all. So the patch at
index N leads from stage N to stage N + 1.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from buildtool.builder.build_store import StoredBuild
from buildtool.builder.workspace import Workspace
from buildtool.changes import attribution, cubins
from buildtool.changes.attribution import UnitVersion
from buildtool.changes.change_set import ChangedToken, Kernel
from buildtool.changes.compile_commands import BuildCommands, CompileFailure, CompileUnit, UnitCompiler
from buildtool.changes.preprocessed import PreprocessedUnit
from buildtool.source.gitstore import GitStore
from buildtool.state import store
from buildtool.system import process

UnitTexts = Sequence[PreprocessedUnit | None]
"""A unit's text before each patch that touches it, and then its final text. It is None at a stage that fails."""


class CompilerPass(NamedTuple):
    """One reading of a unit: by the host's compiler, or with `sm` by nvcc for that arch."""

    unit: CompileUnit
    sm: str | None = None


class UnitAtStage(NamedTuple):
    """A unit as it is after some number of patches."""

    unit: CompileUnit
    stage: int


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
        jobs: int,
    ) -> None:
        """`trees` has the tree of each stage. The workspace is at the last, and `scratch` is an empty folder."""
        self._jobs = jobs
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

    def _check_out(self, stages: Iterable[int]) -> None:
        """Check out the trees of some stages. Threads must not do that, since two may need the same tree."""
        for stage in stages:
            self._compiler_at(stage)

    def preprocess(self, passes: Sequence[CompilerPass]) -> dict[CompilerPass, UnitTexts]:
        """Return the texts that each of these passes reads. Several are preprocessed at once."""
        for compiler_pass in passes:
            self._check_out(self._stages_of(compiler_pass.unit))
        with process.threads_for_children(self._jobs) as pool:
            return dict(zip(passes, pool.map(self._preprocess_versions, passes), strict=True))

    def _preprocess_versions(self, compiler_pass: CompilerPass) -> UnitTexts:
        unit, sm = compiler_pass
        texts: list[PreprocessedUnit | None] = []
        for stage in self._stages_of(unit):
            try:
                texts.append(self._compiler_at(stage).preprocess(self.unit_at(unit, stage), sm))
            except CompileFailure:
                if stage == self.last_stage:
                    raise
                texts.append(None)
        return texts

    def _stages_of(self, unit: CompileUnit) -> list[int]:
        """Return the stage before each patch that touches a unit, and then the last stage."""
        return [*self.patches_touching(unit), self.last_stage]

    def sites_by_patch(self, unit: CompileUnit, texts: UnitTexts) -> Mapping[int, set[ChangedToken]]:
        """Return the sites that each patch made in the texts of a unit."""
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

    def compile_kernels(self, versions: Sequence[UnitAtStage]) -> dict[UnitAtStage, cubins.CodeBySymbol]:
        """Return the kernels of each of these versions, or none if it doesn't compile. Several are compiled at once."""
        self._check_out(version.stage for version in versions)
        with process.threads_for_children(self._jobs) as pool:
            return dict(zip(versions, pool.map(self._compile_version, versions), strict=True))

    def _compile_version(self, version: UnitAtStage) -> cubins.CodeBySymbol:
        unit, stage = version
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
