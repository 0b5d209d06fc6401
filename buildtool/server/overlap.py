"""Sends two requests that overlap, so that the server meets them at exactly the same point in every run.

The tap holds the server after a chosen batch of the first request. The first client then hangs up, if it is to, and
the second request is sent. The server goes on only when both have reached its queue.
"""

import http.client
import json
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from buildtool.formats.document import Json
from buildtool.server import answers, client, hold
from buildtool.server.client import (
    ApiCall,
    GenerationReply,
    GenerationRequest,
    Overlap,
    ServerClient,
    ServerFailure,
    ServerRefusal,
    ServerTimeout,
)
from buildtool.server.hold import HoldEvent, TapEvents
from buildtool.server.tap import TapCapture

_PATH = "/completion"
# A held server has nothing to compute, so it reacts at once or never.
_SECONDS_TO_REACT = 30
# These fields of a reply tell of the slot's state. The others depend on the clock, or differ between versions.
_COMPARED_FIELDS = (
    "id_slot",
    "tokens_evaluated",
    "tokens_predicted",
    "stop_type",
    "stopping_word",
    "truncated",
    "has_new_line",
)
_COMPARED_TIMINGS = ("cache_n", "prompt_n", "predicted_n")


class HoldFailure(ServerFailure):
    """A server that was held did not take up a request or a hang-up."""


class HoldUnsupported(HoldFailure):
    """The tap can't follow this server's requests, as with one that is old or linked statically."""


