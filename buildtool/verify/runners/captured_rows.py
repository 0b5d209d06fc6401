"""Finding the rows that a run captured, and checking that they are enough to compare two builds by."""

from collections.abc import Iterator

from buildtool.server.tap import CapturedRow, ModelRole, TapCapture, TapRecordKind
from buildtool.verify.cases.request_session import Exchange
from buildtool.verify.runners.server_run import ServerRun


def rows_of_exchange(
    capture: TapCapture, exchange: Exchange, role: ModelRole | None = None
) -> Iterator[CapturedRow]:
    """Return the rows of one prompt and its reply. With a `role`, return only the target's or the draft's rows."""
    return filter(exchange.owns_row, capture.read_rows(exchange.span, role))


def is_drafted(row: CapturedRow, exchange: Exchange) -> bool:
    """Return whether the target computed a row for an input token that the draft proposed."""
    return row.role == "target" and row.column > 0 and row.position >= exchange.reply.prompt_tokens


def find_sampled_rows(run: ServerRun, exchange: Exchange) -> dict[int, CapturedRow]:
    """Return the captured row from which each output token was sampled, by the token's number in the reply.

    It is the last row at the right position whose input is the previous output token.
    """
    reply = exchange.reply
    rows_by_step = {}
    for row in rows_of_exchange(run.capture, exchange, "target"):
        step = row.position - reply.prompt_tokens + 1
        if step == 0 or (0 < step <= len(reply.tokens) and row.token == reply.tokens[step - 1]):
            rows_by_step[step] = row
    return rows_by_step


def why_rows_are_missing(run: ServerRun, *, whole_rows: bool) -> str | None:
    """Return why the rows don't account for every token that was generated or drafted, or None if they do.

    A backend sampler keeps only a few logits of each row. With `whole_rows`, such a row counts as missing.
    """
    if run.why_unreadable:
        return run.why_unreadable
    for exchange in run.exchanges:
        reason = _why_exchange_lacks_rows(run.capture, exchange, whole_rows=whole_rows)
        if reason:
            return reason
    return None


def _why_exchange_lacks_rows(capture: TapCapture, exchange: Exchange, *, whole_rows: bool) -> str | None:
    """Return why the target's rows don't account for one reply, or None if they do."""
    reply = exchange.reply
    name = exchange.request.name
    steps_without_row = set(range(reply.generated))
    drafted_rows = 0
    has_any_row = False
    for row in rows_of_exchange(capture, exchange, "target"):
        if row.kind == TapRecordKind.UNREADABLE or (whole_rows and row.kind == TapRecordKind.SAMPLED):
            return f"rows of the {name} request could not be read, as with backend sampling"
        step = row.position - reply.prompt_tokens + 1
        # This takes a slice, since a reply need not list all of its tokens.
        follows_reply = step == 0 or (row.token,) == reply.tokens[step - 1 : step]
        if follows_reply:
            steps_without_row.discard(step)
        if is_drafted(row, exchange):
            drafted_rows += 1
        has_any_row = True

    if not has_any_row and not exchange.request.call and not reply.was_abandoned:
        return "no rows of logits were captured, as with a statically linked libllama"
    if steps_without_row:
        return f"no row was captured for token {min(steps_without_row)} of the {name} request"
    if drafted_rows < reply.drafted:
        return f"rows were captured for only {drafted_rows} of {reply.drafted} drafted tokens of the {name} request"
    return None


def why_rows_are_degenerate(run: ServerRun) -> str | None:
    """Return why any two builds would agree on a run's rows, or None if the rows are sound.

    Rows are degenerate if they hold a NaN, are flat, or are the same at every step.
    """
    digests: list[str] = []
    for exchange in run.exchanges:
        request_name = exchange.request.name
        for row in rows_of_exchange(run.capture, exchange):
            logits = f"the {row.role}'s logits at position {row.position} of the {request_name} request"
            if row.has_nan:
                return f"{logits} are NaN"
            if row.role == "target" and row.kind in (TapRecordKind.LOGITS, TapRecordKind.HEAD):
                # A reranker's row is a single score.
                if row.constant and row.floats > 1:
                    return f"{logits} are constant"
                digests.append(row.digest)
    if len(digests) > 1 and len(set(digests)) == 1:
        return "the logits are constant from step to step"
    return None


def batch_widths(run: ServerRun) -> tuple[int, ...]:
    """Return the widths of the target's batches, each once and in rising order.

    A batch's width is the number of rows that it output for one sequence.
    """
    widths = set()
    for exchange in run.exchanges:
        for row in rows_of_exchange(run.capture, exchange, "target"):
            widths.add(row.columns)
    return tuple(sorted(widths))
