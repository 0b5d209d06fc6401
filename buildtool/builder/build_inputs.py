"""Finds the files that the compiler and the linker read, and tells whether their content has changed."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from buildtool.state import store

# This script launches every link. It writes the command's words, and the files that the linker opens,
# to a file beside the output.
LINKER_LAUNCHER = """\
for word do
  [ "$last" = -o ] && output=$word
  last=$word
done
{ printf '%s\\n' "$@"; exec "$@" -Wl,-t,-t; } > "$output.inputs"
"""
_HEADER_OR_LIBRARY = re.compile(r".*\.(h|hh|hpp|cuh|inc|inl|a|so)")
# Hashing a file of up to this size is faster than looking up its remembered hash.
_SMALL_FILE_BYTES = 2**20


def read_link_inputs(artifact: Path, build: Path) -> set[str]:
    """Return the files that the last link of a program or shared library read."""
    listing = Path(f"{artifact.resolve()}.inputs")
    if not listing.exists():
        return set()
    names = set()
    for line in os.fsdecode(listing.read_bytes()).splitlines():
        # A name may be part of a line, as in `(libx.a)y.o`, `-Wl,--version-script=x`, `-Tx` and `@x`.
        names.update([line, line.removeprefix("-T"), *re.split(r"[(),=@]|: ", line)])
    # An absolute path keeps its `..`, which may follow a symbolic link.
    paths = {name if os.path.isabs(name) else os.path.normpath(build / name) for name in names}
    return {path for path in paths if os.path.isfile(path)}


def list_headers_and_libraries(folder: str) -> list[str]:
    """Return the names of the headers and libraries in a folder.

    They are an input of a build, since a new file can hide a file of the same name in a later search folder.
    """
    return sorted(name for name in os.listdir(folder) if _HEADER_OR_LIBRARY.fullmatch(name))


def hash_paths(paths: Iterable[str]) -> dict[str, str]:
    """Return the sha256 of each file, and for each folder the sha256 of its `list_headers_and_libraries`.

    The hash of a path that can't be read is the empty string.
    """
    return {path: _hash_path(path) for path in sorted(paths)}


def _hash_path(path: str) -> str:
    try:
        if os.path.isdir(path):
            return store.digest_json(list_headers_and_libraries(path))
        if os.path.getsize(path) > _SMALL_FILE_BYTES:
            return store.cached_sha256(Path(path))
        return store.compute_sha256(Path(path))
    except OSError:
        return ""


def find_changed_path(recorded_hashes: Mapping[str, str]) -> str | None:
    """Return the first path that no longer has its recorded hash, or None if none has changed.

    A result of None is remembered, so that nothing is read again until the stamp of a file changes.
    """
    stamps = [store.FileStamp.from_path(path) for path in recorded_hashes if os.path.exists(path)]
    memo_key = ("unchanged", dict(recorded_hashes), stamps)
    if store.read_memo(*memo_key):
        return None
    are_settled = all(stamp.is_settled() for stamp in stamps)
    for path, sha256 in recorded_hashes.items():
        if _hash_path(path) != sha256:
            return path
    if are_settled:
        store.write_memo(True, *memo_key)
    return None
