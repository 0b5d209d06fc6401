"""Explaining the differences that `verify` has found. It adds to the results, and never changes what they say."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from buildtool import events
from buildtool.errors import BuildtoolError
from buildtool.verify import judge
from buildtool.verify.check import Ran
from buildtool.verify.explain import drift, tensor
from buildtool.verify.explain.arms import Arms
from buildtool.verify.outcome import Compared
from buildtool.verify.pair import BuildPair
from buildtool.verify.results import CaseResult, Drift


def with_explanations(pair: BuildPair, so_far: Sequence[Ran], timeout: float) -> list[Ran]:
    """Name the first tensor of the difference that matters most, and measure how far the logits drift."""
    differing = [(ran, each) for ran in so_far for each in ran.compared if each.result.first_row]
    breaking = [each for ran, each in differing if judge.breaks(each.result, ran.check.settings.require)]
    suspects = breaking or [each for _, each in differing if each.result.verdict == "differs"]
    found = []
    for ran in so_far:
        results = tuple(
            _explained(pair, ran, result, next(iter(suspects), None), timeout)
            for result in ran.evidence.results
        )
        found.append(replace(ran, evidence=ran.evidence.replace(results=results)))
    return found


def _explained(
    pair: BuildPair, ran: Ran, result: CaseResult, suspect: Compared | None, timeout: float
) -> CaseResult:
    drifts: list[Drift] = []
    for compared in ran.compared:
        case, row = compared.case, compared.result.first_row
        if case.variant != result.variant or compared.result.verdict != "differs" or row is None:
            continue
        arms = Arms(pair.reference, pair.candidate, case, timeout)
        if compared is suspect:
            with _as_note(f"No tensor is named on {case.title}"):
                result = result.replace(first_tensor=tensor.first(arms, row))
        # Where no bit may change, one quick measure is enough: scenarios are slow, and end at a difference.
        if ran.check.settings.require != "bitwise" or (compared is suspect and case.is_basic):
            with _as_note(f"No KL divergence is given on {case.title}"):
                drifts.append(drift.measure(arms))
    return result.replace(drift=tuple(drifts)) if drifts else result


@contextmanager
def _as_note(what: str) -> Iterator[None]:
    """Turn any failure into a note, since the verdict must be given whatever becomes of its explanation."""
    try:
        yield
    except BuildtoolError as error:
        events.note(f"{what}: {error.message}" + (f" Log: {error.log}" if error.log else ""))
    except Exception as error:
        events.note(f"{what}: {error}.")
