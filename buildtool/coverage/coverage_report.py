"""How much of each patch ran, as it is recorded in the JSON of `verify`, in evidence and in the index."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Self

from buildtool.changes.change_set import Coverage, PatchCoveragePlan
from buildtool.formats.document import Document

# A longer list of patches gives only their numbers.
_MOST_PATCHES_NAMED_IN_FULL = 2


class CoverageCount(Document):
    """How many lines, functions or kernels a patch changed, and how many of them ran."""

    changed: int
    run: int

    def with_missed(self, missed: int) -> Self:
        """Return the count in which all but `missed` of the changed things ran."""
        return self.replace(run=self.changed - missed)


class MissedCode(Document):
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
        """A key that is equal for the same line or kernel, whichever release of buildtool wrote the entry."""
        if self.kernel:
            return (self.symbol or self.kernel,)
        return (self.file, self.line, self.function)

    @property
    def remedy(self) -> str:
        """A phrase for what a recipe needs in order to run this line or kernel."""
        path = PurePath(self.file or "")
        if path.parent.match("src/models"):
            return f"a profile with a model of the architecture {path.stem}"
        if self.kernel:
            return "a profile whose tensor types, shapes and flags launch it"
        return "a profile whose model and flags reach it"


class PatchCoverage(Document):
    """How much of one patch ran in one build.

    A line ran if all of its changed pieces did, and a function ran if one of its changed lines did.
    """

    arch: str | None
    patch: str
    lines: CoverageCount
    functions: CoverageCount
    kernels: CoverageCount
    missed: tuple[MissedCode, ...]
    missed_functions: tuple[tuple[str, str], ...]  # the file and the name of each
    unknown: str | None  # why its host code could not be counted
    at_least: bool = False  # not every case was counted, so more lines may have run
    needs_cuda: bool = False  # the patch says that it is for CUDA, and this is a CPU build
    launched_templates: tuple[str, ...] = ()  # the kernel templates of which a changed instance was launched
    uncompiled: tuple[str, ...] = ()  # the source files with changes that this build did not compile

    @classmethod
    def from_trace(cls, arch: str | None, change: PatchCoveragePlan, trace: Coverage) -> Self:
        """Return how much of one patch's changes the runs in `trace` reached."""
        lines = {(piece.file, piece.line) for piece in change.places}
        functions = {(piece.file, piece.function) for piece in change.places if piece.function}
        missed_pieces = [piece for piece in change.places if not trace.has_run(piece)]
        incomplete_lines = {(piece.file, piece.line, piece.function) for piece in missed_pieces}
        functions_that_ran = {
            (piece.file, piece.function)
            for piece in change.places
            if (piece.file, piece.line, piece.function) not in incomplete_lines
        }
        missed = [
            MissedCode(file=piece.file, line=piece.line, function=piece.function, kernel=None)
            for piece in missed_pieces
        ]

        launched_templates = set()
        for kernel in change.kernels:
            if kernel.symbol in trace.kernels:
                launched_templates.add(kernel.template)
            else:
                missed_kernel = MissedCode(
                    file=kernel.file,
                    line=None,
                    function=None,
                    kernel=kernel.name,
                    symbol=kernel.symbol,
                    template=kernel.template,
                )
                missed.append(missed_kernel)

        totals = cls(
            arch=arch,
            patch=change.patch,
            lines=CoverageCount(changed=len(lines), run=0),
            functions=CoverageCount(changed=len(functions), run=0),
            kernels=CoverageCount(changed=len(change.kernels), run=0),
            missed=(),
            missed_functions=(),
            unknown=change.unknown,
            launched_templates=tuple(sorted(launched_templates)),
            uncompiled=change.uncompiled,
        )
        return totals._with_missed(missed, sorted(functions - functions_that_ran))

    @property
    def changes_code(self) -> bool:
        """Whether the patch changes any line or kernel that was compiled in this build."""
        return bool(self.lines.changed or self.kernels.changed)

    @property
    def any_ran(self) -> bool:
        """Whether a whole changed line ran, or a changed kernel was launched.

        A function has run only if a whole line of it has, except in evidence of format 1, which keeps its verdict.
        """
        return bool(self.lines.run or self.functions.run or self.kernels.run)

    @property
    def in_missed_functions(self) -> list[MissedCode]:
        """The missed code in those functions, kernel templates, constants and types of which nothing ran."""
        uncovered = []
        for missed in self.missed:
            if missed.kernel:
                is_covered = missed.template in self.launched_templates
            elif missed.function:
                is_covered = (missed.file, missed.function) not in self.missed_functions
            else:
                is_covered = False
            if not is_covered:
                uncovered.append(missed)
        return uncovered

    def merged_with(self, other: "PatchCoverage") -> Self:
        """Return the coverage of the same patch by this check and another together."""
        missed_by_other = {missed.identity for missed in other.missed}
        missed_by_both = [missed for missed in self.missed if missed.identity in missed_by_other]
        functions_missed_by_both = [name for name in self.missed_functions if name in other.missed_functions]
        combined = self._with_missed(missed_by_both, functions_missed_by_both)
        return combined.replace(
            at_least=(self.at_least or other.at_least) and combined.lines.run < combined.lines.changed,
            launched_templates=tuple(sorted({*self.launched_templates, *other.launched_templates})),
            uncompiled=tuple(sorted({*self.uncompiled, *other.uncompiled})),
        )

    def __str__(self) -> str:
        return describe_coverage([self])

    def _with_missed(self, missed: Sequence[MissedCode], missed_functions: Sequence[tuple[str, str]]) -> Self:
        """Return a copy in which exactly this code was missed, with the counts to match."""
        missed_lines = {(code.file, code.line) for code in missed if code.line}
        missed_kernels = [code for code in missed if code.kernel]
        return self.replace(
            lines=self.lines.with_missed(len(missed_lines)),
            functions=self.functions.with_missed(len(missed_functions)),
            kernels=self.kernels.with_missed(len(missed_kernels)),
            missed=tuple(dict.fromkeys(missed)),
            missed_functions=tuple(missed_functions),
        )


