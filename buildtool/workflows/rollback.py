"""`rollback`: takes a prefix's services, or a prefix that has none, back to an earlier release."""

from buildtool.errors import PublishError, UsageError
from buildtool.release.installing import installed_service, updates
from buildtool.release.installing.installed_service import InstalledService
from buildtool.release.installing.prefix import InstalledRelease, InstallPrefix
from buildtool.release.installing.updates import ReleaseTrack
from buildtool.release.services.systemd import SystemdService
from buildtool.targets.stored_verdicts import stored_verdict, warn_if_unverified
from buildtool.workflows.steps import launching
from buildtool.workflows.steps.installing import MoveOutcome
from buildtool.workflows.steps.release_trial import ServiceMover, warn_if_default_unit_has_other_flags

_REASON = "it was rolled back by hand"


def roll_back(
    prefix: InstallPrefix, service_name: str | None, to: str | None, timeout: float
) -> list[MoveOutcome]:
    """Switch to the release or the build called `to`, or else to the release before the current one.

    A running service is restarted and checked. The release that is left is held back from `update`.
    """
    services = _choose_services(prefix, service_name)
    movers = [
        ServiceMover.for_unit(prefix, SystemdService(service.name, is_system=False), timeout)
        for service in services
    ]
    outcomes = []
    # A service's unit may still be one that runs PREFIX/current itself.
    if not movers or any(mover.track == prefix for mover in movers):
        outcomes.append(_roll_back_prefix(prefix, to))
    for mover in movers:
        if isinstance(mover.track, InstalledService):
            outcomes.append(_roll_back_service(mover.track, mover, to))
    return outcomes


def _choose_services(prefix: InstallPrefix, name: str | None) -> list[InstalledService]:
    """Return the named service, or else all. Raises `UsageError` unless they made their last move together."""
    if name:
        return [installed_service.require_service(prefix, name)]
    services = installed_service.list_services(prefix)
    last_moves = {tuple(service.read_history()[-2:]) for service in services}
    if len(last_moves) > 1:
        names = ", ".join(service.name for service in services)
        raise UsageError(
            f"The services of {prefix.path} have run different releases: {names}.",
            "Name the one to roll back with --service.",
            id="service-not-named",
        )
    return services


def _roll_back_prefix(prefix: InstallPrefix, to: str | None) -> MoveOutcome:
    abandoned_release = prefix.require_current().name
    with prefix.lock_for_writing():
        prefix.repair_history()
        release = _choose_release(prefix, prefix, to)
        prefix.switch_to(release.name, remember=to is not None)
    if release.name != abandoned_release:
        updates.reject_release(prefix, abandoned_release, _REASON)
    verdict = stored_verdict(release)
    warn_if_unverified(verdict)
    warn_if_default_unit_has_other_flags(release)
    return MoveOutcome(prefix, verdict)


def _roll_back_service(service: InstalledService, mover: ServiceMover, to: str | None) -> MoveOutcome:
    prefix = service.prefix
    abandoned_release = service.current
    with mover.take_control() as undone_trial:
        history = service.read_history()
        if undone_trial and to is None:
            # Undoing the move of a killed run has already taken the service one step back.
            release = prefix.release(history[-1])
        else:
            release = _choose_release(prefix, service, to)
            history = launching.history_with(history, release) if to else history[:-1]
        as_deployed = release.name == service.read_record().settings.deployed_release
        launch = launching.write_launch_for_move(service, release, history, as_deployed=as_deployed)
        was_restarted = mover.move(release, launch.name)
        if abandoned_release and abandoned_release != release.name:
            updates.reject_release(service, abandoned_release, _REASON)
        mover.let_prefix_follow(remember=to is not None)
    return MoveOutcome(service, launch.verdict, was_restarted)


def _choose_release(prefix: InstallPrefix, track: ReleaseTrack, to: str | None) -> InstalledRelease:
    """Return the release to go back to, once its files are checked. A build stands for its last current release."""
    history = track.read_history()
    installed_names = prefix.list_releases()
    hint = f"--to can name one of: {', '.join(installed_names)}."
    if to is None and len(history) < 2:
        raise PublishError(f"No release came before {track.current}.", hint, id="no-previous-version")
    wanted_name = to or history[-2]
    for name in (*reversed(history), *installed_names):
        release = prefix.release(name)
        if name in installed_names and wanted_name in (name, release.build_name):
            release.check_files()
            return release
    raise PublishError(f"{wanted_name} is not installed in {prefix.path}.", hint, id="version-not-installed")
