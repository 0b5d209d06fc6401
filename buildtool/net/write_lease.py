"""Keeping the writers of a remote place apart, although they run on different machines and may be killed.

The right to write is a lease, which lasts for some seconds and is renewed before a write that comes later. A run
that waits takes the lease over when it has seen the same record for much longer than that. No clocks are compared.

A run reads without the lease, so a run that finds nothing to do writes nothing at all. At its first write it is
sent back to its start, takes the lease there, and reads everything again.
"""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import ParamSpec, Protocol, TypeVar

from buildtool import events
from buildtool.errors import PublishError
from buildtool.net import retrying

_LEASE_SECONDS = 10
# A write that begins at the end of a lease has the difference to finish.
_TAKEOVER_SECONDS = 30
_POLL_SECONDS = 2
# No run loses this many contests. A place that fails so often does not show what was just written to it.
_MAX_FAILED_TAKINGS = 20

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class LeaseRecord(Protocol):
    """The record in a remote place that says whether its lease is taken. Each taking has a token of its own."""

    def read(self) -> str | None:
        """Return the token of the present record, or None if the lease is free."""

    def try_take(self, replaced_token: str | None) -> str | None:
        """Write a record in place of the one with this token, or of none. Return its token, or None on failure.

        Of several runs that try this at once, at most one succeeds.
        """

    def free(self, token: str) -> None:
        """Mark the lease as free, which this run holds."""


class _LeaseNeeded(Exception):
    """A run wants to write without the lease, so what it has read may be out of date."""


class WriteLease:
    """One run's side of the lease of a place."""

    def __init__(self, record: LeaseRecord, place_name: str) -> None:
        self._record = record
        self._place_name = place_name
        self._is_needed = False
        self._token: str | None = None
        self._end = 0.0

    @contextmanager
    def hold_if_needed(self) -> Iterator[None]:
        """Hold the lease for the block, if the last such block was ended by `require`."""
        if self._is_needed:
            self._wait_and_take()
            self._is_needed = False
        try:
            yield
        finally:
            # A lease that can't be freed is taken over.
            with suppress(PublishError):
                if self._is_held() and self._token:
                    self._record.free(self._token)
            self._token = None

    def require(self) -> None:
        """Call this before each write that replaces or deletes a file, within `restarted_for_lease`."""
        if not self._is_held():
            self._is_needed = True
            raise _LeaseNeeded

    def _is_held(self) -> bool:
        """Return whether this run holds the lease. One that has run out is renewed, unless it was taken over."""
        if self._token is None:
            return False
        return time.monotonic() < self._end or self._try_take(self._token)

    def _try_take(self, replaced_token: str | None) -> bool:
        self._token = None
        began = time.monotonic()
        self._token = self._record.try_take(replaced_token)
        self._end = began + _LEASE_SECONDS
        return self._token is not None

    def _wait_and_take(self) -> None:
        """Wait until the lease is free or has been left by a killed run, and take it."""
        seen_token = None
        unchanged_seconds = 0
        failed_takings = 0
        has_noted = False
        while True:
            token = self._record.read()
            if token != seen_token:
                seen_token = token
                unchanged_seconds = 0
            if token is None or unchanged_seconds >= _TAKEOVER_SECONDS:
                if self._try_take(token):
                    return
                failed_takings += 1
            if failed_takings == _MAX_FAILED_TAKINGS:
                raise PublishError(
                    f"{self._place_name} doesn't show what was just written to it, so writers can't take turns.",
                    "Publish to its own address, and not through a cache or a mirror.",
                    id="lease-not-obtained",
                )
            if not has_noted:
                events.note(f"Waiting for another run that is writing to {self._place_name}.")
                has_noted = True
            retrying.sleep(_POLL_SECONDS)
            unchanged_seconds += _POLL_SECONDS


def restarted_for_lease(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Decorate a function that reads and writes a place, to call it again whenever it has to take the lease."""

    @functools.wraps(function)
    def call_until_done(*args: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        while True:
            with suppress(_LeaseNeeded):
                return function(*args, **options)

    return call_until_done
