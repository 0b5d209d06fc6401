"""Finds the host's C and C++ compilers, and identifies each by the programs that really run."""

import os
import platform
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool import events
from buildtool.errors import BuildError
from buildtool.state import integrity, store
from buildtool.system import diagnosis, process

# A build sees no other variable of the shell, so no flag reaches a compiler without being in the build's key.
_KEPT_VARIABLES = ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH")
_FLAG_VARIABLE = re.compile(r"(C|CXX|CPP|LD|CUDA)FLAGS|NVCC_\w+_FLAGS|CUDAARCHS|CPATH|\w+_INCLUDE_PATH")
_LAUNCHERS = ("ccache", "sccache", "distcc")
# Libraries that llama.cpp links when it finds them, and the runtimes that it always links.
_LIBRARIES = ("ssl", "crypto", "curl", "gomp", "omp", "nccl", "stdc++")


@dataclass(frozen=True)
class HostCompiler:
    """A C or C++ compiler of this machine."""

    path: Path
    version: str
    identity: str  # a digest of the programs that it runs and of its built-in flags


@dataclass(frozen=True)
class HostCompilers:
    """The C and C++ compilers of a build, and the system libraries that they link."""

    c: HostCompiler
    cxx: HostCompiler
    libraries: dict[str, str]  # the sha256 of each library that the linker finds, by name

    @property
    def identity(self) -> str:
        """Return a digest of both compilers and the C++ standard library."""
        return store.digest_json([self.c.identity, self.cxx.identity, self.libraries.get("stdc++")])


def build_environment() -> dict[str, str]:
    """Return the environment variables that build tools are run with."""
    env = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    return env | {"LC_ALL": "C"}


def warn_of_ignored_flags() -> None:
    """Warn if the shell sets variables such as CXXFLAGS, which a build doesn't see."""
    ignored = sorted(name for name, value in os.environ.items() if value and _FLAG_VARIABLE.fullmatch(name))
    if ignored:
        events.warn(f"Ignoring {', '.join(ignored)} from the shell; put flags in the recipe's build.cmake.")


def find_c_compiler(suffix: str = "") -> HostCompiler:
    """Return the C compiler. A `suffix` such as "-13" chooses a version of gcc."""
    return _identify(_find_compiler("CC", (f"gcc{suffix}", "cc", "clang")), "c")


def compile_preload_library(source: Path, version: str, what: str, more_flags: Sequence[str] = ()) -> Path:
    """Compile one of buildtool's own C files into a library to load into a server, and return its path.

    The library is compiled once for each `version` and compiler. `what` names it in an error message.
    """
    compiler = find_c_compiler()
    name = f"{source.stem}-{store.digest_json([version, compiler.identity])[:16]}.so"
    path = store.make_folder("tap") / name
    if integrity.is_intact(path):
        return path
    with store.scratch_folder("library") as scratch:
        flags = ["-O2", "-shared", "-fPIC", "-pthread", *more_flags]
        command: process.CommandLine = [compiler.path, *flags, source, "-o", scratch / name, "-ldl"]
        result = process.run_captured(command, env=build_environment())
        if not result.ok:
            raise BuildError(
                f"Can't compile {what}: {diagnosis.diagnose(result.output).cause}",
                "Check that the C compiler and the C library's headers are installed.",
                id="preload-library-does-not-compile",
            )
        integrity.move_into_store(scratch / name, path)
    return path


def find_gcc_suffixes() -> list[str]:
    """Return the suffixes of the versioned g++ programs on PATH, such as "-13", newest first.

    The list is empty if CC or CXX has already chosen a compiler.
    """
    if os.environ.get("CC") or os.environ.get("CXX"):
        return []
    version_texts: set[str] = set()
    for folder in os.get_exec_path():
        version_texts.update(path.name.removeprefix("g++-") for path in Path(folder).glob("g++-[0-9]*"))
    versions = [int(text) for text in version_texts if text.isdecimal() and shutil.which(f"gcc-{text}")]
    return [f"-{version}" for version in sorted(versions, reverse=True)]


