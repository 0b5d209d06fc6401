"""Finding the CUPTI libraries that may suit this machine's cards and driver, and the hints for CUPTI's errors."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from buildtool import events
from buildtool.builder import managed_tools, toolkit
from buildtool.errors import MachineError
from buildtool.net import pypi
from buildtool.state import integrity, store
from buildtool.system import diagnosis, gpu

_TOOLKIT_FOLDERS = ("lib64", "lib", "extras/CUPTI/lib64", "targets/*/lib", "lib/*-linux-gnu")
_USUAL_WHEELS = {11: "nvidia-cuda-cupti-cu11", 12: "nvidia-cuda-cupti-cu12", 13: "nvidia-cuda-cupti==13.0.*"}

_ALLOW_COUNTERS_IN_WINDOWS = (
    "open the NVIDIA Control Panel in Windows, go to Developer, Manage GPU Performance Counters, "
    "allow access to all users, and run `wsl --shutdown`."
)
_USUAL_HINT = (
    f"Under WSL2, {_ALLOW_COUNTERS_IN_WINDOWS} Elsewhere, check that `nvidia-smi` works and that "
    "LD_LIBRARY_PATH names no `stubs` folder, or upgrade the driver."
)
_OTHER_MACHINE_HINT = "CUPTI can't trace this kind of GPU. Run the check on another machine."
# The keys are values of CUptiResult.
_HINTS_BY_CODE = {
    2: "This CUPTI doesn't know the card. Install a CUDA toolkit that supports it, with its CUPTI.",
    33: _OTHER_MACHINE_HINT,
    35: (
        f"Under WSL2, {_ALLOW_COUNTERS_IN_WINDOWS} Elsewhere, load the nvidia module with "
        "NVreg_RestrictProfilingToAdminUsers=0, or give a container --cap-add SYS_ADMIN."
    ),
    39: "Only one program can listen to CUPTI. Run without Nsight, cuda-gdb or any other profiler.",
    40: "Have the host's administrator allow profiling for this virtual GPU.",
    41: "Turn off the card's confidential computing mode, or run the check on another machine.",
    42: _OTHER_MACHINE_HINT,
}


def hint_for_error(code: int | None) -> str:
    """Return what the user can do about an error code of CUPTI, or about a failure that has no code."""
    return _HINTS_BY_CODE.get(code or 0, _USUAL_HINT)


def find_candidates() -> Iterator[Path]:
    """Yield the libraries that are worth trying, best first. A wheel is installed only once its turn comes.

    Raises `MachineError` if a wheel can't be installed.
    """
    cards = gpu.list_cards()
    yield from _installed_libraries(cards)
    for version, requirement in wheel_requirements(cards, gpu.driver_cuda_version()).items():
        yield _obtain_wheel_library(version, requirement)


def _installed_libraries(cards: Sequence[gpu.Card]) -> Iterator[Path]:
    """Yield the CUPTI of each toolkit that knows every card and that the driver runs."""
    named_toolkits, other_toolkits = toolkit.find_installed_toolkits()
    toolkits_by_root = {kit.root: kit for kit in named_toolkits + other_toolkits}
    for kit in sorted(toolkits_by_root.values(), key=lambda kit: kit.release[0], reverse=True):
        if all(card.sm in kit.sms and card.cuda >= kit.release[0] for card in cards):
            libraries: list[Path] = []
            for folder in _TOOLKIT_FOLDERS:
                libraries += kit.root.glob(f"{folder}/libcupti.so.*")
            yield from libraries[:1]


def wheel_requirements(cards: Sequence[gpu.Card], driver_release: tuple[int, ...]) -> dict[str, str]:
    """Return pip's requirement for each version of CUPTI that may suit these cards and the driver's CUDA release.

    The usual wheel comes first. Then comes the newest that is no newer than the driver, which knows
    the cards that came after the usual one.
    """
    major = min((card.cuda for card in cards), default=max(_USUAL_WHEELS))
    if any(card.sm < managed_tools.OLDEST_SM_OF_WHEELS for card in cards):
        # CUDA 13 dropped these cards.
        major = min(major, 12)
    major = min(major, max(_USUAL_WHEELS))
    major = max(major, min(_USUAL_WHEELS))
    requirements = {str(major): _USUAL_WHEELS[major]}
    if driver_release and driver_release[0] == major:
        package = _USUAL_WHEELS[major].partition("==")[0]
        minor = driver_release[1]
        requirements[f"{major}.{minor}"] = f"{package}<{major}.{minor + 1}"
    return requirements


def _obtain_wheel_library(version: str, requirement: str) -> Path:
    """Return the library of a CUPTI wheel, which is installed into the state folder if it is not there."""
    folder = store.mark_in_use(store.home() / "toolkits" / f"cupti-{version}")
    with store.named_lock("cupti", "CUPTI"):
        if not integrity.is_present(folder):
            _install_wheel(requirement, folder)
    return min(folder.glob("nvidia/*/lib/libcupti.so.*"))


def _install_wheel(requirement: str, folder: Path) -> None:
    log = store.create_log("cupti")
    with store.scratch_folder("cupti") as scratch, events.step("Set up CUPTI from NVIDIA's wheel"):
        flags = ["--only-binary", ":all:", "--no-compile", "--no-deps", "--progress-bar", "off"]
        result = pypi.run_pip(["install", *flags, "--target", scratch / "wheel", requirement], log)
        if not result.ok:
            cause = diagnosis.diagnose(result.output).cause
            raise MachineError(
                f"Can't install CUPTI, which shows the kernels that ran: {cause}",
                "Check pip's access to its index, or install a CUDA toolkit that has CUPTI and supports the card.",
                id="cupti-install-failed",
                log=log,
            )
        integrity.move_into_store(scratch / "wheel", folder)
