"""Chooses the compilers and the CUDA toolkit for a build."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool import events
from buildtool.builder import compilers, cuda_compatibility, managed_tools, toolkit
from buildtool.builder.compilers import HostCompilers
from buildtool.builder.toolkit import Toolkit
from buildtool.errors import BuildError
from buildtool.recipe.cuda_arch import Arch
from buildtool.state import store
from buildtool.system import diagnosis, gpu, process

# The oldest CUDA version that compiles for each of the newer arches.
_FIRST_TOOLKIT = {89: "11.8", 90: "11.8", 100: "12.8", 101: "12.8", 120: "12.8", 103: "12.9", 121: "12.9"}
# The oldest CUDA version that compiles for a family of arches, such as 120f.
_FIRST_WITH_FAMILIES = (12, 9)
# This needs the standard library of C++17.
_HOST_TRIAL_SOURCE = "#include <cstddef>\nstd::byte trial;\n"
# nvcc can clash with the system's larger headers.
_CUDA_TRIAL_SOURCE = "#include <cmath>\n#include <string_view>\nstd::string_view trial;\n"


@dataclass(frozen=True)
class ToolchainVersions:
    """The versions of a build's C compiler, C++ compiler and CUDA toolkit."""

    cc: str
    cxx: str
    cuda: str | None


@dataclass(frozen=True)
class Toolchain:
    """The host compilers of a build, and its CUDA toolkit unless it is a CPU build."""

    host: HostCompilers
    cuda: Toolkit | None

    def versions(self) -> ToolchainVersions:
        """Return the versions of the compilers and the toolkit."""
        return ToolchainVersions(
            self.host.c.version, self.host.cxx.version, self.cuda.version if self.cuda else None
        )


def prepare_toolchain(arch: Arch, wanted: str | None) -> Toolchain:
    """Return the toolchain for an arch, after installing a managed toolkit if that is the best choice.

    `wanted` is the recipe's build.cuda_toolkit.
    """
    if not arch.sms:
        return Toolchain(choose_host_compilers(None), None)
    choice = choose_toolkit(arch, wanted)
    kit = managed_tools.install_toolkit(choice) if isinstance(choice, str) else choice
    reason = _why_cannot_compile(kit, arch)
    if reason:
        raise _no_toolkit_error(arch, wanted, [f"managed CUDA {kit.version} {reason}"])
    events.note(f"Using {'the managed ' if kit.managed else ''}CUDA {kit.version} in {kit.root}.")
    return Toolchain(choose_host_compilers(kit), kit)


def choose_host_compilers(kit: Toolkit | None) -> HostCompilers:
    """Return the default compilers if they work with the toolkit, or else the newest installed gcc that does."""
    default = compilers.find_host_compilers()
    try:
        check_compiler_works(default, kit)
    except BuildError:
        for suffix in compilers.find_gcc_suffixes():
            host = compilers.find_host_compilers(suffix)
            with suppress(BuildError):
                check_compiler_works(host, kit)
                events.note(f"Using {host.cxx.path}, since a trial compile fails with {default.cxx.path}.")
                return host
        raise
    return default


def check_compiler_works(host: HostCompilers, kit: Toolkit | None) -> None:
    """Raise `BuildError` unless the compilers, with the toolkit if there is one, compile a few lines.

    A success is remembered, and so is a toolkit's refusal of a compiler's version.
    """
    memo_key = ("trial", host.identity, kit.identity() if kit else None)
    error_output = store.read_memo(*memo_key)
    if error_output is None:
        error_output = run_trial_compile(host, kit)
        if not error_output or diagnosis.diagnose(error_output).id == "host-compiler-too-new":
            store.write_memo(error_output, *memo_key)
    if error_output:
        tools = f"CUDA {kit.version} with {host.cxx.path}" if kit else host.cxx.path
        hint = "Install a working g++ for C++17."
        raise diagnosis.make_command_error(
            BuildError, f"A trial compile by {tools} failed", error_output, hint, id="trial-compile-failed"
        )


def run_trial_compile(
    host: HostCompilers, kit: Toolkit | None, launcher: Sequence[Path] = (), env: Mapping[str, str] = {}
) -> str:
    """Compile a few lines, with nvcc if there is a toolkit, and through `launcher` if it is given.

    Return the compiler's output if it fails, and the empty string if it succeeds.
    """
    if kit:
        source_name = "trial.cu"
        compiler = [str(kit.nvcc), f"-ccbin={host.cxx.path}"]
    else:
        source_name = "trial.cpp"
        compiler = [str(host.cxx.path)]
    flags = ["-std=c++17", "-MD", "-MF", "trial.d", "-c", source_name, "-o", "trial.o"]
    with store.scratch_folder("trial") as scratch:
        (scratch / source_name).write_text(_CUDA_TRIAL_SOURCE if kit else _HOST_TRIAL_SOURCE)
        result = process.run_captured(
            [*launcher, *compiler, *flags],
            env={**compilers.build_environment(), **env},
            cwd=scratch,
            timeout=600,
        )
        # A compiler cache may report success and lose the object file.
        if result.ok and (not launcher or (scratch / "trial.o").exists()):
            return ""
    return result.output or process.describe_exit(result.code)


