"""The state folder: its paths, locks on its entries, atomic writes and content hashes."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from buildtool.errors import UsageError
from buildtool.state import locks

LOG_SUFFIX = ".buildtool.log"

# Matches the name of a file that `atomic_write` has not finished.
PARTIAL_NAME_PATTERN = r"\..+\.\d+-[0-9a-f]{8}\.partial"

# A file younger than this could change again without getting a new timestamp.
_SETTLED_NS = 2 * 10**9

_FULL_DISK_FREE_BYTES = 2**18
_RUN_ID = f"{os.getpid()}-{os.urandom(4).hex()}"

# For each entry that this command uses, the file descriptor that holds a shared lock on it.
_use_locks: dict[Path, int] = {}

# The output of programs, by the question that they were asked. It is kept until `end_command`.
program_outputs_of_command: dict[object, str] = {}


def home() -> Path:
    """Return the state folder, which is BUILDTOOL_HOME or else lies in the user's cache folder."""
    if configured_home := os.environ.get("BUILDTOOL_HOME"):
        return _resolve_folder(configured_home)
    import platformdirs

    return _resolve_folder(platformdirs.user_cache_dir("buildtool"))


@cache
def _resolve_folder(folder: str) -> Path:
    """Return a folder's real path. It is kept until `end_command`, since a command asks for it very often."""
    return Path(folder).expanduser().resolve()


def make_folder(*parts: str) -> Path:
    """Return a folder inside the state folder, and create it if it is missing."""
    path = home().joinpath(*parts)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        raise UsageError(
            f"Can't create the state folder {path}: {error.strerror}.",
            "Set BUILDTOOL_HOME to a writable folder with free space.",
            id="state-folder-not-writable",
        ) from error
    return path


def raise_if_disk_full() -> None:
    """Raise ENOSPC if the state folder's disk is full.

    Call this after a child process fails, since a full disk can look like any other failure.
    """
    if shutil.disk_usage(home()).free < _FULL_DISK_FREE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(home()))


def create_log(name: str) -> Path:
    """Create an empty log file, named after the time and `name`, and return its path."""
    # `gc` leaves the logs alone while any command holds its temporary folder.
    command_folder()
    prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-"
    descriptor, path = tempfile.mkstemp(LOG_SUFFIX, prefix, make_folder("logs"))
    os.close(descriptor)
    return Path(path)


def _use_lock_file(path: Path) -> Path:
    """Return the lock file that shows whether an entry is in use."""
    return home() / "locks/use" / digest_json(str(path))[:32]


def mark_in_use(path: Path) -> Path:
    """Keep `gc` from removing an entry until `end_command`, and return the entry's path.

    Call this before looking whether the entry exists.
    """
    if path not in _use_locks:
        make_folder("locks", "use")
        _use_locks[path] = locks.acquire_shared_lock(_use_lock_file(path))
    return path


def was_ever_in_use(path: Path) -> bool:
    """Return whether any run has ever called `mark_in_use` on this path."""
    return _use_lock_file(path).exists()


def end_command() -> None:
    """Release every entry that this command has marked as in use, and delete its temporary folder."""
    program_outputs_of_command.clear()
    while _use_locks:
        path, descriptor = _use_locks.popitem()
        if path.name == _RUN_ID:
            shutil.rmtree(path, ignore_errors=True)
            # If the folder could not be deleted, `gc` needs the lock file to know that buildtool made it.
            if not path.exists():
                _use_lock_file(path).unlink(missing_ok=True)
        os.close(descriptor)
    _resolve_folder.cache_clear()


def try_lock_unused(path: Path) -> AbstractContextManager[bool]:
    """Return a context that yields whether an entry is unused. If it is, no run can use it until the block ends."""
    make_folder("locks", "use")
    return locks.try_exclusive_lock(_use_lock_file(path))


@contextmanager
def named_lock(name: str, what: str) -> Iterator[None]:
    """Hold the lock called `name` against other runs. `what` names the resource in the note about waiting."""
    with locks.exclusive_lock(make_folder("locks") / f"{name}.lock", what):
        yield


def command_folder() -> Path:
    """Return this command's temporary folder. Such a folder that no command uses was left by a killed run."""
    mark_in_use(home() / "tmp" / _RUN_ID)
    return make_folder("tmp", _RUN_ID)


@contextmanager
def scratch_folder(name: str) -> Iterator[Path]:
    """Yield a temporary folder on the state folder's disk, so that its files can be renamed into the store."""
    path = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=command_folder()))
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def _new_partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}-{os.urandom(4).hex()}.partial")


def atomic_symlink(path: Path, target: Path | str) -> None:
    """Make `path` a symbolic link to `target` in one step, replacing what was there."""
    partial = _new_partial_path(path)
    partial.symlink_to(target)
    partial.replace(path)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, that file replaces `path` and keeps its mode."""
    partial = _new_partial_path(path)
    try:
        if path.is_file():
            # The old file may be private, so the new one is private until it gets the old mode.
            partial.touch(0o600)
        yield partial
        with suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(path: Path, value: Any) -> None:
    """Write a value as indented JSON, atomically."""
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    """Return the JSON in a state file. A missing or damaged file gives None, since it can be made again."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def digest_json(value: Any) -> str:
    """Return the sha256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_memo(*key: Any) -> Any:
    """Return the value that `write_memo` stored under this key, or None."""
    return read_json(home() / "memo" / digest_json(key))


def write_memo(value: Any, *key: Any) -> None:
    """Store a small JSON value under a key, for later runs."""
    write_json(make_folder("memo") / digest_json(key), value)


def compute_sha256(path: Path) -> str:
    """Read a file and return its sha256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FileStamp(NamedTuple):
    """The metadata that changes whenever a file does.

    It includes the change time, which no program can set, unlike the modification time.
    """

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def from_path(cls, path: Path | str) -> "FileStamp":
        """Return the stamp that a file has now."""
        stat = os.stat(path)
        return cls(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def is_settled(self) -> bool:
        """Return whether the file is old enough that any further change would give it a new stamp."""
        return time.time_ns() - self.changed_ns > _SETTLED_NS


def cached_sha256(path: Path) -> str:
    """Return a file's sha256. It is remembered for as long as the file's stamp stays the same."""
    stamp = FileStamp.from_path(path)
    remembered_hash = read_memo("sha256", *stamp)
    if isinstance(remembered_hash, str):
        return remembered_hash
    was_settled = stamp.is_settled()
    file_hash = compute_sha256(path)
    if was_settled:
        write_memo(file_hash, "sha256", *stamp)
    return file_hash