def find_host_compilers(suffix: str = "") -> HostCompilers:
    """Return the C and C++ compilers. A `suffix` such as "-13" chooses a version of gcc."""
    cxx = _identify(_find_compiler("CXX", (f"g++{suffix}", "c++", "clang++")), "c++")
    search_dirs = _query_compiler(cxx.path, "-print-search-dirs")
    library_folders = search_dirs.rpartition("libraries: =")[2].split(":")
    library_hashes = {}
    for name in _LIBRARIES:
        for folder in library_folders:
            library = f"{folder}/lib{name}.so"
            if os.path.isfile(library):
                library_hashes[name] = store.cached_sha256(Path(library))
                break
    return HostCompilers(find_c_compiler(suffix), cxx, library_hashes)


def _find_compiler(variable: str, default_names: tuple[str, ...]) -> Path:
    """Return the compiler that the variable names, or else the first of the default names on PATH.

    A compiler cache that poses as the compiler is skipped.
    """
    words = shlex.split(os.environ.get(variable, ""))
    chosen_names = [word for word in words if Path(word).name not in _LAUNCHERS]
    if len(chosen_names) > 1:
        raise BuildError(
            f"{variable} holds flags: {os.environ[variable]}.",
            "Name only the compiler there, and put flags in the recipe's build.cmake.",
            id="flags-in-compiler-variable",
        )
    names = chosen_names if chosen_names else default_names
    for name in names:
        for folder in os.get_exec_path():
            program = shutil.which(name, path=folder)
            if program and Path(program).resolve().name not in _LAUNCHERS:
                return Path(program).absolute()
    raise BuildError(
        f"No compiler was found: tried {', '.join(names)}.",
        f"Install g++ (build-essential on Debian and Ubuntu), or set {variable}.",
        id="compiler-not-found",
    )


def _query_compiler(compiler: Path, *flags: str) -> str:
    """Return what a compiler prints for these flags. Within one command of buildtool it is asked only once."""
    question = (compiler, store.FileStamp.from_path(compiler), flags, tuple(build_environment().items()))
    if question not in store.program_outputs_of_command:
        store.program_outputs_of_command[question] = _run_compiler(compiler, flags)
    return store.program_outputs_of_command[question]


def _run_compiler(compiler: Path, flags: Sequence[str]) -> str:
    result = process.run_captured([compiler, *flags], env=build_environment())
    if not result.ok:
        raise BuildError(
            f"The compiler {compiler} doesn't run: {result.output.strip()[:300]}",
            "Reinstall it, or name another in CC and CXX.",
            id="compiler-does-not-run",
        )
    return result.output.strip()


def _identify(path: Path, language: str) -> HostCompiler:
    """Return the compiler at a path, for the language "c" or "c++".

    Its identity covers the driver, the programs that the driver runs, and the flags that a wrapper script adds.
    """
    dry_run = _query_compiler(path, "-###", "-x", language, "-c", os.devnull, "-o", os.devnull)
    program_names = []
    for line in dry_run.splitlines():
        if re.match(r' ("?/|as )', line):
            program_names.append(line.split()[0].strip('"'))
    program_names.append(_query_compiler(path, "-print-prog-name=ld"))
    programs = [shutil.which(name) for name in program_names]
    hashes = [store.cached_sha256(Path(program)) for program in (path, *programs) if program]

    options_and_target = re.findall(r"^(?:COLLECT_GCC_OPTIONS=|Target: ).*", dry_run, re.MULTILINE)
    version_line = re.search(r"^.*\bversion \d.*", dry_run, re.MULTILINE)
    version = version_line[0].strip() if version_line else path.name
    identity = store.digest_json([hashes, options_and_target, version, platform.libc_ver()])
    return HostCompiler(path, version, identity)


def describe_cpu() -> dict[str, str]:
    """Return the processor's name and features, on which native code and the choice of CPU kernels depend."""
    first_processor = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = {}
    for line in first_processor.splitlines():
        name, _, value = line.partition(":")
        fields[name.strip()] = value.strip()
    return {
        "name": fields.get("model name", platform.machine()),
        "features": fields.get("flags") or fields.get("Features", ""),
    }
