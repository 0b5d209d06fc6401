"""Finds the CUDA kernels that each patch changes in one unit."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations, pairwise

from buildtool.changes import cubins, preprocessed
from buildtool.changes.change_set import Kernel
from buildtool.changes.compile_commands import CompileUnit
from buildtool.changes.cubins import CodeBySymbol
from buildtool.changes.preprocessed import PreprocessedUnit
from buildtool.changes.stages import SeriesStages, UnitFinding
from buildtool.state import store

# For each arch, this has the unit's text before each patch that touches it, and then its final text.
_TextsByArch = Sequence[Sequence[PreprocessedUnit | None]]


def find_kernel_changes(
    stages: SeriesStages, unit: CompileUnit, old_code: CodeBySymbol, old_cubin_hashes: Collection[str]
) -> list[UnitFinding]:
    """Return a finding for each patch that changes kernels of a unit, given the unpatched build's kernels."""
    with store.scratch_folder("cubins") as folder:
        new_cubins = cubins.extract_cubins([stages.workspace.build / unit.output], folder)
        new_code = cubins.read_kernels(new_cubins, unless_in=old_cubin_hashes)
    if not cubins.changed_symbols(old_code, new_code):
        return []

    # Some kernels may differ only in the line numbers that they print.
    texts_by_arch = [stages.preprocess_versions(unit, sm) for sm in unit.cuda_arches]
    moved_lines = _moved_line_numbers(texts_by_arch)
    symbols = cubins.changed_symbols(old_code, new_code, moved_lines)

    suspects = _patches_that_may_change_kernels(
        stages, unit, texts_by_arch, has_new_symbols=bool(symbols - old_code.keys())
    )
    symbols_by_patch = {suspects[0]: symbols}
    if symbols and len(suspects) > 1:
        # Only compiling the unit between the suspects can tell which of them changes each kernel.
        code_between = [stages.compile_kernels(unit, stage) for stage in suspects[1:]]
        for patch, (before, after) in zip(
            suspects, pairwise([old_code, *code_between, new_code]), strict=True
        ):
            symbols_by_patch[patch] = symbols & cubins.changed_symbols(before, after, moved_lines)
        unclaimed_symbols = symbols.difference(*symbols_by_patch.values())
        symbols_by_patch[suspects[-1]] |= unclaimed_symbols

    symbols_by_arch = cubins.changed_symbols_by_arch(old_code, new_code, moved_lines)
    final_text = texts_by_arch[0][-1]
    assert final_text is not None
    findings = []
    for patch, patch_symbols in symbols_by_patch.items():
        kernels = [
            replace(kernel, file=_defining_file(kernel, unit, final_text))
            for kernel in cubins.demangle_kernels(patch_symbols)
        ]
        if kernels:
            findings.append(
                UnitFinding(patch, unit, kernels=cubins.with_changed_arches(kernels, symbols_by_arch))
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
    if stages.unit_at(unit, 0).options != unit.options:
        patches.update(stages.configuring_patches)
    # Host code, too, can ask for another instance of a template.
    if not patches or has_new_symbols:
        patches.update(stages.patches_touching(unit))
    return sorted(patches)


def _defining_file(kernel: Kernel, unit: CompileUnit, text: PreprocessedUnit) -> str:
    """Return the file that defines a kernel, or else the unit's own. It is the same for all instances of a template."""
    qualified_name = kernel.name.partition("<")[0]
    name = qualified_name.rpartition(":")[2].encode()
    definition = re.compile(rb"__attribute__\(\(global\)\)[^;{]*\b%s\s*\([^;{]*\{" % re.escape(name))
    for path, code in text.files.items():
        if name in code and definition.search(code):
            return path
    return unit.source
