"""Configuring with CMake, and reading back what it really configured through its File API."""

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

from buildtool import diagnosis, events, process, store
from buildtool.builder import inputs
from buildtool.builder.options import Options, is_true
from buildtool.errors import BuildError

_API = ".cmake/api/v1"
_LINKED_TYPES = ("EXECUTABLE", "SHARED_LIBRARY", "MODULE_LIBRARY")
_QUERIES = ("codemodel-v2", "cache-v2", "cmakeFiles-v1")


def programs() -> tuple[Path, Path]:
    """The paths of CMake and Ninja. They come from wheels, so the system needs neither."""
    import cmake
    import ninja

    beside = shutil.which("ninja", path=ninja.BIN_DIR) or shutil.which("ninja") or "ninja"
    return Path(cmake.CMAKE_BIN_DIR, "cmake"), Path(beside)


@dataclass(frozen=True)
class Target:
    type: str
    needs: tuple[str, ...]  # other targets, by name
    artifacts: tuple[str, ...]  # paths in the build folder
    commands: tuple[tuple[str, str], ...]  # the language, or "link", and the flags


@dataclass(frozen=True)
class Configured:
    cache: dict[str, str]
    targets: dict[str, Target]
    inputs: frozenset[str]  # the files of the source tree that CMake read
    outside: dict[str, str]  # the hash of those from elsewhere, but for its own modules

    def closure(self, names: Iterable[str]) -> list[Target]:
        """These targets and all that they depend on."""
        found, pending = {}, list(names)
        while pending:
            name = pending.pop()
            if name not in found:
                found[name] = self.targets[name]
                pending += found[name].needs
        return list(found.values())

    def artifacts(self, names: Iterable[str], types: Sequence[str] = _LINKED_TYPES) -> list[str]:
        """What these targets' closure makes: by default, its programs and shared libraries."""
        return [path for target in self.closure(names) if target.type in types for path in target.artifacts]

    def search_folders(self) -> set[str]:
        """The folders that any compile or link command names, as after -I or -L."""
        commands = {flags for target in self.targets.values() for _, flags in target.commands}
        words = {re.sub(r"^-[A-Za-z]+", "", word) for flags in commands for word in shlex.split(flags)}
        return {word for word in words if word.startswith("/") and os.path.isdir(word)}


def configure(
    source: Path, build: Path, values: Mapping[str, str], env: Mapping[str, str], log: Path, *flags: str
) -> str:
    """Configure afresh, since a kept cache would hide a changed default. Returns what CMake printed."""
    (build / "CMakeCache.txt").unlink(missing_ok=True)
    for stale in (build / _API, *build.glob("CMakeFiles/[0-9]*.*")):
        shutil.rmtree(stale, ignore_errors=True)
    (build / _API / "query").mkdir(parents=True)
    for query in _QUERIES:
        (build / _API / "query" / query).touch()
    cmake, ninja = programs()
    definitions = [f"-D{name}={value}" for name, value in {**values, "CMAKE_MAKE_PROGRAM": ninja}.items()]
    result = process.run_logged(
        [cmake, "-S", source, "-B", build, "-G", "Ninja", *flags, *definitions], log, env=env
    )
    store.raise_if_full()  # CMake can end well with its files cut short
    if not result.ok:
        hint = "Check the recipe's build.cmake options and any patch to a CMake file."
        raise diagnosis.build_failure("CMake could not configure", result.output, hint, log)
    return result.output


def read_back(build: Path) -> Configured:
    reply = build / _API / "reply"

    def load(name: str) -> Any:
        return json.loads((reply / name).read_bytes())

    try:
        index = load(max(reply.glob("index-*.json")).name)["reply"]
        model, cache, files = (load(index[query]["jsonFile"]) for query in _QUERIES)
        listed = model["configurations"][0]["targets"]
        names = {entry["id"]: entry["name"] for entry in listed}
        targets = {entry["name"]: _read_target(load(entry["jsonFile"]), names) for entry in listed}
    except (OSError, ValueError, KeyError) as error:
        raise BuildError(
            "CMake's account of the build is missing or cut short.", "If the disk is full, free some."
        ) from error
    return Configured(
        {entry["name"]: entry["value"] for entry in cache["entries"]},
        targets,
        frozenset(entry["path"] for entry in files["inputs"] if not Path(entry["path"]).is_absolute()),
        inputs.hashes(e["path"] for e in files["inputs"] if e.get("isExternal") and not e.get("isCMake")),
    )


