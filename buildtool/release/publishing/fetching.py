"""Finding and fetching a published build, and checking it against every hash that is available."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool import events
from buildtool.errors import PublishError, UsageError
from buildtool.privacy.redaction import redact
from buildtool.release.archives import build_manifests, machine_requirements, release_manifests, tarballs
from buildtool.release.archives.build_manifests import BuildManifest
from buildtool.release.archives.release_manifests import PublishedFile, ReleaseManifest
from buildtool.release.destinations import FolderDestination, ReleaseSource
from buildtool.release.destinations.oci_repository import TaggedArchive
from buildtool.release.publishing import build_index, build_locations
from buildtool.release.publishing.build_index import IndexEntry
from buildtool.release.publishing.checksum_file import CHECKSUMS_NAME, PublishedChecksums
from buildtool.state import store

_REFETCH_HINT = "Fetch it again. If it still differs, don't use it."

# The hashes that are stated for a file, by who states each. The value is None where nothing is stated.
_StatedHashes = dict[str, str | None]


@dataclass(frozen=True)
class PublishedArchive:
    """A published archive that has been fetched, with its release manifest if it has one."""

    source: ReleaseSource
    name: str  # of the archive, in its source
    path: Path  # of the archive, on this machine
    release_manifest: ReleaseManifest | None

    def unpack(self, folder: Path) -> "UnpackedArchive":
        """Unpack the archive into a new folder, and check every file against the build manifest.

        Raises `PublishError` if a file doesn't match, or if the release manifest describes another build.
        """
        tarballs.unpack(self.path, folder, self.name)
        build_manifest = build_manifests.check_unpacked_build(folder, self.name, exact=True)
        if self.release_manifest and not _describe_same_build(self.release_manifest, build_manifest):
            raise PublishError(
                f"The manifest beside {self.name} describes another build.",
                _REFETCH_HINT,
                id="release-manifest-of-other-build",
            )
        return UnpackedArchive(self, folder, build_manifest)

    def fetch_companion(self, file: PublishedFile | None) -> Path | None:
        """Fetch and check the reference or the CUDA runtime that was published with the archive.

        Return its path, or None if `file` is None or a local folder lacks the file.
        """
        if file is None:
            return None
        if isinstance(self.source, FolderDestination) and not self.source.has(file.name):
            return None
        path = self.source.fetch(file.name, file.sha256)
        _require_hash(file.name, store.cached_sha256(path), {"the manifest": file.sha256})
        return path


@dataclass(frozen=True)
class UnpackedArchive:
    """A published archive that has been unpacked into `folder`, and whose files match its build manifest."""

    archive: PublishedArchive
    folder: Path
    manifest: BuildManifest


def _describe_same_build(release_manifest: ReleaseManifest, build_manifest: BuildManifest) -> bool:
    """Return whether a release manifest repeats every key of a build manifest. Each has its own format."""
    release_json = release_manifest.replace(format=build_manifest.format).to_json()
    return all(release_json.get(key) == value for key, value in build_manifest.to_json().items())


def fetch_build(location: str, *, name: str | None = None, sha256: str | None = None) -> PublishedArchive:
    """Fetch the archive at a path or an address, and check it against `sha256` and the published hashes.

    If the location is a whole source, a release is chosen from its index: among those of the release, build or
    recipe called `name`, the last that fits this machine. An archive stands for its last release.
    """
    build_location = build_locations.parse_location(location)
    source = build_location.source
    if build_location.archive_name and name:
        raise UsageError(
            "--name picks from an index, and an archive was given.",
            "Leave one of them out.",
            id="name-with-archive",
        )
    if build_location.tagged_archive:
        return _fetch_tagged_archive(source, build_location.tagged_archive, sha256)
    if build_location.archive_name:
        manifest_name = build_location.manifest_name or _find_last_manifest(
            source, build_location.archive_name
        )
        return _fetch_archive(source, build_location.archive_name, manifest_name, None, {"--sha256": sha256})
    return fetch_listed_build(source, _choose_entry(source, name), sha256)


def fetch_listed_build(
    source: ReleaseSource, entry: IndexEntry, sha256: str | None = None
) -> PublishedArchive:
    """Fetch and check the archive of an entry of a source's index."""
    return _fetch_archive(source, entry.archive.name, entry.manifest.name, entry, {"--sha256": sha256})


