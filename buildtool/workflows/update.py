"""`update`: moves a running service to the newest verified build, or leaves it on the build that it has.

The new build is on trial from its install until its server has generated. The prefix records an open trial, so
that the next run can undo a trial whose run was killed.
"""

from dataclasses import dataclass
from typing import Literal

from buildtool import events, gpu
from buildtool.errors import PublishError
from buildtool.release import catalog, health, places, published, updates
from buildtool.release.catalog import Entry
from buildtool.release.places import Source
from buildtool.release.prefix import Prefix
from buildtool.release.systemd import SystemdService
from buildtool.server.client import ServerFailure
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
    location: str, prefix: Prefix, service: SystemdService, timeout: float, *, retry: bool
) -> tuple[UpdateOutcome, PublishError | None]:
    """Try the newest verified build at `location`. Return the outcome, and an error if it was rolled back.

    A build that was rolled back earlier is tried only with `retry`.
    """
    prefix.require_current()
    with updates.alone(prefix):
        _recover_from_killed_run(prefix, service)
        place = published.place(location)
        newer_entry = updates.newer(prefix, catalog.entries(place))
        if newer_entry is None:
            return UpdateOutcome("current"), None
        if not retry:
            rejection_reason = updates.read(prefix).rejected.get(newer_entry.name)
            if rejection_reason:
                return UpdateOutcome("held", newer_entry.name, rejection_reason), None
        if service.state().is_stopped:
            return UpdateOutcome("stopped", newer_entry.name, f"{service.unit} is stopped"), None
        outcome = _try_build(place, newer_entry, prefix, service, timeout)
        updates.prune(prefix)
    if outcome.status == "rolled-back":
        return outcome, _rollback_error(outcome, prefix, service)
    return outcome, None


def _recover_from_killed_run(prefix: Prefix, service: SystemdService) -> None:
    """Undo the trial of a run that was killed. This needs no network."""
    open_trial = updates.read(prefix).trial
    if not open_trial:
        return
    events.warn(f"The update to {open_trial.name} did not finish, so {open_trial.fallback} comes back first.")
    if prefix.current == open_trial.name:
        updates.note_interruption(prefix, open_trial.name)
    _undo_open_trial(prefix, service)


def _try_build(
    place: Source, entry: Entry, prefix: Prefix, service: SystemdService, timeout: float
) -> UpdateOutcome:
    """Install a build and restart the service on it. Unless its server generates, bring back the old build."""
    _require_control_of_service(prefix, service)
    published_archive = published.listed(place, entry)
    updates.begin(prefix, entry.name)
    try:
        install_archive(published_archive, prefix, force=False, system_runtime=False, only_verified=True)
        # An update runs unattended, so nobody is there to remove the download with `gc`.
        if not isinstance(place, places.Folder):
            published_archive.path.unlink()
        failure = _restart_and_check(entry, prefix, service, timeout)
        if failure is None:
            updates.end(prefix)
            return UpdateOutcome("updated", entry.name)
        updates.reject(prefix, entry.name, failure)
    finally:
        _undo_open_trial(prefix, service)

    try:
        with events.step(f"Check {prefix.current} again"):
            health.check(prefix.link, service.state().pid, timeout)
    except ServerFailure as error:
        # The old build fails too, so the new build may not be at fault, and gets another chance.
        updates.excuse(prefix, entry.name)
        return UpdateOutcome("rolled-back", entry.name, failure, f"its server {error}")
    return UpdateOutcome("rolled-back", entry.name, failure)


def _require_control_of_service(prefix: Prefix, service: SystemdService) -> None:
    """Refuse, before anything changes, what would fail a trial through no fault of the build."""
    pid = service.state().pid
    if pid and not health.server_in(prefix.path, pid):
        raise PublishError(
            f"{service.unit} runs no build of {prefix.path}.",
            "Check --service and --prefix, and run this as the user that the service runs as.",
            id="service-runs-other-build",
        )
    service.forget_failures()


def _restart_and_check(entry: Entry, prefix: Prefix, service: SystemdService, timeout: float) -> str | None:
    """Restart the service. Return why the new build doesn't serve, or None if it does."""
    old_server = health.server_in(prefix.path, service.state().pid)
    memory_before = gpu.memory()
    with events.step(f"Restart {service.unit} and check it"):
        try:
            service.restart()
        except PublishError as error:
            return error.message.rstrip(".")
        restart = health.Restart(old_server.pid if old_server else None, memory_before, gpu.memory())
        try:
            new_server = health.check(prefix.version(entry.name), service.state().pid, timeout)
            if entry.requires.cuda and new_server.wants_gpu:
                health.require_gpu(new_server.pid, restart, gpu.memory())
        except ServerFailure as error:
            return f"its server {error}"
    return None


def _undo_open_trial(prefix: Prefix, service: SystemdService) -> None:
    """If a trial is open, bring back the build before it. The trial stays open while its server runs."""
    open_trial = updates.read(prefix).trial
    if open_trial is None:
        return
    with prefix.writing():
        if prefix.current == open_trial.name:
            prefix.switch(open_trial.fallback, remember=False)
    if not health.server_in(prefix.link, service.state().pid):
        try:
            service.restart()
        except PublishError as error:
            if health.server_in(prefix.version(open_trial.name), service.state().pid):
                raise
            events.warn(error.message)
    updates.end(prefix)


def _rollback_error(outcome: UpdateOutcome, prefix: Prefix, service: SystemdService) -> PublishError:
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
        f"See {service.journal}. {next_try}",
        id="update-rolled-back",
    )
