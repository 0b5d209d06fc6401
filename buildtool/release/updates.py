"""The state that `update` keeps in a prefix, and its choice of the next build.

An update is a trial: the new build becomes current, and the old build comes back unless the new build serves.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from pydantic import Field

from buildtool import events
from buildtool.document import Document
from buildtool.errors import PublishError
from buildtool.release import manifest, requirements, stored_formats
from buildtool.release.manifest import FileName, Manifest
from buildtool.release.prefix import Prefix
from buildtool.release.publishing.build_index import Entry
from buildtool.release.record import Record
from buildtool.state import locks

_STATE_NAME = "update.json"
_KEPT_VERSIONS = 3


class UpdateTrial(Document):
    """A build that may have become current, and has not yet shown that it serves."""

    name: FileName
    fallback: FileName  # the build that was current before


class UpdateState(Document):
    """The content of update.json."""

    format: int
    trial: UpdateTrial | None = None
    rejected: dict[FileName, str] = Field(default_factory=dict)  # the reason for each build not to try again
    interrupted: FileName | None = None  # the last build during whose trial a run was killed
    installed: tuple[FileName, ...] = ()  # the builds that `update` installed, and may therefore delete

    def without_rejection(self, name: str) -> Self:
        """Return a copy in which a build is not rejected."""
        rejected = dict(self.rejected)
        rejected.pop(name, None)
        return self.replace(rejected=rejected)


def read(prefix: Prefix) -> UpdateState:
    """Return the update state of a prefix, which is empty at first. Raises `PublishError` if it can't be read."""
    path = prefix.path / _STATE_NAME
    if not path.exists():
        return UpdateState(format=stored_formats.UPDATE_FORMAT)
    try:
        return stored_formats.parse_document(
            path.read_bytes(), str(path), UpdateState, stored_formats.UPDATE_FORMAT
        )
    except PublishError as error:
        raise PublishError(
            error.message, "Delete it to forget which builds were rolled back.", id="update-state-unreadable"
        ) from None


def _write_state(prefix: Prefix, state: UpdateState) -> None:
    prefix.write_state_file(_STATE_NAME, state)


@contextmanager
def alone(prefix: Prefix) -> Iterator[None]:
    """Keep other updates of a prefix out for the block. Raises `PublishError` if an update is running.

    This is not the prefix's own lock, so that `install` and `rollback` need not wait for a whole trial.
    """
    with locks.try_exclusive_lock(prefix.path / ".update.lock") as is_locked:
        if not is_locked:
            raise PublishError(
                f"Another update of {prefix.path} is running.", "Let it finish.", id="update-already-running"
            )
        yield


def begin(prefix: Prefix, name: str) -> None:
    """Record the trial of a build before anything changes, so that a later run can undo the trial."""
    with prefix.writing():
        state = read(prefix)
        trial = UpdateTrial(name=name, fallback=prefix.require_current())
        if name not in prefix.versions():
            installed = dict.fromkeys((*state.installed, name))
            state = state.replace(installed=tuple(installed))
        _write_state(prefix, state.without_rejection(name).replace(trial=trial))


def end(prefix: Prefix) -> None:
    """Record that no trial is open any more."""
    with prefix.writing():
        _write_state(prefix, read(prefix).replace(trial=None))


def reject(prefix: Prefix, name: str, reason: str) -> None:
    """Keep later runs from trying a build again."""
    with prefix.writing():
        state = read(prefix)
        _write_state(prefix, state.replace(rejected=state.rejected | {name: reason}))


def excuse(prefix: Prefix, name: str) -> None:
    """Let the next run try a rejected build again."""
    with prefix.writing():
        _write_state(prefix, read(prefix).without_rejection(name))


def note_interruption(prefix: Prefix, name: str) -> None:
    """Record that a run was killed during the trial of a build, and reject the build the second time.

    After two such trials, the build itself may be what brings the machine down.
    """
    if read(prefix).interrupted == name:
        reject(prefix, name, "two runs were killed while they tried it")
    with prefix.writing():
        _write_state(prefix, read(prefix).replace(interrupted=name))


def prune(prefix: Prefix) -> None:
    """Delete the versions that `update` installed, except for the last few that were current.

    A version into which the user has put a file is left to the user.
    """
    with prefix.writing():
        state = read(prefix)
        recent_versions = prefix.history()[-_KEPT_VERSIONS:]
        for name in state.installed:
            if name not in recent_versions and name in prefix.versions():
                _delete_unless_user_has_files(prefix, name)
        still_installed = tuple(name for name in state.installed if name in recent_versions)
        _write_state(prefix, state.replace(installed=still_installed))


def _delete_unless_user_has_files(prefix: Prefix, name: str) -> None:
    user_files = prefix.list_user_files(name)
    if user_files:
        events.note(f"The old version {name} stays, since it holds {', '.join(user_files[:8])}.")
        return
    events.note(f"Deleting the old version {name}.")
    # The folder is renamed first, so that a killed run leaves no half-deleted version.
    renamed_folder = prefix.version(name).rename(prefix.staging("versions"))
    shutil.rmtree(renamed_folder)


def newer(prefix: Prefix, index_entries: Sequence[Entry]) -> Entry | None:
    """Return the newest verified build that was published after the current build and can replace it, or None.

    Such a build has the same recipe, and fits this machine. A CUDA build is replaced only by a CUDA build, and a
    CPU build only by a CPU build.
    """
    current_name = prefix.require_current()
    build_manifest = manifest.check(prefix.version(current_name), str(prefix.link))
    release_manifest = prefix.record(current_name)
    similar_entries = [
        entry for entry in index_entries if _has_same_recipe_and_backend(entry, build_manifest)
    ]
    if not similar_entries:
        raise PublishError(
            f"No published build has the same recipe and backend as the installed build, {current_name}.",
            f"Give the place that the recipe {build_manifest.recipe} is published to, for this kind of machine.",
            id="no-similar-build-published",
        )
    for entry in reversed(_entries_published_after(current_name, release_manifest, similar_entries)):
        if not entry.verified:
            events.note(f"{entry.name} is skipped: its verdict is {entry.verdict}.")
        elif reasons := requirements.unmet(entry.requires):
            events.note(f"{entry.name} is skipped: {reasons[0]}.")
        else:
            return entry
    return None


def _has_same_recipe_and_backend(entry: Entry, build_manifest: Manifest) -> bool:
    is_cuda_entry = bool(entry.requires.sms)
    is_cuda_build = bool(build_manifest.requires.sms)
    return entry.recipe == build_manifest.recipe and is_cuda_entry == is_cuda_build


def _entries_published_after(
    name: str, release_manifest: Record | None, index_entries: list[Entry]
) -> list[Entry]:
    """Return the entries that follow a build in the index or, if it isn't listed, those of its date or later."""
    names = [entry.name for entry in index_entries]
    if name in names:
        return index_entries[names.index(name) + 1 :]
    if release_manifest is None or not release_manifest.date:
        return index_entries
    return [entry for entry in index_entries if entry.date and entry.date >= release_manifest.date]
