"""How steps report progress. They print nothing: whoever listens draws it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int, int], None]
"""Called with the units done and the units in all."""


class Listener:
    """Ignores everything; subclasses draw."""

    def note(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass

    def step(self, title: str) -> AbstractContextManager[Advance]:
        return nullcontext(lambda done, total: None)


_listener: ContextVar[Listener] = ContextVar("listener", default=Listener())  # noqa: B039 (stateless)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class SideBySide(Listener):
    """Passes on the reports of one of several threads. A step becomes a note, since only one can have a bar."""

    def __init__(self) -> None:
        self._listener = _listener.get()

    def note(self, message: str) -> None:
        self._listener.note(message)

    def warn(self, message: str) -> None:
        self._listener.warn(message)

    def step(self, title: str) -> AbstractContextManager[Advance]:
        self._listener.note(title)
        return super().step(title)


def note(message: str) -> None:
    _listener.get().note(message)


def warn(message: str) -> None:
    _listener.get().warn(message)


def step(title: str) -> AbstractContextManager[Advance]:
    return _listener.get().step(title)
