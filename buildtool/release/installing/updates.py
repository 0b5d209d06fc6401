"""The state that `update` keeps in a prefix: its open trials, the releases that it holds back, and its downloads.

A move is a trial: the new release becomes current, and the old release comes back unless the new release serves.
Each service has a state of its own. The prefix's state is for the units that run PREFIX/current themselves.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pydantic import Field

from buildtool import events
from buildtool.errors import PublishError
from buildtool.formats.document import Document
from buildtool.release import stored_formats
from buildtool.release.archives.build_manifests import FileName
from buildtool.release.archives.release_manifests import build_name_of
from buildtool.release.installing.installed_service import InstalledService, list_services
from buildtool.release.installing.prefix import InstallPrefix, read_state_file, write_flushed
from buildtool.state import locks

ReleaseTrack = InstallPrefix | InstalledService
"""Something that has a current release and a history: a service, or the link `current` of a prefix."""

_STATE_NAME = "update.json"
_LOCK_NAME = ".update.lock"
_KEPT_VERSIONS = 3


class UpdateTrial(Document):
    """A release that may have become current, and has not yet shown that it serves."""

    name: FileName
    fallback: FileName  # the release that was current before
    # These are set for a service.
    launch: FileName | None = None
    fallback_launch: FileName | None = None


class IndexSighting(Document):
    """When a place said that it had published a release. An index that says less is an outdated copy."""

    place: str  # a digest of its address
    release: FileName
    published: str


class UpdateState(Document):
    """The content of update.json."""

    format: int
    trial: UpdateTrial | None = None
    rejected: dict[FileName, str] = Field(
        default_factory=dict
    )  # the reason for each release not to try again
    interrupted: FileName | None = None  # the last release during whose trial a run was killed
    sighting: IndexSighting | None = None  # of the current release
    # The builds that `update` installed, and may therefore delete. Only the prefix's state lists them.
    installed: tuple[FileName, ...] = ()

    def why_rejected(self, release_name: str) -> str | None:
        """Return why a release is held back, or None. Format 1 held back a build, with all its releases."""
        return self.rejected.get(release_name) or self.rejected.get(build_name_of(release_name))


def read_state(track: ReleaseTrack) -> UpdateState:
    """Return the update state of a service or a prefix. It is empty at first, and if its file is damaged."""
    state = read_state_file(track.path / _STATE_NAME, UpdateState, stored_formats.UPDATE_FORMAT)
    return state or UpdateState(format=stored_formats.UPDATE_FORMAT)


def _write_state(track: ReleaseTrack, state: UpdateState) -> None:
    write_flushed(track.path / _STATE_NAME, state.replace(format=stored_formats.UPDATE_FORMAT).to_text())


def _change_state(track: ReleaseTrack, **changes: object) -> None:
    with track.lock_for_writing():
        _write_state(track, read_state(track).replace(**changes))


def repair_state(track: ReleaseTrack) -> None:
    """Replace a damaged update.json with an empty state, and say what that forgets."""
    path = track.path / _STATE_NAME
    if path.exists() and not read_state_file(path, UpdateState, stored_formats.UPDATE_FORMAT):
        events.warn(f"{path} was damaged, so the releases that were rolled back are no longer held back.")
        _change_state(track)


@contextmanager
def lock_out_other_moves(track: ReleaseTrack) -> Iterator[None]:
    """Keep other runs from moving a service for the block. Raises `PublishError` if one is moving it.

    This is not the prefix's own lock, so that other services need not wait for a whole trial.
    """
    with ExitStack() as stack:
        # `prune_old_versions` takes every service's lock for a moment, while it holds the prefix's.
        with track.lock_for_writing():
            track.path.mkdir(parents=True, exist_ok=True)
            is_locked = stack.enter_context(locks.try_exclusive_lock(track.path / _LOCK_NAME))
        if not is_locked:
            raise PublishError(
                f"Another update of {track.path} is running.", "Let it finish.", id="update-already-running"
            )
        yield


def begin_trial(track: ReleaseTrack, trial: UpdateTrial) -> None:
    """Record a trial before anything changes, so that a later run can undo the trial."""
    _change_state(track, trial=trial)


def end_trial(track: ReleaseTrack) -> None:
    """Record that no trial is open any more."""
    _change_state(track, trial=None)


def reject_release(track: ReleaseTrack, name: str, reason: str) -> None:
    """Keep later runs from trying a release again."""
    with track.lock_for_writing():
        state = read_state(track)
        _write_state(track, state.replace(rejected=state.rejected | {name: reason}))


def clear_rejection(track: ReleaseTrack, name: str) -> None:
    """Let the next run try a rejected release again."""
    with track.lock_for_writing():
        state = read_state(track)
        own_names = (name, build_name_of(name))
        rejected = {other: reason for other, reason in state.rejected.items() if other not in own_names}
        _write_state(track, state.replace(rejected=rejected))


def record_interruption(track: ReleaseTrack, name: str) -> None:
    """Record that a run was killed during the trial of a release, and reject the release the second time.

    After two such trials, the release itself may be what brings the machine down.
    """
    if read_state(track).interrupted == name:
        reject_release(track, name, "two runs were killed while they tried it")
    _change_state(track, interrupted=name)


def record_sighting(track: ReleaseTrack, sighting: IndexSighting) -> None:
    """Remember when a place published the current release."""
    if read_state(track).sighting != sighting:
        _change_state(track, sighting=sighting)


def record_download(prefix: InstallPrefix, build_name: str) -> None:
    """Record that `update` is about to install a build, unless the prefix has it already."""
    with prefix.lock_for_writing():
        state = read_state(prefix)
        if build_name not in (*prefix.list_versions(), *state.installed):
            _write_state(prefix, state.replace(installed=(*state.installed, build_name)))


def prune_old_versions(prefix: InstallPrefix) -> None:
    """Delete the builds that `update` installed, except for those of each service's last few releases.

    A build into whose folder the user has put a file is left to the user. While any service is being moved,
    nothing is deleted.
    """
    with prefix.lock_for_writing(), ExitStack() as stack:
        tracks: list[ReleaseTrack] = [prefix, *list_services(prefix)]
        needed_releases = []
        for track in tracks:
            if not stack.enter_context(locks.try_exclusive_lock(track.path / _LOCK_NAME)):
                return
            try:
                needed_releases += track.read_history()[-_KEPT_VERSIONS:]
            except PublishError as error:
                events.warn(f"No old version is deleted. {error.message} {error.hint}")
                return
            if trial := read_state(track).trial:
                needed_releases += [trial.name, trial.fallback]
        needed_builds = set(map(build_name_of, needed_releases))
        state = read_state(prefix)
        for name in state.installed:
            if name not in needed_builds and name in prefix.list_versions():
                _delete_unless_user_has_files(prefix, name)
        still_installed = tuple(name for name in state.installed if name in needed_builds)
        _write_state(prefix, state.replace(installed=still_installed))


def _delete_unless_user_has_files(prefix: InstallPrefix, build_name: str) -> None:
    user_files = prefix.list_user_files(build_name)
    if user_files:
        events.note(f"The old version {build_name} stays, since it holds {', '.join(user_files[:8])}.")
        return
    events.note(f"Deleting the old version {build_name}.")
    # The folder is renamed first, so that a killed run leaves no half-deleted version.
    renamed_folder = prefix.version_folder(build_name).rename(prefix.new_staging_path("versions"))
    shutil.rmtree(renamed_folder)
    for path in prefix.path.glob(f"releases/{build_name}*"):
        path.unlink()
