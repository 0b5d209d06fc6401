"""Reads the kernels of one cubin, in a form that stays the same when only other kernels or the build's path change."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import SymbolTableSection

# nvcc makes such a name from a file's path. The digits before it give its length.
_PATH_DEPENDENT_NAME = re.compile(r"(\d+)(_GLOBAL__N_|_INTERNAL_)")
_LAUNCH_BOUNDS = re.compile(rb"\x04\x05\x0c\x00.{12}", re.DOTALL)  # the attribute EIATTR_MAX_THREADS
_PRINTING_FUNCTIONS = (b"vprintf", b"__assertfail")

# From this arch on an instruction has 128 bits, and the fields below are in its low half.
_FIRST_DECODED_SM = 70
_OPCODE_MASK = 0xFFF
_FORM_SHIFT = 9
_DESTINATION_SHIFT = 16
_SOURCE_SHIFT = 24
_IMMEDIATE_SHIFT = 32
_OFFSET_SHIFT = 38
_BANK_SHIFT = 54
# The form of an instruction says whether it has an operand in a constant bank, or an immediate value.
_CONSTANT_FORMS = (3, 5)
_IMMEDIATE_FORMS = (2, 4)
_LOAD_OPCODE = 0xB82  # LDC
_UNIFORM_LOAD_OPCODE = 0x7AC  # LDCU, whose offset starts one bit lower
_ZERO_REGISTER = 0xFF  # reads as 0
_USER_CONSTANT_BANK = 3
_ADDRESS_BANK = 4


@dataclass(frozen=True)
class KernelCode:
    """The machine code of a kernel for one arch."""

    sm: int
    instructions: bytes
    data_digest: str  # of the constants and tables that it reads, its shared memory and its launch bounds
    can_print: bool  # whether it calls printf or assert, and so may hold line numbers


def portable_symbol(symbol: str) -> str:
    """Return a mangled symbol without the parts that depend on where it was compiled."""
    match = _PATH_DEPENDENT_NAME.search(symbol)
    if not match:
        return symbol
    digits = match[1]
    name_start = match.start(2)
    # The first digits may end the name before, so the length is the longest run of last digits that fits.
    possible_lengths = [int(digits[start:]) for start in range(len(digits))]
    name_length = next(length for length in possible_lengths if name_start + length <= len(symbol))
    before = symbol[: name_start - len(str(name_length))]
    after = symbol[name_start + name_length :]
    return f"{before}4anon{portable_symbol(after)}"


class _CubinSections:
    """The sections and symbols of a cubin."""

    def __init__(self, elf: ELFFile) -> None:
        self._sections = list(elf.iter_sections())
        self._section_by_name = {section.name: section for section in self._sections}
        self._index_by_name = {section.name: index for index, section in enumerate(self._sections)}
        symbol_table = self._section_by_name.get(".symtab")
        self.symbols = (
            list(symbol_table.iter_symbols()) if isinstance(symbol_table, SymbolTableSection) else []
        )

    def __contains__(self, section_name: str) -> bool:
        return section_name in self._section_by_name

    def read_section(self, section_name: str) -> bytes:
        """Return the content of a section, which is empty if there is no such section."""
        if section_name not in self:
            return b""
        return bytes(self._section_by_name[section_name].data())

    def section_size(self, section_name: str) -> int:
        """Return the size of a section in bytes, or 0 if there is no such section."""
        section = self._section_by_name.get(section_name)
        return int(section["sh_size"]) if section else 0

    def relocation_targets(self, section_name: str) -> dict[int, bytes]:
        """Return the bytes that each relocation of a section points at, by the relocation's offset.

        A relocation that points into the section itself is left out. CUDA 12.0 makes one for the return address of
        a call.
        """
        own_index = self._index_by_name.get(section_name)
        targets = {}
        for prefix in (".rel", ".rela"):
            relocations = self._section_by_name.get(f"{prefix}{section_name}")
            if not isinstance(relocations, RelocationSection):
                continue
            for relocation in relocations.iter_relocations():
                symbol_index = relocation["r_info_sym"]
                if self.symbols[symbol_index]["st_shndx"] != own_index:
                    targets[relocation["r_offset"]] = self._read_symbol(symbol_index)
        return targets

    def _read_symbol(self, symbol_index: int) -> bytes:
        """Return the bytes that a symbol stands for, or its name if the cubin doesn't hold them."""
        symbol = self.symbols[symbol_index]
        section_index = symbol["st_shndx"]
        if not isinstance(section_index, int) or self._sections[section_index]["sh_type"] == "SHT_NOBITS":
            return portable_symbol(symbol.name).encode()
        start = symbol["st_value"]
        return bytes(self._sections[section_index].data()[start : start + symbol["st_size"]])


