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
    template: str | None = None  # what the instances of a kernel template share

    def __str__(self) -> str:
        if self.kernel:
            return f"the kernel {self.kernel}"
        if self.function:
            return f"{self.file}:{self.line} in {self.function}"
        return f"{self.file}:{self.line}"

    @property
    def identity(self) -> tuple[object, ...]:
        """What names the same line or kernel in the entries of every release."""
        if self.kernel:
            return (self.symbol or self.kernel,)
        return (self.file, self.line, self.function)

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
    """How much of one patch ran in one build.

    A line ran if all of its changed pieces did, and a function ran if one of its changed lines did.
    """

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
    launched_templates: tuple[str, ...] = ()  # the kernel templates of which a changed instance was launched
    uncompiled: tuple[str, ...] = ()  # the source files with changes that this build did not compile

    @classmethod
    def of(cls, arch: str | None, change: Change, trace: Trace) -> Self:
        lines = {(place.file, place.line) for place in change.places}
        functions = {(place.file, place.function) for place in change.places if place.function}
        unfinished = {
            (place.file, place.line, place.function) for place in change.places if not trace.ran(place)
        }
        entered = {
            (place.file, place.function)
            for place in change.places
            if (place.file, place.line, place.function) not in unfinished
        }
        launched_templates = {kernel.template for kernel in change.kernels if kernel.symbol in trace.kernels}
        missed = [
            Missed(file=place.file, line=place.line, function=place.function, kernel=None)
            for place in change.places
            if not trace.ran(place)
        ]
        missed += [
            Missed(
                file=kernel.file,
                line=None,
                function=None,
                kernel=kernel.name,
                symbol=kernel.symbol,
                template=kernel.template,
            )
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
            launched_templates=tuple(sorted(launched_templates)),
            uncompiled=change.uncompiled,
        )
        return whole._with_missed(missed, sorted(functions - entered))

    @property
    def changes_code(self) -> bool:
        return bool(self.lines.changed or self.kernels.changed)

    @property
    def any_ran(self) -> bool:
        """Whether a whole changed line ran, or a changed kernel was launched.

        A function has run only if a whole line of it has, except in evidence of format 1, which keeps its verdict.
        """
        return bool(self.lines.run or self.functions.run or self.kernels.run)

    @property
    def in_missed_functions(self) -> list[Missed]:
        """What was missed in the functions, kernel templates, constants and types of which nothing ran."""
        lacking = []
        for missed in self.missed:
            if missed.kernel:
                is_covered = missed.template in self.launched_templates
            elif missed.function:
                is_covered = (missed.file, missed.function) not in self.missed_functions
            else:
                is_covered = False
            if not is_covered:
                lacking.append(missed)
        return lacking

    def merged(self, other: "Reach") -> Self:
        """What either of two checks of the same patch reached."""
        still_missed = {missed.identity for missed in other.missed}
        missed = [missed for missed in self.missed if missed.identity in still_missed]
        both = self._with_missed(
            missed, [name for name in self.missed_functions if name in other.missed_functions]
        )
        return both.replace(
            at_least=(self.at_least or other.at_least) and both.lines.run < both.lines.changed,
            launched_templates=tuple(sorted({*self.launched_templates, *other.launched_templates})),
            uncompiled=tuple(sorted({*self.uncompiled, *other.uncompiled})),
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
    if not said:
        said.append("no machine code changed")
    return "; ".join([*said, *_describe_uncompiled(reaches)])


def _describe_uncompiled(reaches: Sequence[Reach]) -> list[str]:
    """Name the patches that were not compiled, or only in part, with one phrase for each arch."""
    patches_by_arch: dict[str | None, list[str]] = {}
    for reach in reaches:
        if reach.uncompiled:
            name = f"part of {reach.patch}" if reach.changes_code else reach.patch
            patches_by_arch.setdefault(reach.arch, []).append(name)
    has_several_arches = len({reach.arch for reach in reaches}) > 1
    phrases = []
    for arch, names in patches_by_arch.items():
        build = f"the build for {arch}" if has_several_arches else "this build"
        phrases.append(f"not compiled in {build}: {', '.join(names)}")
    return phrases
