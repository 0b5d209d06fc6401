"""`bench --kernel-times`. There is no card here, so cupti_stand_in.c makes the records that the real tracer reads."""

import subprocess
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pytest
from support import run

from buildtool.bench import kernel_times, timed_server
from buildtool.bench.arms import Arm, BenchPlan
from buildtool.bench.bench_report import ArmPair, KernelSample, KernelUse
from buildtool.builder import toolkit
from buildtool.coverage import launches
from buildtool.server.server_build import ServerBuild
from buildtool.system import gpu
from buildtool.targets import resolve
from buildtool.workflows import bench as workflow

BRIEF = ("--profile", "fixture", "--tokens", 4, "--raw", "--no-verify", "--fresh-only", "--kernel-times")
KERNELS = """
__global__ void norm(float *x) { *x *= 2; }
__global__ void matvec(float *x) { *x += STEP; }
"""


@pytest.fixture
def cuda_toolkit():
    for kit in chain(*toolkit.find_installed_toolkits()):
        if (kit.root / "include/cupti.h").exists():
            return kit
    pytest.skip("no installed toolkit has CUPTI's headers")


@pytest.fixture
def cupti_stand_in(cuda_toolkit, tmp_path, monkeypatch):
    library = tmp_path / "libcupti.so"
    source = Path(__file__).with_name("cupti_stand_in.c")
    run("gcc", "-shared", "-fPIC", f"-I{cuda_toolkit.root}/include", source, "-o", library, "-ldl")
    monkeypatch.setattr(launches, "require_cupti", lambda: library)
    return library


@pytest.fixture
def traced_bench(cli, recipe, cupti_stand_in, monkeypatch):
    monkeypatch.setattr(workflow, "gpu", type("OneCard", (), {"list_cards": lambda: ["card"]}))
    monkeypatch.setattr(timed_server, "_require_gpu_in_use", lambda *arguments: None)
    build_candidates = resolve.build_candidates
    monkeypatch.setattr(
        resolve,
        "build_candidates",
        lambda origin: [replace(build, cuda=True) for build in build_candidates(origin)],
    )
    return lambda *words: cli("bench", recipe(), *BRIEF, "--env", f"LD_PRELOAD={cupti_stand_in}", *words)


@pytest.mark.services
def test_a_copy_of_memory_is_recorded_apart_from_the_kernels(cupti_stand_in, tmp_path):
    timer = launches.KernelTimer(tmp_path)
    env = timer.environment() | {"LD_PRELOAD": str(cupti_stand_in)}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=env), timer.record() as recorded:
        pass
    copies = [launch for launch in recorded if launch.is_copy]
    assert copies == [launches.KernelLaunch(500_000, 1_500_000, 1, "copy from the card")]
    assert len(recorded) == 4


@pytest.mark.services
def test_kernels_that_replace_others_are_timed_before_and_after(traced_bench):
    answer = traced_bench("--variant", "FUSED=1", "--rounds", 3, "--save", "k.html", "--save", "k.md").exits(
        0
    )
    decode, prefill = answer["groups"][0]["kernel_times"]
    assert (decode["phase"], prefill["phase"], decode["same_output"]) == ("decode", "prefill", True)
    assert [
        (kernel["name"], kernel["difference"], kernel["before"], kernel["after"])
        for kernel in decode["kernels"]
    ] == [
        ("matvec", "only before", {"launches": 2, "ms": 5}, {"launches": 0, "ms": 0}),
        ("fused<4>", "only after", {"launches": 0, "ms": 0}, {"launches": 1, "ms": 3}),
    ]
    total = decode["total"]
    assert (total["before"]["ms"], total["after"]["ms"], total["change"]["verdict"]) == (6, 4, "faster")
    assert "the kernels that differ take 3.00 ms in FUSED=1 and 5.00 ms in the candidate" in answer["summary"]
    assert ("fused&lt;4&gt;" in Path("k.html").read_text(), "fused\\<4>" in Path("k.md").read_text()) == (
        True,
        True,
    )


@pytest.mark.services
def test_a_recording_that_fails_gives_its_cause_and_no_figure(traced_bench):
    answer = traced_bench("--variant", "FORBIDDEN=1", "--variant", "DROPPING=1", "--rounds", 1).exits(6)
    (group,) = answer["groups"]
    assert (answer.error_id, group["kernel_times"]) == ("kernels-not-timed", [])
    warnings = " ".join(group["warnings"])
    assert ("NVreg_RestrictProfilingToAdminUsers" in warnings, "dropped 7 records" in warnings) == (
        True,
        True,
    )
    assert traced_bench().exits(2).error_id == "kernel-times-needs-two-arms"


@pytest.mark.services
def test_a_kernel_is_listed_if_its_machine_code_changed(cuda_toolkit, tmp_path):
    Path("kernels.cu").write_text(KERNELS)
    plan = BenchPlan(pairs=[ArmPair(arm="after", against="before", kind="reference")])
    samples = []
    for step, name in enumerate(("before", "after"), 1):
        run(cuda_toolkit.nvcc, "-arch=sm_86", f"-DSTEP={step}", "-c", "kernels.cu", "-o", name)
        plan.arms.append(Arm(name, ServerBuild(tmp_path / name, cuda=True), None))
        kernels = dict.fromkeys(("_Z4normPf", "_Z6matvecPf"), KernelUse(launches=1, ms=step))
        samples.append(KernelSample(arm=name, round=1, phase="decode", output_hash="", kernels=kernels))
    (comparison,) = kernel_times.compare_kernels(plan, samples)
    assert [(kernel.name, kernel.difference, kernel.change.delta) for kernel in comparison.kernels] == [
        ("matvec", "code", -0.5)
    ]


def test_without_a_card_it_is_refused_before_anything_is_built(cli, recipe, fresh_home, monkeypatch):
    monkeypatch.setattr(gpu, "list_cards", lambda: ())
    assert cli("bench", recipe(), *BRIEF).exits(2).error_id == "kernel-times-needs-cuda"
    assert not list(fresh_home.glob("builds/*"))
