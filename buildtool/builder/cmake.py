"""Configures a tree with CMake, and reads back through CMake's File API what was really configured."""

import difflib
import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildtool import events
from buildtool.builder import build_inputs, card_imitation
from buildtool.builder.cmake_options import CMakeOptions, is_true
from buildtool.errors import BuildError
from buildtool.recipe.cuda_arch import Arch
from buildtool.state import store
from buildtool.system import diagnosis, process

_FILE_API = ".cmake/api/v1"
_LINKED_TYPES = ("EXECUTABLE", "SHARED_LIBRARY", "MODULE_LIBRARY")
_QUERIES = ("codemodel-v2", "cache-v2", "cmakeFiles-v1")
_BOOLEAN_VALUES = ("ON", "OFF", "TRUE", "FALSE", "YES", "NO", "1", "0")


def find_cmake_and_ninja() -> tuple[Path, Path]:
    """Return the paths of CMake and Ninja. They come from wheels, so the system needs neither."""
    import cmake
    import ninja

    ninja_path = shutil.which("ninja", path=ninja.BIN_DIR) or shutil.which("ninja") or "ninja"
    return Path(cmake.CMAKE_BIN_DIR, "cmake"), Path(ninja_path)


@dataclass(frozen=True)
class CMakeTarget:
    """A program, library or other target that CMake configured."""

    type: str
    dependencies: tuple[str, ...]  # the names of other targets
    artifacts: tuple[str, ...]  # paths in the build folder
    commands: tuple[tuple[str, str], ...]  # pairs of a language, or "link", and the flags


@dataclass(frozen=True)
class CMakeConfiguration:
    """The result of configuring a tree, as CMake's File API reports it."""

    cache: dict[str, str]
    targets: dict[str, CMakeTarget]
    inputs: frozenset[str]  # the files of the source tree that CMake read
    outside_hashes: dict[str, str]  # of the other files that CMake read, apart from its own modules

    def with_dependencies(self, names: Iterable[str]) -> list[CMakeTarget]:
        """Return the named targets and all that they depend on."""
        reached = {}
        pending = list(names)
        while pending:
            name = pending.pop()
            if name not in reached:
                reached[name] = self.targets[name]
                pending += reached[name].dependencies
        return list(reached.values())

    def artifacts_of(self, names: Iterable[str], types: Sequence[str] = _LINKED_TYPES) -> list[str]:
        """Return the outputs of the named targets and their dependencies.

        Only targets of these `types` count. By default they are the programs and shared libraries.
        """
        paths: list[str] = []
        for target in self.with_dependencies(names):
            if target.type in types:
                paths += target.artifacts
        return paths

    def commands_of(self, names: Iterable[str]) -> list[tuple[str, str]]:
        """Return the language and the flags of each command of the named targets and their dependencies."""
        commands: list[tuple[str, str]] = []
        for target in self.with_dependencies(names):
            commands += target.commands
        return commands

    def search_folders(self) -> set[str]:
        """Return the folders that any compile or link command names, for example after -I or -L."""
        flag_lines: set[str] = set()
        for target in self.targets.values():
            flag_lines.update(flags for _, flags in target.commands)
        words: set[str] = set()
        for flags in flag_lines:
            words.update(re.sub(r"^-[A-Za-z]+", "", word) for word in shlex.split(flags))
        return {word for word in words if word.startswith("/") and os.path.isdir(word)}


def configure(
    source: Path, build: Path, values: Mapping[str, str], env: Mapping[str, str], log: Path, *flags: str
) -> str:
    """Configure the tree, and return what CMake printed.

    CMake's cache is deleted first, since a kept cache would hide a default that the tree has changed.
    """
    (build / "CMakeCache.txt").unlink(missing_ok=True)
    for stale_folder in (build / _FILE_API, *build.glob("CMakeFiles/[0-9]*.*")):
        shutil.rmtree(stale_folder, ignore_errors=True)
    query_folder = build / _FILE_API / "query"
    query_folder.mkdir(parents=True)
    for query in _QUERIES:
        (query_folder / query).touch()

    cmake_path, ninja_path = find_cmake_and_ninja()
    all_values = {**values, "CMAKE_MAKE_PROGRAM": ninja_path}
    definitions = [f"-D{name}={value}" for name, value in all_values.items()]
    result = process.run_logged(
        [cmake_path, "-S", source, "-B", build, "-G", "Ninja", *flags, *definitions], log, env=env
    )
    # On a full disk CMake can report success although its files are cut short.
    store.raise_if_disk_full()
    if not result.ok:
        hint = "Check the recipe's build.cmake options and any patch to a CMake file."
        raise diagnosis.make_build_error("CMake could not configure", result.output, hint, log)
    return result.output


