"""Finding the source code that a patch changes and that a build never compiled."""

from collections.abc import Collection
from pathlib import PurePath

from buildtool.changes import syntax
from buildtool.source.gitstore import GitStore

_C_FAMILY = (".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inc", ".inl", ".m", ".mm", ".s")
_GPU_LANGUAGES = (".cu", ".cuh", ".hip", ".metal", ".cl", ".comp", ".glsl", ".wgsl")


def is_source(path: str) -> bool:
    """Return whether a file holds code for a compiler, as opposed to a document, a script or data."""
    return PurePath(path).suffix.lower() in (*_C_FAMILY, *_GPU_LANGUAGES)


def unread_files(git: GitStore, before: str, after: str, inputs: Collection[str]) -> list[str]:
    """Return the source files whose code differs between two trees, and that are not among a build's inputs.

    A file is not listed if it was deleted, or if only its comments and layout changed.
    """
    unread = []
    for path, status in git.changes(before, after).items():
        if status == "D" or path in inputs or not is_source(path):
            continue
        old_text = b"" if status == "A" else git.read(before, [path])[path]
        new_text = git.read(after, [path])[path]
        if syntax.without_comments(old_text).split() != syntax.without_comments(new_text).split():
            unread.append(path)
    return unread
