"""What the runs of a case show: a verdict with its reason, and the figures of the comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from buildtool.builder.kernels import selection
from buildtool.server.target import Target
from buildtool.verify import rows
from buildtool.verify.case import Case
from buildtool.verify.compare import agree, compare
from buildtool.verify.results import Arms, CaseResult, CaseVerdict, Comparison, Kind
from buildtool.verify.run import Run

RACE = "the candidate disagrees with itself, which points to a race"


@dataclass(frozen=True)
class Runs:
    """Runs of the same requests. An arm that did not run them again has no second run."""

    reference: Run
    candidate: Run
    reference_again: Run | None = None
    candidate_again: Run | None = None

    def only(self, scenario: str) -> "Runs":
        return Runs(
            self.reference.only(scenario),
            self.candidate.only(scenario),
            self.reference_again and self.reference_again.only(scenario),
            self.candidate_again and self.candidate_again.only(scenario),
        )

    def doubt(self) -> str | None:
        """Say why nothing can be concluded from the reference's rows; None if something can."""
        if self.reference_again and not agree(self.reference, self.reference_again):
            return "the reference disagrees with itself"
        if problem := rows.degenerate(self.reference):
            return f"in the reference, {problem}"
        return None


def not_compared(candidate: Target, reference: Target, case: Case, reason: str | None) -> CaseResult:
    """Return the result of a case that has no runs to show."""
    arms = {"candidate": candidate, "reference": reference}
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
        kernels={name: "models" if selection.beside(arm.binary) else "all" for name, arm in arms.items()},
        proofs=_logged(case, candidate, ""),
    )


def conclude(candidate: Target, reference: Target, case: Case, runs: Runs) -> CaseResult:
    """Return the result of a case's runs."""
    ours, theirs = runs.reference, runs.candidate
    gap = _gap(runs, whole_rows=case.is_basic)
    comparison = compare(ours, theirs, with_rows=not gap)
    against_itself = compare(theirs, runs.candidate_again) if runs.candidate_again else None
    steady = against_itself is None or against_itself.equal
    verdict: CaseVerdict = "inconclusive"
    reason: str | None = None
    if doubt := runs.doubt():
        reason = doubt
    elif against_itself and not steady:
        verdict, reason = "differs", RACE
        if comparison.equal:  # only the candidate's second run shows it
            comparison = against_itself
    elif not comparison.equal:
        verdict, reason = "differs", gap or rows.degenerate(theirs)
        if comparison.first_answer and not comparison.first_row:
            reason = reason or str(comparison.first_answer)
    elif gap or not comparison.rows_compared:
        reason = gap or "no rows were compared"
    elif case.is_basic and case.profile.speculation and not theirs.drafted:
        reason = "no token was drafted, so speculation was not compared"
    else:
        verdict = "identical"
    return not_compared(candidate, reference, case, reason).replace(
        **dict(comparison),
        verdict=verdict,
        steady=steady,
        proofs=_logged(case, candidate, theirs.read_log()),
        loaded=Arms(reference=ours.loaded.all, candidate=theirs.loaded.all),
        tokens=theirs.generated,
        drafted=theirs.drafted,
        accepted=theirs.accepted,
        long_prompt=theirs.exchanges[-1].reply.prompt_tokens,
        batch_widths=rows.batch_widths(theirs),
        graph_replays=theirs.graph_replays,
        launched=theirs.launched,
    )


def merge(parts: Sequence[CaseResult]) -> CaseResult:
    """Return one result for several of a profile and variant: counts are summed, and the worst finding stands."""
    first = parts[0]
    if len(parts) == 1:
        return first
    failed = [part for part in parts if part.verdict in ("differs", "inconclusive")]
    compared = [part for part in parts if part.tokens_equal is not None] or parts
    merged = first.replace(
        **dict(_sum(compared)),
        steady=all(part.steady for part in compared),
        proofs={name: _any([part.proofs.get(name) for part in parts]) for name in first.proofs},
        launched=frozenset().union(*(part.launched for part in parts)),
        cases=tuple(case for part in parts for case in part.cases),
        culprit=next((part.culprit for part in parts if part.culprit), None),
        first_tensor=next((part.first_tensor for part in parts if part.first_tensor), None),
        drift=tuple(drift for part in parts for drift in part.drift),
        tokens=sum(part.tokens for part in parts),
        drafted=sum(part.drafted for part in parts),
        accepted=sum(part.accepted for part in parts),
        batch_widths=tuple(sorted({width for part in parts for width in part.batch_widths})),
    )
    if not failed:
        return merged
    # Any part's reason stays, since a weaker requirement accepts only a difference that has none.
    return merged.replace(
        verdict=max((part.verdict for part in failed), key=get_args(CaseVerdict).index),
        reason=next((part.reason for part in failed if part.reason), None),
    )


def _sum(parts: Sequence[Comparison]) -> Comparison:
    kinds = [part.kind for part in parts if part.kind]
    return Comparison(
        tokens_equal=all(part.tokens_equal for part in parts),
        kind=max(kinds, key=get_args(Kind).index, default=None),
        rows_compared=sum(part.rows_compared for part in parts),
        rows_differing=sum(part.rows_differing or 0 for part in parts),
        draft_rows_compared=sum(part.draft_rows_compared for part in parts),
        drafted_equal=all(part.drafted_equal for part in parts),
        text_equal=all(part.text_equal for part in parts),
        spelling_equal=all(part.spelling_equal for part in parts),
        first_row=next((part.first_row for part in parts if part.first_row), None),
        flips=tuple(flip for part in parts for flip in part.flips),
        first_answer=next((part.first_answer for part in parts if part.first_answer), None),
    )


def _any(logged: Sequence[bool | None]) -> bool | None:
    return any(logged) or logged[0]


def _gap(runs: Runs, *, whole_rows: bool) -> str | None:
    for arm, run in (("reference", runs.reference), ("candidate", runs.candidate)):
        if gap := rows.gap(run, whole_rows=whole_rows):
            return f"in the {arm}, {gap}"
    return None


def _logged(case: Case, candidate: Target, log: str) -> dict[str, bool | None]:
    env = case.profile.env | case.variant
    shown: dict[str, bool | None] = dict.fromkeys(proof.name for proof in case.proofs)
    for proof in case.proofs:
        if proof.applies(env, cuda=candidate.cuda) and (case.must_prove or proof.log in log):
            shown[proof.name] = proof.log in log
    return shown
