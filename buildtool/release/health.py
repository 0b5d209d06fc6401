"""Whether a running service generates, and on the GPU. Its address and key are read from its own process."""

import secrets
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from buildtool import gpu, vault
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import apikeys
from buildtool.server.client import Client, Request, ServerFailure, ServerRefusal

_REQUEST = Request("health", "The quick brown fox jumps over the lazy dog, and then", tokens=16)
_LEAST_MIB = 64  # less than a CUDA context takes
_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Serving:
    """A server that has generated."""

    pid: int
    wants_gpu: bool  # by its flags


@dataclass(frozen=True)
class Restart:
    """The cards' memory around a restart."""

    old_pid: int | None
    before: gpu.Memory
    between: gpu.Memory  # once the old server is gone, and before the new one has loaded


class _ServiceClient(Client):
    """For a server on this machine that we did not start."""

    def __init__(self, url: str, key: str, timeout: float) -> None:
        super().__init__(0, key, timeout)
        self._base = url
        # Its certificate is for its public name, and the socket is known to be its own.
        self._session.verify = False


def server_in(folder: Path, main_pid: int | None) -> psutil.Process | None:
    """Return the process of a service that runs a program from under that folder, if any does."""
    if main_pid is None:
        return None
    with suppress(psutil.NoSuchProcess):
        main = psutil.Process(main_pid)
        for each in (main, *main.children(recursive=True)):
            with suppress(psutil.Error):  # it has ended, or is setuid, as nvidia-modprobe is
                if Path(each.exe()).is_relative_to(folder.resolve()):
                    return each
    return None


def check(folder: Path, main_pid: int | None, timeout: float) -> Serving:
    """Wait for a service to load the build in `folder`, and have it generate. Raises `ServerFailure`."""
    from urllib3.exceptions import InsecureRequestWarning

    deadline = time.monotonic() + timeout
    with warnings.catch_warnings(action="ignore", category=InsecureRequestWarning):
        while main_pid and _is_alive(main_pid):
            with suppress(psutil.Error):  # it is ending
                server = server_in(folder, main_pid)
                if server and (serving := _try_server(server, timeout)):
                    return serving
            if time.monotonic() > deadline:
                raise ServerFailure(f"was not ready within {timeout:g} s")
            time.sleep(_POLL_SECONDS)
    raise ServerFailure("ended before it was ready")


def _try_server(server: psutil.Process, timeout: float) -> Serving | None:
    """Have a server generate, and see that it checks its key. Return None if it is not ready yet."""
    flags = _flags(server)
    url = _url(server, flags)
    if url is None:
        return None
    keys = apikeys.all_keys(flags)
    client = _ServiceClient(url, vault.reveal(keys[0]) if keys else "none", timeout)
    if not client.ready():
        return None
    if not client.generate(_REQUEST).generated:
        raise ServerFailure("generated no token")
    if keys:
        # A new build may have stopped reading the variable or the file that holds the key.
        with suppress(ServerRefusal):
            _ServiceClient(url, secrets.token_hex(16), timeout).generate(_REQUEST)
            raise ServerFailure("answered a request with the wrong API key")
    return Serving(server.pid, flags.value("--device") != "none")


def require_gpu(pid: int, restart: Restart, now: gpu.Memory) -> None:
    """Raise `ServerFailure` unless a server holds VRAM, and at least half of what the one before it held.

    A build that has left its layers on the CPU still generates, and still holds a CUDA context.
    """
    if pid in now.by_process or restart.old_pid in restart.before.by_process:
        held, earlier = now.by_process.get(pid, 0), restart.before.by_process.get(restart.old_pid or 0, 0)
    else:  # as under WSL2 and in containers, where the driver doesn't say who holds what
        held = now.used_mib - restart.between.used_mib
        earlier = restart.before.used_mib - restart.between.used_mib
    if held < _LEAST_MIB:
        raise ServerFailure("generated without the GPU")
    if held < earlier / 2:
        raise ServerFailure(f"held only {held:,} MiB of VRAM, where the one before it held {earlier:,}")


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _flags(server: psutil.Process) -> ServerFlags:
    env = {name: value for name, value in server.environ().items() if name.startswith("LLAMA_")}
    return ServerFlags.read(server.cmdline()[1:], env).anchored(Path(server.cwd()))


def _url(server: psutil.Process, flags: ServerFlags) -> str | None:
    """Return the address once the server itself listens, so that no other program can answer in its place."""
    listener = flags.listener()
    for connection in server.net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr:
            host, port = connection.laddr
            if port == listener.port:
                return replace(listener, host=_OF_WILDCARD.get(host, host)).url
    return None
