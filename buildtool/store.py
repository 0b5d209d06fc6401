"""The state folder: where things live, locks, whole-or-nothing writes and content hashes."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from buildtool import events
from buildtool.errors import UsageError

_SETTLED_NS = 2 * 10**9  # a file younger than this could change again within its timestamp's tick
LOG_SUFFIX = ".buildtool.log"
PARTIAL_NAME = (
    r"\..+\.\d+-[0-9a-f]{8}\.partial"  # matches the name of a file that `replacing` has not finished
)

_RUN = f"{os.getpid()}-{os.urandom(4).hex()}"
_held: dict[Path, int] = {}  # what this command uses: a descriptor with a shared lock on each
answers_of_this_command: dict[object, str] = {}  # what programs said, by question, until `release`


def home() -> Path:
    if given := os.environ.get("BUILDTOOL_HOME"):
        return Path(given).expanduser().resolve()
    import platformdirs

    return platformdirs.user_cache_path("buildtool").resolve()


def folder(*parts: str) -> Path:
    """A folder of the state, made if it is missing."""
    path = home().joinpath(*parts)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        raise UsageError(
            f"Can't create the state folder {path}: {error.strerror}.",
            "Set BUILDTOOL_HOME to a writable folder with free space.",
        ) from error
    return path


def raise_if_full() -> None:
    """Raise ENOSPC if the state's disk is full, which makes a child fail in ways that look like anything else."""
    if shutil.disk_usage(home()).free < 2**18:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(home()))


def new_log(name: str) -> Path:
    own_folder()  # `gc` leaves the logs alone while any run holds one
    handle, path = tempfile.mkstemp(LOG_SUFFIX, f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-", folder("logs"))
    os.close(handle)
    return Path(path)


def _lock_path(path: Path) -> Path:
    return home() / "locks/use" / digest(str(path))[:32]


def _use_lock(path: Path) -> int:
    folder("locks", "use")
    return os.open(_lock_path(path), os.O_RDWR | os.O_CREAT, 0o666)


def hold(path: Path) -> Path:
    """Keep `gc` off an entry of the state until `release`. Call it before looking whether the entry exists."""
    if path not in _held:
        _held[path] = _use_lock(path)
        fcntl.flock(_held[path], fcntl.LOCK_SH)
    return path


def was_held(path: Path) -> bool:
    """Return whether any run has called `hold` on this path."""
    return _lock_path(path).exists()


def release() -> None:
    """Let go of all that this command holds, and delete its temporary folder."""
    answers_of_this_command.clear()
    while _held:
        path, handle = _held.popitem()
        if path.name == _RUN:
            shutil.rmtree(path, ignore_errors=True)
            if not path.exists():  # or else `gc` needs the lock to know that the folder is ours
                _lock_path(path).unlink(missing_ok=True)
        os.close(handle)


@contextmanager
def unused(path: Path) -> Iterator[bool]:
    """Yield whether no run holds `path`. If so, none can start to until the block ends."""
    with ExitStack() as stack:
        handle = _use_lock(path)
        stack.callback(os.close, handle)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


@contextmanager
def lock(name: str, what: str) -> Iterator[None]:
    """Hold `name` against other runs, and say so if that means waiting."""
    from filelock import FileLock, Timeout

    held = FileLock(folder("locks") / f"{name}.lock")
    try:
        held.acquire(timeout=0.5)
    except Timeout:
        events.note(f"Waiting for another run that is using {what}.")
        held.acquire()
    try:
        yield
    finally:
        held.release()


def own_folder() -> Path:
    """This command's temporary folder. One that no command holds was left by a run that was killed."""
    hold(home() / "tmp" / _RUN)
    return folder("tmp", _RUN)


@contextmanager
def scratch(name: str) -> Iterator[Path]:
    """A temporary folder on the state's disk, so that what is in it can be renamed into the store."""
    path = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=own_folder()))
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}-{os.urandom(4).hex()}.partial")


def link(path: Path, target: Path | str) -> None:
    """Make `path` a symbolic link, in one step, whatever it was."""
    partial = _partial(path)
    partial.symlink_to(target)
    partial.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name to write to. It becomes `path` only if the block ends well, with the mode that `path` had."""
    partial = _partial(path)
    try:
        if path.is_file():
            partial.touch(0o600)  # the file may be private
        yield partial
        with suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    """One of our own state files; None if it is missing or damaged, since it can be made again."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def digest(value: Any) -> str:
    """The sha256 of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_memo(*key: Any) -> Any:
    """The value that `write_memo` stored under this key, or None."""
    return read_json(home() / "memo" / digest(key))


def write_memo(value: Any, *key: Any) -> None:
    write_json(folder("memo") / digest(key), value)


def sha256_afresh(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Stamp(NamedTuple):
    """What changes whenever a file does. Unlike the modification time, the change time can't be set."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path | str) -> "Stamp":
        stat = os.stat(path)
        return cls(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def is_settled(self) -> bool:
        return time.time_ns() - self.changed_ns > _SETTLED_NS


def sha256(path: Path) -> str:
    """A file's hash, read once for as long as its stamp stays the same."""
    stamp = Stamp.of(path)
    if isinstance(known := read_memo("sha256", *stamp), str):
        return known
    settled = stamp.is_settled()
    value = sha256_afresh(path)
    if settled:
        write_memo(value, "sha256", *stamp)
    return value
