"""`publish --keep`: deleting a destination's old releases, so that a nightly job never fills it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from buildtool import events
from buildtool.errors import UsageError
from buildtool.net import write_lease
from buildtool.release.destinations import Destination, FolderDestination
from buildtool.release.destinations.github import GitHubRelease
from buildtool.release.publishing import build_index
from buildtool.release.publishing.build_index import IndexEntry
from buildtool.release.publishing.checksum_file import PublishedChecksums

PrunableDestination = FolderDestination | GitHubRelease


@contextmanager
def keeping_only(destination: Destination, count: int | None) -> Iterator[None]:
    """Prune a destination after a block that publishes, and before it too if it is nearly full. None keeps all."""
    if count is None:
        yield
        return
    if not isinstance(destination, PrunableDestination):
        raise UsageError(
            "--keep doesn't apply to a registry, since few of them let a client delete.",
            "Leave it out, and use the registry's own cleanup rules.",
            id="keep-with-registry",
        )
    if isinstance(destination, GitHubRelease) and destination.is_nearly_full():
        prune_releases(destination, count)
    yield
    # A release that has become immutable has only what this run published.
    if not (isinstance(destination, GitHubRelease) and destination.is_immutable()):
        prune_releases(destination, count)


def choose_kept_entries(index_entries: Sequence[IndexEntry], count: int) -> list[IndexEntry]:
    """Return the last `count` entries of each recipe, arch and machine type, and the last verified one of each.

    That one stays however old it is, since `update` takes no other. So does a release that failed a check, whose
    manifest keeps its build from being published as good again.
    """
    newer_counts: Counter[object] = Counter()
    kinds_with_verified = set()
    kept_entries = []
    for entry in reversed(index_entries):
        kind = (entry.recipe, entry.arch, entry.requires.machine)
        is_last_verified = entry.verified and kind not in kinds_with_verified
        has_failed = entry.verdict == "differs" and not entry.verified
        if newer_counts[kind] < count or is_last_verified or has_failed:
            kept_entries.append(entry)
        newer_counts[kind] += 1
        if entry.verified:
            kinds_with_verified.add(kind)
    return kept_entries[::-1]


@write_lease.restarted_for_lease
def prune_releases(destination: PrunableDestination, count: int) -> None:
    """Delete the releases that `choose_kept_entries` leaves out.

    Only files that the index names are deleted, and none that a kept release shares. The index is written last,
    so the next run finishes the work of a run that was killed.
    """
    if not destination.has(build_index.INDEX_NAME):
        return
    with destination.lock_for_writing():
        index_entries = build_index.read_or_rebuild_entries(destination)
        kept_entries = choose_kept_entries(index_entries, count)
        old_entries = [entry for entry in index_entries if entry not in kept_entries]
        if not old_entries:
            return
        kept_files = {name for entry in kept_entries for name in _list_files(entry)}
        old_files = [name for entry in old_entries for name in _list_files(entry) if name not in kept_files]
        checksums = PublishedChecksums.read(destination)
        for name in dict.fromkeys(old_files):
            destination.delete(name)
        still_pending = tuple((sha256, name) for sha256, name in checksums.pending if name not in old_files)
        replace(checksums, pending=still_pending).write(destination)
        build_index.write_index(destination, kept_entries)
    old_names = [entry.release or entry.name for entry in old_entries]
    events.note(f"Deleted, as --keep {count} asks: {', '.join(old_names)}.")


def _list_files(entry: IndexEntry) -> list[str]:
    """Return the names of a release's files. The archive is first, so that it never lies there without a verdict."""
    return [file.name for file in (entry.archive, entry.reference, entry.manifest, entry.runtime) if file]
