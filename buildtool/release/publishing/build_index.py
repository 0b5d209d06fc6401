"""The list of a destination's builds: index.json for programs and, in a folder, index.html for people."""

import hashlib
from collections.abc import Iterable, Sequence

from buildtool import events
from buildtool.coverage import coverage_report
from buildtool.coverage.coverage_report import PatchCoverage
from buildtool.errors import PublishError
from buildtool.formats import byte_sizes, templating
from buildtool.formats.document import Document
from buildtool.privacy import redaction
from buildtool.release import destinations, stored_formats
from buildtool.release.archives import release_manifests, tarballs
from buildtool.release.archives.build_manifests import FileName, MachineRequirements
from buildtool.release.archives.release_manifests import PublishedFile, ReleaseManifest
from buildtool.release.destinations import Destination, FolderDestination, ReleaseSource
from buildtool.release.publishing.checksum_file import PublishedChecksums

INDEX_NAME = "index.json"
PAGE_NAME = "index.html"

# Every index that buildtool writes starts with these bytes.
_INDEX_START = f'{{\n  "format": {stored_formats.INDEX_FORMAT},\n  "builds": ['.encode()
_OWN_PAGE_MARK = b'name="generator" content="buildtool"'


class IndexEntry(Document):
    """A build in the index. A field that its release manifest has too is copied from there."""

    name: FileName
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


class _IndexDocument(Document):
    """The content of index.json."""

    format: int
    builds: tuple[IndexEntry, ...]


def read_entries(source: ReleaseSource) -> tuple[IndexEntry, ...]:
    """Return the builds in a source's index, oldest first, or none if it has no index.

    If the index is an empty file or is cut short, the builds are read from their release manifests.
    """
    content = source.read(INDEX_NAME)
    if content is None:
        return ()
    if _is_cut_short(content):
        events.note(
            f"{redaction.redact(source.locate(INDEX_NAME))} is damaged, so the manifests beside it are read."
        )
        return entries_from_manifests(source)
    index = stored_formats.parse_document(
        content, source.locate(INDEX_NAME), _IndexDocument, stored_formats.INDEX_FORMAT
    )
    return index.builds


def _is_cut_short(content: bytes) -> bool:
    """Return whether a file is only the start of an index that buildtool wrote.

    The index.json of some other program doesn't count as damaged, so it is never replaced.
    """
    stripped = content.rstrip(b"\0 \n")
    starts_as_index = _INDEX_START.startswith(stripped[: len(_INDEX_START)])
    return starts_as_index and not stripped.endswith(b"\n}")


def entries_from_manifests(source: ReleaseSource) -> tuple[IndexEntry, ...]:
    """Return an index entry for each release manifest of a source. A damaged manifest gets a warning."""
    file_names: Iterable[str]
    if isinstance(source, Destination):
        file_names = source.list_names()
    else:
        # A web server can't list its files.
        file_names = PublishedChecksums.read(source).hashes
    index_entries = []
    for file_name in file_names:
        if not file_name.endswith(tarballs.SUFFIX):
            continue
        manifest_name = release_manifests.manifest_name_for(file_name)
        content = source.read(manifest_name)
        # The archives of a CUDA runtime and of a reference have no release manifest.
        if content is None:
            continue
        try:
            manifest_file = PublishedFile(name=manifest_name, sha256=hashlib.sha256(content).hexdigest())
            index_entries.append(
                make_entry(release_manifests.parse_release_manifest(content, manifest_name), manifest_file)
            )
        except PublishError as error:
            events.warn(f"{error.message} Its build is left out of the index.")
    return tuple(index_entries)


def make_entry(release_manifest: ReleaseManifest, manifest_file: PublishedFile) -> IndexEntry:
    """Return the index entry for a build whose release manifest is published as `manifest_file`."""
    shared_keys = [key for key in IndexEntry.model_fields if key in ReleaseManifest.model_fields]
    copied_fields = {key: getattr(release_manifest, key) for key in shared_keys}
    model_names: list[str] = []
    for evidence in release_manifest.evidence:
        model_names.extend(model.name for model in evidence.profile.models)
    return IndexEntry(
        **copied_fields,
        arch=release_manifest.build.arch,
        commit=release_manifest.origin.commit,
        manifest=manifest_file,
        patches=tuple(patch.name for patch in release_manifest.origin.patches),
        models=tuple(dict.fromkeys(model_names)),
    )


def write_index(destination: Destination, old_entries: Sequence[IndexEntry], new_entry: IndexEntry) -> None:
    """Write the index with one entry added or replaced, and without the builds whose archives are gone."""
    # A build that is published again keeps its position in the order.
    entries_by_name = {entry.name: entry for entry in (*old_entries, new_entry)}
    builds = tuple(entry for entry in entries_by_name.values() if destination.has(entry.archive.name))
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
