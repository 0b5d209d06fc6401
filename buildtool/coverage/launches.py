"""Listing the CUDA kernels that a program launches, through CUPTI and launches.c."""

from pathlib import Path

from buildtool import diagnosis, events, gpu, pypi, seals, store
from buildtool.builder import compilers, toolkit
from buildtool.changes import cubins
from buildtool.errors import BuildError

_SOURCE = Path(__file__).with_name("launches.c")
_FOLDERS = ("lib64", "lib", "extras/CUPTI/lib64", "targets/*/lib", "lib/*-linux-gnu")
_WHEELS = {11: "nvidia-cuda-cupti-cu11", 12: "nvidia-cuda-cupti-cu12", 13: "nvidia-cuda-cupti==13.0.*"}


def environment(listing: Path) -> dict[str, str]:
    """Return the variables with which a program lists its kernels in the file `listing`; none without CUPTI."""
    try:
        cupti = _cupti()
    except BuildError as error:
        events.warn(f"{error.message} {error.hint}")
        return {}
    return {
        "CUDA_INJECTION64_PATH": str(
            compilers.shared_library(_SOURCE, store.sha256(_SOURCE), "the kernel tracer")
        ),
        "BUILDTOOL_CUPTI": str(cupti),
        "BUILDTOOL_KERNELS": str(listing),
    }


def read(listing: Path) -> frozenset[str]:
    """Return the symbols of the kernels that were launched."""
    if not listing.exists():
        events.warn("CUPTI did not start, so no kernel counts as run there. Is another profiler attached?")
        return frozenset()
    return frozenset(map(cubins.plain_symbol, listing.read_text().split()))


def _cupti() -> Path:
    """The libcupti of an installed toolkit that the driver can run, else that of NVIDIA's wheel."""
    driver = min((card.cuda for card in gpu.cards()), default=max(_WHEELS))
    named, others = toolkit.installed()
    for kit in named + others:
        found = [path for folder in _FOLDERS for path in kit.root.glob(f"{folder}/libcupti.so.*")]
        if found and kit.release[0] == driver:
            return found[0]
    major = max(min(_WHEELS), min(driver, max(_WHEELS)))
    folder = store.hold(store.home() / "toolkits" / f"cupti-{major}")
    with store.lock("cupti", "CUPTI"):
        if not seals.is_there(folder):
            _install(_WHEELS[major], folder)
    return min(folder.glob("nvidia/*/lib/libcupti.so.*"))


def _install(wheel: str, folder: Path) -> None:
    log = store.new_log("cupti")
    with store.scratch("cupti") as work, events.step("Set up CUPTI from NVIDIA's wheel"):
        flags = ["--only-binary", ":all:", "--no-compile", "--no-deps", "--progress-bar", "off"]
        result = pypi.pip(["install", *flags, "--target", work / "wheel", wheel], log)
        if not result.ok:
            raise BuildError(
                f"Can't install CUPTI, which shows the kernels that ran: {diagnosis.diagnose(result.output).cause}",
                "Check pip's access to its index, or install a CUDA toolkit that has CUPTI.",
                log=log,
            )
        seals.move_in(work / "wheel", folder)
