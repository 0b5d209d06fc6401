"""Builds that take an older card's code paths on a newer card, for --as-card.

No source is edited, so any tree can be built in this way. nvcc compiles the device code for the older card's arch
and assembles it for the newer card. The header as_card.h gives the host code the older card's properties.
"""

import mmap
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from buildtool.errors import BuildError
from buildtool.recipe.cuda_arch import Arch
from buildtool.state import store

# This file lies beside the programs of such a build, so that a copy of them is still known for what it is.
_LABEL_FILE_NAME = "as-card.txt"
_HEADER_SOURCE = Path(__file__).with_name("as_card.h")
_ANNOUNCEMENT = b"buildtool: taking the code paths of "


def header_text(arch: Arch) -> str:
    """Return the header that every CUDA unit of the build includes first."""
    card = arch.imitated_card
    assert card is not None
    macros = {
        "TITLE": f'"an {card.title}"',
        "SM": card.sm,
        "MULTIPROCESSORS": card.multiprocessors,
        "THREADS": card.threads_per_multiprocessor,
        "BLOCKS": card.blocks_per_multiprocessor,
        "SHARED_BYTES": card.shared_bytes_per_multiprocessor,
        "L2_BYTES": card.l2_bytes,
    }
    definitions = "".join(f"#define BUILDTOOL_CARD_{name} {value}\n" for name, value in macros.items())
    return definitions + _HEADER_SOURCE.read_text()


def prepare_nvcc_flags(arch: Arch, workspace_root: Path) -> str:
    """Write the header into a workspace, and return the flags that nvcc needs for the imitation."""
    header = workspace_root / _HEADER_SOURCE.name
    text = header_text(arch)
    # Writing it again would make Ninja compile every unit again.
    if not header.is_file() or header.read_text() != text:
        with store.atomic_write(header) as partial:
            partial.write_text(text)
    return f'{_code_generation_flag(arch)} -include "{header}"'


def check_cuda_commands(arch: Arch, cuda_commands: Sequence[str], log: Path) -> None:
    """Raise `BuildError` unless every nvcc command has the imitation's flags, and compiles for no other arch."""
    wanted_targets = {f"compute_{arch.code_sms[0]}", f"sm_{arch.sms[0]}"}
    for flags in cuda_commands:
        targets = set(re.findall(r"\b(?:compute|sm)_\d+[af]?\b", flags))
        if targets != wanted_targets or _HEADER_SOURCE.name not in flags:
            raise _unsuited_tree_error(arch, "its CMake files replace nvcc's flags or arches", log)


def check_card_is_asked_about(arch: Arch, artifacts: Iterable[Path]) -> None:
    """Raise `BuildError` unless some of the built code asks for the card's arch in a way that the header answers."""
    for artifact in artifacts:
        with artifact.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content.find(_ANNOUNCEMENT) >= 0:
                return
    raise _unsuited_tree_error(
        arch, "none of its .cu files asks CUDA for the card's compute capability", None
    )


def write_label(bin_dir: Path, arch: Arch) -> None:
    """Say in a build's folder which card the build imitates, and on which arch."""
    (bin_dir / _LABEL_FILE_NAME).write_text(f"{arch}\n")


def read_label(binary: Path) -> Arch | None:
    """Return the arch of a program that was built for --as-card, or None for any other program."""
    label = binary.with_name(_LABEL_FILE_NAME)
    if not label.is_file():
        return None
    return Arch.from_imitation_name(label.read_text(errors="replace").strip())


def _code_generation_flag(arch: Arch) -> str:
    return f"--generate-code=arch=compute_{arch.code_sms[0]},code=sm_{arch.sms[0]}"


def _unsuited_tree_error(arch: Arch, reason: str, log: Path | None) -> BuildError:
    return BuildError(
        f"This tree can't be built with --as-card {arch.as_card}: {reason}.",
        "Leave out --as-card, and run the check on that card itself.",
        id="tree-cannot-imitate-card",
        log=log,
    )
