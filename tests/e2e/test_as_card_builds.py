"""--as-card with real nvcc, on the miniature project. With no GPU here, a stand-in answers for an H100."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import MINI, Series, run, write_recipe

from buildtool.changes import cubins
from buildtool.errors import PublishError
from buildtool.release.archives import build_manifests, machine_requirements
from buildtool.targets import resolve, series_changes
from buildtool.targets.project_loading import open_project
from buildtool.targets.verify_request import VerifyRequest, build_pair

ASKING_CODE = """
template <int A, int B> __global__ void tile(float *x) { x[0] = A + B; }

__global__ void by_arch(int *x) {
#if __CUDA_ARCH__ == 860
    x[0] = 1086;
#else
    x[0] = 1000;
#endif
}

extern "C" void ask(int *answers) {
    cudaDeviceProp properties;
    cudaGetDeviceProperties(&properties, 0);
    answers[0] = properties.major * 10 + properties.minor;
    answers[1] = properties.multiProcessorCount;
    answers[2] = properties.sharedMemPerBlockOptin;
    cudaDeviceGetAttribute(&answers[3], cudaDevAttrMultiProcessorCount, 0);
    cudaDeviceGetAttribute(&answers[4], cudaDevAttrCooperativeLaunch, 0);
    cuDeviceGetAttribute(&answers[5], CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&answers[6], tile<1, 2>, 128, 40000);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&answers[7], tile<1, 2>, 32, 0);
    answers[8] = cudaFuncSetAttribute(tile<1, 2>, cudaFuncAttributeMaxDynamicSharedMemorySize, 101376);
    answers[9] = cudaFuncSetAttribute(tile<1, 2>, cudaFuncAttributeMaxDynamicSharedMemorySize, 101377);
}
"""
H100_STAND_IN = """
#include <cuda_runtime_api.h>
#include <string.h>
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    *out = (struct cudaDeviceProp){.major = 9, .multiProcessorCount = 132, .sharedMemPerBlockOptin = 232448};
    return 0;
}
cudaError_t cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr what, int device) { *out = 132; return 0; }
int cuDeviceGetAttribute(int *out, int what, int device) { return *out = 0; }
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *kernel) {
    memset(out, 0, sizeof *out);
    return 0;
}
cudaError_t cudaFuncSetAttribute(const void *kernel, enum cudaFuncAttribute what, int value) { return 0; }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *out, const void *kernel, int threads, size_t bytes, unsigned flags) { *out = bytes ? 5 : 32; return 0; }
"""
ASK = """
import ctypes, os, sys
answers = (ctypes.c_int * 10)()
ctypes.CDLL(sys.argv[1], os.RTLD_LAZY).ask(answers)
print(list(answers))
"""


@pytest.fixture
def recipe(mini, tmp_path, no_gpu):
    """A miniature that asks about its card, and a patch that changes a kernel for arch 86 alone."""
    source = tmp_path / "repo"
    run("git", "clone", "-q", mini.path, source)
    repo = type(mini).at(source)
    code = (MINI / "cuda/kernel.cu").read_text() + ASKING_CODE
    commit = repo.commit({"cuda/kernel.cu": code})
    patches = Series(tmp_path / "patches", lambda name: code)
    patches.replace("for-86", "cuda/kernel.cu", "1086", "2086")
    return write_recipe(
        tmp_path / "cuda.yaml",
        source={"repo": source, "commit": commit},
        patches=[patches.folder],
        build={"arch": 86, "cuda_toolkit": "managed"},
    )


def ask_the_build(built, tmp_path):
    """Return what the build's CUDA code is told about the card, when the runtime answers as for an H100."""
    include = next((built.bin_dir / "libcudart.so.13").resolve().parent.parent.glob("include"))
    (tmp_path / "h100.c").write_text(H100_STAND_IN)
    stand_in = tmp_path / "libcuda.so.1"
    run(
        "gcc",
        "-shared",
        "-fPIC",
        f"-I{include}",
        "-Wl,-soname,libcuda.so.1",
        tmp_path / "h100.c",
        "-o",
        stand_in,
    )
    library = built.bin_dir / "libggml-cuda.so"
    env = {"PATH": os.environ["PATH"], "LD_PRELOAD": str(stand_in)}
    return json.loads(subprocess.check_output([sys.executable, "-I", "-c", ASK, library], env=env))


def test_both_arms_take_the_paths_of_a_3090(cli, recipe, tmp_path):
    answer = cli("verify", recipe, "--as-card", "rtx3090", "--arch", "90", "--target", "fixture:dense").exits(
        6
    )
    assert "not a run on an RTX 3090" in answer["reached"]

    project = open_project(str(recipe), arch=("90",), as_card="rtx3090")
    pair = build_pair(VerifyRequest.for_project(project, 60), resolve.resolve(project))
    for arm in (pair.candidate, pair.reference):
        assert ask_the_build(arm.built, tmp_path) == [86, 82, 101376, 82, 132, 6, 2, 16, 0, 1]
        extracted = cubins.extract_cubins([arm.binary.with_name("libggml-cuda.so")], tmp_path / "cubins")
        assert set(map(cubins.arch_of_cubin, extracted.values())) == {90}
        assert resolve.resolve(arm.binary).arch == "rtx3090-on-90"

    # The kernel counts as changed on the real card, although the patch changes nothing for arch 90.
    coverage_plan = series_changes.plan_coverage(project, pair)
    (change,) = coverage_plan.changes
    assert [kernel.name for kernel in change.kernels] == ["by_arch"]
    assert not coverage_plan.kernels_unchanged_on([90])

    built = pair.candidate.built
    requirements = machine_requirements.MachineRequirements.model_construct()
    with pytest.raises(PublishError) as raised:
        build_manifests.create_manifest("cuda", {}, project.series, built, requirements, ())
    assert raised.value.id == "imitation-not-publishable"


@pytest.mark.slow  # two more builds with nvcc
def test_each_card_and_the_native_build_are_apart(recipe, tmp_path):
    builds = {
        card: resolve.resolve(open_project(str(recipe), arch=("90",), as_card=card))
        for card in (None, "rtx3090", "rtx4090")
    }
    assert len({build.key for build in builds.values()}) == 3
    assert len({build.fingerprint for build in builds.values()}) == 3
    assert ask_the_build(builds["rtx4090"].built, tmp_path) == [89, 128, 101376, 128, 132, 9, 2, 24, 0, 1]
    assert ask_the_build(builds[None].built, tmp_path) == [90, 132, 232448, 132, 132, 0, 5, 32, 0, 0]
    assert not Path(builds[None].binary.with_name("as-card.txt")).exists()


@pytest.mark.slow  # another build with nvcc
def test_a_tree_that_never_asks_about_its_card_is_refused(cli, mini, tmp_path, no_gpu):
    path = write_recipe(
        tmp_path / "deaf.yaml",
        source={"repo": mini.path, "commit": mini.first},
        build={"cuda_toolkit": "managed"},
    )
    answer = cli("verify", path, "--as-card", "rtx3090", "--arch", "90", "--target", "fixture:dense")
    assert answer.exits(5).error_id == "tree-cannot-imitate-card"
