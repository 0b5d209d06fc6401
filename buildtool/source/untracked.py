"""Finds the untracked files of a checkout that its build reads.

The tree is needed before any build and is the same for every arch, so the build's files are read, not run.
A file counts if a CMake file names it or has a pattern for it, or if a source file includes it.
"""

import os
import posixpath
import re
from collections.abc import Set
from pathlib import Path

from buildtool.source import cmake_paths
from buildtool.source.cmake_paths import CMakePaths

# A folder with one of these holds a build's output, a Python environment or a cache.
_MARKS_OF_GENERATED_FOLDERS = {"CMakeCache.txt", "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
# These match #include, __has_include, #embed and the assembler's .incbin. Apart, they are searched for faster.
_INCLUSIONS = [
    re.compile(keyword + rb'[ \t(]*\\?["<]([^"<>\\\n]+)')
    for keyword in (rb"include(?:_next)?", b"embed", b"incbin")
]


def list_untracked(checkout: Path, tracked: Set[str]) -> list[str]:
    """Return the files on disk that are not in `tracked`, whether or not git ignores them."""
    tracked_folders = cmake_paths.folders_of(tracked)
    paths = []
    for parent, subfolders, files in os.walk(checkout):
        folder = "" if parent == str(checkout) else os.path.relpath(parent, checkout)
        is_generated = not _MARKS_OF_GENERATED_FOLDERS.isdisjoint([*files, *subfolders])
        if folder not in tracked_folders and (is_generated or posixpath.basename(folder) == "node_modules"):
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if name != ".git"]
        links = [name for name in subfolders if os.path.islink(os.path.join(parent, name))]
        paths += [posixpath.join(folder, name) for name in (*files, *links) if name != ".git"]
    return sorted(path for path in paths if path not in tracked)


def find_build_inputs(checkout: Path, tracked: Set[str], untracked: list[str]) -> set[str]:
    """Return those of the `untracked` files that the tracked ones lead the build to, directly or not."""
    references = _References(checkout, CMakePaths(cmake_paths.folders_of(tracked)))
    inputs: set[str] = set()
    unscanned = set(tracked) if untracked else set()
    while unscanned:
        for path in unscanned:
            references.scan(path)
        unscanned = {path for path in untracked if path not in inputs and references.refers_to(path)}
        inputs |= unscanned
    return inputs


class _References:
    """What the files that were scanned so far refer to."""

    def __init__(self, checkout: Path, named_by_cmake: CMakePaths) -> None:
        self._checkout = checkout
        self._named_by_cmake = named_by_cmake
        self._exact_paths: set[str] = set()  # of links' targets, and of inclusions from a file's own folder
        self._included_names: set[str] = set()  # to be searched for in the include folders

    def scan(self, path: str) -> None:
        """Record the paths that a link, a CMake file or a source file refers to."""
        file = self._checkout / path
        folder = posixpath.dirname(path)
        if file.is_symlink():
            self._exact_paths.add(posixpath.normpath(posixpath.join(folder, os.readlink(file))))
        if cmake_paths.is_cmake_file(path) and file.is_file():
            self._named_by_cmake.add_file(path, os.fsdecode(file.read_bytes()))
        elif path.removesuffix(".in").endswith(cmake_paths.CODE_SUFFIXES) and file.is_file():
            content = file.read_bytes()
            for inclusion in _INCLUSIONS:
                for name in map(os.fsdecode, inclusion.findall(content)):
                    self._exact_paths.add(posixpath.normpath(posixpath.join(folder, name)))
                    self._included_names.add(cmake_paths.without_leading_dots(name))

    def refers_to(self, path: str) -> bool:
        """Return whether any file that was scanned refers to this path."""
        if path in self._exact_paths:
            return True
        if path in self._named_by_cmake:
            # A program that was built in place has its target's name, and is no input.
            file = self._checkout / path
            return "." in file.name or not (file.is_file() and os.access(file, os.X_OK))
        return any(
            name in self._included_names and include_folder in self._named_by_cmake
            for include_folder, name in cmake_paths.tails_of(path)
        )
