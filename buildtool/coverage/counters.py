"""The side build, in which the changed units count the lines that run, and reading its counters with gcov."""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool import events, process, seals, store
from buildtool.builder import compilers
from buildtool.builder.products import Built
from buildtool.changes import units
from buildtool.changes.change_set import CoveragePlan, Need, Trace
from buildtool.changes.units import CompileFailure, Compiler, Link, Unit

_STOP = Path(__file__).with_name("stop.c")
# gcov derives most counts by subtraction, so an update lost between threads could make a dead line look run.
_COUNT = ("--coverage", "-fprofile-update=atomic", "-fprofile-exclude-files=^/usr/")
# These passes come before the counters are placed, and would merge or drop lines.
_KEEP_LINES = ("-fno-early-inlining", "-fdisable-tree-early_optimizations")
_HOT = re.compile(r"ggml-cpu/|ggml-quants")  # too slow to run unoptimized
_NOWHERE = "/dev/null"  # where a run that nobody watches writes its counters
_TREE = re.compile(r".*?/workspaces/[^/]+/src/|\.\./src/")

Lines = Mapping[tuple[str, int], frozenset[Need]]
"""Each line that has a counter, by file and number, with the needs that it met."""


@dataclass(frozen=True)
class _Line:
    """gcov's account of a line. It gives one for each instance of a template, and for each lambda."""

    ran: bool
    partly: bool
    every_branch: bool
    in_lambda: bool


def find_gcov(compiler: Path) -> Path | None:
    """Return the gcov that belongs to this compiler; None unless it is gcc 9 or newer."""
    macros = process.capture(
        [compiler, "-dM", "-E", "-x", "c", os.devnull], env=compilers.environment()
    ).output
    major = re.search(r"__GNUC__ (\d+)", macros)
    if major is None or "__clang__" in macros or int(major[1]) < 9:
        return None
    real = compiler.resolve()
    beside = real.with_name(re.sub(r"gcc|g\+\+|c\+\+|cc", "gcov", real.name))
    for name in (str(beside), f"gcov-{major[1]}", "gcov"):
        found = shutil.which(name)
        if found and "gcov" in Path(found).name:
            version = process.capture([found, "--version"]).output.partition("\n")[0]
            if re.search(rf"\) {major[1]}\.", version):
                return Path(found)
    return None


def build(
    compiler: Compiler,
    built: Built,
    changed: Collection[Unit],
    links: Iterable[Link],
    folder: Path,
    jobs: int,
) -> None:
    """Fill `folder`/bin with the build's programs, linked again with counters in the changed units.

    Raises `CompileFailure`.
    """
    (folder / "units").mkdir()
    objects = {}
    with events.step("Compile the changed units with counters") as advance, ThreadPoolExecutor(jobs) as pool:
        made = pool.map(lambda unit: _instrument(compiler, built, unit, folder / "units"), changed)
        for unit, path in zip(changed, made, strict=True):
            objects[unit.output] = path
            advance(len(objects), len(changed))
    (folder / "bin").mkdir()
    with store.scratch("link") as shadow:
        for linked in _relink(compiler, objects, links, shadow):
            linked.rename(folder / "bin" / linked.name)
    for path in built.bin_dir.iterdir():
        copy = folder / "bin" / path.name
        if copy.exists():
            continue
        if (
            path.is_symlink() or path.name in built.record.programs
        ):  # a program looks for libraries beside itself
            shutil.copy(path, copy, follow_symlinks=False)
        else:
            copy.symlink_to(path)


def environment(counts: Path) -> dict[str, str]:
    """Return the variables with which a side build writes its counters into the folder `counts`."""
    return {"GCOV_PREFIX": str(counts), "GCOV_PREFIX_STRIP": "999"}


def trace(plan: CoveragePlan, counts: Path) -> Trace:
    """Return the plan's witnesses that hold, once a run that wrote its counters into `counts` has ended."""
    assert plan.gcov and plan.side_build
    store.raise_if_full()  # counters that were cut short would read as lines that did not run
    if not any(counts.glob("*.gcda")):
        events.warn("The side build wrote no counters as it stopped, so no line counts as run there.")
        return Trace()
    met = read(plan.gcov, plan.side_build.parent, counts)
    witnesses = {each for change in plan.changes for place in change.places for each in place.witnesses}
    return Trace(frozenset(w for w in witnesses if all(w.need in met.get((w.file, n), ()) for n in w.lines)))


