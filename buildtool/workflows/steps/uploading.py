"""The last step of `publish`: sends releases to their destination."""

from collections.abc import Sequence
from dataclasses import asdict

from buildtool.errors import PublishError
from buildtool.release.destinations import Destination
from buildtool.release.publishing import publisher
from buildtool.release.publishing.publisher import PreparedRelease, PublishedArtifact


def upload_releases(releases: Sequence[PreparedRelease], destination: Destination) -> list[PublishedArtifact]:
    """Publish releases one by one, and return their artifacts.

    If a step fails, the JSON of the `PublishError` lists the artifacts that were published before it.
    """
    artifacts: list[PublishedArtifact] = []
    batch = [release.release_manifest for release in releases]
    try:
        for release in releases:
            artifact = publisher.publish_release(destination, release, batch=batch)
            artifacts.append(artifact)
        destination.finish()
    except PublishError as error:
        error.data = {"artifacts": [asdict(artifact) for artifact in artifacts]}
        raise
    return artifacts
