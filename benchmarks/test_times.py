"""Time each tier of the tests, and a cold .ci/run, on two cores.

python benchmarks/test_times.py [--row unit] [--row tests] [--row services] [--row e2e] [--row slow] [--row ci]

The rows but `ci` time `./run ROW` in this checkout; `e2e` and `slow` use the builds that earlier runs have left.
`ci` runs in a new clone of HEAD with an empty cache folder, so it installs its tools and compiles llama.cpp.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

_CHECKOUT = Path(__file__).resolve().parent.parent
_ROWS = ("unit", "tests", "services", "e2e", "slow", "ci")
_PYTEST_SUMMARY = re.compile(r"=+ \d+ \w+.* in [\d.]+s")
_OUTCOME = re.compile(r"(\d+) (passed|failed|skipped|error)")


def children_cpu_seconds() -> float:
    """Return the CPU time of all child processes that have ended, with that of the children they waited for."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_command(command: list[str], env: Mapping[str, str]) -> tuple[int, str]:
    """Run a command, and return its exit code and the table's cells for its tests, time and CPU time."""
    outcomes: Counter[str] = Counter()
    start, cpu_start = time.monotonic(), children_cpu_seconds()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout or ():
            print(line, end="", file=sys.stderr)
            if _PYTEST_SUMMARY.match(line):
                outcomes.update({outcome: int(count) for count, outcome in _OUTCOME.findall(line)})
    seconds, cpu_seconds = time.monotonic() - start, children_cpu_seconds() - cpu_start
    tests = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
    return child.returncode, f"{tests} | {seconds:,.0f} s | {cpu_seconds:,.0f} s"


def time_tier(name: str) -> tuple[int, str]:
    """Time `./run NAME`, without the setting up of .venv."""
    script = str(_CHECKOUT / "run")
    subprocess.run([script, "--version"], check=True, stdout=subprocess.DEVNULL)
    return time_command([script, name], os.environ)


def time_cold_ci() -> tuple[int, str]:
    """Time .ci/run with nothing kept from an earlier run but the system's packages."""
    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder, "clone")
        subprocess.run(["git", "clone", "--quiet", _CHECKOUT, clone], check=True)
        env = os.environ | {"XDG_CACHE_HOME": f"{folder}/cache", "BUILDTOOL_E2E_HOME": f"{folder}/e2e"}
        return time_command([str(clone / ".ci/run")], env)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--row", action="append", choices=_ROWS, help="by default unit, tests and services")
    parser.add_argument("--cores", type=int, default=2, help="how many to use; by default 2")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    os.environ["PYTEST_XDIST_AUTO_NUM_WORKERS"] = str(len(os.sched_getaffinity(0)))
    print("| row | tests | time | CPU time |\n| --- | --- | --- | --- |")
    failed_rows = []
    for row in args.row or ("unit", "tests", "services"):
        exit_code, cells = time_cold_ci() if row == "ci" else time_tier(row)
        print(f"| {row} | {cells} |", flush=True)
        if exit_code:
            failed_rows.append(row)
    if failed_rows:
        sys.exit(f"These rows failed, so their times don't count: {', '.join(failed_rows)}.")


if __name__ == "__main__":
    main()