def read(gcov: Path, folder: Path, counts: Path) -> Lines:
    """Return the lines of the side build in `folder`, with what the runs that wrote to `counts` met."""
    for written in counts.glob("*.gcda"):  # gcc puts the object's folders into the name
        written.rename(counts / written.name.rpartition("#")[2])
    found: dict[tuple[str, int], frozenset[Need]] = defaultdict(frozenset)
    for notes in (folder / "units").glob("*.gcno"):
        (counts / notes.name).symlink_to(notes)
        for key, accounts in _accounts(gcov, counts / notes.name).items():
            found[key] |= _needs_met(accounts)
    return dict(found)


def _instrument(compiler: Compiler, built: Built, unit: Unit, folder: Path) -> Path:
    """Compile a unit with counters, unless another side build of the store has done so."""
    flags = units.host_flags(unit, *_COUNT, f"-fprofile-dir={_NOWHERE}", "-fno-lto")
    if _HOT.search(unit.source):
        flags += units.host_flags(unit, *_KEEP_LINES)
    else:
        unit = replace(unit, command=tuple(word for word in unit.command if not re.fullmatch(r"-O\w*", word)))
    read = [store.sha256(compiler.workspace.source / file) for file in sorted(unit.reads)]
    inputs = [compiler.workspace.root.name, built.record.outside, unit.command, flags, unit.generated, read]
    output = folder / f"{store.digest(inputs)[:24]}.o"
    for known in store.home().glob(f"builds/*/reach/*/units/{output.name}"):
        store.hold(known.parents[3])
        if seals.is_intact(known.parents[1]):
            for suffix in (".o", ".gcno"):
                os.link(known.with_suffix(suffix), output.with_suffix(suffix))
            return output
    return compiler.compile(unit, output, flags)


def _relink(
    compiler: Compiler, objects: Mapping[str, Path], links: Iterable[Link], shadow: Path
) -> list[Path]:
    """Link whatever holds one of these objects in `shadow`, and return the programs and libraries made."""
    workspace = compiler.workspace.build
    for path in workspace.rglob("*"):
        if {".o", ".a", ".so"}.intersection(path.suffixes) and path.suffix != ".d":
            name = path.relative_to(workspace)
            (shadow / name).parent.mkdir(parents=True, exist_ok=True)
            (shadow / name).symlink_to(objects.get(str(name), path))
    stop: process.Command = [compilers.c_compiler().path, "-fPIC", "-c", _STOP, "-o", shadow / "stop.o"]
    if not (result := process.capture(stop, env=compilers.environment())).ok:
        store.raise_if_full()
        raise CompileFailure(result.output)
    new, linked = set(objects), []
    for link in links:
        if not new.isdisjoint(link.command.replace('"', "").split()):
            (shadow / link.output).parent.mkdir(parents=True, exist_ok=True)
            (shadow / link.output).unlink(missing_ok=True)
            compiler.link(link, shadow, ["--coverage", "stop.o"])
            if link.output.endswith(".a"):
                new.add(link.output)
            else:
                linked.append(shadow / link.output)
    return linked


def _accounts(gcov: Path, notes: Path) -> dict[tuple[str, int], list[_Line]]:
    command: process.Command = [gcov, "--json-format", "--stdout", "--branch-probabilities", notes.name]
    result = process.capture(command, cwd=notes.parent, timeout=600)
    report = next((line for line in result.output.splitlines() if line.startswith("{")), None)
    if not result.ok or report is None:
        store.raise_if_full()
        raise CompileFailure(result.output)
    found = defaultdict(list)
    for file in json.JSONDecoder().raw_decode(report)[0]["files"]:
        if root := _TREE.match(file["file"]):
            path = os.path.normpath(file["file"][root.end() :])
            for line in file["lines"]:
                found[path, line["line_number"]].append(
                    _Line(
                        line["count"] > 0,
                        line["unexecuted_block"],
                        all(branch["count"] > 0 for branch in line["branches"] if not branch["throw"]),
                        "EUl" in line.get("function_name", ""),
                    )
                )
    return found


def _needs_met(accounts: list[_Line]) -> frozenset[Need]:
    met = set()
    if any(line.ran for line in accounts):
        met.add(Need.LINE)
    lambdas = [line for line in accounts if line.in_lambda]
    if all(any(line.ran and not line.partly for line in lines) for lines in (accounts, lambdas or accounts)):
        met.add(Need.BLOCKS)
    if any(line.ran and line.every_branch for line in accounts):
        met.add(Need.BRANCHES)
    return frozenset(met)
