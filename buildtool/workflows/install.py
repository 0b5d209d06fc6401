"""`install`: checks a published release, and makes it the current release of a prefix and of its service."""

from buildtool import events
from buildtool.release.installing import installed_service
from buildtool.release.installing.installed_service import InstalledService
from buildtool.release.installing.prefix import InstalledRelease, InstallPrefix
from buildtool.release.publishing.fetching import PublishedArchive
from buildtool.targets.stored_verdicts import warn_if_unverified
from buildtool.workflows.steps import launching
from buildtool.workflows.steps.installing import MoveOutcome, install_archive
from buildtool.workflows.steps.release_trial import ServiceMover


def install(
    published_archive: PublishedArchive,
    prefix: InstallPrefix,
    service_name: str | None,
    timeout: float,
    *,
    force: bool,
    system_runtime: bool,
) -> MoveOutcome:
    """Install a release, and move the named service to it, or else the prefix and its only service.

    A running service is restarted, and goes back to its old release unless the new one answers.
    """
    named_service = installed_service.require_service(prefix, service_name) if service_name else None
    release, verdict = install_archive(published_archive, prefix, force=force, system_runtime=system_runtime)

    service = named_service or _find_only_service(release)
    if service is None:
        warn_if_unverified(verdict)
        with prefix.lock_for_writing():
            prefix.switch_to(release.name, remember=True)
        return MoveOutcome(prefix, verdict)

    mover = ServiceMover.for_service(service, timeout)
    with mover.take_control():
        is_unchanged = (
            service.current == release.name and not service.read_record().settings.has_changed_profile
        )
        history = launching.history_with(service.read_history(), release)
        launch = launching.write_launch_for_move(service, release, history, as_deployed=False)
        was_restarted = False
        if not (is_unchanged and mover.runs_current_release()):
            was_restarted = mover.move(release, launch.name)
        mover.let_prefix_follow()
    return MoveOutcome(service, launch.verdict, was_restarted)


def _find_only_service(release: InstalledRelease) -> InstalledService | None:
    """Return the prefix's service if it has just one, and that runs the release's recipe."""
    services = installed_service.list_services(release.prefix)
    if len(services) == 1 and services[0].current and release.has_recipe_of(services[0].current):
        return services[0]
    if services:
        names = ", ".join(service.name for service in services)
        events.note(f"No service is moved. --service names the one to move: {names}.")
    return None
