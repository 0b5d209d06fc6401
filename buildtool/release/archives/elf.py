"""Reading what an ELF program or library needs from the dynamic loader, and which symbol versions it defines."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO


@dataclass(frozen=True)
class Linkage:
    """The dynamic linking information of one ELF file."""

    machine: str
    loader: str | None  # the path of the dynamic loader, if the file is a program
    needed_libraries: dict[str, set[str]]  # the symbol versions that each library must define
    defined_versions: set[str]


def read_linkage(path: Path) -> Linkage | None:
    """Return the linkage of a file, or None if it is not an ELF file."""
    with path.open("rb") as file:
        return parse_linkage(file)


def parse_linkage(file: BinaryIO) -> Linkage | None:
    """Return the linkage of an open file, or None if it is not an ELF file."""
    from elftools.elf.dynamic import DynamicSection
    from elftools.elf.elffile import ELFFile
    from elftools.elf.gnuversions import GNUVerDefSection, GNUVerNeedSection

    if file.read(4) != b"\x7fELF":
        return None
    elf_file = ELFFile(file)
    loader = None
    needed_libraries: dict[str, set[str]] = {}
    defined_versions: set[str] = set()
    for section in elf_file.iter_sections():
        if isinstance(section, DynamicSection):
            for tag in section.iter_tags("DT_NEEDED"):
                needed_libraries.setdefault(vars(tag)["needed"], set())
        elif isinstance(section, GNUVerNeedSection):
            for library, versions in section.iter_versions():
                needed_versions = needed_libraries.setdefault(str(library.name), set())
                needed_versions.update(version.name for version in versions)
        elif isinstance(section, GNUVerDefSection):
            for _, version_names in section.iter_versions():
                defined_versions.add(next(version_names).name)
        elif section.name == ".interp":
            loader = section.data().rstrip(b"\0").decode()
    return Linkage(elf_file["e_machine"], loader, needed_libraries, defined_versions)
