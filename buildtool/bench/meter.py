"""Watching the machine during a run: VRAM, power and clocks from NVML, and whoever else is using it."""

import re
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml

from buildtool.server.profile import ServerProfile
from buildtool.system import gpu

_SAMPLING_SECONDS = 0.05
_IN_USE_MIB = 64  # a card whose VRAM grows by less than this is not used by the server
_BUSY_PERCENT = 10
_SETTLE_SECONDS = 1.5  # utilisation is an average over up to a second, so it outlasts the last server
_CLOCK_ERROR_SECONDS = 0.05  # the counters of CPU time tick in hundredths of a second


@dataclass(frozen=True)
class _CardReading:
    """One card's state at one moment. A figure is None if the card doesn't report it."""

    taken_at: float
    used_mib: float | None
    watts: float | None
    clock_mhz: float | None


@dataclass(frozen=True)
class ServerGpuUsage:
    """What a server took of its cards. The fields are named as in a `BenchSample`."""

    peak_vram_mib: float | None
    power_w: float | None
    sm_clock_mhz: float | None


def read_cards_of(profile: ServerProfile) -> tuple[gpu.CardMemoryUse, ...]:
    """Return the present use of the cards that a profile's server may use, by its variables and its flags."""
    visible_cards = gpu.read_memory_of_visible_cards(profile.env)
    server_flags = profile.flags
    indexes = list(range(len(visible_cards)))
    if devices := server_flags.value("--device"):
        indexes = _parse_device_indexes(devices)
    if server_flags.value("--split-mode") == "none":
        main_gpu = server_flags.number("--main-gpu") or 0
        indexes = indexes[main_gpu : main_gpu + 1]
    for flag in ("--spec-draft-device", "--mmproj-device"):
        indexes += _parse_device_indexes(server_flags.value(flag) or "")
    return tuple(card for index, card in enumerate(visible_cards) if index in indexes)


def _parse_device_indexes(devices: str) -> list[int]:
    return [int(index) for index in re.findall(r"CUDA(\d{1,4})", devices, re.IGNORECASE)]


def _query_nvml(function: Any, *args: Any) -> Any:
    """Call a function of NVML, and return None if the card doesn't report that figure."""
    try:
        return function(*args)
    except pynvml.NVMLError:
        return None


def _read_card(card: Any) -> _CardReading:
    memory = _query_nvml(pynvml.nvmlDeviceGetMemoryInfo, card)
    milliwatts = _read_milliwatts(card)
    return _CardReading(
        taken_at=time.perf_counter(),
        used_mib=memory.used / 2**20 if memory else None,
        watts=milliwatts / 1000 if milliwatts else None,
        clock_mhz=_query_nvml(pynvml.nvmlDeviceGetClockInfo, card, pynvml.NVML_CLOCK_SM),
    )


def _read_milliwatts(card: Any) -> Any:
    # The plain reading is an average over a second on recent cards, which is longer than many requests.
    fields = _query_nvml(pynvml.nvmlDeviceGetFieldValues, card, [pynvml.NVML_FI_DEV_POWER_INSTANT])
    if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS and fields[0].value.uiVal:
        return fields[0].value.uiVal
    return _query_nvml(pynvml.nvmlDeviceGetPowerUsage, card)


