"""The step of `install`, `update` and `deploy` that unpacks a published release into a prefix."""

from dataclasses import dataclass

from buildtool import events
from buildtool.errors import PublishError
from buildtool.release.installing import installer
from buildtool.release.installing.prefix import InstalledRelease, InstallPrefix
from buildtool.release.installing.updates import ReleaseTrack
from buildtool.release.publishing.fetching import PublishedArchive
from buildtool.targets.stored_verdicts import stored_verdict
from buildtool.verify.judge import Verdict


@dataclass(frozen=True)
class MoveOutcome:
    """The service or the prefix that `install` or `rollback` moved, and the verdict on what it now runs."""

    track: ReleaseTrack
    verdict: Verdict
    was_restarted: bool = False


def install_archive(
    published_archive: PublishedArchive,
    prefix: InstallPrefix,
    *,
    force: bool = False,
    system_runtime: bool = False,
    only_verified: bool = False,
) -> tuple[InstalledRelease, Verdict]:
    """Add a release to a prefix, once it is whole, has not failed a check, and starts. It doesn't become current.

    `force` overrides a failed check and an unfit machine. `only_verified` also refuses an unverified release.
    With `system_runtime`, this machine's CUDA runtime is used and not the published runtime.
    """
    name = published_archive.name
    with prefix.lock_for_writing(), events.step(f"Install {name}"):
        prefix.repair_history()
        staged = published_archive.unpack(prefix.new_staging_path("versions"))
        release_manifest = installer.merge_with_installed(
            prefix, staged.manifest.name, published_archive.release_manifest
        )
        verdict = stored_verdict(staged, release_manifest)
        if verdict.error and verdict.failed and not force:
            raise PublishError(
                f"{name} failed its verification: {verdict.status}. {verdict.error.message}",
                installer.FORCE_HINT,
                id="install-failed-build",
            )
        if verdict.error and only_verified:
            raise PublishError(
                f"{name} is not verified. {verdict.error.message}",
                verdict.error.hint,
                id="install-unverified",
            )
        cuda_libraries = installer.prepare_staged_build(
            staged, prefix, force=force, system_runtime=system_runtime
        )
        release = installer.add_release(staged, release_manifest, prefix, cuda_libraries)
    if not published_archive.release_manifest:
        events.warn("No manifest with evidence was found beside the archive.")
    return release, verdict
