"""The NVIDIA cards of this machine, as the driver reports them."""

from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Card:
    name: str
    sm: int  # compute capability 8.6 is 86
    driver: str
    cuda: int  # the newest major CUDA version that the driver runs


@cache
def cards() -> tuple[Card, ...]:
    """Every card, whatever CUDA_VISIBLE_DEVICES says; none without a driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return ()
    try:
        driver = pynvml.nvmlSystemGetDriverVersion()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion() // 1000
        found = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
                found.append(Card(pynvml.nvmlDeviceGetName(handle), major * 10 + minor, driver, cuda))
            except pynvml.NVMLError:
                continue  # a card that this user may not open
        return tuple(found)
    except pynvml.NVMLError:
        return ()
    finally:
        pynvml.nvmlShutdown()


def describe() -> str:
    return ", ".join(f"{card.name} (arch {card.sm})" for card in cards()) or "none"
