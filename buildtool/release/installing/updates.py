"""The state that `update` keeps in a prefix, and its choice of the next build.

An update is a trial: the new build becomes current, and the old build comes back unless the new build serves.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from pydantic import Field

from buildtool import events
from buildtool.errors import PublishError
from buildtool.formats.document import Document
from buildtool.release import stored_formats
from buildtool.release.archives import build_manifests, machine_requirements
from buildtool.release.archives.build_manifests import BuildManifest, FileName
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.publishing.build_index import IndexEntry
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


def read_state(prefix: InstallPrefix) -> UpdateState:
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


def _write_state(prefix: InstallPrefix, state: UpdateState) -> None:
    prefix.write_state_file(_STATE_NAME, state)


@contextmanager
def lock_out_other_updates(prefix: InstallPrefix) -> Iterator[None]:
    """Keep other updates of a prefix out for the block. Raises `PublishError` if an update is running.

    This is not the prefix's own lock, so that `install` and `rollback` need not wait for a whole trial.
    """
    with locks.try_exclusive_lock(prefix.path / ".update.lock") as is_locked:
        if not is_locked:
            raise PublishError(
                f"Another update of {prefix.path} is running.", "Let it finish.", id="update-already-running"
            )
        yield


def begin_trial(prefix: InstallPrefix, name: str) -> None:
    """Record the trial of a build before anything changes, so that a later run can undo the trial."""
    with prefix.lock_for_writing():
        state = read_state(prefix)
        trial = UpdateTrial(name=name, fallback=prefix.require_current())
        if name not in prefix.list_versions():
            installed = dict.fromkeys((*state.installed, name))
            state = state.replace(installed=tuple(installed))
        _write_state(prefix, state.without_rejection(name).replace(trial=trial))


def end_trial(prefix: InstallPrefix) -> None:
    """Record that no trial is open any more."""
    with prefix.lock_for_writing():
        _write_state(prefix, read_state(prefix).replace(trial=None))


def reject_build(prefix: InstallPrefix, name: str, reason: str) -> None:
    """Keep later runs from trying a build again."""
    with prefix.lock_for_writing():
        state = read_state(prefix)
        _write_state(prefix, state.replace(rejected=state.rejected | {name: reason}))


def clear_rejection(prefix: InstallPrefix, name: str) -> None:
    """Let the next run try a rejected build again."""
    with prefix.lock_for_writing():
        _write_state(prefix, read_state(prefix).without_rejection(name))


def record_interruption(prefix: InstallPrefix, name: str) -> None:
    """Record that a run was killed during the trial of a build, and reject the build the second time.

    After two such trials, the build itself may be what brings the machine down.
    """
    if read_state(prefix).interrupted == name:
        reject_build(prefix, name, "two runs were killed while they tried it")
    with prefix.lock_for_writing():
        _write_state(prefix, read_state(prefix).replace(interrupted=name))


def prune_old_versions(prefix: InstallPrefix) -> None:
    """Delete the versions that `update` installed, except for the last few that were current.

    A version into which the user has put a file is left to the user.
    """
    with prefix.lock_for_writing():
        state = read_state(prefix)
        recent_versions = prefix.read_history()[-_KEPT_VERSIONS:]
        for name in state.installed:
            if name not in recent_versions and name in prefix.list_versions():
                _delete_unless_user_has_files(prefix, name)
        still_installed = tuple(name for name in state.installed if name in recent_versions)
        _write_state(prefix, state.replace(installed=still_installed))


def _delete_unless_user_has_files(prefix: InstallPrefix, name: str) -> None:
    user_files = prefix.list_user_files(name)
    if user_files:
        events.note(f"The old version {name} stays, since it holds {', '.join(user_files[:8])}.")
        return
    events.note(f"Deleting the old version {name}.")
    # The folder is renamed first, so that a killed run leaves no half-deleted version.
    renamed_folder = prefix.version_folder(name).rename(prefix.new_staging_path("versions"))
    shutil.rmtree(renamed_folder)


def find_newer_build(prefix: InstallPrefix, index_entries: Sequence[IndexEntry]) -> IndexEntry | None:
    """Return the newest verified build that was published after the current build and can replace it, or None.

    Such a build has the same recipe, and fits this machine. A CUDA build is replaced only by a CUDA build, and a
    CPU build only by a CPU build.
    """
    current_name = prefix.require_current()
    build_manifest = build_manifests.check_unpacked_build(
        prefix.version_folder(current_name), str(prefix.current_link)
    )
    release_manifest = prefix.read_release_manifest(current_name)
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
        elif reasons := machine_requirements.list_unmet_requirements(entry.requires):
            events.note(f"{entry.name} is skipped: {reasons[0]}.")
        else:
            return entry
    return None


def _has_same_recipe_and_backend(entry: IndexEntry, build_manifest: BuildManifest) -> bool:
    is_cuda_entry = bool(entry.requires.sms)
    is_cuda_build = bool(build_manifest.requires.sms)
    return entry.recipe == build_manifest.recipe and is_cuda_entry == is_cuda_build


def _entries_published_after(
    name: str, release_manifest: ReleaseManifest | None, index_entries: list[IndexEntry]
) -> list[IndexEntry]:
    """Return the entries that follow a build in the index or, if it isn't listed, those of its date or later."""
    names = [entry.name for entry in index_entries]
    if name in names:
        return index_entries[names.index(name) + 1 :]
    if release_manifest is None or not release_manifest.date:
        return index_entries
    return [entry for entry in index_entries if entry.date and entry.date >= release_manifest.date]
