"""Reading the machine code of CUDA kernels out of libraries and objects, and comparing it."""

import hashlib
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import SymbolTableSection

from buildtool import process, store
from buildtool.changes import fatbin
from buildtool.changes.change_set import Kernel

_PRIVATE = re.compile(r"(\d+)(_GLOBAL__N_|_INTERNAL_)")  # names that nvcc makes from a file's path
_LAUNCH_BOUNDS = re.compile(rb"\x04\x05\x0c\x00.{12}", re.DOTALL)  # the attribute EIATTR_MAX_THREADS
_REPORTERS = ("vprintf", "__assertfail")
# From arch 70 on an instruction has 128 bits. Where some fields of its low half start:
_FORM, _DESTINATION, _SOURCE, _IMMEDIATE, _OFFSET, _BANK = 9, 16, 24, 32, 38, 54
_CONSTANT_FORMS, _IMMEDIATE_FORMS = (3, 5), (2, 4)
_LOAD, _UNIFORM_LOAD = 0xB82, 0x7AC  # LDC, and LDCU, whose offset starts one bit lower
_ZERO = 0xFF  # the register that reads as 0
_USER_BANK, _ADDRESS_BANK = 3, 4
_FIRST_KNOWN_SM = 70


@dataclass(frozen=True)
class Code:
    """A kernel for one arch."""

    sm: int
    instructions: bytes
    data: str  # the hash of the constants and tables that it reads, its shared memory and launch bounds
    reports: bool  # it can print, so it may hold line numbers


Kernels = dict[str, list[Code]]


def extract(binaries: Iterable[Path], folder: Path) -> dict[str, Path]:
    """Unpack the cubins of these files into `folder`, and return them by their hashes."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {}
    for binary in binaries:
        for cubin in fatbin.read_cubins(binary):
            sha256 = hashlib.sha256(cubin.content).hexdigest()
            paths[sha256] = folder / f"{sha256}.sm_{cubin.sm}.cubin"
            paths[sha256].write_bytes(cubin.content)
    return paths


def read(cubins: Mapping[str, Path], *, unless_in: Collection[str] = ()) -> Kernels:
    """Return the kernels of the cubins, by symbol, but for the cubins with a hash in `unless_in`."""
    kernels: Kernels = defaultdict(list)
    for sha256, path in cubins.items():
        if sha256 not in unless_in:
            with path.open("rb") as file:
                for symbol, code in _read_cubin(ELFFile(file), arch_of(path)).items():
                    kernels[symbol].append(code)
    return dict(kernels)


def changed(old: Kernels, new: Kernels, moved: Collection[tuple[int, int]] = ()) -> set[str]:
    """Return the symbols whose code is new. `moved` has the old and new values of each __LINE__."""

    def is_as_before(symbol: str, earlier: str) -> bool:
        return all(any(_same(before, code, moved) for before in old.get(earlier, ())) for code in new[symbol])

    found = {symbol for symbol in new if not is_as_before(symbol, symbol)}
    for earlier, heirs in _with_more_arguments(old.keys() - new.keys(), new.keys() - old.keys()).items():
        same = [symbol for symbol in heirs if is_as_before(symbol, earlier)]
        if len(same) == 1:  # of several, all but one now serve a case that the old kernel did not
            found.discard(same[0])
    return found


def changed_by_arch(
    old: Kernels, new: Kernels, moved: Collection[tuple[int, int]] = ()
) -> dict[int, set[str]]:
    """Return the symbols whose code is new, for each arch that `new` has."""

    def only(kernels: Kernels, sm: int) -> Kernels:
        found = {symbol: [code for code in codes if code.sm == sm] for symbol, codes in kernels.items()}
        return {symbol: codes for symbol, codes in found.items() if codes}

    sms = {code.sm for codes in new.values() for code in codes}
    return {sm: changed(only(old, sm), only(new, sm), moved) for sm in sms}


def with_arches(kernels: Iterable[Kernel], by_arch: Mapping[int, Collection[str]]) -> tuple[Kernel, ...]:
    """Return the kernels, each with the arches for which it changed."""
    return tuple(
        replace(kernel, sms=tuple(sm for sm in sorted(by_arch) if kernel.symbol in by_arch[sm]))
        for kernel in kernels
    )


def _with_more_arguments(gone: Collection[str], added: Collection[str]) -> dict[str, list[str]]:
    """For each instance of a template that is gone, the new ones that have its arguments and then more."""
    if not (gone and added):
        return {}
    heirs = named(added)
    return {
        kernel.symbol: [heir.symbol for heir in heirs if heir.name.startswith(f"{kernel.name[:-1]}, ")]
        for kernel in named(gone)
        if kernel.name.endswith(">")
    }


def plain_symbol(symbol: str) -> str:
    """Return the symbol without the parts that depend on where it was compiled."""
    if match := _PRIVATE.search(symbol):
        digits = match[1]
        lengths = [int(digits[at:]) for at in range(len(digits))]  # the digits may follow another name's
        length = next(n for n in lengths if match.start(2) + n <= len(symbol))
        start = match.start(2) - len(str(length))
        return f"{symbol[:start]}4anon{plain_symbol(symbol[match.start(2) + length :])}"
    return symbol


def named(symbols: Iterable[str]) -> list[Kernel]:
    """Return these kernels with readable names, which binutils' c++filt gives."""
    ordered = sorted(symbols)
    names = list(ordered)
    if ordered and shutil.which("c++filt"):
        with store.scratch("symbols") as work:
            (work / "symbols").write_text("\n".join(ordered))
            result = process.capture(["c++filt", "--no-params", "@symbols"], cwd=work)
        if result.ok:
            names = result.output.splitlines()
    return [Kernel(symbol, name, None) for symbol, name in zip(ordered, names, strict=True)]


