"""Finding out whether the server of a user's files runs now, which service runs it, and whether it fills the card."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from buildtool.adopt.present_server import PresentServer
from buildtool.adopt.server_launch import find_server_command
from buildtool.errors import UsageError
from buildtool.recipe.serverflags import ServerFlags
from buildtool.system import gpu, systemd_units
from buildtool.system.systemd_units import SystemdUnit

_SHELLS = ("sh", "bash", "dash", "zsh")
# A desktop takes less VRAM than this.
_LEAST_SERVER_MIB = 2048


@dataclass(frozen=True)
class ServerActivity:
    """What runs now of a user's setup, and so stands in the way of a new server."""

    pid: int | None = None  # of the server, if it was recognised
    taken_port: int | None = None  # the server's port, if any process listens on it
    # The service that consists of this server alone, so that a new service can take its place.
    own_unit: SystemdUnit | None = None
    # The other services that the user named, in their input or with --pause.
    other_units: tuple[SystemdUnit, ...] = ()

    @property
    def is_running(self) -> bool:
        """Whether the server, or something in its place, runs."""
        return self.pid is not None or self.taken_port is not None


def find_activity(present: PresentServer, paused_names: Sequence[str]) -> ServerActivity:
    """Look for a server's process, its port and its service. Nothing is sent to the server."""
    names = list(paused_names)
    if present.unit and present.unit.name:
        names.append(present.unit.name)
    named_units = [
        SystemdUnit(f"{name.removesuffix('.service')}.service", is_system)
        for name in names
        for is_system in (False, True)
    ]
    named_units = [unit for unit in dict.fromkeys(named_units) if unit.is_loaded()]

    port = _read_port(present.flags)
    pid = _find_server_process(present.flags)
    own_unit = None
    if pid:
        possible_units = filter(None, [*named_units, systemd_units.find_service_of_process(pid)])
        own_unit = next((unit for unit in possible_units if _consists_of(unit, pid)), None)
    elif present.unit and present.binary and not _is_listened_on(port):
        # The input's own unit is stopped now, but would take the port again at the next boot.
        input_name = f"{str(present.unit.name).removesuffix('.service')}.service"
        own_unit = next((unit for unit in named_units if unit.name == input_name), None)
    other_units = tuple(unit for unit in named_units if unit != own_unit)
    return ServerActivity(pid, port if _is_listened_on(port) else None, own_unit, other_units)


def _read_port(flags: ServerFlags) -> int | None:
    try:
        return flags.listen_address().port
    except UsageError:
        return None


def _is_listened_on(port: int | None) -> bool:
    with suppress(psutil.Error, OSError):
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr and connection.laddr.port == port:
                return True
    return False


def _find_server_process(flags: ServerFlags) -> int | None:
    """Return the pid of a llama-server that was started with the model and the port of these flags."""

    def identify(server_flags: ServerFlags) -> tuple[str, int | None]:
        model = server_flags.value("--model") or server_flags.value("--hf-repo") or ""
        return os.path.basename(model), _read_port(server_flags)

    for candidate in psutil.process_iter(["cmdline"]):
        command = find_server_command(candidate.info["cmdline"] or [])
        # A process with leading words, such as `docker run`, only starts the server.
        if command and not command.leading_words:
            with suppress(UsageError):
                if identify(ServerFlags.parse(command.args)) == identify(flags):
                    return candidate.pid
    return None


def _consists_of(unit: SystemdUnit, pid: int) -> bool:
    """Return whether a unit's main process is a server, or the shell of a script that started only this server.

    A terminal, cron and llama-swap are services too, and do much besides.
    """
    main_pid = unit.read_properties("MainPID")["MainPID"]
    if main_pid == str(pid):
        return True
    with suppress(psutil.Error, IndexError):
        parent = psutil.Process(pid).parent()
        if parent and main_pid == str(parent.pid):
            servers = [child for child in parent.children() if find_server_command(child.cmdline())]
            return os.path.basename(parent.cmdline()[0]) in _SHELLS and len(servers) == 1
    return False


def fills_card(activity: ServerActivity, server_env: dict[str, str], model_mib: int) -> bool:
    """Return whether a running server leaves too little VRAM for a second one with models of this size."""
    cards = gpu.read_memory_of_visible_cards(server_env)
    if not (cards and activity.is_running):
        return False
    free_mib = sum(card.free_mib for card in cards)
    if server_mib := gpu.read_total_memory().by_process.get(activity.pid or 0):
        return free_mib < server_mib
    # Under WSL2, for one, the driver names no process. A part of the models may be in the host's memory.
    used_mib = sum(card.total_mib for card in cards) - free_mib
    return used_mib >= _LEAST_SERVER_MIB and free_mib < min(used_mib, model_mib)
