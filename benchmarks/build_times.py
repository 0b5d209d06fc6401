"""Time buildtool beside plain CMake and Ninja, with the same compilers, targets, arch and jobs.

    python benchmarks/build_times.py --work DIR --arch 90 [ROW ...]

Results add up in DIR/results.json, so rows can be run one at a time. A row first runs those that
it builds on, if they are missing. The source and any toolkit are fetched before the clock starts.
"""

import argparse
import compileall
import difflib
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import buildtool
from buildtool.builder import cmake, cmake_options, compilers, ninja
from buildtool.changes import cubins
from buildtool.recipe import loading
from buildtool.state import store
from buildtool.system import process
from buildtool.targets.project import Project

Figures = dict[str, Any]
REPEATS = 3
# Run in a small process of its own, since a child's peak memory starts at its parent's.
_MEASURE = (
    "import os, sys, time; start = time.monotonic();"
    "_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0);"
    "print(time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss); sys.exit(status != 0)"
)


def run_buildtool(words: list[str], env: dict[str, str]) -> Figures:
    """The wall and processor time, the peak memory and the JSON answer of one command."""
    # As pip does. Under PYTHONDONTWRITEBYTECODE a clone would compile its own source on every run.
    compileall.compile_dir(buildtool.__path__[0], quiet=2)
    command = [sys.executable, "-Sc", _MEASURE, sys.executable, "-m", "buildtool", "--json", *words]
    output = subprocess.run(
        command, env=os.environ | env, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    answer, _, measured = output.rstrip().rpartition("\n")
    seconds, cpu_seconds, kib = map(float, measured.split())
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "mib": kib / 1024, "answer": json.loads(answer)}


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.work = args, Path(args.work).resolve()
        self.work.mkdir(parents=True, exist_ok=True)
        self.results: dict[str, Figures] = store.read_json(self.work / "results.json") or {}
        self.project = Project(loading.load_recipe(args.recipe), arch=(args.arch,), kernels="all")
        self.job = self.project.make_job(self.project.series.first_patches(0), self.project.arches[0])

    def row(self, name: str, *, again: bool = False) -> Figures:
        if again or name not in self.results:
            self.results[name] = ROWS[name](self)
            store.write_json(self.work / "results.json", self.results)
            print(f"{name}: {self.results[name]}", file=sys.stderr)
        return self.results[name]

    def recipe(self, patches: list[Path]) -> Path:
        source = {"repo": str(self.project.git.path), "commit": self.job.commit}
        keys = {"extends": str(self.project.file.path), "source": source, "patches": list(map(str, patches))}
        (self.work / "timed.yaml").write_text(json.dumps(keys))
        return self.work / "timed.yaml"

    def buildtool(self, home: str, *words: object, remote: str | None = None) -> Figures:
        (self.work / "config.yaml").write_text(
            json.dumps({"cache": {"engine": self.args.engine, "remote": remote}})
        )
        env = {
            "BUILDTOOL_HOME": str(self.work / home),
            "BUILDTOOL_CONFIG": str(self.work / "config.yaml"),
        }
        if kit := self.job.toolchain.cuda:
            env["CUDA_HOME"] = str(kit.root)
        return run_buildtool(list(map(str, words)), env)

    def build(self, home: str, patches: list[Path], *words: str, remote: str | None = None) -> Figures:
        chosen = ("--arch", self.args.arch) if "--arch" not in words else ()
        ran = self.buildtool(
            home, "build", self.recipe(patches), "-j", self.args.jobs, *chosen, *words, remote=remote
        )
        built = ran.pop("answer")["builds"][0]
        return ran | {"cached": built["cached"], "cache": built["cache"]}

    def cold(self, kernels: str, remote: str | None = None) -> Figures:
        """The reference in an empty state folder, then the patched build."""
        shutil.rmtree(self.work / kernels, ignore_errors=True)
        self.buildtool(kernels, "patch", "check", self.recipe([]))
        reference = self.build(kernels, [], "--kernels", kernels, remote=remote)
        patched = self.build(kernels, list(self.project.recipe.patches), "--kernels", kernels, remote=remote)
        return reference | {"patched_seconds": patched["seconds"]}

    def plain_ninja(self) -> float:
        return timed(
            cmake.find_cmake_and_ninja()[1],
            "-C",
            self.work / "plain/build",
            f"-j{self.args.jobs}",
            *self.job.programs,
        )

    @contextmanager
    def redis(self) -> Iterator[str | None]:
        """A Redis on loopback that keeps its content in the work folder; None if it is not installed."""
        if not shutil.which("redis-server"):
            yield None
            return
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        flags = ["--bind", "127.0.0.1", "--port", port, "--dir", str(self.work), "--save", "86400 1"]
        with process.spawn(["redis-server", *flags], output=subprocess.PIPE) as server:
            next(line for line in server.stdout or () if b"Ready to accept" in line)
            yield f"redis://127.0.0.1:{port}"


