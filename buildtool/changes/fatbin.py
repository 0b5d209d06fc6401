"""Unpacks the cubins that nvcc embeds in a library or an object file.

NVIDIA's cuobjdump does this too, but no one version of it reads the code of every toolkit: that of CUDA 13
refuses what CUDA 12.0 and 12.2 make of a kernel that calls printf.

The section `.nv_fatbin` holds a container for each compiled unit. A container holds an entry for each arch,
which is either a cubin or another form of the code, such as PTX. Each of the two starts with a header.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cramjam
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from buildtool.errors import BuildError

_ELF_MAGIC = b"\x7fELF"
_FATBIN_SECTION = ".nv_fatbin"

# A container's magic number, its version, the size of this header, and the size of its entries.
_CONTAINER_HEADER = struct.Struct("<IHHQ")
_CONTAINER_MAGIC = 0xBA55ED50
_CONTAINER_VERSION = 1
_CONTAINER_ALIGNMENT = 8

# An entry's kind, the size of its header, the padded and the compressed size of its payload, its arch, its flags,
# and the size of the payload once it is decompressed.
_ENTRY_HEADER = struct.Struct("<H2xIQI8xI8xQ8xQ")
_CUBIN_KIND = 2
_LZ4_FLAG = 0x2000
_ZSTD_FLAG = 0x8000


@dataclass(frozen=True)
class Cubin:
    """The machine code of one unit for one arch, as an ELF file."""

    sm: int
    content: bytes


def read_cubins(binary: Path) -> Iterator[Cubin]:
    """Yield the cubins of a file, and nothing if it has no device code.

    Raises `BuildError` for device code that can't be read, since passing over it would hide a changed kernel.
    """
    try:
        for entries in _split_containers(_read_fatbin_section(binary)):
            yield from _unpack_cubins(entries)
    except (ValueError, struct.error, ELFError, cramjam.DecompressionError) as error:
        raise BuildError(
            f"Can't read the CUDA kernels of {binary}: {error}.",
            "If the file is damaged, build or fetch it again. If its CUDA toolkit is newer than buildtool, "
            "upgrade buildtool or set build.cuda_toolkit to an earlier version.",
            id="cuda-kernels-unreadable",
        ) from error


def has_device_code(binary: Path) -> bool:
    """Return whether a file holds CUDA kernels. A file that can't be read, or is no ELF file, holds none."""
    try:
        with binary.open("rb") as file:
            return ELFFile(file).get_section_by_name(_FATBIN_SECTION) is not None
    except (OSError, ELFError):
        return False


def _read_fatbin_section(binary: Path) -> memoryview:
    """Return the section that holds a file's device code, which is empty if the file has none."""
    with binary.open("rb") as file:
        is_elf = file.read(len(_ELF_MAGIC)) == _ELF_MAGIC
        section = ELFFile(file).get_section_by_name(_FATBIN_SECTION) if is_elf else None
        return memoryview(section.data() if section else b"")


def _split_containers(section: memoryview) -> Iterator[memoryview]:
    """Yield the bytes of each container's entries, without the container's header."""
    offset = 0
    while offset < len(section):
        # The linker may put zeros between containers.
        if not any(section[offset : offset + _CONTAINER_ALIGNMENT]):
            offset += _CONTAINER_ALIGNMENT
            continue
        magic, version, header_size, entries_size = _CONTAINER_HEADER.unpack_from(section, offset)
        if magic != _CONTAINER_MAGIC or version != _CONTAINER_VERSION or header_size < _CONTAINER_HEADER.size:
            raise ValueError("its device code is in a container of an unknown format")
        yield _whole_slice(section, offset + header_size, entries_size)
        offset += header_size + entries_size


def _unpack_cubins(entries: memoryview) -> Iterator[Cubin]:
    """Yield those of a container's entries that are cubins, decompressed."""
    offset = 0
    while offset < len(entries):
        header = _ENTRY_HEADER.unpack_from(entries, offset)
        kind, header_size, padded_size, compressed_size, sm, flags, full_size = header
        if header_size < _ENTRY_HEADER.size:
            raise ValueError("its device code has an entry of an unknown format")
        payload = _whole_slice(entries, offset + header_size, padded_size)
        offset += header_size + padded_size
        if kind != _CUBIN_KIND:
            continue
        if flags & _ZSTD_FLAG:
            content = bytes(cramjam.zstd.decompress(payload[:compressed_size]))
        elif flags & _LZ4_FLAG:
            content = bytes(cramjam.lz4.decompress_block(payload[:compressed_size], output_len=full_size))
        else:
            content = bytes(payload)
        if not content.startswith(_ELF_MAGIC):
            raise ValueError(f"its code for arch {sm} is packed in an unknown way")
        yield Cubin(sm, content)


def _whole_slice(data: memoryview, start: int, size: int) -> memoryview:
    """Return `size` bytes from `start` on, or raise `ValueError` if the data ends before that."""
    if start + size > len(data):
        raise ValueError("its device code is cut short")
    return data[start : start + size]
