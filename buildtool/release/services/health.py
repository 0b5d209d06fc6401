"""Checking that a running service generates tokens, and that it uses the GPU.

The server's address and API key are read from its own process.
"""

import secrets
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from buildtool.privacy import vault
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import apikeys
from buildtool.server.client import GenerationRequest, ServerClient, ServerFailure, ServerRefusal
from buildtool.system import gpu

_HEALTH_REQUEST = GenerationRequest(
    "health", "The quick brown fox jumps over the lazy dog, and then", tokens=16
)
_MIN_VRAM_MIB = 64  # less than a CUDA context takes
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class HealthyServer:
    """A server that has generated tokens."""

    pid: int
    wants_gpu: bool  # whether its flags let it use a GPU


@dataclass(frozen=True)
class RestartMemory:
    """The use of VRAM around a restart of the service."""

    old_pid: int | None
    before: gpu.TotalGpuMemoryUse
    between: (
        gpu.TotalGpuMemoryUse
    )  # once the old server is gone, and before the new server has loaded its model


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


def wait_until_healthy(folder: Path, main_pid: int | None, timeout: float) -> HealthyServer:
    """Wait up to `timeout` seconds for a service to load the build in `folder`, and have it generate tokens.

    Raises `ServerFailure` if the service ends, is not ready in time, or fails the check.
    """
    from urllib3.exceptions import InsecureRequestWarning

    deadline = time.monotonic() + timeout
    with warnings.catch_warnings(action="ignore", category=InsecureRequestWarning):
        while main_pid and _is_alive(main_pid):
            # A process that is ending raises psutil's errors.
            with suppress(psutil.Error):
                server = find_server_process(folder, main_pid)
                healthy_server = _check_if_ready(server, timeout) if server else None
                if healthy_server:
                    return healthy_server
            if time.monotonic() > deadline:
                raise ServerFailure(f"was not ready within {timeout:g} s")
            time.sleep(_POLL_SECONDS)
    raise ServerFailure("ended before it was ready")


def _check_if_ready(server: psutil.Process, timeout: float) -> HealthyServer | None:
    """Have a server generate, and check that it refuses a wrong API key. Return None if it is not ready yet."""
    flags = _read_flags(server)
    url = _find_listening_url(server, flags)
    if url is None:
        return None
    keys = apikeys.all_keys(flags)
    key = vault.unmask(keys[0]) if keys else "none"
    client = _ServiceClient(url, key, timeout)
    if not client.is_ready():
        return None
    if not client.generate(_HEALTH_REQUEST).generated:
        raise ServerFailure("generated no token")
    if keys:
        # A new build may have stopped reading the variable or the file that holds the key.
        with suppress(ServerRefusal):
            _ServiceClient(url, secrets.token_hex(16), timeout).generate(_HEALTH_REQUEST)
            raise ServerFailure("answered a request with the wrong API key")
    return HealthyServer(server.pid, wants_gpu=flags.value("--device") != "none")


def require_gpu(pid: int, restart: RestartMemory, memory_now: gpu.TotalGpuMemoryUse) -> None:
    """Raise `ServerFailure` unless a server holds VRAM, and at least half as much as the previous server held.

    A build that has left its layers on the CPU still generates, and still holds a CUDA context.
    """
    if pid in memory_now.by_process or restart.old_pid in restart.before.by_process:
        new_mib = memory_now.by_process.get(pid, 0)
        old_mib = restart.before.by_process.get(restart.old_pid or 0, 0)
    else:
        # Under WSL2 and in containers, the driver doesn't say which process holds the memory.
        new_mib = memory_now.used_mib - restart.between.used_mib
        old_mib = restart.before.used_mib - restart.between.used_mib
    if new_mib < _MIN_VRAM_MIB:
        raise ServerFailure("generated without the GPU")
    if new_mib < old_mib / 2:
        raise ServerFailure(
            f"held only {new_mib:,} MiB of VRAM, where the previous server held {old_mib:,} MiB"
        )


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _read_flags(server: psutil.Process) -> ServerFlags:
    """Return the settings of a running server, with relative paths resolved in its working folder."""
    env = {name: value for name, value in server.environ().items() if name.startswith("LLAMA_")}
    return ServerFlags.parse(server.cmdline()[1:], env).with_absolute_paths(Path(server.cwd()))


def _find_listening_url(server: psutil.Process, flags: ServerFlags) -> str | None:
    """Return a server's URL, or None until its own process listens, so that no other program can answer."""
    listener = flags.listen_address()
    for connection in server.net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr:
            host, port = connection.laddr
            if port == listener.port:
                return replace(listener, host=_LOOPBACK_OF_WILDCARD.get(host, host)).url
    return None
