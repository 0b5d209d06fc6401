"""The rules and the words of reach, on plain values."""

from buildtool.changes.change_set import (
    ChangedLine,
    CounterRequirement,
    Coverage,
    CoverageCondition,
    Kernel,
    PatchCoveragePlan,
)
from buildtool.coverage import coverage_report
from buildtool.coverage.coverage_report import PatchCoverage
from buildtool.verify import judge

KERNELS = (
    Kernel("narrow", "product<1>", "product.cuh"),
    Kernel("wide", "product<8>", "product.cuh"),
    Kernel("namesake", "product<1>", "other.cu"),
)


def rules_met(reach):
    return [rule for rule in ("any", "functions", "lines") if judge.meets_reach_rule(reach, rule)]


def launching(*symbols):
    return PatchCoverage.from_trace(
        "86", PatchCoveragePlan("a.patch", kernels=KERNELS), Coverage(kernels=frozenset(symbols))
    )


def test_a_kernel_template_counts_as_one_function():
    assert rules_met(launching()) == []
    assert rules_met(launching("narrow", "wide")) == ["any"]
    assert rules_met(launching("wide", "namesake")) == ["any", "functions"]
    assert rules_met(launching("wide").merged_with(launching("namesake"))) == ["any", "functions"]
    assert rules_met(launching("narrow", "wide", "namesake")) == ["any", "functions", "lines"]


def test_an_entry_of_the_last_release_opens_and_needs_every_instance():
    stored = launching("wide", "namesake").to_json()
    del stored["launched_templates"], stored["uncompiled"], stored["missed"][0]["template"]
    reach = PatchCoverage.model_validate(stored)
    assert reach.to_json() == stored
    assert rules_met(reach) == ["any"]
    assert rules_met(reach.merged_with(launching())) == ["any"]


def test_patches_that_were_not_compiled_are_named_for_their_arch():
    witness = CoverageCondition("a.c", (1,), CounterRequirement.LINE)
    mixed = PatchCoveragePlan(
        "mixed.patch", (ChangedLine("a.c", 1, "f", frozenset([witness])),), uncompiled=("a.cu",)
    )
    changes = (mixed, PatchCoveragePlan("cuda.patch", uncompiled=("b.cu",)))
    reaches = [PatchCoverage.from_trace("cpu", change, Coverage(frozenset([witness]))) for change in changes]
    assert coverage_report.describe_coverage(reaches).endswith(
        "; not compiled in this build: cuda.patch, part of mixed.patch"
    )
    assert "; not compiled in the build for cpu: cuda.patch" in coverage_report.describe_coverage(
        [*reaches, launching()]
    )


def test_many_patches_that_were_not_compiled_are_given_by_number_where_that_is_clear():
    names = ["0001-mine.patch", "0001-shipped.patch", "0002-kernel.patch", "plain.patch"]
    changes = [PatchCoveragePlan(name, uncompiled=("a.cu",)) for name in names]
    reaches = [PatchCoverage.from_trace("cpu", change, Coverage(frozenset())) for change in changes]
    assert coverage_report.describe_coverage(reaches).endswith(
        ": 0001-mine.patch, 0001-shipped.patch, 0002, plain.patch"
    )