class GpuMeter:
    """The readings of some cards. The first is taken before the server starts, and serves as the baseline."""

    def __init__(self, cards: list[Any]) -> None:
        self._cards = cards
        self.busy_warnings = self._warn_of_other_users()
        self._readings_by_card = [[_read_card(card)] for card in cards]

    def _warn_of_other_users(self) -> list[str]:
        """Return a warning for each card that stays busy, and for each that another program holds."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            loads = [_query_nvml(pynvml.nvmlDeviceGetUtilizationRates, card) for card in self._cards]
            warnings = [
                f"GPU {_query_nvml(pynvml.nvmlDeviceGetIndex, card)} was busy before a server started."
                for card, load in zip(self._cards, loads, strict=True)
                if load and load.gpu > _BUSY_PERCENT
            ]
            if not warnings or time.monotonic() > deadline:
                break
            time.sleep(_SAMPLING_SECONDS)
        if self._cards:
            watched_uuids = {_query_nvml(pynvml.nvmlDeviceGetUUID, card) for card in self._cards}
            for card in gpu.read_memory_per_card():
                if card.holders and card.uuid in watched_uuids:
                    warnings.append(f"{card.name} was also used by {', '.join(card.holders)}.")
        return warnings

    def take_readings(self) -> None:
        """Add a reading of each card."""
        for card, readings in zip(self._cards, self._readings_by_card, strict=True):
            readings.append(_read_card(card))

    @property
    def sees_memory(self) -> bool:
        """Whether any card reports how much of its VRAM is in use."""
        return any(readings[0].used_mib is not None for readings in self._readings_by_card)

    def usage_between(self, start: float, end: float) -> ServerGpuUsage:
        """Return the server's peak VRAM so far, and the mean power and clock of its cards between two moments.

        The moments are those of `time.perf_counter`. If no reading lies between them, the newest stands in.
        """
        self.take_readings()
        growth_by_card = []
        watts_by_card = []
        clocks = []
        for readings in self._readings_by_card:
            peak_mib = max(reading.used_mib or 0 for reading in readings)
            growth_mib = peak_mib - (readings[0].used_mib or 0)
            if growth_mib <= _IN_USE_MIB:
                continue
            growth_by_card.append(growth_mib)
            in_period = [reading for reading in readings if start <= reading.taken_at <= end]
            if not in_period:
                in_period = readings[-1:]
            if watts := [reading.watts for reading in in_period if reading.watts]:
                watts_by_card.append(statistics.fmean(watts))
            clocks += [reading.clock_mhz for reading in in_period if reading.clock_mhz]
        return ServerGpuUsage(
            peak_vram_mib=sum(growth_by_card) or None,
            power_w=sum(watts_by_card) or None,
            sm_clock_mhz=statistics.fmean(clocks) if clocks else None,
        )

    def peak_vram_mib(self) -> float | None:
        """Return the most VRAM that the server has taken so far, or None if it uses no card."""
        return self.usage_between(0, 0).peak_vram_mib


@contextmanager
def watch_gpus(profile: ServerProfile, *, cuda: bool) -> Iterator[GpuMeter]:
    """Yield a meter of the profile's cards, to which a thread keeps adding readings.

    Without CUDA or a card, it reports nothing.
    """
    if not cuda or not gpu.list_cards():
        yield GpuMeter([])
        return
    server_uuids = {card.uuid for card in read_cards_of(profile)}
    pynvml.nvmlInit()
    try:
        card_count = pynvml.nvmlDeviceGetCount()
        handles = [_query_nvml(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(card_count)]
        cards = [handle for handle in handles if handle is not None]
        server_cards = [card for card in cards if _query_nvml(pynvml.nvmlDeviceGetUUID, card) in server_uuids]
        # If the server has no card, a meter of them all shows that it ran on the CPU.
        gpu_meter = GpuMeter(server_cards or cards)
        stop = threading.Event()

        def read_until_stopped() -> None:
            while not stop.wait(_SAMPLING_SECONDS):
                gpu_meter.take_readings()

        thread = threading.Thread(target=read_until_stopped, daemon=True)
        thread.start()
        try:
            yield gpu_meter
        finally:
            stop.set()
            thread.join()
    finally:
        pynvml.nvmlShutdown()


class OtherCpuLoad:
    """A count of the CPU time that programs other than buildtool and the server use, from its creation on."""

    def __init__(self, server_pid: int) -> None:
        self._own_processes = [
            psutil.Process(),
            psutil.Process(server_pid),
            *psutil.Process(server_pid).children(recursive=True),
        ]
        self._start = time.monotonic()
        self._cpu_seconds_at_start = self._cpu_seconds_of_others()

    def _cpu_seconds_of_others(self) -> float:
        machine = psutil.cpu_times()
        busy_seconds = machine.user + machine.nice + machine.system + machine.steal
        # The first two of a process's times are those in user mode and in the kernel.
        own_seconds = sum(sum(process.cpu_times()[:2]) for process in self._own_processes)
        return float(busy_seconds - own_seconds)

    def was_busy(self) -> bool:
        """Return whether the other programs used more than half a core and more than a tenth of the machine."""
        with suppress(psutil.Error):
            cpu_seconds = self._cpu_seconds_of_others() - self._cpu_seconds_at_start - _CLOCK_ERROR_SECONDS
            busy_cores = cpu_seconds / (time.monotonic() - self._start)
            return busy_cores > max(0.5, (psutil.cpu_count() or 1) / 10)
        return False
