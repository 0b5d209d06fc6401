"""The protocol of runners, with the setup that they are given and the outcome that they return."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from buildtool.formats.document import Document
from buildtool.recipe.schema import Requirement
from buildtool.server.server_build import ServerBuild
from buildtool.source.gitstore import GitStore
from buildtool.verify import judge
from buildtool.verify.cases.request_session import Checkpoint, never_stop
from buildtool.verify.plan.build_pair import BuildPair
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.result_types import CaseOutcome, CaseResult, OutcomeKind, SmokeResult

# The reason that is given for a case that was not run because the work ended at a failure.
AFTER_FAILURE = "an earlier case failed"


@dataclass(frozen=True)
class RunSetup:
    """What all the cases of a plan are run with."""

    pair: BuildPair
    # The seconds that a server gets for loading, and again for each request.
    timeout: float
    # The git store holds the sources of both arms, if they were built here.
    git: GitStore | None = None
    # The environment variables that the patches read with getenv.
    patch_switches: frozenset[str] = frozenset()
    # It is called between requests, and raises `WorkStopped` to end the work.
    checkpoint: Checkpoint = never_stop


class GroupOutcome(Document):
    """What one group of cases showed."""

    cases: tuple[CaseOutcome, ...]
    # The sum of the cases' results, or None if no server's output was compared.
    result: CaseResult | None = None
    # A profile's first group has a smoke result, and so has any group whose server failed.
    smoke: SmokeResult | None = None
    # The symbols of the CUDA kernels that ran for compared output.
    kernels: frozenset[str] = frozenset()
    # Whether everything that the group ran was compared, so that the lines which it runs count as checked.
    shows_coverage: bool = False
    # The watched environment variables that the candidate never read.
    unread_switches: frozenset[str] = frozenset()

    # The remaining fields are needed to run the same cases again.
    accepts_at_random: bool = False
    # The names of the scenarios that the reference could not show.
    dropped: tuple[str, ...] = ()
    # The numbers of the operator tests' cases that aborted in the reference.
    skipped_operator_cases: frozenset[int] = frozenset()

    @classmethod
    def without_comparison(cls, group: CaseGroup, outcome: OutcomeKind, reason: str | None) -> Self:
        """Return the outcome of a group whose cases all fared alike, with nothing compared."""
        return cls(cases=tuple(CaseOutcome.for_case(case, outcome, reason) for case in group.cases))

    @property
    def has_crashed(self) -> bool:
        """Return whether the candidate's server failed."""
        return self.smoke is not None and self.smoke.status == "failed"

    def passes(self, require: Requirement) -> bool:
        """Return whether every case was completed, and none differed by more than the requirement allows."""
        if self.has_crashed or not all(case.is_completed for case in self.cases):
            return False
        return self.result is None or judge.accepts_result(self.result, require)


class Runner(Protocol):
    """Runs the groups of one batch. The reference is not run until its output is needed."""

    def record_reference(self, group: CaseGroup) -> dict[str, str]:
        """Run a group on the reference alone, and return the reason for each case that it can't show, by name.

        A build shows a case if it runs the case and gives output that is fit to compare.
        """

    def compare(self, candidate: ServerBuild, group: CaseGroup) -> GroupOutcome:
        """Run a group on a candidate, and return how it compares with the reference. Raises `WorkStopped`."""

    def replay_on_side_build(self, side_build: Path, group: CaseGroup, env: Mapping[str, str]) -> None:
        """Run a group on the programs of a side build, which count the lines that run. Raises `SmokeError`."""

    def close(self) -> None:
        """Delete what was recorded."""
