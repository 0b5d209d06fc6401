"""What each patch changes in one build, as plain values, and what a run must show for it to count as run."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class Need(StrEnum):
    """What must be true of a line's counters."""

    LINE = "line"  # some of it ran
    BLOCKS = "blocks"  # all of it ran
    BRANCHES = "branches"  # each of its branches went every way


@dataclass(frozen=True)
class Probe:
    """A line to look at. If there is none or it has no counter, the lines of the statement stand in.

    Lines are numbered as in the compiled tree.
    """

    file: str
    line: int | None
    statement: tuple[int, int]  # its first and last line
    need: Need


@dataclass(frozen=True)
class Site:
    """A changed piece of one line. It ran if any of its probes did."""

    file: str
    line: int
    function: str | None = None
    probes: frozenset[Probe] = frozenset()
    required: bool = False  # it counts as changed code even if no probe has a counter
    device: bool = False  # device code holds it or uses it


@dataclass(frozen=True)
class Witness:
    """Lines of the compiled tree that all have to meet `need`."""

    file: str
    lines: tuple[int, ...]
    need: Need


@dataclass(frozen=True)
class Place:
    """A changed piece of a host line. It ran if any of its witnesses holds, and may have none."""

    file: str
    line: int  # in the patched tree
    function: str | None  # None for a constant, a table or a type
    witnesses: frozenset[Witness] = frozenset()


@dataclass(frozen=True)
class Kernel:
    symbol: str
    name: str  # the symbol as C++ spells it
    file: str | None = None  # the file that defines it, or else the unit that it is compiled in
    sms: tuple[int, ...] = ()  # the arches for which it changed

    @property
    def template(self) -> str:
        """Identify the kernel's function in the source. All instances of a template have the same one."""
        name, bracket, _ = self.name.partition("<")
        if not bracket:
            return self.symbol
        return f"{self.file}:{name}" if self.file else name


@dataclass(frozen=True)
class UnitChange:
    """What one patch changes in one unit. Its sites have the line numbers of the patched tree."""

    output: str  # the unit's object, from the build folder
    sites: frozenset[Site] = frozenset()
    kernels: tuple[Kernel, ...] = ()
    # The object has its old size and a use of __LINE__ has moved, so its instructions may be the old ones.
    may_have_only_moved: bool = False


@dataclass(frozen=True)
class PatchChanges:
    """The lines, functions and kernels that one patch changes in a build."""

    patch: str
    units: tuple[UnitChange, ...] = ()
    uncompiled: tuple[str, ...] = ()  # the changed source files that the build did not read

    @property
    def sites(self) -> set[Site]:
        return {site for unit in self.units for site in unit.sites}

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple({kernel.symbol: kernel for unit in self.units for kernel in unit.kernels}.values())


@dataclass(frozen=True)
class ChangeSet:
    """What a series changes in a build. It chooses the cases of a plan, and then the lines to count."""

    patches: tuple[PatchChanges, ...] = ()


@dataclass(frozen=True)
class Change:
    """One patch's changes, with the counters that can show them running.

    With no place and no kernel, it leaves the machine code alone.
    """

    patch: str
    places: tuple[Place, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    unknown: str | None = None  # why its host lines can't be listed or counted
    uncompiled: tuple[str, ...] = ()  # the source files with changes that this build did not compile


@dataclass(frozen=True)
class CoveragePlan:
    changes: tuple[Change, ...] = ()
    side_build: Path | None = None  # the folder of the instrumented programs, if any place has a witness
    gcov: Path | None = None
    sms: tuple[int, ...] = ()  # that the build has code for

    def unchanged_on(self, cards: Collection[int]) -> frozenset[str]:
        """The changed kernels whose launch shows nothing, since one of these cards runs their old code."""
        in_use = {max((sm for sm in self.sms if sm <= card), default=0) for card in cards} - {0}
        kernels = (kernel for change in self.changes for kernel in change.kernels)
        return frozenset(kernel.symbol for kernel in kernels if not in_use.issubset(kernel.sms))


@dataclass(frozen=True)
class Trace:
    """What some runs reached of a plan."""

    witnesses: frozenset[Witness] = frozenset()
    kernels: frozenset[str] = frozenset()  # by symbol

    def __add__(self, other: "Trace") -> "Trace":
        return Trace(self.witnesses | other.witnesses, self.kernels | other.kernels)

    def ran(self, place: Place) -> bool:
        return not self.witnesses.isdisjoint(place.witnesses)

    def can_grow(self, change: Change) -> bool:
        """Whether another run of the side build could show more of a change."""
        return any(place.witnesses and not self.ran(place) for place in change.places)
