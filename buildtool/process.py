"""Child processes: started without a shell, logged, and never left behind."""

import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from buildtool import vault
from buildtool.text import redact

Command = Sequence[str | Path]

_GRACE_SECONDS = 5
_WATCH = "read group || exit; read _; kill -TERM -$group; sleep 2; kill -KILL -$group"
_SHORT_SECONDS = 120

_running: set[subprocess.Popen[bytes]] = set()  # the children of `spawn`, from every thread


@dataclass(frozen=True)
class Result:
    code: int
    output: str  # standard output and standard error together

    @property
    def ok(self) -> bool:
        return self.code == 0


@contextmanager
def spawn(
    command: Command,
    *,
    output: IO[bytes] | int,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    watched: bool = True,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a child in its own process group for the length of the block.

    If `watched`, the group ends even when this process is killed outright.
    """
    with ExitStack() as stack:
        watcher = stack.enter_context(_watcher()) if watched else None
        line = watcher.stdin.fileno() if watcher and watcher.stdin else None
        child = subprocess.Popen(
            [str(part) for part in command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd,
            start_new_session=True,
            # The child names itself, so that there is no moment at which it runs unwatched.
            preexec_fn=None if line is None else lambda: os.write(line, b"%d\n" % os.getpid()),
        )
        with child:
            try:
                _running.add(child)
                yield child
            finally:
                _running.discard(child)
                _stop(child)
                if watcher:
                    watcher.kill()


def kill_children() -> None:
    """Kill every child that `spawn` is running, so that the threads which wait for them come to an end."""
    for child in list(_running):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)


def _watcher() -> subprocess.Popen[bytes]:
    """A process that is told a group, and ends that group when its input closes, as it does if we die."""
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCH],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.defpath},
        cwd="/",
        start_new_session=True,
    )


def _stop(child: subprocess.Popen[bytes]) -> None:
    try:
        if child.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)


def capture(
    command: Command,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout: float = _SHORT_SECONDS,
) -> Result:
    """Run a short command. One that can't start or doesn't end is a failed result.

    With more than the default timeout it is watched, as in `spawn`.
    """
    try:
        with spawn(
            command, output=subprocess.PIPE, env=env, cwd=cwd, watched=timeout > _SHORT_SECONDS
        ) as child:
            output, _ = child.communicate(timeout=timeout)
    except OSError as error:
        return Result(127, f"{command[0]}: {error.strerror}")
    except subprocess.TimeoutExpired:
        return Result(124, f"{command[0]}: no answer in {timeout:g} s")
    return Result(child.returncode, output.decode(errors="replace"))


def run_logged(
    command: Command,
    log: Path,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], None] | None = None,
) -> Result:
    """Run a long command, appending it and its output to `log` as they come."""
    lines = []
    with log.open("a", buffering=1, encoding="utf-8") as file:
        file.write(f"$ {redact(shlex.join(str(part) for part in command))}\n")
        with spawn(command, output=subprocess.PIPE, env=env, cwd=cwd) as child:
            assert child.stdout is not None
            for raw in child.stdout:
                line = redact(vault.without_echoes(raw.decode(errors="replace")))
                file.write(line)
                lines.append(line)
                if on_line:
                    on_line(line)
            child.wait()
    return Result(child.returncode, "".join(lines))


def describe_exit(code: int) -> str:
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
