"""Concluding what the runs of a case show: a verdict with its reason, and the figures of the comparison."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

from buildtool.builder.kernels import selection
from buildtool.server.server_build import ServerBuild
from buildtool.verify.cases.server_case import ServerCase
from buildtool.verify.compare import compare_runs, runs_agree
from buildtool.verify.result_types import CaseResult, CaseVerdict, DifferenceKind, LoadedByArm, RunComparison
from buildtool.verify.runners.captured_rows import batch_widths, why_rows_are_degenerate, why_rows_are_missing
from buildtool.verify.runners.server_run import ServerRun

_RACE_REASON = "the candidate disagrees with itself, which points to a race"

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class CaseRuns:
    """Both arms' runs of the same requests. An arm has a second run only if it repeated them."""

    reference: ServerRun
    candidate: ServerRun
    reference_again: ServerRun | None = None
    candidate_again: ServerRun | None = None

    def only_scenario(self, name: str) -> "CaseRuns":
        """Return the runs with only the exchanges of one scenario."""
        return CaseRuns(
            self.reference.only_scenario(name),
            self.candidate.only_scenario(name),
            self.reference_again.only_scenario(name) if self.reference_again else None,
            self.candidate_again.only_scenario(name) if self.candidate_again else None,
        )

    def why_reference_is_unusable(self) -> str | None:
        """Return why nothing can be concluded from the reference's rows, or None if they are usable."""
        if self.reference_again and not runs_agree(self.reference, self.reference_again):
            return "the reference disagrees with itself"
        problem = why_rows_are_degenerate(self.reference)
        if problem:
            return f"in the reference, {problem}"
        return None


def result_without_comparison(
    candidate: ServerBuild, reference: ServerBuild, case: ServerCase, reason: str | None
) -> CaseResult:
    """Return the inconclusive result of a case that has no runs to compare."""
    return CaseResult(
        arch=candidate.arch,
        profile=case.profile.name,
        variant=case.variant,
        verdict="inconclusive",
        reason=reason,
        steady=None,
        culprit=None,
        tokens_equal=None,
        rows_compared=0,
        kernels={"candidate": _compiled_kernels(candidate), "reference": _compiled_kernels(reference)},
        proofs=_find_proofs_in_log(case, candidate, ""),
    )


def result_of_runs(
    candidate: ServerBuild, reference: ServerBuild, case: ServerCase, runs: CaseRuns
) -> CaseResult:
    """Compare the runs of a case, and return the result with its verdict."""
    missing_rows = _why_either_arm_lacks_rows(runs, whole_rows=case.is_basic)
    comparison = compare_runs(runs.reference, runs.candidate, with_rows=not missing_rows)
    self_comparison = None
    if runs.candidate_again:
        self_comparison = compare_runs(runs.candidate, runs.candidate_again)
    is_steady = self_comparison is None or self_comparison.is_equal
    reference_problem = runs.why_reference_is_unusable()

    verdict: CaseVerdict
    reason: str | None
    if reference_problem:
        verdict = "inconclusive"
        reason = reference_problem
    elif self_comparison and not is_steady:
        verdict = "differs"
        reason = _RACE_REASON
        # If only the candidate's second run shows the difference, its figures are the ones to report.
        if comparison.is_equal:
            comparison = self_comparison
    elif not comparison.is_equal:
        verdict = "differs"
        reason = _why_difference_is_unmeasured(comparison, runs.candidate, missing_rows)
    elif missing_rows:
        verdict = "inconclusive"
        reason = missing_rows
    elif not comparison.rows_compared:
        verdict = "inconclusive"
        reason = "no rows were compared"
    elif case.is_basic and case.profile.speculation and not runs.candidate.drafted:
        verdict = "inconclusive"
        reason = "no token was drafted, so speculation was not compared"
    else:
        verdict = "identical"
        reason = None

    return result_without_comparison(candidate, reference, case, reason).replace(
        **dict(comparison),
        verdict=verdict,
        steady=is_steady,
        proofs=_find_proofs_in_log(case, candidate, runs.candidate.read_log()),
        loaded=LoadedByArm(
            reference=runs.reference.loaded.all_hashes, candidate=runs.candidate.loaded.all_hashes
        ),
        tokens=runs.candidate.generated,
        drafted=runs.candidate.drafted,
        accepted=runs.candidate.accepted,
        long_prompt=runs.candidate.exchanges[-1].reply.prompt_tokens,
        batch_widths=batch_widths(runs.candidate),
        graph_replays=runs.candidate.graph_replays,
        launched=runs.candidate.launched,
    )


def _why_difference_is_unmeasured(
    comparison: RunComparison, candidate_run: ServerRun, missing_rows: str | None
) -> str | None:
    """Return why the rows can't show how large a difference is, or None if they can."""
    if missing_rows:
        return missing_rows
    degenerate_rows = why_rows_are_degenerate(candidate_run)
    if degenerate_rows:
        return degenerate_rows
    if comparison.first_answer and not comparison.first_row:
        return str(comparison.first_answer)
    return None