def _read_target(data: Any, names: Mapping[str, str]) -> Target:
    def each(parent: Any, key: str, field: str) -> tuple[str, ...]:
        return tuple(item[field] for item in parent.get(key, ()))

    commands = [("link", " ".join(each(data.get("link", {}), "commandFragments", "fragment")))]
    for group in data.get("compileGroups", ()):
        flags = list(each(group, "compileCommandFragments", "fragment"))
        flags += [shlex.quote(f"-D{define}") for define in each(group, "defines", "define")]
        flags += [shlex.quote(f"-I{path}") for path in each(group, "includes", "path")]
        commands.append((group["language"], " ".join(flags)))
    needs = tuple(names[key] for key in each(data, "dependencies", "id") if key in names)
    return Target(data["type"], needs, each(data, "artifacts", "path"), tuple(commands))


def check_options(options: Options, configured: Configured, output: str, source: Path, log: Path) -> None:
    """Fail on an option of the recipe that nothing read, and say which ones the tree has retired."""
    unused = re.search(r"were not used by the project:\s+((?:\w+\s+)+)", output)
    for name in sorted(options.from_recipe & set(unused[1].split() if unused else ())):
        if name.startswith(("GGML_CUDA", "CMAKE_CUDA")) and not is_true(options.values["GGML_CUDA"]):
            events.note(f"{name} has no effect on a CPU build.")
        elif any(
            re.search(rf"\b{name}\b", (source / f).read_text(errors="replace")) for f in configured.inputs
        ):
            events.warn(f"{name} has no effect with this build's other options.")
        else:
            near = difflib.get_close_matches(name, set(configured.cache) - {name}, 1, 0.8)
            raise BuildError(
                f"This tree has no CMake option {name}.",
                f"Did you mean {near[0]}?" if near else "Remove it from build.cmake.",
                log=log,
            )
    if "GGML_CPU_ALL_VARIANTS" in (unused[1].split() if unused else ()):
        events.warn("This tree has no CPU variants, so build.cpu: all-variants gives its default CPU code.")
    for name in sorted(options.from_recipe):
        if retired := re.search(rf"\b{name} is deprecated.*", output):
            events.warn(f"This tree says: {retired[0]}.")


def check_result(options: Options, configured: Configured, targets: Iterable[str], log: Path) -> None:
    """Fail unless the compile commands are those that were asked for."""

    def fail(message: str, hint: str = "Check the tree's CMake files, and any patch to them.") -> BuildError:
        return BuildError(f"CMake did not configure what was asked: {message}.", hint, log=log)

    for name in targets:
        if name not in configured.targets:
            known = [key for key, target in configured.targets.items() if target.type == "EXECUTABLE"]
            near = difflib.get_close_matches(name, known, 3) or sorted(known)[:8]
            raise fail(f"there is no program {name}", f"Correct build.programs; it has {', '.join(near)}.")
    for name, asked in options.values.items():
        got = configured.cache.get(name, asked)
        switch = asked.upper() in ("ON", "OFF", "TRUE", "FALSE", "YES", "NO", "1", "0")
        differs = is_true(got) != is_true(asked) if switch else _plain(got) != _plain(asked)
        if differs and not name.endswith("_FLAGS"):
            raise fail(f"{name} is {got}, not {asked}")
    commands = [command for target in configured.closure(targets) for command in target.commands]
    if options.values["GGML_NATIVE"] == "OFF" and any("=native" in flags for _, flags in commands):
        raise fail("the CPU code is native, not portable", "Set build.cpu to native, or remove the flag.")
    cuda = [flags for language, flags in commands if language == "CUDA"]
    if bool(cuda) != is_true(options.values["GGML_CUDA"]):
        raise fail("the build has CUDA code" if cuda else "the build has no CUDA code")
    if not cuda:
        return
    asked_sms = set(re.findall(r"\d+", options.values["CMAKE_CUDA_ARCHITECTURES"]))
    for flags in cuda:
        if (sms := set(re.findall(r"\bsm_(\d+)", flags))) != asked_sms:
            raise fail(f"CUDA code is for arch {', '.join(sorted(sms)) or 'none'}")
        for name in re.findall(r"\d+[af]", options.values["CMAKE_CUDA_ARCHITECTURES"]):
            if f"sm_{name}" not in flags:
                raise fail(f"CUDA code is not for arch {name}")
    graphs = any("-DGGML_CUDA_USE_GRAPHS" in flags.split() for flags in cuda)
    if graphs != is_true(options.values["GGML_CUDA_GRAPHS"]):
        raise fail(f"CUDA graphs are {'on' if graphs else 'off'}")


def _plain(value: str) -> str:
    """The value without the suffix that trees add to an arch, as when they turn 120 into 120a."""
    return re.sub(r"(?<=\d)[af]-real", "-real", value)
