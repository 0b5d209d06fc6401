"""Comparing a patched build with the unpatched one, unit by unit."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from buildtool import store
from buildtool.builder.products import Built
from buildtool.builder.workspace import Workspace
from buildtool.changes import attribution, cubins, units
from buildtool.changes.attribution import Version
from buildtool.changes.change_set import Kernel, Need, Probe, Site
from buildtool.changes.units import Commands, CompileFailure, Compiler, Text, Unit
from buildtool.source.gitstore import GitStore

_BATCH = 32  # units whose preprocessed text is in memory at once
_ALL_LINES = (1, 10**9)


@dataclass(frozen=True)
class Side:
    """A build with the commands that made it."""

    built: Built
    commands: Commands


@dataclass(frozen=True)
class Finding:
    """What one patch changes in one unit."""

    patch: int
    unit: Unit
    sites: frozenset[Site] = frozenset()
    kernels: tuple[Kernel, ...] = ()
    may_have_only_moved: bool = False  # as in `UnitChange`


class Survey:
    """Finds what each patch changes.

    `trees` has the unpatched tree, then the one after each patch; a stage is an index into them.
    The workspace is at the last, and `work` is an empty folder.
    """

    def __init__(
        self,
        git: GitStore,
        trees: Sequence[str],
        old: Side,
        new: Side,
        workspace: Workspace,
        work: Path,
        jobs: int,
    ) -> None:
        self._git, self._trees, self._old, self.new = git, trees, old, new
        self.workspace, self._work, self.jobs = workspace, work, jobs
        self._old_units = {unit.output: unit for unit in old.commands.units}
        self._new_units = {unit.output: unit for unit in new.commands.units}
        self._edits = [git.changes(before, after) for before, after in pairwise(trees)]
        read = {file for unit in new.commands.units for file in unit.reads}
        others = new.built.inputs() - read  # CMake's files, and those from which code is generated
        self._configuring = [at for at, edits in enumerate(self._edits) if others & edits.keys()]

    def findings(self) -> list[Finding]:
        """Return what each patch changes."""
        changed = [unit for unit in self.new.commands.units if self._differs(unit)]
        found = self._other_changes()
        old_cubins: dict[str, Path] = {}
        old_kernels: cubins.Kernels = {}
        if any(unit.is_cuda for unit in changed):
            old_cubins = cubins.extract(
                [self._old.built.bin_dir / name for name in self._old.built.files], self._work / "old"
            )
            old_kernels = cubins.read(old_cubins)
        for start in range(0, len(changed), _BATCH):
            batch = changed[start : start + _BATCH]
            texts = self._texts(batch)
            for unit in batch:
                found += self._host(unit, texts[unit])
                if unit.is_cuda:
                    found += self._device(unit, old_kernels, old_cubins)
        return found

    def unit(self, output: str) -> Unit:
        """Return the unit that makes an object, in the patched build or else in the unpatched one."""
        return self._new_units.get(output) or self._old_units[output]

    def compiler_with(self, edits: Mapping[str, bytes]) -> Compiler:
        """Return a compiler for a copy of the patched tree in which some files are replaced."""
        return self._compiler_for(self._git.edited(self._trees[-1], edits))

    def has_only_moved(self, unit: Unit) -> bool:
        """Whether the unit compiles to the same object with and without the series, line numbers aside."""
        return self._same_code(unit, 0, len(self._edits))

    def leaves_code_alone(self, patch: int, unit: Unit) -> bool:
        """Whether the unit compiles to the same object before and after a patch, line numbers aside."""
        return patch not in self._configuring and self._same_code(unit, patch, patch + 1)

    def _differs(self, unit: Unit) -> bool:
        old = self._old_units.get(unit.output)
        return old is None or old.sha256 != unit.sha256

    def _patches(self, unit: Unit) -> list[int]:
        """The patches that may have changed a unit."""
        old = self._old_units.get(unit.output)
        files = unit.reads | (old.reads if old else frozenset())
        touching = {at for at, edits in enumerate(self._edits) if files & edits.keys()}
        if old is None or old.command != unit.command:
            touching.update(self._configuring)
        return sorted(touching) or list(range(len(self._edits)))

    def _as_compiled(self, unit: Unit, stage: int) -> Unit:
        """The unit with the command that it has after `stage` patches."""
        if all(patch >= stage for patch in self._configuring):
            return self._old_units.get(unit.output, unit)
        return unit

    def _compiler(self, stage: int) -> Compiler:
        """A compiler for the tree after `stage` patches."""
        if self._trees[stage] == self._trees[-1]:
            return Compiler(self.workspace, self.workspace.root)
        return self._compiler_for(self._trees[stage])

    def _compiler_for(self, tree: str) -> Compiler:
        root = self._work / tree
        if not root.exists():
            root.mkdir()
            read = {file for side in (self._old, self.new) for u in side.commands.units for file in u.reads}
            self._git.check_out_files(tree, read.union(*self._edits), root / "src")
        return Compiler(self.workspace, root)

    def _text(self, unit: Unit, stage: int, sm: str | None = None) -> Text | None:
        try:
            return self._compiler(stage).preprocess(self._as_compiled(unit, stage), sm)
        except CompileFailure:
            if stage == len(self._edits):
                raise
            return None

    def _stages(self, unit: Unit) -> list[int]:
        return [*self._patches(unit), len(self._edits)]

    def _texts(self, batch: Sequence[Unit]) -> dict[Unit, list[Text | None]]:
        """Each unit before each of its patches, and at the end."""
        for stage in {stage for unit in batch for stage in self._stages(unit)}:
            self._compiler(stage)  # checks out before the threads start
        with ThreadPoolExecutor(self.jobs) as pool:
            texts = pool.map(lambda unit: [self._text(unit, at) for at in self._stages(unit)], batch)
            return dict(zip(batch, texts, strict=True))

    def _sites(self, unit: Unit, texts: Sequence[Text | None]) -> Mapping[int, set[Site]]:
        *before, final = texts
        assert final is not None
        patches = self._patches(unit)
        versions = [Version(at, self._trees[at], text) for at, text in zip(patches, before, strict=True)]
        return attribution.sites(self._git, versions, self._trees[-1], final)

    def _host(self, unit: Unit, texts: list[Text | None]) -> list[Finding]:
        """The changed host code of a unit, given its text at each of its stages."""
        old = self._old_units.get(unit.output)
        first, final = texts[0], texts[-1]
        may_have_only_moved = False
        if old is None:
            texts = [None, *texts[1:]]
        elif first and final and (old.options, old.generated) == (unit.options, unit.generated):
            if first.digest == final.digest:
                return []
            may_have_only_moved = (
                old.size == unit.size
                and not unit.is_cuda
                and units.numbered_lines(first) != units.numbered_lines(final)
            )
        found = defaultdict(set, self._sites(unit, texts))
        # Telling takes two compilations. A changed statement is almost always other code, so the cases don't wait.
        has_statement = any(site.probes for sites in found.values() for site in sites)
        if may_have_only_moved and not has_statement:
            if self.has_only_moved(unit):
                return []
            may_have_only_moved = False
        for patch, (before, after) in zip(self._patches(unit), pairwise(texts), strict=True):
            if not found[patch] and attribution.is_unexplained(before, after):
                found[patch].add(Site(unit.source, 1))
        for patch in self._configuring:
            is_only_listed = old is None and not any(
                site.probes for sites in found.values() for site in sites
            )
            if is_only_listed or (old is not None and old.options != unit.options):
                anywhere = Probe(unit.source, None, _ALL_LINES, Need.LINE)
                found[patch].add(Site(unit.source, 1, probes=frozenset([anywhere])))
            if old is not None and old.generated != unit.generated:
                found[patch].add(Site(unit.source, 1))
        return [
            Finding(patch, unit, frozenset(sites), may_have_only_moved=may_have_only_moved)
            for patch, sites in found.items()
            if sites
        ]

    def _other_changes(self) -> list[Finding]:
        """Units that are no longer built, and links with other flags. No counter can show either."""
        outputs = {unit.output for unit in self.new.commands.units}
        found = []
        for unit in self._old.commands.units:
            if unit.output not in outputs:
                deleting = [at for at, edits in enumerate(self._edits) if unit.source in edits]
                site = frozenset([Site(unit.source, 1)])
                found += [Finding(at, unit, site) for at in deleting[-1:] or self._configuring]
        if _link_flags(self._old.commands) != _link_flags(self.new.commands):
            for at in self._configuring:
                site = frozenset([Site(min(self._edits[at].keys() & self.new.built.inputs()), 1)])
                found.append(Finding(at, self.new.commands.units[0], site))
        return found

    def _same_code(self, unit: Unit, before: int, after: int) -> bool:
        def code(stage: int) -> bytes:
            compiled = self._as_compiled(unit, stage)
            return (
                self._compiler(stage)
                .compile_without_line_numbers(compiled, self._work / "unit.o")
                .read_bytes()
            )

        try:
            return code(before) == code(after)
        except CompileFailure:
            return False

    def _device(self, unit: Unit, old: cubins.Kernels, same: Mapping[str, Path]) -> list[Finding]:
        """The changed kernels of a unit, given the unpatched build's kernels and cubins."""
        with store.scratch("cubins") as folder:
            new = cubins.read(cubins.extract([self.workspace.build / unit.output], folder), unless_in=same)
        if not cubins.changed(old, new):
            return []
        patches = self._patches(unit)
        passes = [[self._text(unit, at, sm) for at in self._stages(unit)] for sm in units.architectures(unit)]
        moved = {
            pair
            for texts in passes
            for at, before in enumerate(texts)
            for after in texts[at + 1 :]
            if before and after
            for pair in units.moved_lines(before, after)
        }
        symbols = cubins.changed(old, new, moved)
        authors = {
            at for texts in passes for at, sites in self._sites(unit, texts).items() if _on_device(sites)
        }
        if self._as_compiled(unit, 0).options != unit.options:
            authors.update(self._configuring)
        if not authors or symbols - old.keys():  # host code can ask for another instance of a template
            authors.update(patches)
        owned = {min(authors): symbols}
        if symbols and len(authors) > 1:
            states = [old, *(self._kernels(unit, at) for at in sorted(authors)[1:]), new]
            owned = {
                at: symbols & cubins.changed(before, after, moved)
                for at, (before, after) in zip(sorted(authors), pairwise(states), strict=True)
            }
            owned[max(authors)] |= symbols.difference(*owned.values())
        by_arch = cubins.changed_by_arch(old, new, moved)
        final = passes[0][-1]
        assert final is not None
        found = []
        for at, own in owned.items():
            kernels = [replace(kernel, file=_file_of(kernel, unit, final)) for kernel in cubins.named(own)]
            if kernels:
                found.append(Finding(at, unit, kernels=cubins.with_arches(kernels, by_arch)))
        return found

    def _kernels(self, unit: Unit, stage: int) -> cubins.Kernels:
        """The unit's kernels after `stage` patches; none if it doesn't compile there."""
        with store.scratch("cubins") as folder:
            try:
                made = self._compiler(stage).compile(self._as_compiled(unit, stage), folder / "unit.o")
            except CompileFailure:
                return {}
            return cubins.read(cubins.extract([made], folder / "cubins"))


def _file_of(kernel: Kernel, unit: Unit, text: Text) -> str:
    """Return the file that defines a kernel, which is the same for all instances of a template."""
    name = kernel.name.partition("<")[0].rpartition(":")[2].encode()
    definition = re.compile(rb"__attribute__\(\(global\)\)[^;{]*\b%s\s*\([^;{]*\{" % re.escape(name))
    for path, code in text.files.items():
        if name in code and definition.search(code):
            return path
    return unit.source


def _on_device(sites: Iterable[Site]) -> bool:
    return any(site.device for site in sites)


def _link_flags(commands: Commands) -> dict[str, list[str]]:
    return {link.output: [w for w in link.command.split() if not w.endswith(".o")] for link in commands.links}
