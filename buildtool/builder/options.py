"""The CMake options of a build."""

import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass

from buildtool import text, vault
from buildtool.builder.toolchain import Toolchain
from buildtool.errors import UsageError
from buildtool.recipe.arch import Arch
from buildtool.recipe.schema import Build
from buildtool.source.gitstore import GitStore

# Options that follow from other recipe keys, or on which the checks depend: what to do instead.
_RESERVED = {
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
# Options that make the build download something that no pin covers.
_DOWNLOADS = (
    *("LLAMA_USE_PREBUILT_UI", "LLAMA_BUILD_UI", "LLAMA_CONNECT", "LLAMA_LLGUIDANCE"),
    *("LLAMA_BUILD_BORINGSSL", "LLAMA_BUILD_LIBRESSL", "GGML_CPU_KLEIDIAI", "GGML_CUDA_CCCL_VERSION"),
)
_PORTABLE_X86 = ("GGML_SSE42", "GGML_AVX", "GGML_AVX2", "GGML_BMI2", "GGML_FMA", "GGML_F16C")


@dataclass(frozen=True)
class Options:
    values: dict[str, str]  # the same on every machine; part of the build's key
    from_recipe: frozenset[str]


def is_native(values: Mapping[str, str]) -> bool:
    """Whether these options compile for this machine's own processor."""
    by_flag = any(re.search(r"-m(arch|cpu)=native", value) for value in values.values())
    return is_true(values["GGML_NATIVE"]) or by_flag


def is_true(value: str) -> bool:
    """Whether CMake takes this constant for true."""
    false = ("", "0", "OFF", "NO", "FALSE", "N", "IGNORE", "NOTFOUND")
    return value.upper() not in false and not value.endswith("-NOTFOUND")


def choose(settings: Build, arch: Arch) -> Options:
    def switch(on: object) -> str:
        return "ON" if on else "OFF"

    values = {
        "CMAKE_BUILD_TYPE": "Release",
        "BUILD_SHARED_LIBS": "ON",  # the logits tap needs a shared libllama
        "CMAKE_INSTALL_RPATH": "$ORIGIN",
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "FETCHCONTENT_FULLY_DISCONNECTED": "ON",
        "LLAMA_USE_PREBUILT_UI": "OFF",
        "LLAMA_BUILD_UI": "OFF",
        "LLAMA_BUILD_TESTS": switch(any(name.startswith("test-") for name in settings.programs)),
        "GGML_CCACHE": "OFF",
        "GGML_NATIVE": switch(settings.cpu == "native"),
        "GGML_CUDA": switch(arch.sms),
    }
    if settings.cpu == "all-variants":
        values |= {"GGML_BACKEND_DL": "ON", "GGML_CPU_ALL_VARIANTS": "ON"}
    elif settings.cpu == "portable" and platform.machine() == "x86_64":
        values |= dict.fromkeys(_PORTABLE_X86, "ON")
    if arch.sms:
        values["CMAKE_CUDA_ARCHITECTURES"] = ";".join(f"{name}-real" for name in arch.names)
        values["GGML_CUDA_GRAPHS"] = switch(settings.cuda_graphs)
    for name, value in settings.cmake.items():
        if text.is_secret(name):
            vault.seal(value)  # Logs then hide it where CMake or a compiler repeats it.
        if name in _RESERVED and not _agrees(value, values.get(name)):
            raise UsageError(f"build.cmake can't set {name} to {value}.", _RESERVED[name])
        # Ninja runs its commands through a shell, and CMake puts these into them unquoted.
        if re.search(r"_FLAGS|_LAUNCHER|_LIBRARIES$", name) and re.search(r"[;&|<>`$\n]", value):
            raise UsageError(
                f"build.cmake's {name} holds characters that a shell would act on.", "Remove them."
            )
        if name in _DOWNLOADS and is_true(value):
            instead = (
                "set build.web_ui to true" if name.endswith("_UI") else "vendor those files with a patch"
            )
            raise UsageError(
                f"build.cmake sets {name}, which makes the build download files that no pin covers.",
                f"Remove it, or {instead}.",
            )
    return Options(values | settings.cmake, frozenset(settings.cmake))


def _agrees(given: str, ours: str | None) -> bool:
    return given == ours or (ours in ("ON", "OFF") and is_true(given) == is_true(ours))


def in_trees_words(git: GitStore, tree: str, options: Options) -> dict[str, str]:
    """The options that a tree has under another name. Its hash stands for them in a build's key."""
    graphs = options.values.get("GGML_CUDA_GRAPHS")
    if graphs and git.grep(tree, r"option\(GGML_CUDA_USE_GRAPHS\b", "ggml/CMakeLists.txt"):
        return {"GGML_CUDA_USE_GRAPHS": graphs}
    return {}


def for_machine(options: Options, toolchain: Toolchain, workspace: str) -> dict[str, str]:
    """The options with this machine's paths added."""
    values = dict(options.values)
    values["CMAKE_C_COMPILER"] = str(toolchain.host.c.path)
    values["CMAKE_CXX_COMPILER"] = str(toolchain.host.cxx.path)

    def add(name: str, flag: str) -> None:
        quoted = f'"{flag}"' if " " in flag else flag
        values[name] = f"{values.get(name, '')} {quoted}".strip()

    # __FILE__ then reads the same in every workspace, so objects can be shared and name no home.
    add("CMAKE_C_FLAGS", f"-ffile-prefix-map={workspace}=..")
    add("CMAKE_CXX_FLAGS", f"-ffile-prefix-map={workspace}=..")
    if kit := toolchain.cuda:
        values["CMAKE_CUDA_COMPILER"] = str(kit.nvcc)
        values["CMAKE_CUDA_HOST_COMPILER"] = str(toolchain.host.cxx.path)
        values["CUDAToolkit_ROOT"] = str(kit.root)
        # The run path is $ORIGIN alone, so the linker is told where the libraries' own needs are.
        for library in (kit.library("libcudart.so"), kit.library("stubs/libcuda.so.1")):
            if library:
                add("CMAKE_EXE_LINKER_FLAGS", f"-Wl,-rpath-link,{library.parent}")
        if not kit.library("stubs/libcuda.so.1"):  # NVIDIA's stub lacks that name, and there may be no driver
            add("CMAKE_EXE_LINKER_FLAGS", "-Wl,--allow-shlib-undefined")
    return values
