"""Comparing two runs bit for bit, by the digests of their rows. Floats are read only to explain a difference."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from buildtool.server import answers
from buildtool.server.tap import CapturedRow
from buildtool.server.tap import TapRecordKind as RowKind
from buildtool.verify.cases.request_session import Exchange, RequestSession
from buildtool.verify.result_types import (
    AnswerDifference,
    DifferenceKind,
    RowDifference,
    RunComparison,
    TokenDifference,
)
from buildtool.verify.runners.captured_rows import find_sampled_rows, is_drafted, rows_of_exchange
from buildtool.verify.runners.server_run import ServerRun

# Two logits that are no further apart than this are nearly tied.
NEAR_TIE = 0.1
_SHOWN_CHARACTERS_OF_A_VALUE = 80

_RowPair = tuple[CapturedRow | None, CapturedRow | None]
"""The reference's row and the candidate's row. A side is None if that build has no such row."""


@dataclass(frozen=True)
class _ExchangePair:
    """The exchanges that the reference and the candidate had for the same prompt, each with its run."""

    reference_run: ServerRun
    candidate_run: ServerRun
    reference: Exchange
    candidate: Exchange


@dataclass
class _RowTally:
    """The counts of the rows that have been compared so far, and the first difference among them."""

    compared: int = 0
    compared_of_draft: int = 0
    differing: int = 0
    first_difference: RowDifference | None = None


def compare_runs(reference: ServerRun, candidate: ServerRun, *, with_rows: bool = True) -> RunComparison:
    """Compare two runs of the same requests, and return how they differ.

    If `with_rows` is false, only the servers' replies are compared, and not their logits.
    """
    tally = _RowTally()
    flips = []
    drafted_equal = True
    text_equal = True
    spelling_equal = True
    for pair in _pair_exchanges(reference, candidate):
        reference_reply = pair.reference.reply
        candidate_reply = pair.candidate.reply
        if with_rows:
            _tally_rows(pair, tally)
            drafted_equal &= _have_same_drafted_tokens(pair)
        # Where a server does not list its tokens, its counts may come from the rows.
        if not reference_reply.unlisted and not candidate_reply.unlisted:
            drafted_equal &= reference_reply.drafted == candidate_reply.drafted
            drafted_equal &= reference_reply.accepted == candidate_reply.accepted
        text_equal &= reference_reply.text == candidate_reply.text
        if reference_reply.has_same_tokens_as(candidate_reply):
            spelling_equal &= reference_reply.text == candidate_reply.text
        else:
            flips.append(_describe_flip(pair))

    first_answer = _first_answer_difference(reference, candidate)
    kind: DifferenceKind | None = None
    if first_answer or not spelling_equal or not all(flip.near_tie for flip in flips):
        kind = "diverged"
    elif flips:
        kind = "near-tie flip"
    elif tally.first_difference or not drafted_equal:
        kind = "logits only"
    return RunComparison(
        tokens_equal=not flips,
        kind=kind,
        rows_compared=tally.compared,
        rows_differing=tally.differing,
        draft_rows_compared=tally.compared_of_draft,
        drafted_equal=drafted_equal,
        text_equal=text_equal,
        spelling_equal=spelling_equal,
        first_row=tally.first_difference,
        flips=tuple(flips),
        first_answer=first_answer,
    )


def runs_agree(first: ServerRun, second: ServerRun) -> bool:
    """Return whether two runs are equal as far as both of them went."""
    count = min(len(first.exchanges), len(second.exchanges))
    return compare_runs(first.only_first(count), second.only_first(count)).is_equal


def last_request_is_equal(reference: ServerRun, session: RequestSession) -> bool:
    """Return whether a session that replays the reference's requests got the same output for its latest one."""
    if not session.exchanges:
        return True
    # A request has an exchange for each of its prompts.
    prompt_count = session.exchanges[-1].request.prompt_count
    end = len(session.exchanges)
    start = end - prompt_count
    reference_part = replace(reference, exchanges=reference.exchanges[start:end])
    candidate_part = replace(reference, exchanges=tuple(session.exchanges[start:]), capture=session.capture)
    return compare_runs(reference_part, candidate_part).is_equal


