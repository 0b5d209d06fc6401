"""Starts llama-server on loopback in an empty folder, and stops it. Checks and benchmarks start servers here."""

import os
import secrets
import shlex
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from buildtool.errors import SmokeError
from buildtool.privacy import vault
from buildtool.privacy.redaction import redact
from buildtool.server import environment, flags, tap
from buildtool.server.client import ServerClient, ServerFailure, ServerTimeout
from buildtool.server.tap import TapCapture
from buildtool.state import store
from buildtool.system import diagnosis, process

_IDLE_TIMEOUT_SECONDS = 5
# A server must be seen asleep this often in a row, since one thread can wake another during a poll.
_IDLE_POLLS = 3
# The pause between two questions whether a server is ready doubles from the first of these to the second.
_FIRST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class RunningServer:
    """A running llama-server that is ready for requests."""

    client: ServerClient
    pid: int

    def wait_until_idle(self) -> None:
        """Wait until the server has finished its work after an answer, which is when all its threads sleep."""
        import psutil

        deadline = time.monotonic() + _IDLE_TIMEOUT_SECONDS
        # If the server has ended, the next request shows that.
        with suppress(psutil.Error, OSError):
            children = psutil.Process(self.pid).children(recursive=True)
            pids = [self.pid, *(child.pid for child in children)]
            idle_polls = 0
            while idle_polls < _IDLE_POLLS and time.monotonic() < deadline:
                time.sleep(0.002)
                if all(_is_asleep(pid) for pid in pids):
                    idle_polls += 1
                else:
                    idle_polls = 0


def _is_asleep(pid: int) -> bool:
    """Return whether no thread of a process is running or waiting for the disk."""
    states = []
    for stat_file in Path(f"/proc/{pid}/task").glob("*/stat"):
        # The thread may have ended.
        with suppress(OSError):
            # The state follows the thread's name, which is in parentheses.
            states.append(stat_file.read_bytes().rpartition(b")")[2].split()[0])
    return b"R" not in states and b"D" not in states


@cache
def read_known_flags(binary: Path) -> Mapping[str, flags.KnownFlag]:
    """Return the flags that a binary's `--help` lists. Raise `SmokeError` unless it is a llama-server that starts."""
    if not (os.path.isfile(binary) and os.access(binary, os.X_OK)):
        raise SmokeError(
            f"{binary} is not an executable file.",
            "Give the path of a llama-server.",
            id="server-not-executable",
        )
    with store.scratch_folder("help") as empty_folder:
        env = environment.clean_environment(binary, empty_folder)
        result = process.run_captured([binary, "--help"], env=env, cwd=empty_folder)
    listed_flags = flags.parse_help(result.output)
    # Some trees print their help and then exit as if it were an error.
    has_started = result.ok or (result.code == 1 and "--port" in listed_flags)
    if not has_started:
        ending = process.describe_exit(result.code)
        failure = diagnosis.diagnose(f"{result.output}\n{ending}")
        raise SmokeError(
            f"{binary} doesn't start: it {ending}: {failure.cause}",
            failure.fix or "Check that it is a llama-server built for this machine.",
            id="server-does-not-start",
        )
    if "--port" not in listed_flags:
        raise SmokeError(
            f"{binary} is not a llama-server: it has no --port.",
            "Give the path of a llama-server.",
            id="not-a-llama-server",
        )
    return listed_flags


def read_flags_if_it_starts(binary: Path) -> Mapping[str, flags.KnownFlag]:
    """Return the flags that a binary lists, or none if it doesn't start here, as with a build for a container."""
    try:
        return read_known_flags(binary)
    except SmokeError:
        return {}


