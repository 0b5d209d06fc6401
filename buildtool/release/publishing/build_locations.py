"""Parsing a path or an address from the command line that names published builds."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

from buildtool.errors import UsageError
from buildtool.privacy.redaction import redact
from buildtool.release import destinations
from buildtool.release.archives import release_manifests, tarballs
from buildtool.release.destinations import FolderDestination, OciRepository, ReleaseSource
from buildtool.release.destinations.oci_repository import TaggedArchive
from buildtool.release.oci.address import SCHEME, ImageAddress
from buildtool.release.publishing import build_index

_FILE_SUFFIXES = (tarballs.SUFFIX, release_manifests.SUFFIX)


@dataclass(frozen=True)
class BuildLocation:
    """A source of builds, and the archive in it if the user named a single build."""

    source: ReleaseSource
    archive_name: str | None = None
    tagged_archive: TaggedArchive | None = None  # set if a registry's tag or digest names the archive
    manifest_name: str | None = None  # set if the user named one release of the archive, by its manifest

    @classmethod
    def of_file(cls, source: ReleaseSource, file_name: str) -> Self:
        """Return the location of an archive or of a release manifest in a source."""
        if file_name.endswith(release_manifests.SUFFIX):
            return cls(source, release_manifests.archive_name_for(file_name), manifest_name=file_name)
        return cls(source, file_name)


def is_published_build(location: str | Path) -> bool:
    """Return whether a path or an address names a published build: an archive, its manifest, or an image."""
    location_text = str(location)
    if location_text.startswith(SCHEME):
        return True
    without_query = location_text.partition("?")[0]
    return without_query.endswith(_FILE_SUFFIXES) or location_text.endswith(_FILE_SUFFIXES)


def open_whole_source(location: str) -> ReleaseSource:
    """Return the source that a location names as a whole. Raises `UsageError` if it names a single build."""
    build_location = parse_location(location)
    if build_location.archive_name:
        raise UsageError(
            f"{redact(location)} names a single build.",
            "Give the folder or the address that builds are published to.",
            id="location-names-one-build",
        )
    return build_location.source


def parse_location(location: str) -> BuildLocation:
    """Split a path or an address into a source and, if it names one, an archive.

    The path or URL of an index stands for its whole source. A registry's tag or digest is looked up.
    """
    if location.startswith(SCHEME):
        return _parse_registry_address(location)
    if location.startswith(("http://", "https://", "file://")):
        return _parse_url(location)
    if location.startswith("github:") and is_published_build(location):
        release_location, _, file_name = location.rpartition("/")
        return BuildLocation.of_file(destinations.open_source(release_location), file_name)
    path = Path(os.path.expanduser(location))
    if os.path.isfile(path) or is_published_build(location):
        folder = FolderDestination(path.absolute().parent)
        if path.name == build_index.INDEX_NAME:
            return BuildLocation(folder)
        return BuildLocation.of_file(folder, path.name)
    return BuildLocation(destinations.open_source(location))


def _parse_registry_address(location: str) -> BuildLocation:
    address = ImageAddress.parse(location)
    repository = OciRepository(address)
    if address.reference is None:
        return BuildLocation(repository)
    if address.reference.endswith(release_manifests.SUFFIX):
        return BuildLocation.of_file(repository, address.reference)
    tagged_archive = repository.find_archive(address.reference)
    return BuildLocation(repository, tagged_archive.name, tagged_archive)


def _parse_url(url: str) -> BuildLocation:
    try:
        url_parts = urlsplit(url)
    except ValueError as error:
        raise UsageError(
            f"{redact(url)} is not an address: {error}.", "Correct it.", id="location-invalid"
        ) from error
    folder_path, _, file_name = url_parts.path.rpartition("/")
    folder_url = url_parts._replace(path=folder_path).geturl()
    if file_name.endswith(_FILE_SUFFIXES):
        return BuildLocation.of_file(destinations.open_source(folder_url), unquote(file_name))
    if file_name in (build_index.INDEX_NAME, build_index.PAGE_NAME):
        return BuildLocation(destinations.open_source(folder_url))
    return BuildLocation(destinations.open_source(url))
