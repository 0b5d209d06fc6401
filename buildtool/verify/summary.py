"""The outcome of `verify`, as its JSON and a benchmark's report give it."""

from collections.abc import Mapping, Sequence
from typing import Self

from pydantic import Field

from buildtool.coverage import report
from buildtool.coverage.report import Reach
from buildtool.document import Document
from buildtool.recipe.schema import Requirement
from buildtool.server import flags
from buildtool.verify import judge
from buildtool.verify.judge import Policy, ProofResult, Results, Status
from buildtool.verify.results import CaseOutcome, CaseResult, SmokeResult


class Summary(Document):
    passed: bool
    verdict: Status
    require: Requirement
    tokens_equal: bool | None
    rows_compared: int
    culprit: str | None
    no_effect: dict[str, tuple[str, ...]]  # by arch
    proofs: tuple[ProofResult, ...]
    overridden: tuple[str, ...]
    smoke: tuple[SmokeResult, ...]
    results: tuple[CaseResult, ...]
    cases: tuple[CaseOutcome, ...] = ()
    reach: tuple[Reach, ...] = ()
    fixes: tuple[str, ...] = ()  # patches that the reference has too
    reached: str = report.describe(None)  # the totals in words
    planned: int = 0  # cases
    completed: int = 0
    quick: bool = False
    left_out: tuple[str, ...] = ()
    profile_verdicts: dict[str, Status] = Field(default_factory=dict)
    known_differences: tuple[str, ...] = ()  # in words

    @classmethod
    def of(
        cls,
        results: Results,
        policy: Policy,
        no_effect: Mapping[str, tuple[str, ...]],
        outcomes: Sequence[CaseOutcome],
    ) -> Self:
        verdict, cases = judge.judge(results, policy), results.cases
        tokens_equal = [case.tokens_equal for case in cases if case.tokens_equal is not None]
        return cls(
            passed=verdict.passed,
            verdict=verdict.status,
            require=policy.require,
            tokens_equal=all(tokens_equal) if tokens_equal else None,
            rows_compared=sum(case.rows_compared for case in cases),
            culprit=next((case.culprit for case in cases if case.culprit), None),
            no_effect=dict(no_effect),
            proofs=judge.proofs(cases),
            overridden=tuple(override.what for override in flags.PARITY),
            smoke=results.smoke,
            results=cases,
            reach=verdict.reach or (),
            fixes=verdict.fixes,
            reached=verdict.reached,
            cases=tuple(outcomes),
            planned=verdict.scope.planned,
            completed=verdict.scope.completed,
            quick=verdict.scope.quick,
            left_out=verdict.scope.left_out,
            profile_verdicts=verdict.profiles,
            known_differences=tuple(dict.fromkeys(known.description for known in results.known)),
        )
