"""Which uses of a changed constant have to run, when both a kernel and host code name it."""

import pytest

from buildtool.changes.change_set import (
    ChangedToken,
    CounterRequirement,
    Kernel,
    LineProbe,
    PatchChanges,
    UnitChange,
)
from buildtool.coverage import coverage_planning


@pytest.mark.parametrize(
    ("is_on_device", "kernel_file", "lines"),
    [(True, "conv.cu", [20]), (False, "conv.cu", [12, 20]), (True, "other.cu", [12, 20])],
)
def test_a_changed_kernel_stands_for_the_constants_of_its_file(is_on_device, kernel_file, lines):
    def probes(line, need):
        return frozenset([LineProbe("conv.cu", line, (line, line), need)])

    constant = ChangedToken("conv.cu", 12, None, probes(30, CounterRequirement.BLOCKS), device=is_on_device)
    statement = ChangedToken("conv.cu", 20, "launch", probes(20, CounterRequirement.LINE))
    unit = UnitChange("conv.o", frozenset([constant, statement]), (Kernel("conv", "conv", kernel_file),))
    counted_lines = {("conv.cu", 20): frozenset(), ("conv.cu", 30): frozenset()}
    plan = coverage_planning._plan_patch(None, 0, PatchChanges("p", (unit,)), counted_lines, None)
    assert [place.line for place in plan.places] == lines
