"""Tracing where the card's time goes in one request of hybrid_speed.py, by means of kernel_times.c."""

import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from seeded_conversations import Timing

COPY_PREFIX = "copy_"  # kernel_times.c gives copies of memory a name that begins so


@dataclass(frozen=True)
class Trace:
    """The GPU's time for one unit of work. Time in which kernels or copies overlap counts for the earlier one."""

    kernel_ms: dict[str, float]
    launches: float
    wall_ms: float


def compile_tracer(cupti: Path, work: Path) -> Path:
    """Compile kernel_times.c and return the library. Exit if the folder `cupti` has no CUPTI."""
    if not (cupti / "include/cupti.h").exists():
        sys.exit(f"{cupti} has no include/cupti.h. Name the toolkit's folder, or its extras/CUPTI.")
    library = work / "kernel_times.so"
    source = Path(__file__).with_name("kernel_times.c")
    includes = [f"-I{folder}/include" for folder in (cupti, cupti.parent.parent)]
    linking = [f"-L{cupti}/lib64", f"-Wl,-rpath,{cupti}/lib64", "-lcupti", "-pthread"]
    subprocess.run(["cc", "-shared", "-fPIC", *includes, source, "-o", library, *linking], check=True)
    return library


def trace_request(request: Callable[[], Timing], folder: Path) -> Trace:
    """Run one more request with every kernel recorded."""
    (folder / "record").touch()
    time.sleep(1)
    traced = request()
    (folder / "record").unlink()
    deadline = time.monotonic() + 60
    while not (folder / "kernels").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    lines = (folder / "kernels").read_text().splitlines()
    (folder / "kernels").rename(folder / f"kernels-{time.time_ns()}")

    kernels = sorted((int(start), int(end), name) for start, end, name in map(str.split, lines))
    busy_until = kernels[-1][1] - round(traced.ms * 1e6)
    timed = [kernel for kernel in kernels if kernel[0] >= busy_until]
    nanoseconds: Counter[str] = Counter()
    for start, end, name in timed:
        nanoseconds[function_name(name)] += max(0, end - max(start, busy_until))
        busy_until = max(busy_until, end)
    per_unit = {name: total / 1e6 / traced.work for name, total in nanoseconds.most_common()}
    launches = sum(not name.startswith(COPY_PREFIX) for _, _, name in timed)
    return Trace(per_unit, launches / traced.work, traced.ms / traced.work)


def function_name(mangled: str) -> str:
    """A kernel's name without its template arguments."""
    if prefix := re.match(r"_Z(\d+)", mangled):
        return mangled[prefix.end() :][: int(prefix[1])]
    return mangled