def floats_to_fetch(reference: ServerRun, candidate: ServerRun) -> tuple[frozenset[str], frozenset[str]]:
    """Return the digests of the rows whose floats a second run must keep, in order to explain a difference.

    The first set is the reference's, and the second is the candidate's. Rows whose floats were kept already are
    left out.
    """
    reference_digests = set()
    candidate_digests = set()
    for reference_row, candidate_row in _rows_that_explain(reference, candidate):
        if reference_row is None or candidate_row is None:
            continue
        if not reference_row.floats == candidate_row.floats > 0:
            continue
        if reference.capture.read_floats(reference_row) is None:
            reference_digests.add(reference_row.digest)
        if candidate.capture.read_floats(candidate_row) is None:
            candidate_digests.add(candidate_row.digest)
    return frozenset(reference_digests), frozenset(candidate_digests)


def first_differing_row(reference: ServerRun, candidate: ServerRun) -> CapturedRow | None:
    """Return the candidate's earliest row that differs from the reference's, or None if there is none.

    A row that only the reference has doesn't count.
    """
    differing_rows = []
    for pair in _pair_exchanges(reference, candidate):
        unequal_rows = _first_unequal_rows(pair)
        if unequal_rows is None:
            continue
        _, candidate_row = unequal_rows
        if candidate_row is not None:
            differing_rows.append(candidate_row)
    return min(differing_rows, key=lambda row: row.offset, default=None)


def _pair_exchanges(reference: ServerRun, candidate: ServerRun) -> Iterator[_ExchangePair]:
    """Yield the exchanges of two runs side by side. The runs must have equally many."""
    for reference_exchange, candidate_exchange in zip(reference.exchanges, candidate.exchanges, strict=True):
        yield _ExchangePair(reference, candidate, reference_exchange, candidate_exchange)


def _pair_rows(pair: _ExchangePair) -> Iterator[_RowPair]:
    """Yield the two builds' rows for one prompt side by side, first the target's and then the draft's.

    A model's rows end with the first pair that is not the same computation, such as one with different input
    tokens, since the later rows no longer correspond.
    """
    for role in ("target", "draft"):
        reference_rows = rows_of_exchange(pair.reference_run.capture, pair.reference, role)
        candidate_rows = rows_of_exchange(pair.candidate_run.capture, pair.candidate, role)
        for reference_row, candidate_row in itertools.zip_longest(reference_rows, candidate_rows):
            yield reference_row, candidate_row
            if (
                reference_row is None
                or candidate_row is None
                or reference_row.computation != candidate_row.computation
            ):
                break


def _are_equal(reference_row: CapturedRow | None, candidate_row: CapturedRow | None) -> bool:
    """Return whether both builds have the row, and computed the same bits for it."""
    if reference_row is None or candidate_row is None:
        return False
    return reference_row.equals(candidate_row)


def _first_unequal_rows(pair: _ExchangePair) -> _RowPair | None:
    """Return the earliest two rows of one prompt that differ, or None if all of its rows are equal."""

    def offset_in_reference(row_pair: _RowPair) -> int:
        reference_row, _ = row_pair
        # A row that only the candidate has comes after all the rows of the reference.
        if reference_row is None:
            return pair.reference.span[1]
        return reference_row.offset

    unequal_rows = (row_pair for row_pair in _pair_rows(pair) if not _are_equal(*row_pair))
    return min(unequal_rows, key=offset_in_reference, default=None)


def _tally_rows(pair: _ExchangePair, tally: _RowTally) -> None:
    """Add the rows of one prompt to the tally."""
    for reference_row, candidate_row in _pair_rows(pair):
        is_equal = _are_equal(reference_row, candidate_row)
        if reference_row and candidate_row and reference_row.computation == candidate_row.computation:
            if not is_equal:
                tally.differing += 1
            if reference_row.floats > 0:
                tally.compared += 1
                if reference_row.role == "draft":
                    tally.compared_of_draft += 1
        if not is_equal and tally.first_difference is None:
            # The target's rows are paired first, but a row of the draft may have differed earlier.
            earliest_rows = _first_unequal_rows(pair) or (reference_row, candidate_row)
            tally.first_difference = _describe_row_difference(pair, *earliest_rows)


