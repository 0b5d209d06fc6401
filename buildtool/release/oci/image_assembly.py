"""Assembling the container images of a release from a base image and a build.

The build's archives become layers unchanged, so the image holds exactly the bytes that were verified.
"""

import gzip
import hashlib
import json
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool import events
from buildtool.release.archives import tarballs
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.release.oci import container_start, layer_files, missing_libraries, spec
from buildtool.release.oci.base_images import BaseImage
from buildtool.release.oci.container_start import BaseAbilities, ProfileCommand
from buildtool.release.oci.spec import ContainerConfig, Descriptor, EncodedManifest, ImageConfig, OciManifest
from buildtool.server.server_build import SERVER_PROGRAM
from buildtool.state import store

_FIXED_CREATION_TIME = "1970-01-01T00:00:00Z"
# Some clusters mount the NVIDIA driver's libraries here.
_MOUNTED_DRIVER_FOLDER = "/usr/local/nvidia/lib64"
_NOTICE = (
    b"These libraries are copies from the machine that published the image, each under its own licence.\n"
)


@dataclass(frozen=True)
class AssembledImages:
    """The images of a release, ready to push."""

    manifests: tuple[EncodedManifest, ...]  # one for each profile, the default first
    blobs: tuple[tuple[Descriptor, bytes | Path], ...]


def assemble_images(
    release_manifest: ReleaseManifest,
    release_files: Mapping[str, Path],
    base_image: BaseImage,
    base_layers: Sequence[Path],
    scratch: Path,
) -> AssembledImages:
    """Return the image of each profile of a release on a base image, whose downloaded layers are `base_layers`.

    A blob may lie in `scratch`. Raises `PublishError` if the build could not run on that base image.
    """
    commands = container_start.list_profile_commands(release_manifest.settings)
    needs_gpu = bool(release_manifest.requires.cuda)
    added_layers = {}
    for published_file in (release_manifest.runtime, release_manifest.archive):
        if published_file:
            added_layers[published_file.name] = release_files[published_file.name]
    build_files = _unpack_layers(added_layers, scratch / "unpacked")
    with layer_files.open_layers(base_layers, base_image) as base_files:
        libraries = missing_libraries.find_libraries_to_add(
            build_files, base_image, base_files, release_manifest.requires.machine
        )
        needs_key = any(command.needs_key for command in commands)
        abilities = container_start.find_base_abilities(base_files, needs_gpu=needs_gpu, needs_key=needs_key)
        driver_replacements = container_start.find_driver_replacements(base_files) if needs_gpu else []
    if libraries:
        events.note(f"The base image lacks {', '.join(libraries)}, so this machine's copies are added.")
        library_layer = _pack_libraries(libraries, scratch)
        added_layers = {library_layer.name: library_layer, **added_layers}
    top_folders = [f"/{name.removesuffix(tarballs.SUFFIX)}" for name in reversed(added_layers)]
    added_layers = _pack_deletions(driver_replacements, scratch) | added_layers

    added_descriptors = [
        Descriptor.from_content(spec.GZIP_LAYER_TYPE, path) for path in added_layers.values()
    ]
    layers = (*base_image.layers, *added_descriptors)
    blobs: list[tuple[Descriptor, bytes | Path]] = list(
        zip(layers, [*base_layers, *added_layers.values()], strict=True)
    )
    shared_config = _make_image_config(base_image, added_layers)
    manifests = []
    for command in commands:
        labels = _make_labels(release_manifest, base_image, command, commands)
        container_config = _make_container_config(
            release_manifest, base_image, top_folders, abilities, command
        )
        config_content = spec.encode_document(
            shared_config.replace(config=container_config.replace(labels=labels))
        )
        config_descriptor = Descriptor.from_content(spec.CONFIG_TYPE, config_content)
        blobs.append((config_descriptor, config_content))
        image_manifest = OciManifest(
            schema_version=2,
            media_type=spec.MANIFEST_TYPE,
            config=config_descriptor,
            layers=layers,
            annotations=labels,
        )
        manifests.append(EncodedManifest.from_manifest(image_manifest))
        if command.files:
            events.note(
                f"The image of profile {command.profile_name} reads {', '.join(command.files)} "
                f"in {container_start.MODELS_FOLDER}."
            )
    return AssembledImages(tuple(manifests), tuple(blobs))


def _unpack_layers(layers: Mapping[str, Path], folder: Path) -> list[Path]:
    """Unpack each archive below `folder`, and return the files and links of their top folders."""
    for name, path in layers.items():
        tarballs.unpack(path, folder / name, name)
    return [path for path in sorted(folder.glob("*/*")) if not path.is_dir()]


