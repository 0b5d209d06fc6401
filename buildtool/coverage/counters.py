"""Reading the side build's line counters with gcov."""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool import events
from buildtool.builder import compilers
from buildtool.changes.change_set import CounterRequirement, Coverage, CoverageCondition, CoveragePlan
from buildtool.changes.compile_commands import CompileFailure
from buildtool.state import store
from buildtool.system import process

_OLDEST_GCC = 9
_GCOV_TIMEOUT_SECONDS = 600
_SOURCE_TREE_PREFIX = re.compile(r".*?/workspaces/[^/]+/src/|\.\./src/")
_MANGLED_LAMBDA = "EUl"  # this is in the symbol of every lambda

CountedLines = Mapping[tuple[str, int], frozenset[CounterRequirement]]
"""Each line that has a counter, by file and number, with the needs that its counts meet."""


@dataclass(frozen=True)
class _GcovLine:
    """gcov's record of a line. A line has one for each instance of a template, and for each lambda."""

    ran: bool
    has_unexecuted_block: bool
    took_every_branch: bool
    in_lambda: bool


def find_gcov(compiler: Path) -> Path | None:
    """Return the gcov that belongs to this compiler, or None unless the compiler is gcc 9 or newer."""
    macros = process.run_captured(
        [compiler, "-dM", "-E", "-x", "c", os.devnull], env=compilers.build_environment()
    ).output
    match = re.search(r"__GNUC__ (\d+)", macros)
    if match is None or "__clang__" in macros or int(match[1]) < _OLDEST_GCC:
        return None
    major_version = match[1]
    real_compiler = compiler.resolve()
    sibling = real_compiler.with_name(re.sub(r"gcc|g\+\+|c\+\+|cc", "gcov", real_compiler.name))
    for name in (str(sibling), f"gcov-{major_version}", "gcov"):
        program = shutil.which(name)
        if program and "gcov" in Path(program).name:
            version_line = process.run_captured([program, "--version"]).output.partition("\n")[0]
            if re.search(rf"\) {major_version}\.", version_line):
                return Path(program)
    return None


def counting_environment(counts: Path) -> dict[str, str]:
    """Return the variables with which a side build writes its counters into the folder `counts`."""
    return {"GCOV_PREFIX": str(counts), "GCOV_PREFIX_STRIP": "999"}


def read_coverage(plan: CoveragePlan, counts: Path) -> Coverage:
    """Return the plan's coverage conditions that hold, after a run that wrote its counters into `counts`."""
    assert plan.gcov and plan.side_build
    # Counters that a full disk cut short would read as lines that did not run.
    store.raise_if_disk_full()
    if not any(counts.glob("*.gcda")):
        events.warn(
            "The build with coverage counters wrote none as it stopped, so no line counts as run there."
        )
        return Coverage()
    counted_lines = read_counted_lines(plan.gcov, plan.side_build.parent, counts)
    conditions: set[CoverageCondition] = set()
    for change in plan.changes:
        for changed_line in change.places:
            conditions |= changed_line.witnesses
    return Coverage(frozenset(condition for condition in conditions if _is_met(condition, counted_lines)))


def read_counted_lines(gcov: Path, folder: Path, counts: Path) -> CountedLines:
    """Return the lines of the side build in `folder`, each with the needs that the runs in `counts` met."""
    # gcc puts the object's folders into the name of its counts, with # between them.
    for counts_file in counts.glob("*.gcda"):
        counts_file.rename(counts / counts_file.name.rpartition("#")[2])
    counted_lines: dict[tuple[str, int], frozenset[CounterRequirement]] = defaultdict(frozenset)
    for notes_file in (folder / "units").glob("*.gcno"):
        (counts / notes_file.name).symlink_to(notes_file)
        for file_and_line, records in _run_gcov(gcov, counts / notes_file.name).items():
            counted_lines[file_and_line] |= _needs_met(records)
    return dict(counted_lines)


def _is_met(condition: CoverageCondition, counted_lines: CountedLines) -> bool:
    """Return whether every line of a coverage condition meets the condition's need."""
    return all(condition.need in counted_lines.get((condition.file, line), ()) for line in condition.lines)


def _run_gcov(gcov: Path, notes_file: Path) -> dict[tuple[str, int], list[_GcovLine]]:
    """Return gcov's records of one unit, by file and line. Files outside the source tree are left out."""
    command: process.CommandLine = [
        gcov,
        "--json-format",
        "--stdout",
        "--branch-probabilities",
        notes_file.name,
    ]
    result = process.run_captured(command, cwd=notes_file.parent, timeout=_GCOV_TIMEOUT_SECONDS)
    json_line = next((line for line in result.output.splitlines() if line.startswith("{")), None)
    if not result.ok or json_line is None:
        store.raise_if_disk_full()
        raise CompileFailure(result.output)
    document, _ = json.JSONDecoder().raw_decode(json_line)

    records = defaultdict(list)
    for file in document["files"]:
        tree_prefix = _SOURCE_TREE_PREFIX.match(file["file"])
        if not tree_prefix:
            continue
        path = os.path.normpath(file["file"][tree_prefix.end() :])
        for line in file["lines"]:
            branches = [branch for branch in line["branches"] if not branch["throw"]]
            record = _GcovLine(
                ran=line["count"] > 0,
                has_unexecuted_block=line["unexecuted_block"],
                took_every_branch=all(branch["count"] > 0 for branch in branches),
                in_lambda=_MANGLED_LAMBDA in line.get("function_name", ""),
            )
            records[path, line["line_number"]].append(record)
    return records


def _needs_met(records: Sequence[_GcovLine]) -> frozenset[CounterRequirement]:
    """Return the needs that one line meets, given all of gcov's records of that line."""
    needs = set()
    if any(record.ran for record in records):
        needs.add(CounterRequirement.LINE)
    # A line that holds a lambda has run whole only if the lambda's body has.
    lambda_records = [record for record in records if record.in_lambda]
    deciding_records = lambda_records if lambda_records else records
    if any(record.ran and not record.has_unexecuted_block for record in deciding_records):
        needs.add(CounterRequirement.BLOCKS)
    if any(record.ran and record.took_every_branch for record in records):
        needs.add(CounterRequirement.BRANCHES)
    return frozenset(needs)