def timed(*command: str | Path) -> float:
    start = time.monotonic()
    result = process.run_captured(command, env=compilers.build_environment(), timeout=86400)
    if not result.ok:
        sys.exit(result.output)
    return time.monotonic() - start


def children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def plain(bench: Bench) -> Figures:
    root = bench.work / "plain"
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    bench.project.git.check_out(bench.job.tree, root / "src", root / "index")
    values = cmake_options.with_machine_paths(bench.job.options, bench.job.toolchain, str(root))
    definitions = [
        f"-D{k}={v}"
        for k, v in (values | {"CMAKE_MAKE_PROGRAM": str(cmake.find_cmake_and_ninja()[1])}).items()
    ]
    before = children_cpu_seconds()
    configuring = timed(
        cmake.find_cmake_and_ninja()[0], "-S", root / "src", "-B", root / "build", "-G", "Ninja", *definitions
    )
    seconds = configuring + bench.plain_ninja()
    return {"seconds": seconds, "cpu_seconds": children_cpu_seconds() - before}


def every_kernel(bench: Bench) -> Figures:
    """This row also fills the shared cache, and pays for that."""
    (bench.work / "dump.rdb").unlink(missing_ok=True)
    with bench.redis() as remote:
        return bench.cold("all", remote)


def second_arch(bench: Bench) -> Figures:
    bench.row("models")
    return bench.build("models", [], "--kernels", "models", "--arch", bench.args.second_arch)


def same_kernels(bench: Bench) -> Figures:
    """Compare the instructions of the cut reference's kernels with the plain build's."""
    bench.row("plain")
    bench.row("models")
    ran = bench.buildtool(
        "models", "build", bench.recipe([]), "--arch", bench.args.arch, "--kernels", "models"
    )
    folders = bench.work / "plain/build/bin", Path(ran["answer"]["builds"][0]["bin_dir"])
    with store.scratch_folder("cubins") as work:
        whole, cut = (
            cubins.read_kernels(cubins.extract_cubins(folder.glob("libggml*.so"), work / str(number)))
            for number, folder in enumerate(folders)
        )
    others = [
        symbol
        for symbol, codes in cut.items()
        if not {code.instructions for code in codes} <= {code.instructions for code in whole.get(symbol, ())}
    ]
    printing = sum(any(code.can_print for code in cut[symbol]) for symbol in others)
    return {"whole": len(whole), "cut": len(cut), "other": len(others), "printing": printing}


def edit(bench: Bench) -> Figures:
    bench.row("plain")
    bench.row("all")
    name, patch = bench.args.edit, bench.work / "edit.patch"
    before = bench.project.git.read_files(bench.job.tree, [name])[name].decode()
    ours, theirs = [], []
    for _ in range(REPEATS + 1):
        after = (
            f"{before}int edited_line(void); int edited_line(void) {{ return {time.time_ns() % 10**9}; }}\n"
        )
        lines = (text.splitlines(keepends=True) for text in (before, after))
        patch.write_text("".join(difflib.unified_diff(next(lines), next(lines), f"a/{name}", f"b/{name}")))
        ours.append(bench.build("all", [*bench.project.recipe.patches, patch], "--kernels", "all")["seconds"])
        (bench.work / "plain/src" / name).write_text(after)
        theirs.append(bench.plain_ninja())
    # The first round adds the line; the others edit it.
    return {"seconds": statistics.median(ours[1:]), "plain_seconds": statistics.median(theirs[1:])}


