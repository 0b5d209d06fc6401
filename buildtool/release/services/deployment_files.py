"""Writing a deployment's files, without replacing a file of the user's or offering a secret to git."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from buildtool.errors import UsageError
from buildtool.state import store
from buildtool.system import process

# This file lists, one on a line, the files that `deploy` wrote in its folder.
_DEPLOYED_LIST_NAME = ".buildtool-deploy"
# A file that is not in that list counts as deployed if it holds one of these sentences of the shipped templates.
_TEMPLATE_SENTENCES = (
    b"# The script has the flags of the service's current release, so no release changes this file.",
    b"# This image has only the system's libraries. The container mounts the prefix,",
    b"# Builds the image, and runs the service's current release in it.",
    b"# `docker compose up --detach` starts the service's current release.",
    b"# After `buildtool install` or `buildtool rollback`, restart it.",
    b"# llama-swap chooses the port, and it alone reaches the server.",
    b"# The context is an installed build's folder. docker-run.sh builds the image and starts it.",
    b"# Builds the image from the current install and runs it.",
    b"WSL stops a distribution that no Windows process uses.",
    b"# Keeps WSL awake, from now and from each logon, and starts the service.",
    b"# Stops the service and lets WSL sleep again, until wsl-start.ps1 is run.",
    b"-update.timer starts this. It installs the newest verified ",
    b"# This catches up on a missed run, and undoes one that lost power.",
    b"# Lets the update restart the service, so that it need not run as root.",
)


@dataclass(frozen=True)
class DeploymentFile:
    """The content of a file to write. A file that holds a secret is made private, and is hidden from git."""

    content: str
    holds_secret: bool


def write_files(files: Mapping[Path, DeploymentFile], *, force: bool) -> None:
    """Write all the files. If any of them may not be written, raise `UsageError` before writing the first.

    A file with other content is replaced only with `force`, and only if `deploy` made it.
    """
    require_writable(files, force=force)
    # The secrets come first, so that no unit names a file that is not there.
    with _explaining_os_errors():
        for path in sorted(files, key=lambda path: not files[path].holds_secret):
            _write_file(path, files[path])


def require_writable(files: Mapping[Path, DeploymentFile], *, force: bool) -> None:
    """Raise the `UsageError` with which `write_files` would refuse these files, if any."""
    with _explaining_os_errors():
        paths_to_replace = [path for path, file in files.items() if _exists_with_other_content(path, file)]
        _require_replaceable(paths_to_replace, force=force)
        _require_untracked([path for path, file in files.items() if file.holds_secret])


@contextmanager
def _explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Can't write {error.filename or 'the deployment'}: {error.strerror}.",
            "Give --out a writable folder. A profile with a secret also needs a writable --prefix.",
            id="deploy-write-failed",
        ) from error


def _exists_with_other_content(path: Path, file: DeploymentFile) -> bool:
    if path.is_file():
        return path.read_bytes() != file.content.encode()
    return os.path.lexists(path)


def _require_replaceable(paths: Sequence[Path], *, force: bool) -> None:
    """Raise `UsageError` if there are files to replace, unless `force` is set and `deploy` made all of them."""
    user_paths = [str(path) for path in paths if not was_deployed(path)]
    if user_paths:
        raise UsageError(
            f"Nothing is written, since these exist and `deploy` did not make them: {', '.join(user_paths)}.",
            "Name another folder with --out, or move them away. --force replaces only what `deploy` made.",
            id="deploy-would-replace-user-files",
        )
    if paths and not force:
        raise UsageError(
            f"Nothing is written, since these exist with other content: {', '.join(map(str, paths))}.",
            "--force replaces them; --out names another folder.",
            id="deploy-files-differ",
        )


def was_deployed(path: Path) -> bool:
    """Return whether a path is a plain file that an earlier `deploy` wrote."""
    if path.is_symlink() or not path.is_file():
        return False
    if path.name.encode() in _read_lines(path.with_name(_DEPLOYED_LIST_NAME)):
        return True
    content = path.read_bytes()
    return any(sentence in content for sentence in _TEMPLATE_SENTENCES)


def _require_untracked(paths: Sequence[Path]) -> None:
    """Refuse to put a secret in a file that git tracks, since no .gitignore keeps such a file out of a commit."""
    for path in paths:
        real_path = path.resolve()
        command = ["git", "-C", str(real_path.parent), "ls-files", "--error-unmatch", "--", real_path.name]
        if process.run_captured(command).ok:
            raise UsageError(
                f"Nothing is written, since {path} would hold a secret, and git tracks it.",
                f"Run `git rm --cached {shlex.quote(str(real_path))}`, or name another folder with --out.",
                id="deploy-secret-tracked-by-git",
            )


def _write_file(path: Path, file: DeploymentFile) -> None:
    """Write one file with the right mode, and add it to its folder's list of deployed files."""
    mode = 0o755 if path.suffix == ".sh" else 0o644
    path.parent.mkdir(parents=True, exist_ok=True)
    if file.holds_secret:
        mode &= 0o700
        _add_to_gitignore(path.resolve())
        # Replacing a file keeps its mode, so an existing file is made private first.
        if path.exists():
            path.chmod(mode)
    # A link that gets this far is the user's, and leads to a file that has this content already.
    if path.is_symlink():
        return
    _add_line(path.with_name(_DEPLOYED_LIST_NAME), path.name)
    with store.atomic_write(path) as partial:
        partial.touch(mode)
        partial.write_bytes(file.content.encode())


def _add_to_gitignore(path: Path) -> None:
    """List a file in the .gitignore of its own folder."""
    escaped_name = re.sub(r"[\\*?\[ ]", r"\\\g<0>", path.name)
    _add_line(path.with_name(".gitignore"), f"/{escaped_name}")


def _read_lines(path: Path) -> list[bytes]:
    """Return the lines of a file, or none if it doesn't exist."""
    return path.read_bytes().splitlines() if path.is_file() else []


def _add_line(path: Path, line: str) -> None:
    """Append a line to a file that lacks it, and leave the rest of the file as it is."""
    encoded_line = os.fsencode(line)
    if encoded_line in _read_lines(path):
        return
    addition = encoded_line + b"\n"
    old_content = path.read_bytes() if path.is_file() else b""
    if old_content and not old_content.endswith(b"\n"):
        addition = b"\n" + addition
    with path.open("ab") as file:
        file.write(addition)
