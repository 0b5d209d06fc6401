"""The rules and the words of reach, on plain values."""

from buildtool.changes.change_set import Change, Kernel, Need, Place, Trace, Witness
from buildtool.coverage import report
from buildtool.coverage.report import Reach
from buildtool.verify import judge

KERNELS = (
    Kernel("narrow", "product<1>", "product.cuh"),
    Kernel("wide", "product<8>", "product.cuh"),
    Kernel("namesake", "product<1>", "other.cu"),
)


def rules_met(reach):
    return [rule for rule in ("any", "functions", "lines") if judge.reaches(reach, rule)]


def launching(*symbols):
    return Reach.of("86", Change("a.patch", kernels=KERNELS), Trace(kernels=frozenset(symbols)))


def test_a_kernel_template_counts_as_one_function():
    assert rules_met(launching()) == []
    assert rules_met(launching("narrow", "wide")) == ["any"]
    assert rules_met(launching("wide", "namesake")) == ["any", "functions"]
    assert rules_met(launching("wide").merged(launching("namesake"))) == ["any", "functions"]
    assert rules_met(launching("narrow", "wide", "namesake")) == ["any", "functions", "lines"]


def test_an_entry_of_the_last_release_opens_and_needs_every_instance():
    stored = launching("wide", "namesake").to_json()
    del stored["launched_templates"], stored["uncompiled"], stored["missed"][0]["template"]
    reach = Reach.model_validate(stored)
    assert reach.to_json() == stored
    assert rules_met(reach) == ["any"]
    assert rules_met(reach.merged(launching())) == ["any"]


def test_patches_that_were_not_compiled_are_named_for_their_arch():
    witness = Witness("a.c", (1,), Need.LINE)
    mixed = Change("mixed.patch", (Place("a.c", 1, "f", frozenset([witness])),), uncompiled=("a.cu",))
    changes = (mixed, Change("cuda.patch", uncompiled=("b.cu",)))
    reaches = [Reach.of("cpu", change, Trace(frozenset([witness]))) for change in changes]
    assert report.describe(reaches).endswith("; not compiled in this build: part of mixed.patch, cuda.patch")
    assert "; not compiled in the build for cpu: part of" in report.describe([*reaches, launching()])
