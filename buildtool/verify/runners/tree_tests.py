"""The runners of the tree's own tests: those of the operators, and the unit tests."""

from collections.abc import Mapping
from pathlib import Path

from buildtool.builder.products import Built
from buildtool.server.target import Target
from buildtool.source.gitstore import GitStore
from buildtool.verify import operators, outcome, unittests
from buildtool.verify.operators import Finding
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.results import CaseOutcome, Outcome
from buildtool.verify.runners import server
from buildtool.verify.runners.protocol import GroupOutcome, RunSetup
from buildtool.verify.treetools import Unavailable


class OperatorRunner:
    def __init__(self, setup: RunSetup, group: CaseGroup) -> None:
        assert group.device
        git, reference = _sources(setup)
        self._setup = setup
        self._suite = operators.Suite(
            git, reference, group.device, group.tests, setup.timeout, setup.checkpoint
        )
        self._baseline = operators.Baseline(self._suite)

    def record(self, group: CaseGroup) -> dict[str, str]:
        try:
            self._baseline.record()
        except Unavailable as reason:
            return {group.cases[0].name: str(reason)}
        return {}

    def compare(self, candidate: Target, group: CaseGroup) -> GroupOutcome:
        assert candidate.built
        try:
            finding = self._baseline.check(candidate.built, group.variant)
        except Unavailable as reason:
            return GroupOutcome.without_comparison(group, "not applicable", str(reason))
        # Equal outputs say too little where the reference never came to some of the cases.
        if_equal: Outcome = "not applicable" if self._baseline.has_crashed else "identical"
        compared = _outcome(self._setup, candidate, group, finding, if_equal, self._baseline.describe())
        if not finding.compared or self._baseline.unsteady or self._baseline.has_crashed:
            return compared
        return compared.replace(kernels=finding.launched, shows_coverage=True)

    def replay(self, side_build: Path, group: CaseGroup, env: Mapping[str, str]) -> None:
        built = self._setup.pair.candidate.built
        assert built
        self._suite.run(built, {**group.variant, **env}, side_build)

    def close(self) -> None:
        pass


class UnitTestRunner:
    def __init__(self, setup: RunSetup, group: CaseGroup) -> None:
        git, reference = _sources(setup)
        self._setup = setup
        self._suite = unittests.Suite(git, reference, group.tests, setup.timeout, setup.checkpoint)

    def record(self, group: CaseGroup) -> dict[str, str]:
        return {}  # the reference runs a test only once the candidate has failed it

    def compare(self, candidate: Target, group: CaseGroup) -> GroupOutcome:
        assert candidate.built
        finding, remark = self._suite.check(candidate.built, group.variant)
        return _outcome(self._setup, candidate, group, finding, "passed", remark)

    def replay(self, side_build: Path, group: CaseGroup, env: Mapping[str, str]) -> None:
        raise AssertionError("A unit test does not compare every bit, so its lines are never counted.")

    def close(self) -> None:
        pass


def _sources(setup: RunSetup) -> tuple[GitStore, Built]:
    """Return the store of sources and the reference's build. A plan has tests only if both are here."""
    assert setup.git and setup.pair.reference.built
    return setup.git, setup.pair.reference.built


def _outcome(
    setup: RunSetup, candidate: Target, group: CaseGroup, finding: Finding, if_equal: Outcome, remark: str
) -> GroupOutcome:
    (case,) = group.cases
    if finding.difference is None:
        status = if_equal if finding.compared else "not applicable"
        return GroupOutcome(cases=(CaseOutcome.of_case(case, status, remark, rows=finding.compared),))
    listed = CaseOutcome.of_case(case, "differs", finding.difference, rows=finding.compared)
    result = outcome.not_compared(
        candidate, setup.pair.reference, server.basic_case(setup, group), finding.difference
    )
    return GroupOutcome(cases=(listed,), result=result.replace(verdict="differs", steady=True))