class _OpenRequest:
    """A completion request that has been sent, and whose reply has yet to be read."""

    def __init__(self, connection: http.client.HTTPConnection, number: int, *, is_streamed: bool) -> None:
        self.number = number
        self._is_streamed = is_streamed
        self._connection = connection
        # The connection gives its own socket away to the response.
        self._socket = connection.sock.dup()

    def read_events(self) -> list[Json]:
        """Return each event of a streamed reply, or the whole of any other reply as one event."""
        try:
            with self._connection.getresponse() as response:
                body = response.read()
        except TimeoutError as error:
            raise ServerTimeout(f"did not answer {_PATH} within {self._connection.timeout:g} s") from error
        except http.client.IncompleteRead as error:
            body = error.partial
        except (OSError, http.client.HTTPException) as error:
            raise ServerFailure(f"dropped the request to {_PATH}") from error
        if response.status != http.HTTPStatus.OK:
            raise ServerRefusal(
                f"answered {_PATH} with {response.status}: {body[:400].decode(errors='replace')}"
            )
        try:
            if self._is_streamed:
                return list(client.parse_stream(_PATH, body.split(b"\n")))
            return [json.loads(body.decode(errors="replace"))]
        except json.JSONDecodeError as error:
            raise ServerFailure(f"dropped the request to {_PATH}") from error

    def hang_up(self) -> None:
        """Close our direction of the connection. The server takes that for a client that has left."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Close the connection, which also ends a `read_events` in another thread."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._connection.close()


def can_follow_requests(server: ServerClient, capture: TapCapture) -> bool:
    """Return whether the tap sees this server read its requests. Asking changes nothing in the server."""
    if server.frees_slots_late():
        return False
    number, headers = hold.mark_request()
    with hold.listen_to_tap(capture.path) as tap_events:
        server.generate(GenerationRequest("", "", 0, call=ApiCall("/health", headers=headers)))
        return tap_events.wait_for_any(("received", number), seconds=0) is not None


def send_overlapping(
    server: ServerClient, capture: TapCapture, request: GenerationRequest
) -> list[GenerationReply]:
    """Send a request and the arrival of its `overlap`, and return both replies in that order.

    If the first request ends before it gets to the position of the hold, the second simply follows it.
    Raises `ServerFailure`.
    """
    overlap = request.overlap
    assert overlap is not None
    capture_start = capture.size()
    with (
        hold.listen_to_tap(capture.path) as tap_events,
        ThreadPoolExecutor(1) as reader,
        ExitStack() as connections,
    ):
        with hold.allow_hold(capture.path):
            first = connections.enter_context(_send(server, request, overlap, overlap.position))
            first_events = reader.submit(first.read_events)
            first_events.add_done_callback(lambda _: tap_events.post(("ended", first.number)))

            held = ("held", first.number)
            was_held = tap_events.wait_for_any(held, ("ended", first.number), seconds=None) == held
            hangs_up = was_held and overlap.hangs_up
            if was_held:
                _settle_first_request(tap_events, first, first_events, hangs_up=hangs_up)
            else:
                first_events.result()
                _require_that_tap_saw_it(tap_events, first, capture, capture_start)

            arrival = replace(request, prompt=overlap.prompt, tokens=overlap.tokens, seed=overlap.seed)
            slot = tap_events.slot_of(held) if hangs_up else None
            second = connections.enter_context(_send(server, arrival, overlap, hold.NO_HOLD, slot))
            if was_held and not _wait_until_queued(tap_events, second):
                raise HoldFailure("did not queue a request that arrived while another was under way")

        if slot is None:
            first_reply = _whole_reply(first_events.result())
        else:
            first_reply = _abandoned_reply(request, overlap, first_events, slot)
        second_reply = _whole_reply(second.read_events())
    return _share_out_rows(replace(first_reply, was_held=was_held), second_reply)


@contextmanager
def _send(
    server: ServerClient,
    request: GenerationRequest,
    overlap: Overlap,
    hold_position: int,
    slot: int | None = None,
) -> Iterator[_OpenRequest]:
    """Send a request that the tap reports on, to any slot or to this one. It is closed when the block ends."""
    body = client.generation_settings(request) | {"prompt": request.prompt}
    if overlap.streamed:
        # With the reports of progress, the timeout is for one batch and not for a whole prompt.
        body |= {"stream": True, "return_progress": True}
    if slot is not None:
        body["id_slot"] = slot
    number, headers = hold.mark_request(hold_position)
    connection = server.post_without_waiting(ApiCall(_PATH, body, headers))
    open_request = _OpenRequest(connection, number, is_streamed=overlap.streamed)
    try:
        yield open_request
    finally:
        open_request.close()


def _settle_first_request(
    tap_events: TapEvents, first: _OpenRequest, first_events: Future[list[Json]], *, hangs_up: bool
) -> None:
    """Wait until a held server has sent all that it has generated, and then hang up if that is wanted."""
    ended: HoldEvent = ("ended", first.number)
    event = tap_events.wait_for_any(("waiting", first.number), ended, seconds=_SECONDS_TO_REACT)
    if event == ended:
        first_events.result()
    if event is None:
        raise HoldUnsupported("waits for a request's results in a way that the tap can't see")
    if hangs_up:
        first.hang_up()
        if not tap_events.wait_for_any(("closed", first.number), seconds=_SECONDS_TO_REACT):
            raise HoldFailure("did not notice that a client had hung up")


def _wait_until_queued(tap_events: TapEvents, request: _OpenRequest) -> bool:
    """Wait until a held server has queued a request or refused it, and return whether it did."""
    events = (("waiting", request.number), ("closed", request.number))
    return tap_events.wait_for_any(*events, seconds=_SECONDS_TO_REACT) is not None


def _require_that_tap_saw_it(
    tap_events: TapEvents, request: _OpenRequest, capture: TapCapture, start: int
) -> None:
    """Raise `HoldUnsupported` unless the tap saw a finished request arrive, and saw the positions of its rows."""
    was_received = tap_events.wait_for_any(("received", request.number), seconds=0)
    rows = capture.read_rows((start, capture.size()), "target")
    if not (was_received and any(row.position >= 0 for row in rows)):
        raise HoldUnsupported("reads or decodes a request in a way that the tap can't see")


def _whole_reply(events: list[Json]) -> GenerationReply:
    """Return the reply that the events of a finished request add up to."""
    if not events or not events[-1].get("stop"):
        raise ServerFailure(f"dropped the request to {_PATH}")
    last_event = events[-1]
    completion = last_event | {"content": "".join(event.get("content", "") for event in events)}
    if len(events) > 1:
        tokens = [token for event in _without_progress(events) for token in event.get("tokens", ())]
        completion["tokens"] = tokens
        # A stream leaves out each token that ends in the middle of a character. The rows then give the tokens.
        if len(tokens) != last_event.get("tokens_predicted"):
            del completion["tokens"]

    timings = last_event.get("timings", {})
    fields = {name: last_event[name] for name in _COMPARED_FIELDS if name in last_event}
    fields["timings"] = {name: timings[name] for name in _COMPARED_TIMINGS if name in timings}
    answer = answers.flatten_answer(http.HTTPStatus.OK, "application/json", json.dumps(fields))
    return replace(client.parse_reply(completion), answer=answer)


def _abandoned_reply(
    request: GenerationRequest, overlap: Overlap, first_events: Future[list[Json]], slot: int
) -> GenerationReply:
    """Return what a client had got when it hung up. The rows give its tokens.

    A draft may have taken the server past the position of the hold, so the reply is cut off there.
    """
    events: list[Json] = []
    # The server owes no answer to a client that has left.
    with suppress(ServerFailure):
        events = first_events.result()
    decoded_count = overlap.position - len(request.prompt)
    pieces = [
        event.get("content", "") for event in events if event.get("tokens_predicted", 0) <= decoded_count
    ]
    return GenerationReply(
        prompt_tokens=len(request.prompt),
        tokens=(),
        text="".join(pieces),
        drafted=0,
        accepted=0,
        slot=slot,
        unlisted=max(0, decoded_count + 1),
        was_abandoned=True,
    )


def _without_progress(events: list[Json]) -> list[Json]:
    """Return the events that are no reports of progress. Such a report has a meaningless token."""
    return [event for event in events if "prompt_progress" not in event]


def _share_out_rows(first: GenerationReply, second: GenerationReply) -> list[GenerationReply]:
    """Return the replies, each with the positions of its rows if both had the same slot.

    The rows of the longer prompt begin at its last token, and those of the shorter one must end before that.
    """
    if first.slot != second.slot:
        return [first, second]
    boundary = max(first.prompt_tokens, second.prompt_tokens) - 1
    early_positions = (-sys.maxsize, boundary)
    late_positions = (boundary, sys.maxsize)
    if first.prompt_tokens > second.prompt_tokens:
        return [replace(first, positions=late_positions), replace(second, positions=early_positions)]
    return [replace(first, positions=early_positions), replace(second, positions=late_positions)]
