"""Parsing and choosing what a build is compiled for: the CPU, or one or more CUDA architectures."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from buildtool import events
from buildtool.errors import UsageError
from buildtool.system import gpu

KNOWN_SMS = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 88, 89, 90, 100, 101, 103, 107, 110, 120, 121)

_FIRST_SM_WITH_SUFFIX = {"a": 90, "f": 100}
_ALWAYS_SPECIFIC = ("120a", "121a")  # llama.cpp compiles 120 and 121 as these

# Cards as nvidia-smi names them, without the words of `_IGNORED_WORD` and without spaces.
_SM_BY_CARD_PATTERN = {
    r"750|m10|m[12]000": 50,
    r"9[5-8]0|m4|m[46]0|m[456]000": 52,
    r"g?p100": 60,
    r"10[3-8]0|p40?|p10[246]\d*|p([46]\d0|[1-6][02]00)|titanxp|titanxpascal": 61,
    r"g?v100s?|titanv": 70,
    r"xavier": 72,
    r"16[3-6]0|20[6-8]0|t4g?|t([456]\d0|[12][02]00)|titanrtx|[3-68]000": 75,
    r"a[18]00|a30": 80,
    r"2050|30[5-9]0|a2|a10g?|a16|a40|a([45]00|[1-6][05]00)": 86,
    r"orin": 87,
    r"40[5-9]0|l[24]|l20|l40s?|\d{3,4}ada": 89,
    r"g?h[128]00|h20": 90,
    r"g?b[12]00": 100,
    r"g?b300": 103,
    r"thor": 110,
    r"50[5-9]0|pro\d{3,4}": 120,
    r"gb10|dgxspark": 121,
}
_IGNORED_WORD = re.compile(
    r"nvidia|geforce|tesla|quadro|jetson|agx|nano|nx|laptop|mobile|gpu|generation|edition|workstation|server"
    r"|blackwell|with|max|q|design|sff|sxm\d?|pcie|nvl|hbm\d?e?|\d+gb|v2"
)
# The brand before a card's model, and the suffixes after it that leave its arch the same.
_BRAND_OR_SUFFIX = re.compile(r"^(nvidia|geforce|tesla|[rg]tx?(?=[\da]|pro|titan))+|(?<=\d)(ti|super|d)+$")
# Such as 86, 8.6, sm_86, compute_90a or 86-real.
_NUMERIC_ARCH = re.compile(
    r"(?:sm|compute)?[_ -]?(?P<major>\d{1,2})\.?(?P<minor>\d)(?P<suffix>[af]?)(?:-real)?"
)
# The space in "86 120", but not those in a card's name such as "A100 80 GB".
_SPACE_BETWEEN_ARCHES = re.compile(r"(?:(?<=\d)|(?<=\d[af]))\s+(?=(?:sm_?)?\d)(?!\d+ ?gb)", re.IGNORECASE)

# The name of a build for --as-card, such as rtx3090-on-90.
_IMITATION_NAME = re.compile(r"(?P<card>\w+)-on-(?P<sm>\d+)")


@dataclass(frozen=True)
class ImitatedCard:
    """The properties by which CUDA code chooses its paths on a card that --as-card can name."""

    title: str
    sm: int
    multiprocessors: int
    blocks_per_multiprocessor: int
    l2_bytes: int
    threads_per_multiprocessor: int = 1536
    shared_bytes_per_multiprocessor: int = 100 * 2**10


IMITATED_CARDS = {
    "rtx3090": ImitatedCard(
        "RTX 3090", 86, multiprocessors=82, blocks_per_multiprocessor=16, l2_bytes=6 * 2**20
    ),
    "rtx4090": ImitatedCard(
        "RTX 4090", 89, multiprocessors=128, blocks_per_multiprocessor=24, l2_bytes=72 * 2**20
    ),
}


@dataclass(frozen=True)
class Arch:
    """The CUDA architectures that one build is compiled for."""

    sms: tuple[int, ...] = ()  # compute capabilities such as 86; none for a CPU build
    suffixed: tuple[str, ...] = ()  # the arches for one card alone, as 90a, or for its family, as 120f
    # With a key of `IMITATED_CARDS`, the build takes that card's code paths on a card of the one arch in `sms`.
    as_card: str | None = None

    @classmethod
    def from_imitation_name(cls, name: str | None) -> "Arch | None":
        """Return the arch with a name such as rtx3090-on-90, or None if the name is not of that kind."""
        name_match = _IMITATION_NAME.fullmatch(name or "")
        if not name_match or name_match["card"] not in IMITATED_CARDS:
            return None
        return cls((int(name_match["sm"]),), as_card=name_match["card"])

    @property
    def imitated_card(self) -> ImitatedCard | None:
        """The card whose code paths the build takes, or None for an ordinary build."""
        return IMITATED_CARDS[self.as_card] if self.as_card else None

    @property
    def code_sms(self) -> tuple[int, ...]:
        """The compute capabilities whose code paths are compiled."""
        return (self.imitated_card.sm,) if self.imitated_card else self.sms

    @property
    def names(self) -> list[str]:
        """Each arch as nvcc names it, without `sm_`."""
        suffix_by_sm = {int(name[:-1]): name[-1] for name in self.suffixed}
        return [f"{sm}{suffix_by_sm.get(sm, '')}" for sm in self.sms]

    def __str__(self) -> str:
        if self.as_card:
            return f"{self.as_card}-on-{self.sms[0]}"
        return "+".join(self.names) or "cpu"

    def runs_on(self, card_sm: int) -> bool:
        """Return whether this build runs on a card with this compute capability.

        Device code also runs on the later minor versions of its generation, unless it is for one card alone.
        """
        for sm, name in zip(self.sms, self.names, strict=True):
            is_specific = name.endswith("a") or f"{name}a" in _ALWAYS_SPECIFIC
            is_later_minor_version = sm // 10 == card_sm // 10 and sm < card_sm
            if sm == card_sm or (is_later_minor_version and not is_specific):
                return True
        return False


def split_entries(values: Iterable[str]) -> list[str]:
    """Return one entry for each build, from values that may be lists themselves, as "86;120" or "86 120"."""
    entries = []
    for value in values:
        for part in re.split(r"[,;]", value):
            entries += _SPACE_BETWEEN_ARCHES.split(part.strip())
    return [entry for entry in entries if entry]


def parse_arch(entry: str) -> Arch | None:
    """Return the arch of one build, or None for `native`, which depends on the machine. Raises ValueError."""
    name = entry.strip().lower()
    if name == "native":
        return None
    if name == "cpu":
        return Arch()
    sms_with_suffixes = sorted({_parse_sm(part.strip()) for part in name.split("+")})
    sms = tuple(sm for sm, _ in sms_with_suffixes)
    if len(set(sms)) < len(sms):
        raise ValueError(f"'{name}' names one arch twice; for a build of each, put a comma between them")
    suffixed = tuple(f"{sm}{suffix}" for sm, suffix in sms_with_suffixes if suffix)
    return Arch(sms, suffixed)


def _parse_sm(name: str) -> tuple[int, str]:
    """Return the compute capability and the suffix that a number or a card's name stands for."""
    if numeric := _NUMERIC_ARCH.fullmatch(name):
        sm = int(numeric["major"] + numeric["minor"])
        suffix = numeric["suffix"]
        if sm in KNOWN_SMS:
            if suffix and sm < _FIRST_SM_WITH_SUFFIX[suffix]:
                raise ValueError(f"nvcc has no arch {sm}{suffix}; write {sm}")
            if f"{sm}{suffix}" in _ALWAYS_SPECIFIC:
                suffix = ""
            return sm, suffix
    if card_sm := _find_sm_of_card(name):
        return card_sm, ""
    remark = ""
    if re.fullmatch(r"1[1-3][.]?[0-9]", name):
        remark = " (it looks like a toolkit version, which goes in build.cuda_toolkit)"
    raise ValueError(
        f"'{name}' is not a CUDA arch{remark}; "
        f"valid values are cpu, native, a card such as 3090, and {', '.join(map(str, KNOWN_SMS))}"
    )


