"""`publish --from`: copies published builds to another place, and builds nothing."""

from buildtool.errors import PublishError
from buildtool.privacy import redaction
from buildtool.release.destinations import Destination
from buildtool.release.publishing import fetching
from buildtool.release.publishing.publisher import PublishedArtifact
from buildtool.workflows.steps.admission import admit_published_build
from buildtool.workflows.steps.uploading import upload_releases


def republish(location: str, destination: Destination, *, allow_unverified: bool) -> list[PublishedArtifact]:
    """Copy the archive at `location`, or every archive that is published there, and return the new artifacts.

    Nothing is copied unless each archive is whole, and its verdict allows it to be published.
    """
    releases = []
    for published_archive in fetching.fetch_all_builds(location):
        releases.append(admit_published_build(published_archive, allow_unverified=allow_unverified))
    if not releases:
        raise PublishError(
            f"{redaction.redact(location)} holds no published build.",
            "Check --from.",
            id="nothing-to-republish",
        )
    return upload_releases(releases, destination)
