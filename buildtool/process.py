"""Child processes: started without a shell, logged, and never left behind."""

import ctypes
import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from buildtool.text import redact

Command = Sequence[str | Path]

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 5
_prctl = ctypes.CDLL(None).prctl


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
    orphan_signal: signal.Signals = signal.SIGTERM,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a child in its own process group for the length of the block.

    The kernel sends it `orphan_signal` if this process is killed outright.
    """
    child = subprocess.Popen(
        [str(part) for part in command],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        env=env,
        cwd=cwd,
        start_new_session=True,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, int(orphan_signal)),
    )
    with child:
        try:
            yield child
        finally:
            _stop(child)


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
    command: Command, *, env: Mapping[str, str] | None = None, cwd: Path | None = None, timeout: float = 120
) -> Result:
    """Run a short command. One that can't start or doesn't end is a failed result."""
    try:
        with spawn(command, output=subprocess.PIPE, env=env, cwd=cwd) as child:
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
                line = redact(raw.decode(errors="replace"))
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
