"""The summary of a verification, as the JSON of `verify` and the report of a benchmark give it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Self

from pydantic import Field

from buildtool.changes import cubins
from buildtool.coverage import coverage_report
from buildtool.coverage.coverage_report import PatchCoverage
from buildtool.formats.document import Document
from buildtool.recipe.schema import ReachRule, Requirement
from buildtool.server import flags
from buildtool.verify import judge
from buildtool.verify.judge import CheckResults, ProofResult, VerdictPolicy, VerdictStatus
from buildtool.verify.result_types import CaseOutcome, CaseResult, SmokeResult


class VerifySummary(Document):
    """A verdict, with the results and the figures behind it."""

    passed: bool
    verdict: VerdictStatus
    require: Requirement
    tokens_equal: bool | None
    rows_compared: int
    culprit: str | None
    # For each arch, the patches that touch no file that its build read.
    no_effect: dict[str, tuple[str, ...]]
    proofs: tuple[ProofResult, ...]
    # What the basic case overrides in the flags of each profile.
    overridden: tuple[str, ...]
    smoke: tuple[SmokeResult, ...]
    results: tuple[CaseResult, ...]
    cases: tuple[CaseOutcome, ...] = ()
    reach: tuple[PatchCoverage, ...] = ()
    # How much of each patch had to run. It only decides what is printed.
    reach_rule: ReachRule = Field(default="any", exclude=True)
    # The patches that the reference has too.
    fixes: tuple[str, ...] = ()
    # How much of the patches and of the plan ran, in words.
    reached: str = coverage_report.describe_coverage(None)
    # These two are numbers of cases.
    planned: int = 0
    completed: int = 0
    quick: bool = False
    left_out: tuple[str, ...] = ()
    profile_verdicts: dict[str, VerdictStatus] = Field(default_factory=dict)
    # A description of each difference that an earlier check recorded.
    known_differences: tuple[str, ...] = ()
    # For each arch whose CUDA kernels were traced, the names of those that the candidate launched.
    # All instances of a template have one name.
    launched_kernels: dict[str, tuple[str, ...]] = Field(default_factory=dict)

    @classmethod
    def from_results(
        cls,
        results: CheckResults,
        policy: VerdictPolicy,
        no_effect: Mapping[str, tuple[str, ...]],
        outcomes: Sequence[CaseOutcome],
        launched_symbols: Mapping[str, Collection[str]],
    ) -> Self:
        """Judge the results under a policy, and return the summary."""
        verdict = judge.judge(results, policy)
        tokens_equal = [result.tokens_equal for result in results.cases if result.tokens_equal is not None]
        culprits = [result.culprit for result in results.cases if result.culprit]
        return cls(
            passed=verdict.passed,
            verdict=verdict.status,
            require=policy.require,
            tokens_equal=all(tokens_equal) if tokens_equal else None,
            rows_compared=sum(result.rows_compared for result in results.cases),
            culprit=culprits[0] if culprits else None,
            no_effect=dict(no_effect),
            proofs=judge.summarize_proofs(results.cases),
            overridden=tuple(override.what for override in flags.PARITY_OVERRIDES),
            smoke=results.smoke,
            results=results.cases,
            reach=verdict.reach or (),
            reach_rule=policy.reach,
            fixes=verdict.fixes,
            reached=verdict.reached,
            cases=tuple(outcomes),
            planned=verdict.scope.planned,
            completed=verdict.scope.completed,
            quick=verdict.scope.quick,
            left_out=verdict.scope.left_out,
            profile_verdicts=verdict.profiles,
            known_differences=tuple(dict.fromkeys(difference.description for difference in results.known)),
            launched_kernels={arch: _kernel_names(symbols) for arch, symbols in launched_symbols.items()},
        )


def _kernel_names(symbols: Collection[str]) -> tuple[str, ...]:
    """Return the sorted names of some kernels, without their templates' arguments."""
    names = {kernel.name.partition("<")[0] for kernel in cubins.demangle_kernels(symbols)}
    return tuple(sorted(names))
