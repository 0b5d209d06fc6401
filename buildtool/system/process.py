"""Child processes: started without a shell, logged, and never left behind."""

import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from buildtool.privacy import vault
from buildtool.privacy.redaction import redact

CommandLine = Sequence[str | Path]

_GRACE_SECONDS = 5  # between SIGTERM and SIGKILL
_WATCHER_SCRIPT = "read group || exit; read _; kill -TERM -$group; sleep 2; kill -KILL -$group"
_DEFAULT_TIMEOUT_SECONDS = 120

# The exit codes that a shell and `timeout` give.
_EXIT_CANNOT_START = 127
_EXIT_TIMED_OUT = 124

# The children of `spawn`, from every thread.
_running_children: set[subprocess.Popen[bytes]] = set()
# The file descriptors that each new watcher keeps open.
_watcher_descriptors: set[int] = set()


@dataclass(frozen=True)
class ProcessResult:
    """The exit code and the output of a program that has ended."""

    code: int
    output: str  # standard output and standard error together

    @property
    def ok(self) -> bool:
        """Whether the program exited with code 0."""
        return self.code == 0


@contextmanager
def spawn(
    command: CommandLine,
    *,
    output: IO[bytes] | int,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    watched: bool = True,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a child in its own process group for the length of the block, and stop the group after it.

    If `watched`, the group is stopped even when this process gets SIGKILL.
    """
    with ExitStack() as stack:
        watcher = stack.enter_context(_start_watcher()) if watched else None
        report_pid = None
        if watcher and watcher.stdin:
            # The child reports its own pid, so that there is no moment at which it runs unwatched.
            report_pid = partial(_write_own_pid, watcher.stdin.fileno())
        child = subprocess.Popen(
            [str(part) for part in command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd,
            start_new_session=True,
            preexec_fn=report_pid,
        )
        with child:
            try:
                _running_children.add(child)
                yield child
            finally:
                _running_children.discard(child)
                _stop_process_group(child)
                if watcher:
                    watcher.kill()


def _write_own_pid(descriptor: int) -> None:
    os.write(descriptor, b"%d\n" % os.getpid())


def kill_children() -> None:
    """Kill every child that `spawn` is running, so that the threads which wait for them come to an end."""
    for child in list(_running_children):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)


@contextmanager
def keep_open_while_children_run(descriptor: int) -> Iterator[None]:
    """If this process is killed in the block, keep a descriptor open until the watched children are killed too."""
    _watcher_descriptors.add(descriptor)
    try:
        yield
    finally:
        _watcher_descriptors.discard(descriptor)


def _start_watcher() -> subprocess.Popen[bytes]:
    """Start a shell that reads a process group's id, and kills that group when its input closes.

    The input closes when this process dies, however it dies.
    """
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCHER_SCRIPT],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.defpath},
        cwd="/",
        pass_fds=tuple(_watcher_descriptors),
        start_new_session=True,
    )


def _stop_process_group(child: subprocess.Popen[bytes]) -> None:
    """Ask a child and its descendants to end, and kill what remains of them after the grace period."""
    try:
        if child.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)


def run_captured(
    command: CommandLine,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout: float = _DEFAULT_TIMEOUT_SECONDS,
) -> ProcessResult:
    """Run a short command and return its result. A failure to start or to end in time is a failed result too.

    With more than the default timeout the command is watched, as in `spawn`.
    """
    watched = timeout > _DEFAULT_TIMEOUT_SECONDS
    try:
        with spawn(command, output=subprocess.PIPE, env=env, cwd=cwd, watched=watched) as child:
            output, _ = child.communicate(timeout=timeout)
    except OSError as error:
        return ProcessResult(_EXIT_CANNOT_START, f"{command[0]}: {error.strerror}")
    except subprocess.TimeoutExpired:
        return ProcessResult(_EXIT_TIMED_OUT, f"{command[0]}: no answer in {timeout:g} s")
    return ProcessResult(child.returncode, output.decode(errors="replace"))


def run_logged(
    command: CommandLine,
    log: Path,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], None] | None = None,
) -> ProcessResult:
    """Run a long command and return its result.

    The command and each line of its output are appended to `log` as they come, with secrets hidden.
    """
    lines = []
    with log.open("a", buffering=1, encoding="utf-8") as file:
        command_line = shlex.join(str(part) for part in command)
        file.write(f"$ {redact(command_line)}\n")
        with spawn(command, output=subprocess.PIPE, env=env, cwd=cwd) as child:
            assert child.stdout is not None
            for raw_line in child.stdout:
                line = redact(vault.hide_echoed_secrets(raw_line.decode(errors="replace")))
                file.write(line)
                lines.append(line)
                if on_line:
                    on_line(line)
            child.wait()
    return ProcessResult(child.returncode, "".join(lines))


def describe_exit(code: int) -> str:
    """Return how a program ended, as the rest of a sentence, such as `exited with code 1`."""
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
