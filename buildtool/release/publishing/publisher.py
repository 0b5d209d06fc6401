"""Adding a release to a destination, with its release manifest, its index entry and its checksums."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool.errors import PublishError
from buildtool.net import write_lease
from buildtool.release import destinations
from buildtool.release.archives import release_manifests
from buildtool.release.archives.release_manifests import PublishedFile, ReleaseManifest
from buildtool.release.destinations import Destination, OciRepository
from buildtool.release.publishing import build_index, registry_images
from buildtool.release.publishing.build_index import IndexEntry
from buildtool.release.publishing.checksum_file import CHECKSUMS_NAME, PublishedChecksums
from buildtool.verify.judge import VerdictStatus


@dataclass(frozen=True)
class PreparedRelease:
    """A release that is ready to publish: its manifest, and its files on this machine."""

    release_manifest: ReleaseManifest
    files: Mapping[str, Path]  # by the name that each file is published under


@dataclass(frozen=True)
class PublishedArtifact:
    """The addresses of a published release's files, and its verdict, as `publish` reports them."""

    name: str  # of the build
    release: str
    arch: str
    path: str
    sha256: str
    manifest: str
    reference: str | None
    runtime: str | None
    verified: bool
    verdict: VerdictStatus
    reached: str  # how much of the patches and of the plan ran, in words
    image: str | None = None  # the address of its image in a registry, with the digest


@write_lease.restarted_for_lease
def publish_release(
    destination: Destination,
    release: PreparedRelease,
    *,
    batch: Sequence[ReleaseManifest] = (),
    listed: bool = True,
) -> PublishedArtifact:
    """Add a release to a destination, and return where its files are. If `listed`, it is added to the index.

    `batch` has all the releases that the command publishes, which become the newest in that order. Evidence that
    was published earlier for the release is kept. At whatever point a run is killed, the destination can still be
    read, and a rerun finishes the work.
    """
    release_manifest = release.release_manifest
    new_files = [file for file in release_manifest.published_files if file.name in release.files]
    with destination.lock_for_writing():
        # Everything is read and checked before the first write.
        index_entries = list(build_index.read_or_rebuild_entries(destination)) if listed else []
        checksums = PublishedChecksums.read(destination)
        _refuse_other_bytes(destination, new_files)
        earlier_manifests = _read_manifests_of_build(destination, release_manifest, index_entries)
        manifest_name = _choose_manifest_name(release_manifest, earlier_manifests)
        changed_manifests = _share_evidence(manifest_name, release_manifest, earlier_manifests)
        release_manifest = changed_manifests[manifest_name]
        file_names = [manifest_name, *(file.name for file in new_files)]
        if listed:
            file_names += [build_index.INDEX_NAME, CHECKSUMS_NAME]
        destination.require_room(file_names)

        if isinstance(destination, OciRepository) and new_files:
            registry_images.ensure_image(destination, release_manifest, release.files)
        for file in new_files:
            if not destination.has(file.name):
                destination.put(file.name, release.files[file.name])
        manifest_files = _write_release_manifests(destination, changed_manifests, checksums)
        if listed:
            listed_names = {manifest_name, *(entry.manifest.name for entry in index_entries)}
            for manifest_file in manifest_files:
                if manifest_file.name in listed_names:
                    new_entry = build_index.make_entry(changed_manifests[manifest_file.name], manifest_file)
                    moved_releases = batch if manifest_file.name == manifest_name else ()
                    index_entries = build_index.place_entry(index_entries, new_entry, moved_releases)
            build_index.write_index(destination, index_entries)
        if listed or checksums.hashes:
            _write_checksums(destination, checksums, index_entries, [*new_files, *manifest_files])

        artifact = _describe_artifact(destination, release_manifest, manifest_name)
        if isinstance(destination, OciRepository):
            image_address = registry_images.finish_images(destination, release_manifest, manifest_name)
            artifact = replace(artifact, image=image_address)
        return artifact


def _read_manifests_of_build(
    destination: Destination, release_manifest: ReleaseManifest, index_entries: Sequence[IndexEntry]
) -> dict[str, ReleaseManifest]:
    """Return, by file name, the manifests that a destination has for the releases of the same build."""
    names = [entry.manifest.name for entry in index_entries if entry.name == release_manifest.name]
    # A run that was killed may have left a manifest that the index lacks.
    names += [stem + release_manifests.SUFFIX for stem in (release_manifest.name, release_manifest.release)]
    manifests = {}
    for name in dict.fromkeys(names):
        if content := destination.read(name):
            manifests[name] = release_manifests.parse_release_manifest(content, destination.locate(name))
    return manifests


