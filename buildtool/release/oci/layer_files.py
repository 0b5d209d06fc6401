"""Looking up files in the layers of a base image, without unpacking the layers."""

import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool.errors import PublishError
from buildtool.release.oci.base_images import OTHER_BASE_HINT, BaseImage

# A layer deletes a file of the layers below it with an entry whose name has this prefix.
WHITEOUT_PREFIX = ".wh."
# An entry of this name deletes all that the layers below have in its folder.
_OPAQUE_WHITEOUT = ".wh..wh..opq"
_MAX_LINKS_FOLLOWED = 40


@dataclass(frozen=True)
class _LayerMember:
    """An entry of a layer's tar archive."""

    layer: tarfile.TarFile
    header: tarfile.TarInfo


class LayeredFileSystem:
    """The file system that the layers of an image add up to."""

    def __init__(self, layers: Sequence[tarfile.TarFile]) -> None:
        """Index the layers, which are given lowest first."""
        self._members_by_path: dict[str, _LayerMember] = {}
        for layer in layers:
            layer_members = _index_layer(layer)
            for path in layer_members:
                self._apply_whiteout(path)
            self._members_by_path.update(layer_members)

    @property
    def paths(self) -> list[str]:
        """The absolute path of every entry."""
        return list(self._members_by_path)

    def has(self, path: str) -> bool:
        """Return whether an absolute path leads to a file."""
        return self._find_file(path) is not None

    def read(self, path: str) -> bytes | None:
        """Return the content of the file at an absolute path, or None if there is no such file."""
        member = self._find_file(path)
        if member is None:
            return None
        file = member.layer.extractfile(member.header)
        return file.read() if file else None

    def _apply_whiteout(self, path: str) -> None:
        """If `path` is a whiteout, remove what it deletes from the layers that are indexed so far."""
        folder, name = posixpath.split(path)
        if not name.startswith(WHITEOUT_PREFIX):
            return
        if name == _OPAQUE_WHITEOUT:
            emptied_path = folder
        else:
            emptied_path = posixpath.join(folder, name.removeprefix(WHITEOUT_PREFIX))
            self._members_by_path.pop(emptied_path, None)
        deleted_prefix = posixpath.join(emptied_path, "")
        self._members_by_path = {
            member_path: member
            for member_path, member in self._members_by_path.items()
            if not member_path.startswith(deleted_prefix)
        }

    def _find_file(self, path: str) -> _LayerMember | None:
        """Follow the symbolic links in a path, and return the file or hard link at its end, or None."""
        resolved_path = "/"
        remaining_parts = path.split("/")
        links_followed = 0
        while remaining_parts and links_followed < _MAX_LINKS_FOLLOWED:
            resolved_path = posixpath.normpath(posixpath.join(resolved_path, remaining_parts.pop(0)))
            member = self._members_by_path.get(resolved_path)
            if member and member.header.issym():
                target = member.header.linkname
                resolved_path = "/" if target.startswith("/") else posixpath.dirname(resolved_path)
                remaining_parts = [*target.split("/"), *remaining_parts]
                links_followed += 1
        if remaining_parts:
            return None
        member = self._members_by_path.get(resolved_path)
        if member and (member.header.isreg() or member.header.islnk()):
            return member
        return None


def _index_layer(layer: tarfile.TarFile) -> dict[str, _LayerMember]:
    """Return the entries of a layer by their absolute paths."""
    members_by_path = {}
    # umoci leaves out the padding of the last file, and container runtimes accept that.
    with suppress(tarfile.ReadError):
        for header in layer:
            path = posixpath.normpath(f"/{header.name.lstrip('/')}")
            members_by_path[path] = _LayerMember(layer, header)
    return members_by_path


@contextmanager
def open_layers(layer_paths: Sequence[Path], base_image: BaseImage) -> Iterator[LayeredFileSystem]:
    """Yield the file system of a base image's downloaded layers. Raises `PublishError` for a damaged layer."""
    with ExitStack() as stack:
        try:
            layers = [stack.enter_context(tarfile.open(path)) for path in layer_paths]
            yield LayeredFileSystem(layers)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise PublishError(
                f"A layer of the base image {base_image.address} is not a tar archive.",
                OTHER_BASE_HINT,
                id="base-image-layer-damaged",
            ) from error
