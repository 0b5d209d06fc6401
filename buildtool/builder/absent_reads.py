"""Refuses a build that looks for a submodule or a Git LFS file whose content its tree lacks.

Such a build may well succeed, with a fallback or with a pointer in place of a table, and is then other code
than the user's own build. A tree whose build never looks at them, as for a back end that is off, is fine.
"""

import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Set
from pathlib import Path

from buildtool.errors import SourceError
from buildtool.source.absent_content import AbsentFiles
from buildtool.source.gitstore import GitStore

# These commands only handle text, so a path among their arguments is not looked at.
_TEXT_COMMANDS = {"set", "list", "string", "message", "option", "project"}


def trace_options(trace: Path) -> list[str]:
    """Return the options with which CMake lists each command that it runs, with its variables filled in."""
    return ["--trace-expand", "--trace-format=json-v1", f"--trace-redirect={trace}"]


def refuse_if_configuring_looked(absent: AbsentFiles, trace: Path, source: Path) -> None:
    """Raise `SourceError` if CMake's trace shows a command that was given the path of an absent file."""
    if trace.exists():
        _refuse_if_absent(absent, _paths_in_trace(trace, source, absent))


def refuse_if_compiling_looked(git: GitStore, tree: str, absent: AbsentFiles, compiled: Set[str]) -> None:
    """Raise `SourceError` if a `compiled` file is an LFS pointer, or asks for an absent file.

    A file can ask with __has_include or .incbin, neither of which Ninja records.
    """
    if not absent.paths:
        return
    _refuse_if_absent(absent, compiled)
    for path, line in git.grep(tree, r"__has_include|\.incbin"):
        if path in compiled:
            words = set(re.findall(r"[\w.+-]+", line))
            _refuse_if_absent(absent, [name for name in absent.paths if posixpath.basename(name) in words])


def _paths_in_trace(trace: Path, source: Path, absent: AbsentFiles) -> Iterator[str]:
    """Yield each argument of the traced commands that may be a path, relative to the top of the tree."""
    for line in trace.read_text(errors="replace").splitlines():
        command = json.loads(line)
        name = command.get("cmd", "").lower()
        if not name or name in _TEXT_COMMANDS:
            continue
        # An argument may be a CMake list, whose items are parted by semicolons.
        for argument in ";".join(command["args"]).split(";"):
            folder = os.path.dirname(command["file"])
            path = os.path.relpath(os.path.join(folder, argument or "."), source)
            # A bare word may be a target or an option that has the submodule's name.
            if "/" in argument or name == "add_subdirectory" or path in absent.lfs_files:
                yield path


def _refuse_if_absent(absent: AbsentFiles, paths: Iterable[str]) -> None:
    """Raise `SourceError` if any of these paths is an absent file, or lies in an absent submodule."""
    absent_paths = absent.paths
    for path in paths:
        for absent_path in absent_paths:
            if path == absent_path or path.startswith(f"{absent_path}/"):
                raise SourceError(
                    f"The build uses {absent.describe_path(absent_path)}, whose content is not fetched.",
                    "Set source.archive to a tarball that includes it. In a checkout for --worktree, run "
                    "`git submodule update --init --recursive` or `git lfs fetch --all`.",
                    id="build-uses-absent-file",
                )
