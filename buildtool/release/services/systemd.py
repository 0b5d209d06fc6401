"""Asking systemd about a service, and restarting it."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool.errors import PublishError
from buildtool.release.installing.installed_service import START_SCRIPT
from buildtool.system import process, systemd_units
from buildtool.system.systemd_units import SystemdUnit

_LOG_LINES = 2000


@dataclass(frozen=True)
class SystemdState:
    """What systemd says about a service at one moment."""

    is_stopped: bool  # on purpose, as opposed to running or failed
    pid: int | None  # of the main process
    # A unit of an earlier buildtool, or from a template of the user's, has the server's flags in itself instead.
    runs_start_script: bool
    command: str  # as systemd shows it
    variable_names: tuple[str, ...]  # those that the unit sets
    invocation: str  # the id of its latest start


def is_manager_running(*, is_system: bool) -> bool:
    """Return whether the system, or this user, has a running systemd."""
    if is_system:
        return Path("/run/systemd/system").is_dir()
    return os.path.exists(systemd_units.user_runtime_folder() / "systemd/private")


@dataclass(frozen=True)
class SystemdService:
    """A service of the system's systemd, or of the user's."""

    name: str
    is_system: bool

    @property
    def unit(self) -> SystemdUnit:
        """The service's unit."""
        return SystemdUnit(f"{self.name}.service", self.is_system)

    @property
    def journal_command(self) -> str:
        """The command that shows the service's log, in backquotes for a message."""
        option = "--unit" if self.is_system else "--user-unit"
        return f"`journalctl {option} {self.unit.name}`"

    def find_state(self) -> SystemdState | None:
        """Return the service's present state, or None if no systemd has loaded its unit."""
        if not is_manager_running(is_system=self.is_system):
            return None
        properties = self.unit.read_properties(
            "LoadState", "ActiveState", "MainPID", "ExecStart", "Environment", "InvocationID"
        )
        if properties["LoadState"] != "loaded":
            return None
        return SystemdState(
            is_stopped=properties["ActiveState"] == "inactive",
            # A MainPID of 0 means that there is no process.
            pid=int(properties["MainPID"]) or None,
            runs_start_script=f"/services/{self.name}/current/{START_SCRIPT}" in properties["ExecStart"],
            command=properties["ExecStart"].replace("$$", "$"),
            variable_names=tuple(re.findall(r'(?:^| )"?(\w+)=', properties["Environment"])),
            invocation=properties["InvocationID"],
        )

    def read_state(self) -> SystemdState:
        """Return the service's present state. Raises `PublishError` if systemd has not loaded its unit."""
        state = self.find_state()
        if state is None:
            raise PublishError(
                f"systemd has no usable {self.unit.name}.",
                "Install it with `buildtool deploy --now`, or check --service and --system.",
                id="systemd-unit-not-loaded",
            )
        return state

    def read_log(self, invocation: str) -> str:
        """Return the end of what one start of the service printed, as far as this user may read the journal."""
        options = ["--quiet", "--no-pager", "--output=cat", f"--lines={_LOG_LINES}"]
        result = process.run_captured(["journalctl", *options, f"_SYSTEMD_INVOCATION_ID={invocation}"])
        return result.output if result.ok else ""

    def forget_failures(self) -> None:
        """Reset systemd's limit on starts. This takes the same rights as a restart, and disturbs nothing."""
        self.systemctl("reset-failed", self.unit.name)

    def restart(self) -> None:
        """Restart the service, and return once the old process is gone and the new process is started."""
        # systemd unloads a unit that has ended without a failure, and then refuses to reset it.
        with suppress(PublishError):
            self.forget_failures()
        self.systemctl("restart", self.unit.name)

    def stop(self) -> None:
        """Stop the service, and have it count as stopped on purpose even if it had failed."""
        self.systemctl("stop", self.unit.name)
        with suppress(PublishError):
            self.forget_failures()

    def systemctl(self, *words: str) -> None:
        """Give an order to the service's systemd, through sudo if necessary. Raises `PublishError`."""
        command = ["systemctl", *words]
        hint = f"See {self.journal_command}."
        if not self.is_system:
            command.insert(1, "--user")
        elif os.geteuid() != 0:
            command = ["sudo", "--non-interactive", *command]
            hint += " Run this as root, or install the sudoers file that `buildtool deploy --update-from PLACE` writes."
        result = systemd_units.run_systemd_tool(command)
        if not result.ok:
            output = " ".join(result.output.split())
            raise PublishError(f"`{' '.join(command)}` failed: {output}", hint, id="systemctl-failed")