def read_listed_manifest(source: ReleaseSource, entry: IndexEntry) -> ReleaseManifest:
    """Read and check the release manifest of an entry of a source's index, without fetching its archive."""
    release_manifest = _read_release_manifest(
        source, entry.manifest.name, entry, PublishedChecksums.read(source)
    )
    assert release_manifest
    return release_manifest


def _find_last_manifest(source: ReleaseSource, archive_name: str, release: str | None = None) -> str:
    """Return the file name of the manifest of an archive's `release`, or else of its last published release."""
    # An archive may lie beside the index.json of some other program, or in a place that has no index.
    with suppress(PublishError):
        for entry in reversed(build_index.read_entries(source)):
            if entry.archive.name == archive_name and release in (None, entry.release):
                return entry.manifest.name
    if isinstance(source, FolderDestination):
        manifest_names = [
            path.name
            for path in source.path.glob(f"*{release_manifests.SUFFIX}")
            if release_manifests.archive_name_for(path.name) == archive_name
        ]
        if len(manifest_names) > 1:
            raise UsageError(
                f"{archive_name} has several releases, and no index says which is the newest.",
                f"Name one by its manifest: {', '.join(sorted(manifest_names))}.",
                id="archive-has-several-releases",
            )
        if manifest_names:
            return manifest_names[0]
    return release_manifests.first_manifest_name(archive_name)


def fetch_all_builds(location: str) -> list[PublishedArchive]:
    """Fetch the archive at a location, or all the builds of a source, oldest first.

    A folder's builds are all that have a release manifest in or below it. Other sources give their index's builds.
    """
    build_location = build_locations.parse_location(location)
    source = build_location.source
    if build_location.archive_name:
        return [fetch_build(location)]
    if not isinstance(source, FolderDestination):
        return [fetch_listed_build(source, entry) for entry in build_index.read_entries(source)]
    return [fetch_build(str(path)) for path in _list_release_manifests(source.path)]


def _list_release_manifests(root: Path) -> list[Path]:
    """Return the release manifests in and below a folder: first the unlisted, then the rest in index order.

    The indexes alone are not enough, since folders that were merged, as a CI workflow's artifacts are, keep only
    one of their indexes.
    """
    manifest_paths = sorted(root.rglob(f"*{release_manifests.SUFFIX}"))
    index_order = []
    for folder in dict.fromkeys(path.parent for path in manifest_paths):
        for entry in build_index.read_or_rebuild_entries(FolderDestination(folder)):
            index_order.append(folder / entry.manifest.name)
    return sorted(manifest_paths, key=lambda path: index_order.index(path) if path in index_order else -1)


def _choose_entry(source: ReleaseSource, name: str | None) -> IndexEntry:
    """Return the index entry for the name of a release, a build, a recipe or an archive. None matches any."""
    index_entries = build_index.read_entries(source)
    index_location = redact(source.locate(build_index.INDEX_NAME))
    if not index_entries:
        raise PublishError(
            f"No build is listed at {index_location}.",
            "Give an archive, or a place that `publish` wrote to.",
            id="index-empty",
        )
    matching_entries = [
        entry
        for entry in index_entries
        if name in (None, entry.release, entry.name, entry.recipe, entry.archive.name)
    ]
    if not matching_entries:
        newest_names = ", ".join(entry.release or entry.name for entry in index_entries[-20:])
        raise PublishError(
            f"{index_location} lists no build or recipe '{name}'.",
            f"It has: {newest_names}.",
            id="build-not-in-index",
        )
    # The user has chosen the build, so `install` says whatever is wrong with it.
    if len({entry.name for entry in matching_entries}) == 1:
        return matching_entries[-1]
    recipe_names = sorted({entry.recipe for entry in matching_entries})
    if len(recipe_names) > 1:
        raise UsageError(
            f"{index_location} lists several recipes: {', '.join(recipe_names)}.",
            "Pick one with --name.",
            id="index-has-several-recipes",
        )
    return _choose_newest_fitting(matching_entries)


def _choose_newest_fitting(index_entries: list[IndexEntry]) -> IndexEntry:
    """Return the newest build that fits this machine and has not failed. A CUDA build beats any CPU build."""
    fitting_entries = [entry for entry in index_entries if not _why_entry_is_unfit(entry)]
    if not fitting_entries:
        reasons = "; ".join(f"{entry.name}: {_why_entry_is_unfit(entry)}" for entry in index_entries[-5:])
        raise PublishError(
            f"No build fits this machine. {reasons}.", "Publish a build for it.", id="no-build-fits-machine"
        )
    cuda_entries = [entry for entry in fitting_entries if entry.requires.sms]
    if cuda_entries:
        return cuda_entries[-1]
    return fitting_entries[-1]


