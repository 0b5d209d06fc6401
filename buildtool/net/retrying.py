"""Trying a request again after a pause that doubles each time."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

_Result = TypeVar("_Result")


def sleep(seconds: float) -> None:
    """Wait before a retry. Every retry waits here, so a test can replace this one function."""
    time.sleep(seconds)


@dataclass(frozen=True)
class RetryPolicy:
    """How often to try something in all, and how long to pause after its first failure."""

    attempts: int
    first_pause_seconds: float

    def pause_after(self, attempt: int) -> None:
        """Wait after the failure of an attempt. Attempts are counted from 0."""
        sleep(self.first_pause_seconds * 2**attempt)

    def call(self, action: Callable[[], _Result], *, retry_on: type[Exception]) -> _Result:
        """Call `action` until it does not raise `retry_on`, and return its result.

        The error of the last attempt is passed on.
        """
        for attempt in range(self.attempts - 1):
            with suppress(retry_on):
                return action()
            self.pause_after(attempt)
        return action()
