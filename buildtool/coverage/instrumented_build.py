"""Making the side build: a build's programs, linked again with gcov's line counters in the changed units."""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from buildtool import events
from buildtool.builder import compilers
from buildtool.builder.build_store import StoredBuild
from buildtool.changes import compile_commands
from buildtool.changes.compile_commands import CompileFailure, CompileUnit, LinkCommand, UnitCompiler
from buildtool.state import integrity, store
from buildtool.system import process

_SIGTERM_HANDLER_SOURCE = Path(__file__).with_name("stop.c")
# gcov derives most counts by subtraction, so an update lost between threads could make a dead line look run.
_COUNTER_FLAGS = ("--coverage", "-fprofile-update=atomic", "-fprofile-exclude-files=^/usr/")
# These passes come before the counters are placed, and would merge or drop lines.
_KEEP_LINES_FLAGS = ("-fno-early-inlining", "-fdisable-tree-early_optimizations")
_HOT_SOURCE = re.compile(r"ggml-cpu/|ggml-quants")  # these are too slow to run unoptimized
_DEFAULT_COUNTS_FOLDER = "/dev/null"  # so that a run that nobody watches leaves no counters behind


def build_with_counters(
    compiler: UnitCompiler,
    built: StoredBuild,
    changed_units: Collection[CompileUnit],
    links: Iterable[LinkCommand],
    folder: Path,
    jobs: int,
) -> None:
    """Fill `folder`/bin with the build's programs, linked again with counters in the changed units.

    Raises `CompileFailure`.
    """
    units_folder = folder / "units"
    units_folder.mkdir()
    objects_by_output = {}
    with (
        events.step("Compile the changed units with counters") as advance,
        process.threads_for_children(jobs) as pool,
    ):
        object_files = pool.map(
            lambda unit: _compile_with_counters(compiler, built, unit, units_folder), changed_units
        )
        for unit, object_file in zip(changed_units, object_files, strict=True):
            objects_by_output[unit.output] = object_file
            advance(len(objects_by_output), len(changed_units))

    bin_dir = folder / "bin"
    bin_dir.mkdir()
    with store.scratch_folder("link") as link_folder:
        _mirror_link_inputs(compiler.workspace.build, objects_by_output, link_folder)
        _compile_sigterm_handler(link_folder / "stop.o")
        for linked in _relink(compiler, objects_by_output.keys(), links, link_folder):
            linked.rename(bin_dir / linked.name)
    _add_unchanged_files(built, bin_dir)


def _compile_with_counters(
    compiler: UnitCompiler, built: StoredBuild, unit: CompileUnit, folder: Path
) -> Path:
    """Return a unit's object file with counters. It is compiled unless another side build has the same object."""
    flags = compile_commands.host_flags(
        unit, *_COUNTER_FLAGS, f"-fprofile-dir={_DEFAULT_COUNTS_FOLDER}", "-fno-lto"
    )
    if _HOT_SOURCE.search(unit.source):
        flags += compile_commands.host_flags(unit, *_KEEP_LINES_FLAGS)
    else:
        unoptimized_command = tuple(word for word in unit.command if not re.fullmatch(r"-O\w*", word))
        unit = replace(unit, command=unoptimized_command)

    workspace = compiler.workspace
    source_hashes = [store.cached_sha256(workspace.source / file) for file in sorted(unit.reads)]
    inputs = [workspace.root.name, built.record.outside, unit.command, flags, unit.generated, source_hashes]
    object_file = folder / f"{store.digest_json(inputs)[:24]}.o"
    for earlier_object in store.home().glob(f"builds/*/reach/*/units/{object_file.name}"):
        build_folder = earlier_object.parents[3]
        side_build_folder = earlier_object.parents[1]
        store.mark_in_use(build_folder)
        if integrity.is_intact(side_build_folder):
            for suffix in (".o", ".gcno"):
                os.link(earlier_object.with_suffix(suffix), object_file.with_suffix(suffix))
            return object_file
    return compiler.compile(unit, object_file, flags)


def _mirror_link_inputs(build_folder: Path, replacements: Mapping[str, Path], link_folder: Path) -> None:
    """Fill `link_folder` with symbolic links to the build's objects and libraries, or to their replacements."""
    for path in build_folder.rglob("*"):
        if {".o", ".a", ".so"}.intersection(path.suffixes) and path.suffix != ".d":
            name = path.relative_to(build_folder)
            (link_folder / name).parent.mkdir(parents=True, exist_ok=True)
            (link_folder / name).symlink_to(replacements.get(str(name), path))


def _compile_sigterm_handler(object_file: Path) -> None:
    """Compile the handler that has a program write its counters when it is stopped."""
    c_compiler = compilers.find_c_compiler().path
    command: process.CommandLine = [c_compiler, "-fPIC", "-c", _SIGTERM_HANDLER_SOURCE, "-o", object_file]
    result = process.run_captured(command, env=compilers.build_environment())
    if not result.ok:
        store.raise_if_disk_full()
        raise CompileFailure(result.output)


def _relink(
    compiler: UnitCompiler, replaced_objects: Iterable[str], links: Iterable[LinkCommand], link_folder: Path
) -> list[Path]:
    """Link again whatever holds a replaced object, and return the new programs and shared libraries."""
    replaced_inputs = set(replaced_objects)
    linked = []
    for link in links:
        if replaced_inputs.isdisjoint(link.command.replace('"', "").split()):
            continue
        output = link_folder / link.output
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)
        compiler.link(link, link_folder, ["--coverage", "stop.o"])
        if link.output.endswith(".a"):
            replaced_inputs.add(link.output)
        else:
            linked.append(output)
    return linked


def _add_unchanged_files(built: StoredBuild, bin_dir: Path) -> None:
    """Complete `bin_dir` with the build's programs and libraries that were not linked again."""
    for original in built.bin_dir.iterdir():
        destination = bin_dir / original.name
        if destination.exists():
            continue
        # A program looks for libraries beside its own file, so a link to it would load those without counters.
        if original.is_symlink() or original.name in built.record.programs:
            shutil.copy(original, destination, follow_symlinks=False)
        else:
            destination.symlink_to(original)
