"""`publish --from`: copies published builds to another place, and builds nothing."""

from buildtool import text
from buildtool.errors import PublishError
from buildtool.release import published
from buildtool.release.catalog import Artifact
from buildtool.release.places import Destination
from buildtool.workflows.steps.admission import admit_published_build
from buildtool.workflows.steps.uploading import upload_releases


def republish(location: str, destination: Destination, *, allow_unverified: bool) -> list[Artifact]:
    """Copy the archive at `location`, or every archive that is published there, and return the new artifacts.

    Nothing is copied unless each archive is whole, and its verdict allows it to be published.
    """
    releases = []
    for published_archive in published.every(location):
        releases.append(admit_published_build(published_archive, allow_unverified=allow_unverified))
    if not releases:
        raise PublishError(
            f"{text.redact(location)} holds no published build.", "Check --from.", id="nothing-to-republish"
        )
    return upload_releases(releases, destination)
