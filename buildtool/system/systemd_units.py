"""Naming a systemd unit of the user's or of the system's, asking about it, and finding the unit of a process."""

import os
from dataclasses import dataclass
from pathlib import Path

from buildtool.system import process

# systemd itself gives a service 90 seconds to stop, unless its unit asks for more.
_COMMAND_TIMEOUT_SECONDS = 900
_RUNNING_STATES = ("active", "activating", "reloading")


@dataclass(frozen=True)
class SystemdUnit:
    """A unit, such as llama-server.service, of the system's systemd or of this user's."""

    name: str
    is_system: bool

    @property
    def manager_option(self) -> str:
        """The option of systemctl and systemd-run that chooses this unit's systemd."""
        return "--system" if self.is_system else "--user"

    def read_properties(self, *names: str) -> dict[str, str]:
        """Return some of the unit's properties. Each is an empty string if its systemd can't be reached."""
        options = [self.manager_option, f"--property={','.join(names)}"]
        result = run_systemd_tool(["systemctl", "show", *options, self.name])
        properties = dict.fromkeys(names, "")
        for line in result.output.splitlines():
            name, _, value = line.partition("=")
            if result.ok and name in properties:
                properties[name] = value
        return properties

    def is_loaded(self) -> bool:
        """Return whether systemd knows the unit."""
        return self.read_properties("LoadState")["LoadState"] == "loaded"

    def is_running(self) -> bool:
        """Return whether the unit runs, is starting, or waits to be started."""
        properties = self.read_properties("ActiveState", "Job")
        if properties["ActiveState"] in _RUNNING_STATES:
            return True
        # The only job that a stopped unit can have is its start.
        return properties["ActiveState"] in ("inactive", "failed") and properties["Job"] not in ("", "0")


def user_runtime_folder() -> Path:
    """Return the folder in which this user's systemd listens. Cron and CI runners don't set its variable."""
    return Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")


def run_systemd_tool(command: list[str]) -> process.ProcessResult:
    """Run systemctl or systemd-run, perhaps through sudo, and return its result."""
    env = os.environ | {"XDG_RUNTIME_DIR": str(user_runtime_folder())}
    return process.run_captured(command, env=env, timeout=_COMMAND_TIMEOUT_SECONDS)


def find_service_of_process(pid: int) -> SystemdUnit | None:
    """Return the service that a process belongs to, or None, as for a process of a terminal or a container."""
    try:
        control_groups = Path(f"/proc/{pid}/cgroup").read_text()
    except OSError:
        return None
    return parse_control_groups(control_groups, os.getuid())


def parse_control_groups(control_groups: str, user_id: int) -> SystemdUnit | None:
    """Return the service that a /proc/PID/cgroup names, unless that is a service of another user's systemd."""
    for line in control_groups.splitlines():
        _, controller, path = line.split(":", 2)
        # The unified hierarchy has no controller's name.
        if controller not in ("", "name=systemd"):
            continue
        units = [part for part in path.split("/") if part.endswith((".service", ".scope"))]
        is_system = not (units and units[0].startswith("user@"))
        if not is_system and units.pop(0) != f"user@{user_id}.service":
            return None
        if units and units[0].endswith(".service"):
            return SystemdUnit(units[0], is_system)
    return None
