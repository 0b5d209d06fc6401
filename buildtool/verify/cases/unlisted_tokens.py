"""Completing the reply of a server that lists neither its tokens nor its drafts, from the rows that it decoded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from buildtool.server.client import GenerationReply
from buildtool.server.tap import CapturedRow

_TokensByPosition = dict[int, int]


def complete_reply(reply: GenerationReply, rows: Sequence[CapturedRow]) -> GenerationReply:
    """Return the reply with the tokens and the draft counts that the target's rows show.

    The rows show every token but the last, which is never decoded.
    """
    output_tokens = _decoded_output(reply, rows)
    reply = replace(
        reply, tokens=tuple(output_tokens.values()), unlisted=reply.generated - len(output_tokens)
    )
    if reply.drafted:
        return reply

    drafts = _find_drafts(rows, reply.prompt_tokens)
    drafted = sum(len(draft) for draft in drafts)
    accepted = sum(_count_accepted(draft, output_tokens) for draft in drafts)
    return replace(reply, drafted=drafted, accepted=accepted)


def _decoded_output(reply: GenerationReply, rows: Sequence[CapturedRow]) -> _TokensByPosition:
    """Return the reply's tokens, up to the first position that has no row."""
    # The position of a rejected draft token is decoded again, so the last row at a position counts.
    input_tokens = {row.position: row.token for row in rows}
    output_tokens = {}
    for position in range(reply.prompt_tokens, reply.prompt_tokens + reply.generated - 1):
        if position not in input_tokens:
            break
        output_tokens[position] = input_tokens[position]
    return output_tokens


def _find_drafts(rows: Sequence[CapturedRow], prompt_length: int) -> list[_TokensByPosition]:
    """Return the drafted tokens of each batch after the prompt, which are all of its tokens but the first."""
    drafts_by_batch_start: dict[int, _TokensByPosition] = {}
    for row in rows:
        if row.column and row.position >= prompt_length:
            draft = drafts_by_batch_start.setdefault(row.position - row.column, {})
            draft.setdefault(row.position, row.token)
    return list(drafts_by_batch_start.values())


def _count_accepted(draft: Mapping[int, int], output_tokens: Mapping[int, int]) -> int:
    """Count a draft's tokens up to the first that the reply doesn't have at the same position."""
    accepted = 0
    for position, token in draft.items():
        if output_tokens.get(position) != token:
            break
        accepted += 1
    return accepted
