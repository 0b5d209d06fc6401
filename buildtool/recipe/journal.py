"""Changes a recipe, its lock and its patches all together or not at all, and backs up what it replaces."""

import errno
import glob
import hashlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from buildtool import events
from buildtool.errors import UsageError
from buildtool.state import integrity, ownership, store, versioned
from buildtool.state.backups import back_up

JOURNAL_VERSION = 1
_JOURNAL_START = f'{{\n  "format": {JOURNAL_VERSION},\n  "changes": ['.encode()


def write_files(files: Mapping[Path, bytes | None]) -> None:
    """Give each file its new content, or for None delete it.

    A journal lists the changes until the last is made. If a change fails, all are undone at once. If
    the process is killed, they are undone by the next run that loads a recipe.
    """
    with store.named_lock("journal", "a recipe's files"):
        _undo_unfinished_write()
        backups = {path: str(copy) for path, copy in back_up(files).items()}
        # For each file, the journal has its path, its backup and the hash of its new content.
        changes = [(str(path), backups.get(path), _hash_content(content)) for path, content in files.items()]
        store.write_json(_journal_path(), {"format": JOURNAL_VERSION, "changes": changes})
        try:
            for path, content in files.items():
                _write_or_delete(path, content)
            _journal_path().unlink()
        finally:
            _undo_unfinished_write()


def recover_unfinished_write() -> None:
    """Undo a `write_files` that was killed, or wait for one that is running."""
    if _journal_path().exists():
        with store.named_lock("journal", "a recipe's files"):
            _undo_unfinished_write()


def _undo_unfinished_write() -> None:
    """Restore the files that the journal lists, if there is one, and delete it."""
    journal = versioned.read_versioned_json(_journal_path(), JOURNAL_VERSION)
    if journal is not None:
        for name, backup, new_hash in journal["changes"]:
            path = Path(name)
            for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
                partial.unlink()
            content = path.read_bytes() if path.is_file() else None
            # A file that the user has edited since then is left alone.
            if _hash_content(content) == new_hash:
                _restore(path, backup)
        events.note("A change to a recipe's files did not finish, and has been undone.")
    elif _journal_path().exists():
        events.warn(
            "A change to a recipe's files did not finish, and its journal is damaged. "
            f"The files as they were are in the newest folder of {store.make_folder('backups')}."
        )
    _journal_path().unlink(missing_ok=True)


def _restore(path: Path, backup: str | None) -> None:
    """Put a file's backup in its place. A file without a backup was new, and is deleted."""
    if backup is None:
        path.unlink(missing_ok=True)
    elif not Path(backup).is_file() or integrity.is_damaged(Path(backup)):
        events.warn(f"{path} keeps its new content, since its backup is lost.")
    elif path.parent.is_dir():
        with store.atomic_write(path) as partial:
            shutil.copy(backup, partial)


def _write_or_delete(path: Path, content: bytes | None) -> None:
    """Write a file atomically and flush it to the disk, or for None delete it."""
    try:
        if content is None:
            path.unlink()
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with store.atomic_write(path) as partial, partial.open("wb") as file:
            file.write(content)
            file.flush()
            # Without this, a power cut could leave an empty file in place of the old one.
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        raise UsageError(
            f"Can't write {path}: {error.strerror}.",
            "Make it writable and run again.",
            id="recipe-file-not-writable",
        ) from error


def _journal_path() -> Path:
    return ownership.choose_entry_path("journal.json", _is_buildtool_journal)


def _is_buildtool_journal(path: Path) -> bool:
    """Return whether a file starts as buildtool's journals do, even if a crash has cut it short."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_JOURNAL_START))
    except FileNotFoundError:
        # Another run has just finished with it.
        return True
    except OSError:
        return False
    return _JOURNAL_START.startswith(start.rstrip(b"\0"))


def _hash_content(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()