def read_kernel_code(elf: ELFFile, sm: int) -> dict[str, KernelCode]:
    """Return the code of each kernel of a cubin for the arch `sm`, by its symbol as `portable_symbol` gives it."""
    cubin = _CubinSections(elf)
    address_table = cubin.relocation_targets(".nv.constant4")
    user_constants = cubin.read_section(".nv.constant3")
    kernels = {}
    for symbol in cubin.symbols:
        code_section = f".text.{symbol.name}"
        if symbol["st_info"]["type"] != "STT_FUNC" or code_section not in cubin:
            continue
        instructions = cubin.read_section(code_section)
        if sm >= _FIRST_DECODED_SM:
            instructions, data_used = _without_address_offsets(instructions, address_table, user_constants)
        else:
            # These instructions are not decoded, so the kernel may read any of the cubin's data.
            data_used = [*address_table.values(), user_constants]
        data_used += cubin.relocation_targets(code_section).values()
        data_used.append(cubin.read_section(f".nv.constant2.{symbol.name}"))
        data_used.append(b"%d" % cubin.section_size(f".nv.shared.{symbol.name}"))
        data_used += _LAUNCH_BOUNDS.findall(cubin.read_section(f".nv.info.{symbol.name}"))

        data_digest = hashlib.sha256(
            b"".join(hashlib.sha256(part).digest() for part in data_used)
        ).hexdigest()
        can_print = any(name in data_used for name in _PRINTING_FUNCTIONS)
        kernels[portable_symbol(symbol.name)] = KernelCode(sm, instructions, data_digest, can_print)
    return kernels


def _without_address_offsets(
    instructions: bytes, address_table: Mapping[int, bytes], user_constants: bytes
) -> tuple[bytes, list[bytes]]:
    """Return the instructions with their offsets into the table of addresses cleared, and the data that they read.

    The offsets say nothing about this kernel: they move when another kernel gains a table or a string, and stay
    when a table's content changes. So the data that they point at is compared in their place.
    """
    halves = np.frombuffer(instructions, "<u8").copy()
    low_halves = halves[::2].copy()
    forms = (low_halves >> np.uint64(_FORM_SHIFT)) & np.uint64(7)
    destinations = (low_halves >> np.uint64(_DESTINATION_SHIFT)) & np.uint64(0xFF)
    banks = (low_halves >> np.uint64(_BANK_SHIFT)) & np.uint64(31)
    reads_constant = np.isin(forms, _CONSTANT_FORMS)
    has_immediate = np.isin(forms, _IMMEDIATE_FORMS)

    data_used = []
    if np.any(reads_constant & (banks == _USER_CONSTANT_BANK)):
        data_used.append(user_constants)
    for index in np.flatnonzero(reads_constant & (banks == _ADDRESS_BANK)):
        low_half = int(low_halves[index])
        opcode = low_half & _OPCODE_MASK
        source_register = (low_half >> _SOURCE_SHIFT) & 0xFF
        if opcode == _LOAD_OPCODE and source_register != _ZERO_REGISTER:
            # This load is for a call, and an earlier move put the offset in a register.
            moves = np.flatnonzero(has_immediate[:index] & (destinations[:index] == source_register))
            if moves.size:
                index = moves[-1]
                low_half = int(low_halves[index])
            shift = _IMMEDIATE_SHIFT
            offset = low_half >> shift
        else:
            shift = _OFFSET_SHIFT - 1 if opcode == _UNIFORM_LOAD_OPCODE else _OFFSET_SHIFT
            bits_below_bank = low_half & ((1 << _BANK_SHIFT) - 1)
            # An address has 8 bytes, and an instruction may read its second half.
            offset = (bits_below_bank >> shift) & ~7
        if offset in address_table:
            data_used.append(address_table[offset])
            halves[2 * index] = low_half ^ (offset << shift)
    return halves.tobytes(), data_used
