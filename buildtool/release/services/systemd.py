"""Asking systemd about a service, and restarting it."""

import os
from contextlib import suppress
from dataclasses import dataclass

from buildtool.errors import PublishError
from buildtool.system import process

# systemd itself gives a service 90 seconds to stop.
_SYSTEMCTL_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class SystemdState:
    """What systemd says about a service at one moment."""

    is_stopped: bool  # on purpose, as opposed to running or failed
    pid: int | None  # of the main process


@dataclass(frozen=True)
class SystemdService:
    """A service of the system's systemd, or of the user's."""

    name: str
    is_system: bool

    @property
    def unit(self) -> str:
        """The name of the service's unit."""
        return f"{self.name}.service"

    @property
    def journal_command(self) -> str:
        """The command that shows the service's log, in backquotes for a message."""
        option = "--unit" if self.is_system else "--user-unit"
        return f"`journalctl {option} {self.unit}`"

    def read_state(self) -> SystemdState:
        """Return the service's present state. Raises `PublishError` if systemd has not loaded its unit."""
        output = self._systemctl("show", "--property=LoadState,ActiveState,MainPID")
        properties = {}
        for line in output.splitlines():
            key, _, value = line.partition("=")
            properties[key] = value
        if properties.get("LoadState") != "loaded":
            raise PublishError(
                f"systemd has no usable {self.unit}.",
                "Install the unit that `buildtool deploy` writes, or check --service and --system.",
                id="systemd-unit-not-loaded",
            )
        # A MainPID of 0 means that there is no process.
        return SystemdState(
            is_stopped=properties["ActiveState"] == "inactive", pid=int(properties["MainPID"]) or None
        )

    def forget_failures(self) -> None:
        """Reset systemd's limit on starts. This takes the same rights as a restart, and disturbs nothing."""
        self._systemctl("reset-failed")

    def restart(self) -> None:
        """Restart the service, and return once the old process is gone and the new process is started."""
        # systemd unloads a unit that has ended without a failure, and then refuses to reset it.
        with suppress(PublishError):
            self.forget_failures()
        self._systemctl("restart")

    def _systemctl(self, verb: str, *options: str) -> str:
        """Run systemctl on the unit, through sudo if necessary, and return its output. Raises `PublishError`."""
        command = ["systemctl", verb, *options, self.unit]
        hint = f"See {self.journal_command}."
        if not self.is_system:
            command.insert(1, "--user")
        elif verb != "show" and os.geteuid() != 0:
            command = ["sudo", "--non-interactive", *command]
            hint += " Is the sudoers file that `buildtool deploy` writes installed?"
        result = process.run_captured(command, timeout=_SYSTEMCTL_TIMEOUT_SECONDS)
        if not result.ok:
            output = " ".join(result.output.split())
            raise PublishError(f"`{' '.join(command)}` failed: {output}", hint, id="systemctl-failed")
        return result.output
