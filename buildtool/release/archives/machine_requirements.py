"""Finding what a build needs of the machine that runs it, and whether this machine meets those needs."""

import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path

from buildtool.builder import cmake_options, compilers, cuda_compatibility
from buildtool.builder.build_store import StoredBuild
from buildtool.recipe.cuda_arch import Arch
from buildtool.release.archives import elf
from buildtool.release.archives.build_manifests import MachineRequirements
from buildtool.system import gpu

_FEATURE_OF_OPTION = {
    "GGML_SSE42": "sse4_2",
    "GGML_AVX": "avx",
    "GGML_AVX2": "avx2",
    "GGML_BMI2": "bmi2",
    "GGML_FMA": "fma",
    "GGML_F16C": "f16c",
    "GGML_AVX_VNNI": "avx_vnni",
    "GGML_AVX512": "avx512f",
    "GGML_AVX512_VBMI": "avx512vbmi",
    "GGML_AVX512_VNNI": "avx512_vnni",
    "GGML_AVX512_BF16": "avx512_bf16",
    "GGML_AMX_TILE": "amx_tile",
    "GGML_AMX_INT8": "amx_int8",
    "GGML_AMX_BF16": "amx_bf16",
}
# The features in /proc/cpuinfo whose instructions a compiler may use in a native build.
_COMPILER_FEATURES = re.compile(
    r"(sse|ssse|avx|amx|bmi|fma|asimd|sve|sme)\w*|f16c|popcnt|abm|movbe|gfni|xop|i8mm|bf16|fphp|atomics|lrcpc"
)


def find_requirements(built: StoredBuild) -> MachineRequirements:
    """Return what a build needs of a machine, as read from its CMake options and its ELF files."""
    build_record = built.record
    libraries, symbol_versions = _read_dynamic_dependencies(built.bin_dir / name for name in built.files)
    own_libraries = {*built.files, *build_record.links, *build_record.runtime}
    requires = MachineRequirements(
        machine=platform.machine(),
        cpu_features=tuple(sorted(_required_cpu_features(build_record.options))),
        glibc=_newest_version("GLIBC", symbol_versions),
        glibcxx=_newest_version("GLIBCXX", symbol_versions),
        libraries=tuple(sorted(libraries - own_libraries)),
        cuda_libraries=tuple(build_record.runtime),
        cuda=build_record.toolchain.cuda,
        driver=oldest_driver(built),
        sms=build_record.sms,
    )
    if build_record.suffixed:
        requires = requires.replace(suffixed=build_record.suffixed)
    return requires


def oldest_driver(built: StoredBuild) -> int | None:
    """Return the oldest NVIDIA driver that runs a build, or None for a CPU build or an unknown CUDA version."""
    cuda_version = built.record.toolchain.cuda
    if not cuda_version:
        return None
    cuda_major = _version_numbers(cuda_version)[0]
    return cuda_compatibility.oldest_driver(cuda_major, compressed=built.record.compressed)


def _required_cpu_features(options: dict[str, str]) -> list[str]:
    """Return the CPU features that a build with these options may use, by their names in /proc/cpuinfo."""
    if cmake_options.is_native(options):
        # The key of a native build includes the processor, so the build was made for this machine's.
        return [feature for feature in _read_cpu_features() if _COMPILER_FEATURES.fullmatch(feature)]
    return [
        feature
        for option, feature in _FEATURE_OF_OPTION.items()
        if cmake_options.is_true(options.get(option, ""))
    ]


def _read_dynamic_dependencies(files: Iterable[Path]) -> tuple[set[str], set[str]]:
    """Return the libraries and the symbol versions that the ELF files among `files` need."""
    libraries: set[str] = set()
    symbol_versions: set[str] = set()
    for path in files:
        linkage = elf.read_linkage(path)
        if linkage is None:
            continue
        for library, versions in linkage.needed_libraries.items():
            libraries.add(library)
            symbol_versions.update(versions)
    return libraries, symbol_versions


def _newest_version(prefix: str, symbol_versions: Iterable[str]) -> str | None:
    """Return the highest number among the symbol versions with a prefix, such as 2.34 for GLIBC_2.34."""
    versions = []
    for symbol_version in symbol_versions:
        if match := re.fullmatch(rf"{prefix}_([\d.]+)", symbol_version):
            versions.append(match[1])
    return max(versions, key=_version_numbers, default=None)


def _version_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def _read_cpu_features() -> list[str]:
    """Return the features of this machine's CPU."""
    return compilers.describe_cpu()["features"].split()


def _installed_glibc() -> str | None:
    """Return this machine's glibc as in "glibc 2.39", or None if it has another C library."""
    if "CS_GNU_LIBC_VERSION" not in os.confstr_names:
        return None
    return os.confstr("CS_GNU_LIBC_VERSION")


def list_unmet_requirements(requires: MachineRequirements) -> list[str]:
    """Return a clause for each reason why this machine can't run a build. The list is empty if none is known."""
    if requires.machine != platform.machine():
        return [f"it is for {requires.machine}, and this machine is {platform.machine()}"]
    reasons = []
    missing_features = sorted(set(requires.cpu_features) - set(_read_cpu_features()))
    if missing_features:
        reasons.append(f"this processor lacks {', '.join(missing_features)}")
    glibc = _installed_glibc()
    if requires.glibc and _version_numbers(glibc or "") < _version_numbers(requires.glibc):
        reasons.append(f"it needs glibc {requires.glibc}, and this machine has {glibc or 'none'}")
    arch = Arch(requires.sms, requires.suffixed)
    if arch.sms and requires.cuda:
        gpu_reason = why_no_card_can_run(arch, requires.cuda, requires.driver)
        if gpu_reason:
            reasons.append(gpu_reason)
    return reasons


def why_no_card_can_run(arch: Arch, cuda_version: str, required_driver: int | None) -> str | None:
    """Return a clause that says why no card of this machine can run a CUDA build, or None if some card can."""
    if not gpu.list_cards():
        return "this machine has no NVIDIA GPU or no driver"
    fitting_cards = [card for card in gpu.list_cards() if arch.runs_on(card.sm)]
    if not fitting_cards:
        return f"it fits none of this machine's cards: {gpu.describe_cards()}"
    card = fitting_cards[0]
    cuda_major = _version_numbers(cuda_version)[0]
    if not cuda_compatibility.can_driver_run_build(card, cuda_major, required_driver):
        needed = required_driver or "a newer one"
        return f"driver {card.driver} is too old for CUDA {cuda_version}, as built: it needs {needed}"
    return None
