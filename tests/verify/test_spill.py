"""A reference that needs more VRAM than the candidate. tests/e2e/gpu/full_card.py has the same on a real card."""

import subprocess
from itertools import chain
from pathlib import Path

import pytest
from support import Series, run

from buildtool.builder import toolkit
from buildtool.server import spill
from buildtool.server.tap import TapCapture

ALLOCATE_THREE_BUFFERS = """
#include <stddef.h>
int cudaMalloc(void **, size_t), cudaFree(void *);
int main(void) {
    size_t sizes[] = {100, 3001, 2000};
    void *buffers[3];
    for (int i = 0; i < 3; i++) if (cudaMalloc(&buffers[i], sizes[i] << 20)) return 2;
    for (int i = 0; i < 3; i++) cudaFree(buffers[i]);
}
"""


@pytest.fixture
def against_greedy_reference(recipe, tmp_path):
    """Writes a recipe whose reference runs out of VRAM unless it spills so many MiB."""

    def write(needed_mib):
        (tmp_path / "greedy").mkdir()
        greedy = Series(tmp_path / "greedy")
        code = f"""
        const char *spilled = strstr(getenv("LD_PRELOAD") ?: "", "beside") ? getenv("BUILDTOOL_SPILL_MIB") : "0";
        if (atoi(spilled) < {needed_mib}) return fputs("cudaMalloc failed: out of memory\\n", stderr), 1;"""
        greedy.insert("greedy", "server/main.c", "/* before loading */", code)
        reference = recipe("greedy", patches=[greedy.folder])
        return recipe(verify={"reference": {"recipe": str(reference)}})

    return write


@pytest.mark.compile
def test_the_reference_spills_as_little_as_it_can(cli, against_greedy_reference):
    answer = cli("verify", against_greedy_reference(1500)).exits(0)
    assert answer["verdict"] == "identical"
    assert "2,048 MiB" in answer.said
    assert "4,096 MiB" not in answer.said


@pytest.mark.compile
def test_a_fault_is_found_against_a_reference_that_spills(cli, against_greedy_reference, patches):
    patches.after_each_row("fault", "((uint32_t *)row)[1] ^= 1;")
    cli("verify", against_greedy_reference(1500), "--no-blame").exits(7)


@pytest.mark.compile
def test_a_reference_that_never_fits_proves_nothing(cli, against_greedy_reference):
    assert cli("verify", against_greedy_reference(5000)).exits(8).error_id == "comparison-inconclusive"


@pytest.fixture
def allocate_with_spill(tmp_path):
    """Runs a program that allocates and frees three buffers, with 1,024 MiB to spill."""
    folders = [kit.root / "include" for kit in chain(*toolkit.find_installed_toolkits())]
    headers = [folder for folder in folders if b"TYPE_HOST_NUMA" in (folder / "cuda.h").read_bytes()]
    if not headers:
        pytest.skip("no toolkit of CUDA 12.2 or newer is installed")
    driver = tmp_path / "libcuda.so.1"
    source = Path(__file__).with_name("driver_stand_in.c")
    run("gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers[0]}", source, "-o", driver)
    (tmp_path / "allocate.c").write_text(ALLOCATE_THREE_BUFFERS)
    run("gcc", tmp_path / "allocate.c", driver, "-o", tmp_path / "allocate")
    capture = spill.with_spill(TapCapture(tmp_path / "capture"), 1024)

    def allocate(**env):
        env |= {"LD_LIBRARY_PATH": tmp_path, "LD_PRELOAD": capture.beside, **capture.settings}
        return subprocess.run([tmp_path / "allocate"], env=env, capture_output=True, text=True)

    return allocate


@pytest.mark.services
def test_only_the_first_large_buffer_is_split(allocate_with_spill):
    assert allocate_with_spill().stdout.splitlines() == [
        "cudaMalloc 100",
        "1024 MiB of the host at 0",
        "1978 MiB of the card at 1024",
        "the card may use 3002 MiB",
        "cudaMalloc 2000",
        "cudaFree 100",
        "cudaFree 2000",
    ]


@pytest.mark.services
def test_a_driver_that_cannot_spill_reports_a_lack_of_memory(allocate_with_spill):
    result = allocate_with_spill(OLD_DRIVER="1")
    assert result.returncode == 2
    assert "cuMemCreate returned 1" in result.stderr
