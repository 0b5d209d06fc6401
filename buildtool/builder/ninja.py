"""Compiles with Ninja, and asks Ninja which files went into a build."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from buildtool import events
from buildtool.builder import cmake
from buildtool.errors import BuildError
from buildtool.state import store
from buildtool.system import diagnosis, process

MEMORY_PER_JOB = 3 * 2**29  # 1.5 GiB, which is about what the largest CUDA files take to compile
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS_FILE = Path("/proc/self/cgroup")
_DEFAULT_CPU_PERIOD_MICROSECONDS = 100_000


def _read_cgroup_limits(*names: str) -> Iterator[list[int]]:
    """Yield the numbers in the named files of this process's control group, and of each group above it.

    A file that says "max" or -1 sets no limit, and is skipped.
    """
    with suppress(OSError):
        folders: set[Path] = set()
        for line in _OWN_CGROUPS_FILE.read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            folders.update([group, *group.parents])
        for folder, name in itertools.product(folders, names):
            # Version 1 of cgroups has a tree for each controller.
            controller, _, file_name = name.rpartition("/")
            with suppress(OSError, ValueError):
                words = (_CGROUP_ROOT / controller / folder / file_name).read_text().split()
                numbers = [int(word) for word in words]
                if numbers and numbers[0] > 0:
                    yield numbers


def usable_memory_bytes() -> int:
    """Return how many bytes of memory are available, within the limits of this process's control groups."""
    import psutil

    limits = [numbers[0] for numbers in _read_cgroup_limits("memory.max", "memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *limits])


def default_job_count() -> int:
    """Return how many compiles to run at once: one for each usable core, as far as memory allows."""
    core_quotas = []
    for numbers in _read_cgroup_limits("cpu.max", "cpu/cpu.cfs_quota_us"):
        period = numbers[1] if len(numbers) > 1 else _DEFAULT_CPU_PERIOD_MICROSECONDS
        core_quotas.append(math.ceil(numbers[0] / period))
    cores = len(os.sched_getaffinity(0))
    jobs_that_fit_memory = usable_memory_bytes() // MEMORY_PER_JOB
    return max(1, min(cores, jobs_that_fit_memory, *core_quotas))


def compile_targets(
    build: Path, targets: Iterable[str], jobs: int, env: Mapping[str, str], log: Path, title: str
) -> None:
    """Run Ninja under a progress bar called `title`. If a compiler is killed, go on with half as many jobs."""
    with events.step(title) as advance:

        def show_progress(line: str) -> None:
            if status := re.match(r"\[(\d+)/(\d+)\] ", line):
                advance(int(status[1]), int(status[2]))

        command: process.CommandLine = [_ninja_path(), "-C", build, *targets]
        while True:
            result = process.run_logged([*command, f"-j{jobs}"], log, env=env, on_line=show_progress)
            if result.ok:
                return
            store.raise_if_disk_full()
            failure = diagnosis.diagnose(result.output)
            if failure.id != "compiler-killed" or jobs == 1:
                hint = "Fix the patch, or pin another commit. What has compiled is kept for the next run."
                raise diagnosis.make_build_error("The build failed", result.output, hint, log)
            jobs //= 2
            events.warn(f"Going on with --jobs {jobs}: {failure.cause}.")


def _ninja_path() -> Path:
    _, ninja_path = cmake.find_cmake_and_ninja()
    return ninja_path


def run_tool(build: Path, *args: str) -> str:
    """Run `ninja -t` with these arguments in a build folder, and return what it prints."""
    result = process.run_captured([_ninja_path(), "-C", build, "-t", *args])
    if not result.ok:
        raise BuildError(
            f"ninja -t {args[0]} failed: {result.output.strip()}",
            f"Delete {build.parent}.",
            id="ninja-tool-failed",
        )
    return result.output


def read_object_dependencies(build: Path) -> dict[str, list[str]]:
    """Return each object file, with every file that its last compile read."""
    dependencies = {}
    for block in run_tool(build, "deps").split("\n\n"):
        heading, _, indented_names = block.strip("\n").partition("\n")
        if ": #deps" in heading:
            object_file = heading.partition(": #deps")[0]
            dependencies[object_file] = indented_names[4:].split("\n    ")
    return dependencies


def list_target_inputs(build: Path, targets: Iterable[str]) -> set[str]:
    """Return the sources, object files and libraries that the targets need, as Ninja names them."""
    return {line.strip("'") for line in run_tool(build, "inputs", *targets).splitlines()}


def list_outputs(build: Path) -> set[str]:
    """Return every file that a rule makes."""
    return {line.rpartition(": ")[0] for line in run_tool(build, "targets", "all").splitlines()}


def list_sources(build: Path) -> list[str]:
    """Return the files that rules name and no rule makes. Headers are not among them."""
    return run_tool(build, "targets", "rule").splitlines()


def find_outputs_made_from(build: Path, source_names: Sequence[str]) -> set[str]:
    """Return the outputs of the rules that name these sources."""
    if not source_names:
        return set()
    return set(re.findall(r"^    (.+)", run_tool(build, "query", *source_names), re.MULTILINE))
