"""Sending requests to one live server, and keeping each with its reply and its place in the capture."""

from collections.abc import Callable
from dataclasses import dataclass, field

from buildtool import events
from buildtool.server import overlap
from buildtool.server.client import GenerationReply, GenerationRequest, ServerClient
from buildtool.server.profile import ServerProfile
from buildtool.server.tap import CapturedRow, CaptureSpan, TapCapture
from buildtool.verify.cases.unlisted_tokens import complete_reply

Checkpoint = Callable[[], None]
"""A function that is called between requests. It raises `WorkStopped` if the work must end there."""


class WorkStopped(Exception):
    """The deadline has passed, or another case has failed. The work that was under way is discarded."""


def never_stop() -> None:
    """Do nothing. This is the checkpoint of work that always runs to its end."""


@dataclass(frozen=True)
class Exchange:
    """One prompt with its reply."""

    request: GenerationRequest
    reply: GenerationReply
    # Where the request's records are in the capture. All the prompts of one request share a span.
    span: CaptureSpan

    def owns_row(self, row: CapturedRow) -> bool:
        """Return whether a row in the span belongs to this prompt, and not to another of the same request."""
        if self.request.prompt_count == 1:
            return True
        positions = self.reply.positions
        return row.sequence == self.reply.slot and (positions is None or row.position in range(*positions))


@dataclass(frozen=True)
class PlayedScenario:
    """How a scenario went on the reference. The scenario's requests have the same name."""

    name: str
    # What the server failed to do, if it did not do what the scenario is for.
    not_shown: str | None = None
    # How the scenario fell short, if it did and still counts as run.
    remark: str | None = None


@dataclass
class RequestSession:
    """A session sends requests to a running server and collects the exchanges."""

    profile: ServerProfile
    client: ServerClient
    capture: TapCapture
    advance: events.ProgressCallback
    checkpoint: Checkpoint = never_stop
    exchanges: list[Exchange] = field(default_factory=list)
    played_scenarios: list[PlayedScenario] = field(default_factory=list)
    # The name of the request or scenario that is under way.
    current_name: str | None = None
    after_answer: Callable[[], None] = lambda: None

    def send(self, request: GenerationRequest) -> list[Exchange]:
        """Send a request, and return an exchange for each of its prompts."""
        self.checkpoint()
        self.current_name = request.name
        start = self.capture.size()
        if request.overlap:
            replies = overlap.send_overlapping(self.client, self.capture, request)
        else:
            replies = self.client.generate_all(request)
        span = (start, self.capture.size())
        self.after_answer()

        new_exchanges = []
        for reply in replies:
            whole_reply = self._with_unlisted_tokens(request, reply, span)
            new_exchanges.append(Exchange(request, whole_reply, span))
        self.exchanges += new_exchanges
        return new_exchanges

    def _with_unlisted_tokens(
        self, request: GenerationRequest, reply: GenerationReply, span: CaptureSpan
    ) -> GenerationReply:
        """Return the reply, with any tokens that the server did not list filled in from the captured rows."""
        if not reply.unlisted:
            return reply
        rows = filter(Exchange(request, reply, span).owns_row, self.capture.read_rows(span, "target"))
        return complete_reply(reply, list(rows))
