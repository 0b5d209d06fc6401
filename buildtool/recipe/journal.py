"""Changes a recipe, its lock and its patches all together or not at all, and backs up what it replaces."""

import errno
import glob
import hashlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from buildtool import events, ownership, seals, store
from buildtool.backups import back_up
from buildtool.errors import UsageError

JOURNAL_VERSION = 1
_JOURNAL_START = f'{{\n  "format": {JOURNAL_VERSION},\n  "changes": ['.encode()


def write(files: Mapping[Path, bytes | None]) -> None:
    """Give each file its new content, or for None delete it.

    A journal lists the changes until the last is made. If one fails they are undone at once, and if
    the process is killed, by the next run that loads a recipe.
    """
    with store.lock("journal", "a recipe's files"):
        _undo()
        backups = {path: str(copy) for path, copy in back_up(files).items()}
        changes = [(str(path), backups.get(path), _sha256(content)) for path, content in files.items()]
        store.write_json(_journal(), {"format": JOURNAL_VERSION, "changes": changes})
        try:
            for path, content in files.items():
                _put(path, content)
            _journal().unlink()
        finally:
            _undo()


def recover() -> None:
    """Undo a `write` that was killed, or wait for one that is running."""
    if _journal().exists():
        with store.lock("journal", "a recipe's files"):
            _undo()


def _undo() -> None:
    journal = store.read_json(_journal())
    if isinstance(journal, dict) and journal.get("format") == JOURNAL_VERSION:
        for name, backup, written in journal["changes"]:
            path = Path(name)
            for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
                partial.unlink()
            content = path.read_bytes() if path.is_file() else None
            if _sha256(content) == written:  # a file that was edited since then stays
                _restore(path, backup)
        events.note("A change to a recipe's files did not finish, and has been undone.")
    elif _journal().exists():
        events.warn(
            "A change to a recipe's files did not finish, and its journal is damaged. "
            f"The files as they were are in the newest folder of {store.folder('backups')}."
        )
    _journal().unlink(missing_ok=True)


def _restore(path: Path, backup: str | None) -> None:
    if backup is None:
        path.unlink(missing_ok=True)
    elif not Path(backup).is_file() or seals.is_damaged(Path(backup)):
        events.warn(f"{path} keeps its new content, since its backup is lost.")
    elif path.parent.is_dir():
        with store.replacing(path) as partial:
            shutil.copy(backup, partial)


def _put(path: Path, content: bytes | None) -> None:
    try:
        if content is None:
            path.unlink()
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with store.replacing(path) as partial, partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave an empty file in place of the old one
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        raise UsageError(
            f"Can't write {path}: {error.strerror}.", "Make it writable and run again."
        ) from error


def _journal() -> Path:
    return ownership.place("journal.json", _is_our_journal)


def _is_our_journal(path: Path) -> bool:
    """Return whether a file starts as our journals do. One that a crash has cut short is still ours."""
    try:
        with path.open("rb") as file:
            return _JOURNAL_START.startswith(file.read(len(_JOURNAL_START)).rstrip(b"\0"))
    except OSError as error:
        return isinstance(error, FileNotFoundError)  # another run has just finished with it


def _sha256(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()
