"""How much of each patch ran, as the JSON of `verify`, evidence and the index give it."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Self

from buildtool.changes.change_set import Change, Trace
from buildtool.document import Document


class Count(Document):
    changed: int
    run: int

    def with_missed(self, missed: int) -> Self:
        return self.replace(run=self.changed - missed)


class Missed(Document):
    """A changed line or kernel that did not run. A constant, a table or a type has no function."""

    file: str | None
    line: int | None
    function: str | None
    kernel: str | None
    symbol: str | None = None  # of the kernel

    def __str__(self) -> str:
        if self.kernel:
            return f"the kernel {self.kernel}"
        if self.function:
            return f"{self.file}:{self.line} in {self.function}"
        return f"{self.file}:{self.line}"

    @property
    def remedy(self) -> str:
        """What a recipe needs in order to run it."""
        path = PurePath(self.file or "")
        if path.parent.match("src/models"):
            return f"a profile with a model of the architecture {path.stem}"
        if self.kernel:
            return "a profile whose tensor types, shapes and flags launch it"
        return "a profile whose model and flags reach it"


class Reach(Document):
    """One patch in one build. A line ran if all of its changed pieces did, and a function if any did."""

    arch: str | None
    patch: str
    lines: Count
    functions: Count
    kernels: Count
    missed: tuple[Missed, ...]
    missed_functions: tuple[tuple[str, str], ...]  # the file and the name of each
    unknown: str | None  # why its host code could not be counted
    at_least: bool = False  # not every case was counted, so more lines may have run
    needs_cuda: bool = False  # it says that it is for CUDA, and this is a CPU build

    @classmethod
    def of(cls, arch: str | None, change: Change, trace: Trace) -> Self:
        lines = {(place.file, place.line) for place in change.places}
        functions = {(place.file, place.function) for place in change.places if place.function}
        entered = {(place.file, place.function) for place in change.places if trace.ran(place)}
        missed = [
            Missed(file=place.file, line=place.line, function=place.function, kernel=None)
            for place in change.places
            if not trace.ran(place)
        ]
        missed += [
            Missed(file=kernel.file, line=None, function=None, kernel=kernel.name, symbol=kernel.symbol)
            for kernel in change.kernels
            if kernel.symbol not in trace.kernels
        ]
        whole = cls(
            arch=arch,
            patch=change.patch,
            lines=Count(changed=len(lines), run=0),
            functions=Count(changed=len(functions), run=0),
            kernels=Count(changed=len(change.kernels), run=0),
            missed=(),
            missed_functions=(),
            unknown=change.unknown,
        )
        return whole._with_missed(missed, sorted(functions - entered))

    @property
    def changes_code(self) -> bool:
        return bool(self.lines.changed or self.kernels.changed)

    @property
    def any_ran(self) -> bool:
        return bool(self.lines.run or self.functions.run or self.kernels.run)

    def merged(self, other: "Reach") -> Self:
        """What either of two checks of the same patch reached."""
        still = set(other.missed)
        missed = [each for each in self.missed if each in still]
        both = self._with_missed(
            missed, [name for name in self.missed_functions if name in other.missed_functions]
        )
        return both.replace(
            at_least=(self.at_least or other.at_least) and both.lines.run < both.lines.changed
        )

    def __str__(self) -> str:
        return describe([self])

    def _with_missed(self, missed: Sequence[Missed], functions: Sequence[tuple[str, str]]) -> Self:
        return self.replace(
            lines=self.lines.with_missed(len({(each.file, each.line) for each in missed if each.line})),
            functions=self.functions.with_missed(len(functions)),
            kernels=self.kernels.with_missed(sum(bool(each.kernel) for each in missed)),
            missed=tuple(dict.fromkeys(missed)),
            missed_functions=tuple(functions),
        )


def merge(reaches: Iterable[Reach]) -> tuple[Reach, ...]:
    """Return one entry for each arch and patch, with all that any of its entries reached."""
    merged: dict[tuple[object, ...], Reach] = {}
    for reach in reaches:
        key = (reach.arch, reach.patch, reach.unknown, reach.lines.changed, reach.kernels.changed)
        merged[key] = merged[key].merged(reach) if key in merged else reach
    return tuple(merged.values())


def describe(reaches: Sequence[Reach] | None) -> str:
    """Say in a few words how much of these patches ran."""
    if reaches is None:
        return "reach was not measured"
    if not reaches:
        return "there is no patch to reach"
    counted = [reach for reach in reaches if not reach.unknown]
    totals = {
        "lines": [reach.lines for reach in counted],
        "functions": [reach.functions for reach in counted],
        "kernels": [reach.kernels for reach in reaches],
    }
    parts = [
        f"{sum(count.run for count in counts):,} of {changed:,} changed {what}"
        for what, counts in totals.items()
        if (changed := sum(count.changed for count in counts))
    ]
    said = []
    if parts:
        at_least = "at least " if any(reach.at_least for reach in counted) else ""
        said.append(f"{at_least}{', '.join(parts)} ran")
    for why in dict.fromkeys(reach.unknown for reach in reaches if reach.unknown):
        said.append(f"can't tell which host code ran, since {why}")
    return "; ".join(said) or "no machine code changed"