def _have_same_drafted_tokens(pair: _ExchangePair) -> bool:
    """Return whether both targets were given the same drafted tokens at the same positions."""
    reference_tokens = _drafted_tokens(pair.reference_run, pair.reference)
    candidate_tokens = _drafted_tokens(pair.candidate_run, pair.candidate)
    return reference_tokens == candidate_tokens


def _drafted_tokens(run: ServerRun, exchange: Exchange) -> list[tuple[int, int]]:
    """Return the position and the id of each drafted token that the target decoded for one prompt."""
    target_rows = rows_of_exchange(run.capture, exchange, "target")
    return [(row.position, row.token) for row in target_rows if is_drafted(row, exchange)]


def _rows_that_explain(reference: ServerRun, candidate: ServerRun) -> Iterator[_RowPair]:
    """Yield the pairs of rows that explain a difference.

    These are the first unequal rows of each request name, and the rows from which two replies sampled their first
    different tokens.
    """
    explained_names = set()
    for pair in _pair_exchanges(reference, candidate):
        request_name = pair.reference.request.name
        if request_name not in explained_names:
            unequal_rows = _first_unequal_rows(pair)
            if unequal_rows:
                explained_names.add(request_name)
                yield unequal_rows
        if not pair.reference.reply.has_same_tokens_as(pair.candidate.reply):
            step, _ = _first_unequal_tokens(pair)
            yield _sampled_rows(pair, step)


def _sampled_rows(pair: _ExchangePair, step: int) -> _RowPair:
    """Return the rows from which the two builds sampled output token number `step`."""
    reference_row = find_sampled_rows(pair.reference_run, pair.reference).get(step)
    candidate_row = find_sampled_rows(pair.candidate_run, pair.candidate).get(step)
    return reference_row, candidate_row


def _first_answer_difference(reference: ServerRun, candidate: ServerRun) -> AnswerDifference | None:
    """Return the first value in the answers to API calls that is not the same in both runs, if there is any."""
    for pair in _pair_exchanges(reference, candidate):
        request = pair.reference.request
        reference_answer = pair.reference.reply.answer
        candidate_answer = pair.candidate.reply.answer
        place = answers.find_first_difference(reference_answer, candidate_answer)
        if place is None:
            continue
        reference_value = reference_answer[place][:_SHOWN_CHARACTERS_OF_A_VALUE]
        candidate_value = candidate_answer.get(place, "")[:_SHOWN_CHARACTERS_OF_A_VALUE]
        values = (reference_value, candidate_value or None)
        path = request.call.path if request.call else "/completion"
        return AnswerDifference(request.name, path, place, values)
    return None


def _read_floats(run: ServerRun, row: CapturedRow) -> NDArray[np.float32] | None:
    """Return the values of a row, or None if the capture did not keep them."""
    content = run.capture.read_floats(row)
    if content is None:
        return None
    return np.frombuffer(content, np.float32)


