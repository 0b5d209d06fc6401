"""The step that moves a running service to another release, and back unless that release answers.

`update`, `install`, `rollback` and `deploy --now` all take it. The trial is recorded before anything changes, so
that the next command can undo a trial whose run was killed.
"""

import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from buildtool import events
from buildtool.errors import PublishError
from buildtool.release.installing import installed_service, updates
from buildtool.release.installing.installed_service import InstalledService
from buildtool.release.installing.prefix import InstalledRelease, InstallPrefix
from buildtool.release.installing.updates import ReleaseTrack, UpdateTrial
from buildtool.release.services import health, unit_flags
from buildtool.release.services.deployment_spec import DEFAULT_SERVICE_NAME
from buildtool.release.services.systemd import SystemdService
from buildtool.server.client import ServerFailure, ServerRefusal
from buildtool.system import diagnosis, gpu, pausing


@dataclass(frozen=True)
class TrialFailure:
    """Why a release doesn't serve, and how the release before it failed too, once that was back."""

    release: str
    reason: str
    fallback_failure: str | None = None
    was_stopped: bool = False  # whether the unit was not running before, and has been stopped again


@dataclass(frozen=True)
class ServiceMover:
    """A unit, with the service or the prefix whose current release it runs."""

    prefix: InstallPrefix
    track: ReleaseTrack
    unit: SystemdService
    timeout: float  # for loading, and for an answer

    @classmethod
    def for_unit(cls, prefix: InstallPrefix, unit: SystemdService, timeout: float) -> "ServiceMover":
        """Return the mover of a unit. One that doesn't run a service's start script runs PREFIX/current."""
        service = InstalledService(prefix, unit.name)
        if not service.launch:
            return cls(prefix, prefix, unit, timeout)
        mover = cls.for_service(service, timeout)
        state = mover.unit.find_state()
        return cls(prefix, prefix, mover.unit, timeout) if state and not state.runs_start_script else mover

    @classmethod
    def for_service(cls, service: InstalledService, timeout: float) -> "ServiceMover":
        """Return the mover of a deployed service, which may or may not have a unit."""
        is_system = service.read_record().settings.run_as is not None
        return cls(service.prefix, service, SystemdService(service.name, is_system), timeout)

    @contextmanager
    def take_control(self) -> Iterator[UpdateTrial | None]:
        """Keep other moves and pauses away for the block. First undo the trial of a killed run, and yield it."""
        with ExitStack() as stack:
            stack.enter_context(updates.lock_out_other_moves(self.track))
            if self.unit.find_state():
                stack.enter_context(pausing.restarting(self.unit.unit))
            updates.repair_state(self.track)
            stack.callback(self._delete_unused_launches)
            yield self._recover_from_killed_run()

    def _recover_from_killed_run(self) -> UpdateTrial | None:
        """Undo an open trial, and return it if its release had become current. This needs no network."""
        trial = updates.read_state(self.track).trial
        if trial is None:
            return None
        events.warn(f"The move to {trial.name} did not finish, so {trial.fallback} comes back first.")
        was_current = self._is_on_trial(trial)
        if was_current:
            updates.record_interruption(self.track, trial.name)
        self._undo_open_trial()
        return trial if was_current else None

    def _delete_unused_launches(self) -> None:
        if isinstance(self.track, InstalledService):
            trial = updates.read_state(self.track).trial
            self.track.delete_launches_except([trial.fallback_launch] if trial else [])

    def move(self, release: InstalledRelease, launch: str) -> bool:
        """Make a launch current, on trial if its unit runs and may be restarted. Return whether it was restarted.

        Raises `PublishError` if the trial fails.
        """
        if not self._can_be_tried():
            self._switch_to(release.name, launch, remember=True)
            self.warn_if_unit_has_other_flags(release)
            return False
        if failure := self.try_release(release, launch):
            raise self.make_error(failure)
        return True

    def _can_be_tried(self) -> bool:
        """Return whether the service has a unit that is not stopped, and that this user can restart and check."""
        state = self.unit.find_state()
        if state is None or state.is_stopped:
            return False
        # A unit of this name may belong to another prefix.
        if not (state.runs_start_script and str(self.track.path) in state.command):
            return False
        try:
            self.require_control()
        except PublishError:
            if not self.unit.is_system:
                raise
            events.warn(
                f"You lack the rights to restart and check {self.unit.unit.name}. "
                f"Restart it with `sudo systemctl restart {self.unit.unit.name}`."
            )
            return False
        return True

    def require_control(self) -> None:
        """Refuse, before anything changes, what would fail a trial through no fault of the release."""
        pid = self.unit.read_state().pid
        if pid and not health.belongs_to(self.prefix.path, pid):
            raise PublishError(
                f"{self.unit.unit.name} runs no build of {self.prefix.path}.",
                "Check --service and --prefix, and run this as the user that the service runs as.",
                id="service-runs-other-build",
            )
        self.unit.forget_failures()

    def has_other_flags_than(self, release: InstalledRelease) -> bool:
        """Return whether the unit has flags of its own, and runs a server with no profile of this release."""
        state = self.unit.find_state()
        if state is None or state.runs_start_script:
            return False
        server = health.find_server_process(self.prefix.path, state.pid)
        release_manifest = release.read_manifest()
        if server is None or release_manifest is None:
            return False
        return unit_flags.find_running_profile(release_manifest, server, state.variable_names) is None

    def make_other_flags_error(self, release: InstalledRelease) -> PublishError:
        """Return the error for a release that `has_other_flags_than` is true of."""
        command = (
            f"buildtool deploy --now --prefix {shlex.quote(str(self.prefix.path))} --name {self.unit.name}"
        )
        as_whom = " as root" if self.unit.is_system else ""
        return PublishError(
            f"{self.unit.unit.name} has flags, variables or models of its own, "
            f"and {release.name} was not verified with those.",
            f"Run `{command}` once{as_whom}. Its new unit starts each release's own profile.",
            id="unit-has-own-flags",
        )

    def warn_if_unit_has_other_flags(self, release: InstalledRelease) -> None:
        """Warn if the unit's next start would run a release on flags that the release was not verified with."""
        if self.has_other_flags_than(release):
            error = self.make_other_flags_error(release)
            events.warn(f"{error.message} {error.hint}")

    def try_release(
        self, release: InstalledRelease, launch: str | None, restore_units: Callable[[], None] = lambda: None
    ) -> TrialFailure | None:
        """Restart the unit on a release, or on its `launch` for a service. Unless it answers, go back and say why.

        `restore_units` undoes the caller's own changes to the unit before it is restarted on the old release.
        """
        # A service's first launch is current already, and there is nothing to go back to.
        is_first_launch = isinstance(self.track, InstalledService) and self.track.launch == launch
        fallback = None if is_first_launch else self.track.current
        was_stopped = self.unit.read_state().is_stopped
        if fallback:
            trial = UpdateTrial(name=release.name, fallback=fallback)
            if isinstance(self.track, InstalledService):
                trial = trial.replace(launch=launch, fallback_launch=self.track.launch)
            updates.begin_trial(self.track, trial)
        has_passed = False
        try:
            self._switch_to(release.name, launch, remember=True)
            reason = self._restart_and_check(release, fallback)
            has_passed = reason is None
            if reason is None:
                updates.end_trial(self.track)
                updates.clear_rejection(self.track, release.name)
                return None
            if fallback not in (None, release.name):
                updates.reject_release(self.track, release.name, reason)
        finally:
            if not has_passed:
                if was_stopped:
                    self.unit.stop()
                restore_units()
                self._undo_open_trial(restart=not was_stopped)
        if was_stopped:
            return TrialFailure(release.name, reason, was_stopped=True)

        try:
            with events.step(f"Check {self.unit.unit.name} again"):
                health.wait_until_healthy(self.prefix.path, self.unit.read_state().pid, self.timeout)
        except ServerFailure as error:
            # The old release fails too, so the new release may not be at fault, and gets another chance.
            updates.clear_rejection(self.track, release.name)
            return TrialFailure(release.name, reason, f"its server {error}")
        return TrialFailure(release.name, reason)

    def _switch_to(self, release_name: str, launch: str | None, *, remember: bool) -> None:
        with self.track.lock_for_writing():
            if isinstance(self.track, InstalledService):
                assert launch
                self.track.switch_to_launch(launch)
            else:
                self.track.switch_to(release_name, remember=remember)

    def _restart_and_check(self, release: InstalledRelease, fallback: str | None) -> str | None:
        """Restart the unit. Return why the release doesn't serve, or None if it does."""
        old_server = health.find_server_process(self.prefix.path, self.unit.read_state().pid)
        old_pids = health.list_family(old_server) if old_server else ()
        memory_before = gpu.read_total_memory()
        with events.step(f"Restart {self.unit.unit.name} on {release.name}, and check it"):
            try:
                self.unit.restart()
            except PublishError as error:
                return error.message.rstrip(".")
            restart = health.RestartMemory(old_pids, memory_before, gpu.read_total_memory())
            state = self.unit.read_state()
            try:
                new_server = health.wait_until_healthy(release.folder, state.pid, self.timeout)
                if release.read_build_manifest().requires.cuda and new_server.wants_gpu:
                    # Other flags or models may well need less memory.
                    is_comparable = fallback != release.name and release.has_profiles_of(fallback)
                    health.require_gpu(
                        new_server.pids, restart, gpu.read_total_memory(), is_comparable=is_comparable
                    )
            except ServerFailure as failure:
                return f"its server {failure}{self._read_cause(failure, state.invocation)}"
        if self.has_other_flags_than(release):
            return f"it was not verified with the flags and models that {self.unit.unit.name} has"
        return None

    def _read_cause(self, failure: ServerFailure, invocation: str) -> str:
        """Return the words to add to a failure from the server's log. A refusal already has the server's words."""
        log = self.unit.read_log(invocation)
        if isinstance(failure, ServerRefusal) or not log.strip():
            return ""
        return f": {diagnosis.diagnose(log).cause.rstrip('.')}"

    def _is_on_trial(self, trial: UpdateTrial) -> bool:
        if isinstance(self.track, InstalledService):
            return self.track.launch == trial.launch
        return self.track.current == self.prefix.release(trial.name).name

    def _undo_open_trial(self, *, restart: bool = True) -> None:
        """Bring back the release before the open trial, if any. The trial stays open while its server runs."""
        trial = updates.read_state(self.track).trial
        if trial and self._is_on_trial(trial):
            self._switch_to(self.prefix.release(trial.fallback).name, trial.fallback_launch, remember=False)
        if restart and self.unit.find_state() and not (trial and self.runs_current_release()):
            try:
                self.unit.restart()
            except PublishError as error:
                if health.find_server_process(self.prefix.path, self.unit.read_state().pid):
                    raise
                events.warn(error.message)
        updates.end_trial(self.track)

    def runs_current_release(self) -> bool:
        """Return whether the unit's process is the one that its next start would give."""
        state = self.unit.find_state()
        pid = state.pid if state else None
        if isinstance(self.track, InstalledService):
            return health.read_variable(pid, installed_service.LAUNCH_VARIABLE) == self.track.launch
        return health.find_server_process(self.prefix.current_link, pid) is not None

    def make_error(self, failure: TrialFailure) -> PublishError:
        """Return the error that says why a release was rolled back, and what serves now."""
        state = self.unit.find_state()
        hint = f"See {self.unit.journal_command}."
        runs_start_script = state is None or state.runs_start_script
        current = self.track.current if runs_start_script else self.prefix.current
        if failure.fallback_failure:
            present_state = (
                f"{current} is back, but {failure.fallback_failure}, so the machine may be at fault."
            )
        elif failure.was_stopped:
            present_state = "The service was not running before, so it is stopped."
        else:
            present_state = f"{current} serves again."
        if updates.read_state(self.track).why_rejected(failure.release):
            hint += " `update` tries that release again only with --retry."
        return PublishError(
            f"{failure.release} is rolled back: {failure.reason}. {present_state}",
            hint,
            id="update-rolled-back",
        )

    def let_prefix_follow(self, *, remember: bool = True) -> None:
        """Move PREFIX/current to the service's release, once all the services of its recipe have that release.

        A prefix that has no current release follows any service.
        """
        current = self.track.current
        prefix_current = self.prefix.current
        if current is None or current == prefix_current:
            return
        release = self.prefix.release(current)
        services = installed_service.list_services_of_recipe(release)
        have_all_moved = all(service.current == current for service in services)
        if prefix_current is None or (have_all_moved and release.has_recipe_of(prefix_current)):
            with self.prefix.lock_for_writing():
                self.prefix.switch_to(current, remember=remember)


def warn_if_default_unit_has_other_flags(release: InstalledRelease) -> None:
    """Warn if a unit of the default name runs PREFIX/current with flags that its release was not verified with."""
    for is_system in (False, True):
        unit = SystemdService(DEFAULT_SERVICE_NAME, is_system)
        ServiceMover(release.prefix, release.prefix, unit, timeout=0).warn_if_unit_has_other_flags(release)
