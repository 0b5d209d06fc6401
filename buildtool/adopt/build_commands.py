"""Reading the patches and the build options from a script's patch and cmake commands."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from buildtool.adopt.launch_files import resolve_path
from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.adopt.shell_interpreter import COMPUTED, ShellCommand
from buildtool.builder import cmake_options
from buildtool.errors import UsageError
from buildtool.privacy import redaction
from buildtool.recipe import cuda_arch
from buildtool.recipe.schema import Build

PROGRAMS = ("patch", "cmake", "make", "ninja")
# CMake takes the compilers and their flags from these variables.
_COMPILER_VARIABLES = ("CC", "CXX", "CUDACXX", "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "CUDAARCHS", "LDFLAGS")
_CHAT_PAGE_OPTIONS = ("LLAMA_BUILD_UI", "LLAMA_BUILD_WEBUI", "LLAMA_USE_PREBUILT_UI")

# Returns the path on this machine for a path that a command names, which differs in a container.
PathLocator = Callable[[Path], Path]


def read_build_command(command: ShellCommand, locate: PathLocator, skeleton: RecipeSkeleton) -> bool:
    """Add to the skeleton what a command does to the tree or the build, and return whether it is such a command."""
    program, *words = command.words
    if program == "patch":
        read_patches(words, command, locate, skeleton)
    elif program == "cmake":
        _read_cmake(words, skeleton)
        for name in filter(command.env.get, _COMPILER_VARIABLES):
            skeleton.note_not_carried(f"the variable {name} of cmake: give it under `build.cmake`")
        if any(word.startswith(("--preset", "--toolchain", "-C")) for word in words):
            skeleton.note_not_carried(
                "the options that cmake reads from a file: give them under `build.cmake`"
            )
    elif program in PROGRAMS:
        if any("=" in word for word in words):
            skeleton.note_not_carried(f"the options of {program}: give them under `build`")
    else:
        return False
    return True


def read_patches(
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
