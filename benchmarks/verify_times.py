"""Time `verify`: the default recipe's whole plan, that of one new patch, and a kernel author's loop.

python benchmarks/verify_times.py --work DIR [--row plan] [--row patch] [--row edit] [--arch 90]

`plan` and `patch` first delete the state folder's stored runs of references, so that both arms run.
`plan` starts with both builds in the store, and `patch` with the unpatched one alone.
`patch` is a harmless clean-up of the KV cache's file, or on a card of the delta net's kernel. It names no model.
`edit` saves a faulty line of Q2_0's dot product in a checkout, and times `verify --quick` up to the word `differs`.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import fault_catalog
from build_times import run_buildtool
from fault_verification import write_recipe

from buildtool.recipe import loading
from buildtool.state import store
from buildtool.targets.project import Project

_FILE = "ggml/src/ggml-cpu/arch/x86/quants.c"
_LAST_LOOP = "        acc0 = q2_0_acc_block_avx2(x + i, y + 2*i, acc0);\n    }\n\n    *s = "
_EDITS = 3
_ROWS = ("plan", "patch", "edit")
# These name realistic faults, whose harmless twins are timed.
_HOST_CLEAN_UP = "cache-row"
_CUDA_CLEAN_UP = "delta-beta"


def whole_plan(arch: str) -> str:
    """Return the time of the default recipe's plan, with nothing stored but its builds and fixtures."""
    options = ["--arch", arch, "--kernels", "models"]
    for words in (["build", "fastfork"], ["plan", "fastfork"]):
        run_buildtool([*words, *options], {})
    return _time_both_arms("fastfork", arch)


def one_new_patch(work: Path, arch: str) -> str:
    """Return the time from a new patch to the verdict of its whole plan, with the patch's compiling."""
    name = _HOST_CLEAN_UP if arch == "cpu" else _CUDA_CLEAN_UP
    (clean_up,) = [fault for fault in fault_catalog.read_faults() if fault.name == name]
    upstream = Project(loading.load_recipe("upstream"))
    sources = upstream.git.read_files(upstream.series.tree, [clean_up.file])
    # A new comment makes a new tree, so that no build of an earlier run is used.
    comment = f"/* {time.time_ns()} */"
    patches = fault_catalog.make_series([clean_up], lambda _fault, edit: f"{comment} {edit.twin}", sources)
    return _time_both_arms(str(write_recipe(work / f"patch-{arch}", patches)), arch)


def _time_both_arms(recipe: str, arch: str) -> str:
    """Build a recipe's reference, forget the reference's runs, and return the time and the verdict of `verify`."""
    project = Project(loading.load_recipe(recipe), arch=(arch,), kernels="models")
    project.build(project.arches[0], 0)
    for stored_run in store.home().glob("references/*.json"):
        stored_run.unlink()
    measured = run_buildtool(["verify", recipe, "--arch", arch, "--kernels", "models"], {})
    answer = measured["answer"]
    return f"{measured['seconds']:.0f} s; {answer['verdict']}: {answer['rows_compared']:,} rows; {answer['reached']}"


def edit_to_verdict(work: Path) -> str:
    """Return the seconds from saving a faulty line to the word `differs`, and how many of them the build took."""
    project = Project(loading.load_recipe("upstream"))
    commit = project.base.commit
    checkout = work / "llama.cpp"
    shutil.rmtree(checkout, ignore_errors=True)
    checkout.mkdir(parents=True)
    fetch = ["fetch", "--depth=1", str(project.git.path), f"refs/pins/{commit}"]
    for words in (["init"], fetch, ["reset", "--hard", "FETCH_HEAD"]):
        subprocess.run(["git", "-C", checkout, *words, "--quiet"], check=True)
    source = (checkout / _FILE).read_text()
    assert source.count(_LAST_LOOP) == 1
    rounds = []
    for _ in range(1 + _EDITS):
        factor = f"1.{time.time_ns() % 10**5:06}f"  # a new line each time, so that no cache has its object
        (checkout / _FILE).write_text(source.replace(_LAST_LOOP, f"{_LAST_LOOP}{factor} * "))
        rounds.append(_time_verify(checkout))
    first, *later = rounds
    total = statistics.median(seconds for seconds, _ in later)
    building = statistics.median(seconds for _, seconds in later)
    return f"{total:.1f} s, of which {building:.1f} s compile and link; {first[0]:.1f} s for the first edit"


def _time_verify(checkout: Path) -> tuple[float, float]:
    """Return the seconds until `verify` says `differs`, and those of its compile step. It is stopped there."""
    command = [
        sys.executable,
        "-m",
        "buildtool",
        "verify",
        "--worktree",
        str(checkout),
        "--arch",
        "cpu",
        "--quick",
        # Without this, a step gets its line only after it has run for some seconds.
        "--verbose",
    ]
    start = time.monotonic()
    compile_start = building = 0.0
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        for line in child.stderr or ():
            now = time.monotonic()
            print(f"{now - start:6.1f} s  {line}", end="", file=sys.stderr)
            if line.startswith("Compile") and not compile_start:
                compile_start = now
            elif compile_start and not building and not line.startswith(" "):
                building = now - compile_start
            if line.startswith("differs:"):
                child.terminate()
                return now - start, building
    sys.exit("verify never said `differs`.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the patch and the checkout")
    parser.add_argument("--row", action="append", choices=_ROWS, help="by default all")
    parser.add_argument("--arch", default="cpu", help="of the rows `plan` and `patch`")
    args = parser.parse_args()
    print("| row | measured |\n| --- | --- |")
    for row in args.row or _ROWS:
        if row == "plan":
            measured = whole_plan(args.arch)
        elif row == "patch":
            measured = one_new_patch(args.work, args.arch)
        else:
            measured = edit_to_verdict(args.work)
        print(f"| {row} | {measured} |", flush=True)


if __name__ == "__main__":
    main()
