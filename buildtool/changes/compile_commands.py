"""Reads a build's own compile and link commands from its workspace, and runs them again somewhere else."""

import hashlib
import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from buildtool.builder import compilers, ninja
from buildtool.builder.workspace import Workspace
from buildtool.changes.preprocessed import LINE_MARK, PreprocessedUnit
from buildtool.errors import BuildError
from buildtool.state import store
from buildtool.system import diagnosis, process

_FIXED_LINE_NUMBER_FLAG = f"-D__LINE__={LINE_MARK.decode()}"
# The preprocessor writes such a line to say which file and line the text after it comes from.
_LINE_MARKER = re.compile(rb'^# (\d+) "(.*)".*\n', re.MULTILINE)
_OUTPUT_OPTIONS = ("-o", "-MT", "-MF")  # each is followed by a path
_WORKSPACE_MARK = "@workspace@"
_COMPILE_TIMEOUT_SECONDS = 7200


class CompileFailure(BuildError):
    """A compiler, the linker or gcov failed."""

    def __init__(self, output: str) -> None:
        super().__init__(
            f"A compiler or gcov failed while checking which changed code runs: {diagnosis.diagnose(output).cause}",
            "Check that the build's compiler and its gcov still work.",
            id="coverage-tool-failed",
        )


@dataclass(frozen=True)
class CompileUnit:
    """One source file as the build compiles it."""

    output: str  # its object file, relative to the build folder
    source: str  # relative to the tree's root
    command: tuple[str, ...]  # with no launcher, no output and no -c, and with a mark for the workspace
    reads: frozenset[str]  # the files of the tree that it is compiled from
    generated: str  # the hash of the files of the build folder that it reads
    sha256: str  # of the object file
    size: int  # of the object file, in bytes

    @property
    def is_cuda(self) -> bool:
        """Whether nvcc compiles the unit."""
        return self.source.endswith(".cu")

    @property
    def options(self) -> list[str]:
        """The flags whose effect does not show in the preprocessed text."""
        return [word for word in self.command if not word.startswith(("-D", "-U", "-I", _WORKSPACE_MARK))]

    @property
    def cuda_arches(self) -> list[str]:
        """The arches that the unit's device code is compiled for, such as "86" or "120a".

        With --as-card, that code is then assembled for another arch.
        """
        command = " ".join(self.command)
        return re.findall(r"\barch=compute_(\w+),code=\[?sm_", command) or re.findall(r"\bsm_(\w+)", command)


@dataclass(frozen=True)
class LinkCommand:
    """The command that makes a library or a program out of object files."""

    output: str
    command: str  # for a shell, with a mark for the workspace


@dataclass(frozen=True)
class BuildCommands:
    """All the commands that compile and link some programs of a build."""

    units: tuple[CompileUnit, ...]
    links: tuple[LinkCommand, ...]  # archives first


def read_build_commands(workspace: Workspace, programs: Sequence[str]) -> BuildCommands:
    """Return the commands that made these programs. The workspace must be compiled."""
    needed_outputs = ninja.list_target_inputs(workspace.build, programs)
    headers_by_object = ninja.read_object_dependencies(workspace.build)
    units = []
    link_commands = {}
    for entry in json.loads(ninja.run_tool(workspace.build, "compdb", "-x")):
        output = entry["output"]
        command = entry["command"]
        if output not in needed_outputs:
            continue
        if output.endswith(".o") and output in headers_by_object:
            units.append(
                _read_unit(workspace, output, entry["file"], shlex.split(command), headers_by_object[output])
            )
        elif command.startswith(": && "):
            # This is how CMake starts a link. What follows `cd` is a step that the tree added after the link.
            link_command = command.partition(" && cd ")[0]
            link_commands[output] = link_command.replace(str(workspace.root), _WORKSPACE_MARK)
    archives_first = sorted(link_commands, key=lambda output: not output.endswith(".a"))
    links = tuple(LinkCommand(output, link_commands[output]) for output in archives_first)
    return BuildCommands(tuple(units), links)


def _read_unit(
    workspace: Workspace, output: str, source: str, words: list[str], headers: list[str]
) -> CompileUnit:
    """Describe the unit that the command `words` compiles into `output`."""
    paths_read = sorted(
        {os.path.normpath(os.path.join(workspace.build, name)) for name in (source, *headers)}
    )
    tree_prefix = f"{workspace.source}/"
    build_prefix = f"{workspace.build}/"
    generated_hashes = [
        store.cached_sha256(Path(path)) for path in paths_read if path.startswith(build_prefix)
    ]
    object_file = workspace.build / output
    return CompileUnit(
        output=output,
        source=os.path.relpath(workspace.build / source, workspace.source),
        command=_portable_command(workspace, words),
        reads=frozenset(
            path.removeprefix(tree_prefix) for path in paths_read if path.startswith(tree_prefix)
        ),
        generated=store.digest_json(generated_hashes),
        sha256=store.compute_sha256(object_file),
        size=object_file.stat().st_size,
    )


def _portable_command(workspace: Workspace, words: list[str]) -> tuple[str, ...]:
    """Return a compile command without its launcher, its outputs and -c, and with a mark for the workspace."""
    starts_with_cache_launcher = Path(words[0]).parent == workspace.root
    if starts_with_cache_launcher:
        words = words[1:]
    command = []
    for previous_word, word in pairwise(["", *words]):
        if word not in (*_OUTPUT_OPTIONS, "-MD", "-c") and previous_word not in _OUTPUT_OPTIONS:
            command.append(word.replace(str(workspace.root), _WORKSPACE_MARK))
    return tuple(command)


