"""Choosing a CUPTI, and what is said when it doesn't start.

There is no card here, so a few lines of C stand in for the driver: like it, they load the injection library.
"""

import os
import sys
from pathlib import Path

import pytest
from support import run

from buildtool.builder import toolkit
from buildtool.changes.affected import AffectedParts
from buildtool.coverage import cupti, launches
from buildtool.errors import MachineError
from buildtool.server.server_build import ServerBuild
from buildtool.system import gpu
from buildtool.targets import series_changes
from buildtool.verify.plan.build_pair import BuildPair

DRIVER = """
#include <dlfcn.h>
#include <stdlib.h>
int cuInit(int flags) {
    int (*initialize)(void) = dlsym(dlopen(getenv("CUDA_INJECTION64_PATH"), RTLD_NOW), "InitializeInjection");
    return !initialize();
}
"""
RTX_3090 = gpu.Card("RTX 3090", 86, "580.65", 13)
RTX_5080 = gpu.Card("RTX 5080", 120, "575.57", 12)
GTX_1080 = gpu.Card("GTX 1080", 61, "580.65", 13)


def compile_library(path, code):
    path.parent.mkdir(parents=True)
    path.with_name("source.c").write_text(code)
    run("gcc", "-shared", "-fPIC", path.with_name("source.c"), "-o", path, "-ldl")


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.card = RTX_3090
        self.toolkits = []

    def add_toolkit(self, version, sms, *, subscribe_code=0, enable_code=0):
        """Add a toolkit whose CUPTI answers with these codes, and return that library."""
        root = self.folder / version
        library = root / "lib64/libcupti.so.0"
        code = f"int cuptiSubscribe() {{ return {subscribe_code}; }}\n"
        code += f"int cuptiEnableCallback() {{ return {enable_code}; }}\n"
        compile_library(library, code)
        self.toolkits.append(toolkit.Toolkit(root, root / "bin/nvcc", version, sms))
        return library


@pytest.fixture
def driver(tmp_path, monkeypatch):
    compile_library(tmp_path / "driver/libcuda.so.1", DRIVER)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "driver"))
    monkeypatch.setattr(cupti, "wheel_requirements", lambda *arguments: {})
    yield tmp_path / "driver/libcuda.so.1"
    launches._trial_failure.cache_clear()


@pytest.fixture
def machine(driver, tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.setattr(gpu, "list_cards", lambda: (machine.card,))
    monkeypatch.setattr(toolkit, "find_installed_toolkits", lambda: (machine.toolkits, []))
    return machine


@pytest.mark.services
def test_doctor_gives_the_code_of_a_real_cupti_and_the_cure(cli, recipe, driver, monkeypatch):
    monkeypatch.setattr(gpu, "list_cards", lambda: (RTX_3090,))
    if not list(cupti.find_candidates()):
        pytest.skip("no installed toolkit has CUPTI")
    (check,) = (check for check in cli("doctor", recipe()).exits(0)["checks"] if check["name"] == "CUPTI")
    assert check["status"] == "warning"
    assert "cuptiSubscribe of " in check["detail"] and " returned CUPTI_ERROR_" in check["detail"]
    assert "Manage GPU Performance Counters" in check["fix"]


@pytest.mark.compile
def test_a_cupti_that_is_older_than_the_card_is_passed_over(machine):
    machine.card = RTX_5080
    machine.add_toolkit("12.0.76", (86, 90))
    machine.add_toolkit("13.0.88", (86, 90, 120))  # which the driver can't run
    suitable = machine.add_toolkit("12.8.93", (86, 90, 120))
    assert launches.tracer_environment(Path("kernels"))["BUILDTOOL_CUPTI"] == str(suitable)


@pytest.mark.compile
def test_the_next_cupti_is_tried_if_one_does_not_start(machine):
    machine.add_toolkit("13.0.88", (86,), subscribe_code=15)
    working = machine.add_toolkit("12.8.93", (86,))
    assert [(check.status, check.detail) for check in launches.doctor_checks()] == [
        ("ok", f"{working} starts")
    ]


@pytest.mark.compile
@pytest.mark.parametrize(
    ("codes", "cause", "cure"),
    [
        ({"subscribe_code": 39}, "cuptiSubscribe of .* \\(39\\)", "other profiler"),
        ({"enable_code": 35}, "cuptiEnableCallback of .* \\(35\\)", "NVreg_RestrictProfilingToAdminUsers=0"),
    ],
)
def test_each_code_has_its_cure(machine, codes, cause, cure):
    machine.add_toolkit("13.0.88", (86,), **codes)
    with pytest.raises(MachineError, match=cause) as raised:
        launches.require_cupti()
    assert cure in raised.value.hint


@pytest.mark.compile
def test_a_damaged_cupti_is_named(machine):
    library = machine.add_toolkit("13.0.88", (86,))
    library.write_bytes(b"")
    with pytest.raises(MachineError, match=f"{library}: file too short"):
        launches.require_cupti()


@pytest.mark.compile
def test_a_failure_in_the_server_alone_is_told_too(machine, driver, tmp_path, monkeypatch):
    machine.add_toolkit("13.0.88", (86,))
    variables = launches.tracer_environment(tmp_path / "kernels")
    variables["BUILDTOOL_CUPTI"] = str(machine.add_toolkit("12.8.93", (86,), subscribe_code=39))
    run(sys.executable, "-c", f"import ctypes; ctypes.CDLL('{driver}').cuInit(0)", env=os.environ | variables)
    warnings = []
    monkeypatch.setattr("buildtool.events.warn", warnings.append)
    assert launches.read_launched_kernels(tmp_path / "kernels") == frozenset()
    assert "(39)" in warnings[0] and "other profiler" in warnings[0]


@pytest.mark.parametrize(
    ("card", "driver_release", "requirements"),
    [
        (RTX_3090, (13, 2), ["nvidia-cuda-cupti==13.0.*", "nvidia-cuda-cupti<13.3"]),
        (RTX_5080, (12, 9), ["nvidia-cuda-cupti-cu12", "nvidia-cuda-cupti-cu12<12.10"]),
        (GTX_1080, (13, 0), ["nvidia-cuda-cupti-cu12"]),
    ],
)
def test_the_wheels_suit_the_card_and_the_driver(card, driver_release, requirements):
    assert list(cupti.wheel_requirements([card], driver_release).values()) == requirements


@pytest.mark.compile
def test_only_changed_kernels_need_cupti(machine):
    machine.add_toolkit("13.0.88", (86,), subscribe_code=15)
    build = ServerBuild(Path("llama-server"), cuda=True, built=object())
    pair = BuildPair(build, build, "unpatched")
    series_changes.require_tracing(None, pair, AffectedParts())
    with pytest.raises(MachineError, match="\\(15\\)"):
        series_changes.require_tracing(None, pair, AffectedParts(changes_kernels=True))
