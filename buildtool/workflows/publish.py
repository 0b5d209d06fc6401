"""`publish`: builds a recipe, verifies it, and publishes an archive and a manifest for each arch."""

import platform
from collections.abc import Callable

from buildtool.release.destinations import Destination, OciRepository
from buildtool.release.publishing import registry_images
from buildtool.release.publishing.publisher import PublishedArtifact
from buildtool.state import store
from buildtool.targets.verify_request import VerifyRequest
from buildtool.verify.reporting.summary import VerifySummary
from buildtool.workflows.steps.admission import admit_checked_builds
from buildtool.workflows.steps.packing import pack_release
from buildtool.workflows.steps.uploading import upload_releases
from buildtool.workflows.verify import verify


def publish(
    request: VerifyRequest,
    destination: Destination,
    show_summary: Callable[[VerifySummary], None],
    *,
    allow_unverified: bool,
    with_runtime: bool,
) -> list[PublishedArtifact]:
    """Publish every build of a recipe and return the artifacts, or publish none if any check fails.

    `show_summary` is called as soon as the verification ends. With `allow_unverified`, a build that could not be
    verified here is published and marked so. With `with_runtime`, the CUDA runtime is published as well.
    """
    # 1. Check the destination now, since the build may take an hour.
    destination.require_room(["an archive", "its manifest"])
    if isinstance(destination, OciRepository):
        # A container image needs a base image, and always holds the CUDA runtime.
        registry_images.load_repository_base(destination, platform.machine())
        with_runtime = True

    # 2. Download the source and the models, compile, and verify. Stored builds and outcomes are reused.
    verification = verify(request, reuse=True)
    show_summary(verification.summarize())

    # 3. Stop unless the verdict allows every build to be published.
    admitted_builds = admit_checked_builds(verification, allow_unverified=allow_unverified)

    with store.scratch_folder("release") as work_dir:
        # 4. Pack each build, and smoke-test the archive. A build that can't run here gets its reference packed.
        releases = []
        for checked in admitted_builds:
            releases.append(pack_release(request, checked, work_dir, with_runtime=with_runtime))

        # 5. Upload the archives and their manifests.
        return upload_releases(releases, destination)
