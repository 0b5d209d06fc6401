"""What `update` remembers in a prefix, and which published build it takes next."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from pydantic import Field

from buildtool import events, store
from buildtool.document import Document
from buildtool.errors import PublishError
from buildtool.release import manifest, requirements
from buildtool.release.catalog import Entry
from buildtool.release.manifest import FileName
from buildtool.release.prefix import Prefix

UPDATE_VERSION = 1
_STATE = "update.json"
_KEPT_VERSIONS = 3


class Trial(Document):
    """A build that may have become current, and has not yet shown that it serves."""

    name: FileName
    fallback: FileName


class State(Document):
    format: int
    trial: Trial | None = None
    rejected: dict[FileName, str] = Field(default_factory=dict)  # each with the reason
    interrupted: FileName | None = None  # the last build during whose trial a run was killed
    installed: tuple[FileName, ...] = ()  # by `update`, which may therefore delete them

    def excusing(self, name: str) -> Self:
        return self.replace(rejected={each: reason for each, reason in self.rejected.items() if each != name})


def read(prefix: Prefix) -> State:
    path = prefix.path / _STATE
    if not path.exists():
        return State(format=UPDATE_VERSION)
    try:
        return manifest.parse(path.read_bytes(), str(path), State, UPDATE_VERSION)
    except PublishError as error:
        raise PublishError(error.message, "Delete it to forget which builds were rolled back.") from None


@contextmanager
def alone(prefix: Prefix) -> Iterator[None]:
    """Keep other updates out. `install` and `rollback` need not wait for a whole trial, so this is another lock."""
    from filelock import FileLock, Timeout

    lock = FileLock(prefix.path / ".update.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise PublishError(f"Another update of {prefix.path} is running.", "Let it finish.") from None
    try:
        yield
    finally:
        lock.release()


def _write(prefix: Prefix, state: State) -> None:
    with store.replacing(prefix.path / _STATE) as partial, partial.open("w") as file:
        file.write(state.to_text())
        file.flush()
        os.fsync(file.fileno())


def begin(prefix: Prefix, name: str) -> None:
    """Note a trial before anything changes, so that whichever run comes next can undo it."""
    with prefix.writing():
        state, trial = read(prefix), Trial(name=name, fallback=prefix.require_current())
        if name not in prefix.versions():
            state = state.replace(installed=tuple(dict.fromkeys((*state.installed, name))))
        _write(prefix, state.excusing(name).replace(trial=trial))


def end(prefix: Prefix) -> None:
    with prefix.writing():
        _write(prefix, read(prefix).replace(trial=None))


def reject(prefix: Prefix, name: str, reason: str) -> None:
    """Keep later runs from trying a build again."""
    with prefix.writing():
        state = read(prefix)
        _write(prefix, state.replace(rejected=state.rejected | {name: reason}))


def excuse(prefix: Prefix, name: str) -> None:
    """Let the next run try a build again."""
    with prefix.writing():
        _write(prefix, read(prefix).excusing(name))


def note_interruption(prefix: Prefix, name: str) -> None:
    """A build gets one more trial. If that is cut short too, the build may be what brings the machine down."""
    if read(prefix).interrupted == name:
        reject(prefix, name, "two runs were killed while they tried it")
    with prefix.writing():
        _write(prefix, read(prefix).replace(interrupted=name))


def prune(prefix: Prefix) -> None:
    """Delete the versions that `update` installed, but for the last few that were current.

    A version into which the user has put a file is left to them.
    """
    with prefix.writing():
        state, recent = read(prefix), prefix.history()[-_KEPT_VERSIONS:]
        for name in state.installed:
            if name in recent or name not in prefix.versions():
                continue
            if added := prefix.files_added_to(name):
                events.note(f"The old version {name} stays, since it holds {', '.join(added[:8])}.")
            else:
                events.note(f"Deleting the old version {name}.")
                shutil.rmtree(prefix.version(name).rename(prefix.staging("versions")))
        _write(prefix, state.replace(installed=tuple(name for name in state.installed if name in recent)))


def newer(prefix: Prefix, index: Sequence[Entry]) -> Entry | None:
    """Return the newest build after the current one that is listed as verified and could take its place.

    That is one of the same recipe that fits this machine. A CPU build never replaces a CUDA one.
    """
    name = prefix.require_current()
    current, record = manifest.check(prefix.version(name), str(prefix.link)), prefix.record(name)
    alike = [
        entry
        for entry in index
        if entry.recipe == current.recipe and bool(entry.requires.sms) == bool(current.requires.sms)
    ]
    if not alike:
        raise PublishError(
            f"The place lists no build like {name}.",
            f"Give the place that the recipe {current.recipe} is published to, for this kind of machine.",
        )
    names = [entry.name for entry in alike]
    if name in names:
        later = alike[names.index(name) + 1 :]
    else:
        later = [entry for entry in alike if (entry.date or "") >= ((record and record.date) or "")]
    for entry in reversed(later):
        if not entry.verified:
            events.note(f"{entry.name} is passed over: its verdict is {entry.verdict}.")
        elif reasons := requirements.unmet(entry.requires):
            events.note(f"{entry.name} is passed over: {reasons[0]}.")
        else:
            return entry
    return None
