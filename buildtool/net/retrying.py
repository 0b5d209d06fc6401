"""The one policy by which every request to another machine is tried again.

An action says what went wrong by raising a `TransientError`, and `call_with_retries` decides how long to pause
and when to give up.
"""

import time
from collections.abc import Callable
from typing import TypeVar

from buildtool import events

# With these, a server may be out of order for half a minute.
MAX_ATTEMPTS = 7
_FIRST_PAUSE_SECONDS = 0.5
# A server that doesn't answer at all more often has a wrong address, and each attempt may take minutes.
_MAX_ATTEMPTS_WITHOUT_ANSWER = 4
# Pauses stop doubling at this length, but a server may ask for longer ones.
_LONGEST_OWN_PAUSE_SECONDS = 240
_LONGEST_REQUESTED_PAUSE_SECONDS = 900
_SHORTEST_ANNOUNCED_PAUSE_SECONDS = 4

_Result = TypeVar("_Result")


class TransientError(Exception):
    """A failure that may be gone at the next attempt. Error classes inherit from this to be retried."""

    # The pause that the server asked for.
    requested_pause_seconds: float = 0
    # Whether a server answered, as opposed to a connection that failed.
    was_answered: bool = True
    # Whether the attempt brought the work further, so that the count of attempts starts anew.
    has_made_progress: bool = False
    # This is set with the last attempt, so that an enclosing `call_with_retries` doesn't multiply the attempts.
    is_given_up: bool = False


def sleep(seconds: float) -> None:
    """Wait before a retry. Every retry waits here, so a test can replace this one function."""
    time.sleep(seconds)


def call_with_retries(action: Callable[[], _Result]) -> _Result:
    """Call `action` until it raises no `TransientError`, and return its result.

    Each pause is twice the last, or as long as the server asked for. The error is passed on when the attempts are
    used up, or at once if the server asks for too long a pause.
    """
    attempts = 0
    attempts_without_answer = 0
    pause_seconds = 0.0
    while True:
        try:
            return action()
        except TransientError as error:
            if error.has_made_progress:
                attempts = 0
                attempts_without_answer = 0
                pause_seconds = 0
            attempts += 1
            if not error.was_answered:
                attempts_without_answer += 1
            is_hopeless = (
                attempts >= MAX_ATTEMPTS
                or attempts_without_answer >= _MAX_ATTEMPTS_WITHOUT_ANSWER
                or error.requested_pause_seconds > _LONGEST_REQUESTED_PAUSE_SECONDS
            )
            if is_hopeless or error.is_given_up:
                error.is_given_up = True
                raise
            doubled_pause = min(2 * pause_seconds, _LONGEST_OWN_PAUSE_SECONDS)
            pause_seconds = max(_FIRST_PAUSE_SECONDS, doubled_pause, error.requested_pause_seconds)
            if pause_seconds >= _SHORTEST_ANNOUNCED_PAUSE_SECONDS:
                events.note(f"Trying again in {pause_seconds:.0f} s: {error}")
        sleep(pause_seconds)
