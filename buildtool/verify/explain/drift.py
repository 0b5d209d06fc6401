"""Measuring how far the candidate's predictions are from the reference's, over the same tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from buildtool.server import flags, tap
from buildtool.state import store
from buildtool.verify.cases.record_replay import ReplayWorkload
from buildtool.verify.cases.request_session import Exchange, RequestSession
from buildtool.verify.explain.rerun import CaseRerunner, UnexplainedDifference
from buildtool.verify.result_types import Drift
from buildtool.verify.runners.captured_rows import find_sampled_rows
from buildtool.verify.runners.server_run import ServerRun

Logits = NDArray[np.float64]


@dataclass(frozen=True)
class _ForcedReplay(ReplayWorkload):
    """The workload that sends earlier requests again, and forces the tokens of the earlier replies."""

    def play(self, session: RequestSession) -> None:
        """Send the requests in their order. Raises `UnexplainedDifference` if the server chooses other tokens."""
        for earlier_exchanges in self.exchanges_by_request():
            session.capture.force_tokens(_tokens_to_force(earlier_exchanges))
            new_exchanges = session.send(earlier_exchanges[0].request)
            for earlier, new in zip(earlier_exchanges, new_exchanges, strict=True):
                has_same_prompt_length = new.reply.prompt_tokens == earlier.reply.prompt_tokens
                if not has_same_prompt_length or new.reply.tokens != earlier.reply.tokens:
                    raise UnexplainedDifference(
                        f"a server did not take the tokens of the {new.request.name} request"
                    )


def _tokens_to_force(exchanges: Sequence[Exchange]) -> Iterator[tuple[int, int, int]]:
    """Yield each token of the replies, after the sequence and the position of the row from which it is sampled."""
    for exchange in exchanges:
        sequence = exchange.reply.slot if exchange.request.prompt_count > 1 else tap.ANY_SEQUENCE
        first_position = exchange.reply.prompt_tokens - 1
        for position, token in enumerate(exchange.reply.tokens, first_position):
            yield sequence, position, token


def measure_drift(rerunner: CaseRerunner) -> Drift:
    """Make both builds follow the reference's replies, and return how far their logits are apart.

    Raises `UnexplainedDifference`, or a server's `SmokeError`.
    """
    requests = _ForcedReplay(rerunner.reference_exchanges())
    if not any(exchange.reply.tokens for exchange in requests.exchanges):
        raise UnexplainedDifference("none of its requests lists generated tokens")
    case = rerunner.case
    if flags.HOST_SAMPLING not in case.overrides:
        case = replace(case, overrides=(*case.overrides, flags.HOST_SAMPLING))
        rerunner = replace(rerunner, case=case)

    purpose = "on the same forced tokens"
    with store.scratch_folder("drift") as folder:
        reference_run = rerunner.rerun(
            "reference", requests, tap.make_forcing_capture(folder / "reference"), purpose
        )
        candidate_run = rerunner.rerun(
            "candidate", requests, tap.make_forcing_capture(folder / "candidate"), purpose
        )
        row_pairs = zip(_sampled_logits(reference_run), _sampled_logits(candidate_run), strict=True)
        return compute_drift(row_pairs, reference_run.depth)


def compute_drift(row_pairs: Iterable[tuple[Logits, Logits]], depth: int) -> Drift:
    """Return the drift over some rows of logits. Each pair has the reference's row first."""
    divergences = []
    largest_errors = []
    same_top_count = 0
    for reference_row, candidate_row in row_pairs:
        reference_logits, candidate_logits = _logits_of_possible_tokens(reference_row, candidate_row)
        divergences.append(_kl_divergence(reference_logits, candidate_logits))
        largest_errors.append(float(np.abs(reference_logits - candidate_logits).max()))
        if reference_logits.argmax() == candidate_logits.argmax():
            same_top_count += 1
    return Drift(
        tokens=len(largest_errors),
        depth=depth,
        mean_kl=float(np.mean(divergences)),
        max_kl=max(divergences),
        same_top_token=same_top_count,
        max_abs=max(largest_errors),
    )


def _logits_of_possible_tokens(reference_row: Logits, candidate_row: Logits) -> tuple[Logits, Logits]:
    """Return both rows without the tokens that the model rules out with a logit of minus infinity.

    Raises `UnexplainedDifference` if the rows rule out different tokens, or another logit is not finite.
    """
    is_possible = reference_row != -np.inf
    if reference_row.shape != candidate_row.shape or not np.array_equal(
        is_possible, candidate_row != -np.inf
    ):
        raise UnexplainedDifference("the two builds allow different tokens, so the divergence has no bound")
    reference_logits = reference_row[is_possible]
    candidate_logits = candidate_row[is_possible]
    if not np.isfinite(reference_logits).all() or not np.isfinite(candidate_logits).all():
        raise UnexplainedDifference("some logits are NaN or infinite")
    return reference_logits, candidate_logits


def _kl_divergence(reference_logits: Logits, candidate_logits: Logits) -> float:
    """Return KL(reference || candidate) in nats.

    It is computed as the sum of q - p - p log(q / p), with p the reference's probabilities and q the
    candidate's. No such term is negative, so a tiny divergence survives rounding.
    """
    log_p = _log_softmax(reference_logits)
    log_q = _log_softmax(candidate_logits)
    log_ratio = log_q - log_p
    q_minus_p = np.exp(log_q) - np.exp(log_p)
    # Subtracting two close probabilities loses their digits, and expm1 keeps them.
    is_close = np.abs(log_ratio) < 1
    q_minus_p[is_close] = np.exp(log_p[is_close]) * np.expm1(log_ratio[is_close])
    return float(np.sum(q_minus_p - np.exp(log_p) * log_ratio))


def _log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    return shifted - float(np.log(np.exp(shifted).sum()))


def _sampled_logits(run: ServerRun) -> Iterator[Logits]:
    """Yield the row from which each output token was sampled."""
    for exchange in run.exchanges:
        rows_by_step = find_sampled_rows(run, exchange)
        for step in range(len(exchange.reply.tokens)):
            row = rows_by_step.get(step)
            floats = run.capture.read_floats(row) if row else None
            if floats is None:
                raise UnexplainedDifference(
                    f"the logits of the {exchange.request.name} request could not be read"
                )
            yield np.frombuffer(floats, np.float32).astype(np.float64)
