"""The documents of the OCI image specification, as far as buildtool reads and writes them."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self, TypeVar

from pydantic import ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel, to_pascal

from buildtool.errors import PublishError
from buildtool.formats.document import Document
from buildtool.release.oci.address import DIGEST_PATTERN
from buildtool.state import store

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
INDEX_TYPE = "application/vnd.oci.image.index.v1+json"
CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"
EMPTY_TYPE = "application/vnd.oci.empty.v1+json"
EMPTY_CONTENT = b"{}"
PLAIN_LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar"
GZIP_LAYER_TYPE = f"{PLAIN_LAYER_TYPE}+gzip"
DOCKER_MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
DOCKER_INDEX_TYPE = "application/vnd.docker.distribution.manifest.list.v2+json"
DOCKER_LAYER_TYPE = "application/vnd.docker.image.rootfs.diff.tar.gzip"

TITLE_ANNOTATION = "org.opencontainers.image.title"
DESCRIPTION_ANNOTATION = "org.opencontainers.image.description"
CREATED_ANNOTATION = "org.opencontainers.image.created"
VERSION_ANNOTATION = "org.opencontainers.image.version"
REVISION_ANNOTATION = "org.opencontainers.image.revision"
BASE_NAME_ANNOTATION = "org.opencontainers.image.base.name"
BASE_DIGEST_ANNOTATION = "org.opencontainers.image.base.digest"
RELEASE_ANNOTATION = "buildtool.release"
PROFILE_ANNOTATION = "buildtool.profile"  # the profile that an image starts
PROFILES_ANNOTATION = (
    "buildtool.profiles"  # all the release's profiles with spaces between, the default first
)
FILES_ANNOTATION = "buildtool.files"  # the files that the profile reads, as a JSON list

_Digest = Annotated[str, Field(pattern=f"^{DIGEST_PATTERN}$")]
_Model = TypeVar("_Model", bound=Document)


class _CamelCaseDocument(Document):
    """A document whose JSON keys are written in camelCase."""

    model_config = ConfigDict(alias_generator=to_camel)


class ImagePlatform(Document):
    """The operating system and the CPU architecture that an image is for."""

    os: str
    architecture: str


class Descriptor(_CamelCaseDocument):
    """A reference to a blob or a manifest, by its media type, digest and size."""

    media_type: str
    digest: _Digest
    size: int
    artifact_type: str | None = None
    platform: ImagePlatform | None = None
    annotations: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def from_content(cls, media_type: str, content: bytes | Path) -> Self:
        """Hash some bytes or a file, and return their descriptor."""
        if isinstance(content, Path):
            sha256 = store.compute_sha256(content)
            size = content.stat().st_size
        else:
            sha256 = hashlib.sha256(content).hexdigest()
            size = len(content)
        return cls(media_type=media_type, digest=f"sha256:{sha256}", size=size)

    @property
    def sha256(self) -> str:
        """The digest without its "sha256:" prefix."""
        return self.digest.removeprefix("sha256:")


class OciManifest(_CamelCaseDocument):
    """The manifest of an image, an artifact or an index. Only an index has `manifests` and lacks `config`."""

    schema_version: int
    media_type: str = MANIFEST_TYPE
    artifact_type: str | None = None
    config: Descriptor | None = None
    layers: tuple[Descriptor, ...] = ()
    manifests: tuple[Descriptor, ...] = ()
    subject: Descriptor | None = None
    annotations: dict[str, str] = Field(default_factory=dict)


@dataclass(frozen=True)
class EncodedManifest:
    """A manifest together with its exact bytes, which its digest is taken of."""

    manifest: OciManifest
    content: bytes

    @classmethod
    def from_manifest(cls, manifest: OciManifest) -> Self:
        """Return a new manifest with its canonical bytes."""
        return cls(manifest, encode_document(manifest))

    @property
    def descriptor(self) -> Descriptor:
        """The descriptor by which other manifests refer to this manifest."""
        return Descriptor.from_content(self.manifest.media_type, self.content)


class HealthCheck(Document):
    """The command by which Docker tells whether a container serves. This is Docker's addition to OCI's keys."""

    model_config = ConfigDict(alias_generator=to_pascal)

    test: tuple[str, ...] | None = None
    start_period: int | None = None  # in nanoseconds


class ContainerConfig(Document):
    """The settings with which a container of an image starts."""

    model_config = ConfigDict(alias_generator=to_pascal)

    env: tuple[str, ...] | None = None
    entrypoint: tuple[str, ...] | None = None
    cmd: tuple[str, ...] | None = None
    working_dir: str | None = None
    healthcheck: HealthCheck | None = None
    user: str | None = None
    exposed_ports: dict[str, dict[str, str]] | None = None
    labels: dict[str, str] | None = None


class Rootfs(Document):
    """The digests of an image's layers when they are uncompressed, lowest layer first."""

    type: str
    diff_ids: tuple[_Digest, ...]


class ImageHistoryStep(Document):
    """An entry of an image's history, which says how a layer was made."""

    created_by: str | None = None


class ImageConfig(ImagePlatform):
    """The configuration blob of an image."""

    created: str | None = None
    config: ContainerConfig | None = None
    rootfs: Rootfs
    history: tuple[ImageHistoryStep, ...] | None = None

    def read_environment(self) -> dict[str, str]:
        """Return a new dictionary of the environment variables that the image sets."""
        environment = {}
        if self.config and self.config.env:
            for assignment in self.config.env:
                name, _, value = assignment.partition("=")
                environment[name] = value
        return environment


def encode_document(document: Document) -> bytes:
    """Return a document as canonical JSON, so that equal documents have equal digests."""
    return json.dumps(document.to_json(), sort_keys=True, separators=(",", ":")).encode()


def parse_document(content: bytes, model: type[_Model], what: str) -> _Model:
    """Return a registry's answer as an instance of `model`. Raises `PublishError`, naming the answer `what`."""
    try:
        return model.model_validate_json(content)
    except ValidationError as error:
        problem = error.errors()[0]
        key_path = ".".join(map(str, problem["loc"])) or "its text"
        raise PublishError(
            f"{what} can't be read: {key_path}: {problem['msg']}.",
            "Check the address, and your proxy.",
            id="registry-answer-unreadable",
        ) from None