def _float_ranks(logits: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return an integer for each float, such that neighbouring floats differ by one and -0 is just below +0."""
    bits = logits.view(np.int32).astype(np.int64)
    return np.where(bits < 0, -(bits & 0x7FFFFFFF) - 1, bits)


def _largest_error(reference: NDArray[np.float32], candidate: NDArray[np.float32]) -> float | None:
    """Return the largest absolute difference of two rows, or None if it is not finite, which JSON can't hold."""
    is_changed = _float_ranks(reference) != _float_ranks(candidate)
    with np.errstate(invalid="ignore"):
        errors = np.abs(reference[is_changed].astype(np.float64) - candidate[is_changed])
        largest_error = float(errors.max(initial=0))
    if not np.isfinite(largest_error):
        return None
    return largest_error


def _describe_row_difference(
    pair: _ExchangePair, reference_row: CapturedRow | None, candidate_row: CapturedRow | None
) -> RowDifference:
    """Return where two unequal rows are and, as far as it is known, by how much they differ."""
    row = reference_row or candidate_row
    assert row is not None
    reference_token = reference_row.token if reference_row else None
    candidate_token = candidate_row.token if candidate_row else None
    difference = RowDifference(
        request=pair.reference.request.name,
        model=row.role,
        step=row.position - pair.reference.reply.prompt_tokens + 1,
        position=row.position,
        column=row.column,
        columns=row.columns,
        input_tokens=(reference_token, candidate_token),
    )
    if (
        reference_row is None
        or candidate_row is None
        or reference_row.computation != candidate_row.computation
    ):
        return difference

    # The values that a head outputs belong to no token.
    has_token_logits = reference_row.kind != RowKind.HEAD
    if has_token_logits:
        margin = reference_row.margin if math.isfinite(reference_row.margin) else None
        difference = replace(difference, top_tokens=(reference_row.best, candidate_row.best), margin=margin)

    reference_floats = _read_floats(pair.reference_run, reference_row)
    candidate_floats = _read_floats(pair.candidate_run, candidate_row)
    # The floats come from a second run, and a race need not give the same row again.
    if reference_floats is None or candidate_floats is None:
        return difference

    ulps = np.abs(_float_ranks(reference_floats) - _float_ranks(candidate_floats))
    first_token_id = None
    if has_token_logits and ulps.any():
        first_token_id = int(ulps.astype(bool).argmax())
    return replace(
        difference,
        logits_differing=int(np.count_nonzero(ulps)),
        first_token_id=first_token_id,
        max_ulps=int(ulps.max()),
        max_abs=_largest_error(reference_floats, candidate_floats),
    )


def _first_unequal_tokens(pair: _ExchangePair) -> tuple[int, tuple[int | None, int | None]]:
    """Return the first step at which two replies have different tokens, and the two tokens."""
    token_pairs = itertools.zip_longest(pair.reference.reply.tokens, pair.candidate.reply.tokens)
    for step, (reference_token, candidate_token) in enumerate(token_pairs):
        if reference_token != candidate_token:
            return step, (reference_token, candidate_token)
    # The replies differ only in their numbers of unlisted tokens.
    return len(pair.reference.reply.tokens), (None, None)


def _describe_flip(pair: _ExchangePair) -> TokenDifference:
    """Return the flip of two replies, which is their first different token, and whether a near tie explains it."""
    step, tokens = _first_unequal_tokens(pair)
    near_tie = _is_near_tie(pair, step, *tokens)
    return TokenDifference(pair.reference.request.name, step, tokens, near_tie=near_tie)


def _is_near_tie(
    pair: _ExchangePair, step: int, reference_token: int | None, candidate_token: int | None
) -> bool:
    """Return whether the logits show that a tiny error made the two builds choose different tokens."""
    reference_row, candidate_row = _sampled_rows(pair, step)
    if reference_token is None or candidate_token is None:
        return False
    if reference_row is None or candidate_row is None:
        return False
    if not reference_row.floats == candidate_row.floats > max(reference_token, candidate_token):
        return False

    reference_logits = _read_floats(pair.reference_run, reference_row)
    candidate_logits = _read_floats(pair.candidate_run, candidate_row)
    if reference_logits is None or candidate_logits is None:
        return False
    largest_error = _largest_error(reference_logits, candidate_logits)
    # Neither equal logits nor an infinite error can explain different tokens as a near tie.
    if not largest_error:
        return False

    are_tokens_tied = all(
        abs(float(logits[reference_token]) - float(logits[candidate_token])) <= NEAR_TIE
        for logits in (reference_logits, candidate_logits)
    )
    # With sampling, the tie is between the random draw and a boundary, so only the size of the error tells.
    is_error_small = largest_error <= NEAR_TIE
    temperature = pair.reference.request.temperature
    if temperature == 0:
        return are_tokens_tied
    # The request uses the profile's own samplers, which may or may not be greedy.
    if temperature is None:
        return is_error_small or are_tokens_tied
    return is_error_small
