"""How steps report progress. They print nothing themselves: a listener decides what is shown."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

ProgressCallback = Callable[[int, int], None]
"""Updates a step's progress bar. It takes the number of completed units, and the total."""


class StageForecast(NamedTuple):
    """Rough estimates, in seconds, for one stage of a long job and for all the stages after it."""

    seconds: float
    seconds_after: float


class ProgressListener:
    """Receives progress reports. This base class ignores them, and subclasses show them."""

    def note(self, message: str) -> None:
        """Receive a piece of information."""

    def detail(self, message: str) -> None:
        """Receive a piece of information that only a user who asked for --verbose wants."""

    def warn(self, message: str) -> None:
        """Receive a warning."""

    def step(self, title: str) -> AbstractContextManager[ProgressCallback]:
        """Return a context that lasts as long as a step, and yields the function that reports its progress."""
        return nullcontext(lambda completed, total: None)

    def stage(self, title: str, forecast: StageForecast) -> AbstractContextManager[object]:
        """Return a context that lasts as long as one stage of a long job."""
        return self.step(title)


_listener: ContextVar[ProgressListener] = ContextVar("listener", default=ProgressListener())  # noqa: B039 (stateless)


@contextmanager
def reporting_to(listener: ProgressListener) -> Iterator[None]:
    """Send the reports of this thread to `listener` for the block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class WorkerThreadListener(ProgressListener):
    """Forwards a worker thread's reports to the listener of the thread that created this object.

    A step becomes a detail, since the step that started the thread is the one that is shown.
    """

    def __init__(self) -> None:
        self._listener = _listener.get()

    def note(self, message: str) -> None:
        self._listener.note(message)

    def detail(self, message: str) -> None:
        self._listener.detail(message)

    def warn(self, message: str) -> None:
        self._listener.warn(message)

    def step(self, title: str) -> AbstractContextManager[ProgressCallback]:
        self._listener.detail(title)
        return super().step(title)


def note(message: str) -> None:
    """Give the user a piece of information."""
    _listener.get().note(message)


def detail(message: str) -> None:
    """Give the user a piece of information that is shown only with --verbose."""
    _listener.get().detail(message)


def warn(message: str) -> None:
    """Warn the user of something that does not stop the command."""
    _listener.get().warn(message)


def step(title: str) -> AbstractContextManager[ProgressCallback]:
    """Return a context that shows a step as running, and yields the function that reports its progress.

    A step that begins inside another is shown as a part of that, and gets a line of its own only with --verbose.
    """
    return _listener.get().step(title)


def stage(title: str, forecast: StageForecast) -> AbstractContextManager[object]:
    """Return a context that shows one stage of a long job, with the time that is left of the whole job."""
    return _listener.get().stage(title, forecast)