def read_configuration(build: Path) -> CMakeConfiguration:
    """Return what CMake last configured in a build folder."""
    reply_folder = build / _FILE_API / "reply"

    def load(name: str) -> Any:
        return json.loads((reply_folder / name).read_bytes())

    try:
        newest_index = max(reply_folder.glob("index-*.json"))
        replies = load(newest_index.name)["reply"]
        code_model, cache, cmake_files = (load(replies[query]["jsonFile"]) for query in _QUERIES)
        target_entries = code_model["configurations"][0]["targets"]
        names_by_id = {entry["id"]: entry["name"] for entry in target_entries}
        targets = {}
        for entry in target_entries:
            targets[entry["name"]] = _read_target(load(entry["jsonFile"]), names_by_id)
    except (OSError, ValueError, KeyError) as error:
        raise BuildError(
            "CMake's File API reply, which describes the build, is missing or cut short.",
            "If the disk is full, free some space.",
            id="cmake-reply-unreadable",
        ) from error

    tree_inputs = set()
    outside_inputs = []
    for entry in cmake_files["inputs"]:
        if not Path(entry["path"]).is_absolute():
            tree_inputs.add(entry["path"])
        if entry.get("isExternal") and not entry.get("isCMake"):
            outside_inputs.append(entry["path"])
    return CMakeConfiguration(
        cache={entry["name"]: entry["value"] for entry in cache["entries"]},
        targets=targets,
        inputs=frozenset(tree_inputs),
        outside_hashes=build_inputs.hash_paths(outside_inputs),
    )


def _read_target(reply: Any, names_by_id: Mapping[str, str]) -> CMakeTarget:
    """Return the target that a reply of the File API describes."""

    def collect(parent: Any, list_key: str, field: str) -> tuple[str, ...]:
        return tuple(entry[field] for entry in parent.get(list_key, ()))

    link_flags = collect(reply.get("link", {}), "commandFragments", "fragment")
    commands = [("link", " ".join(link_flags))]
    for group in reply.get("compileGroups", ()):
        flags = list(collect(group, "compileCommandFragments", "fragment"))
        flags += [shlex.quote(f"-D{define}") for define in collect(group, "defines", "define")]
        flags += [shlex.quote(f"-I{path}") for path in collect(group, "includes", "path")]
        commands.append((group["language"], " ".join(flags)))
    dependency_ids = collect(reply, "dependencies", "id")
    dependencies = tuple(names_by_id[target_id] for target_id in dependency_ids if target_id in names_by_id)
    return CMakeTarget(reply["type"], dependencies, collect(reply, "artifacts", "path"), tuple(commands))


def check_options_were_read(
    options: CMakeOptions, configured: CMakeConfiguration, output: str, source: Path, log: Path
) -> None:
    """Raise `BuildError` for an option of the recipe that the tree doesn't have.

    An option that has no effect on this build, or that the tree has deprecated, only gets a message.
    `output` is what CMake printed while configuring.
    """
    unused_list = re.search(r"were not used by the project:\s+((?:\w+\s+)+)", output)
    unused_names = set(unused_list[1].split()) if unused_list else set()
    for name in sorted(options.from_recipe & unused_names):
        if name.startswith(("GGML_CUDA", "CMAKE_CUDA")) and not is_true(options.values["GGML_CUDA"]):
            events.note(f"{name} has no effect on a CPU build.")
        elif _is_named_in_cmake_files(name, configured, source):
            events.warn(f"{name} has no effect with this build's other options.")
        else:
            similar_names = difflib.get_close_matches(name, set(configured.cache) - {name}, 1, 0.8)
            raise BuildError(
                f"This tree has no CMake option {name}.",
                f"Did you mean {similar_names[0]}?" if similar_names else "Remove it from build.cmake.",
                id="unknown-cmake-option",
                log=log,
            )
    if "GGML_CPU_ALL_VARIANTS" in unused_names:
        events.warn("This tree has no CPU variants, so build.cpu: all-variants gives its default CPU code.")
    for name in sorted(options.from_recipe):
        if deprecation := re.search(rf"\b{name} is deprecated.*", output):
            events.warn(f"This tree says: {deprecation[0]}.")


def _is_named_in_cmake_files(name: str, configured: CMakeConfiguration, source: Path) -> bool:
    texts = ((source / path).read_text(errors="replace") for path in configured.inputs)
    return any(re.search(rf"\b{name}\b", text) for text in texts)


