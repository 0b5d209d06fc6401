"""Chooses the CMake options of a build, and checks those that the recipe sets."""

import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass

from buildtool.builder.toolchain import Toolchain
from buildtool.errors import UsageError
from buildtool.privacy import redaction, vault
from buildtool.recipe.cuda_arch import Arch
from buildtool.recipe.schema import Build
from buildtool.source.gitstore import GitStore

# These options follow from other recipe keys, or the checks depend on them. Each hint says what to do instead.
_RESERVED_OPTION_HINTS = {
    "GGML_CUDA": "Use build.arch.",
    "CMAKE_CUDA_ARCHITECTURES": "Use build.arch.",
    "GGML_CUDA_GRAPHS": "Use build.cuda_graphs.",
    "GGML_NATIVE": "Use build.cpu.",
    "CMAKE_C_COMPILER": "Set CC in the shell.",
    "CMAKE_CXX_COMPILER": "Set CXX in the shell.",
    "CMAKE_CUDA_HOST_COMPILER": "Set CXX in the shell.",
    "CMAKE_CUDA_COMPILER": "Use build.cuda_toolkit, or set CUDA_HOME.",
    "CUDAToolkit_ROOT": "Use build.cuda_toolkit, or set CUDA_HOME.",
    "CMAKE_INSTALL_RPATH": "Remove it: a build must load its own libraries.",
    "CMAKE_BUILD_WITH_INSTALL_RPATH": "Remove it: a build must load its own libraries.",
}
# These options make the build download something that no pin covers.
_DOWNLOADING_OPTIONS = (
    "LLAMA_USE_PREBUILT_UI",
    "LLAMA_BUILD_UI",
    "LLAMA_CONNECT",
    "LLAMA_LLGUIDANCE",
    "LLAMA_BUILD_BORINGSSL",
    "LLAMA_BUILD_LIBRESSL",
    "GGML_CPU_KLEIDIAI",
    "GGML_CUDA_CCCL_VERSION",
)
_PORTABLE_X86_OPTIONS = ("GGML_SSE42", "GGML_AVX", "GGML_AVX2", "GGML_BMI2", "GGML_FMA", "GGML_F16C")
_FALSE_CONSTANTS = ("", "0", "OFF", "NO", "FALSE", "N", "IGNORE", "NOTFOUND")


@dataclass(frozen=True)
class CMakeOptions:
    """The CMake options of a build, without any path of this machine."""

    values: dict[str, str]  # the same on every machine, and part of the build's key
    from_recipe: frozenset[str]  # the names of the options that build.cmake sets


def is_native(values: Mapping[str, str]) -> bool:
    """Return whether these options compile for this machine's own processor."""
    has_native_flag = any(re.search(r"-m(arch|cpu)=native", value) for value in values.values())
    return is_true(values["GGML_NATIVE"]) or has_native_flag


def is_true(value: str) -> bool:
    """Return whether CMake takes this constant for true."""
    return value.upper() not in _FALSE_CONSTANTS and not value.endswith("-NOTFOUND")


def choose_options(settings: Build, arch: Arch) -> CMakeOptions:
    """Return the CMake options for a recipe's `build` section and an arch.

    Raise `UsageError` if build.cmake sets an option that is not allowed.
    """
    defaults = _default_options(settings, arch)
    for name, value in settings.cmake.items():
        if redaction.is_secret_name(name):
            # Logs then hide the value where CMake or a compiler repeats it.
            vault.mask(value)
        _check_recipe_option(name, value, defaults.get(name))
    return CMakeOptions(defaults | settings.cmake, frozenset(settings.cmake))


def _default_options(settings: Build, arch: Arch) -> dict[str, str]:
    """Return the options that follow from the arch and from the recipe's keys other than build.cmake."""
    values = {
        "CMAKE_BUILD_TYPE": "Release",
        "BUILD_SHARED_LIBS": "ON",  # the logits tap needs a shared libllama
        "CMAKE_INSTALL_RPATH": "$ORIGIN",
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "FETCHCONTENT_FULLY_DISCONNECTED": "ON",
        "LLAMA_USE_PREBUILT_UI": "OFF",
        "LLAMA_BUILD_UI": "OFF",
        "LLAMA_BUILD_TESTS": _on_or_off(any(name.startswith("test-") for name in settings.programs)),
        "GGML_CCACHE": "OFF",
        "GGML_NATIVE": _on_or_off(settings.cpu == "native"),
        "GGML_CUDA": _on_or_off(bool(arch.sms)),
    }
    if settings.cpu == "all-variants":
        values |= {"GGML_BACKEND_DL": "ON", "GGML_CPU_ALL_VARIANTS": "ON"}
    elif settings.cpu == "portable" and platform.machine() == "x86_64":
        values |= dict.fromkeys(_PORTABLE_X86_OPTIONS, "ON")
    if arch.sms:
        # CMake can't compile for one arch and assemble for another, so card_imitation.py tells nvcc itself.
        real_arches = ";".join(f"{name}-real" for name in arch.names)
        values["CMAKE_CUDA_ARCHITECTURES"] = "OFF" if arch.as_card else real_arches
        values["GGML_CUDA_GRAPHS"] = _on_or_off(settings.cuda_graphs)
    return values


