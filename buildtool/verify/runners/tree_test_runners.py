"""The runners of the source tree's own tests, which are the operator tests and the unit tests."""

from collections.abc import Mapping
from pathlib import Path

from buildtool.builder.build_store import StoredBuild
from buildtool.server.server_build import ServerBuild
from buildtool.source.gitstore import GitStore
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.result_types import CaseOutcome, OutcomeKind
from buildtool.verify.runners.conclude import result_without_comparison
from buildtool.verify.runners.operator_tests import OperatorBaseline, OperatorSuite, SuiteFinding
from buildtool.verify.runners.protocol import GroupOutcome, RunSetup
from buildtool.verify.runners.server_steps import make_basic_case
from buildtool.verify.runners.tree_programs import TreeProgramUnavailable
from buildtool.verify.runners.unit_tests import UnitTestSuite


class OperatorRunner:
    """The `Runner` that compares the outputs of the operator tests on one device, bit for bit."""

    def __init__(
        self, setup: RunSetup, group: CaseGroup, skipped_cases: frozenset[int] = frozenset()
    ) -> None:
        assert group.device
        git, reference = _sources_and_reference(setup)
        self._setup = setup
        suite = OperatorSuite(
            git, reference, group.device, group.tests, setup.timeout, setup.checkpoint, skipped_cases
        )
        self._baseline = OperatorBaseline(suite)

    def record_reference(self, group: CaseGroup) -> dict[str, str]:
        """Run the tests on the reference. Return the reason, under the case's name, if they are unavailable."""
        try:
            self._baseline.record()
        except TreeProgramUnavailable as reason:
            return {group.cases[0].name: str(reason)}
        return {}

    def compare(self, candidate: ServerBuild, group: CaseGroup) -> GroupOutcome:
        """Run the tests on a candidate, and return how its outputs compare with the reference's."""
        assert candidate.built
        baseline = self._baseline
        try:
            finding = baseline.check_candidate(candidate.built, group.variant)
        except TreeProgramUnavailable as reason:
            return GroupOutcome.without_comparison(group, "not applicable", str(reason))

        # Equal outputs say too little where an arm never came to some of the cases.
        is_partial = baseline.has_crashed or baseline.lacked_vram
        outcome_if_equal: OutcomeKind = "not applicable" if is_partial else "identical"
        outcome = _outcome_of_finding(
            self._setup, candidate, group, finding, outcome_if_equal, baseline.describe()
        )
        if not finding.compared or baseline.unsteady_operators or is_partial:
            return outcome
        return outcome.replace(
            kernels=finding.launched, shows_coverage=True, skipped_operator_cases=baseline.suite.skipped_cases
        )

    def replay_on_side_build(self, side_build: Path, group: CaseGroup, env: Mapping[str, str]) -> None:
        """Run the tests on the side build's libraries."""
        candidate = self._setup.pair.candidate.built
        assert candidate
        self._baseline.suite.run(candidate, {**group.variant, **env}, side_build)

    def close(self) -> None:
        """Do nothing, since the reference's outputs are kept only in memory."""


class UnitTestRunner:
    """The `Runner` that runs the reference's unit tests on a candidate's libraries."""

    def __init__(self, setup: RunSetup, group: CaseGroup) -> None:
        git, reference = _sources_and_reference(setup)
        self._setup = setup
        self._suite = UnitTestSuite(git, reference, group.tests, setup.timeout, setup.checkpoint)

    def record_reference(self, group: CaseGroup) -> dict[str, str]:
        """Run nothing and return no reasons, since the reference runs a test only after the candidate fails it."""
        return {}

    def compare(self, candidate: ServerBuild, group: CaseGroup) -> GroupOutcome:
        """Run the tests on a candidate. The outcome is a difference if it fails a test that the reference passes."""
        assert candidate.built
        finding, remark = self._suite.check_candidate(candidate.built, group.variant)
        return _outcome_of_finding(self._setup, candidate, group, finding, "passed", remark)

    def replay_on_side_build(self, side_build: Path, group: CaseGroup, env: Mapping[str, str]) -> None:
        """Raise `AssertionError`, since unit tests never count towards coverage."""
        raise AssertionError("A unit test does not compare every bit, so its lines are never counted.")

    def close(self) -> None:
        """Do nothing, since nothing is recorded."""


def _sources_and_reference(setup: RunSetup) -> tuple[GitStore, StoredBuild]:
    """Return the git store and the reference's build. A plan has tests only if both are on this machine."""
    assert setup.git and setup.pair.reference.built
    return setup.git, setup.pair.reference.built


def _outcome_of_finding(
    setup: RunSetup,
    candidate: ServerBuild,
    group: CaseGroup,
    finding: SuiteFinding,
    outcome_if_equal: OutcomeKind,
    remark: str,
) -> GroupOutcome:
    """Return the outcome of a group whose only case is a suite of tests. The remark explains a suite that passed."""
    (case,) = group.cases
    if finding.difference is None:
        outcome = outcome_if_equal if finding.compared else "not applicable"
        case_outcome = CaseOutcome.for_case(case, outcome, remark, rows_compared=finding.compared)
        return GroupOutcome(cases=(case_outcome,))

    case_outcome = CaseOutcome.for_case(case, "differs", finding.difference, rows_compared=finding.compared)
    basic_case = make_basic_case(setup, group)
    result = result_without_comparison(candidate, setup.pair.reference, basic_case, finding.difference)
    return GroupOutcome(cases=(case_outcome,), result=result.replace(verdict="differs", steady=True))