def _find_sm_of_card(name: str) -> int | None:
    """Return the compute capability of a card with a lower-case name such as `geforce rtx 3090 ti`."""
    with_joined_size = re.sub(r"(?<=\d) gb", "gb", name)
    words = re.findall(r"[a-z0-9]+", with_joined_size)
    model = "".join(word for word in words if not _IGNORED_WORD.fullmatch(word))
    model = _BRAND_OR_SUFFIX.sub("", model)
    for pattern, sm in _SM_BY_CARD_PATTERN.items():
        if re.fullmatch(pattern, model):
            return sm
    return None


def choose_arches(entries: Iterable[str]) -> list[Arch]:
    """Return the arch of each build to make. With no entry there is one build, for the cards present or the CPU."""
    requested = split_entries(entries)
    if not requested and not gpu.list_cards():
        events.note("No NVIDIA GPU was found and no arch was given: building for the CPU.")
        return [Arch()]
    if not requested:
        requested = ["native"]
    arches = []
    for entry in requested:
        try:
            arch = parse_arch(entry)
        except ValueError as error:
            raise UsageError(f"{error}.", _hint_to_name_arch(), id="invalid-arch") from error
        arches.append(_native_arch() if arch is None else arch)
    return list(dict.fromkeys(arches))


def choose_arches_as_card(card_name: str, entries: Iterable[str]) -> list[Arch]:
    """Return the arch of each build that takes a card's code paths.

    The entries name the cards that will really run the builds. With no entry, that is this machine's card.
    """
    card = IMITATED_CARDS[card_name]
    requested = split_entries(entries)
    if not requested and not gpu.list_cards():
        raise UsageError(
            f"--as-card {card_name} needs an NVIDIA GPU and its driver, and none was found.",
            f"Run it on a machine with a card of arch {card.sm} or newer.",
            id="as-card-without-gpu",
        )
    arches = []
    for real_arch in choose_arches(requested):
        if len(real_arch.sms) != 1:
            raise UsageError(
                f"--as-card {card_name} runs on a card of one CUDA arch, and not on arch {real_arch}.",
                f"Name the arch of the card to use, as in --arch 90. Cards present: {gpu.describe_cards()}.",
                id="as-card-needs-one-arch",
            )
        if real_arch.sms[0] < card.sm:
            raise UsageError(
                f"A card of arch {real_arch} is too old for the code of an {card.title}, which has arch {card.sm}.",
                f"Use a card of arch {card.sm} or newer. Cards present: {gpu.describe_cards()}.",
                id="card-too-old-to-imitate",
            )
        arches.append(Arch(real_arch.sms, as_card=card_name))
    return list(dict.fromkeys(arches))


def describe_imitations(arch_names: Iterable[str | None]) -> list[str]:
    """Return, for each name of an arch that imitates a card, a clause that says what its results are worth."""
    clauses = []
    for name in dict.fromkeys(arch_names):
        arch = Arch.from_imitation_name(name)
        if arch and arch.imitated_card:
            title = arch.imitated_card.title
            clauses.append(
                f"the code paths of an {title} on a card of arch {arch.sms[0]}, not a run on an {title}"
            )
    return clauses


def _native_arch() -> Arch:
    """Return the arch of one build for all the cards present. Raises `UsageError` if there are none."""
    if not gpu.list_cards():
        raise UsageError(
            "arch 'native' needs an NVIDIA GPU and its driver, and none was found; "
            f"valid values here are cpu and {', '.join(map(str, KNOWN_SMS))}.",
            _hint_to_name_arch(),
            id="native-arch-without-gpu",
        )
    return Arch(tuple(sorted({card.sm for card in gpu.list_cards()})))


def _hint_to_name_arch() -> str:
    return f"Name an arch, as in --arch 86. Cards present: {gpu.describe_cards()}."
