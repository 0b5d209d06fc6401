"""The step of `install` and `update` that unpacks an archive into a prefix and makes it current."""

from buildtool import events
from buildtool.errors import PublishError
from buildtool.release.installing import installer
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.publishing.fetching import PublishedArchive
from buildtool.targets.stored_verdicts import stored_verdict, warn_if_unverified
from buildtool.verify.judge import Verdict


def install_archive(
    published_archive: PublishedArchive,
    prefix: InstallPrefix,
    *,
    force: bool,
    system_runtime: bool,
    only_verified: bool = False,
) -> Verdict:
    """Make a published build current, once it is whole, has not failed a check, and starts. Return its verdict.

    `force` overrides a failed check and an unfit machine. `only_verified` also refuses an unverified build.
    With `system_runtime`, this machine's CUDA runtime is used and not the published runtime.
    """
    name = published_archive.name
    with prefix.lock_for_writing(), events.step(f"Install {name}"):
        # Reading the history refuses a prefix that a newer buildtool wrote, before anything changes.
        prefix.read_history()
        staged = published_archive.unpack(prefix.new_staging_path("versions"))
        verdict = stored_verdict(staged, installer.merge_release_manifests(staged, prefix))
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
        installer.make_current(staged, prefix, cuda_libraries)
    if not published_archive.release_manifest:
        events.warn("No manifest with evidence was found beside the archive.")
    warn_if_unverified(verdict)
    return verdict