def _on_or_off(is_on: bool) -> str:
    return "ON" if is_on else "OFF"


def _check_recipe_option(name: str, value: str, default: str | None) -> None:
    """Raise `UsageError` if build.cmake may not set this option to this value."""
    if name in _RESERVED_OPTION_HINTS and not _means_the_same(value, default):
        raise UsageError(
            f"build.cmake can't set {name} to {value}.",
            _RESERVED_OPTION_HINTS[name],
            id="reserved-cmake-option",
        )
    # Ninja runs its commands through a shell, and CMake puts these options into them unquoted.
    if re.search(r"_FLAGS|_LAUNCHER|_LIBRARIES$", name) and re.search(r"[;&|<>`$\n]", value):
        raise UsageError(
            f"build.cmake's {name} holds characters that a shell would act on.",
            "Remove them.",
            id="shell-syntax-in-cmake-option",
        )
    if name in _DOWNLOADING_OPTIONS and is_true(value):
        alternative = (
            "set build.web_ui to true" if name.endswith("_UI") else "vendor those files with a patch"
        )
        raise UsageError(
            f"build.cmake sets {name}, which makes the build download files that no pin covers.",
            f"Remove it, or {alternative}.",
            id="cmake-option-downloads",
        )


def _means_the_same(value: str, default: str | None) -> bool:
    """Return whether a value equals the default, or is another spelling of the same ON or OFF."""
    if default in ("ON", "OFF"):
        return is_true(value) == is_true(default)
    return value == default


def find_renamed_options(git: GitStore, tree: str, options: CMakeOptions) -> dict[str, str]:
    """Return the options that this tree knows under another name, with the tree's names.

    They are not in a build's key, since the tree's hash decides them.
    """
    graphs = options.values.get("GGML_CUDA_GRAPHS")
    if graphs and git.grep(tree, r"option\(GGML_CUDA_USE_GRAPHS\b", "ggml/CMakeLists.txt"):
        return {"GGML_CUDA_USE_GRAPHS": graphs}
    return {}


def with_machine_paths(options: CMakeOptions, toolchain: Toolchain, workspace: str) -> dict[str, str]:
    """Return the options' values with the paths of this machine's toolchain and workspace added."""
    values = dict(options.values)
    values["CMAKE_C_COMPILER"] = str(toolchain.host.c.path)
    values["CMAKE_CXX_COMPILER"] = str(toolchain.host.cxx.path)

    def append_flag(name: str, flag: str) -> None:
        quoted_flag = f'"{flag}"' if " " in flag else flag
        values[name] = f"{values.get(name, '')} {quoted_flag}".strip()

    # __FILE__ then reads the same in every workspace, so object files can be shared and name no home folder.
    append_flag("CMAKE_C_FLAGS", f"-ffile-prefix-map={workspace}=..")
    append_flag("CMAKE_CXX_FLAGS", f"-ffile-prefix-map={workspace}=..")

    kit = toolchain.cuda
    if kit:
        values["CMAKE_CUDA_COMPILER"] = str(kit.nvcc)
        values["CMAKE_CUDA_HOST_COMPILER"] = str(toolchain.host.cxx.path)
        values["CUDAToolkit_ROOT"] = str(kit.root)
        driver_stub = kit.find_library("stubs/libcuda.so.1")
        # The run path is $ORIGIN alone, so the linker is told where the libraries' own dependencies are.
        for library in (kit.find_library("libcudart.so"), driver_stub):
            if library:
                append_flag("CMAKE_EXE_LINKER_FLAGS", f"-Wl,-rpath-link,{library.parent}")
        # NVIDIA's own stub lacks the name libcuda.so.1, and the machine may have no driver.
        if not driver_stub:
            append_flag("CMAKE_EXE_LINKER_FLAGS", "-Wl,--allow-shlib-undefined")
    return values
