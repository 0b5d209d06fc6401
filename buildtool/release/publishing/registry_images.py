"""Publishing a build's container image, which a registry gets in addition to the build's files.

The images of a repository share a base image, which is pinned to a digest in the repository's base.json.
A moving tag, such as demo-cpu-x86_64, points at the newest verified image of each kind of build.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from buildtool import events
from buildtool.errors import PublishError
from buildtool.formats.document import Document
from buildtool.release import stored_formats
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.release.destinations.oci_repository import OciRepository, download_blob, tag_for_name
from buildtool.release.oci import base_images, image_assembly, spec
from buildtool.release.oci.address import ImageAddress
from buildtool.release.oci.base_images import BaseImage
from buildtool.release.oci.spec import EncodedManifest
from buildtool.state import store

_BASE_PIN_NAME = "base.json"


class _BasePin(Document):
    """The content of base.json."""

    format: int
    image: str  # an address with a digest


def load_repository_base(repository: OciRepository, machine: str) -> BaseImage:
    """Return the base image of a repository's images. Raises `PublishError` if it is not available."""
    return base_images.load_base_image(_choose_base_address(repository), machine)


def _choose_base_address(repository: OciRepository) -> ImageAddress:
    """Return the pinned address of the repository's base image, unless the user asked for another image.

    The tag of a base image is thus looked up only when it is first used.
    """
    content = repository.read(_BASE_PIN_NAME)
    if content:
        pin = stored_formats.parse_document(
            content, repository.locate(_BASE_PIN_NAME), _BasePin, stored_formats.BASE_PIN_FORMAT
        )
        pinned_address = ImageAddress.parse(pin.image)
        if repository.requested_base in (None, replace(pinned_address, digest=None)):
            return pinned_address
    return base_images.pin_to_digest(
        repository.requested_base or ImageAddress.parse(base_images.DEFAULT_BASE_IMAGE)
    )


def ensure_image(
    repository: OciRepository, release_manifest: ReleaseManifest, files: Mapping[str, Path]
) -> None:
    """Push the image of a release, unless it already has an image on the chosen base, and pin that base.

    If the build could not run on the base image, nothing is written and `PublishError` is raised.
    """
    base_address = _choose_base_address(repository)
    base_image = base_images.load_base_image(base_address, release_manifest.requires.machine)
    existing_image = _find_image(repository, release_manifest.name)
    if not (existing_image and _is_image_of(existing_image, release_manifest, base_image)):
        _push_image(repository, release_manifest, files, base_image)
    _write_base_pin(repository, base_address)


def _push_image(
    repository: OciRepository,
    release_manifest: ReleaseManifest,
    files: Mapping[str, Path],
    base_image: BaseImage,
) -> None:
    """Assemble the image of a release, and upload it with the build's name as its tag."""
    has_runtime = release_manifest.runtime is not None and release_manifest.runtime.name in files
    if release_manifest.requires.cuda_libraries and not has_runtime:
        raise PublishError(
            f"{release_manifest.name} comes without the CUDA runtime, which its image needs.",
            "Publish it with --with-runtime first.",
            id="image-needs-cuda-runtime",
        )
    base_layers = [download_blob(base_image.registry, layer) for layer in base_image.layers]
    with store.scratch_folder("image") as scratch:
        with events.step(f"Assemble the image of {release_manifest.name}"):
            image = image_assembly.assemble_image(release_manifest, files, base_image, base_layers, scratch)
        for blob, content in image.blobs:
            repository.registry.put_blob(blob, content)
    repository.registry.put_manifest(tag_for_name(release_manifest.name), image.manifest)


def _is_image_of(image: EncodedManifest, release_manifest: ReleaseManifest, base_image: BaseImage) -> bool:
    """Return whether an image has the release's archive as its last layer, and is built on the base image."""
    layers = image.manifest.layers
    if not layers or layers[-1].sha256 != release_manifest.archive.sha256:
        return False
    return image.manifest.annotations.get(spec.BASE_DIGEST_ANNOTATION) == base_image.address.digest


def _write_base_pin(repository: OciRepository, base_address: ImageAddress) -> None:
    """Pin the repository's base image to an address, and tell the user if that is a change."""
    content = _BasePin(format=stored_formats.BASE_PIN_FORMAT, image=str(base_address)).to_text()
    if repository.read(_BASE_PIN_NAME) == content.encode():
        return
    with store.scratch_folder("pin") as scratch:
        (scratch / _BASE_PIN_NAME).write_text(content)
        repository.put(_BASE_PIN_NAME, scratch / _BASE_PIN_NAME)
    events.note(f"The base image of {repository.registry.address} is now pinned to {base_address}.")


def _find_image(repository: OciRepository, build_name: str) -> EncodedManifest | None:
    return repository.registry.get_manifest(tag_for_name(build_name))


def attach_release_manifest(repository: OciRepository, build_name: str, manifest_name: str) -> str | None:
    """Attach a published release manifest to the build's image, as a referrer.

    Return the image's address with its digest, or None if the build has no image.
    """
    image = _find_image(repository, build_name)
    if image is None:
        return None
    repository.attach_to_image(manifest_name, image.descriptor)
    image_tag = tag_for_name(build_name)
    return str(replace(repository.registry.address, tag=image_tag, digest=image.descriptor.digest))


def moving_tag_for(build_name: str, commit: str | None) -> str:
    """Return the moving tag for a kind of build, which is a build's name without its commit and its digest."""
    name_without_digest = build_name.rpartition("-")[0]
    short_commit = (commit or "")[:9]
    return tag_for_name(name_without_digest.replace(f"-{short_commit}-", "-", 1))


def update_moving_tag(repository: OciRepository, tag: str, verified_names: Sequence[str]) -> None:
    """Point a tag at the last of these builds that has an image. Warn if the tag exists and none has."""
    newest_image = None
    for name in reversed(verified_names):
        newest_image = _find_image(repository, name)
        if newest_image:
            break
    tagged_image = repository.registry.get_manifest(tag)
    if newest_image and newest_image != tagged_image:
        repository.registry.put_manifest(tag, newest_image)
    elif tagged_image and not newest_image:
        events.warn(f"{repository.locate(tag)} names a build that is no longer verified. Delete that tag.")
