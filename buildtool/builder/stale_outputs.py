"""Deletes the outputs of a build folder whose inputs have changed in content.

Ninja goes by modification times, so it misses a file that is replaced by an older file, and any edit
after the clock has stepped back. ledger.json therefore holds the hash of every file that the folder's
outputs were made from. An output whose input now has another hash is deleted, and Ninja makes it again.
"""

import os
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from buildtool.builder import build_inputs, ninja
from buildtool.builder.cmake import CMakeConfiguration
from buildtool.errors import BuildError
from buildtool.state import store
from buildtool.state.versioned import read_versioned_json

_FORMAT = 1
_ATTEMPTS = 3


class InputTracker:
    """Runs Ninja in a build folder so that the outputs match the present content of their inputs."""

    def __init__(self, build: Path, configured: CMakeConfiguration, search_folders: Sequence[str]) -> None:
        """Track a configured build folder.

        `search_folders` are the folders outside the workspace that are searched for headers and libraries.
        """
        self._build = build
        self._configured = configured
        self._search_folders = search_folders
        self._linked_outputs = configured.artifacts_of(configured.targets)
        self._ledger_file = build / "ledger.json"
        # Turns Ninja's name of a file into an absolute path. Most headers are looked up many times.
        self._absolute_path = cache(lambda name: os.path.normpath(os.path.join(build, name)))
        self._generated_paths = {self._absolute_path(name) for name in ninja.list_outputs(build)}
        self._source_names_by_path = {self._absolute_path(name): name for name in ninja.list_sources(build)}

    def compile(self, programs: Sequence[str], run_ninja: Callable[[], None]) -> dict[str, str]:
        """Bring the programs up to date, and return the hash of each file and folder that they were made from.

        Ninja is run again if an input changed while it ran.
        """
        for _ in range(_ATTEMPTS):
            hashes_before = self._delete_stale_outputs(programs)
            start_ns = time.time_ns()
            try:
                run_ninja()
            finally:
                # The hashes are recorded after a failure too, so that what has compiled is kept.
                inputs_by_output = self._read_inputs_by_output()
                hashes_after = self._hash_inputs(inputs_by_output)
                steady_hashes = {}
                unsteady_paths = []
                for path, sha256 in hashes_after.items():
                    if self._changed_during_build(path, hashes_before, hashes_after, start_ns):
                        unsteady_paths.append(path)
                    else:
                        steady_hashes[path] = sha256
                self._write_ledger(steady_hashes, finished=())
            if not unsteady_paths:
                self._write_ledger(hashes_after, finished=programs)
                program_inputs = self._find_inputs_of(programs, inputs_by_output)
                return {path: hashes_after[path] for path in sorted(program_inputs & hashes_after.keys())}
        raise BuildError(
            f"{unsteady_paths[0]} keeps changing while the build reads it.",
            "Stop the program that writes to it.",
            id="input-keeps-changing",
        )

    def _find_inputs_of(self, programs: Sequence[str], inputs_by_output: dict[str, set[str]]) -> set[str]:
        """Return the paths of all files and search folders that these programs depend on."""
        needed_names = ninja.list_target_inputs(self._build, programs) | set(
            self._configured.artifacts_of(programs)
        )
        paths = set(self._search_folders)
        for name in needed_names:
            paths.add(self._absolute_path(name))
            paths.update(inputs_by_output.get(name, ()))
        return paths

    def _read_inputs_by_output(self) -> dict[str, set[str]]:
        """Return each object file, program and shared library, with the files that it was last made from."""
        inputs_by_output = {}
        for output, names in ninja.read_object_dependencies(self._build).items():
            inputs_by_output[output] = set(map(self._absolute_path, names))
        for output in self._linked_outputs:
            inputs_by_output[output] = build_inputs.read_link_inputs(self._build / output, self._build)
        return inputs_by_output

    def _hash_inputs(self, inputs_by_output: dict[str, set[str]]) -> dict[str, str]:
        """Return the hash of every source, search folder and other input that the build doesn't generate."""
        paths = set(self._source_names_by_path)
        paths.update(self._search_folders, *inputs_by_output.values())
        return build_inputs.hash_paths(paths - self._generated_paths)

    def _delete_stale_outputs(self, programs: Sequence[str]) -> dict[str, str]:
        """Delete the outputs that read a changed or unrecorded file, and return the inputs' present hashes."""
        recorded = read_versioned_json(self._ledger_file, _FORMAT)
        if recorded is None:
            recorded = {"hashes": {}, "finished": []}
        inputs_by_output = self._read_inputs_by_output()
        hashes = self._hash_inputs(inputs_by_output)
        changed_paths = {path for path in hashes if hashes[path] != recorded["hashes"].get(path)}

        stale_outputs = self._find_outputs_that_read(changed_paths, inputs_by_output)
        # An unfinished run may have made object files and not linked them.
        if recorded["finished"] != sorted(programs):
            stale_outputs.update(self._linked_outputs)
            stale_outputs.update(self._configured.artifacts_of(self._configured.targets, ["STATIC_LIBRARY"]))

        for output in stale_outputs:
            path = (self._build / output).resolve()
            if path.is_file() and path.is_relative_to(self._build.resolve()):
                path.unlink()
        self._write_ledger(hashes, finished=())
        return hashes

    def _find_outputs_that_read(self, paths: set[str], inputs_by_output: dict[str, set[str]]) -> set[str]:
        """Return the outputs that were made from any of these files or search folders."""
        outputs = {
            output for output, read_paths in inputs_by_output.items() if not paths.isdisjoint(read_paths)
        }
        source_names = [
            self._source_names_by_path[path] for path in paths & self._source_names_by_path.keys()
        ]
        outputs |= ninja.find_outputs_made_from(self._build, source_names)
        # A new file in a search folder could hide any header or library.
        if paths.intersection(self._search_folders):
            outputs |= inputs_by_output.keys()
        return outputs

    def _changed_during_build(
        self, path: str, hashes_before: dict[str, str], hashes_after: dict[str, str], start_ns: int
    ) -> bool:
        """Return whether a file outside the workspace was written while Ninja ran.

        The outputs may then have been made from either content.
        """
        if path.startswith(f"{self._build.parent}/"):
            return False
        if path in hashes_before:
            return hashes_before[path] != hashes_after[path]
        return os.path.exists(path) and start_ns <= os.stat(path).st_ctime_ns <= time.time_ns()

    def _write_ledger(self, hashes: dict[str, str], finished: Sequence[str]) -> None:
        """Record the hashes of the inputs, and the programs that are known to be up to date."""
        document = {"format": _FORMAT, "hashes": hashes, "finished": sorted(finished)}
        store.write_json(self._ledger_file, document)