def choose_toolkit(arch: Arch, wanted: str | None) -> Toolkit | str:
    """Return the best complete toolkit, or the version of the managed toolkit that has yet to be installed.

    `wanted` is the recipe's build.cuda_toolkit. If a card of this machine would run the build, a toolkit
    whose builds the card's driver runs is preferred.
    """
    named_toolkits: list[Toolkit] = []
    other_toolkits: list[Toolkit] = []
    wanted_version = None
    if wanted != "managed":
        named_toolkits, other_toolkits = toolkit.find_installed_toolkits()
        wanted_version = wanted
    wants_minor_version = "." in (wanted_version or "")
    card = next((card for card in gpu.list_cards() if arch.runs_on(card.sm)), None)

    rejections = []
    too_new_for_driver = []
    for kit in toolkit.without_duplicates(named_toolkits + other_toolkits):
        reason = _why_cannot_compile(kit, arch)
        if wanted_version and not f"{kit.version}.".startswith(f"{wanted_version}."):
            reason = f"is not the {wanted_version} that was asked for"
        is_users_choice = kit in named_toolkits or wants_minor_version
        if (
            not reason
            and not is_users_choice
            and card
            and not cuda_compatibility.can_driver_run_toolkit(card, kit.release)
        ):
            reason = f"is too new for driver {card.driver}"
            too_new_for_driver.append(kit)
        if not reason:
            return kit
        rejections.append(f"CUDA {kit.version} in {kit.root} {reason}")

    managed_version = managed_tools.choose_version(wanted_version, arch.sms, card)
    if managed_version is not None and _is_too_old_for(managed_version, arch):
        managed_version = None
    if too_new_for_driver and (managed_version is None or wanted_version == "13"):
        # The build warns that the driver can't run it.
        return too_new_for_driver[0]
    if managed_version is None:
        raise _no_toolkit_error(arch, wanted_version, rejections, card)

    managed_toolkit = managed_tools.find_managed_toolkit(managed_version)
    if managed_toolkit:
        return managed_toolkit
    for rejection in rejections:
        events.note(f"{rejection}.")
    return managed_version


def _is_too_old_for(version: str, arch: Arch) -> bool:
    """Return whether this version of CUDA came out before it could compile for the arch."""
    return any(_version_numbers(version) < _version_numbers(_FIRST_TOOLKIT.get(sm, "0")) for sm in arch.sms)


def _version_numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _why_cannot_compile(kit: Toolkit, arch: Arch) -> str | None:
    """Return why a toolkit can't build llama.cpp for an arch, to follow the toolkit's name, or None if it can."""
    missing_files = kit.missing_files()
    if missing_files:
        return f"lacks {', '.join(missing_files)}"
    unsupported = [str(sm) for sm in arch.sms if sm not in kit.sms]
    if kit.release < _FIRST_WITH_FAMILIES:
        unsupported += [name for name in arch.suffixed if name.endswith("f")]
    if unsupported:
        return f"can't compile for arch {', '.join(unsupported)}"
    return None


def _no_toolkit_error(
    arch: Arch, wanted: str | None, rejections: list[str], card: gpu.Card | None = None
) -> BuildError:
    """Return the error for an arch with no usable toolkit. `rejections` say why each toolkit was skipped."""
    hints = []
    if card and card.cuda < 13:
        hints.append(
            f"Driver {card.driver} runs CUDA {card.cuda} at most; "
            "to build for another machine, set build.cuda_toolkit to 13."
        )
    if any(name.endswith("f") for name in arch.suffixed):
        hints.append("A family of arches needs CUDA 12.9 or newer.")
    for sm in arch.sms:
        if sm < managed_tools.OLDEST_SM_OF_WHEELS:
            hints.append(f"Arch {sm} needs CUDA 12.9 or older.")
        elif sm in _FIRST_TOOLKIT:
            hints.append(f"Arch {sm} needs CUDA {_FIRST_TOOLKIT[sm]} or newer.")
    hints.append(
        "Install a toolkit and set CUDA_HOME. With micromamba or conda on PATH, CUDA 12 is set up for you."
    )
    what = f"CUDA {wanted} toolkit" if wanted else "CUDA toolkit"
    lines = [f"No usable {what} for arch {arch} was found.", *rejections]
    return BuildError("\n  ".join(lines), " ".join(hints), id="no-usable-toolkit")
