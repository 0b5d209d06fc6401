"""CUDA toolkits and Node.js, set up from NVIDIA's wheels or conda-forge with no root, driver or GPU."""

import os
import re
import shutil
from pathlib import Path

from buildtool import diagnosis, events, gpu, ownership, process, pypi, seals, store
from buildtool.builder import compilers, cuda, toolkit
from buildtool.builder.toolkit import Toolkit
from buildtool.errors import BuildError, MachineError

_WHEELS, _CONDA = "13.0", "12.9"  # the default version of each kind; earlier wheels hold no nvcc
_CONDA_UNCOMPRESSED = "12.6"  # the newest whose builds every driver for CUDA 12 runs
OLDEST_SM_OF_WHEELS = 75
_PARTS = "nvcc,cudart,cublas,cccl,crt,nvvm,nvml"
_CONDA_PARTS = "cuda-nvcc-impl cuda-cudart-dev cuda-cccl libcublas-dev cuda-driver-dev cuda-nvml-dev"


def version_for(asked: str | None, sms: tuple[int, ...], card: gpu.Card | None) -> str | None:
    """The version to set up for these arches, and for this card's driver; None if there is no way to."""
    old_cards = min(sms) < OLDEST_SM_OF_WHEELS
    if asked is None:
        asked = "12" if old_cards or (card and card.cuda < 13) else "13"
        if card and card.cuda < 12:
            return None
    version = {"12": _CONDA, "13": _WHEELS}.get(asked, asked)
    if (
        asked == "12"
        and card
        and card.cuda == 12
        and not cuda.driver_runs_toolkit(card, cuda.FIRST_COMPRESSING_TOOLKIT)
    ):
        version = _CONDA_UNCOMPRESSED
    if _from_wheels(version):
        return None if old_cards else version
    return version if version.startswith("12.") and (_conda() or existing(version)) else None


def _from_wheels(version: str) -> bool:
    return int(version.partition(".")[0]) >= 13


def _conda() -> str | None:
    names = ("micromamba", "mamba", "conda", os.environ.get("CONDA_EXE", "conda"))
    return next(filter(None, map(shutil.which, names)), None)


def _folder(version: str) -> Path:
    return store.hold(store.home() / "toolkits" / f"cuda-{version}")


def existing(version: str) -> Toolkit | None:
    whole = _from_wheels(version) or (_folder(version) / "complete").exists()
    nvcc = _folder(version) / "bin/nvcc"
    if not whole or seals.is_damaged(_folder(version)) or not nvcc.is_file():
        return None
    return toolkit.inspect(nvcc, managed=True)


def clear(folder: Path) -> None:
    """Remove what an earlier attempt left in a toolkit's folder. A folder of the user's is refused."""
    if not ownership.claim_toolkit(folder):
        raise MachineError(
            f"{folder} is in the way of a managed toolkit. Nothing shows that buildtool made it, so it stays.",
            "Move or delete it, or set BUILDTOOL_HOME to another folder.",
        )
    shutil.rmtree(folder, ignore_errors=True)


def install(version: str) -> Toolkit:
    with store.lock(f"toolkit-{version}", f"the managed CUDA {version} toolkit"):
        if existing(version) is None:
            clear(_folder(version))
            if _from_wheels(version):
                with events.step(f"Set up CUDA {version} from NVIDIA's wheels (1 to 2 GB)"):
                    _install_wheels(version)
            else:
                with events.step(f"Set up CUDA {version} from conda-forge (1 to 2 GB)"):
                    _create_environment(
                        _folder(version),
                        [f"cuda-version={version}", *_CONDA_PARTS.split()],
                        f"CUDA {version}",
                        "Check build.cuda_toolkit and your access to conda-forge, or install a CUDA toolkit.",
                    )
    found = existing(version)
    if found is None or found.missing():
        raise BuildError(
            f"The managed toolkit in {_folder(version)} is incomplete or doesn't run here.",
            "Delete that folder and run again, or install a CUDA toolkit.",
        )
    return found


def program(package: str) -> Path | None:
    """Return the bin folder of a package such as nodejs=24, set up from conda-forge; None if there is no way to."""
    folder = store.hold(store.home() / "toolkits" / package.replace("=", "-"))
    with store.lock(f"toolkit-{folder.name}", package):
        if not (folder / "complete").exists() or seals.is_damaged(folder):
            if not _conda():
                return None
            clear(folder)
            with events.step(f"Set up {package} from conda-forge"):
                _create_environment(
                    folder, [package], package, "Check your access to conda-forge, or install it."
                )
    return folder / "bin"


def _create_environment(folder: Path, packages: list[str], what: str, hint: str) -> None:
    """Install from conda-forge. An environment can't be moved into place, so a last file marks it whole."""
    log = store.new_log("toolkit")
    flags = ["--yes", "--override-channels", "--channel", "conda-forge", "--prefix", str(folder)]
    result = process.run_logged([str(_conda()), "create", *flags, *packages], log)
    if not result.ok:
        raise diagnosis.failure(
            BuildError, f"Can't install {what} from conda-forge", result.output, hint, log
        )
    seals.seal(folder)
    (folder / "complete").touch()


def _install_wheels(version: str) -> None:
    log = store.new_log("toolkit")
    with store.scratch("toolkit") as work:
        flags = ["--only-binary", ":all:", "--no-compile", "--progress-bar", "off"]
        result = pypi.pip(["install", *flags, "--target", work, f"cuda-toolkit[{_PARTS}]=={version}.*"], log)
        nvcc = next(work.glob("nvidia/*/bin/nvcc"), None)
        if not result.ok or nvcc is None:
            hint = "Check build.cuda_toolkit and pip's access to its index, or install a CUDA toolkit."
            raise diagnosis.failure(
                BuildError, f"Can't install CUDA {version} with pip", result.output, hint, log
            )
        root = nvcc.parent.parent
        # A wheel holds no symbolic link, and CMake and nvcc look for these.
        if not (root / "lib64").exists():
            (root / "lib64").symlink_to("lib")
        for name in toolkit.RUNTIME_LIBRARIES:
            link = root / "lib" / f"lib{name}.so"
            if not link.exists():
                link.symlink_to(min((root / "lib").glob(f"{link.name}.*")).name)
        write_driver_stub(root, log)
        seals.move_in(root, _folder(version))


def write_driver_stub(root: Path, log: Path) -> None:
    """Compile a libcuda to link against, with every function of cuda.h. It is never shipped or loaded."""
    header = (root / "include/cuda.h").read_text()
    declared = re.findall(r"CUDAAPI\s+(cu\w+)\s*\(", header)
    renamed = re.findall(r"#\s*define\s+cu\w+\s+(?:__CUDA_API_PT\w+\()?(cu\w+)", header)
    names = sorted({name + suffix for name in declared + renamed for suffix in ("", "_ptds", "_ptsz")})
    stubs = root / "lib/stubs"
    stubs.mkdir(exist_ok=True)
    stub_library_error = 34  # CUDA_ERROR_STUB_LIBRARY
    (stubs / "libcuda.c").write_text(
        "".join(f"int {n}(void) {{ return {stub_library_error}; }}\n" for n in names)
    )
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so", "libcuda.c"]
    result = process.run_logged(
        [compilers.c_compiler().path, *flags], log, env=compilers.environment(), cwd=stubs
    )
    if not result.ok:
        hint = "Check that the C compiler works."
        raise diagnosis.failure(BuildError, "Can't compile the libcuda link stub", result.output, hint, log)
    # The linker looks for this name when it links a program against a library that needs the driver.
    (stubs / "libcuda.so.1").symlink_to("libcuda.so")
