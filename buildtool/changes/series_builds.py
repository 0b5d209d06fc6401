"""Works out what each patch of a series changes in one build. This is done once, and kept with the build."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from buildtool import events
from buildtool.builder import builder, ninja
from buildtool.builder.build_store import StoredBuild
from buildtool.builder.builder import BuildJob
from buildtool.changes import attribution, compile_commands, uncompiled
from buildtool.changes.build_diff import BuildDiff
from buildtool.changes.change_set import ChangeSet, PatchChanges, UnitChange
from buildtool.changes.compile_commands import BuildCommands
from buildtool.changes.stages import BuildWithCommands, UnitFinding
from buildtool.source.gitstore import GitStore
from buildtool.state import store

_Value = TypeVar("_Value")
_adapters_by_type: dict[type, TypeAdapter[Any]] = {}


@dataclass(frozen=True)
class SeriesBuilds:
    """A series with the jobs that build it. `stages` has the unpatched job, and then the job after each patch."""

    git: GitStore
    patches: Sequence[str]  # their names
    stages: Sequence[BuildJob]
    jobs: int | None  # how many compilers to run at once

    @cached_property
    def patched(self) -> StoredBuild:
        """The build with every patch, which is compiled if the store lacks it."""
        return builder.build(self.git, self.stages[-1], self.jobs, "Compile")

    @cached_property
    def unpatched(self) -> StoredBuild:
        """The build with no patch, which is compiled if the store lacks it."""
        return builder.build(self.git, self.stages[0], self.jobs, "Compile the unpatched source")

    @property
    def trees(self) -> list[str]:
        """The tree that each stage compiles. In a pruned build, it lacks the kernels that were left out."""
        return [stage.compiled_tree for stage in self.stages]

    @property
    def folder(self) -> Path:
        """The folder in which the patched build keeps what was worked out about it."""
        return self.patched.folder / "reach"

    def key(self) -> str:
        """Return a digest of all that decides the change set of the patched build."""
        return store.digest_json(
            [package_digest(Path(__file__).parent), self.stages[0].key(), self.patches, self.trees]
        )

    def find_change_set(self) -> ChangeSet:
        """Return what each patch changes. This builds the unpatched source if need be, but no side build."""
        path = self.folder / f"changes-{self.key()[:16]}.json"
        with store.named_lock(f"changes-{self.patched.key}", "the list of changed code"):
            change_set = load_stored_value(ChangeSet, path)
            if change_set is None:
                change_set = self._compute_change_set()
                _store_value(change_set, path)
        return change_set

    @contextmanager
    def open_build_diff(self) -> Iterator[BuildDiff]:
        """Lock the patched build's workspace, and yield the object that compares and recompiles its units."""
        old = BuildWithCommands(self.unpatched, self._unpatched_commands())
        patched_job = self.stages[-1]
        with (
            builder.hold_compiled_workspace(self.git, patched_job, self.jobs) as workspace,
            store.scratch_folder("reach") as scratch,
        ):
            new = BuildWithCommands(
                self.patched, compile_commands.read_build_commands(workspace, patched_job.programs)
            )
            yield BuildDiff(
                self.git, self.trees, old, new, workspace, scratch, self.jobs or ninja.default_job_count()
            )

    def _compute_change_set(self) -> ChangeSet:
        findings: list[UnitFinding] = []
        if self.unpatched.files != self.patched.files:
            with self.open_build_diff() as build_diff, events.step("Find the code that each patch changes"):
                findings = build_diff.find_unit_changes()
        changed_files: set[str] = set()
        for finding in findings:
            changed_files.update(site.file for site in finding.sites)
        line_numbers = self._line_numbers_before_pruning(changed_files)
        inputs = self.patched.read_tree_inputs()

        patches = []
        for index, (before, after) in enumerate(pairwise(self.stages)):
            unit_changes = [
                _as_unit_change(finding, line_numbers) for finding in findings if finding.patch == index
            ]
            unread_files = uncompiled.find_unread_files(self.git, before.tree, after.tree, inputs)
            patches.append(
                PatchChanges(self.patches[index], tuple(unit_changes), uncompiled=tuple(unread_files))
            )
        return ChangeSet(tuple(patches))

    def _line_numbers_before_pruning(self, files: set[str]) -> dict[str, dict[int, int]]:
        """Return, for each of these files that kernel pruning edited, its line numbers in the patched tree.

        They are listed by their numbers in the compiled tree.
        """
        job = self.stages[-1]
        pruning_edits = self.git.changed_paths(job.tree, job.compiled_tree)
        edited_files = [file for file in files if pruning_edits.get(file) == "M"]
        return {
            file: attribution.old_line_numbers(self.git, file, job.tree, job.compiled_tree)
            for file in edited_files
        }

    def _unpatched_commands(self) -> BuildCommands:
        """Return the commands of the unpatched build. They are kept with it, since reading them needs its workspace."""
        path = self.unpatched.folder / "reach" / f"commands-{package_digest(Path(__file__).parent)}.json"
        commands = load_stored_value(BuildCommands, path)
        if commands is None:
            with builder.hold_compiled_workspace(self.git, self.stages[0], self.jobs) as workspace:
                commands = compile_commands.read_build_commands(workspace, self.stages[0].programs)
            _store_value(commands, path)
        return commands


@cache
def package_digest(package: Path) -> str:
    """Return a digest of the files in a package's folder, which serves as the version of what the package stores."""
    return store.digest_json([store.cached_sha256(path) for path in sorted(package.glob("*.*"))])[:16]


def _adapter_of(kind: type[_Value]) -> TypeAdapter[_Value]:
    """Return the adapter that reads and writes a type. Each is made once, since that is slow."""
    if kind not in _adapters_by_type:
        _adapters_by_type[kind] = TypeAdapter(kind)
    return _adapters_by_type[kind]


def load_stored_value(kind: type[_Value], path: Path) -> _Value | None:
    """Return the value of this type that a JSON file holds, or None if the file is missing or damaged."""
    try:
        return _adapter_of(kind).validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def _store_value(value: object, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with store.atomic_write(path) as partial:
        partial.write_bytes(_adapter_of(type(value)).dump_json(value))


def _as_unit_change(finding: UnitFinding, line_numbers: Mapping[str, Mapping[int, int]]) -> UnitChange:
    """Return a finding in the form that is stored, with its sites numbered as in the patched tree."""
    sites = set()
    for site in finding.sites:
        numbers_in_file = line_numbers.get(site.file, {})
        sites.add(replace(site, line=numbers_in_file.get(site.line, site.line)))
    return UnitChange(finding.unit.output, frozenset(sites), finding.kernels, finding.may_have_only_moved)
