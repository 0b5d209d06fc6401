"""The host compilers, identified by the programs that really run."""

import os
import platform
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool import diagnosis, events, process, seals, store
from buildtool.errors import BuildError

# A build sees these and nothing else of the shell, so no flag reaches a compiler unkeyed.
_KEPT = ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH")
_NOTED = re.compile(r"(C|CXX|CPP|LD|CUDA)FLAGS|NVCC_\w+_FLAGS|CUDAARCHS|CPATH|\w+_INCLUDE_PATH")
_LAUNCHERS = ("ccache", "sccache", "distcc")
# Libraries that llama.cpp links when it finds them, and the runtimes that it always links.
_LIBRARIES = ("ssl", "crypto", "curl", "gomp", "omp", "nccl", "stdc++")


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: str
    identity: str


@dataclass(frozen=True)
class HostCompilers:
    c: Compiler
    cxx: Compiler
    libraries: dict[str, str]  # name: sha256, of those that the linker finds

    @property
    def identity(self) -> str:
        return store.digest([self.c.identity, self.cxx.identity, self.libraries.get("stdc++")])


def environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _KEPT if name in os.environ} | {"LC_ALL": "C"}


def note_ignored_flags() -> None:
    if ignored := sorted(name for name, value in os.environ.items() if value and _NOTED.fullmatch(name)):
        events.warn(f"Ignoring {', '.join(ignored)} from the shell; put flags in the recipe's build.cmake.")


def c_compiler(suffix: str = "") -> Compiler:
    return _identify(_find("CC", (f"gcc{suffix}", "cc", "clang")), "cc1")


def shared_library(source: Path, version: str, what: str, more_flags: Sequence[str] = ()) -> Path:
    """Compile one of our own C files, once for each version, into a library to load into a server."""
    compiler = c_compiler()
    name = f"{source.stem}-{store.digest([version, compiler.identity])[:16]}.so"
    path = store.folder("tap") / name
    if not seals.is_intact(path):
        with store.scratch("library") as work:
            flags = ["-O2", "-shared", "-fPIC", "-pthread", *more_flags]
            command: process.Command = [compiler.path, *flags, source, "-o", work / name, "-ldl"]
            result = process.capture(command, env=environment())
            if not result.ok:
                raise BuildError(
                    f"Can't compile {what}: {diagnosis.diagnose(result.output).cause}",
                    "Check that the C compiler and the C library's headers are installed.",
                )
            seals.move_in(work / name, path)
    return path


def other_versions() -> list[str]:
    """The suffixes of the g++-NN on PATH, newest first; none if CC or CXX has made the choice."""
    if os.environ.get("CC") or os.environ.get("CXX"):
        return []
    names = {path.name for folder in os.get_exec_path() for path in Path(folder).glob("g++-[0-9]*")}
    versions = [int(name[4:]) for name in names if name[4:].isdecimal() and shutil.which(f"gcc{name[3:]}")]
    return [f"-{version}" for version in sorted(versions, reverse=True)]


def find(suffix: str = "") -> HostCompilers:
    cxx = _identify(_find("CXX", (f"g++{suffix}", "c++", "clang++")), "cc1plus")
    folders = _ask(cxx.path, "-print-search-dirs").rpartition("libraries: =")[2].split(":")
    libraries = {}
    for name in _LIBRARIES:
        if found := next(filter(os.path.isfile, (f"{folder}/lib{name}.so" for folder in folders)), None):
            libraries[name] = store.sha256(Path(found))
    return HostCompilers(c_compiler(suffix), cxx, libraries)


def _find(variable: str, names: tuple[str, ...]) -> Path:
    """The compiler that the variable names, else the first on PATH; never a cache's stand-in for it."""
    given = [word for word in shlex.split(os.environ.get(variable, "")) if Path(word).name not in _LAUNCHERS]
    if len(given) > 1:
        raise BuildError(
            f"{variable} holds flags: {os.environ[variable]}.",
            "Name only the compiler there, and put flags in the recipe's build.cmake.",
        )
    for name in given or names:
        for folder in os.get_exec_path():
            found = shutil.which(name, path=folder)
            if found and Path(found).resolve().name not in _LAUNCHERS:
                return Path(found).absolute()
    raise BuildError(
        f"No compiler was found: tried {', '.join(given or names)}.",
        f"Install g++ (build-essential on Debian and Ubuntu), or set {variable}.",
    )


def _ask(compiler: Path, *flags: str) -> str:
    """Return what a compiler prints. One command asks each question once."""
    question = (compiler, store.Stamp.of(compiler), flags, tuple(environment().items()))
    if question not in store.answers_of_this_command:
        store.answers_of_this_command[question] = _run_compiler(compiler, flags)
    return store.answers_of_this_command[question]


def _run_compiler(compiler: Path, flags: Sequence[str]) -> str:
    result = process.capture([compiler, *flags], env=environment())
    if not result.ok:
        raise BuildError(
            f"The compiler {compiler} doesn't run: {result.output.strip()[:300]}",
            "Reinstall it, or name another in CC and CXX.",
        )
    return result.output.strip()


def _identify(path: Path, backend: str) -> Compiler:
    """Hash the driver, what it runs, and the flags that a wrapper script adds."""
    plan = _ask(path, "-###", "-x", "c" if backend == "cc1" else "c++", "-c", os.devnull, "-o", os.devnull)
    commands = [line.split()[0].strip('"') for line in plan.splitlines() if re.match(r' ("?/|as )', line)]
    programs = [shutil.which(name) for name in (*commands, _ask(path, "-print-prog-name=ld"))]
    hashes = [store.sha256(Path(program)) for program in (path, *programs) if program]
    facts = re.findall(r"^(?:COLLECT_GCC_OPTIONS=|Target: ).*", plan, re.MULTILINE)
    version = re.search(r"^.*\bversion \d.*", plan, re.MULTILINE)
    name = version[0].strip() if version else path.name
    return Compiler(path, name, store.digest([hashes, facts, name, platform.libc_ver()]))


def cpu_description() -> dict[str, str]:
    """The processor's name and features, on which native code and the choice of CPU kernels depend."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in first.splitlines())}
    return {
        "name": fields.get("model name", platform.machine()),
        "features": fields.get("flags") or fields.get("Features", ""),
    }
