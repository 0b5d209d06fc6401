"""Parsing a path or an address from the command line that names published builds."""

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from buildtool.errors import UsageError
from buildtool.release import archive, places
from buildtool.release.oci.address import SCHEME, Address
from buildtool.release.places import Folder, Repository, Source
from buildtool.release.places.oci_repository import TaggedArchive
from buildtool.release.publishing import build_index
from buildtool.text import redact


@dataclass(frozen=True)
class BuildLocation:
    """A source of builds, and the archive in it if the user named a single build."""

    source: Source
    archive_name: str | None = None
    tagged_archive: TaggedArchive | None = None  # set if a registry's tag or digest names the archive


def is_archive(location: str | Path) -> bool:
    """Return whether a path or an address names a published build: an archive, or anything in a registry."""
    location_text = str(location)
    if location_text.startswith(SCHEME):
        return True
    without_query = location_text.partition("?")[0]
    return without_query.endswith(archive.SUFFIX) or location_text.endswith(archive.SUFFIX)


def place(location: str) -> Source:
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
    if location.startswith("github:") and is_archive(location):
        release_location, _, archive_name = location.rpartition("/")
        return BuildLocation(places.open_source(release_location), archive_name)
    path = Path(os.path.expanduser(location))
    if os.path.isfile(path) or is_archive(location):
        folder = Folder(path.absolute().parent)
        if path.name == build_index.INDEX:
            return BuildLocation(folder)
        return BuildLocation(folder, path.name)
    return BuildLocation(places.open_source(location))


def _parse_registry_address(location: str) -> BuildLocation:
    address = Address.parse(location)
    repository = Repository(address)
    if address.reference is None:
        return BuildLocation(repository)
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
    if file_name.endswith(archive.SUFFIX):
        return BuildLocation(places.open_source(folder_url), unquote(file_name))
    if file_name in (build_index.INDEX, build_index.PAGE_NAME):
        return BuildLocation(places.open_source(folder_url))
    return BuildLocation(places.open_source(url))
