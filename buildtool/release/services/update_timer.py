"""The settings of the systemd timer that runs `update`."""

import os
import re
import sys
from dataclasses import dataclass
from typing import Self

from buildtool.errors import UsageError
from buildtool.privacy import redaction, vault
from buildtool.release.destinations import FolderDestination
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.publishing import build_locations
from buildtool.system import process

DEFAULT_SCHEDULE = "*-*-* 04:00"
# `update` reads its argument from this variable if the command line lacks it.
UPDATE_FROM_VARIABLE = "BUILDTOOL_UPDATE_FROM"

# These variables say where things are. A unit doesn't inherit them from the shell, so they are written into it.
_COPIED_VARIABLES = (
    "BUILDTOOL_HOME",
    "DOCKER_CONFIG",
    "REGISTRY_AUTH_FILE",
    "GITHUB_API_URL",
    "SSL_CERT_FILE",
)


@dataclass(frozen=True)
class UpdateTimer:
    """Where a timer takes its updates from, where it installs them, and when it runs."""

    location: str  # with any login masked
    prefix: InstallPrefix
    schedule: str  # in the syntax of OnCalendar

    @classmethod
    def from_options(cls, location: str, prefix: InstallPrefix, schedule: str | None) -> Self:
        """Return the timer for --update-from and --schedule. Raises `UsageError` if no timer could use them.

        The location's index is not read, since nothing may be published there yet.
        """
        source = build_locations.open_whole_source(location)
        schedule = schedule or DEFAULT_SCHEDULE
        if not _is_valid_schedule(schedule):
            raise UsageError(
                f"{schedule[:200]!r} is not a schedule.",
                "Write it as systemd's OnCalendar, such as hourly or 'Sun 03:00'.",
                id="schedule-invalid",
            )
        if isinstance(source, FolderDestination):
            location = str(source.path)
        return cls(redaction.mask_url_credentials(location), prefix, schedule)

    @property
    def env(self) -> dict[str, str]:
        """The environment variables that `update` needs, with any login masked."""
        env = {}
        for name in _COPIED_VARIABLES:
            value = os.environ.get(name)
            if not value:
                continue
            if "://" in value:
                env[name] = redaction.mask_url_credentials(value)
            else:
                env[name] = os.path.abspath(os.path.expanduser(value))
        # A location with a login goes into a variable, since `ps` would show it in the command.
        if vault.is_masked(self.location):
            env[UPDATE_FROM_VARIABLE] = self.location
        return env

    def make_command(self, service_name: str, *, is_system: bool) -> list[str]:
        """Return the `update` command that the timer runs for a service."""
        # With -P, a folder named buildtool in the home folder is not taken for the package.
        command = [sys.executable, "-P", "-m", "buildtool", "update"]
        if not vault.is_masked(self.location):
            command.append(self.location)
        command += ["--prefix", str(self.prefix.path), "--service", service_name]
        if is_system:
            command.append("--system")
        return command


def _is_valid_schedule(schedule: str) -> bool:
    """Return whether a schedule is safe to write into a unit, and systemd-analyze doesn't reject it."""
    if not re.fullmatch(r"[\w*][\w*:,./~ +-]{0,199}", schedule, re.ASCII):
        return False
    return process.run_captured(["systemd-analyze", "calendar", schedule]).code != 1
