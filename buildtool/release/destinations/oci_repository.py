"""A repository of a container registry as a destination.

Each file is stored as an OCI artifact with a single layer, and the file's name is the artifact's tag.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from buildtool.errors import PublishError
from buildtool.net.write_lease import WriteLease
from buildtool.release import stored_formats
from buildtool.release.archives import tarballs
from buildtool.release.destinations import web
from buildtool.release.oci import spec
from buildtool.release.oci.address import SCHEME, TAG_PATTERN, ImageAddress
from buildtool.release.oci.lease_tags import LeaseTags
from buildtool.release.oci.registry import RegistryClient
from buildtool.release.oci.spec import Descriptor, EncodedManifest, OciManifest
from buildtool.state import store

_FILE_ARTIFACT_TYPE = "application/vnd.buildtool.file.v1"


def tag_for_name(name: str) -> str:
    """Return the name itself if it is a valid tag, and otherwise a hash followed by the end of the name."""
    if re.fullmatch(TAG_PATTERN, name, re.ASCII):
        return name
    safe_ending = re.sub(r"[^\w.-]", "_", name[-115:], flags=re.ASCII)
    return f"{store.digest_json(name)[:12]}-{safe_ending}"


def download_blob(registry: RegistryClient, blob: Descriptor) -> Path:
    """Download a blob into the state folder, and return its path."""
    url, headers = registry.prepare_blob_download(blob)
    return web.download_file(url, blob.sha256, headers)


@dataclass(frozen=True)
class TaggedArchive:
    """The archive that a tag or a digest names, as the registry's manifest describes it."""

    name: str
    sha256: str
    lower_layer_hashes: tuple[str, ...] | None  # None if the manifest is not an image's
    release: str | None  # the name of the release that an image starts


