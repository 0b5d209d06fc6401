"""`update`: moves a running service to the newest verified build, or leaves it on the build that it has.

The new build is on trial from its install until its server has generated. The prefix records an open trial, so
that the next run can undo a trial whose run was killed.
"""

from dataclasses import dataclass
from typing import Literal

from buildtool import events
from buildtool.errors import PublishError
from buildtool.release import destinations
from buildtool.release.destinations import ReleaseSource
from buildtool.release.installing import updates
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.publishing import build_index, build_locations, fetching
from buildtool.release.publishing.build_index import IndexEntry
from buildtool.release.services import health
from buildtool.release.services.systemd import SystemdService
from buildtool.server.client import ServerFailure
from buildtool.system import gpu
from buildtool.workflows.steps.installing import install_archive


@dataclass(frozen=True)
class UpdateOutcome:
    """What `update` did."""

    status: Literal["current", "updated", "rolled-back", "held", "stopped"]
    # The name of the newer build, and why that build doesn't serve.
    build: str | None = None
    reason: str | None = None
    # How the old build failed too, once it was back.
    fallback_failure: str | None = None


def update(
    location: str, prefix: InstallPrefix, service: SystemdService, timeout: float, *, retry: bool
) -> tuple[UpdateOutcome, PublishError | None]:
    """Try the newest verified build at `location`. Return the outcome, and an error if it was rolled back.

    A build that was rolled back earlier is tried only with `retry`.
    """
    prefix.require_current()
    with updates.lock_out_other_updates(prefix):
        _recover_from_killed_run(prefix, service)
        place = build_locations.open_whole_source(location)
        newer_entry = updates.find_newer_build(prefix, build_index.read_entries(place))
        if newer_entry is None:
            return UpdateOutcome("current"), None
        if not retry:
            rejection_reason = updates.read_state(prefix).rejected.get(newer_entry.name)
            if rejection_reason:
                return UpdateOutcome("held", newer_entry.name, rejection_reason), None
        if service.read_state().is_stopped:
            return UpdateOutcome("stopped", newer_entry.name, f"{service.unit} is stopped"), None
        outcome = _try_build(place, newer_entry, prefix, service, timeout)
        updates.prune_old_versions(prefix)
    if outcome.status == "rolled-back":
        return outcome, _rollback_error(outcome, prefix, service)
    return outcome, None


def _recover_from_killed_run(prefix: InstallPrefix, service: SystemdService) -> None:
    """Undo the trial of a run that was killed. This needs no network."""
    open_trial = updates.read_state(prefix).trial
    if not open_trial:
        return
    events.warn(f"The update to {open_trial.name} did not finish, so {open_trial.fallback} comes back first.")
    if prefix.current == open_trial.name:
        updates.record_interruption(prefix, open_trial.name)
    _undo_open_trial(prefix, service)


def _try_build(
    place: ReleaseSource, entry: IndexEntry, prefix: InstallPrefix, service: SystemdService, timeout: float
) -> UpdateOutcome:
    """Install a build and restart the service on it. Unless its server generates, bring back the old build."""
    _require_control_of_service(prefix, service)
    published_archive = fetching.fetch_listed_build(place, entry)
    updates.begin_trial(prefix, entry.name)
    try:
        install_archive(published_archive, prefix, force=False, system_runtime=False, only_verified=True)
        # An update runs unattended, so nobody is there to remove the download with `gc`.
        if not isinstance(place, destinations.FolderDestination):
            published_archive.path.unlink()
        failure = _restart_and_check(entry, prefix, service, timeout)
        if failure is None:
            updates.end_trial(prefix)
            return UpdateOutcome("updated", entry.name)
        updates.reject_build(prefix, entry.name, failure)
    finally:
        _undo_open_trial(prefix, service)

    try:
        with events.step(f"Check {prefix.current} again"):
            health.wait_until_healthy(prefix.current_link, service.read_state().pid, timeout)
    except ServerFailure as error:
        # The old build fails too, so the new build may not be at fault, and gets another chance.
        updates.clear_rejection(prefix, entry.name)
        return UpdateOutcome("rolled-back", entry.name, failure, f"its server {error}")
    return UpdateOutcome("rolled-back", entry.name, failure)


def _require_control_of_service(prefix: InstallPrefix, service: SystemdService) -> None:
    """Refuse, before anything changes, what would fail a trial through no fault of the build."""
    pid = service.read_state().pid
    if pid and not health.find_server_process(prefix.path, pid):
        raise PublishError(
            f"{service.unit} runs no build of {prefix.path}.",
            "Check --service and --prefix, and run this as the user that the service runs as.",
            id="service-runs-other-build",
        )
    service.forget_failures()


def _restart_and_check(
    entry: IndexEntry, prefix: InstallPrefix, service: SystemdService, timeout: float
) -> str | None:
    """Restart the service. Return why the new build doesn't serve, or None if it does."""
    old_server = health.find_server_process(prefix.path, service.read_state().pid)
    memory_before = gpu.read_total_memory()
    with events.step(f"Restart {service.unit} and check it"):
        try:
            service.restart()
        except PublishError as error:
            return error.message.rstrip(".")
        restart = health.RestartMemory(
            old_server.pid if old_server else None, memory_before, gpu.read_total_memory()
        )
        try:
            new_server = health.wait_until_healthy(
                prefix.version_folder(entry.name), service.read_state().pid, timeout
            )
            if entry.requires.cuda and new_server.wants_gpu:
                health.require_gpu(new_server.pid, restart, gpu.read_total_memory())
        except ServerFailure as error:
            return f"its server {error}"
    return None


def _undo_open_trial(prefix: InstallPrefix, service: SystemdService) -> None:
    """If a trial is open, bring back the build before it. The trial stays open while its server runs."""
    open_trial = updates.read_state(prefix).trial
    if open_trial is None:
        return
    with prefix.lock_for_writing():
        if prefix.current == open_trial.name:
            prefix.switch_to(open_trial.fallback, remember=False)
    if not health.find_server_process(prefix.current_link, service.read_state().pid):
        try:
            service.restart()
        except PublishError as error:
            if health.find_server_process(prefix.version_folder(open_trial.name), service.read_state().pid):
                raise
            events.warn(error.message)
    updates.end_trial(prefix)


def _rollback_error(outcome: UpdateOutcome, prefix: InstallPrefix, service: SystemdService) -> PublishError:
    """Return the error that says why a build was rolled back, and what serves now."""
    if outcome.fallback_failure:
        present_state = (
            f"{prefix.current} is back, but {outcome.fallback_failure}, so the machine may be at fault."
        )
        next_try = "The next run tries again."
    else:
        present_state = f"{prefix.current} serves again."
        next_try = "That build is tried again only with --retry."
    return PublishError(
        f"{outcome.build} is rolled back: {outcome.reason}. {present_state}",
        f"See {service.journal_command}. {next_try}",
        id="update-rolled-back",
    )
