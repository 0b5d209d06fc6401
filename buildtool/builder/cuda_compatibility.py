"""Works out which drivers and cards a CUDA build needs, from its toolkit, its flags and its tree."""

import re
from collections.abc import Iterable
from pathlib import Path

from buildtool.system import gpu

# The first driver series of each major version. Later minor versions run on it too, given device code.
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
# From CUDA 12.8 llama.cpp has nvcc compress device code in a way that drivers read from CUDA 12.4 on.
FIRST_COMPRESSING_TOOLKIT = (12, 8)
_FIRST_DECOMPRESSING_DRIVER = 550
_FIRST_DECOMPRESSING_RELEASE = (12, 4)
_SM_BY_GENERATION = {"PASCAL": 60, "VOLTA": 70, "TURING": 75, "AMPERE": 80}
SM_WITH_GRAPHS_IN_EVERY_TREE = 80


def oldest_driver(major: int, *, compressed: bool) -> int | None:
    """Return the oldest driver series that runs a build by this major version of CUDA, or None if it is unknown."""
    if compressed and major == 12:
        return _FIRST_DECOMPRESSING_DRIVER
    return _FIRST_DRIVER.get(major)


def is_compressed(commands: Iterable[str]) -> bool:
    """Return whether any of these nvcc commands compresses device code in a mode that old drivers can't read."""
    for command in commands:
        modes = re.findall(r"-compress-mode[= ](\w+)", command)
        # nvcc follows the last flag.
        if modes and modes[-1] in ("size", "balance"):
            return True
    return False


def can_driver_run_build(card: gpu.Card, major: int, oldest_series: int | None) -> bool:
    """Return whether a card's driver runs a build by this major version of CUDA.

    `oldest_series` is the build's `oldest_driver`.
    """
    if card.cuda != major or oldest_series != _FIRST_DECOMPRESSING_DRIVER:
        return card.cuda >= major
    series = int(card.driver.partition(".")[0])
    # NVIDIA's forward-compatibility package gives an old driver a newer CUDA.
    return series >= oldest_series or gpu.driver_cuda_version() >= _FIRST_DECOMPRESSING_RELEASE


def can_driver_run_toolkit(card: gpu.Card, release: tuple[int, ...]) -> bool:
    """Return whether a card's driver runs llama.cpp as this release of CUDA builds it with default options."""
    major = release[0]
    oldest_series = oldest_driver(major, compressed=release >= FIRST_COMPRESSING_TOOLKIT)
    return can_driver_run_build(card, major, oldest_series)


def first_sm_with_graphs(source: Path) -> int | None:
    """Return the oldest arch on which a tree uses CUDA graphs, or None if its code is not recognised."""
    for path in source.glob("ggml/src/**/ggml-cuda.cu"):
        arch_condition = re.search(
            r"\.cc < \w*CC_(\w+)\) \{(?s:.{0,400}?)disable_due_to_gpu_arch = true",
            path.read_text(errors="replace"),
        )
        if arch_condition:
            return _SM_BY_GENERATION.get(arch_condition[1])
    return None
