"""A CUDA toolkit put together from NVIDIA's wheels: it needs no root, no driver and no GPU."""

import re
from pathlib import Path

from buildtool import diagnosis, events, process, pypi, store
from buildtool.build import compilers, toolkit
from buildtool.build.toolkit import Toolkit
from buildtool.errors import BuildError

DEFAULT_VERSION = "13.0"
OLDEST_SM = 75
_PARTS = "nvcc,cudart,cublas,cccl,crt,nvvm,nvml"


def offers(version: str) -> bool:
    """Earlier wheels hold no nvcc."""
    return int(version.partition(".")[0]) >= 13


def _folder(version: str) -> Path:
    return store.hold(store.home() / "toolkits" / f"cuda-{version}")


def existing(version: str) -> Toolkit | None:
    nvcc = _folder(version) / "bin/nvcc"
    return toolkit.inspect(nvcc, managed=True) if nvcc.is_file() else None


def install(version: str) -> Toolkit:
    with store.lock(f"toolkit-{version}", f"the managed CUDA {version} toolkit"):
        if not _folder(version).exists():
            with events.step(f"Set up CUDA {version} from NVIDIA's wheels (about 1 GB)"):
                _assemble(version)
    found = existing(version)
    if found is None or found.missing():
        raise BuildError(
            f"The managed toolkit in {_folder(version)} is incomplete or doesn't run here.",
            "Delete that folder and run again, or install a CUDA toolkit.",
        )
    return found


def _assemble(version: str) -> None:
    log = store.new_log("toolkit")
    with store.scratch("toolkit") as work:
        flags = ["--only-binary", ":all:", "--no-compile", "--progress-bar", "off"]
        result = pypi.pip(["install", *flags, "--target", work, f"cuda-toolkit[{_PARTS}]=={version}.*"], log)
        nvcc = next(work.glob("nvidia/*/bin/nvcc"), None)
        if not result.ok or nvcc is None:
            raise BuildError(
                f"Can't install CUDA {version} with pip: {diagnosis.diagnose(result.output).cause}",
                "Check build.cuda_toolkit and pip's access to its index, or install a CUDA toolkit.",
                log=log,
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
        store.folder("toolkits")
        root.rename(_folder(version))


def write_driver_stub(root: Path, log: Path) -> None:
    """A libcuda to link against, with every function of cuda.h. It is never shipped and never loaded."""
    declared = re.findall(r"CUDAAPI\s+(cu\w+)\s*\(", header := (root / "include/cuda.h").read_text())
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
        raise BuildError(
            f"Can't compile the libcuda link stub: {diagnosis.diagnose(result.output).cause}",
            "Check that the C compiler works.",
            log=log,
        )
    # The linker looks for this name when it links a program against a library that needs the driver.
    (stubs / "libcuda.so.1").symlink_to("libcuda.so")
