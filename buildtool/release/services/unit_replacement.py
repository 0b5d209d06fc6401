"""Putting a new service in the place of a unit of the user's own, for `deploy --now --replace`.

The user's unit is stopped and disabled. Its file is left as it is, so that they can go back to it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from buildtool import events
from buildtool.errors import UsageError
from buildtool.release.services.systemd import SystemdService
from buildtool.system import pause_guard, pausing
from buildtool.system.systemd_units import SystemdUnit


def why_cannot_replace(unit: SystemdUnit) -> str | None:
    """Return a clause on why a unit can't be stopped for good and brought back on a failure, or None if it can."""
    if unit.is_system and os.geteuid() != 0:
        return "only root can stop and disable it"
    properties = unit.read_properties("UnitFileState", *pause_guard.DEPENDENT_PROPERTIES)
    if properties.pop("UnitFileState") in ("transient", "generated"):
        return "it has no unit file of its own"
    # A target that requires the unit only starts it at boot, which ends when the unit is disabled.
    dependents = [name for name in " ".join(properties.values()).split() if not name.endswith(".target")]
    if dependents:
        return f"{dependents[0]} would stop with it"
    return None


def require_replaceable(unit: SystemdUnit, service_name: str) -> None:
    """Raise `UsageError` unless the service of this name can take the place of a unit."""
    if unit.name == f"{service_name}.service":
        raise UsageError(
            f"The new service can't have the name of {unit.name}, which it replaces.",
            "Give it another with --name.",
            id="replace-same-name",
        )
    if reason := why_cannot_replace(unit):
        raise UsageError(
            f"{unit.name} can't be replaced, since {reason}.",
            "Stop and disable it yourself, and leave out --replace.",
            id="replace-refused",
        )


@contextmanager
def making_way(unit: SystemdUnit | None) -> Iterator[None]:
    """Stop a unit before the block starts its successor. If the block fails, a unit that ran is started again."""
    if unit is None:
        yield
        return
    service = _as_service(unit)
    with pausing.restarting(unit):
        was_running = unit.is_running()
        try:
            service.stop()
            yield
        except BaseException:
            if was_running:
                service.restart()
                events.note(f"{unit.name} is started again.")
            raise


def retire(unit: SystemdUnit, successor: SystemdUnit) -> None:
    """Keep a replaced unit from starting at the next boot, and tell the user how to go back to it."""
    unit_file = os.path.realpath(unit.read_properties("FragmentPath")["FragmentPath"])
    service = _as_service(unit)
    service.systemctl("disable", unit.name)
    # `disable` also deletes the link to a file that is kept elsewhere. For any other file, `link` does nothing.
    service.systemctl("link", unit_file)
    service.systemctl("daemon-reload")
    events.note(
        f"{unit.name} is stopped and disabled. To go back, run `systemctl {successor.manager_option} disable --now "
        f"{successor.name} && systemctl {unit.manager_option} enable --now {unit.name}`."
    )


def _as_service(unit: SystemdUnit) -> SystemdService:
    return SystemdService(unit.name.removesuffix(".service"), unit.is_system)
