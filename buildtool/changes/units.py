"""A build's own compile and link commands, read from its workspace and run again somewhere else."""

import hashlib
import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool import diagnosis, process, store
from buildtool.builder import compilers, ninja
from buildtool.builder.workspace import Workspace
from buildtool.errors import BuildError

# Stands for __LINE__, so that code which has only moved reads the same.
LINE_MARK = b"1357924"
_NEUTRAL = f"-D__LINE__={LINE_MARK.decode()}"
_LINE_MARKER = re.compile(rb'^# (\d+) "(.*)".*\n', re.MULTILINE)
_TAKES_VALUE = ("-o", "-MT", "-MF")
_WORKSPACE = "@workspace@"
_COMPILE_SECONDS = 7200


class CompileFailure(BuildError):
    """A compiler, the linker or gcov failed."""

    def __init__(self, output: str) -> None:
        super().__init__(
            f"A step in measuring reach failed: {diagnosis.diagnose(output).cause}",
            "Check that the build's compiler and its gcov still work.",
        )


@dataclass(frozen=True)
class Unit:
    """One source file as the build compiles it."""

    output: str  # its object, from the build folder
    source: str  # from the tree's root
    command: tuple[str, ...]  # with no launcher, no output and no -c, and with a mark for the workspace
    reads: frozenset[str]  # the files of the tree
    generated: str  # the hash of the files of the build folder that it reads
    sha256: str  # of the object
    size: int

    @property
    def is_cuda(self) -> bool:
        return self.source.endswith(".cu")

    @property
    def options(self) -> list[str]:
        """The flags whose effect does not show in the preprocessed text."""
        return [word for word in self.command if not word.startswith(("-D", "-U", "-I", _WORKSPACE))]


@dataclass(frozen=True)
class Link:
    output: str
    command: str  # for a shell, with a mark for the workspace


@dataclass(frozen=True)
class Commands:
    units: tuple[Unit, ...]
    links: tuple[Link, ...]  # archives first


@dataclass(frozen=True)
class Text:
    """A unit after preprocessing."""

    files: Mapping[str, bytes]  # what is left of each file of the tree, on its own lines
    digest: str  # of all of it, with the system's headers and without line numbers


def read(workspace: Workspace, programs: Sequence[str]) -> Commands:
    """Return the commands that made these programs. The workspace must be compiled."""
    needed = ninja.needed(workspace.build, programs)
    headers = ninja.headers(workspace.build)
    units, links = [], {}
    for entry in json.loads(ninja.tool(workspace.build, "compdb", "-x")):
        output, command = entry["output"], entry["command"]
        if output not in needed:
            continue
        if output.endswith(".o") and output in headers:
            units.append(_unit(workspace, output, entry["file"], shlex.split(command), headers[output]))
        elif command.startswith(": && "):  # how CMake starts a link; what follows `cd` is the tree's own
            links[output] = command.partition(" && cd ")[0].replace(str(workspace.root), _WORKSPACE)
    ordered = sorted(links, key=lambda output: not output.endswith(".a"))
    return Commands(tuple(units), tuple(Link(output, links[output]) for output in ordered))


def _unit(workspace: Workspace, output: str, source: str, words: list[str], headers: list[str]) -> Unit:
    if Path(words[0]).parent == workspace.root:  # the compiler cache's launcher
        words = words[1:]
    command = [
        word.replace(str(workspace.root), _WORKSPACE)
        for before, word in zip(["", *words], words, strict=False)
        if word not in (*_TAKES_VALUE, "-MD", "-c") and before not in _TAKES_VALUE
    ]
    paths = sorted({os.path.normpath(os.path.join(workspace.build, name)) for name in (source, *headers)})
    tree, build = f"{workspace.source}/", f"{workspace.build}/"
    generated = [store.sha256(Path(path)) for path in paths if path.startswith(build)]
    return Unit(
        output,
        os.path.relpath(workspace.build / source, workspace.source),
        tuple(command),
        frozenset(path.removeprefix(tree) for path in paths if path.startswith(tree)),
        store.digest(generated),
        store.sha256_afresh(workspace.build / output),
        (workspace.build / output).stat().st_size,
    )