def _why_entry_is_unfit(entry: IndexEntry) -> str | None:
    """Return a clause that says why a build should not be chosen on this machine, or None."""
    unmet_requirements = machine_requirements.list_unmet_requirements(entry.requires)
    if unmet_requirements:
        return unmet_requirements[0]
    if not entry.verified and entry.verdict != "unverified":
        return "it failed verify"
    return None


def _fetch_tagged_archive(
    source: ReleaseSource, tagged_archive: TaggedArchive, sha256: str | None
) -> PublishedArchive:
    """Fetch a build and check it against its image's layers, so that the image's digest covers all of it."""
    stated_hashes = {"--sha256": sha256, "the image": tagged_archive.sha256}
    manifest_name = _find_last_manifest(source, tagged_archive.name, tagged_archive.release)
    fetched = _fetch_archive(source, tagged_archive.name, manifest_name, None, stated_hashes)
    if fetched.release_manifest and tagged_archive.release not in (None, fetched.release_manifest.release):
        raise PublishError(
            f"That image starts {tagged_archive.release}, which the index doesn't list.",
            "Publish that release again, or name another.",
            id="image-release-not-listed",
        )
    runtime_file = fetched.release_manifest.runtime if fetched.release_manifest else None
    layer_hashes = tagged_archive.lower_layer_hashes
    if runtime_file and layer_hashes is not None and runtime_file.sha256 not in layer_hashes:
        raise PublishError(
            f"{runtime_file.name} is not the CUDA runtime of the image.",
            _REFETCH_HINT,
            id="runtime-not-in-image",
        )
    return fetched


def _fetch_archive(
    source: ReleaseSource,
    name: str,
    manifest_name: str,
    entry: IndexEntry | None,
    caller_hashes: _StatedHashes,
) -> PublishedArchive:
    """Fetch an archive and its release manifest, and check both against every hash that is stated for them."""
    checksums = PublishedChecksums.read(source)
    release_manifest = _read_release_manifest(source, manifest_name, entry, checksums)
    stated_hashes = caller_hashes | {
        build_index.INDEX_NAME: entry.archive.sha256 if entry else None,
        CHECKSUMS_NAME: checksums.hashes.get(name),
        manifest_name: release_manifest.archive.sha256 if release_manifest else None,
    }
    expected_hash = next((sha256 for sha256 in stated_hashes.values() if sha256), None)
    path = source.fetch(name, expected_hash)
    _require_hash(name, store.compute_sha256(path), stated_hashes)
    if expected_hash is None:
        if not isinstance(source, FolderDestination):
            # With no hash to identify it by, the download must not be reused by a later run.
            path = path.rename(store.command_folder() / path.name)
        events.warn(
            f"No checksum of {name} was found beside it, so it is checked only against its own manifest."
        )
    return PublishedArchive(source, name, path, release_manifest)


def _read_release_manifest(
    source: ReleaseSource, name: str, entry: IndexEntry | None, checksums: PublishedChecksums
) -> ReleaseManifest | None:
    """Read a release manifest and check its hash. Return None if the archive was published without it."""
    content = source.read(name)
    if content is None:
        is_in_remote_checksums = name in checksums.hashes and not isinstance(source, FolderDestination)
        if entry or is_in_remote_checksums:
            raise PublishError(
                f"{redact(source.locate(name))} is listed, but missing.",
                "Publish the build again.",
                id="release-manifest-missing",
            )
        return None
    actual_hash = hashlib.sha256(content).hexdigest()
    # A pending hash belongs to a run that has replaced the manifest, but not yet the index or the checksums.
    if (actual_hash, name) not in checksums.pending:
        stated_hashes = {
            CHECKSUMS_NAME: checksums.hashes.get(name),
            build_index.INDEX_NAME: entry.manifest.sha256 if entry else None,
        }
        _require_hash(name, actual_hash, stated_hashes)
    return release_manifests.parse_release_manifest(content, name)


def _require_hash(name: str, actual_hash: str, stated_hashes: _StatedHashes) -> None:
    """Raise `PublishError` if any hash that is stated for a file differs from its actual hash."""
    for stated_by, stated_hash in stated_hashes.items():
        if stated_hash and stated_hash != actual_hash:
            raise PublishError(
                f"{name} has the wrong sha256: {actual_hash}, where {stated_by} says {stated_hash}.",
                _REFETCH_HINT,
                id="published-hash-mismatch",
            )
