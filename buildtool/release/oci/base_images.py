"""Finding the base image that a build's image is built on, and reading its description from its registry."""

from dataclasses import dataclass, replace

from buildtool.errors import PublishError
from buildtool.release import stored_formats
from buildtool.release.oci import spec
from buildtool.release.oci.address import ImageAddress
from buildtool.release.oci.registry import RegistryClient
from buildtool.release.oci.spec import Descriptor, EncodedManifest, ImageConfig

DEFAULT_BASE_IMAGE = "docker.io/library/debian:13-slim"
OTHER_BASE_HINT = "Give --base-image another image."

_OCI_ARCHITECTURE_OF_MACHINE = {"x86_64": "amd64", "aarch64": "arm64"}
# The supported media types of layers, each with its OCI equivalent.
_OCI_LAYER_TYPES = {
    spec.GZIP_LAYER_TYPE: spec.GZIP_LAYER_TYPE,
    spec.DOCKER_LAYER_TYPE: spec.GZIP_LAYER_TYPE,
    spec.PLAIN_LAYER_TYPE: spec.PLAIN_LAYER_TYPE,
}


@dataclass(frozen=True)
class BaseImage:
    """A base image for one CPU architecture."""

    registry: RegistryClient
    address: ImageAddress  # with the digest of this architecture's manifest, and no tag
    config: ImageConfig
    layers: tuple[Descriptor, ...]


def pin_to_digest(address: ImageAddress) -> ImageAddress:
    """Return an address with the digest that its tag stands for now, unless it already has a digest."""
    if address.digest:
        return address
    encoded = _require_manifest(RegistryClient(address), address)
    return replace(address, digest=encoded.descriptor.digest)


def load_base_image(address: ImageAddress, machine: str) -> BaseImage:
    """Return the Linux image at a pinned address for a machine such as x86_64. No layer is downloaded.

    Raises `PublishError` if there is no such image, or if it has a layer that can't be read.
    """
    registry = RegistryClient(address)
    architecture = _OCI_ARCHITECTURE_OF_MACHINE.get(machine, machine)
    encoded = _require_manifest(registry, address)
    # An index lists one image for each platform.
    for entry in encoded.manifest.manifests:
        if entry.platform and _is_linux_on(entry.platform, architecture):
            encoded = _require_manifest(registry, replace(address, digest=entry.digest))
            break
    if encoded.manifest.config is None:
        raise _missing_platform_error(address, architecture)
    config_content = registry.read_blob(encoded.manifest.config, stored_formats.MAX_DOCUMENT_BYTES)
    config = spec.parse_document(config_content, ImageConfig, f"The configuration of {address}")
    if not _is_linux_on(config, architecture):
        raise _missing_platform_error(address, architecture)
    layers = tuple(_as_oci_layer(layer, address) for layer in encoded.manifest.layers)
    image_address = replace(address.repository_only, digest=encoded.descriptor.digest)
    return BaseImage(registry, image_address, config, layers)


def _is_linux_on(platform: spec.ImagePlatform, architecture: str) -> bool:
    return platform.os == "linux" and platform.architecture == architecture


def _missing_platform_error(address: ImageAddress, architecture: str) -> PublishError:
    return PublishError(
        f"The base image {address} is not available for linux/{architecture}.",
        OTHER_BASE_HINT,
        id="base-image-wrong-platform",
    )


def _as_oci_layer(layer: Descriptor, address: ImageAddress) -> Descriptor:
    """Return a layer's descriptor with an OCI media type. Raises `PublishError` for an unsupported type."""
    if layer.media_type not in _OCI_LAYER_TYPES:
        raise PublishError(
            f"The base image {address} has a layer of type {layer.media_type}. "
            "Only plain and gzipped layers are supported.",
            OTHER_BASE_HINT,
            id="base-image-layer-unsupported",
        )
    return Descriptor(media_type=_OCI_LAYER_TYPES[layer.media_type], digest=layer.digest, size=layer.size)


def _require_manifest(registry: RegistryClient, address: ImageAddress) -> EncodedManifest:
    encoded = registry.get_manifest(address.reference or "latest")
    if encoded is None:
        raise PublishError(
            f"The base image {address} doesn't exist.", OTHER_BASE_HINT, id="base-image-missing"
        )
    return encoded