@dataclass(frozen=True)
class Compiler:
    """Runs a workspace's commands on the tree in `root`/src. It writes nothing into the workspace."""

    workspace: Workspace
    root: Path

    def compile(self, unit: Unit, output: Path, flags: Iterable[str] = ()) -> Path:
        self._run([*self._command(unit), *flags, "-c", "-o", str(output)], self.workspace.build)
        return output

    def compile_without_line_numbers(self, unit: Unit, output: Path) -> Path:
        return self.compile(unit, output, [_NEUTRAL, *host_flags(unit, "-g0")])

    def preprocess(self, unit: Unit, sm: str | None = None) -> Text:
        """Return the unit as the host's compiler sees it, or with `sm` as nvcc does for that arch."""
        command = self._command(unit)
        if unit.is_cuda:
            command = [word for word in command if not word.startswith(("--generate-code", "-gencode"))]
            command.append(f"-arch=sm_{sm or architectures(unit)[0]}")
            if sm is None:
                command += host_flags(unit, "-U__CUDA_ARCH__")
        with store.scratch("preprocess") as work:
            self._run([*command, _NEUTRAL, "-E", "-o", str(work / "text")], self.workspace.build)
            return self._split((work / "text").read_bytes())

    def link(self, link: Link, folder: Path, extra: Sequence[str]) -> None:
        """Link in `folder`, which stands for the build folder."""
        command = link.command.replace(_WORKSPACE, str(self.workspace.root))
        self._run(["/bin/sh", "-c", command.replace(" -o ", f" {shlex.join(extra)} -o ", 1)], folder)

    def _command(self, unit: Unit) -> list[str]:
        command = [
            word.replace(f"{_WORKSPACE}/src", f"{self.root}/src").replace(
                _WORKSPACE, str(self.workspace.root)
            )
            for word in unit.command
        ]
        # __FILE__ reads as it does in the build: nvcc is given no map there.
        seen_as = self.workspace.root if unit.is_cuda else ".."
        moved = [] if self.root == self.workspace.root else [f"-fmacro-prefix-map={self.root}={seen_as}"]
        return [*command, *host_flags(unit, "-w", *moved)]

    def _run(self, command: list[str], folder: Path) -> None:
        result = process.capture(command, env=compilers.environment(), cwd=folder, timeout=_COMPILE_SECONDS)
        if not result.ok:
            store.raise_if_full()
            raise CompileFailure(result.output)

    def _split(self, output: bytes) -> Text:
        parts = _LINE_MARKER.split(output)
        tree = f"{self.root}/src/"
        lines: dict[str, dict[int, bytes]] = defaultdict(dict)
        for number, name, chunk in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            path = os.path.normpath(os.path.join(self.workspace.build, os.fsdecode(name)))
            if not path.startswith(tree):
                if path.startswith(f"{self.workspace.source}/"):
                    raise CompileFailure(f"a generated file includes {path} by its whole path")
                continue
            file = lines[path.removeprefix(tree)]
            for at, line in enumerate(chunk.split(b"\n")[:-1], int(number)):
                if line.lstrip().startswith(b"#pragma"):  # it may stand in the middle of a line
                    line = b"/*%s*/" % line.strip()
                if line:
                    file[at] = b"%s %s" % (file[at], line) if at in file else line
        files = {
            path: b"\n".join(found.get(at, b"") for at in range(1, max(found, default=0) + 1))
            for path, found in lines.items()
        }
        return Text(files, _digest(parts[3::3]))


def _digest(chunks: Iterable[bytes]) -> str:
    code = filter(None, map(bytes.strip, b"".join(chunks).split(b"\n")))
    return hashlib.sha256(b"\n".join(code)).hexdigest()


def host_flags(unit: Unit, *flags: str) -> list[str]:
    """Return flags for the host's compiler as this unit's compiler takes them."""
    if unit.is_cuda:
        return [f"-Xcompiler={shlex.quote(flag)}" for flag in flags]
    return list(flags)


def architectures(unit: Unit) -> list[str]:
    return re.findall(r"\bsm_(\w+)", " ".join(unit.command))


def numbered_lines(text: Text) -> set[tuple[str, int]]:
    """Return the file and number of each line that uses __LINE__."""
    return {
        (path, n) for path, code in text.files.items() for found in _numbered(code).values() for n in found
    }


def moved_lines(old: Text, new: Text) -> set[tuple[int, int]]:
    """Return the old and the new number of each line that uses __LINE__ and has moved."""
    moved = set()
    for path, text in new.files.items():
        if text != old.files.get(path, text):
            before, after = _numbered(old.files[path]), _numbered(text)
            moved |= {(a, b) for line in after for a in before[line] for b in after[line] if a != b}
    return moved


def _numbered(text: bytes) -> dict[bytes, list[int]]:
    found = defaultdict(list)
    for number, line in enumerate(text.split(b"\n"), 1):
        if LINE_MARK in line:
            found[line.strip()].append(number)
    return found
