"""Lets a server keep a part of its weights in the host's memory, with the same kernels and the same bits.

A patch that frees VRAM lets its user fill the card with a profile that the reference can't load.
spill.c makes the room.
"""

from dataclasses import replace
from pathlib import Path

from buildtool.builder import compilers
from buildtool.server.tap import TapCapture
from buildtool.state import store

# These amounts are tried in turn, since each spilled byte slows the server down.
SPILL_STEPS_MIB = (1024, 2048, 4096)

_SOURCE = Path(__file__).with_name("spill.c")


def with_spill(capture: TapCapture, spill_mib: int) -> TapCapture:
    """Return a capture whose server takes this many MiB less from each card."""
    library = compilers.compile_preload_library(
        _SOURCE, store.cached_sha256(_SOURCE), "the library that spills weights"
    )
    return replace(capture, beside=library, settings={"BUILDTOOL_SPILL_MIB": str(spill_mib)})
