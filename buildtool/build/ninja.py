"""Compiling with Ninja, and asking it which files went into a build."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from buildtool import diagnosis, events, process
from buildtool.build import cmake
from buildtool.errors import BuildError

_MEMORY_PER_JOB = 3 * 2**29  # 1.5 GiB; the largest CUDA units take about that


def default_jobs() -> int:
    """One per core that we may use, as far as memory allows."""
    import psutil

    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no cgroup, or "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(1, min(cores, memory // _MEMORY_PER_JOB))


def compile_targets(
    build: Path, targets: Iterable[str], jobs: int, env: Mapping[str, str], log: Path, title: str
) -> None:
    with events.step(title) as advance:

        def on_line(line: str) -> None:
            if status := re.match(r"\[(\d+)/(\d+)\] ", line):
                advance(int(status[1]), int(status[2]))

        command: process.Command = [cmake.programs()[1], "-C", build, f"-j{jobs}", *targets]
        result = process.run_logged(command, log, env=env, on_line=on_line)
        if not result.ok:
            found = diagnosis.diagnose(result.output)
            raise BuildError(
                f"The build failed: {found.cause}",
                found.fix or "Mend the patch or the pin. What has compiled is kept for the next run.",
                log=log,
            )


def _tool(build: Path, *args: str) -> str:
    result = process.capture([cmake.programs()[1], "-C", build, "-t", *args])
    if not result.ok:
        raise BuildError(f"ninja -t {args[0]} failed: {result.output.strip()}", f"Delete {build.parent}.")
    return result.output


def headers(build: Path) -> dict[str, list[str]]:
    """Each object file, with every file that its last compile read."""
    found = {}
    for block in _tool(build, "deps").split("\n\n"):
        head, _, body = block.strip("\n").partition("\n")
        if ": #deps" in head:
            found[head.partition(": #deps")[0]] = body[4:].split("\n    ")
    return found


def inputs(build: Path, targets: Iterable[str]) -> set[str]:
    """Every file that the targets were made from."""
    names = {line.strip("'") for line in _tool(build, "inputs", *targets).splitlines()}
    for output, read in headers(build).items():
        if output in names:
            names.update(read)
    return {os.path.normpath(os.path.join(build, name)) for name in names}
