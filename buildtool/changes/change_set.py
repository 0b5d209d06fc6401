"""Plain values that say what each patch changes in one build, and what a run must show to cover those changes.

There are two stages. A `ChangeSet` comes from the source alone. Its *sites* are `ChangedToken`s, each with
*probes* that say which lines to look at. A `CoveragePlan` is made once the side build, which has coverage
counters, exists. Its *places* are `ChangedLine`s, and their *witnesses* are `CoverageCondition`s on real counters.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class CounterRequirement(StrEnum):
    """What must be true of a line's coverage counters."""

    LINE = "line"  # some of the line ran
    BLOCKS = "blocks"  # all of the line ran
    BRANCHES = "branches"  # each branch on the line went every way


@dataclass(frozen=True)
class LineProbe:
    """A line whose counters can show that a change ran.

    If `line` is None or has no counter, the lines of the statement stand in. Lines are numbered as in the
    compiled tree.
    """

    file: str
    line: int | None
    statement: tuple[int, int]  # its first and last line
    need: CounterRequirement


@dataclass(frozen=True)
class ChangedToken:
    """A changed token, or the point of a deletion. It ran if any of its probes did."""

    file: str
    line: int
    function: str | None = None
    probes: frozenset[LineProbe] = frozenset()
    required: bool = False  # whether it counts as changed code even if no probe has a counter
    device: bool = False  # whether device code holds it or uses it


@dataclass(frozen=True)
class CoverageCondition:
    """A condition on the coverage counters: all these lines of the compiled tree meet `need`."""

    file: str
    lines: tuple[int, ...]
    need: CounterRequirement


@dataclass(frozen=True)
class ChangedLine:
    """A changed piece of a line of host code. It ran if any condition in `witnesses` holds, and may have none."""

    file: str
    line: int  # in the patched tree
    function: str | None  # None for a constant, a table or a type
    witnesses: frozenset[CoverageCondition] = frozenset()


@dataclass(frozen=True)
class Kernel:
    """A CUDA kernel whose machine code has changed. Each instance of a template is a kernel of its own."""

    symbol: str
    name: str  # the symbol as C++ spells it
    file: str | None = None  # the file that defines it, or else the unit that it is compiled in
    sms: tuple[int, ...] = ()  # the arches for which it changed

    @property
    def template(self) -> str:
        """A key for the kernel's function in the source, which is the same for all instances of a template."""
        name, bracket, _ = self.name.partition("<")
        if not bracket:
            return self.symbol
        return f"{self.file}:{name}" if self.file else name


@dataclass(frozen=True)
class UnitChange:
    """What one patch changes in one unit. Its sites have the line numbers of the patched tree."""

    output: str  # the unit's object file, relative to the build folder
    sites: frozenset[ChangedToken] = frozenset()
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
    def sites(self) -> set[ChangedToken]:
        """The changed tokens of all units."""
        sites: set[ChangedToken] = set()
        for unit in self.units:
            sites |= unit.sites
        return sites

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The changed kernels of all units, with each symbol listed once."""
        kernels_by_symbol = {}
        for unit in self.units:
            for kernel in unit.kernels:
                kernels_by_symbol[kernel.symbol] = kernel
        return tuple(kernels_by_symbol.values())


@dataclass(frozen=True)
class ChangeSet:
    """What a series changes in a build. It chooses the cases of a plan, and then the lines to count."""

    patches: tuple[PatchChanges, ...] = ()


@dataclass(frozen=True)
class PatchCoveragePlan:
    """One patch's changes, with the counters that can show them running.

    A patch with no place and no kernel leaves the machine code alone.
    """

    patch: str
    places: tuple[ChangedLine, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    unknown: str | None = None  # why its host lines can't be listed or counted
    uncompiled: tuple[str, ...] = ()  # the source files with changes that this build did not compile


@dataclass(frozen=True)
class CoveragePlan:
    """The changes of every patch of a series, and the programs with which their coverage is measured."""

    changes: tuple[PatchCoveragePlan, ...] = ()
    side_build: Path | None = None  # the folder of the instrumented programs, if any place has a witness
    gcov: Path | None = None
    sms: tuple[int, ...] = ()  # the arches that the build has code for

    def kernels_unchanged_on(self, cards: Collection[int]) -> frozenset[str]:
        """Return the symbols of the changed kernels for which a card of one of these arches runs the old code.

        A launch of such a kernel shows nothing about the change.
        """
        # A card runs the code for the newest arch that is not above its own.
        sms_in_use = set()
        for card_sm in cards:
            runnable_sms = [sm for sm in self.sms if sm <= card_sm]
            if runnable_sms:
                sms_in_use.add(max(runnable_sms))
        symbols: set[str] = set()
        for change in self.changes:
            symbols.update(kernel.symbol for kernel in change.kernels if not sms_in_use.issubset(kernel.sms))
        return frozenset(symbols)


@dataclass(frozen=True)
class Coverage:
    """What some runs covered of a coverage plan: the conditions that held, and the kernels that were launched."""

    witnesses: frozenset[CoverageCondition] = frozenset()
    kernels: frozenset[str] = frozenset()  # by symbol

    def __add__(self, other: "Coverage") -> "Coverage":
        return Coverage(self.witnesses | other.witnesses, self.kernels | other.kernels)

    def has_run(self, place: ChangedLine) -> bool:
        """Return whether the runs are known to have executed a changed line."""
        return not self.witnesses.isdisjoint(place.witnesses)

    def can_cover_more_of(self, change: PatchCoveragePlan) -> bool:
        """Return whether another run of the side build could cover more of a patch's changes."""
        return any(place.witnesses and not self.has_run(place) for place in change.places)
