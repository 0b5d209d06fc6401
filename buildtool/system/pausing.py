"""`--pause`: stopping the services that fill the card, from the end of a command's building to its own end.

The command line opens `pause_units` around a command. Each workflow calls `stop_units` when it has built what it
needs. Only the first such call does anything, so a chain of workflows pauses once.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from buildtool.errors import UsageError
from buildtool.system import pause_guard, systemd_units
from buildtool.system.systemd_units import SystemdUnit


@dataclass
class _Pause:
    """The pause of the running command."""

    units_to_stop: list[SystemdUnit]
    builds: list[Callable[[], object]] = field(default_factory=list)
    stopped_units: ExitStack = field(default_factory=ExitStack)


# This is None unless the running command takes --pause. Worker threads read it too.
_pause: _Pause | None = None


@contextmanager
def pause_units(names: Sequence[str]) -> Iterator[None]:
    """Let `stop_units` stop these units during the block, and have them started again when it ends.

    Raises `UsageError` at once, before anything is built, for a unit that can't be paused.
    """
    global _pause
    # Runs that pause the same units take their locks in the same order.
    units = sorted(set(map(find_unit, names)), key=lambda unit: unit.name)
    for unit in units:
        pause_guard.require_right_to_pause(unit)
    _pause = _Pause(units)
    try:
        with _pause.stopped_units:
            yield
    finally:
        _pause = None


def build_before_stopping(build: Callable[[], object]) -> None:
    """Have `stop_units` first call `build`, to make what a later step would make while the units are stopped.

    If there is nothing to stop, `build` is never called.
    """
    if _pause and _pause.units_to_stop:
        _pause.builds.append(build)


def stop_units() -> None:
    """Stop the units that --pause names, unless that has been done."""
    if not _pause:
        return
    while _pause.builds:
        _pause.builds.pop()()
    while _pause.units_to_stop:
        _pause.stopped_units.enter_context(pause_guard.keep_stopped(_pause.units_to_stop.pop(0)))


@contextmanager
def restarting(unit: SystemdUnit) -> Iterator[None]:
    """Wait until no run pauses a unit, and keep pauses away while the block restarts and checks it.

    A pause of this command's own ends first.
    """
    if _pause:
        _pause.stopped_units.close()
    with pause_guard.keep_pauses_away(unit):
        yield


def suggest_freeing_card(holder_pids: Sequence[int]) -> str:
    """Return a sentence on how to get the card's memory from the processes that hold it.

    A service is named if it can be told from its process. Under WSL2, for one, the driver names no process.
    """
    own_service = systemd_units.find_service_of_process(os.getpid())
    services = dict.fromkeys(map(systemd_units.find_service_of_process, holder_pids))
    units = [unit for unit in services if unit and unit != own_service]
    if _pause and units:
        options = " ".join(f"--pause {unit.name.removesuffix('.service')}" for unit in units)
        return f"Add `{options}` to stop what fills the card for the length of this run."
    if _pause:
        return "If a service of yours fills the card, `--pause UNIT` stops it for the length of this run."
    if units:
        commands = " and ".join(f"`systemctl {unit.manager_option} stop {unit.name}`" for unit in units)
        return f"To free the card, run {commands}."
    return ""


def find_unit(name: str) -> SystemdUnit:
    """Return the service of this name. If the user and the system both have one, it is the one that runs."""
    if not pause_guard.PLAIN_UNIT_NAME.fullmatch(name):
        raise UsageError(
            f"{name[:200]!r} is not the name of a systemd service.",
            "Write it as systemctl does, such as llama-server.",
            id="pause-unit-invalid",
        )
    unit_name = f"{name.removesuffix('.service')}.service"
    candidates = (SystemdUnit(unit_name, is_system=False), SystemdUnit(unit_name, is_system=True))
    loaded_units = [unit for unit in candidates if unit.is_loaded()]
    if not loaded_units:
        raise UsageError(
            f"Neither your systemd nor the system's has {unit_name}.",
            "`systemctl --user list-units` and `systemctl list-units` show their names.",
            id="pause-unit-unknown",
        )
    unit = next(filter(pause_guard.is_running_or_paused, loaded_units), loaded_units[0])
    if unit == systemd_units.find_service_of_process(os.getpid()):
        raise UsageError(
            f"This command runs in {unit_name}, and would be stopped with it.",
            "Name the service that fills the card.",
            id="pause-own-unit",
        )
    return unit
