"""Assembling a container image from a base image and a build.

The build's archives become layers unchanged, so the image holds exactly the bytes that were verified.
"""

import gzip
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool import events
from buildtool.release.archives import cuda_runtime, tarballs
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.release.oci import layer_files, missing_libraries, spec
from buildtool.release.oci.base_images import BaseImage
from buildtool.release.oci.layer_files import LayeredFileSystem
from buildtool.release.oci.spec import ContainerConfig, Descriptor, EncodedManifest, ImageConfig, OciManifest
from buildtool.server.server_build import SERVER_PROGRAM
from buildtool.state import store

_FIXED_CREATION_TIME = "1970-01-01T00:00:00Z"
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Some clusters mount the NVIDIA driver's libraries here.
_MOUNTED_DRIVER_FOLDER = "/usr/local/nvidia/lib64"
_NOTICE = (
    b"These libraries are copies from the machine that published the image, each under its own licence.\n"
)


@dataclass(frozen=True)
class AssembledImage:
    """An image that is ready to push: its manifest, and the descriptor and the content of each blob."""

    manifest: EncodedManifest
    blobs: tuple[tuple[Descriptor, bytes | Path], ...]


def assemble_image(
    release_manifest: ReleaseManifest,
    release_files: Mapping[str, Path],
    base_image: BaseImage,
    base_layers: Sequence[Path],
    scratch: Path,
) -> AssembledImage:
    """Return the image of a release on a base image, whose downloaded layers are `base_layers`.

    A blob may lie in `scratch`. Raises `PublishError` if the build could not run on that base image.
    """
    added_layers = {}
    for published_file in (release_manifest.runtime, release_manifest.archive):
        if published_file:
            added_layers[published_file.name] = release_files[published_file.name]
    build_files = _unpack_layers(added_layers, scratch / "unpacked")
    with layer_files.open_layers(base_layers, base_image) as base_files:
        libraries = missing_libraries.find_libraries_to_add(
            build_files, base_image, base_files, release_manifest.requires.machine
        )
        gpu_guard = _choose_gpu_guard(release_manifest, base_files)
    if libraries:
        events.note(f"The base image lacks {', '.join(libraries)}, so this machine's copies are added.")
        library_layer = _pack_libraries(libraries, scratch)
        added_layers = {library_layer.name: library_layer, **added_layers}

    top_folders = [f"/{name.removesuffix(tarballs.SUFFIX)}" for name in reversed(added_layers)]
    container_config = _make_container_config(release_manifest, base_image, top_folders, gpu_guard)
    config_content = spec.encode_document(_make_image_config(base_image, added_layers, container_config))
    config_descriptor = Descriptor.from_content(spec.CONFIG_TYPE, config_content)
    added_descriptors = [
        Descriptor.from_content(spec.GZIP_LAYER_TYPE, path) for path in added_layers.values()
    ]
    image_manifest = OciManifest(
        schema_version=2,
        media_type=spec.MANIFEST_TYPE,
        config=config_descriptor,
        layers=(*base_image.layers, *added_descriptors),
        annotations=_make_labels(release_manifest, base_image),
    )
    layer_paths = [*base_layers, *added_layers.values()]
    blobs: list[tuple[Descriptor, bytes | Path]] = list(zip(image_manifest.layers, layer_paths, strict=True))
    blobs.append((config_descriptor, config_content))
    return AssembledImage(EncodedManifest.from_manifest(image_manifest), tuple(blobs))


def _unpack_layers(layers: Mapping[str, Path], folder: Path) -> list[Path]:
    """Unpack each archive below `folder`, and return the files and links of their top folders."""
    for name, path in layers.items():
        tarballs.unpack(path, folder / name, name)
    return [path for path in sorted(folder.glob("*/*")) if not path.is_dir()]


def _choose_gpu_guard(release_manifest: ReleaseManifest, base_files: LayeredFileSystem) -> list[str]:
    """Return the words before the entry point that stop a CUDA build with no GPU, if the base can run them."""
    if not release_manifest.requires.cuda:
        return []
    grep_paths = [f"{folder}/grep" for folder in _DEFAULT_PATH.split(":")]
    if base_files.has("/bin/sh") and any(map(base_files.has, grep_paths)):
        return cuda_runtime.GPU_GUARD
    events.warn(
        "The base image lacks sh or grep, so nothing stops a container that finds no GPU from using the CPU."
    )
    return []


def _pack_libraries(libraries: dict[str, Path], folder: Path) -> Path:
    """Pack libraries of this machine as a layer in `folder`, and return its path."""
    digest = store.digest_json({name: store.cached_sha256(path) for name, path in libraries.items()})
    top_folder = f"libraries-{digest[:8]}"
    layer = folder / f"{top_folder}{tarballs.SUFFIX}"
    tarballs.pack_files(layer, top_folder, {**libraries, "licenses/NOTICE": _NOTICE}, links={})
    return layer


def _make_container_config(
    release_manifest: ReleaseManifest, base_image: BaseImage, top_folders: list[str], gpu_guard: list[str]
) -> ContainerConfig:
    """Return the settings that start the server. `top_folders` are those of the added layers, the build's first."""
    build_folder = top_folders[0]
    env = base_image.config.read_environment()
    library_folders = list(top_folders)
    if env.get("LD_LIBRARY_PATH"):
        library_folders.append(env["LD_LIBRARY_PATH"])
    if release_manifest.requires.cuda:
        env = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"} | env
        library_folders.append(_MOUNTED_DRIVER_FOLDER)
    env["PATH"] = f"{build_folder}:{env.get('PATH', _DEFAULT_PATH)}"
    env["LD_LIBRARY_PATH"] = ":".join(library_folders)
    # A port on a container's own loopback address can't be published.
    env["LLAMA_ARG_HOST"] = "0.0.0.0"
    return ContainerConfig(
        env=tuple(f"{name}={value}" for name, value in env.items()),
        entrypoint=(*gpu_guard, f"{build_folder}/{SERVER_PROGRAM}"),
        user="65534:65534",
        exposed_ports={"8080/tcp": {}},
        labels=_make_labels(release_manifest, base_image),
    )


def _make_labels(release_manifest: ReleaseManifest, base_image: BaseImage) -> dict[str, str]:
    """Return the image's labels, which depend only on the build and the base image.

    They say nothing of the evidence, since evidence can be added later and would change the image's digest.
    """
    return {
        spec.TITLE_ANNOTATION: release_manifest.recipe,
        spec.VERSION_ANNOTATION: release_manifest.name,
        spec.REVISION_ANNOTATION: release_manifest.origin.commit,
        spec.BASE_NAME_ANNOTATION: str(base_image.address.repository_only),
        spec.BASE_DIGEST_ANNOTATION: str(base_image.address.digest),
    }


def _make_image_config(
    base_image: BaseImage, added_layers: Mapping[str, Path], container_config: ContainerConfig
) -> ImageConfig:
    """Return the configuration of an image that has `added_layers` on top of the base image's layers."""
    base_config = base_image.config
    diff_ids = (*base_config.rootfs.diff_ids, *map(_uncompressed_digest, added_layers.values()))
    config = ImageConfig(
        os=base_config.os,
        architecture=base_config.architecture,
        created=_FIXED_CREATION_TIME,
        config=container_config,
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
