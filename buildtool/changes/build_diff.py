"""Compares a patched build with the unpatched build, unit by unit."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from buildtool.builder.workspace import Workspace
from buildtool.changes import cubins, host_changes, kernel_changes
from buildtool.changes.change_set import ChangedToken
from buildtool.changes.compile_commands import BuildCommands, CompileUnit, UnitCompiler
from buildtool.changes.stages import BuildWithCommands, CompilerPass, SeriesStages, UnitFinding
from buildtool.source.gitstore import GitStore

_UNITS_PER_BATCH = 32  # their preprocessed text is in memory at once


class BuildDiff:
    """Finds what each patch of a series changes between the unpatched build `old` and the patched build `new`."""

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
        """`trees` has the unpatched tree, and then the tree after each patch.

        The workspace holds the last tree, compiled, and `scratch` is an empty folder.
        """
        self.old = old
        self.new = new
        self.workspace = workspace
        self.jobs = jobs
        self._scratch = scratch
        self._stages = SeriesStages(git, trees, old, new, workspace, scratch, jobs)
        self._new_units = {unit.output: unit for unit in new.commands.units}

    def find_unit_changes(self) -> list[UnitFinding]:
        """Return what each patch changes in each unit."""
        changed_units = [unit for unit in self.new.commands.units if self._has_other_object_file(unit)]
        findings = [*self._find_removed_units(), *self._find_changed_link_flags()]
        old_cubins: dict[str, Path] = {}
        old_kernels: cubins.CodeBySymbol = {}
        if any(unit.is_cuda for unit in changed_units):
            old_binaries = [self.old.built.bin_dir / name for name in self.old.built.files]
            old_cubins = cubins.extract_cubins(old_binaries, self._scratch / "old")
            old_kernels = cubins.read_kernels(old_cubins)
        for start in range(0, len(changed_units), _UNITS_PER_BATCH):
            batch = changed_units[start : start + _UNITS_PER_BATCH]
            texts_by_pass = self._stages.preprocess([CompilerPass(unit) for unit in batch])
            for host_pass, texts in texts_by_pass.items():
                findings += host_changes.find_host_changes(self._stages, host_pass.unit, texts)
            cuda_units = [unit for unit in batch if unit.is_cuda]
            findings += kernel_changes.find_kernel_changes(self._stages, cuda_units, old_kernels, old_cubins)
        return findings

    def unit_for_object(self, output: str) -> CompileUnit:
        """Return the unit that makes an object file, in the patched build or else in the unpatched build."""
        if output in self._new_units:
            return self._new_units[output]
        return self._stages.old_units[output]

    def compiler_with_edits(self, edits: Mapping[str, bytes]) -> UnitCompiler:
        """Return a compiler for a copy of the patched tree in which some files are replaced."""
        return self._stages.compiler_with_edits(edits)

    def has_only_moved(self, unit: CompileUnit) -> bool:
        """Return whether a unit compiles to the same object file with and without the series, line numbers aside."""
        return self._stages.has_same_object_code(unit, 0, self._stages.last_stage)

    def leaves_code_alone(self, patch: int, unit: CompileUnit) -> bool:
        """Return whether a unit compiles to the same object file before and after a patch, line numbers aside."""
        if patch in self._stages.configuring_patches:
            return False
        return self._stages.has_same_object_code(unit, patch, patch + 1)

    def _has_other_object_file(self, unit: CompileUnit) -> bool:
        old_unit = self._stages.old_units.get(unit.output)
        return old_unit is None or old_unit.sha256 != unit.sha256

    def _find_removed_units(self) -> list[UnitFinding]:
        """Return findings for the units that are no longer built. No counter can show such a change."""
        findings = []
        for unit in self.old.commands.units:
            if unit.output in self._new_units:
                continue
            editing_patches = [
                patch for patch, edits in enumerate(self._stages.edits_by_patch) if unit.source in edits
            ]
            # The last patch to edit the file deleted it. If no patch did, the configuration leaves it out.
            causes = editing_patches[-1:] if editing_patches else self._stages.configuring_patches
            sites = frozenset([ChangedToken(unit.source, 1)])
            findings += [UnitFinding(patch, unit, sites) for patch in causes]
        return findings

    def _find_changed_link_flags(self) -> list[UnitFinding]:
        """Return a finding for each patch of the configuration, if a link has other flags. No counter shows those."""
        if _link_flags(self.old.commands) == _link_flags(self.new.commands):
            return []
        findings = []
        for patch in self._stages.configuring_patches:
            edited_inputs = self._stages.edits_by_patch[patch].keys() & self.new.built.read_tree_inputs()
            sites = frozenset([ChangedToken(min(edited_inputs), 1)])
            # A finding needs a unit, and a link has none, so the first stands in.
            findings.append(UnitFinding(patch, self.new.commands.units[0], sites))
        return findings


def _link_flags(commands: BuildCommands) -> dict[str, list[str]]:
    """Return the words of each link command apart from its object files, by the file that it makes."""
    flags_by_output = {}
    for link in commands.links:
        flags_by_output[link.output] = [word for word in link.command.split() if not word.endswith(".o")]
    return flags_by_output