class OciRepository:
    """A `Destination` that keeps its files in one repository of a container registry."""

    def __init__(self, address: ImageAddress, requested_base: ImageAddress | None = None) -> None:
        """`requested_base` is the base image that the user asked for with --base-image."""
        self.registry = RegistryClient(address)
        self.requested_base = requested_base
        self._lease = WriteLease(LeaseTags(self.registry), str(self.registry.address))

    @cached_property
    def _tags(self) -> set[str]:
        return self.registry.list_tags()

    def _find_artifact(self, name: str) -> OciManifest | None:
        """Return the manifest of a file, or None. Raises `PublishError` if its tag names something else."""
        encoded = self.registry.get_manifest(tag_for_name(name))
        if encoded is None:
            return None
        if not _is_file_artifact(encoded.manifest):
            raise PublishError(
                f"{self.locate(name)} is not a file that buildtool published.",
                "Use another repository.",
                id="registry-tag-foreign",
            )
        return encoded.manifest

    def _require_artifact(self, name: str) -> OciManifest:
        """Return the manifest of a file. Raises `PublishError` if there is no such file."""
        artifact = self._find_artifact(name)
        if artifact is None:
            raise PublishError(
                f"{self.locate(name)} doesn't exist.",
                "Check the tag, or publish it again.",
                id="published-file-missing",
            )
        return artifact

    def find_archive(self, reference: str) -> TaggedArchive:
        """Return the archive that a tag or a digest names, either as a file or as the last layer of an image."""
        encoded = self.registry.get_manifest(reference)
        if encoded is None:
            raise PublishError(
                f"{self.registry.address} has no tag or digest {reference}.",
                "Check the tag, or leave it out for the newest build.",
                id="registry-reference-missing",
            )
        annotations = encoded.manifest.annotations
        layers = encoded.manifest.layers
        if _is_file_artifact(encoded.manifest):
            name = annotations[spec.TITLE_ANNOTATION]
            lower_layer_hashes = None
        else:
            name = annotations.get(spec.VERSION_ANNOTATION, "") + tarballs.SUFFIX
            lower_layer_hashes = tuple(layer.sha256 for layer in layers[:-1])
        if not (layers and name.endswith(tarballs.SUFFIX) and self.has(name)):
            raise PublishError(
                f"{reference} of {self.registry.address} is not a build that buildtool published there.",
                "Leave out the tag. `publish --from` copies builds between repositories.",
                id="registry-reference-not-a-build",
            )
        return TaggedArchive(
            name, layers[-1].sha256, lower_layer_hashes, annotations.get(spec.RELEASE_ANNOTATION)
        )

    def locate(self, name: str) -> str:
        """Return the oci:// address of a file."""
        return f"{SCHEME}{self.registry.address}:{tag_for_name(name)}"

    def read(self, name: str) -> bytes | None:
        """Return the content of a small file, or None if there is no such file."""
        artifact = self._find_artifact(name)
        if artifact is None:
            return None
        return self.registry.read_blob(artifact.layers[0], stored_formats.MAX_DOCUMENT_BYTES)

    def fetch(self, name: str, sha256: str | None) -> Path:
        """Download a large file, and return its path on this machine."""
        return download_blob(self.registry, self._require_artifact(name).layers[0])

    def require_writable(self) -> None:
        """Raise `PublishError` unless the user may push to the repository."""
        self.registry.require_push()

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Keep out the other runs. Use this only in a function that is `restarted_for_lease`."""
        address = str(self.registry.address)
        with (
            store.named_lock(f"oci-{store.digest_json(address)[:16]}", address),
            self._lease.hold_if_needed(),
        ):
            # Another run may have added tags since they were listed.
            vars(self).pop("_tags", None)
            yield

    def require_room(self, names: Sequence[str]) -> None:
        """Do nothing, since a registry states no limit."""

    def finish(self) -> None:
        """Do nothing, since each file is public as soon as it is tagged."""

    def list_names(self) -> list[str]:
        """Return the names of the files, in the order in which they were uploaded."""
        artifacts = []
        for tag in self._tags:
            encoded = self.registry.get_manifest(tag)
            if encoded and _is_file_artifact(encoded.manifest):
                artifacts.append(encoded.manifest)
        artifacts.sort(key=lambda artifact: artifact.annotations.get(spec.CREATED_ANNOTATION, ""))
        return [artifact.annotations[spec.TITLE_ANNOTATION] for artifact in artifacts]

    def has(self, name: str) -> bool:
        """Return whether a file of that name exists."""
        if tag_for_name(name) in self._tags:
            return True
        # A registry's list of tags may lag behind.
        return self._find_artifact(name) is not None

    def sha256_of(self, name: str) -> str:
        """Return the hash of an existing file, as its manifest states it."""
        return self._require_artifact(name).layers[0].sha256

    def put(self, name: str, file: Path) -> None:
        """Upload a file, and then point the tag for `name` at it."""
        # An archive's name stands for its content, so its long upload needs no lease.
        needs_lease = not name.endswith(tarballs.SUFFIX)
        if needs_lease:
            self._lease.require()
        config = Descriptor.from_content(spec.EMPTY_TYPE, spec.EMPTY_CONTENT)
        layer = Descriptor.from_content("application/octet-stream", file)
        layer = layer.replace(annotations={spec.TITLE_ANNOTATION: name})
        self.registry.put_blob(config, spec.EMPTY_CONTENT)
        self.registry.put_blob(layer, file)
        created = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        artifact = OciManifest(
            schema_version=2,
            media_type=spec.MANIFEST_TYPE,
            artifact_type=_FILE_ARTIFACT_TYPE,
            config=config,
            layers=(layer,),
            annotations={spec.TITLE_ANNOTATION: name, spec.CREATED_ANNOTATION: created},
        )
        write_tag = self.move_tag if needs_lease else self.registry.put_manifest
        write_tag(tag_for_name(name), EncodedManifest.from_manifest(artifact))
        self._tags.add(tag_for_name(name))

    def move_tag(self, tag: str, encoded: EncodedManifest) -> None:
        """Point a tag that other runs write too at a manifest."""
        self.registry.put_manifest(tag, encoded, before_attempt=self._lease.require)

    def attach_to_image(self, name: str, image: Descriptor) -> None:
        """Make an existing file one of an image's referrers."""
        artifact = self._require_artifact(name)
        referrer = EncodedManifest.from_manifest(artifact.replace(subject=image))
        if artifact.subject != image or not self.registry.is_listed_as_referrer(referrer):
            self.move_tag(tag_for_name(name), referrer)


def _is_file_artifact(oci_manifest: OciManifest) -> bool:
    """Return whether a manifest describes a file that buildtool published."""
    return (
        oci_manifest.artifact_type == _FILE_ARTIFACT_TYPE
        and len(oci_manifest.layers) == 1
        and spec.TITLE_ANNOTATION in oci_manifest.annotations
    )
