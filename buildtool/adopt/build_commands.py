"""Reading the source, the patches and the build options from a script's git, patch and cmake commands."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from buildtool.adopt.launch_files import resolve_path
from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.adopt.shell_interpreter import COMPUTED, ShellCommand
from buildtool.builder import cmake_options
from buildtool.errors import UsageError
from buildtool.privacy import redaction
from buildtool.recipe import cuda_arch
from buildtool.recipe.schema import Build

_CLONE_FLAGS_WITH_VALUE = ("-b", "--branch", "--depth", "-o", "--origin", "-j", "--jobs", "--filter")
_CHAT_PAGE_OPTIONS = ("LLAMA_BUILD_UI", "LLAMA_BUILD_WEBUI", "LLAMA_USE_PREBUILT_UI")

# Returns the path on this machine for a path that a command names, which differs in a container.
PathLocator = Callable[[Path], Path]


def read_build_command(command: ShellCommand, locate: PathLocator, skeleton: RecipeSkeleton) -> bool:
    """Add to the skeleton what a command does to the source or the build, and return whether it is such a command."""
    program, *words = command.words
    if program == "git":
        _read_git(words, command, locate, skeleton)
    elif command.words[:3] == ("gh", "pr", "checkout") and words[-1].isdecimal():
        _clear_pin(skeleton)
        skeleton.source["pr"] = words[-1]
    elif program == "patch":
        _read_patches(words, command, locate, skeleton)
    elif program == "cmake":
        _read_cmake(words, skeleton)
    elif program in ("make", "ninja"):
        if any("=" in word for word in words):
            skeleton.note_not_carried(f"the options of {program}: give them under `build`")
    else:
        return False
    return True


def _read_git(
    words: Sequence[str], command: ShellCommand, locate: PathLocator, skeleton: RecipeSkeleton
) -> None:
    """Take the repository, the pin or the patches from the arguments of a git command."""
    while len(words) > 1 and words[0] in ("-C", "-c"):
        if words[0] == "-C":
            command = replace(command, folder=resolve_path(words[1], command.folder))
        words = words[2:]
    action, *args = words or [""]
    args_with_previous = list(zip(["", *args], args, strict=False))
    operands = [
        word
        for previous, word in args_with_previous
        if not word.startswith("-") and previous not in _CLONE_FLAGS_WITH_VALUE
    ]
    pull_request = re.search(r"\bpull/([0-9]+)/head", " ".join(args))
    if any(COMPUTED in word or "${" in word for word in args) and action not in ("apply", "am"):
        skeleton.note_not_carried(f"git {action}, whose arguments are not known")
    elif action == "clone" and operands:
        url = operands[0]
        if "llama" in skeleton.source.get("repo", "").lower() and "llama.cpp" not in url.lower():
            skeleton.note_not_carried(f"the clone of {url}, since a recipe has one source")
            return
        if redaction.redact(url) == url:
            is_relative = url.startswith(".")
            skeleton.source = {"repo": str(resolve_path(url, command.folder)) if is_relative else url}
        else:
            skeleton.note_not_carried("the address of git clone, which holds a secret")
        for previous, word in args_with_previous:
            if previous in ("-b", "--branch") or word.startswith("--branch="):
                _set_pin(word.removeprefix("--branch="), skeleton)
    elif action == "fetch" and pull_request and "pr" not in skeleton.source:
        _clear_pin(skeleton)
        skeleton.source["pr"] = pull_request[1]
    elif action in ("checkout", "switch", "reset") and _names_a_commit(args, operands):
        _set_pin(operands[-1], skeleton)
    elif action in ("apply", "am"):
        _read_patches(args, command, locate, skeleton)
    elif action != "fetch" or pull_request:
        ref = pull_request[0] if pull_request else ""
        skeleton.note_not_carried(f"git {action} {ref}".strip())


def _names_a_commit(words: Sequence[str], operands: Sequence[str]) -> bool:
    """Return whether a checkout moves to a pin. Other checkouts restore files, or move relative to HEAD."""
    return bool(operands) and "--" not in words and not re.search(r"^\.|HEAD|[~^]", operands[-1])


def _clear_pin(skeleton: RecipeSkeleton) -> None:
    """Remove all keys of the source but its repository."""
    skeleton.source = {key: value for key, value in skeleton.source.items() if key == "repo"}


def _set_pin(name: str, skeleton: RecipeSkeleton) -> None:
    """Pin the source to a commit, a tag or a branch, whichever the name looks like."""
    if re.fullmatch(r"[0-9a-f]{7,40}", name):
        skeleton.source["commit"] = name
    # After a pull request was fetched, any other name is just its local branch.
    elif "pr" not in skeleton.source:
        _clear_pin(skeleton)
        selector = "tag" if re.fullmatch(r"b[0-9]+|v[0-9.]+|tags/.*", name) else "branch"
        skeleton.source[selector] = name.removeprefix("origin/").removeprefix("tags/")


def _read_patches(
    words: Sequence[str], command: ShellCommand, locate: PathLocator, skeleton: RecipeSkeleton
) -> None:
    """Take the patch files from the arguments of `git apply`, `git am` or `patch`."""
    if {"--check", "--dry-run"}.intersection(words):
        return
    if {"-R", "--reverse"}.intersection(words):
        skeleton.note_not_carried("a patch that is applied in reverse")
        return
    patch_names = [word for word in words if word.endswith((".patch", ".diff", ".mbox"))]
    for name in patch_names or [command.input or COMPUTED]:
        path = locate(resolve_path(name, command.folder))
        if "*" in path.name:
            path = path.parent
        if os.path.exists(path):
            skeleton.patches.append(str(path))
        else:
            skeleton.note_not_carried(f"the patch {path.name}, which was not found: put it in patches/")


def _read_cmake(words: Sequence[str], skeleton: RecipeSkeleton) -> None:
    """Take the build options from the -D arguments of a cmake command."""
    defaults = cmake_options.choose_options(Build(), cuda_arch.Arch()).values
    for previous, word in zip(["", *words], words, strict=False):
        argument = f"-D{word}" if previous == "-D" else word
        definition = re.fullmatch(r"-D(\w+)(?::\w+)?=(.*)", argument)
        if not definition:
            continue
        name, value = definition.groups()
        if COMPUTED in value or "${" in value:
            skeleton.note_not_carried(f"the CMake option {name}, whose value is not known")
        elif name == "CMAKE_CUDA_ARCHITECTURES":
            _read_arches(value, skeleton)
        elif name == "GGML_CUDA_GRAPHS":
            skeleton.cuda_graphs = cmake_options.is_true(value)
        elif name in _CHAT_PAGE_OPTIONS:
            skeleton.builds_chat_page = skeleton.builds_chat_page or cmake_options.is_true(value)
        elif name == "GGML_NATIVE":
            skeleton.build["cpu"] = "native" if cmake_options.is_true(value) else "portable"
        elif name == "BUILD_SHARED_LIBS" and not cmake_options.is_true(value):
            skeleton.note_not_carried(
                "BUILD_SHARED_LIBS=OFF, since logits are read through a shared libllama"
            )
        elif name == "GGML_CUDA" and not cmake_options.is_true(value):
            skeleton.arches = ["cpu"]
        elif name != "GGML_CUDA" and defaults.get(name) != value:
            _read_cmake_option(name, value, skeleton)


def _read_arches(value: str, skeleton: RecipeSkeleton) -> None:
    """Take CMAKE_CUDA_ARCHITECTURES as one build for all the arches that it lists."""
    entry = "+".join(part.removesuffix("-real") for part in value.split(";"))
    try:
        cuda_arch.parse_arch(entry)
    except (ValueError, UsageError):
        skeleton.note_not_carried(f"CMAKE_CUDA_ARCHITECTURES={value}: give build.arch")
    else:
        skeleton.arches = [entry]


def _read_cmake_option(name: str, value: str, skeleton: RecipeSkeleton) -> None:
    """Put an option into `build.cmake`, unless it is secret or one that buildtool sets itself."""
    if redaction.is_secret_name(name) or redaction.redact(value) != value or name.endswith("_LAUNCHER"):
        skeleton.note_not_carried(f"the CMake option {name}")
        return
    try:
        cmake_options.choose_options(Build(cmake={name: value}), cuda_arch.Arch())
    except UsageError as error:
        skeleton.note_not_carried(f"the CMake option {name}. {error.hint}")
    else:
        skeleton.cmake[name] = value
