"""Working out what each patch of a series changes in one build. It is done once, and kept with the build."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from buildtool import events, store
from buildtool.builder import builder, ninja
from buildtool.builder.builder import Job
from buildtool.builder.products import Built
from buildtool.changes import attribution, uncompiled, units
from buildtool.changes.change_set import ChangeSet, PatchChanges, UnitChange
from buildtool.changes.survey import Finding, Side, Survey
from buildtool.changes.units import Commands
from buildtool.source.gitstore import GitStore

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class SeriesBuilds:
    """A series with the jobs that build it: `stages` has the one before the first patch, then one after each."""

    git: GitStore
    patches: Sequence[str]
    stages: Sequence[Job]
    jobs: int | None

    @cached_property
    def patched(self) -> Built:
        return builder.build(self.git, self.stages[-1], self.jobs, "Compile")

    @cached_property
    def unpatched(self) -> Built:
        return builder.build(self.git, self.stages[0], self.jobs, "Compile the unpatched source")

    @property
    def trees(self) -> list[str]:
        """The tree that each stage compiles, from which a cut build has left out kernels."""
        return [stage.compiled_tree for stage in self.stages]

    @property
    def folder(self) -> Path:
        """Where the patched build keeps what was worked out about it."""
        return self.patched.folder / "reach"

    def key(self) -> str:
        """Return a digest of all that decides the change set of the patched build."""
        return store.digest(
            [code_version(Path(__file__).parent), self.stages[0].key(), self.patches, self.trees]
        )

    def change_set(self) -> ChangeSet:
        """Return what each patch changes. This builds the unpatched source if need be, but no side build."""
        path = self.folder / f"changes-{self.key()[:16]}.json"
        with store.lock(f"changes-{self.patched.key}", "the list of changed code"):
            change_set = load(ChangeSet, path)
            if change_set is None:
                change_set = self._find_change_set()
                _save(change_set, path)
        return change_set

    @contextmanager
    def survey(self) -> Iterator[Survey]:
        """Hold the patched build's workspace, in which to compare the stages' units and to compile them again."""
        old = Side(self.unpatched, self._unpatched_commands())
        last = self.stages[-1]
        with builder.compiled(self.git, last, self.jobs) as workspace, store.scratch("reach") as work:
            new = Side(self.patched, units.read(workspace, last.programs))
            yield Survey(self.git, self.trees, old, new, workspace, work, self.jobs or ninja.default_jobs())

    def _find_change_set(self) -> ChangeSet:
        findings: list[Finding] = []
        if self.unpatched.files != self.patched.files:
            with self.survey() as survey, events.step("Find the code that each patch changes"):
                findings = survey.findings()
        line_maps = self._line_maps({site.file for finding in findings for site in finding.sites})
        inputs = self.patched.inputs()
        patches = []
        for index, (before, after) in enumerate(pairwise(self.stages)):
            own_findings = [finding for finding in findings if finding.patch == index]
            patches.append(
                PatchChanges(
                    self.patches[index],
                    units=tuple(_unit_change(finding, line_maps) for finding in own_findings),
                    uncompiled=tuple(uncompiled.unread_files(self.git, before.tree, after.tree, inputs)),
                )
            )
        return ChangeSet(tuple(patches))

    def _line_maps(self, files: set[str]) -> dict[str, dict[int, int]]:
        """Return the line numbers of the patched tree, for those files in which leaving out kernels moved lines."""
        job = self.stages[-1]
        cut = self.git.changes(job.tree, job.compiled_tree)
        moved = [file for file in files if cut.get(file) == "M"]
        return {file: attribution.line_map(self.git, file, job.tree, job.compiled_tree) for file in moved}

    def _unpatched_commands(self) -> Commands:
        path = self.unpatched.folder / "reach" / f"commands-{code_version(Path(__file__).parent)}.json"
        commands = load(Commands, path)
        if commands is None:
            with builder.compiled(self.git, self.stages[0], self.jobs) as workspace:
                commands = units.read(workspace, self.stages[0].programs)
            _save(commands, path)
        return commands


@cache
def code_version(package: Path) -> str:
    """Return the version of what a package stores, which is the hash of its code."""
    return store.digest([store.sha256(path) for path in sorted(package.glob("*.*"))])[:16]


def load(kind: type[_Value], path: Path) -> _Value | None:
    """Return a stored value, or None if its file is missing or damaged."""
    try:
        return TypeAdapter(kind).validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def _save(value: object, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with store.replacing(path) as partial:
        partial.write_bytes(TypeAdapter(type(value)).dump_json(value))


def _unit_change(finding: Finding, line_maps: Mapping[str, Mapping[int, int]]) -> UnitChange:
    sites = {
        replace(site, line=line_maps.get(site.file, {}).get(site.line, site.line)) for site in finding.sites
    }
    return UnitChange(finding.unit.output, frozenset(sites), finding.kernels, finding.may_have_only_moved)