@dataclass(frozen=True)
class UnitCompiler:
    """Runs a workspace's commands on the tree in `root`/src. It writes nothing into the workspace.

    A command that fails raises `CompileFailure`.
    """

    workspace: Workspace
    root: Path

    def compile(self, unit: CompileUnit, output: Path, flags: Iterable[str] = ()) -> Path:
        """Compile a unit, with these further flags, into the object file `output`. Return `output`."""
        self._run([*self._command_for(unit), *flags, "-c", "-o", str(output)], self.workspace.build)
        return output

    def compile_without_line_numbers(self, unit: CompileUnit, output: Path) -> Path:
        """Compile a unit so that the object file stays the same when code only moves to other lines."""
        return self.compile(unit, output, [_FIXED_LINE_NUMBER_FLAG, *host_flags(unit, "-g0")])

    def preprocess(self, unit: CompileUnit, sm: str | None = None) -> PreprocessedUnit:
        """Return the unit as the host's compiler sees it, or with `sm` as nvcc does for that arch."""
        command = self._command_for(unit)
        if unit.is_cuda:
            command = [word for word in command if not word.startswith(("--generate-code", "-gencode"))]
            command.append(f"-arch=sm_{sm or unit.cuda_arches[0]}")
            if sm is None:
                command += host_flags(unit, "-U__CUDA_ARCH__")
        with store.scratch_folder("preprocess") as scratch:
            output = scratch / "text"
            self._run([*command, _FIXED_LINE_NUMBER_FLAG, "-E", "-o", str(output)], self.workspace.build)
            return self._split_by_file(output.read_bytes())

    def link(self, link: LinkCommand, folder: Path, extra: Sequence[str]) -> None:
        """Run a link command, with the `extra` arguments, in `folder`, which stands for the build folder."""
        command = link.command.replace(_WORKSPACE_MARK, str(self.workspace.root))
        command = command.replace(" -o ", f" {shlex.join(extra)} -o ", 1)
        self._run(["/bin/sh", "-c", command], folder)

    def _command_for(self, unit: CompileUnit) -> list[str]:
        """Return a unit's command for the source in `root`, with warnings turned off."""
        command = []
        for word in unit.command:
            with_source_root = word.replace(f"{_WORKSPACE_MARK}/src", f"{self.root}/src")
            command.append(with_source_root.replace(_WORKSPACE_MARK, str(self.workspace.root)))
        flags = ["-w"]
        if self.root != self.workspace.root:
            # __FILE__ must read as it does in the build, where nvcc is given no map.
            root_in_build = self.workspace.root if unit.is_cuda else ".."
            flags.append(f"-fmacro-prefix-map={self.root}={root_in_build}")
        return [*command, *host_flags(unit, *flags)]

    def _run(self, command: list[str], folder: Path) -> None:
        result = process.run_captured(
            command, env=compilers.build_environment(), cwd=folder, timeout=_COMPILE_TIMEOUT_SECONDS
        )
        if not result.ok:
            store.raise_if_disk_full()
            raise CompileFailure(result.output)

    def _split_by_file(self, output: bytes) -> PreprocessedUnit:
        """Sort the preprocessor's output back into the files of the tree, with every line at its own number."""
        parts = _LINE_MARKER.split(output)
        first_lines = parts[1::3]
        file_names = parts[2::3]
        chunks = parts[3::3]
        tree_prefix = f"{self.root}/src/"
        lines_by_file: dict[str, dict[int, bytes]] = defaultdict(dict)
        for first_line, file_name, chunk in zip(first_lines, file_names, chunks, strict=True):
            path = os.path.normpath(os.path.join(self.workspace.build, os.fsdecode(file_name)))
            if path.startswith(tree_prefix):
                _add_chunk(lines_by_file[path.removeprefix(tree_prefix)], chunk, int(first_line))
            elif path.startswith(f"{self.workspace.source}/"):
                raise CompileFailure(f"a generated file includes {path} by its whole path")
        files = {path: _join_lines(lines) for path, lines in lines_by_file.items()}
        return PreprocessedUnit(files, _digest_without_layout(chunks))


def _add_chunk(lines: dict[int, bytes], chunk: bytes, first_line: int) -> None:
    """Add a run of the preprocessor's output to a file's lines. Text for a line that has some is appended to it."""
    for number, line in enumerate(chunk.split(b"\n")[:-1], first_line):
        # A pragma becomes a comment, since it may stand in the middle of a line.
        if line.lstrip().startswith(b"#pragma"):
            line = b"/*%s*/" % line.strip()
        if line:
            lines[number] = b"%s %s" % (lines[number], line) if number in lines else line


def _join_lines(lines: dict[int, bytes]) -> bytes:
    """Return the text of a file, with an empty line for each number that `lines` lacks."""
    last_line = max(lines, default=0)
    return b"\n".join(lines.get(number, b"") for number in range(1, last_line + 1))


def _digest_without_layout(chunks: Iterable[bytes]) -> str:
    """Return a hash of some text that ignores its blank lines and its indentation."""
    stripped_lines = (line.strip() for line in b"".join(chunks).split(b"\n"))
    return hashlib.sha256(b"\n".join(line for line in stripped_lines if line)).hexdigest()


def host_flags(unit: CompileUnit, *flags: str) -> list[str]:
    """Return flags for the host's compiler in the form in which this unit's compiler takes them."""
    if unit.is_cuda:
        return [f"-Xcompiler={shlex.quote(flag)}" for flag in flags]
    return list(flags)
