"""The last step of `publish`: sends releases to their destination."""

from collections.abc import Sequence
from dataclasses import asdict

from buildtool.errors import PublishError
from buildtool.release.destinations import Destination
from buildtool.release.publishing import publisher
from buildtool.release.publishing.publisher import PreparedRelease, PublishedArtifact


def upload_releases(releases: Sequence[PreparedRelease], destination: Destination) -> list[PublishedArtifact]:
    """Publish releases one by one, and return their artifacts.

    If a release fails, the JSON of the `PublishError` lists the artifacts that were published before it.
    """
    artifacts: list[PublishedArtifact] = []
    for release in releases:
        try:
            artifacts.append(publisher.publish_release(destination, release))
        except PublishError as error:
            error.data = {"artifacts": [asdict(artifact) for artifact in artifacts]}
            raise
    destination.finish()
    return artifacts