def _same(old: Code, new: Code, moved: Collection[tuple[int, int]]) -> bool:
    if old == new:
        return True
    if not new.reports or old.data != new.data or len(old.instructions) != len(new.instructions):
        return False
    before, after = (np.frombuffer(code.instructions, "<u4") for code in (old, new))
    return all((int(before[at]), int(after[at])) in moved for at in np.flatnonzero(before != after))


def arch_of(cubin: Path) -> int:
    return int(re.findall(r"sm_(\d+)", cubin.name)[-1])


def _read_cubin(elf: ELFFile, sm: int) -> dict[str, Code]:
    sections = list(elf.iter_sections())
    by_name = {section.name: section for section in sections}
    index_by_name = {section.name: index for index, section in enumerate(sections)}
    table = by_name.get(".symtab")
    symbols = list(table.iter_symbols()) if isinstance(table, SymbolTableSection) else []

    def content(index: int) -> bytes:
        symbol = symbols[index]
        where = symbol["st_shndx"]
        if not isinstance(where, int) or sections[where]["sh_type"] == "SHT_NOBITS":
            return plain_symbol(symbol.name).encode()
        return bytes(sections[where].data()[symbol["st_value"] :][: symbol["st_size"]])

    def targets(name: str) -> dict[int, bytes]:
        """What each relocated offset of a section points at, outside that section.

        CUDA 12.0 relocates the return address of a call, which points into the caller's own instructions.
        """
        lists = (by_name.get(f".{kind}{name}") for kind in ("rel", "rela"))
        entries = [
            e for found in lists if isinstance(found, RelocationSection) for e in found.iter_relocations()
        ]
        own_index = index_by_name.get(name)
        outward = [entry for entry in entries if symbols[entry["r_info_sym"]]["st_shndx"] != own_index]
        return {entry["r_offset"]: content(entry["r_info_sym"]) for entry in outward}

    def data(name: str) -> bytes:
        return bytes(by_name[name].data()) if name in by_name else b""

    addresses, user = targets(".nv.constant4"), data(".nv.constant3")
    found = {}
    for symbol in symbols:
        text = f".text.{symbol.name}"
        if symbol["st_info"]["type"] != "STT_FUNC" or text not in by_name:
            continue
        if sm >= _FIRST_KNOWN_SM:
            instructions, used = _without_addresses(data(text), addresses, user)
        else:
            instructions, used = data(text), [*addresses.values(), user]
        used += [*targets(text).values(), data(f".nv.constant2.{symbol.name}")]
        shared = by_name.get(f".nv.shared.{symbol.name}")
        used += [
            b"%d" % (shared["sh_size"] if shared else 0),
            *_LAUNCH_BOUNDS.findall(data(f".nv.info.{symbol.name}")),
        ]
        digest = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in used)).hexdigest()
        reports = any(name.encode() in used for name in _REPORTERS)
        found[plain_symbol(symbol.name)] = Code(sm, instructions, digest, reports)
    return found


def _without_addresses(text: bytes, addresses: Mapping[int, bytes], user: bytes) -> tuple[bytes, list[bytes]]:
    """Return the instructions with their offsets into the table of addresses cleared, and the data read.

    Another kernel's new table or string moves those offsets, and a changed table moves nothing.
    """
    words = np.frombuffer(text, "<u8").copy()
    low = words[::2].copy()
    form, destination, bank = (
        (low >> np.uint64(start)) & np.uint64(mask)
        for start, mask in ((_FORM, 7), (_DESTINATION, 0xFF), (_BANK, 31))
    )
    constant, immediate = np.isin(form, _CONSTANT_FORMS), np.isin(form, _IMMEDIATE_FORMS)
    used = [user] if np.any(constant & (bank == _USER_BANK)) else []
    for at in np.flatnonzero(constant & (bank == _ADDRESS_BANK)):
        word = int(low[at])
        shift = _OFFSET - (word & 0xFFF == _UNIFORM_LOAD)
        slot = (word & (1 << _BANK) - 1) >> shift & ~7
        index = word >> _SOURCE & 0xFF
        if word & 0xFFF == _LOAD and index != _ZERO:  # a call: an earlier move put the offset in a register
            moves = np.flatnonzero(immediate[:at] & (destination[:at] == index))
            at = moves[-1] if moves.size else at
            word = int(low[at])
            slot, shift = word >> _IMMEDIATE, _IMMEDIATE
        if slot in addresses:
            used.append(addresses[slot])
            words[2 * at] = word ^ slot << shift
    return words.tobytes(), used
