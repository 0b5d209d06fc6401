"""Child processes: started without a shell, logged, and never left behind."""

import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from buildtool.privacy import vault
from buildtool.privacy.redaction import redact

CommandLine = Sequence[str | Path]

_GRACE_SECONDS = 5  # between SIGTERM and SIGKILL
# If this process dies before it has sent the group's id, the watcher looks for the process whose standard input
# is the pipe that the watcher has as its standard output.
_WATCHER_SCRIPT = """\
if read -r leader; then
  targets=-$leader
  read -r _
else
  for process in /proc/[0-9]*; do
    [ "$process/fd/0" -ef /proc/$$/fd/1 ] && targets="$targets -${process#/proc/}"
  done
fi
[ "$targets" ] || exit
kill -TERM $targets
sleep 2
kill -KILL $targets
"""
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
        child_input = subprocess.DEVNULL
        watcher = None
        if watched:
            child_input = stack.enter_context(_open_empty_pipe())
            watcher = stack.enter_context(_start_watcher(child_input))
        # A `preexec_fn` would make Python copy this whole process for each child, which is slow.
        child = subprocess.Popen(
            [str(part) for part in command],
            stdin=child_input,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
        with child:
            try:
                _running_children.add(child)
                if watcher and watcher.stdin:
                    os.write(watcher.stdin.fileno(), b"%d\n" % child.pid)
                yield child
            finally:
                _running_children.discard(child)
                _stop_process_group(child)
                if watcher:
                    watcher.kill()


@contextmanager
def _open_empty_pipe() -> Iterator[int]:
    """Yield a descriptor that reads like /dev/null, and that can be told from every other open file."""
    reading_end, writing_end = os.pipe()
    os.close(writing_end)
    try:
        yield reading_end
    finally:
        os.close(reading_end)


def kill_children() -> None:
    """Kill every child that `spawn` is running, so that the threads which wait for them come to an end."""
    for child in list(_running_children):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)


@contextmanager
def threads_for_children(count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool of threads in which to run children. A signal ends the block at once, without their results."""
    with ThreadPoolExecutor(count) as pool:
        try:
            yield pool
        except BaseException as error:
            is_signal = not isinstance(error, Exception)
            if is_signal:
                pool.shutdown(wait=False, cancel_futures=True)
                kill_children()
            raise


@contextmanager
def keep_open_while_children_run(descriptor: int) -> Iterator[None]:
    """If this process is killed in the block, keep a descriptor open until the watched children are killed too."""
    _watcher_descriptors.add(descriptor)
    try:
        yield
    finally:
        _watcher_descriptors.discard(descriptor)


def _start_watcher(child_input: int) -> subprocess.Popen[bytes]:
    """Start a shell that reads a process group's id, and kills that group when its input closes.

    The input closes when this process dies, however it dies. `child_input` is the standard input that the
    group's leader will get, by which the shell finds it if the id never comes.
    """
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCHER_SCRIPT],
        stdin=subprocess.PIPE,
        stdout=child_input,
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
