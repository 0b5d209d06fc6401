"""Finds the CUDA kernels that each patch changes in some units."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise

from buildtool.changes import cubins, preprocessed
from buildtool.changes.change_set import Kernel
from buildtool.changes.compile_commands import CompileUnit
from buildtool.changes.cubins import CodeBySymbol
from buildtool.changes.preprocessed import PreprocessedUnit
from buildtool.changes.stages import CompilerPass, SeriesStages, UnitAtStage, UnitFinding, UnitTexts
from buildtool.state import store

_TextsByArch = Sequence[UnitTexts]


@dataclass(frozen=True)
class _ChangedUnit:
    """A unit with kernels that the series changes, before it is known which patch changes which."""

    unit: CompileUnit
    final_text: PreprocessedUnit
    new_code: CodeBySymbol
    symbols: set[str]  # of its changed kernels
    moved_lines: set[tuple[int, int]]
    suspects: list[int]  # the patches that may be the cause, in order

    @property
    def versions_between_suspects(self) -> list[UnitAtStage]:
        """Only compiling these can tell which of several suspects changes each kernel."""
        return [UnitAtStage(self.unit, patch) for patch in self.suspects[1:]]


def find_kernel_changes(
    stages: SeriesStages,
    units: Sequence[CompileUnit],
    old_code: CodeBySymbol,
    old_cubin_hashes: Collection[str],
) -> list[UnitFinding]:
    """Return what each patch changes in the kernels of these units, given the unpatched build's kernels."""
    changed_units = _find_changed_units(stages, units, old_code, old_cubin_hashes)
    code_by_version = stages.compile_kernels(
        [version for changed in changed_units for version in changed.versions_between_suspects]
    )
    findings = []
    for changed in changed_units:
        findings += _describe_changes(changed, old_code, code_by_version)
    return findings


def _find_changed_units(
    stages: SeriesStages,
    units: Sequence[CompileUnit],
    old_code: CodeBySymbol,
    old_cubin_hashes: Collection[str],
) -> list[_ChangedUnit]:
    """Return those of the units that have a changed kernel."""
    new_code_by_unit = {}
    for unit in units:
        with store.scratch_folder("cubins") as folder:
            new_cubins = cubins.extract_cubins([stages.workspace.build / unit.output], folder)
            new_code = cubins.read_kernels(new_cubins, unless_in=old_cubin_hashes)
        if cubins.changed_symbols(old_code, new_code):
            new_code_by_unit[unit] = new_code
    texts_by_pass = stages.preprocess(
        [CompilerPass(unit, sm) for unit in new_code_by_unit for sm in unit.cuda_arches]
    )

    changed_units = []
    for unit, new_code in new_code_by_unit.items():
        texts_by_arch = [texts_by_pass[CompilerPass(unit, sm)] for sm in unit.cuda_arches]
        # Some kernels may differ only in the line numbers that they print.
        moved_lines = _moved_line_numbers(texts_by_arch)
        symbols = cubins.changed_symbols(old_code, new_code, moved_lines)
        if not symbols:
            continue
        suspects = _patches_that_may_change_kernels(
            stages, unit, texts_by_arch, has_new_symbols=bool(symbols - old_code.keys())
        )
        final_text = texts_by_arch[0][-1]
        assert final_text is not None
        changed_units.append(_ChangedUnit(unit, final_text, new_code, symbols, moved_lines, suspects))
    return changed_units


def _describe_changes(
    changed: _ChangedUnit, old_code: CodeBySymbol, code_by_version: Mapping[UnitAtStage, CodeBySymbol]
) -> list[UnitFinding]:
    """Return a finding for each suspect that does change kernels of the unit."""
    code_between = [code_by_version[version] for version in changed.versions_between_suspects]
    code_around_suspects = pairwise([old_code, *code_between, changed.new_code])
    symbols_by_patch = {}
    for patch, (before, after) in zip(changed.suspects, code_around_suspects, strict=True):
        symbols_by_patch[patch] = changed.symbols & cubins.changed_symbols(before, after, changed.moved_lines)
    unclaimed_symbols = changed.symbols.difference(*symbols_by_patch.values())
    symbols_by_patch[changed.suspects[-1]] |= unclaimed_symbols

    symbols_by_arch = cubins.changed_symbols_by_arch(old_code, changed.new_code, changed.moved_lines)
    findings = []
    for patch, symbols in symbols_by_patch.items():
        kernels = [
            replace(kernel, file=_defining_file(kernel, changed.unit, changed.final_text))
            for kernel in cubins.demangle_kernels(symbols)
        ]
        if kernels:
            findings.append(
                UnitFinding(patch, changed.unit, kernels=cubins.with_changed_arches(kernels, symbols_by_arch))
            )
    return findings


def _moved_line_numbers(texts_by_arch: _TextsByArch) -> set[tuple[int, int]]:
    """Return the old and the new number of each use of __LINE__ that moves between any two versions of a unit."""
    moved_lines: set[tuple[int, int]] = set()
    for texts in texts_by_arch:
        for before, after in combinations(texts, 2):
            if before and after:
                moved_lines |= preprocessed.moved_line_numbers(before, after)
    return moved_lines


def _patches_that_may_change_kernels(
    stages: SeriesStages, unit: CompileUnit, texts_by_arch: _TextsByArch, *, has_new_symbols: bool
) -> list[int]:
    """Return, in order, the patches that may be the cause of a unit's changed kernels."""
    patches = set()
    for texts in texts_by_arch:
        for patch, sites in stages.sites_by_patch(unit, texts).items():
            if any(site.device for site in sites):
                patches.add(patch)
    was_left_out = unit.output not in stages.old_units and texts_by_arch[0][0] is not None
    if was_left_out or stages.unit_at(unit, 0).options != unit.options:
        patches.update(stages.configuring_patches)
    # Host code, too, can ask for another instance of a template.
    if not patches or has_new_symbols:
        patches.update(_patches_that_change_text(stages, unit, texts_by_arch))
    # A changed kernel must be put down to some patch, even if nothing points to one.
    return sorted(patches) or stages.patches_touching(unit)


def _patches_that_change_text(
    stages: SeriesStages, unit: CompileUnit, texts_by_arch: _TextsByArch
) -> set[int]:
    """Return the patches after which nvcc reads other text. An edit to a comment or an unused macro leaves none."""
    patches = set()
    for texts in texts_by_arch:
        for patch, (before, after) in zip(stages.patches_touching(unit), pairwise(texts), strict=True):
            if before is None or after is None or before.digest != after.digest:
                patches.add(patch)
    return patches


def _defining_file(kernel: Kernel, unit: CompileUnit, text: PreprocessedUnit) -> str:
    """Return the file that defines a kernel, or else the unit's own. It is the same for all instances of a template."""
    qualified_name = kernel.name.partition("<")[0]
    name = qualified_name.rpartition(":")[2].encode()
    definition = re.compile(rb"__attribute__\(\(global\)\)[^;{]*\b%s\s*\([^;{]*\{" % re.escape(name))
    for path, code in text.files.items():
        if name in code and definition.search(code):
            return path
    return unit.source
