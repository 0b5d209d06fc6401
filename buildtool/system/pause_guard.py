"""Keeping a systemd unit stopped for as long as any run needs that, and no longer.

buildtool neither stops nor starts the unit itself, since it could be killed in between. It has systemd run a guard,
which is a transient service that conflicts with the unit:

1. Each run that wants the unit stopped holds a shared lock on the unit's lock folder.
2. The first run starts the guard, and systemd stops the unit for that.
3. The guard waits for an exclusive lock. It gets that once every run has ended, in whatever way, and then starts
   the unit. The guard has a control group of its own, so whatever kills a run doesn't reach it.

Whoever restarts the unit, as `update` does, holds the exclusive lock meanwhile. So neither interrupts the other.
"""

import getpass
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from buildtool import events
from buildtool.errors import UsageError
from buildtool.state import locks
from buildtool.system import process, systemd_units
from buildtool.system.systemd_units import SystemdUnit

_SYSTEM_LOCKS = Path("/run/lock")
_POLL_SECONDS = 0.05
_RESUME_TIMEOUT_SECONDS = 30
# systemd stops the units that these properties name together with a unit, but doesn't start them with it.
DEPENDENT_PROPERTIES = ("RequiredBy", "BoundBy", "ConsistsOf")
# Such a name needs no quoting, for systemd or for sudo.
PLAIN_UNIT_NAME = re.compile(r"\w[\w:.@-]{0,199}", re.ASCII)


@contextmanager
def keep_stopped(unit: SystemdUnit) -> Iterator[None]:
    """Keep a unit stopped for the block. If it was running, it starts again when no run needs it stopped."""
    lock_folder = _make_lock_folder(unit)
    is_guarded = False
    is_last_run = False
    try:
        with (
            locks.shared_folder_lock(lock_folder, f"{unit.name} to finish its restart") as lock,
            # After a kill, the unit waits until this run's servers have left the card.
            process.keep_open_while_children_run(lock.descriptor),
        ):
            try:
                is_guarded = _join_or_start_guard(unit, lock_folder)
                yield
            finally:
                is_last_run = lock.is_only_holder()
    finally:
        if is_guarded and is_last_run:
            _report_resumption(unit)
        elif is_guarded:
            events.note(f"{unit.name} starts again when the other run that pauses it has ended.")


@contextmanager
def keep_pauses_away(unit: SystemdUnit) -> Iterator[None]:
    """Wait until no run pauses a unit and it has been started again, and let no run pause it during the block."""
    if not (unit.is_system or systemd_units.user_runtime_folder().is_dir()):
        # This user has no systemd, which the block will find out.
        yield
        return
    lock_folder = _make_lock_folder(unit)
    has_noted = False
    while True:
        with locks.try_exclusive_folder_lock(lock_folder) as is_locked:
            if is_locked and _guard_state(unit) == "absent":
                yield
                return
        if not has_noted:
            events.note(f"Waiting for another run that pauses or restarts {unit.name}.")
            has_noted = True
        time.sleep(_POLL_SECONDS)


def is_running_or_paused(unit: SystemdUnit) -> bool:
    """Return whether a unit runs, or will run again once its pause has ended."""
    return unit.is_running() or _guard_state(unit) != "absent"


def require_right_to_pause(unit: SystemdUnit) -> None:
    """Raise `UsageError` if sudo would be needed to pause a unit, and doesn't allow that."""
    if not _needs_sudo(unit):
        return
    command = _make_guard_command(unit, _make_lock_folder(unit))
    result = systemd_units.run_systemd_tool(["sudo", "--non-interactive", "--list", *command])
    if not result.ok:
        raise _cannot_pause_error(unit, command, "sudo doesn't allow it")


def _guard_of(unit: SystemdUnit) -> SystemdUnit:
    # With an @ in its name, the guard would be taken for an instance of a template.
    return SystemdUnit(f"buildtool-pause-{unit.name.replace('@', ':')}", unit.is_system)


def _guard_state(unit: SystemdUnit) -> str:
    """Return whether a unit's guard is `absent`, is `waiting` for the runs, or is `changing` between the two."""
    properties = _guard_of(unit).read_properties("ActiveState", "Job")
    if properties["Job"] not in ("", "0") or properties["ActiveState"] in ("activating", "deactivating"):
        return "changing"
    return "waiting" if properties["ActiveState"] == "active" else "absent"


def _make_lock_folder(unit: SystemdUnit) -> Path:
    """Return the folder whose lock stands for a unit. It is the same for every state folder, and for every user."""
    if not unit.is_system:
        parent = systemd_units.user_runtime_folder()
    elif _SYSTEM_LOCKS.is_dir() and _SYSTEM_LOCKS.stat().st_mode & stat.S_IWOTH:
        parent = _SYSTEM_LOCKS
    else:
        parent = Path("/tmp")
    folder = parent / _guard_of(unit).name
    with suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o755)
    return folder