def merge_coverage(coverages: Iterable[PatchCoverage]) -> tuple[PatchCoverage, ...]:
    """Return one entry for each arch and patch, with all that any of its entries reached."""
    merged_by_key: dict[tuple[object, ...], PatchCoverage] = {}
    for entry in coverages:
        key = (entry.arch, entry.patch, entry.unknown, entry.lines.changed, entry.kernels.changed)
        if key in merged_by_key:
            merged_by_key[key] = merged_by_key[key].merged_with(entry)
        else:
            merged_by_key[key] = entry
    return tuple(merged_by_key.values())


def describe_coverage(coverages: Sequence[PatchCoverage] | None) -> str:
    """Return a few words on how much of these patches ran. None stands for coverage that was not measured."""
    if coverages is None:
        return "reach was not measured"
    if not coverages:
        return "there is no patch to reach"
    phrases = []
    if totals := _describe_totals(coverages):
        phrases.append(totals)
    for reason in dict.fromkeys(entry.unknown for entry in coverages if entry.unknown):
        phrases.append(f"can't tell which host code ran, since {reason}")
    if not phrases:
        phrases.append("no machine code changed")
    return "; ".join([*phrases, *_describe_uncompiled(coverages)])


def _describe_totals(coverages: Sequence[PatchCoverage]) -> str | None:
    """Return how many of the changed lines, functions and kernels ran, or None if none of them changed."""
    counted = [entry for entry in coverages if not entry.unknown]
    counts_by_noun = {
        "lines": [entry.lines for entry in counted],
        "functions": [entry.functions for entry in counted],
        "kernels": [entry.kernels for entry in coverages],
    }
    totals = []
    for noun, counts in counts_by_noun.items():
        changed = sum(count.changed for count in counts)
        if changed:
            totals.append(f"{sum(count.run for count in counts):,} of {changed:,} changed {noun}")
    if not totals:
        return None
    at_least = "at least " if any(entry.at_least for entry in counted) else ""
    return f"{at_least}{', '.join(totals)} ran"


def _describe_uncompiled(coverages: Sequence[PatchCoverage]) -> list[str]:
    """Return a phrase for each arch that names the patches that were not compiled, or only in part."""
    uncompiled = [entry for entry in coverages if entry.uncompiled]
    has_many = len({entry.patch for entry in uncompiled}) > _MOST_PATCHES_NAMED_IN_FULL
    all_names = {entry.patch for entry in coverages}
    patches_by_arch: dict[str | None, list[str]] = {}
    # Partly compiled patches go last, or "part of" would seem to apply to the others too.
    for entry in sorted(uncompiled, key=lambda entry: entry.changes_code):
        name = _shorten_patch_name(entry.patch, all_names) if has_many else entry.patch
        patches_by_arch.setdefault(entry.arch, []).append(f"part of {name}" if entry.changes_code else name)
    has_several_arches = len({entry.arch for entry in coverages}) > 1
    phrases = []
    for arch, names in patches_by_arch.items():
        build = f"the build for {arch}" if has_several_arches else "this build"
        phrases.append(f"not compiled in {build}: {', '.join(names)}")
    return phrases


def _shorten_patch_name(name: str, all_names: Iterable[str]) -> str:
    """Return a patch's number, or its whole name if it has no number or shares that with another patch."""
    number = name.partition("-")[0]
    numbers = [other.partition("-")[0] for other in all_names]
    return number if number.isdigit() and numbers.count(number) == 1 else name