def merge_results(results: Sequence[CaseResult]) -> CaseResult:
    """Return one result for several results of the same profile and variant.

    The counts are summed, and the worst verdict stands.
    """
    first = results[0]
    if len(results) == 1:
        return first

    compared_results = [result for result in results if result.tokens_equal is not None]
    if not compared_results:
        compared_results = list(results)
    merged = first.replace(
        **dict(_sum_comparisons(compared_results)),
        steady=all(result.steady for result in compared_results),
        proofs=_merge_proofs(results),
        launched=frozenset(_concatenate(result.launched for result in results)),
        cases=_concatenate(result.cases for result in results),
        culprit=_first_present(result.culprit for result in results),
        first_tensor=_first_present(result.first_tensor for result in results),
        drift=_concatenate(result.drift for result in results),
        tokens=sum(result.tokens for result in results),
        drafted=sum(result.drafted for result in results),
        accepted=sum(result.accepted for result in results),
        batch_widths=tuple(sorted(set(_concatenate(result.batch_widths for result in results)))),
    )

    failed_results = [result for result in results if result.verdict in ("differs", "inconclusive")]
    if not failed_results:
        return merged
    # The reason of any failed result stays, since a weaker requirement accepts only a difference without one.
    return merged.replace(
        verdict=max((result.verdict for result in failed_results), key=get_args(CaseVerdict).index),
        reason=_first_present(result.reason for result in failed_results),
    )


def _sum_comparisons(comparisons: Sequence[RunComparison]) -> RunComparison:
    """Return one comparison with the summed counts, the gravest kind and the first differences of several."""
    kinds = [comparison.kind for comparison in comparisons if comparison.kind]
    return RunComparison(
        tokens_equal=all(comparison.tokens_equal for comparison in comparisons),
        kind=max(kinds, key=get_args(DifferenceKind).index, default=None),
        rows_compared=sum(comparison.rows_compared for comparison in comparisons),
        rows_differing=sum(comparison.rows_differing or 0 for comparison in comparisons),
        draft_rows_compared=sum(comparison.draft_rows_compared for comparison in comparisons),
        drafted_equal=all(comparison.drafted_equal for comparison in comparisons),
        text_equal=all(comparison.text_equal for comparison in comparisons),
        spelling_equal=all(comparison.spelling_equal for comparison in comparisons),
        first_row=_first_present(comparison.first_row for comparison in comparisons),
        flips=_concatenate(comparison.flips for comparison in comparisons),
        first_answer=_first_present(comparison.first_answer for comparison in comparisons),
    )


def _merge_proofs(results: Sequence[CaseResult]) -> dict[str, bool | None]:
    """Return the proofs of the first result, with each marked as logged if any of the results logged it."""
    proofs = dict(results[0].proofs)
    for name in proofs:
        if any(result.proofs.get(name) for result in results):
            proofs[name] = True
    return proofs


def _first_present(values: Iterable[_Value | None]) -> _Value | None:
    """Return the first value that is neither None nor empty, or None if there is no such value."""
    for value in values:
        if value:
            return value
    return None


def _concatenate(collections: Iterable[Iterable[_Value]]) -> tuple[_Value, ...]:
    """Return the items of all the collections in one tuple."""
    items: list[_Value] = []
    for collection in collections:
        items.extend(collection)
    return tuple(items)


def _why_either_arm_lacks_rows(runs: CaseRuns, *, whole_rows: bool) -> str | None:
    """Return why the rows of an arm don't account for all of its tokens, or None if both arms' rows do."""
    for arm, run in (("reference", runs.reference), ("candidate", runs.candidate)):
        reason = why_rows_are_missing(run, whole_rows=whole_rows)
        if reason:
            return f"in the {arm}, {reason}"
    return None


def _compiled_kernels(build: ServerBuild) -> Literal["all", "models"]:
    """Return "all" if a build has all CUDA kernels, or "models" if it has only those that its models need."""
    if selection.read_selection_of(build.binary):
        return "models"
    return "all"


def _find_proofs_in_log(case: ServerCase, candidate: ServerBuild, log_text: str) -> dict[str, bool | None]:
    """Return whether each proof's line is in the candidate's log, by the proof's name.

    The value is None if the proof was not due, or if its line is missing in a case that need not show it.
    """
    env = case.profile.env | case.variant
    logged_by_name: dict[str, bool | None] = dict.fromkeys(proof.name for proof in case.proofs)
    for proof in case.proofs:
        if not proof.is_due(env, cuda=candidate.cuda):
            continue
        is_logged = proof.log in log_text
        if is_logged or case.must_prove:
            logged_by_name[proof.name] = is_logged
    return logged_by_name
