"""A source and a build folder at a stable path, moved from tree to tree with the least recompiling."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from buildtool import events, seals, store
from buildtool.builder import absent_reads, cmake, inputs, ninja
from buildtool.builder.cmake import Configured
from buildtool.builder.options import Options
from buildtool.errors import BuildError, DamagedStoreError
from buildtool.source.absent import AbsentFiles, find_absent
from buildtool.source.gitstore import GitStore

# An edit to one of these is Ninja's business. Any other file could have been read while configuring.
_CODE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl")
_LAUNCHERS = {"C_COMPILER": "host", "CXX_COMPILER": "host", "CUDA_COMPILER": "cuda"}
_LAUNCHERS |= dict.fromkeys(("C_LINKER", "CXX_LINKER", "CUDA_LINKER"), "link")


class Workspace:
    """The folders in which builds with the same options take turns. Hold its lock while using it."""

    def __init__(self, name: str) -> None:
        store.hold(store.home() / "workspaces" / name)
        self.root = store.folder("workspaces", name)
        self.source = self.root / "src"
        self.build = self.root / "build"
        self._state = self.root / "state.json"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Start afresh if a file has changed since the last use: Ninja would take a cut-off output as made."""
        if any(self.root.iterdir()) and seals.is_damaged(self.root):
            with store.scratch("workspace") as trash:
                self.root.rename(trash / "damaged")
            self.root.mkdir()
        with seals.changing(self.root, but=[self.source.name]):  # which git looks after
            yield

    def move_to(
        self,
        git: GitStore,
        tree: str,
        options: Options,
        values: Mapping[str, str],
        env: Mapping[str, str],
        log: Path,
    ) -> Configured:
        """Check out the tree, and configure it unless only code has changed since the last time."""
        self.write_launcher("link", inputs.LINKER_LAUNCHER)
        launchers = {
            f"CMAKE_{name}_LAUNCHER": str(self.root / f"launch-{kind}") for name, kind in _LAUNCHERS.items()
        }
        # Ninja would decide by times when to configure again.
        values = {**launchers, "CMAKE_SUPPRESS_REGENERATION": "ON", **values}

        def setup(configured: Configured) -> str:
            return store.digest([values, [str(path) for path in cmake.programs()], configured.outside])

        state = store.read_json(self._state) or {}
        changes = self._check_out(git, state.get("tree"), tree)
        configured = None if changes is None else self._kept_configuration(changes)
        if configured is None or setup(configured) != state.get("setup"):
            with events.step("Configure"):
                output = self._configure(find_absent(git, tree), values, env, log)
                configured = cmake.read_back(self.build)
                cmake.check_options(options, configured, output, self.source, log)
        store.write_json(self._state, {"tree": tree, "setup": setup(configured)})
        return configured

    def _configure(
        self, absent: AbsentFiles, values: Mapping[str, str], env: Mapping[str, str], log: Path
    ) -> str:
        """Configure, and return what CMake printed. If the tree lacks files, see that it didn't look for them."""
        if not absent.paths:
            return cmake.configure(self.source, self.build, values, env, log)
        with store.scratch("trace") as work:
            flags = absent_reads.trace_options(work / "trace")
            try:
                output = cmake.configure(self.source, self.build, values, env, log, *flags)
            except BuildError:
                absent_reads.refuse_if_configuring_looked(absent, work / "trace", self.source)
                raise
            absent_reads.refuse_if_configuring_looked(absent, work / "trace", self.source)
        return output

    def write_launcher(self, kind: str, lines: str) -> Path:
        """Write the shell script that CMake puts before each command of a kind: host, cuda or link."""
        path = self.root / f"launch-{kind}"
        with store.replacing(path) as partial:
            partial.write_text(f"#!/bin/sh\n{lines}")
        path.chmod(0o755)
        return path

    def _check_out(self, git: GitStore, previous: str | None, tree: str) -> dict[str, str] | None:
        """Returns how each file differs from the previous tree's (A, D or M); None if that is not known."""
        changes, added = None, git.files(tree)
        if previous:
            with suppress(DamagedStoreError):  # the git store has lost that tree
                changes = git.changes(previous, tree)
                added = [path for path, how in changes.items() if how == "A"]
        store.write_json(self._state, {"tree": previous} if previous else {})
        if added and (self.build / "build.ninja").exists():
            self._forget_readers(added + _probing(git, tree, added))
        if (
            changes != {}
            and (self.build / "build.ninja").exists()
            and (embedding := embedding_sources(git, tree))
        ):
            self._forget_readers(embedding)
        git.check_out(tree, self.source, self.root / "index")
        store.write_json(self._state, {"tree": tree})
        return changes

    def _kept_configuration(self, changes: Mapping[str, str]) -> Configured | None:
        """The last configuration, if it is whole and these changes can't alter it."""
        try:
            kept = cmake.read_back(self.build)
        except BuildError:
            return None
        only_code = all(how == "M" and path.endswith(_CODE) for path, how in changes.items())
        if only_code and kept.inputs.isdisjoint(changes) and (self.build / "build.ninja").exists():
            return kept
        return None

    def _forget_readers(self, paths: list[str]) -> None:
        """Drop what read a file of one of these names: a new header may hide the old one that Ninja knows."""
        names = set(map(os.path.basename, paths))
        for output, read in ninja.headers(self.build).items():
            if not names.isdisjoint(map(os.path.basename, read)):
                (self.build / output).unlink(missing_ok=True)


def embedding_sources(git: GitStore, tree: str) -> list[str]:
    """Return the sources that have the assembler embed a file. Neither Ninja nor sccache learns which file that is."""
    return [path for path, _ in git.grep(tree, r"\.incbin", *(f"*{suffix}" for suffix in _CODE))]


def _probing(git: GitStore, tree: str, added: list[str]) -> list[str]:
    """The files that ask with __has_include for one of those added. Ninja records no missing file."""
    names = set(map(os.path.basename, added))
    return [
        path
        for path, code in git.grep(tree, "__has_include")
        if names.intersection(re.findall(r"[\w.+-]+", code))
    ]