def check_configuration(
    options: CMakeOptions, arch: Arch, configured: CMakeConfiguration, targets: Sequence[str], log: Path
) -> None:
    """Raise `BuildError` unless CMake configured the programs, options and compile flags that were asked for."""
    _check_programs_exist(configured, targets, log)
    _check_cache_values(options, configured, log)

    commands = configured.commands_of(targets)
    has_native_flag = any("=native" in flags for _, flags in commands)
    if has_native_flag and not is_true(options.values["GGML_NATIVE"]):
        raise _misconfigured(
            "the CPU code is native, not portable",
            log,
            hint="Set build.cpu to native, or remove the flag.",
            id="cpu-code-not-portable",
        )

    cuda_commands = [flags for language, flags in commands if language == "CUDA"]
    if bool(cuda_commands) != is_true(options.values["GGML_CUDA"]):
        problem = "the build has CUDA code" if cuda_commands else "the build has no CUDA code"
        raise _misconfigured(problem, log, id="cuda-switch-overridden")
    if not cuda_commands:
        return
    if arch.as_card:
        card_imitation.check_cuda_commands(arch, cuda_commands, log)
    else:
        _check_cuda_arches(options, cuda_commands, log)
    _check_cuda_graphs(options, cuda_commands, log)


def _check_programs_exist(configured: CMakeConfiguration, names: Iterable[str], log: Path) -> None:
    executables = [name for name, target in configured.targets.items() if target.type == "EXECUTABLE"]
    for name in names:
        if name in configured.targets:
            continue
        suggestions = difflib.get_close_matches(name, executables, 3)
        if not suggestions:
            suggestions = sorted(executables)[:8]
        raise _misconfigured(
            f"there is no program {name}",
            log,
            hint=f"Correct build.programs; the tree has {', '.join(suggestions)}.",
            id="unknown-program",
        )


def _check_cache_values(options: CMakeOptions, configured: CMakeConfiguration, log: Path) -> None:
    """Raise `BuildError` if the tree has forced an option to another value. Flags may be added to."""
    for name, requested in options.values.items():
        actual = configured.cache.get(name, requested)
        if requested.upper() in _BOOLEAN_VALUES:
            differs = is_true(actual) != is_true(requested)
        else:
            differs = _without_arch_suffixes(actual) != _without_arch_suffixes(requested)
        if differs and not name.endswith("_FLAGS"):
            raise _misconfigured(f"{name} is {actual}, not {requested}", log, id="cmake-option-overridden")


def _check_cuda_arches(options: CMakeOptions, cuda_commands: list[str], log: Path) -> None:
    """Raise `BuildError` unless the nvcc commands have the requested arches."""
    architectures = options.values["CMAKE_CUDA_ARCHITECTURES"]
    requested_sms = set(re.findall(r"\d+", architectures))
    for flags in cuda_commands:
        actual_sms = set(re.findall(r"\bsm_(\d+)", flags))
        if actual_sms != requested_sms:
            names = ", ".join(sorted(actual_sms)) or "none"
            raise _misconfigured(f"CUDA code is for arch {names}", log, id="cuda-arch-overridden")
        for suffixed_arch in re.findall(r"\d+[af]", architectures):
            if f"sm_{suffixed_arch}" not in flags:
                problem = f"CUDA code is not for arch {suffixed_arch}"
                raise _misconfigured(problem, log, id="cuda-arch-overridden")


def _check_cuda_graphs(options: CMakeOptions, cuda_commands: list[str], log: Path) -> None:
    """Raise `BuildError` unless the nvcc commands have the requested setting of CUDA graphs."""
    uses_graphs = any("-DGGML_CUDA_USE_GRAPHS" in flags.split() for flags in cuda_commands)
    if uses_graphs != is_true(options.values["GGML_CUDA_GRAPHS"]):
        state = "on" if uses_graphs else "off"
        raise _misconfigured(f"CUDA graphs are {state}", log, id="cuda-graphs-overridden")


def _misconfigured(
    problem: str, log: Path, *, id: str, hint: str = "Check the tree's CMake files, and any patch to them."
) -> BuildError:
    return BuildError(f"CMake did not configure what was asked: {problem}.", hint, id=id, log=log)


def _without_arch_suffixes(value: str) -> str:
    """Return the value without the suffix that trees add to an arch, as when they turn 120 into 120a."""
    return re.sub(r"(?<=\d)[af]-real", "-real", value)
