"""Keeps a source and a build folder at a stable path, and switches them between trees with little recompiling."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from buildtool import events
from buildtool.builder import absent_reads, build_inputs, cmake, ninja
from buildtool.builder.cmake import CMakeConfiguration
from buildtool.builder.cmake_options import CMakeOptions
from buildtool.errors import BuildError, DamagedStoreError
from buildtool.source.absent_content import AbsentFiles, find_absent_files
from buildtool.source.gitstore import GitStore
from buildtool.state import integrity, store

# Ninja deals with an edit to a file of these types. Any other file could have been read while configuring.
_CODE_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl")
# The kind of launcher script for each of CMake's tools.
_LAUNCHER_KINDS = {
    "C_COMPILER": "host",
    "CXX_COMPILER": "host",
    "CUDA_COMPILER": "cuda",
    "C_LINKER": "link",
    "CXX_LINKER": "link",
    "CUDA_LINKER": "link",
}


class Workspace:
    """The folders in which builds with the same options take turns. Hold its lock while using it."""

    def __init__(self, name: str) -> None:
        store.mark_in_use(store.home() / "workspaces" / name)
        self.root = store.make_folder("workspaces", name)
        self.source = self.root / "src"
        self.build = self.root / "build"
        self._state_file = self.root / "state.json"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Allow the block to change the workspace, which is first emptied if it was damaged since its last use.

        Ninja can't be left to repair it, since Ninja would take a truncated output as up to date.
        """
        if any(self.root.iterdir()) and integrity.is_damaged(self.root):
            with store.scratch_folder("workspace") as trash:
                self.root.rename(trash / "damaged")
            self.root.mkdir()
        # The source folder is left out, since git checks its files.
        with integrity.updating_checksums(self.root, but=[self.source.name]):
            yield

    def switch_to_tree(
        self,
        git: GitStore,
        tree: str,
        options: CMakeOptions,
        definitions: Mapping[str, str],
        env: Mapping[str, str],
        log: Path,
    ) -> CMakeConfiguration:
        """Check out a tree, and return its configuration with these -D `definitions`.

        CMake is not run again if only code has changed since the last time.
        """
        self.write_launcher("link", build_inputs.LINKER_LAUNCHER)
        all_definitions = {}
        for tool, kind in _LAUNCHER_KINDS.items():
            all_definitions[f"CMAKE_{tool}_LAUNCHER"] = str(self._launcher_path(kind))
        # Otherwise Ninja would decide by modification times when to configure again.
        all_definitions["CMAKE_SUPPRESS_REGENERATION"] = "ON"
        all_definitions.update(definitions)

        def setup_digest(configured: CMakeConfiguration) -> str:
            """Return a digest of everything outside the tree that the configuration depends on."""
            program_paths = [str(path) for path in cmake.find_cmake_and_ninja()]
            return store.digest_json([all_definitions, program_paths, configured.outside_hashes])

        state = store.read_json(self._state_file) or {}
        changes = self._check_out(git, state.get("tree"), tree)
        configured = None if changes is None else self._find_reusable_configuration(changes)
        if configured is None or setup_digest(configured) != state.get("setup"):
            with events.step("Configure"):
                output = self._configure(find_absent_files(git, tree), all_definitions, env, log)
                configured = cmake.read_configuration(self.build)
                cmake.check_options_were_read(options, configured, output, self.source, log)
        store.write_json(self._state_file, {"tree": tree, "setup": setup_digest(configured)})
        return configured

    def _configure(
        self, absent: AbsentFiles, definitions: Mapping[str, str], env: Mapping[str, str], log: Path
    ) -> str:
        """Configure, and return what CMake printed. Raise `SourceError` if CMake looked for an absent file."""
        if not absent.paths:
            return cmake.configure(self.source, self.build, definitions, env, log)
        with store.scratch_folder("trace") as scratch:
            trace = scratch / "trace"
            flags = absent_reads.trace_options(trace)
            try:
                output = cmake.configure(self.source, self.build, definitions, env, log, *flags)
            except BuildError:
                # An absent file is the better explanation of the failure.
                absent_reads.refuse_if_configuring_looked(absent, trace, self.source)
                raise
            absent_reads.refuse_if_configuring_looked(absent, trace, self.source)
        return output

    def write_launcher(self, kind: str, lines: str) -> Path:
        """Write the shell script that CMake puts before each command of a kind, and return its path.

        The kind is "host", "cuda" or "link".
        """
        path = self._launcher_path(kind)
        with store.atomic_write(path) as partial:
            partial.write_text(f"#!/bin/sh\n{lines}")
        path.chmod(0o755)
        return path

    def _launcher_path(self, kind: str) -> Path:
        return self.root / f"launch-{kind}"

    def _has_ninja_file(self) -> bool:
        return (self.build / "build.ninja").exists()

    def _check_out(self, git: GitStore, previous_tree: str | None, tree: str) -> dict[str, str] | None:
        """Check out a tree, and delete the object files that Ninja would wrongly keep.

        Return git's status letter (A, D or M) for each file that differs from the previous tree, or None if
        the differences are not known.
        """
        changes = None
        added_files = git.list_files(tree)
        if previous_tree:
            # The git store may have lost the previous tree.
            with suppress(DamagedStoreError):
                changes = git.changed_paths(previous_tree, tree)
                added_files = [path for path, status in changes.items() if status == "A"]
        # Without its "setup", the state makes the next run configure again if this run is stopped.
        store.write_json(self._state_file, {"tree": previous_tree} if previous_tree else {})

        # A new header may hide an old header of the same name, which is the file that Ninja watches.
        if added_files and self._has_ninja_file():
            self._delete_objects_that_read(added_files + _find_files_that_probe_for(git, tree, added_files))
        may_have_changed = changes != {}
        if may_have_changed and self._has_ninja_file():
            embedding_sources = find_sources_with_incbin(git, tree)
            if embedding_sources:
                self._delete_objects_that_read(embedding_sources)

        git.check_out(tree, self.source, self.root / "index")
        store.write_json(self._state_file, {"tree": tree})
        return changes

    def _find_reusable_configuration(self, changes: Mapping[str, str]) -> CMakeConfiguration | None:
        """Return the last configuration, if it is complete and these changes can't alter it."""
        try:
            configured = cmake.read_configuration(self.build)
        except BuildError:
            return None
        only_edits_code = all(
            status == "M" and path.endswith(_CODE_SUFFIXES) for path, status in changes.items()
        )
        if only_edits_code and configured.inputs.isdisjoint(changes) and self._has_ninja_file():
            return configured
        return None

    def _delete_objects_that_read(self, paths: list[str]) -> None:
        """Delete each object file that read a file with the same name as one of these, in any folder."""
        names = set(map(os.path.basename, paths))
        for object_file, dependencies in ninja.read_object_dependencies(self.build).items():
            if not names.isdisjoint(map(os.path.basename, dependencies)):
                (self.build / object_file).unlink(missing_ok=True)


def find_sources_with_incbin(git: GitStore, tree: str) -> list[str]:
    """Return the sources that have the assembler embed a file. Neither Ninja nor sccache learns which file."""
    patterns = [f"*{suffix}" for suffix in _CODE_SUFFIXES]
    return [path for path, _ in git.grep(tree, r"\.incbin", *patterns)]


def _find_files_that_probe_for(git: GitStore, tree: str, added_files: list[str]) -> list[str]:
    """Return the files that ask for one of the added files with __has_include. Ninja records no missing file."""
    added_names = set(map(os.path.basename, added_files))
    probing_files = []
    for path, line in git.grep(tree, "__has_include"):
        if added_names.intersection(re.findall(r"[\w.+-]+", line)):
            probing_files.append(path)
    return probing_files