def _choose_manifest_name(
    release_manifest: ReleaseManifest, earlier_manifests: Mapping[str, ReleaseManifest]
) -> str:
    """Return the file name of a release's manifest. It is never the name of another release's manifest."""
    for name, earlier_manifest in earlier_manifests.items():
        if earlier_manifest.release == release_manifest.release:
            return name
    if earlier_manifests:
        return release_manifest.release + release_manifests.SUFFIX
    return release_manifests.first_manifest_name(release_manifest.archive.name)


def _share_evidence(
    manifest_name: str, release_manifest: ReleaseManifest, earlier_manifests: Mapping[str, ReleaseManifest]
) -> dict[str, ReleaseManifest]:
    """Return the manifests to write, by file name: those of the build's other releases, and then this release's.

    A difference counts against a build whatever its profiles are, so every release gets each one.
    """
    if manifest_name in earlier_manifests:
        release_manifest = release_manifest.merged_with_earlier(earlier_manifests[manifest_name])
    manifests = {name: manifest for name, manifest in earlier_manifests.items() if name != manifest_name}
    manifests[manifest_name] = release_manifest
    differences = [entry for manifest in manifests.values() for entry in manifest.differing_evidence]
    if not differences:
        return {manifest_name: release_manifest}
    return {name: manifest.with_evidence(differences) for name, manifest in manifests.items()}


def _refuse_other_bytes(destination: Destination, files: Sequence[PublishedFile]) -> None:
    """Raise `PublishError` if any of the files is already published with another content."""
    for file in files:
        if destination.has(file.name) and destination.sha256_of(file.name) != file.sha256:
            raise PublishError(
                f"{destination.locate(file.name)} is already published, with other bytes.",
                "Delete it if you mean to replace it, or publish elsewhere with --to.",
                id="published-with-other-bytes",
            )


def _write_release_manifests(
    destination: Destination, manifests: Mapping[str, ReleaseManifest], checksums: PublishedChecksums
) -> list[PublishedFile]:
    """Write release manifests under their file names, and return their hashes.

    If SHA256SUMS lists another hash for a manifest, the new hash is first added there as pending, so that the
    manifest passes its check even if the run is killed before SHA256SUMS is written again.
    """
    manifest_files = []
    for name, release_manifest in manifests.items():
        content = release_manifest.to_text()
        manifest_file = PublishedFile(name=name, sha256=hashlib.sha256(content.encode()).hexdigest())
        if name in checksums.hashes and checksums.hashes[name] != manifest_file.sha256:
            checksums = replace(checksums, pending=(*checksums.pending, (manifest_file.sha256, name)))
            checksums.write(destination)
        destinations.write_text_if_changed(destination, name, content)
        manifest_files.append(manifest_file)
    return manifest_files


def _write_checksums(
    destination: Destination,
    old_checksums: PublishedChecksums,
    index_entries: Sequence[IndexEntry],
    written_files: Sequence[PublishedFile],
) -> None:
    """Write SHA256SUMS in the order of the index, with the hashes of the written files, and none of them pending."""
    hashes = {}
    # The index restores any lines that SHA256SUMS has lost.
    for entry in index_entries:
        for file in (entry.archive, entry.manifest, entry.runtime, entry.reference):
            if file:
                hashes[file.name] = file.sha256
    # Earlier lines keep their hashes, so a file that was tampered with still fails its check.
    hashes.update(old_checksums.hashes)
    written_hashes = {file.name: file.sha256 for file in written_files}
    hashes.update(written_hashes)
    still_pending = tuple(
        (sha256, name) for sha256, name in old_checksums.pending if name not in written_hashes
    )
    replace(old_checksums, hashes=hashes, pending=still_pending).write(destination)


def _describe_artifact(
    destination: Destination, release_manifest: ReleaseManifest, manifest_name: str
) -> PublishedArtifact:
    """Return the addresses and the verdict of a published build. The field `image` is left unset."""
    reference_file = release_manifest.reference
    runtime_file = release_manifest.runtime
    return PublishedArtifact(
        name=release_manifest.name,
        release=release_manifest.release,
        arch=release_manifest.build.arch,
        path=destination.locate(release_manifest.archive.name),
        sha256=release_manifest.archive.sha256,
        manifest=destination.locate(manifest_name),
        reference=destination.locate(reference_file.name) if reference_file else None,
        runtime=destination.locate(runtime_file.name) if runtime_file else None,
        verified=release_manifest.verified,
        verdict=release_manifest.verdict,
        reached=release_manifest.reached,
    )
