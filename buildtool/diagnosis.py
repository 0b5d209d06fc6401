"""Finds the cause of a failed build or server in its log, and the fix if one is known."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from buildtool.errors import BuildError, BuildtoolError, MachineError


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    fix: str | None
    id: str | None = None  # of the entry in known_errors.toml


@dataclass(frozen=True)
class KnownError:
    id: str
    match: str
    cause: str
    fix: str
    example: str


# By rank. A tool goes on after many a complaint, as CMake does after git's when a source is no repository.
_ERROR_LINES = (
    re.compile(r"^CMake Error"),
    re.compile(
        r"\berror\b ?[:#]|^ERROR|.fatal\b|undefined (reference|symbol)|GGML_ASSERT|error loading"
        r"|^[\d.]+ E |terminate called"
    ),
    re.compile(r"^fatal: (?!not a git repository)"),
)
# Of llama.cpp and of CMake. Every start with a DFlash draft logs an error that calls itself normal.
_REMARK = re.compile(r"[\d.]+ [DIW] |-- |.*\(this warning is normal")


@cache
def table() -> list[KnownError]:
    import tomllib

    entries = tomllib.loads(Path(__file__).with_name("known_errors.toml").read_text())["error"]
    return [KnownError(**entry) for entry in entries]


def diagnose(log: str) -> Diagnosis:
    """A known failure's cause and fix; otherwise the first error in the log."""
    for known in table():
        if match := re.search(known.match, log):
            return Diagnosis(match.expand(known.cause), match.expand(known.fix), known.id)
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    for pattern in _ERROR_LINES:
        for index, line in enumerate(lines):
            if pattern.search(line) and not _REMARK.match(line):
                length = 4 if line.startswith("CMake Error") else 1  # CMake's text follows its heading
                return Diagnosis(" ".join(lines[index : index + length])[:600], None)
    return Diagnosis(lines[-1][:600] if lines else "it printed nothing", None)


class BrokenTreeError(BuildError):
    """CMake or a compiler refused the tree itself, and would again."""


def build_failure(what: str, output: str, hint: str, log: Path) -> BuildtoolError:
    """The error for a configure or a compile, which says whether the tree or the machine is at fault."""
    was_stopped = re.search(r"interrupted by user|signal terminated", output)
    if was_stopped or diagnose(output).id in ("compiler-killed", "disk-full"):
        return failure(MachineError, what, output, hint, log)
    return failure(BrokenTreeError, what, output, hint, log)


def failure(
    kind: type[BuildtoolError], what: str, output: str, hint: str, log: Path | None = None
) -> BuildtoolError:
    """The error for a command that failed with this output. `hint` is for a failure that has no known fix."""
    found = diagnose(output)
    return kind(f"{what}: {found.cause}", found.fix or hint, log=log)
