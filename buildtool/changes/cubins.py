"""Reads the machine code of CUDA kernels out of libraries and object files, and finds the kernels that changed."""

import hashlib
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from elftools.elf.elffile import ELFFile

from buildtool.changes import fatbin
from buildtool.changes.change_set import Kernel
from buildtool.changes.kernel_code import KernelCode, read_kernel_code
from buildtool.state import store
from buildtool.system import process

CodeBySymbol = dict[str, list[KernelCode]]
"""Each kernel's code for every arch, and from every unit, by the kernel's symbol."""


def extract_cubins(binaries: Iterable[Path], folder: Path) -> dict[str, Path]:
    """Unpack the cubins of these files into `folder`, and return their paths by their hashes."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {}
    for binary in binaries:
        for cubin in fatbin.read_cubins(binary):
            sha256 = hashlib.sha256(cubin.content).hexdigest()
            paths[sha256] = folder / f"{sha256}.sm_{cubin.sm}.cubin"
            paths[sha256].write_bytes(cubin.content)
    return paths


def arch_of_cubin(cubin: Path) -> int:
    """Return the arch of a file that `extract_cubins` wrote, such as 86."""
    return int(re.findall(r"sm_(\d+)", cubin.name)[-1])


def read_kernels(cubins: Mapping[str, Path], *, unless_in: Collection[str] = ()) -> CodeBySymbol:
    """Return the kernels of the cubins, except those of any cubin whose hash is in `unless_in`."""
    kernels: CodeBySymbol = defaultdict(list)
    for sha256, path in cubins.items():
        if sha256 in unless_in:
            continue
        with path.open("rb") as file:
            for symbol, code in read_kernel_code(ELFFile(file), arch_of_cubin(path)).items():
                kernels[symbol].append(code)
    return dict(kernels)


def changed_symbols(
    old: CodeBySymbol, new: CodeBySymbol, moved: Collection[tuple[int, int]] = ()
) -> set[str]:
    """Return the symbols whose code is new. `moved` has the old and the new value of each __LINE__ that moved."""

    def has_code_of(new_symbol: str, old_symbol: str) -> bool:
        for new_code in new[new_symbol]:
            if not any(_is_same_code(old_code, new_code, moved) for old_code in old.get(old_symbol, ())):
                return False
        return True

    symbols = {symbol for symbol in new if not has_code_of(symbol, symbol)}
    # A template that gains a parameter gives new symbols to instances whose code stays the same.
    successors_by_symbol = _instances_with_more_arguments(old.keys() - new.keys(), new.keys() - old.keys())
    for old_symbol, successors in successors_by_symbol.items():
        unchanged = [symbol for symbol in successors if has_code_of(symbol, old_symbol)]
        # Of several, all but one would serve a case that the old kernel did not.
        if len(unchanged) == 1:
            symbols.discard(unchanged[0])
    return symbols


def changed_symbols_by_arch(
    old: CodeBySymbol, new: CodeBySymbol, moved: Collection[tuple[int, int]] = ()
) -> dict[int, set[str]]:
    """Return the symbols whose code is new, for each arch that `new` has. `moved` is as for `changed_symbols`."""
    sms: set[int] = set()
    for codes in new.values():
        sms.update(code.sm for code in codes)
    return {sm: changed_symbols(_only_for_arch(old, sm), _only_for_arch(new, sm), moved) for sm in sms}


def _only_for_arch(kernels: CodeBySymbol, sm: int) -> CodeBySymbol:
    kernels_for_arch = {}
    for symbol, codes in kernels.items():
        codes_for_arch = [code for code in codes if code.sm == sm]
        if codes_for_arch:
            kernels_for_arch[symbol] = codes_for_arch
    return kernels_for_arch


def with_changed_arches(
    kernels: Iterable[Kernel], by_arch: Mapping[int, Collection[str]]
) -> tuple[Kernel, ...]:
    """Return the kernels, each with the arches for which `by_arch` lists its symbol as changed."""
    completed = []
    for kernel in kernels:
        sms = tuple(sm for sm in sorted(by_arch) if kernel.symbol in by_arch[sm])
        completed.append(replace(kernel, sms=sms))
    return tuple(completed)


def _instances_with_more_arguments(removed: Collection[str], added: Collection[str]) -> dict[str, list[str]]:
    """Return, for each removed instance of a template, the added instances that have its arguments and then more."""
    if not (removed and added):
        return {}
    added_kernels = demangle_kernels(added)
    successors_by_symbol = {}
    for old_kernel in demangle_kernels(removed):
        if old_kernel.name.endswith(">"):
            prefix = f"{old_kernel.name.removesuffix('>')}, "
            successors = [kernel.symbol for kernel in added_kernels if kernel.name.startswith(prefix)]
            successors_by_symbol[old_kernel.symbol] = successors
    return successors_by_symbol


def demangle_kernels(symbols: Iterable[str]) -> list[Kernel]:
    """Return a kernel for each symbol, with the readable name that binutils' c++filt gives, if that is installed."""
    sorted_symbols = sorted(symbols)
    names = sorted_symbols
    if sorted_symbols and shutil.which("c++filt"):
        with store.scratch_folder("symbols") as scratch:
            (scratch / "symbols").write_text("\n".join(sorted_symbols))
            result = process.run_captured(["c++filt", "--no-params", "@symbols"], cwd=scratch)
        if result.ok:
            names = result.output.splitlines()
    return [Kernel(symbol, name, None) for symbol, name in zip(sorted_symbols, names, strict=True)]


def _is_same_code(old: KernelCode, new: KernelCode, moved: Collection[tuple[int, int]]) -> bool:
    """Return whether two kernels are equal, or differ only in line numbers that they print and that have moved."""
    if old == new:
        return True
    if (
        not new.can_print
        or old.data_digest != new.data_digest
        or len(old.instructions) != len(new.instructions)
    ):
        return False
    old_words = np.frombuffer(old.instructions, "<u4")
    new_words = np.frombuffer(new.instructions, "<u4")
    differing_indexes = np.flatnonzero(old_words != new_words)
    return all((int(old_words[index]), int(new_words[index])) in moved for index in differing_indexes)
