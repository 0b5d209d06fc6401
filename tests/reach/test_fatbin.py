"""Unpacking device code from what a real nvcc makes. NVIDIA's cuobjdump says what is right."""

from importlib import metadata
from pathlib import Path

import pytest
from support import run

from buildtool.builder import toolkit
from buildtool.changes import fatbin
from buildtool.errors import BuildError

CONTAINER_MAGIC = bytes.fromhex("50ed55ba")
# The flags with which nvcc stores cubins as they are, with LZ4, and with Zstandard.
PACKINGS = {
    "plain": ["-no-compress"],
    "lz4": ["-Xfatbin=-compress-all", "-compress-mode=speed"],
    "zstd": ["-Xfatbin=-compress-all", "-compress-mode=size"],
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A library with a unit for each way of packing. Each unit has PTX, and cubins for two arches."""
    folder = tmp_path_factory.mktemp("fatbin")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("BUILDTOOL_HOME", str(folder / "home"))
        named, others = toolkit.find_installed_toolkits()
    nvcc = next((kit.nvcc for kit in named + others if 120 in kit.sms), None)
    if nvcc is None:
        pytest.skip("no nvcc for arch 120 is installed")
    arches = ["-gencode=arch=compute_86,code=[sm_86,compute_86]", "-gencode=arch=compute_120a,code=sm_120a"]
    for name, flags in PACKINGS.items():
        (folder / f"{name}.cu").write_text(f"__global__ void {name}(float *x) {{ x[0] *= 2; }}\n")
        run(nvcc, *arches, *flags, "-Xcompiler=-fPIC", "-c", f"{name}.cu", cwd=folder)
    run("g++", "-shared", *folder.glob("*.o"), "-o", folder / "libkernels.so")
    return folder / "libkernels.so"


@pytest.mark.services
def test_the_cubins_are_those_that_cuobjdump_unpacks(library, tmp_path):
    cuobjdump = next(file for file in metadata.files("nvidia-cuda-cuobjdump") if file.name == "cuobjdump")
    (tmp_path / "unpacked").mkdir()
    run(cuobjdump.locate(), "-xelf", "all", library, cwd=tmp_path / "unpacked")
    expected = [
        (86 if "sm_86" in path.name else 120, path.read_bytes()) for path in tmp_path.glob("unpacked/*")
    ]
    assert len(expected) == 2 * len(PACKINGS)
    assert sorted((cubin.sm, cubin.content) for cubin in fatbin.read_cubins(library)) == sorted(expected)


def test_a_file_with_no_device_code_has_no_cubins():
    for path in ("/bin/sh", __file__):
        assert list(fatbin.read_cubins(Path(path))) == []


@pytest.mark.services
@pytest.mark.parametrize(
    ("packing", "offset", "damage"),
    [
        ("plain", 4, b"\x02"),  # a later version of the container
        ("plain", 8, b"\xff\xff\xff"),  # more entries than the section holds
        ("plain", 20, b"\0\0\0\0"),  # an entry with no header
        ("zstd", 57, b"\0"),  # a compression that has no known flag
        ("zstd", 80, b"\0\0\0\0"),  # a payload that is no Zstandard frame
    ],
)
def test_device_code_that_cannot_be_read_is_never_passed_over(library, tmp_path, packing, offset, damage):
    content = bytearray(library.with_name(f"{packing}.o").read_bytes())
    start = content.index(CONTAINER_MAGIC) + offset
    content[start : start + len(damage)] = damage
    (tmp_path / "damaged.o").write_bytes(content)
    with pytest.raises(BuildError, check=lambda error: error.id == "cuda-kernels-unreadable"):
        list(fatbin.read_cubins(tmp_path / "damaged.o"))
