"""The list of a destination's releases: index.json for programs and, in a folder, index.html for people.

The list is in the order of publication, and nothing else says which release is the newest. A release that is
published again moves to the end, which is how a publisher reverts.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import Field

from buildtool import events
from buildtool.coverage import coverage_report
from buildtool.coverage.coverage_report import PatchCoverage
from buildtool.errors import PublishError
from buildtool.formats import byte_sizes, templating
from buildtool.formats.document import Document
from buildtool.privacy import redaction
from buildtool.release import destinations, stored_formats
from buildtool.release.archives import release_manifests
from buildtool.release.archives.build_manifests import FileName, MachineRequirements
from buildtool.release.archives.release_manifests import PublishedFile, ReleaseManifest
from buildtool.release.destinations import Destination, FolderDestination, ReleaseSource
from buildtool.release.publishing.checksum_file import PublishedChecksums

INDEX_NAME = "index.json"
PAGE_NAME = "index.html"

# Every index that buildtool has ever written starts with one of these.
_INDEX_STARTS = [
    f'{{\n  "format": {number},\n  "builds": ['.encode()
    for number in range(1, stored_formats.INDEX_FORMAT + 1)
]
# Times in this form are in the same order as their texts, and as the dates of manifests.
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S.%fZ"
PublicationTime = Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z$")]
_OWN_PAGE_MARK = b'name="generator" content="buildtool"'


class IndexEntry(Document):
    """A release in the index. A field that its release manifest has too is copied from there."""

    name: FileName  # of the build, which several releases may share
    release: FileName | None = None  # This is None in an entry that was written in format 1.
    published: PublicationTime | None = None  # when it last moved to the end of the index
    recipe: str
    verified: bool
    verdict: str
    reach: tuple[PatchCoverage, ...] = ()
    reached: str = coverage_report.describe_coverage(None)  # the totals of `reach`, in words
    planned: int | None = None  # a number of cases
    completed: int | None = None
    requires: MachineRequirements
    runtime: PublishedFile | None
    reference: PublishedFile | None
    archive: PublishedFile
    arch: str
    commit: str | None
    manifest: PublishedFile
    date: str | None = None
    patches: tuple[str, ...] | None = None
    models: tuple[str, ...] | None = None

    def lists(self, release_manifest: ReleaseManifest) -> bool:
        """Return whether this is a release's entry. An entry of format 1 stands for any release of its build."""
        if self.release is None:
            return self.name == release_manifest.name
        return self.release == release_manifest.release


class _IndexDocument(Document):
    """The content of index.json."""

    format: int
    builds: tuple[IndexEntry, ...]


def read_entries(source: ReleaseSource) -> tuple[IndexEntry, ...]:
    """Return the releases in a source's index, oldest first, or none if it has no index.

    Raises `PublishError` if the index is damaged. Only a publisher can say again which release is the newest.
    """
    content = source.read(INDEX_NAME)
    if content is None:
        return ()
    if _is_cut_short(content):
        raise PublishError(
            f"{redaction.redact(source.locate(INDEX_NAME))} is empty or cut short, "
            "so the order of its releases is not known.",
            "Run again, in case it was being uploaded. Publishing there again repairs it.",
            id="index-damaged",
        )
    index = stored_formats.parse_document(
        content, source.locate(INDEX_NAME), _IndexDocument, stored_formats.INDEX_FORMAT
    )
    return index.builds


def _is_cut_short(content: bytes) -> bool:
    """Return whether a file is only the start of an index that buildtool wrote.

    The index.json of some other program doesn't count as damaged, so it is never replaced.
    """
    stripped = content.rstrip(b"\0 \n")
    starts_as_index = any(start.startswith(stripped[: len(start)]) for start in _INDEX_STARTS)
    return starts_as_index and not stripped.endswith(b"\n}")


def read_or_rebuild_entries(destination: Destination) -> tuple[IndexEntry, ...]:
    """Return the releases in the index or, if it is missing or damaged, those that have a manifest."""
    try:
        index_entries = read_entries(destination)
    except PublishError as error:
        if error.id != "index-damaged":
            raise
        events.note(f"{redaction.redact(destination.locate(INDEX_NAME))} is damaged, so it is made again.")
        index_entries = ()
    return index_entries or _make_entries_from_manifests(destination)


def _make_entries_from_manifests(destination: Destination) -> tuple[IndexEntry, ...]:
    """Return an index entry for each release manifest of a destination. A damaged manifest gets a warning."""
    index_entries = []
    for manifest_name in _list_manifests_in_order(destination):
        content = destination.read(manifest_name) or b""
        try:
            release_manifest = release_manifests.parse_release_manifest(content, manifest_name)
        except PublishError as error:
            events.warn(f"{error.message} Its release is left out of the index.")
            continue
        manifest_file = PublishedFile(name=manifest_name, sha256=hashlib.sha256(content).hexdigest())
        index_entries.append(make_entry(release_manifest, manifest_file))
    return tuple(index_entries)


