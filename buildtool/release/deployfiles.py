"""Writing a deployment's files, without replacing a file of the user's or offering a secret to git."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool import process, store
from buildtool.errors import UsageError

_RECORD = ".buildtool-deploy"  # lists, one on a line, the files of a folder that `deploy` made
# A file with no entry in the record is ours if it holds one of these sentences of the shipped templates.
_OWN_SENTENCES = (
    b"# After `buildtool install` or `buildtool rollback`, restart it.",
    b"# llama-swap chooses the port, and it alone reaches the server.",
    b"# The context is an installed build's folder. docker-run.sh builds the image and starts it.",
    b"# Builds the image from the current install and runs it.",
    b"WSL stops a distribution that no Windows process uses.",
    b"# Keeps WSL awake, from now and from each logon, and starts the service.",
    b"# Stops the service and lets WSL sleep again, until wsl-start.ps1 is run.",
    b"-update.timer starts this. It installs the newest verified build",
    b"# This catches up on a missed run, and undoes one that lost power.",
    b"# Lets the update restart the service, so that it need not run as root.",
)


@dataclass(frozen=True)
class File:
    content: str
    holds_secret: bool


def write(files: Mapping[Path, File], *, force: bool) -> None:
    """Write all the files, or raise `UsageError` before any is written.

    A file with other content is replaced only with `force`, and only if `deploy` made it.
    """
    try:
        _require_replaceable([path for path, file in files.items() if _differs(path, file)], force=force)
        _require_untracked([path for path, file in files.items() if file.holds_secret])
        # The secrets come first, so that no unit names a file that is not there.
        for path, file in sorted(files.items(), key=lambda entry: not entry[1].holds_secret):
            _write_file(path, file)
    except OSError as error:
        raise UsageError(
            f"Can't write {error.filename or 'the deployment'}: {error.strerror}.",
            "Give --out a writable folder. A profile with a secret also needs a writable --prefix.",
        ) from error


def _differs(path: Path, file: File) -> bool:
    if path.is_file():
        return path.read_bytes() != file.content.encode()
    return os.path.lexists(path)


def _require_replaceable(paths: Sequence[Path], *, force: bool) -> None:
    if foreign := [str(path) for path in paths if not _was_deployed(path)]:
        raise UsageError(
            f"Nothing is written, since these exist and `deploy` did not make them: {', '.join(foreign)}.",
            "Name another folder with --out, or move them away. --force replaces only what `deploy` made.",
        )
    if paths and not force:
        raise UsageError(
            f"Nothing is written, since these exist with other content: {', '.join(map(str, paths))}.",
            "--force replaces them; --out names another folder.",
        )


def _was_deployed(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    if path.name.encode() in _lines_of(path.with_name(_RECORD)):
        return True
    content = path.read_bytes()
    return any(sentence in content for sentence in _OWN_SENTENCES)


def _require_untracked(paths: Sequence[Path]) -> None:
    """Refuse to put a secret in a file that git tracks, since no .gitignore keeps that out of a commit."""
    for path in paths:
        target = path.resolve()
        command = ["git", "-C", str(target.parent), "ls-files", "--error-unmatch", "--", target.name]
        if process.capture(command).ok:
            raise UsageError(
                f"Nothing is written, since {path} would hold a secret, and git tracks it.",
                f"Run `git rm --cached {shlex.quote(str(target))}`, or name another folder with --out.",
            )


def _write_file(path: Path, file: File) -> None:
    mode = 0o755 if path.suffix == ".sh" else 0o644
    path.parent.mkdir(parents=True, exist_ok=True)
    if file.holds_secret:
        mode &= 0o700
        target = path.resolve()
        _add_line(target.with_name(".gitignore"), "/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", target.name))
        if path.exists():  # Replacing a file keeps its mode.
            path.chmod(mode)
    if path.is_symlink():  # It is the user's link to a file that has this content already.
        return
    _add_line(path.with_name(_RECORD), path.name)
    with store.replacing(path) as partial:
        partial.touch(mode)
        partial.write_bytes(file.content.encode())


def _lines_of(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.is_file() else []


def _add_line(path: Path, line: str) -> None:
    """Append a line to a file that lacks it, and leave the rest of the file as it is."""
    if os.fsencode(line) in _lines_of(path):
        return
    is_line_open = path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("ab") as file:
        file.write(b"\n" * is_line_open + os.fsencode(line) + b"\n")
