"""The settings of the timer that runs `update`."""

import os
import re
import sys
from dataclasses import dataclass
from typing import Self

from buildtool import process, text, vault
from buildtool.errors import UsageError
from buildtool.release import places, published
from buildtool.release.prefix import Prefix

DEFAULT_SCHEDULE = "*-*-* 04:00"
PLACE_VARIABLE = "BUILDTOOL_UPDATE_FROM"  # stands for the argument of `update`
# These say where things are. A unit doesn't get them from the shell.
_CARRIED = ("BUILDTOOL_HOME", "DOCKER_CONFIG", "GITHUB_API_URL", "SSL_CERT_FILE")


@dataclass(frozen=True)
class Timer:
    place: str  # with any secret sealed
    prefix: Prefix
    schedule: str  # as OnCalendar takes it

    @classmethod
    def of(cls, given: str, prefix: Prefix, schedule: str | None) -> Self:
        """Raises `UsageError` for what no timer could use. The place is not read: it may still be empty."""
        place, schedule = published.place(given), schedule or DEFAULT_SCHEDULE
        is_plain = re.fullmatch(r"[\w*][\w*:,./~ +-]{0,199}", schedule, re.ASCII)
        if not is_plain or process.capture(["systemd-analyze", "calendar", schedule]).code == 1:
            raise UsageError(
                f"{schedule[:200]!r} is not a schedule.",
                "Write it as systemd's OnCalendar, such as hourly or 'Sun 03:00'.",
            )
        if isinstance(place, places.Folder):
            given = str(place.path)
        return cls(text.seal_urls(given), prefix, schedule)

    @property
    def env(self) -> dict[str, str]:
        carried = {name: os.environ[name] for name in _CARRIED if os.environ.get(name)}
        env = {
            name: text.seal_urls(value) if "://" in value else _absolute(value)
            for name, value in carried.items()
        }
        if vault.is_sealed(self.place):  # `ps` would show its login in the command.
            env[PLACE_VARIABLE] = self.place
        return env

    def command(self, service: str, *, is_system: bool) -> list[str]:
        # With -P, a folder named buildtool in the home folder is not taken for the package.
        words = [sys.executable, "-P", "-m", "buildtool", "update"]
        if not vault.is_sealed(self.place):
            words.append(self.place)
        words += ["--prefix", str(self.prefix.path), "--service", service]
        return [*words, "--system"] if is_system else words


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
