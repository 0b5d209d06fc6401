"""Talks to the part of the tap that holds a server after a chosen decode call. hold.h describes its events."""

import itertools
import os
import select
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NO_HOLD = -1
# The reason of a case begins with these words if the case was left out for lack of a hold.
CANNOT_HOLD = "the tap can't hold this server"

_EVENTS_SUFFIX = ".events"
_RELEASE_SUFFIX = ".release"
# An event of an earlier request can then never pass for one of a later request.
_request_numbers = itertools.count(1)

HoldEvent = tuple[str, int]
"""The kind of an event, and the number of the request that it is about."""


def prepare_fifos(capture_path: Path) -> dict[str, str]:
    """Make the two FIFOs beside a capture, and return the server's variables that name them."""
    variables = {}
    for name, suffix in (
        ("BUILDTOOL_TAP_EVENTS", _EVENTS_SUFFIX),
        ("BUILDTOOL_TAP_RELEASE", _RELEASE_SUFFIX),
    ):
        fifo = capture_path.with_suffix(suffix)
        fifo.unlink(missing_ok=True)
        os.mkfifo(fifo, 0o600)
        variables[name] = str(fifo)
    return variables


def mark_request(hold_position: int = NO_HOLD) -> tuple[int, dict[str, str]]:
    """Return a new number for a request, and the header with which the tap then reports on that request.

    The server is held after the target's first batch that begins at `hold_position` or later.
    """
    number = next(_request_numbers)
    return number, {"X-Buildtool-Hold": f"{number} {hold_position}"}


class TapEvents:
    """The events that the tap reports while this object's FIFO is open."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unread = b""
        self._slots_by_event: dict[HoldEvent, int] = {}

    def post(self, event: HoldEvent) -> None:
        """Add an event of our own. Any thread may call this."""
        kind, number = event
        os.write(self._descriptor, f"{kind} {number} 0\n".encode())

    def wait_for_any(self, *events: HoldEvent, seconds: float | None) -> HoldEvent | None:
        """Return the first of these events that has happened. Return None after `seconds` with no event at all."""
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        while True:
            for event in events:
                if event in self._slots_by_event:
                    return event
            if not poller.poll(None if seconds is None else seconds * 1000):
                return None
            *lines, self._unread = (self._unread + os.read(self._descriptor, 4096)).split(b"\n")
            for line in lines:
                kind, number, slot = line.decode().split()
                self._slots_by_event[kind, int(number)] = int(slot)

    def slot_of(self, event: HoldEvent) -> int:
        """Return the slot that an event named."""
        return self._slots_by_event[event]


@contextmanager
def listen_to_tap(capture_path: Path) -> Iterator[TapEvents]:
    """Yield the events of the server that writes this capture."""
    with _open_fifo(capture_path.with_suffix(_EVENTS_SUFFIX)) as descriptor:
        yield TapEvents(descriptor)


@contextmanager
def allow_hold(capture_path: Path) -> Iterator[None]:
    """Let the tap hold the server during the block. The server carries on when the block ends, however it ends."""
    with _open_fifo(capture_path.with_suffix(_RELEASE_SUFFIX)):
        yield


@contextmanager
def _open_fifo(path: Path) -> Iterator[int]:
    # Opening both ends at once never waits for the other side.
    descriptor = os.open(path, os.O_RDWR)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
