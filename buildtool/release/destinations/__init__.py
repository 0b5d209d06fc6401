"""The places that releases are kept in: a folder, a web server, a release on GitHub, or a container registry.

Each is a flat set of named files. A `ReleaseSource` can be read, and a `Destination` can be written too.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol, runtime_checkable
from urllib.parse import unquote

from buildtool.errors import UsageError
from buildtool.privacy.redaction import redact
from buildtool.recipe import recipe_paths
from buildtool.release.destinations.folder import FolderDestination
from buildtool.release.destinations.github import GitHubRelease
from buildtool.release.destinations.oci_repository import OciRepository
from buildtool.release.destinations.web import WebSource
from buildtool.release.oci.address import SCHEME, ImageAddress
from buildtool.state import store

__all__ = ["Destination", "FolderDestination", "OciRepository", "ReleaseSource"]


class ReleaseSource(Protocol):
    """A place that published files can be read from."""

    def locate(self, name: str) -> str:
        """Return the path or the address of a file."""

    def read(self, name: str) -> bytes | None:
        """Return the content of a small file, or None if there is no such file."""

    def fetch(self, name: str, sha256: str | None) -> Path:
        """Return the path of a large file on this machine, after downloading it if necessary.

        The hash only serves to find an earlier download. The caller must check the file against it.
        """


@runtime_checkable
class Destination(ReleaseSource, Protocol):
    """A place that files can be published to, and read from."""

    def require_writable(self) -> None:
        """Raise `PublishError` if writing is sure to fail, so that the user learns it before a long build."""

    def lock_for_writing(self) -> AbstractContextManager[None]:
        """Create the destination if it is missing, and keep other writers out as far as that is possible."""

    def require_room(self, names: Sequence[str]) -> None:
        """Raise `PublishError` if the destination can't hold all these files. Call it before writing any."""

    def finish(self) -> None:
        """Make the written files public, once there is nothing more to add."""

    def list_names(self) -> list[str]:
        """Return the names of the files, oldest first."""

    def has(self, name: str) -> bool:
        """Return whether a file of that name exists."""

    def sha256_of(self, name: str) -> str:
        """Return the hash of an existing file."""

    def put(self, name: str, file: Path) -> None:
        """Add or replace a file, in such a way that no reader sees only a part of it."""


def open_source(location: str) -> ReleaseSource:
    """Return the source that a path or an address from the command line names."""
    if location.startswith(("http://", "https://")):
        return WebSource(location)
    return open_destination(location)


def open_destination(location: str, base_image: str | None = None) -> Destination:
    """Return the destination that a path or an address from the command line names.

    `base_image` names the image that a registry's images are built on. Raises `UsageError` for a location that
    can't be written to.
    """
    if location.startswith(SCHEME):
        return _open_oci_repository(location, base_image)
    if base_image:
        raise UsageError(
            "--base-image applies only when publishing to a container registry.",
            f"Leave it out, or give --to {SCHEME}HOST/REPOSITORY.",
            id="base-image-without-registry",
        )
    if location.startswith("github:"):
        return GitHubRelease(location.removeprefix("github:"))
    if location.startswith("file://"):
        location = unquote(location.removeprefix("file://").removeprefix("localhost"))
    if recipe_paths.is_url(location) and not os.path.exists(location):
        raise UsageError(
            f"{redact(location)} is not a place that releases can be kept in.",
            f"Give a folder, github:OWNER/REPO, github:OWNER/REPO@TAG or {SCHEME}HOST/REPOSITORY.",
            id="destination-unsupported",
        )
    return FolderDestination(Path(os.path.expanduser(location)).resolve())


def _open_oci_repository(location: str, base_image: str | None) -> OciRepository:
    address = ImageAddress.parse(location)
    if address.reference:
        raise UsageError(
            f"{location} has a tag or a digest, but buildtool tags each image with the name of its build.",
            f"Give the repository alone: {SCHEME}{address.repository_only}.",
            id="destination-names-an-image",
        )
    base_address = ImageAddress.parse(base_image) if base_image else None
    return OciRepository(address, base_address)


def write_text_if_changed(place: Destination, name: str, content: str) -> None:
    """Write a text file to a destination, unless the file is already there with that content."""
    encoded = content.encode()
    if place.has(name) and place.sha256_of(name) == hashlib.sha256(encoded).hexdigest():
        return
    with store.scratch_folder("publish") as scratch:
        (scratch / name).write_bytes(encoded)
        place.put(name, scratch / name)