def _join_or_start_guard(unit: SystemdUnit, lock_folder: Path) -> bool:
    """Return whether a guard keeps the unit stopped. One is started if the unit runs. Hold the shared lock."""
    if _settled_guard_state(unit) == "waiting":
        events.note(f"{unit.name} is paused by another run, and stays so until this one has ended too.")
        return True
    if not unit.is_running():
        # Another run may have started a guard just now.
        if _settled_guard_state(unit) == "waiting":
            return True
        events.note(f"{unit.name} is not running, so it is left as it is.")
        return False

    command = _make_guard_command(unit, lock_folder)
    with events.step(f"Stop {unit.name} until this run ends"):
        sudo = ["sudo", "--non-interactive"] if _needs_sudo(unit) else []
        result = systemd_units.run_systemd_tool([*sudo, *command])
        # If two runs start a guard at once, systemd refuses the second.
        if _settled_guard_state(unit) != "waiting":
            raise _cannot_pause_error(unit, command, " ".join(result.output.split()) or "its guard ended")
    return True


def _settled_guard_state(unit: SystemdUnit) -> str:
    """Wait while a unit's guard starts or ends, which systemd's own timeouts limit. Return its state then."""
    while (state := _guard_state(unit)) == "changing":
        time.sleep(_POLL_SECONDS)
    return state


def _make_guard_command(unit: SystemdUnit, lock_folder: Path) -> list[str]:
    """Return the command that starts a unit's guard, and returns once the unit has stopped."""
    systemctl = ["systemctl", unit.manager_option]
    start_again = [*systemctl, "--no-block", "start", unit.name, *_find_running_dependents(unit)]
    properties = {
        "Type": "exec",
        "Conflicts": unit.name,
        "After": unit.name,
        # Several pauses in a row would otherwise use up the unit's limit on starts. A failure here is ignored.
        "ExecStartPre": f"-{' '.join(systemctl)} reset-failed {unit.name}",
        # The unit also starts if the guard itself is killed.
        "ExecStopPost": " ".join(start_again),
    }
    command = ["systemd-run", unit.manager_option, "--quiet", "--collect", f"--unit={_guard_of(unit).name}"]
    command += [f"--property={name}={value}" for name, value in properties.items()]
    # The slash keeps flock from creating a file, should the folder be gone.
    return [*command, "flock", f"{lock_folder}/", *start_again]


def _find_running_dependents(unit: SystemdUnit) -> list[str]:
    """Return the names of the running units that systemd stops together with this one, such as a proxy."""
    names = {unit.name}
    unvisited = [unit]
    while unvisited:
        properties = unvisited.pop().read_properties(*DEPENDENT_PROPERTIES)
        for name in " ".join(properties.values()).split():
            dependent = SystemdUnit(name, unit.is_system)
            if name not in names and PLAIN_UNIT_NAME.fullmatch(name) and dependent.is_running():
                names.add(name)
                unvisited.append(dependent)
    return sorted(names - {unit.name})


def _report_resumption(unit: SystemdUnit) -> None:
    """Wait for the guard to start a unit, and tell the user whether that runs."""
    deadline = time.monotonic() + _RESUME_TIMEOUT_SECONDS
    while _guard_state(unit) != "absent" and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if unit.is_running():
        events.note(f"{unit.name} is started again.")
    else:
        events.warn(f"{unit.name} doesn't run. See `systemctl {unit.manager_option} status {unit.name}`.")


def _needs_sudo(unit: SystemdUnit) -> bool:
    return unit.is_system and os.geteuid() != 0


def _cannot_pause_error(unit: SystemdUnit, guard_command: list[str], reason: str) -> UsageError:
    """Return the error for a guard that can't be started. Its hint has any line that sudoers needs."""
    hint = "Stop the unit yourself, and leave out --pause."
    if _needs_sudo(unit):
        program = shutil.which(guard_command[0], path=os.defpath) or f"/usr/bin/{guard_command[0]}"
        arguments = re.sub(r"[,:=\\]", r"\\\g<0>", " ".join(guard_command[1:]))
        hint = (
            "Allow exactly this pause by adding a line with `sudo visudo /etc/sudoers.d/buildtool-pause`: "
            f'"{getpass.getuser()}" ALL=(root) NOPASSWD: {program} {arguments}'
        )
    return UsageError(f"Can't pause {unit.name}: {reason}.", hint, id="pause-refused")
