"""The NVIDIA cards of this machine, as the driver reports them."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from buildtool.system import process

_Value = TypeVar("_Value")
_MIB = 2**20
# This prints the UUID of each card that CUDA shows, in CUDA's order. It makes no context, so it takes no VRAM.
_LIST_VISIBLE_CARDS = """
import ctypes, uuid
cuda = ctypes.CDLL("libcuda.so.1")
count, device, raw_uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
NO_DEVICE = 100
status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
assert status in (0, NO_DEVICE)
for index in range(count.value):
    assert not (cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid(raw_uuid, device))
    print(f"GPU-{uuid.UUID(bytes=raw_uuid.raw)}")
"""


@dataclass(frozen=True)
class Card:
    """A GPU and its driver."""

    name: str
    sm: int  # compute capability 8.6 is 86
    driver: str
    cuda: int  # the newest major CUDA version that the driver runs

    @property
    def name_with_driver(self) -> str:
        """The card's name followed by its driver's version."""
        return f"{self.name} (driver {self.driver})"


@dataclass(frozen=True)
class CardMemoryUse:
    """How much of one card's memory is free, and who uses the rest."""

    name: str
    free_mib: int
    total_mib: int
    holders: tuple[str, ...]  # a description of each process that has memory on the card
    holder_pids: tuple[int, ...] = ()
    uuid: str = ""


@dataclass(frozen=True)
class TotalGpuMemoryUse:
    """The memory that is in use on all cards together."""

    used_mib: int
    by_process: dict[int, int]  # MiB by pid, as far as the driver tells


def _query_cards(query: Callable[[Any, Any], _Value]) -> tuple[_Value, ...]:
    """Call `query` with the NVML module and the handle of each card, and return the results.

    Every card is asked, whatever CUDA_VISIBLE_DEVICES says. Without a driver there are no results.
    """
    import pynvml

    results = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                # This user may not be allowed to open every card.
                with suppress(pynvml.NVMLError):
                    results.append(query(pynvml, pynvml.nvmlDeviceGetHandleByIndex(index)))
        finally:
            pynvml.nvmlShutdown()
    return tuple(results)


@cache
def list_cards() -> tuple[Card, ...]:
    """Return the cards of this machine. There are none without a driver."""
    return _query_cards(_read_card)


def _read_card(nvml: Any, handle: Any) -> Card:
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    cuda_major = nvml.nvmlSystemGetCudaDriverVersion() // 1000
    return Card(
        name=nvml.nvmlDeviceGetName(handle),
        sm=major * 10 + minor,
        driver=nvml.nvmlSystemGetDriverVersion(),
        cuda=cuda_major,
    )


def driver_cuda_version() -> tuple[int, ...]:
    """Return the newest version of CUDA that the driver runs, such as (12, 4), or () without a driver."""
    versions = _query_cards(lambda nvml, handle: nvml.nvmlSystemGetCudaDriverVersion())
    if not versions:
        return ()
    # NVML gives 12.4 as 12040.
    major, remainder = divmod(versions[0], 1000)
    return major, remainder // 10


def read_memory_per_card() -> tuple[CardMemoryUse, ...]:
    """Return the present use of each card's memory."""
    return _query_cards(_read_usage)


def read_memory_of_visible_cards(server_env: Mapping[str, str]) -> tuple[CardMemoryUse, ...]:
    """Return the present use of the cards that a server sees, in the order of its CUDA0, CUDA1 and so on.

    `server_env` has the variables that the server gets beside the shell's. If the driver doesn't say which cards
    those leave visible, every card is returned.
    """
    cards = read_memory_per_card()
    env = {**os.environ, **server_env}
    visible_devices = env.get("CUDA_VISIBLE_DEVICES")
    if not cards or (len(cards) == 1 and visible_devices is None):
        return cards
    visible_uuids = _list_visible_uuids(visible_devices, env.get("CUDA_DEVICE_ORDER"))
    cards_by_uuid = {card.uuid: card for card in cards}
    if visible_uuids is None or not cards_by_uuid.keys() >= set(visible_uuids):
        return cards
    return tuple(cards_by_uuid[uuid] for uuid in visible_uuids)


@cache
def _list_visible_uuids(visible_devices: str | None, device_order: str | None) -> tuple[str, ...] | None:
    """Return the cards that CUDA shows under these two variables, or None if the driver doesn't answer.

    The driver itself is asked, since it numbers the fastest card first and NVML goes by the bus.
    """
    variables = {"CUDA_VISIBLE_DEVICES": visible_devices, "CUDA_DEVICE_ORDER": device_order}
    env = os.environ | {name: value for name, value in variables.items() if value is not None}
    result = process.run_captured([sys.executable, "-I", "-c", _LIST_VISIBLE_CARDS], env=env)
    return tuple(result.output.split()) if result.ok else None


def read_least_free_mib(server_env: Mapping[str, str]) -> int:
    """Return the free memory of the fullest card that a server with these variables sees, or 0 if it sees none."""
    return min((card.free_mib for card in read_memory_of_visible_cards(server_env)), default=0)


def _read_usage(nvml: Any, handle: Any) -> CardMemoryUse:
    memory_info = nvml.nvmlDeviceGetMemoryInfo(handle)
    gpu_processes = []
    with suppress(nvml.NVMLError):
        gpu_processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
    return CardMemoryUse(
        name=nvml.nvmlDeviceGetName(handle),
        free_mib=memory_info.free // _MIB,
        total_mib=memory_info.total // _MIB,
        holders=tuple(map(_describe_process, gpu_processes)),
        holder_pids=tuple(gpu_process.pid for gpu_process in gpu_processes),
        uuid=nvml.nvmlDeviceGetUUID(handle),
    )


def _describe_process(gpu_process: Any) -> str:
    # A process of another container, or one that has ended by now, has no name that can be read.
    name = "a process"
    with suppress(OSError):
        name = Path(f"/proc/{gpu_process.pid}/comm").read_text().strip()
    size = f", {gpu_process.usedGpuMemory // _MIB:,} MiB" if gpu_process.usedGpuMemory else ""
    return f"{name} (pid {gpu_process.pid}{size})"


def read_total_memory() -> TotalGpuMemoryUse:
    """Return the memory that is in use now on all cards together."""
    mib_by_pid: Counter[int] = Counter()
    for gpu_processes in _query_cards(lambda nvml, handle: nvml.nvmlDeviceGetComputeRunningProcesses(handle)):
        on_this_card = {
            gpu_process.pid: gpu_process.usedGpuMemory // _MIB
            for gpu_process in gpu_processes
            if gpu_process.usedGpuMemory
        }
        mib_by_pid.update(on_this_card)
    used_bytes = _query_cards(lambda nvml, handle: nvml.nvmlDeviceGetMemoryInfo(handle).used)
    return TotalGpuMemoryUse(sum(used_bytes) // _MIB, dict(mib_by_pid))


def describe_cards() -> str:
    """Return the name and arch of each card for a message, or `none`."""
    return ", ".join(f"{card.name} (arch {card.sm})" for card in list_cards()) or "none"
