"""What a build is for: the CPU, or one or more CUDA architectures."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from buildtool import events, gpu
from buildtool.errors import UsageError

KNOWN_SMS = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 88, 89, 90, 100, 101, 103, 107, 110, 120, 121)

_CARDS = {
    r"10[3-8]0|p40|p4": 61,
    r"p100": 60,
    r"v100": 70,
    r"16[3-6]0|20[5-8]0|t4": 75,
    r"a100|a30": 80,
    r"30[5-9]0|a10|a40|a[2456]000": 86,
    r"40[5-9]0|l4|l40s?": 89,
    r"g?h[12]00": 90,
    r"g?b200": 100,
    r"50[5-9]0": 120,
}


@dataclass(frozen=True)
class Arch:
    sms: tuple[int, ...] = ()  # none for a CPU build

    def __str__(self) -> str:
        return "+".join(map(str, self.sms)) or "cpu"

    def runs_on(self, card_sm: int) -> bool:
        """Device code runs on its own generation from its minor version up; 12x code only on its own."""
        return any(
            sm == card_sm or (sm < 120 and sm // 10 == card_sm // 10 and sm < card_sm) for sm in self.sms
        )


def split(values: Iterable[str]) -> list[str]:
    """One entry per build, from a list whose items may be lists themselves ("86;120", "86 120")."""
    parts = [part.strip() for value in values for part in re.split(r"[,;]", value)]
    spaced = re.compile(r"(?<=\d)\s+(?=(?:sm_?)?\d)", re.IGNORECASE)
    return [entry for part in parts for entry in spaced.split(part) if entry]


def parse(entry: str) -> Arch | None:
    """One build's arch; None for `native`, which depends on the machine. Raises ValueError."""
    name = entry.strip().lower()
    if name == "native":
        return None
    if name == "cpu":
        return Arch()
    return Arch(tuple(sorted({_sm(part.strip()) for part in name.split("+")})))


def _sm(name: str) -> int:
    number = re.fullmatch(r"(?:sm|compute)?[_ -]?(\d{1,2})\.?(\d)[af]?(?:-real)?", name)
    if number and (sm := int(number[1] + number[2])) in KNOWN_SMS:
        return sm
    card = re.sub(r"nvidia|geforce|tesla|[rg]tx|super|ti$|ti(?=[\s_-])|[\s_-]", "", name)
    for pattern, sm in _CARDS.items():
        if re.fullmatch(pattern, card):
            return sm
    toolkit = " (it looks like a toolkit version, which goes in build.cuda_toolkit)"
    raise ValueError(
        f"'{name}' is not a CUDA arch{toolkit if re.fullmatch(r'1[1-3][.]?[0-9]', name) else ''}; "
        f"valid values are cpu, native, a card such as 3090, and {', '.join(map(str, KNOWN_SMS))}"
    )


def choose(entries: Iterable[str]) -> list[Arch]:
    """The builds to make. With no entry: one for the cards present, else one for the CPU."""
    wanted = split(entries)
    if not wanted and not gpu.cards():
        events.note("No NVIDIA GPU was found and no arch was given: building for the CPU.")
        return [Arch()]
    try:
        return list(dict.fromkeys(parse(entry) or _native() for entry in wanted or ["native"]))
    except ValueError as error:
        raise UsageError(
            f"{error}.", f"Name an arch, as in --arch 86. Cards present: {gpu.describe()}."
        ) from error


def _native() -> Arch:
    if not gpu.cards():
        raise ValueError(
            "arch 'native' needs an NVIDIA GPU and its driver, and none was found; "
            f"valid values here are cpu and {', '.join(map(str, KNOWN_SMS))}"
        )
    return Arch(tuple(sorted({card.sm for card in gpu.cards()})))
