"""Machines that are short of something. The cards are stand-ins for NVML, since CI has none."""

import json
import os
from types import SimpleNamespace

import pynvml
import pytest
from support import free_port

from buildtool.builder import ninja
from buildtool.system import diagnosis, gpu

EXAMPLES = {known.id: known.example for known in diagnosis.load_known_errors()}


@pytest.fixture
def busy_card(monkeypatch):
    answers = {
        "Init": None,
        "Shutdown": None,
        "DeviceGetCount": 1,
        "DeviceGetHandleByIndex": 0,
        "DeviceGetName": "RTX 3090",
        "DeviceGetUUID": "GPU-1",
        "DeviceGetCudaComputeCapability": (8, 6),
        "SystemGetDriverVersion": "550.1",
        "SystemGetCudaDriverVersion": 12040,
        "DeviceGetMemoryInfo": SimpleNamespace(free=2**30, total=24 * 2**30),
        "DeviceGetComputeRunningProcesses": [SimpleNamespace(pid=os.getpid(), usedGpuMemory=23 * 2**30)],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *args, answer=answer: answer)
    gpu.list_cards.cache_clear()
    yield
    gpu.list_cards.cache_clear()


@pytest.mark.compile
def test_doctor_reports_each_part_with_its_fix(cli, busy_card, configure):
    configure(cache={"remote": f"redis://:hunter2@127.0.0.1:{free_port()}"})
    answer = cli("doctor", "--arch", "cpu").exits(0)
    checks = {check["name"]: check for check in answer["checks"]}
    assert {checks[name]["status"] for name in ("git", "cmake", "ninja", "compiler", "driver", "cache")} == {
        "ok"
    }
    assert "1,024 of 24,576 MiB free" in checks["card"]["detail"]
    assert f"(pid {os.getpid()}, 23,552 MiB)" in checks["card"]["detail"]
    assert checks["shared cache"]["status"] == "warning"
    assert all(check["fix"] for check in answer["checks"] if check["status"] != "ok")
    assert "hunter2" not in json.dumps(answer.data)


@pytest.mark.compile
def test_a_compiler_that_doesnt_work_stops_doctor_and_build(cli, recipe, tmp_path, monkeypatch):
    (tmp_path / "cxx").write_text('#!/bin/sh\nexec g++ -nostdinc++ "$@"\n')
    (tmp_path / "cxx").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "cxx"))
    for command, error_id in (("doctor", "doctor-check-failed"), ("build", "trial-compile-failed")):
        answer = cli(command, recipe()).exits(5)
        assert answer.error_id == error_id
        assert "trial compile" in answer.error
        assert "cstddef" in answer.error


@pytest.mark.parametrize(
    ("arch", "words"), [("130", "toolkit version"), ("nonsense", "valid values are cpu, native")]
)
def test_an_arch_that_is_none_lists_the_cards(cli, recipe, busy_card, arch, words):
    error = cli("build", recipe(), "--arch", arch).exits(2).error
    assert words in error
    assert "RTX 3090 (arch 86)" in error


def test_native_with_no_gpu(cli, recipe, no_gpu):
    assert cli("build", recipe(), "--arch", "native").exits(2).error_id == "native-arch-without-gpu"


@pytest.mark.parametrize(
    ("files", "jobs"),
    [
        ({"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ({"a/b/memory.max": str(4 * 2**30), "memory.max": "max"}, 2),
        ({"cpu/cpu.cfs_quota_us": "100000", "memory/memory.limit_in_bytes": str(2**62)}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1"}, 42),
    ],
)
def test_jobs_follow_memory_and_the_control_group(tmp_path, monkeypatch, files, jobs):
    for name, content in (files | {"own": "0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(ninja, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(ninja, "_OWN_CGROUPS_FILE", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 * 2**30))
    assert ninja.default_job_count() == jobs


@pytest.mark.compile
@pytest.mark.parametrize(("deaths", "code"), [(1, 0), (9, 5)])
def test_a_killed_compiler_is_retried_with_fewer_jobs(
    cli, recipe, tmp_path, monkeypatch, configure, deaths, code
):
    """GCC's own driver reports the kill, as it does when the kernel runs out of memory."""
    configure(cache={"engine": "none"})
    (tmp_path / "deaths").write_text("x\n" * deaths)
    scripts = {
        "killer": f'[ -s {tmp_path}/deaths ] && sed -i 1d {tmp_path}/deaths && kill -9 $$\nexec "$@"',
        "cc": f'case "$*" in *llama.c) exec gcc -wrapper {tmp_path}/killer "$@" ;; esac\nexec gcc "$@"',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    assert "Going on with --jobs 2: a compiler was killed" in cli("build", recipe(), "-j", 4).exits(code).said


@pytest.mark.compile
@pytest.mark.parametrize(
    ("known", "words"),
    [
        ("no-kernel-image", "--arch native"),
        ("driver-too-old", "Update the driver"),
        ("ptx-too-new", "PTX is newer"),
        ("gpu-memory", "RTX 3090 is also used by"),
        ("illegal-instruction", "instructions that this processor lacks"),
    ],
)
def test_what_a_card_or_processor_can_do_to_a_server(cli, recipe, patches, busy_card, known, words):
    real = known == "illegal-instruction"
    fault = "__builtin_trap();" if real else f'fputs("{EXAMPLES[known]}\\n", stderr); abort();'
    patches.insert("fault", "server/main.c", "/* before each request */", fault)
    assert words in cli("smoke", recipe(), "--profile", "fixture").exits(6).error