def _list_manifests_in_order(destination: Destination) -> list[str]:
    """Return the release manifests that have an archive, in the order of SHA256SUMS or else of their upload."""
    upload_order = destination.list_names()
    manifest_names = [
        name
        for name in upload_order
        if name.endswith(release_manifests.SUFFIX)
        and release_manifests.archive_name_for(name) in upload_order
    ]
    # A manifest is uploaded again when evidence is attached, so its archive's upload says more.
    manifest_names.sort(key=lambda name: upload_order.index(release_manifests.archive_name_for(name)))
    publication_order = PublishedChecksums.read(destination).publication_order
    ordered_names = [name for name in publication_order if name in manifest_names]
    return list(dict.fromkeys((*ordered_names, *manifest_names)))


def make_entry(release_manifest: ReleaseManifest, manifest_file: PublishedFile) -> IndexEntry:
    """Return the index entry for a release whose manifest is published as `manifest_file`."""
    shared_keys = [key for key in IndexEntry.model_fields if key in ReleaseManifest.model_fields]
    copied_fields = {key: getattr(release_manifest, key) for key in shared_keys}
    model_names: list[str] = []
    for evidence in release_manifest.evidence:
        model_names.extend(model.name for model in evidence.profile.models)
    return IndexEntry(
        **copied_fields,
        release=release_manifest.release,
        arch=release_manifest.build.arch,
        commit=release_manifest.origin.commit,
        manifest=manifest_file,
        patches=tuple(patch.name for patch in release_manifest.origin.patches),
        models=tuple(dict.fromkeys(model_names)),
    )


def place_entry(
    index_entries: Sequence[IndexEntry], new_entry: IndexEntry, batch: Sequence[ReleaseManifest]
) -> list[IndexEntry]:
    """Return the entries with one added or replaced, and with the listed releases of `batch` at the end.

    `batch` has the releases that a command publishes, oldest first. They move together, so that a run which is
    killed between two of them never leaves the older one last. With an empty batch, no entry moves.
    """
    entries_by_manifest = {entry.manifest.name: entry for entry in index_entries}
    old_entry = entries_by_manifest.get(new_entry.manifest.name)
    if old_entry and old_entry.published:
        new_entry = new_entry.replace(published=old_entry.published)
    entries_by_manifest[new_entry.manifest.name] = new_entry
    in_old_order = list(entries_by_manifest.values())

    def position_in_batch(entry: IndexEntry) -> int:
        return max((position for position, manifest in enumerate(batch) if entry.lists(manifest)), default=-1)

    def of_same_recipe(entries: Sequence[IndexEntry]) -> list[IndexEntry]:
        return [entry for entry in entries if entry.recipe == new_entry.recipe]

    in_new_order = sorted(in_old_order, key=position_in_batch)
    if old_entry and old_entry.published and of_same_recipe(in_new_order) == of_same_recipe(in_old_order):
        return in_old_order
    now = _choose_publication_time(index_entries)
    return [
        entry.replace(published=now) if position_in_batch(entry) >= 0 else entry for entry in in_new_order
    ]


def _choose_publication_time(index_entries: Sequence[IndexEntry]) -> str:
    """Return the present time, or a later one if another publisher's clock was ahead of this machine's."""
    times = [datetime.now(UTC)]
    for entry in index_entries:
        if entry.published:
            # A time that no calendar has can come only from an edit by hand.
            with suppress(ValueError, OverflowError):
                times.append(datetime.fromisoformat(entry.published) + timedelta(microseconds=1))
    return max(times).strftime(_TIME_FORMAT)


def write_index(destination: Destination, index_entries: Sequence[IndexEntry]) -> None:
    """Write the index with these entries, except for the releases whose archives or manifests are gone."""
    builds = tuple(
        entry
        for entry in index_entries
        if destination.has(entry.archive.name) and destination.has(entry.manifest.name)
    )
    index = _IndexDocument(format=stored_formats.INDEX_FORMAT, builds=builds)
    destinations.write_text_if_changed(destination, INDEX_NAME, index.to_text())
    if isinstance(destination, FolderDestination):
        _write_page(destination, builds)


def _write_page(folder: FolderDestination, builds: Sequence[IndexEntry]) -> None:
    """Write index.html, unless the folder has a page of the user's own under that name."""
    old_page = folder.read(PAGE_NAME)
    if old_page and _OWN_PAGE_MARK not in old_page:
        events.note(f"{folder.locate(PAGE_NAME)} was not written by buildtool, so it is left as it is.")
        return
    page = templating.render_template(PAGE_NAME, {"builds": builds}, filters={"size": byte_sizes.format_size})
    destinations.write_text_if_changed(folder, PAGE_NAME, page)