@contextmanager
def start_server(
    binary: Path,
    args: Sequence[str],
    env: Mapping[str, str],
    capture: TapCapture | None,
    log: Path,
    timeout: float,
) -> Iterator[RunningServer]:
    """Start a server, yield it once it is ready, and stop it when the block ends.

    With a `capture`, the logits tap is preloaded. `timeout` is the limit in seconds for loading and for each
    request. A failure at the start or in the block raises `ServerFailure`, whose text also says how the
    process ended if it did.
    """
    with spawn_server(binary, args, env, capture, log, timeout) as (child, client):
        try:
            wait_until_ready(client.is_ready, lambda: child.poll() is not None, timeout)
            if capture:
                # The tap starts to record once the file exists.
                capture.path.touch()
            yield RunningServer(client, child.pid)
        except ServerFailure as failure:
            # If the process ends within a second, the failure also says how it ended.
            with suppress(subprocess.TimeoutExpired):
                ending = process.describe_exit(child.wait(1))
                raise type(failure)(f"{failure} and {ending}") from failure
            raise


@contextmanager
def spawn_server(
    binary: Path,
    args: Sequence[str],
    env: Mapping[str, str],
    capture: TapCapture | None,
    log: Path,
    timeout: float,
) -> Iterator[tuple[subprocess.Popen[bytes], ServerClient]]:
    """Start a server, and yield its process and a client at once. The server is stopped when the block ends.

    The arguments are those of `start_server`, which also waits until the server is ready.
    """
    port = _find_free_port()
    command = [str(binary), *args, "--host", "127.0.0.1", "--port", str(port)]
    listed_flags = read_known_flags(binary)
    # The key shuts out other users, and tells this server from any other on the port.
    api_key = secrets.token_hex(16)
    with (
        store.scratch_folder("server") as scratch,
        log.open("ab", buffering=0) as output,
        ExitStack() as stack,
    ):
        empty_folder = scratch / "empty"
        empty_folder.mkdir()
        server_env = environment.clean_environment(binary, empty_folder) | vault.unmask_env(env)
        server_env["LLAMA_API_KEY"] = api_key
        if flags.ignores_variable("--api-key", listed_flags) and "--api-key-file" in listed_flags:
            key_file = scratch / "key"
            key_file.write_text(f"{api_key}\n")
            command += ["--api-key-file", str(key_file)]
        if capture:
            server_env |= _prepare_tap(capture, scratch, env.get("LD_PRELOAD", ""))

        output.write(f"$ {redact(shlex.join(command))}\n".encode(errors="replace"))
        if any(vault.is_masked(value) for value in (*args, *env.values())):
            stack.callback(_hide_secrets_in_log, log)
        command = [vault.unmask(word) for word in command]
        child = stack.enter_context(process.spawn(command, output=output, env=server_env, cwd=empty_folder))
        yield child, ServerClient(port, api_key, timeout)


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
    return port


def _prepare_tap(capture: TapCapture, scratch: Path, other_preloads: str) -> dict[str, str]:
    """Return the variables that preload the tap into a server that runs in a subfolder of `scratch`."""
    # LD_PRELOAD can't hold a path with a space or a colon, and the state folder's path may have either.
    (scratch / "tap.so").symlink_to(tap.compile_tap(capture.layout))
    preloads = f"../tap.so {other_preloads}".strip()
    if capture.beside:
        (scratch / "beside.so").symlink_to(capture.beside)
        preloads += " ../beside.so"
    return {"LD_PRELOAD": preloads} | capture.prepare()


def wait_until_ready(is_ready: Callable[[], bool], has_ended: Callable[[], bool], timeout: float) -> None:
    """Wait until a server answers. Raise `ServerFailure` if it ends first, or takes too long."""
    deadline = time.monotonic() + timeout
    pause_seconds = _FIRST_PAUSE_SECONDS
    while not is_ready():
        if has_ended():
            raise ServerFailure("did not load")
        if time.monotonic() > deadline:
            raise ServerTimeout(f"was not ready within {timeout:g} s")
        time.sleep(pause_seconds)
        pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)


def _hide_secrets_in_log(log: Path) -> None:
    """Rewrite a server's log without the secrets that the server has repeated in it."""
    text = os.fsdecode(log.read_bytes())
    log.write_bytes(os.fsencode(vault.hide_echoed_secrets(text)))
