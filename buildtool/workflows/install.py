"""`install`: checks a published release, and makes it the current release of a prefix and of its services."""

from buildtool import events
from buildtool.release.installing import installed_service
from buildtool.release.installing.installed_service import InstalledService
from buildtool.release.installing.prefix import InstalledRelease, InstallPrefix
from buildtool.release.publishing.fetching import PublishedArchive
from buildtool.targets.stored_verdicts import warn_if_unverified
from buildtool.workflows.steps import launching
from buildtool.workflows.steps.installing import MoveOutcome, install_archive
from buildtool.workflows.steps.release_trial import ServiceMover, warn_if_default_unit_has_other_flags


def install(
    published_archive: PublishedArchive,
    prefix: InstallPrefix,
    service_name: str | None,
    timeout: float,
    *,
    force: bool,
    system_runtime: bool,
) -> list[MoveOutcome]:
    """Install a release, and move the named service to it, or else the prefix and each service of its recipe.

    A running service is restarted, and goes back to its old release unless the new one answers. The services
    after it are then not tried.
    """
    named_service = installed_service.require_service(prefix, service_name) if service_name else None
    release, verdict = install_archive(published_archive, prefix, force=force, system_runtime=system_runtime)

    services = [named_service] if named_service else installed_service.list_services_of_recipe(release)
    if services:
        return [_move_service(service, release, timeout) for service in services]

    warn_if_unverified(verdict)
    with prefix.lock_for_writing():
        prefix.switch_to(release.name, remember=True)
    if other_names := [service.name for service in installed_service.list_services(prefix)]:
        events.warn(
            f"No service runs this recipe, so none is moved. --service names one to move: {', '.join(other_names)}."
        )
    warn_if_default_unit_has_other_flags(release)
    return [MoveOutcome(prefix, verdict)]


def _move_service(service: InstalledService, release: InstalledRelease, timeout: float) -> MoveOutcome:
    """Move a service to a release's own profile. One that already runs that is not restarted."""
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
