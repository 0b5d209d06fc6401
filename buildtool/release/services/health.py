"""Checking that a running service gives a real answer, and that it uses the GPU.

The server's address and API key are read from its own process.
"""

import secrets
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from buildtool.privacy import vault
from buildtool.recipe.serverflags import ServerFlags
from buildtool.release.services import unit_flags
from buildtool.server import apikeys, launch, real_answer
from buildtool.server.client import ServerClient, ServerFailure, ServerRefusal
from buildtool.system import gpu

_MIN_VRAM_MIB = 64  # less than a CUDA context takes
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class HealthyServer:
    """A server that has answered."""

    pids: Sequence[int]  # its own, and those of the servers that a router has started
    wants_gpu: bool  # whether its flags let it use a GPU


@dataclass(frozen=True)
class RestartMemory:
    """The use of VRAM around a restart of the service."""

    old_pids: Sequence[int]
    before: gpu.TotalGpuMemoryUse
    # This is measured once the old server is gone, and before the new server has loaded its model.
    between: gpu.TotalGpuMemoryUse


class _ServiceClient(ServerClient):
    """A client for a server on this machine that buildtool did not start."""

    def __init__(self, url: str, key: str, timeout: float) -> None:
        super().__init__(0, key, timeout)
        self._base = url
        # The server's certificate is for its public name, and the socket is known to belong to its process.
        self._session.verify = False


def find_server_process(folder: Path, main_pid: int | None) -> psutil.Process | None:
    """Return the process of a service that runs a program in or below `folder`, or None if there is none."""
    if main_pid is None:
        return None
    with suppress(psutil.NoSuchProcess):
        main_process = psutil.Process(main_pid)
        for service_process in (main_process, *main_process.children(recursive=True)):
            # The process may have ended, or be setuid, as nvidia-modprobe is.
            with suppress(psutil.Error):
                if Path(service_process.exe()).is_relative_to(folder.resolve()):
                    return service_process
    return None


def belongs_to(prefix: Path, main_pid: int) -> bool:
    """Return whether a service runs a program of a prefix, or is still in one of the prefix's start scripts."""
    # The script is looked for first, since it turns into the server.
    with suppress(psutil.Error):
        main_process = psutil.Process(main_pid)
        names_script = any(Path(word).is_relative_to(prefix) for word in main_process.cmdline())
        if names_script and Path(main_process.exe()) == Path("/bin/sh").resolve():
            return True
    return find_server_process(prefix, main_pid) is not None


def list_family(server: psutil.Process) -> list[int]:
    """Return the ids of a server's process and of all its descendants."""
    with suppress(psutil.Error):
        return [server.pid, *(child.pid for child in server.children(recursive=True))]
    return [server.pid]


def read_variable(pid: int | None, name: str) -> str | None:
    """Return an environment variable of a process, or None if it lacks the variable or has ended."""
    with suppress(psutil.Error):
        return psutil.Process(pid).environ().get(name) if pid else None
    return None


def wait_until_healthy(folder: Path, main_pid: int | None, timeout: float) -> HealthyServer:
    """Wait up to `timeout` seconds for a service to load the build in `folder`, and ask it for a real answer.

    Raises `ServerFailure` if the service ends, is not ready in time, or fails the check.
    """
    from urllib3.exceptions import InsecureRequestWarning

    def is_ready() -> bool:
        connection = _connect(folder, main_pid, timeout)
        return connection is not None and connection.client.is_ready()

    with warnings.catch_warnings(action="ignore", category=InsecureRequestWarning):
        launch.wait_until_ready(is_ready, lambda: not (main_pid and _is_alive(main_pid)), timeout)
        connection = _connect(folder, main_pid, timeout)
        if connection is None:
            raise ServerFailure("ended as soon as it was ready")
        real_answer.ask_for_answer(connection.client, connection.flags)
        if apikeys.all_keys(connection.flags):
            # A new build may have stopped reading the variable or the file that holds the key.
            with suppress(ServerRefusal):
                stranger = _ServiceClient(connection.url, secrets.token_hex(16), timeout)
                real_answer.ask_for_answer(stranger, connection.flags)
                raise ServerFailure("answered a request with the wrong API key")
    return HealthyServer(
        list_family(connection.server), wants_gpu=connection.flags.value("--device") != "none"
    )


@dataclass(frozen=True)
class _ServiceConnection:
    """A service's server that listens, with a client that has its key."""

    server: psutil.Process
    flags: ServerFlags
    url: str
    client: ServerClient


def _connect(folder: Path, main_pid: int | None, timeout: float) -> _ServiceConnection | None:
    """Return the way to a service's server, or None while the service runs none that listens."""
    server = find_server_process(folder, main_pid)
    if server is None:
        return None
    try:
        flags = unit_flags.read_running_flags(server, ())
        url = _find_listening_url(server, flags)
    except psutil.Error:
        # The process is ending.
        return None
    if url is None:
        return None
    keys = apikeys.all_keys(flags)
    key = vault.unmask(keys[0]) if keys else "none"
    return _ServiceConnection(server, flags, url, _ServiceClient(url, key, timeout))


def require_gpu(
    pids: Sequence[int], restart: RestartMemory, memory_now: gpu.TotalGpuMemoryUse, *, is_comparable: bool
) -> None:
    """Raise `ServerFailure` unless a server holds VRAM and, if `is_comparable`, half of what the previous one held.

    A build that has left its layers on the CPU still answers, and still holds a CUDA context.
    """
    if set(pids) & set(memory_now.by_process) or set(restart.old_pids) & set(restart.before.by_process):
        new_mib = sum(memory_now.by_process.get(pid, 0) for pid in pids)
        old_mib = sum(restart.before.by_process.get(pid, 0) for pid in restart.old_pids)
    else:
        # Under WSL2 and in containers, the driver doesn't say which process holds the memory.
        new_mib = memory_now.used_mib - restart.between.used_mib
        old_mib = restart.before.used_mib - restart.between.used_mib
    if new_mib < _MIN_VRAM_MIB:
        raise ServerFailure("answered without the GPU")
    if is_comparable and new_mib < old_mib / 2:
        raise ServerFailure(
            f"held only {new_mib:,} MiB of VRAM, where the previous server held {old_mib:,} MiB"
        )


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _find_listening_url(server: psutil.Process, flags: ServerFlags) -> str | None:
    """Return a server's URL, or None until its own process listens, so that no other program can answer."""
    listener = flags.listen_address()
    for connection in server.net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr:
            host, port = connection.laddr
            if port == listener.port:
                return replace(listener, host=_LOOPBACK_OF_WILDCARD.get(host, host)).url
    return None
