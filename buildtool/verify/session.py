"""Requests to one live server, each kept with its reply and its place in the capture."""

from collections.abc import Callable
from dataclasses import dataclass, field

from buildtool import events
from buildtool.server.client import Client, Reply, Request
from buildtool.server.profile import Profile
from buildtool.server.tap import Capture, Span
from buildtool.verify import unlisted

Checkpoint = Callable[[], None]
"""A function that is called between requests. It raises `Stopped` if the work must end there."""


class Stopped(Exception):
    """The deadline has passed, or another case has failed. What was under way is discarded."""


def carry_on() -> None:
    """Do nothing. This is the checkpoint of work that always runs to its end."""


@dataclass(frozen=True)
class Exchange:
    """One prompt and its reply. The prompts of one request share its span."""

    request: Request
    reply: Reply
    span: Span  # its records in the capture


@dataclass(frozen=True)
class Played:
    """How a scenario went on the reference. Its requests bear its name."""

    name: str
    not_shown: str | None = None  # what the server failed to do
    remark: str | None = None  # how it fell short, though it counts as run


@dataclass
class Session:
    profile: Profile
    client: Client
    capture: Capture
    advance: events.Advance
    checkpoint: Checkpoint = carry_on
    exchanges: list[Exchange] = field(default_factory=list)
    played: list[Played] = field(default_factory=list)
    current: str | None = None  # the name of the request or scenario in hand
    settle: Callable[[], None] = lambda: None  # called after each answer

    def send(self, request: Request) -> list[Exchange]:
        """Send a request, and return an exchange for each of its prompts."""
        self.checkpoint()
        self.current = request.name
        start = self.capture.size()
        replies = self.client.generate_all(request)
        span = (start, self.capture.size())
        self.settle()
        added = [Exchange(request, self._whole(request, reply, span), span) for reply in replies]
        self.exchanges += added
        return added

    def _whole(self, request: Request, reply: Reply, span: Span) -> Reply:
        if not reply.unlisted:
            return reply
        rows = self.capture.rows(span, "target")
        return unlisted.completed(
            reply, [row for row in rows if not request.beside or row.sequence == reply.slot]
        )
