"""Toolkit discovery. The toolkits are stand-ins, since no machine has all these broken ones."""

import os
import shutil

import pytest

from buildtool.builder import cuda_compatibility, toolchain, toolkit
from buildtool.errors import BuildError
from buildtool.recipe.cuda_arch import Arch
from buildtool.system import diagnosis, gpu

PARTS = (
    *(f"lib64/lib{name}.so" for name in toolkit.RUNTIME_LIBRARIES),
    *("lib64/stubs/libcuda.so", "include/cuda_runtime.h", "include/cublas_v2.h", "include/nvml.h"),
)


@pytest.fixture
def install(tmp_path, monkeypatch, no_gpu, fresh_home):
    monkeypatch.setattr(toolkit, "_USUAL_ROOTS", ())
    for name in ("CUDA_HOME", "CUDA_PATH", "CUDACXX", "CUDAToolkit_ROOT"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "tools").mkdir()
    for name in ("git", "env", "gcc", "g++", "as", "ld"):
        (tmp_path / "tools" / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tmp_path / "tools"))
    monkeypatch.delenv("CONDA_EXE", raising=False)

    def add(version, sms, without="?", then=""):
        root = tmp_path / version
        for name in ("bin/nvcc", *(part for part in PARTS if without not in part)):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        (root / "bin/nvcc").write_text(
            f"#!/bin/sh\necho V{version}.1 {' '.join(f'sm_{sm}' for sm in sms)}\n{then}\n"
        )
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


@pytest.mark.parametrize(
    ("arch", "asked", "words"),
    [
        (120, "12.4", "needs CUDA 12.8 or newer"),
        (61, None, "needs CUDA 12.9 or older"),
        (70, "13.0", "micromamba"),
    ],
)
def test_no_toolkit_fits(cli, recipe, install, arch, asked, words):
    install("12.4", (86,))
    install("13.0", (86, 120))
    answer = cli("build", recipe(build={"arch": arch, "cuda_toolkit": asked})).exits(5)
    assert f"can't compile for arch {arch}" in answer.error
    assert words in answer.error


@pytest.mark.compile
def test_the_choice_is_said_and_the_miscompiling_release_is_warned_of(cli, recipe, install, monkeypatch):
    monkeypatch.setattr(gpu, "list_cards", lambda: (gpu.Card("RTX 3090", 86, "550.1", 12),))
    root = install("13.2", (86,))
    for command in ("doctor", "build"):  # the build then fails, since this nvcc compiles nothing
        said = cli(command, recipe(build={"arch": 86})).exits(0 if command == "doctor" else 5).said
        assert f"CUDA 13.2.1 in {root}" in said
        assert "miscompile IQ3_S" in said
        assert "river 550.1 can't run" in said


@pytest.mark.compile
def test_a_glibc_too_new_for_the_toolkit_shows_before_the_build(cli, recipe, install):
    line = next(known.example for known in diagnosis.load_known_errors() if known.id == "glibc-too-new")
    install("12.8", (86,), then=f"""case "$*" in *trial*) echo '{line}'; exit 1 ;; esac""")
    answer = cli("build", recipe(build={"arch": 86})).exits(5)
    assert "clash with glibc 2.41" in answer.error
    assert "Configure" not in answer.said


@pytest.mark.parametrize(
    ("driver", "major", "managed", "installed"),
    [("535.1", 12, "12.6", "12.6"), ("550.1", 12, "12.9", "12.8.1"), ("580.1", 13, "13.0", "13.0.1")],
)
def test_the_toolkit_follows_the_driver(install, tmp_path, monkeypatch, driver, major, managed, installed):
    monkeypatch.setattr(gpu, "list_cards", lambda: (gpu.Card("RTX 3090", 86, driver, major),))
    monkeypatch.setattr(gpu, "driver_cuda_version", lambda: ())
    if major < 13:
        with pytest.raises(BuildError) as refusal:
            toolchain.choose_toolkit(Arch((86,)), None)
        assert "micromamba" in refusal.value.hint and driver in refusal.value.hint
    monkeypatch.setenv("CONDA_EXE", str(tmp_path / "tools/env"))
    assert toolchain.choose_toolkit(Arch((86,)), None) == managed
    assert toolchain.choose_toolkit(Arch((86,)), "13") == "13.0"
    assert toolchain.choose_toolkit(Arch((120,)), None) == "13.0"  # which is for another machine
    install("12.8", (86,)), install("13.0", (86,))
    choice = toolchain.choose_toolkit(Arch((86,)), None)
    assert getattr(choice, "version", choice) == installed


def test_a_family_needs_a_toolkit_that_knows_families(install):
    install("12.8", (120,))
    assert toolchain.choose_toolkit(Arch((120,), ("120f",)), None) == "13.0"


def test_a_toolkit_for_arm_servers(install, monkeypatch):
    root = install("13.0", (90,))
    (root / "targets/sbsa-linux").mkdir(parents=True)
    for old, new in (("lib64", "lib"), ("include", "include")):
        (root / old).rename(root / "targets/sbsa-linux" / new)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert toolchain.choose_toolkit(Arch((90,)), None).root == root


@pytest.mark.parametrize(
    ("major", "flags", "driver"),
    [
        (12, "-O3 -compress-mode=size", 550),
        (12, "-compress-mode=none", 525),
        (12, "", 525),
        (13, "-compress-mode=size", 580),
    ],
)
def test_the_oldest_driver_follows_the_compression(major, flags, driver):
    assert (
        cuda_compatibility.oldest_driver(major, compressed=cuda_compatibility.is_compressed([flags]))
        == driver
    )


@pytest.mark.parametrize(("name", "sm"), [("GGML_CUDA_CC_VOLTA", 70), ("CC_AMPERE", 80), ("OTHER", None)])
def test_the_tree_says_which_cards_use_graphs(tmp_path, name, sm):
    path = tmp_path / "ggml/src/ggml-cuda/ggml-cuda.cu"
    path.parent.mkdir(parents=True)
    path.write_text(f"if (devices[0].cc < {name}) {{\n  log();\n  graph->disable_due_to_gpu_arch = true;\n}}")
    assert cuda_compatibility.first_sm_with_graphs(tmp_path) == sm
