"""Checks whether this machine is fit to compile. `doctor` shows every check, and a build stops or warns."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from buildtool import events
from buildtool.builder import ninja
from buildtool.builder.cuda_compatibility import can_driver_run_toolkit, oldest_driver
from buildtool.builder.toolkit import Toolkit
from buildtool.errors import MachineError
from buildtool.formats import byte_sizes
from buildtool.state import store
from buildtool.system import gpu

_MIN_FREE_DISK_BYTES = 2**26  # in bytes; with less free space than this, no build is started
_CPU_BUILD_BYTES = 2**30
_CUDA_BUILD_BYTES = 3 * 2**30


@dataclass(frozen=True)
class MachineCheck:
    """The result of checking one thing on this machine."""

    name: str
    status: Literal["ok", "warning", "error"]
    detail: str
    fix: str | None = None


def check_memory_and_disk(*, cuda: bool) -> Iterator[MachineCheck]:
    """Yield a check of the available memory, and a check of the free disk space for a CPU or CUDA build."""
    yield _check_memory()
    yield _check_disk(_CUDA_BUILD_BYTES if cuda else _CPU_BUILD_BYTES)


def _check_memory() -> MachineCheck:
    memory_bytes = ninja.usable_memory_bytes()
    size = byte_sizes.format_size(memory_bytes)
    if memory_bytes < ninja.MEMORY_PER_JOB:
        return MachineCheck("memory", "warning", f"only {size} is available", "Close programs, or add swap.")
    jobs = ninja.default_job_count()
    return MachineCheck("memory", "ok", f"{size} available, enough for {jobs} compile jobs on these cores")


def _check_disk(build_bytes: int) -> MachineCheck:
    free_bytes = shutil.disk_usage(store.make_folder()).free
    detail = f"{byte_sizes.format_size(free_bytes)} free in {store.home()}"
    if free_bytes >= build_bytes:
        return MachineCheck("disk", "ok", detail)
    return MachineCheck(
        "disk",
        "warning" if free_bytes >= _MIN_FREE_DISK_BYTES else "error",
        f"the disk is nearly full, with {detail}",
        f"A build may take {byte_sizes.format_size(build_bytes)}: run `buildtool gc`, or move BUILDTOOL_HOME.",
    )


def check_toolkit(kit: Toolkit) -> Iterator[MachineCheck]:
    """Yield a warning if the toolkit is known to miscompile, and another if the driver can't run its builds."""
    if kit.release[:2] == (13, 2):
        detail = "CUDA 13.2 is reported to miscompile IQ3_S and related types, in the reference build too"
        yield MachineCheck(
            "toolkit", "warning", detail, "Set build.cuda_toolkit to 13.0 if you use IQ quants."
        )
    for card in gpu.list_cards():
        if not can_driver_run_toolkit(card, kit.release):
            yield _describe_old_driver(card, kit)
            break


def _describe_old_driver(card: gpu.Card, kit: Toolkit) -> MachineCheck:
    """Return the warning for a card whose driver can't run what the toolkit builds."""
    detail = f"driver {card.driver} can't run what CUDA {kit.version} builds"
    needed_driver = oldest_driver(kit.release[0], compressed=True) or "a newer one"
    if card.cuda == kit.release[0]:
        # The driver only lacks the means to decompress the device code.
        workaround = "GGML_CUDA_COMPRESSION_MODE in build.cmake to none"
        detail += " by default"
    else:
        workaround = f"build.cuda_toolkit to {card.cuda}"
    return MachineCheck("driver", "warning", detail, f"Update it to {needed_driver}, or set {workaround}.")


def check_before_compiling(kit: Toolkit | None) -> None:
    """Raise `MachineError` for the first check that is an error, and print the warnings before it."""
    checks = list(check_memory_and_disk(cuda=kit is not None))
    if kit:
        checks += check_toolkit(kit)
    for check in checks:
        sentence = f"{check.detail[0].upper()}{check.detail[1:]}."
        if check.status == "error":
            raise MachineError(sentence, str(check.fix), id="machine-not-ready")
        if check.status == "warning":
            events.warn(f"{sentence} {check.fix}")
