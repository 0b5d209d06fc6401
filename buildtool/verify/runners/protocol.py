"""What every runner is given, does and returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from buildtool.document import Document
from buildtool.recipe.schema import Requirement
from buildtool.server.target import Target
from buildtool.source.gitstore import GitStore
from buildtool.verify import judge
from buildtool.verify.pair import BuildPair
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.results import CaseOutcome, CaseResult, Outcome, SmokeResult
from buildtool.verify.session import Checkpoint, carry_on


@dataclass(frozen=True)
class RunSetup:
    """What all the cases of a plan are run with."""

    pair: BuildPair
    timeout: float  # for loading, and for each request
    git: GitStore | None = None  # that holds both arms' sources, if they were built here
    patch_switches: frozenset[str] = frozenset()  # variables that the patches read with getenv
    checkpoint: Checkpoint = carry_on


class GroupOutcome(Document):
    """What one group of cases showed."""

    cases: tuple[CaseOutcome, ...]
    result: CaseResult | None = None  # the cases' sum; None if no server's output was compared
    smoke: SmokeResult | None = None  # of a profile's first group, and of any whose server failed
    kernels: frozenset[str] = frozenset()  # the symbols of the CUDA kernels that ran for compared output
    shows_coverage: bool = False  # whether all that it ran was compared, so that its lines count as checked
    unread_switches: frozenset[str] = frozenset()  # those that the candidate never asked for
    # What it takes to run the same scenarios again:
    accepts_at_random: bool = False
    dropped: tuple[str, ...] = ()  # the scenarios that the reference could not show

    @classmethod
    def without_comparison(cls, group: CaseGroup, outcome: Outcome, reason: str | None) -> Self:
        """Return the outcome of a group whose cases all fared alike, with nothing compared."""
        return cls(cases=tuple(CaseOutcome.of_case(case, outcome, reason) for case in group.cases))

    @property
    def has_crashed(self) -> bool:
        return self.smoke is not None and self.smoke.status == "failed"

    def passes(self, require: Requirement) -> bool:
        """Return whether every case was completed, and none showed more than the requirement allows."""
        if self.has_crashed or not all(case.is_completed for case in self.cases):
            return False
        return self.result is None or judge.accepts(self.result, require)


class Runner(Protocol):
    """Runs the cases of one batch. It records the reference when that is first needed, and only then."""

    def record(self, group: CaseGroup) -> dict[str, str]:
        """Run a group on the reference alone. Return why it can't show a case, by the name of each such case."""

    def compare(self, candidate: Target, group: CaseGroup) -> GroupOutcome:
        """Run a group on a candidate, and compare that with the reference. Raises `Stopped`."""

    def replay(self, side_build: Path, group: CaseGroup, env: Mapping[str, str]) -> None:
        """Run a group on the programs of a side build, which count their lines. Raises `SmokeError`."""

    def close(self) -> None:
        """Delete what was recorded."""
