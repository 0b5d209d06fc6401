"""Toolkit discovery. The toolkits are stand-ins, since no machine has all these broken ones."""

import os

import pytest

from buildtool.build import toolchain, toolkit
from buildtool.errors import BuildError
from buildtool.recipe.arch import Arch

PARTS = (
    *(f"lib64/lib{name}.so" for name in toolkit.RUNTIME_LIBRARIES),
    *("lib64/stubs/libcuda.so", "include/cuda_runtime.h", "include/cublas_v2.h", "include/nvml.h"),
)


@pytest.fixture
def install(tmp_path, monkeypatch, no_gpu, fresh_home):
    monkeypatch.setattr(toolkit, "_USUAL_ROOTS", ())
    for name in ("CUDA_HOME", "CUDA_PATH", "CUDACXX", "CUDAToolkit_ROOT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))

    def add(version, sms, without="?"):
        root = tmp_path / version
        for name in ("bin/nvcc", *(part for part in PARTS if without not in part)):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        (root / "bin/nvcc").write_text(f"#!/bin/sh\necho V{version}.1 {' '.join(f'sm_{sm}' for sm in sms)}\n")
        (root / "bin/nvcc").chmod(0o755)
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{root}/bin")
        return root

    return add


def test_the_newest_complete_toolkit_that_fits_wins(install, monkeypatch):
    old, middle = install("12.0", (61, 86)), install("12.8", (86, 120))
    install("13.0", (86, 120), without="cublas")
    assert toolchain.choose_toolkit(Arch((86,)), None).root == middle
    assert toolchain.choose_toolkit(Arch((61,)), None).root == old
    assert toolchain.choose_toolkit(Arch((86,)), "12.0").root == old
    monkeypatch.setenv("CUDA_HOME", str(old))
    assert toolchain.choose_toolkit(Arch((86,)), None).root == old


def test_a_managed_toolkit_is_the_fallback(install):
    install("12.0", (61, 86))
    assert toolchain.choose_toolkit(Arch((120,)), None) == "13.0"
    assert toolchain.choose_toolkit(Arch((86,)), "managed") == "13.0"


def test_no_toolkit_fits(install):
    install("12.4", (86,))
    with pytest.raises(BuildError, match="can't compile for arch 120") as raised:
        toolchain.choose_toolkit(Arch((120,)), "12.4")
    assert "12.8 or newer" in raised.value.hint
