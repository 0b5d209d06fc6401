"""Finds the cause of a failed build or server in its log, and the fix if one is known."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import buildtool
from buildtool.errors import BuildError, BuildtoolError, MachineError


@dataclass(frozen=True)
class Diagnosis:
    """The cause of a command's failure, and the fix if it is a known error."""

    cause: str
    fix: str | None
    id: str | None = None  # the id of the entry in known_errors.toml


@dataclass(frozen=True)
class KnownError:
    """An entry of known_errors.toml."""

    id: str
    match: str  # a regular expression, to whose groups `cause` and `fix` may refer
    cause: str
    fix: str
    example: str  # a piece of a log that matches


_KNOWN_ERRORS_FILE = Path(buildtool.__file__).parent / "system" / "known_errors.toml"
_MAX_CAUSE_LENGTH = 600

# The most telling pattern comes first. Tools carry on after many complaints: CMake does after git's, for
# example, when the source is not a repository.
_ERROR_LINES = (
    re.compile(r"^CMake Error"),
    re.compile(
        r"\berror\b ?[:#]|^ERROR|.fatal\b|undefined (reference|symbol)|GGML_ASSERT|error loading"
        r"|^[\d.]+ E |terminate called"
    ),
    re.compile(r"^fatal: (?!not a git repository)"),
)
# The lines of llama.cpp and CMake that only inform. Every start with a DFlash draft logs an error that
# calls itself normal.
_HARMLESS_LINE = re.compile(r"[\d.]+ [DIW] |-- |.*\(this warning is normal")


@cache
def load_known_errors() -> list[KnownError]:
    """Return the known errors, in the order in which they are tried."""
    import tomllib

    entries = tomllib.loads(_KNOWN_ERRORS_FILE.read_text())["error"]
    return [KnownError(**entry) for entry in entries]


def diagnose(log: str) -> Diagnosis:
    """Return the cause and fix of a known error in the log, or else the first error line as the cause."""
    for known_error in load_known_errors():
        if match := re.search(known_error.match, log):
            return Diagnosis(match.expand(known_error.cause), match.expand(known_error.fix), known_error.id)
    return Diagnosis(_find_first_error(log)[:_MAX_CAUSE_LENGTH], None)


def describe_vram_shortage() -> str:
    """Return the words with which a diagnosis, and any message that quotes it, says that VRAM ran out."""
    return next(known_error.cause for known_error in load_known_errors() if known_error.id == "gpu-memory")


def _find_first_error(log: str) -> str:
    """Return the first error in a log, or its last line if none looks like an error."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    for pattern in _ERROR_LINES:
        for index, line in enumerate(lines):
            if pattern.search(line) and not _HARMLESS_LINE.match(line):
                # CMake puts the text of an error on the lines after its heading.
                line_count = 4 if line.startswith("CMake Error") else 1
                return " ".join(lines[index : index + line_count])
    return lines[-1] if lines else "it printed nothing"


class BrokenTreeError(BuildError):
    """CMake or a compiler rejected the source tree itself, so another try would fail too."""


def make_build_error(what: str, output: str, hint: str, log: Path) -> BuildtoolError:
    """Return the error for a failed configure or compile. Its class says if the tree or the machine is at fault."""
    was_stopped = re.search(r"interrupted by user|signal terminated", output)
    if was_stopped or diagnose(output).id in ("compiler-killed", "disk-full"):
        return make_command_error(MachineError, what, output, hint, log, id="build-stopped-by-machine")
    return make_command_error(BrokenTreeError, what, output, hint, log, id="tree-does-not-build")


def make_command_error(
    error_class: type[BuildtoolError],
    what: str,
    output: str,
    hint: str,
    log: Path | None = None,
    *,
    id: str = "command-failed",
) -> BuildtoolError:
    """Return the error for a command that failed with this output.

    Its message is `what` followed by the cause. `hint` is used only if no fix is known.
    """
    diagnosis = diagnose(output)
    return error_class(f"{what}: {diagnosis.cause}", diagnosis.fix or hint, id=id, log=log)
