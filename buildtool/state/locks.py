"""Locks between runs of buildtool.

Every lock is an `flock`, so the kernel frees it when its holder dies. Earlier releases take the same kind of
lock on the same files, so they and this release exclude each other. The locks are not re-entrant.
"""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool import events

_SILENT_WAIT_SECONDS = 0.5  # a shorter wait is not worth a note
_POLL_SECONDS = 0.05

# Some network file systems answer EACCES when another process has the lock.
_BUSY_ERRNOS = (errno.EWOULDBLOCK, errno.EACCES)

# The files that a thread of this run holds through `exclusive_lock`.
_files_locked_by_this_run: set[Path] = set()


@contextmanager
def exclusive_lock(lock_file: Path, what: str) -> Iterator[None]:
    """Hold an exclusive lock for the block, waiting for as long as another run has it.

    If the wait is noticeable, a note says that another run is using `what`. Waiting for another thread of this
    run is silent.
    """
    note_time = time.monotonic() + _SILENT_WAIT_SECONDS
    has_noted = False
    while True:
        with try_exclusive_lock(lock_file) as is_locked:
            if is_locked:
                _files_locked_by_this_run.add(lock_file)
                try:
                    yield
                finally:
                    _files_locked_by_this_run.discard(lock_file)
                return
        if lock_file in _files_locked_by_this_run:
            note_time = time.monotonic() + _SILENT_WAIT_SECONDS
        elif not has_noted and time.monotonic() >= note_time:
            events.note(f"Waiting for another run that is using {what}.")
            has_noted = True
        time.sleep(_POLL_SECONDS)


@contextmanager
def try_exclusive_lock(lock_file: Path) -> Iterator[bool]:
    """Try for an exclusive lock without waiting, and yield whether it is held for the block."""
    descriptor = _open_lock_file(lock_file)
    try:
        is_locked = _try_flock(descriptor)
        while is_locked and os.fstat(descriptor).st_nlink == 0:
            # The last holder deleted the file after it was opened here, and a lock on that excludes nobody.
            deleted_descriptor = descriptor
            descriptor = _open_lock_file(lock_file)
            os.close(deleted_descriptor)
            is_locked = _try_flock(descriptor)
        yield is_locked
    finally:
        _unlock_and_close(descriptor)


@contextmanager
def folder_lock(folder: Path) -> Iterator[bool]:
    """Wait for an exclusive lock on a folder itself, which leaves no lock file in it.

    Yield whether the lock is held. It is not on a network file system that can't lock folders.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        is_locked = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            is_locked = True
        yield is_locked
    finally:
        _unlock_and_close(descriptor)


@contextmanager
def try_exclusive_folder_lock(folder: Path) -> Iterator[bool]:
    """Try for an exclusive lock on a folder without waiting, and yield whether it is held for the block."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield _try_flock(descriptor)
    finally:
        _unlock_and_close(descriptor)


@dataclass(frozen=True)
class SharedLock:
    """A shared lock that this run holds."""

    descriptor: int

    def is_only_holder(self) -> bool:
        """Return whether no other run holds the lock. Asking may release it, so ask only at the end."""
        return _try_flock(self.descriptor)


@contextmanager
def shared_folder_lock(folder: Path, waiting_for: str) -> Iterator[SharedLock]:
    """Hold a shared lock on a folder for the block. Any user who can read the folder can take one.

    If the lock is not free at once, a note says what this run is `waiting_for`.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _try_flock(descriptor, fcntl.LOCK_SH):
            events.note(f"Waiting for {waiting_for}.")
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield SharedLock(descriptor)
    finally:
        _unlock_and_close(descriptor)


def acquire_shared_lock(lock_file: Path) -> int:
    """Wait for a shared lock, and return the file descriptor that holds it until the caller closes it."""
    descriptor = _open_lock_file(lock_file)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _open_lock_file(lock_file: Path) -> int:
    # A symbolic link is refused, since whoever planted it could have root create a file anywhere.
    return os.open(lock_file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)


def _try_flock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _BUSY_ERRNOS:
            return False
        raise
    return True


def _unlock_and_close(descriptor: int) -> None:
    # Closing alone would leave the lock with any forked child, which has a copy of the descriptor.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