def _pack_deletions(paths: Sequence[str], folder: Path) -> dict[str, Path]:
    """Pack in `folder` a layer that deletes each of these paths of the base image. Return the layers by name."""
    layers = {}
    for number, path in enumerate(paths):
        parent, name = posixpath.split(path)
        layer = folder / f"deletion-{number}{tarballs.SUFFIX}"
        tarballs.pack_files(layer, parent.lstrip("/"), {layer_files.WHITEOUT_PREFIX + name: b""}, links={})
        layers[f"without {path}"] = layer
    return layers


def _pack_libraries(libraries: dict[str, Path], folder: Path) -> Path:
    """Pack libraries of this machine as a layer in `folder`, and return its path."""
    digest = store.digest_json({name: store.cached_sha256(path) for name, path in libraries.items()})
    top_folder = f"libraries-{digest[:8]}"
    layer = folder / f"{top_folder}{tarballs.SUFFIX}"
    tarballs.pack_files(layer, top_folder, {**libraries, "licenses/NOTICE": _NOTICE}, links={})
    return layer


def _make_container_config(
    release_manifest: ReleaseManifest,
    base_image: BaseImage,
    top_folders: list[str],
    abilities: BaseAbilities,
    command: ProfileCommand,
) -> ContainerConfig:
    """Return the settings that start a profile. `top_folders` are those of the added layers, the build's first."""
    build_folder = top_folders[0]
    # The server must get no setting from the base, since it was verified with none.
    env = {
        name: value
        for name, value in base_image.config.read_environment().items()
        if not name.startswith(("LLAMA_", "GGML_"))
    }
    library_folders = list(top_folders)
    if env.get("LD_LIBRARY_PATH"):
        library_folders.append(env["LD_LIBRARY_PATH"])
    if cuda_version := release_manifest.requires.cuda:
        env = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"} | env
        # NVIDIA's images refuse a GeForce whose driver is older than their toolkit, although the build runs there.
        env["NVIDIA_REQUIRE_CUDA"] = f"cuda>={cuda_version.partition('.')[0]}.0"
        library_folders.append(_MOUNTED_DRIVER_FOLDER)
    env |= command.env
    env["PATH"] = f"{build_folder}:{env.get('PATH', container_start.DEFAULT_PATH)}"
    env["LD_LIBRARY_PATH"] = ":".join(library_folders)
    # A port on a container's own loopback address can't be published.
    env["LLAMA_ARG_HOST"] = "0.0.0.0"
    # The server's own default differs between versions.
    env["LLAMA_ARG_PORT"] = str(container_start.PORT)
    key_guard = abilities.key_guard if command.needs_key else ()
    container_config = ContainerConfig(
        env=tuple(f"{name}={value}" for name, value in env.items()),
        entrypoint=(*key_guard, *abilities.gpu_guard, f"{build_folder}/{SERVER_PROGRAM}"),
        cmd=command.args,
        working_dir=container_start.MODELS_FOLDER,
        user="65534:65534",
        exposed_ports={f"{container_start.PORT}/tcp": {}},
    )
    if abilities.health_check:
        return container_config.replace(healthcheck=abilities.health_check)
    return container_config


def _make_labels(
    release_manifest: ReleaseManifest,
    base_image: BaseImage,
    command: ProfileCommand,
    all_commands: Sequence[ProfileCommand],
) -> dict[str, str]:
    """Return the labels of a profile's image, which depend only on the release and the base image.

    They say nothing of the evidence, since evidence can be added later and would change the image's digest.
    """
    return {
        spec.TITLE_ANNOTATION: release_manifest.recipe,
        spec.VERSION_ANNOTATION: release_manifest.name,
        spec.REVISION_ANNOTATION: release_manifest.origin.commit,
        spec.BASE_NAME_ANNOTATION: str(base_image.address.repository_only),
        spec.BASE_DIGEST_ANNOTATION: str(base_image.address.digest),
        spec.RELEASE_ANNOTATION: release_manifest.release,
        spec.PROFILE_ANNOTATION: command.profile_name,
        spec.PROFILES_ANNOTATION: " ".join(other.profile_name for other in all_commands),
        spec.FILES_ANNOTATION: json.dumps(command.files),
    }


def _make_image_config(base_image: BaseImage, added_layers: Mapping[str, Path]) -> ImageConfig:
    """Return the configuration of an image that has `added_layers` on top of the base image's layers."""
    base_config = base_image.config
    diff_ids = (*base_config.rootfs.diff_ids, *map(_uncompressed_digest, added_layers.values()))
    config = ImageConfig(
        os=base_config.os,
        architecture=base_config.architecture,
        created=_FIXED_CREATION_TIME,
        rootfs=spec.Rootfs(type="layers", diff_ids=diff_ids),
    )
    # A history must have a step for every layer, so there can be none if the base image has none.
    if not base_config.history:
        return config
    added_steps = [spec.ImageHistoryStep(created_by=f"buildtool: {name}") for name in added_layers]
    return config.replace(history=(*base_config.history, *added_steps))


def _uncompressed_digest(layer: Path) -> str:
    with gzip.open(layer) as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