def unchanged(bench: Bench) -> Figures:
    bench.row("all")
    runs = [bench.build("all", list(bench.project.recipe.patches), "--kernels", "all") for _ in range(7)]
    assert all(run["cached"] for run in runs)
    return {
        "seconds": statistics.median(run["seconds"] for run in runs),
        "mib": max(run["mib"] for run in runs),
    }


def shared(bench: Bench) -> Figures:
    bench.row("all")
    shutil.rmtree(bench.work / "empty", ignore_errors=True)
    with bench.redis() as remote:
        if remote is None:
            sys.exit("The row 'shared' needs redis-server on PATH.")
        return bench.build("empty", [], "--kernels", "all", remote=remote)


ROWS: dict[str, Callable[[Bench], Figures]] = {
    "plain": plain,
    "all": every_kernel,
    "models": lambda bench: bench.cold("models"),
    "second-arch": second_arch,
    "kernels": same_kernels,
    "edit": edit,
    "unchanged": unchanged,
    "shared": shared,
}


def table(results: dict[str, Figures]) -> Iterator[tuple[str, str]]:
    def against_plain(name: str) -> str:
        parts = []
        for key, unit in (("seconds", "s"), ("cpu_seconds", "s of processor time")):
            part = f"{results[name][key]:.1f} {unit}"
            if "plain" in results:
                part += f", {results[name][key] / results['plain'][key]:.3f} of plain"
            parts.append(part)
        return "; ".join(parts)

    for name, row in results.items():
        if name in ("all", "models"):
            both = row["seconds"] + row["patched_seconds"]
            yield f"cold, kernels: {name}", against_plain(name)
            yield (
                f"reference and patched, kernels: {name}",
                f"{both:.1f} s, {both / row['seconds']:.2f} of one",
            )
        elif name == "second-arch":
            counts = (
                f"{row['cache']['host_misses']} host files compiled" if row["cache"] else "no compiler cache"
            )
            yield "a second arch", f"{row['seconds']:.1f} s, {counts}"
        elif name == "kernels":
            yield (
                "kernels of the cut build",
                f"{row['cut']} of {row['whole']}; {row['other']} have other instructions, "
                f"of which {row['printing']} can print a line number",
            )
        elif name == "edit":
            yield "one edited line", f"{row['seconds']:.2f} s, ninja {row['plain_seconds']:.2f} s"
        elif name == "unchanged":
            yield "nothing changed", f"{row['seconds']:.2f} s, {row['mib']:.0f} MiB"
        else:
            yield (
                {"plain": "plain cmake and ninja", "shared": "empty state, warm Redis"}[name],
                against_plain(name),
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; by default all of them")
    parser.add_argument("--work", type=Path, required=True, help="a folder of its own, with 10 GB free")
    parser.add_argument("--recipe", default=str(Path(__file__).with_suffix(".yaml")))
    parser.add_argument("--arch", default="90")
    parser.add_argument("--second-arch", default="86")
    parser.add_argument("--jobs", type=int, default=ninja.default_job_count())
    parser.add_argument("--engine", default="auto", choices=["auto", "ccache", "sccache", "none"])
    parser.add_argument("--edit", default="src/llama-graph.cpp", help="the file of the row 'edit'")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    if args.work.is_dir() and any(args.work.iterdir()) and not (args.work / "results.json").exists():
        parser.error(f"{args.work} holds other files; name an empty folder")
    bench = Bench(args)
    store.write_json(bench.work / "results.json", bench.results)
    for name in args.rows or ROWS:
        bench.row(name, again=True)
    print(
        f"{compilers.describe_cpu()['name']}, {args.jobs} jobs, arch {args.arch}, "
        f"{vars(bench.job.toolchain.versions())}\n"
    )
    print("| case | measured |\n| --- | --- |")
    for case, measured in table(bench.results):
        print(f"| {case} | {measured} |")


if __name__ == "__main__":
    main()
