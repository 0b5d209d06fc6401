"""Publishing a release's container images, which a registry gets in addition to the release's files.

Each profile has an image, and all the images of a build share their layers. The images of a repository share a base
image, which is pinned to a digest in the repository's base.json.

The image of the default profile has the release's name as its tag, and that of another profile RELEASE.PROFILE. Two
more tags move: the build's name stands for its last release, and a name such as demo-cpu-x86_64 for the last
verified release of that kind. Each has a .PROFILE form too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from buildtool import events
from buildtool.errors import PublishError
from buildtool.formats.document import Document
from buildtool.release import destinations, stored_formats
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.release.destinations.oci_repository import OciRepository, download_blob, tag_for_name
from buildtool.release.oci import base_images, container_start, image_assembly, spec
from buildtool.release.oci.address import ImageAddress
from buildtool.release.oci.base_images import BaseImage
from buildtool.release.oci.spec import EncodedManifest
from buildtool.release.publishing import build_index
from buildtool.release.publishing.build_index import IndexEntry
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
    """Push the images of a release, unless it already has them on the chosen base, and pin that base.

    If the build could not run on the base image, nothing is written and `PublishError` is raised.
    """
    base_address = _choose_base_address(repository)
    base_image = base_images.load_base_image(base_address, release_manifest.requires.machine)
    existing_image = _find_image(repository, release_manifest.release)
    if not (existing_image and _is_image_of(existing_image, release_manifest, base_image)):
        _push_images(repository, release_manifest, files, base_image)
    _write_base_pin(repository, base_address)


def _push_images(
    repository: OciRepository,
    release_manifest: ReleaseManifest,
    files: Mapping[str, Path],
    base_image: BaseImage,
) -> None:
    """Assemble the image of each profile of a release, and upload it under the release's name."""
    has_runtime = release_manifest.runtime is not None and release_manifest.runtime.name in files
    if release_manifest.requires.cuda_libraries and not has_runtime:
        raise PublishError(
            f"{release_manifest.name} comes without the CUDA runtime, which its image needs.",
            "Publish it with --with-runtime first.",
            id="image-needs-cuda-runtime",
        )
    base_layers = [download_blob(base_image.registry, layer) for layer in base_image.layers]
    with store.scratch_folder("image") as scratch:
        with events.step(f"Assemble the image of {release_manifest.release}"):
            assembled = image_assembly.assemble_images(
                release_manifest, files, base_image, base_layers, scratch
            )
        for blob, content in assembled.blobs:
            repository.registry.put_blob(blob, content)
    # The default profile's tag is the last, so that it shows that all are there.
    tagged_images = zip(_list_tag_endings(release_manifest), assembled.manifests, strict=True)
    for ending, image in reversed(list(tagged_images)):
        repository.registry.put_manifest(tag_for_name(release_manifest.release + ending), image)


def _list_tag_endings(release_manifest: ReleaseManifest) -> list[str]:
    """Return what follows a name in the tag of each profile's image. The default profile's is first, and empty."""
    _, *other_commands = container_start.list_profile_commands(release_manifest.settings)
    return ["", *(f".{command.profile_name}" for command in other_commands)]


def _is_image_of(image: EncodedManifest, release_manifest: ReleaseManifest, base_image: BaseImage) -> bool:
    """Return whether an image has the release's archive as its last layer, and is built on the base image."""
    layers = image.manifest.layers
    if not layers or layers[-1].sha256 != release_manifest.archive.sha256:
        return False
    return image.manifest.annotations.get(spec.BASE_DIGEST_ANNOTATION) == base_image.address.digest


def _write_base_pin(repository: OciRepository, base_address: ImageAddress) -> None:
    """Pin the repository's base image to an address, and tell the user if that is a change."""
    content = _BasePin(format=stored_formats.BASE_PIN_FORMAT, image=str(base_address)).to_text()
    if repository.read(_BASE_PIN_NAME) != content.encode():
        destinations.write_text_if_changed(repository, _BASE_PIN_NAME, content)
        events.note(f"The base image of {repository.registry.address} is now pinned to {base_address}.")


def _find_image(repository: OciRepository, name: str) -> EncodedManifest | None:
    return repository.registry.get_manifest(tag_for_name(name))


def _find_image_name(repository: OciRepository, release_name: str | None, build_name: str) -> str | None:
    """Return the name under which a release's image is tagged, or None if it has no image.

    Earlier versions of buildtool made one image of a build, with no profile, which stands for any release.
    """
    if release_name and _find_image(repository, release_name):
        return release_name
    image = _find_image(repository, build_name)
    if image and spec.RELEASE_ANNOTATION not in image.manifest.annotations:
        return build_name
    return None


def finish_images(
    repository: OciRepository, release_manifest: ReleaseManifest, manifest_name: str
) -> str | None:
    """Attach a published release manifest to its image as a referrer, and move the tags that follow the index.

    Return the image's address with its digest, or None if the release has no image.
    """
    index_entries = build_index.read_entries(repository)
    of_build = [entry for entry in index_entries if entry.name == release_manifest.name]
    _move_tags(repository, release_manifest.name, of_build)
    kind = _name_kind(release_manifest.name, release_manifest.origin.commit)
    of_kind = [entry for entry in index_entries if _name_kind(entry.name, entry.commit) == kind]
    was_moved = _move_tags(repository, kind, [entry for entry in of_kind if entry.verified])
    if not was_moved and _find_image(repository, kind):
        events.warn(f"{repository.locate(kind)} names a build that is no longer verified. Delete that tag.")

    image_name = _find_image_name(repository, release_manifest.release, release_manifest.name)
    image = _find_image(repository, image_name) if image_name else None
    if not (image_name and image):
        return None
    repository.attach_to_image(manifest_name, image.descriptor)
    address = replace(
        repository.registry.address, tag=tag_for_name(image_name), digest=image.descriptor.digest
    )
    return str(address)


def _name_kind(build_name: str, commit: str | None) -> str:
    """Return the name of a kind of build, which is a build's name without its commit and its digest."""
    name_without_digest = build_name.rpartition("-")[0]
    short_commit = (commit or "")[:9]
    return name_without_digest.replace(f"-{short_commit}-", "-", 1)


def _move_tags(repository: OciRepository, moving_name: str, index_entries: Sequence[IndexEntry]) -> bool:
    """Point a name's tags at the images of the last of these releases that has any. Return whether one has."""
    for entry in reversed(index_entries):
        image_name = _find_image_name(repository, entry.release, entry.name)
        default_image = _find_image(repository, image_name) if image_name else None
        if not (image_name and default_image):
            continue
        other_profiles = default_image.manifest.annotations.get(spec.PROFILES_ANNOTATION, "").split()[1:]
        for ending in (*(f".{name}" for name in other_profiles), ""):
            image = _find_image(repository, image_name + ending)
            moving_tag = tag_for_name(moving_name + ending)
            if image and repository.registry.find_digest(moving_tag) != image.descriptor.digest:
                repository.move_tag(moving_tag, image)
        return True
    return False
