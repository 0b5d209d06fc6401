"""Adding a release to a destination, with its release manifest, its index entry and its checksums."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool.errors import PublishError
from buildtool.release import destinations
from buildtool.release.archives import release_manifests
from buildtool.release.archives.release_manifests import PublishedFile, ReleaseManifest
from buildtool.release.destinations import Destination, OciRepository
from buildtool.release.publishing import build_index, registry_images
from buildtool.release.publishing.checksum_file import CHECKSUMS_NAME, PublishedChecksums
from buildtool.verify.judge import VerdictStatus


@dataclass(frozen=True)
class PreparedRelease:
    """A build that is ready to publish: its release manifest, and its files on this machine."""

    release_manifest: ReleaseManifest
    files: Mapping[str, Path]  # by the name that each file is published under


@dataclass(frozen=True)
class PublishedArtifact:
    """The addresses of a published build's files, and its verdict, as `publish` reports them."""

    name: str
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


def publish_release(
    destination: Destination, release: PreparedRelease, *, listed: bool = True
) -> PublishedArtifact:
    """Add a release to a destination, and return where its files are. If `listed`, it is added to the index.

    Evidence that was published earlier for the same build is kept. At whatever point a run is killed, the
    destination can still be read, and a rerun finishes the work.
    """
    release_manifest = release.release_manifest
    manifest_name = release_manifest.name + release_manifests.SUFFIX
    new_files = [file for file in release_manifest.published_files if file.name in release.files]
    with destination.lock_for_writing():
        # Everything is read and checked before the first write.
        old_entries = _read_or_rebuild_index(destination) if listed else ()
        checksums = PublishedChecksums.read(destination)
        _refuse_other_bytes(destination, new_files)
        file_names = [manifest_name, *(file.name for file in new_files)]
        if listed:
            file_names += [build_index.INDEX_NAME, CHECKSUMS_NAME]
        destination.require_room(file_names)
        if earlier_content := destination.read(manifest_name):
            earlier_manifest = release_manifests.parse_release_manifest(
                earlier_content, destination.locate(manifest_name)
            )
            release_manifest = release_manifest.merged_with_earlier(earlier_manifest)

        if isinstance(destination, OciRepository) and new_files:
            registry_images.ensure_image(destination, release_manifest, release.files)
        for file in new_files:
            if not destination.has(file.name):
                destination.put(file.name, release.files[file.name])
        manifest_file = _write_release_manifest(destination, manifest_name, release_manifest, checksums)
        if listed:
            new_entry = build_index.make_entry(release_manifest, manifest_file)
            build_index.write_index(destination, old_entries, new_entry)
        if listed or checksums.hashes:
            _write_checksums(destination, checksums, old_entries, new_files, manifest_file)

        artifact = _describe_artifact(destination, release_manifest, manifest_name)
        if isinstance(destination, OciRepository):
            artifact = replace(artifact, image=_finish_image(destination, release_manifest))
        return artifact


def _read_or_rebuild_index(destination: Destination) -> tuple[build_index.IndexEntry, ...]:
    """Return the builds in the index or, if it lists none, the builds that have a release manifest."""
    index_entries = build_index.read_entries(destination)
    if index_entries:
        return index_entries
    return build_index.entries_from_manifests(destination)


def _refuse_other_bytes(destination: Destination, files: Sequence[PublishedFile]) -> None:
    """Raise `PublishError` if any of the files is already published with another content."""
    for file in files:
        if destination.has(file.name) and destination.sha256_of(file.name) != file.sha256:
            raise PublishError(
                f"{destination.locate(file.name)} is already published, with other bytes.",
                "Delete it if you mean to replace it, or publish elsewhere with --to.",
                id="published-with-other-bytes",
            )


def _write_release_manifest(
    destination: Destination, name: str, release_manifest: ReleaseManifest, checksums: PublishedChecksums
) -> PublishedFile:
    """Write a release manifest, and return its name and hash.

    If SHA256SUMS lists another hash for it, the new hash is first added there as pending, so that the manifest
    passes its check even if the run is killed before SHA256SUMS is written again.
    """
    content = release_manifest.to_text()
    manifest_file = PublishedFile(name=name, sha256=hashlib.sha256(content.encode()).hexdigest())
    if name in checksums.hashes and checksums.hashes[name] != manifest_file.sha256:
        pending = (*checksums.pending, (manifest_file.sha256, name))
        replace(checksums, pending=pending).write(destination)
    destinations.write_text_if_changed(destination, name, content)
    return manifest_file


def _write_checksums(
    destination: Destination,
    old_checksums: PublishedChecksums,
    old_entries: Sequence[build_index.IndexEntry],
    new_files: Sequence[PublishedFile],
    manifest_file: PublishedFile,
) -> None:
    """Write SHA256SUMS with the hashes of a release added, and with no pending hash for its manifest."""
    hashes = {}
    # The index restores any lines that SHA256SUMS has lost.
    for entry in old_entries:
        for file in (entry.archive, entry.manifest, entry.runtime, entry.reference):
            if file:
                hashes[file.name] = file.sha256
    # Earlier lines stay as they were, so a file that was tampered with still fails its check.
    hashes.update(old_checksums.hashes)
    for file in (*new_files, manifest_file):
        hashes[file.name] = file.sha256
    still_pending = tuple(
        (sha256, name) for sha256, name in old_checksums.pending if name != manifest_file.name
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


def _finish_image(repository: OciRepository, release_manifest: ReleaseManifest) -> str | None:
    """Attach a release manifest to its image, and update the moving tag for that kind of build.

    Return the image's address, or None if the build has no image.
    """
    moving_tag = registry_images.moving_tag_for(release_manifest.name, release_manifest.origin.commit)
    verified_names = []
    for entry in build_index.read_entries(repository):
        if entry.verified and registry_images.moving_tag_for(entry.name, entry.commit) == moving_tag:
            verified_names.append(entry.name)
    image_address = registry_images.attach_release_manifest(repository, release_manifest)
    registry_images.update_moving_tag(repository, moving_tag, verified_names)
    return image_address
