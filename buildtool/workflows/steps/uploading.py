"""The last step of `publish`: sends releases to their destination."""

from collections.abc import Sequence
from dataclasses import asdict

from buildtool.errors import PublishError
from buildtool.release import catalog
from buildtool.release.catalog import Artifact, Release
from buildtool.release.places import Destination


def upload_releases(releases: Sequence[Release], destination: Destination) -> list[Artifact]:
    """Publish releases one by one, and return their artifacts. An error's JSON lists those that got through."""
    artifacts: list[Artifact] = []
    for release in releases:
        try:
            artifacts.append(catalog.publish(destination, release))
        except PublishError as error:
            error.data = {"artifacts": [asdict(artifact) for artifact in artifacts]}
            raise
    destination.finish()
    return artifacts
