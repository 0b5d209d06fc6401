"""`update`: moves a running service to the release that was published last, or leaves it on the one that it has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from buildtool import events
from buildtool.errors import PublishError
from buildtool.privacy import redaction
from buildtool.release import destinations
from buildtool.release.destinations import ReleaseSource
from buildtool.release.installing import installer, update_choice, updates
from buildtool.release.installing.installed_service import InstalledService
from buildtool.release.installing.prefix import InstalledRelease
from buildtool.release.installing.updates import IndexSighting
from buildtool.release.publishing import build_index, build_locations, fetching
from buildtool.release.publishing.build_index import IndexEntry
from buildtool.state import store
from buildtool.targets.stored_verdicts import stored_verdict
from buildtool.verify.judge import Verdict, VerdictCause
from buildtool.workflows.steps import launching
from buildtool.workflows.steps.installing import install_archive
from buildtool.workflows.steps.release_trial import ServiceMover


@dataclass(frozen=True)
class UpdateOutcome:
    """What `update` did."""

    status: Literal["current", "updated", "rolled-back", "held", "stopped"]
    # The name of the newer release, and why that release doesn't serve.
    release: str | None = None
    reason: str | None = None
    error: PublishError | None = None  # if it was rolled back
    # Whether the release that is current in the end is known to give other bits than its reference.
    differs: bool = False


def update(location: str, mover: ServiceMover, *, retry: bool) -> UpdateOutcome:
    """Try the verified release that was published last at `location`. One that was rolled back needs `retry`.

    If the current release is known to differ, an earlier release will do too.
    """
    if mover.track.current is None:
        mover.prefix.require_current()
    with mover.take_control():
        # 1. Read the index, and learn what has become known about the current release since it was installed.
        current = mover.prefix.release(str(mover.track.current))
        place = build_locations.open_whole_source(location)
        place_digest = store.digest_json(redaction.redact(location))[:16]
        entries = update_choice.select_similar_entries(
            build_index.read_entries(place), current.read_build_manifest()
        )
        entries = [_learn_from_entry(place, entry, current) for entry in entries]
        differs = _warn_if_known_to_differ(current, stored_verdict(current))

        # 2. Try the last release that can replace it.
        candidates = entries if differs else _select_later_entries(entries, place_digest, mover, current)
        outcome = _try_last_candidate(
            place, candidates, mover, retry=retry, must_leave=current if differs else None
        )

        # 3. Remember this index, so that an outdated copy of it can't take the service back.
        if outcome.status in ("current", "updated"):
            _record_sighting(entries, place_digest, mover)
            mover.let_prefix_follow()
    if outcome.status in ("updated", "rolled-back"):
        updates.prune_old_versions(mover.prefix)
    return replace(outcome, differs=differs and outcome.status != "updated")


def _learn_from_entry(place: ReleaseSource, entry: IndexEntry, current: InstalledRelease) -> IndexEntry:
    """Keep the evidence of an entry of the current build in the prefix, and return the entry with its release."""
    if entry.name != current.build_name:
        return entry
    try:
        listed_manifest = fetching.read_listed_manifest(place, entry)
    except PublishError as error:
        # The publisher may have deleted an old release's files.
        if error.id == "release-manifest-missing":
            return entry
        raise
    with current.prefix.lock_for_writing():
        installer.add_evidence(current, listed_manifest)
    return entry.replace(release=listed_manifest.release)


def _warn_if_known_to_differ(release: InstalledRelease, verdict: Verdict) -> bool:
    """Return whether a release gives other bits than its recipe allows, and say so if it does."""
    if verdict.error and verdict.cause is VerdictCause.DIFFERS:
        events.warn(f"{release.name} is known to differ from its reference. {verdict.error.message}")
        return True
    return False


def _read_sighting(mover: ServiceMover, place_digest: str) -> str | None:
    """Return the time that a place last gave for the current release, if it has given any."""
    sighting = updates.read_state(mover.track).sighting
    if sighting and (sighting.place, sighting.release) == (place_digest, mover.track.current):
        return sighting.published
    return None


def _record_sighting(entries: Sequence[IndexEntry], place_digest: str, mover: ServiceMover) -> None:
    for entry in entries:
        if entry.release and entry.published and entry.release == mover.track.current:
            published = max(entry.published, _read_sighting(mover, place_digest) or "")
            sighting = IndexSighting(place=place_digest, release=entry.release, published=published)
            updates.record_sighting(mover.track, sighting)


def _select_later_entries(
    entries: Sequence[IndexEntry], place_digest: str, mover: ServiceMover, current: InstalledRelease
) -> list[IndexEntry]:
    own_entry = next((entry for entry in entries if entry.release == current.name), None)
    release_manifest = current.read_manifest()
    if release_manifest is None:
        # A build that was installed without its manifest stands where its releases begin.
        own_entries = [entry for entry in entries if entry.name == current.build_name]
        if own_entries:
            return list(entries[entries.index(own_entries[0]) :])
    return update_choice.select_later_entries(
        entries,
        own_entry,
        sighted=_read_sighting(mover, place_digest),
        date=release_manifest.date if release_manifest else None,
    )


def _try_last_candidate(
    place: ReleaseSource,
    candidates: Sequence[IndexEntry],
    mover: ServiceMover,
    *,
    retry: bool,
    must_leave: InstalledRelease | None,
) -> UpdateOutcome:
    """Try the last candidate that is verified and fits. Only a service that `must_leave` looks past a held one."""
    outcome = UpdateOutcome("current")
    for entry in reversed(candidates):
        if (must_leave and entry.name == must_leave.build_name) or not update_choice.can_be_taken(entry):
            continue
        name = entry.release or fetching.read_listed_manifest(place, entry).release
        is_installed = name in mover.prefix.list_releases()
        if is_installed and stored_verdict(mover.prefix.release(name)).cause is VerdictCause.DIFFERS:
            events.note(f"{name} is skipped: it is known to differ from its reference.")
            continue
        rejection_reason = None if retry else updates.read_state(mover.track).why_rejected(name)
        if rejection_reason:
            outcome = UpdateOutcome("held", name, rejection_reason)
            if must_leave:
                continue
            return outcome
        if mover.unit.read_state().is_stopped:
            return UpdateOutcome("stopped", name, f"{mover.unit.unit.name} is stopped")
        mover.require_control()
        if release := _install_entry(place, entry, mover):
            return _try_release(release, mover)
    return outcome


def _install_entry(place: ReleaseSource, entry: IndexEntry, mover: ServiceMover) -> InstalledRelease | None:
    """Add a listed release to the prefix. Return None if this machine knows that it differs."""
    published_archive = fetching.fetch_listed_build(place, entry)
    updates.record_download(mover.prefix, entry.name)
    try:
        release, _ = install_archive(published_archive, mover.prefix, only_verified=True)
    except PublishError as error:
        if error.id != "install-failed-build":
            raise
        events.note(f"{error.message} It is skipped.")
        return None
    finally:
        # An update runs unattended, so nobody is there to remove the download with `gc`.
        if not isinstance(place, destinations.FolderDestination):
            published_archive.path.unlink()
    return release


def _try_release(release: InstalledRelease, mover: ServiceMover) -> UpdateOutcome:
    """Restart the service on a release's own profile. Raises `PublishError` if it would run any other."""
    launch = None
    if isinstance(mover.track, InstalledService):
        _require_profiles_of_service(release, mover.track)
        history = launching.history_with(mover.track.read_history(), release)
        launch = launching.write_launch_for_move(mover.track, release, history, as_deployed=False).name
    elif mover.has_other_flags_than(release):
        raise mover.make_other_flags_error(release)
    failure = mover.try_release(release, launch)
    if failure:
        return UpdateOutcome("rolled-back", release.name, failure.reason, mover.make_error(failure))
    return UpdateOutcome("updated", release.name)


def _require_profiles_of_service(release: InstalledRelease, service: InstalledService) -> None:
    missing_names = launching.find_missing_profiles(release, service.read_record().settings)
    if missing_names:
        raise PublishError(
            f"{service.name} stays on {service.current}: {release.name} has no profile {', '.join(missing_names)}.",
            "Publish the recipe with that profile, or deploy the service with another --profile.",
            id="release-lacks-profile",
        )
