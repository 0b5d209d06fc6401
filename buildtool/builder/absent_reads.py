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
from buildtool.source.absent import AbsentFiles
from buildtool.source.gitstore import GitStore

# These commands only handle text, so a path among their arguments is not looked at.
_TEXT_COMMANDS = {"set", "list", "string", "message", "option", "project"}


def trace_options(trace: Path) -> list[str]:
    """Return the options with which CMake lists each command that it runs, with its variables filled in."""
    return ["--trace-expand", "--trace-format=json-v1", f"--trace-redirect={trace}"]


def refuse_if_configuring_looked(absent: AbsentFiles, trace: Path, source: Path) -> None:
    _refuse(absent, _paths_in_trace(trace, source, absent) if trace.exists() else ())


def refuse_if_compiling_looked(git: GitStore, tree: str, absent: AbsentFiles, compiled: Set[str]) -> None:
    """Refuse if a `compiled` file is an LFS pointer, or asks for an absent file in a way that Ninja can't see."""
    if not absent.paths:
        return
    _refuse(absent, compiled)
    for path, line in git.grep(tree, r"__has_include|\.incbin"):
        if path in compiled:
            words = set(re.findall(r"[\w.+-]+", line))
            _refuse(absent, [name for name in absent.paths if posixpath.basename(name) in words])


def _paths_in_trace(trace: Path, source: Path, absent: AbsentFiles) -> Iterator[str]:
    """Yield, from the top of the tree, each argument of a command that ran, taken as a path."""
    for line in trace.read_text(errors="replace").splitlines():
        command = json.loads(line)
        name = command.get("cmd", "").lower()
        if not name or name in _TEXT_COMMANDS:
            continue
        for argument in ";".join(command["args"]).split(";"):
            path = os.path.relpath(os.path.join(os.path.dirname(command["file"]), argument or "."), source)
            # A bare word may be a target or an option that has the submodule's name.
            if "/" in argument or name == "add_subdirectory" or path in absent.lfs_files:
                yield path


def _refuse(absent: AbsentFiles, paths: Iterable[str]) -> None:
    absent_paths = absent.paths
    for path in paths:
        for absent_path in absent_paths:
            if path == absent_path or path.startswith(f"{absent_path}/"):
                raise SourceError(
                    f"The build uses {absent.describe(absent_path)}, whose content is not fetched.",
                    "Give a tarball that has it as source.archive. In a checkout for --worktree, run "
                    "`git submodule update --init --recursive` or `git lfs fetch --all`.",
                )
