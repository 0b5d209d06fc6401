"""What a scenario works with: a live server and made-up text."""

import copy
import random
from collections.abc import Sequence
from functools import cached_property

from buildtool.document import Json
from buildtool.server.client import Call, Request
from buildtool.server.tap import Batch
from buildtool.verify import workload
from buildtool.verify.session import Exchange, Session

Tokens = tuple[int, ...]

_TURN = 64  # tokens in an ordinary prompt
_SHORTEST_PIECE, _LONGEST_PIECE = 5, 25


class NotShown(Exception):
    """The server did not do what a scenario is for; the text says how."""


def turn_length(context: int) -> int:
    """Return the tokens in an ordinary prompt, for a slot with this context."""
    return max(16, min(_TURN, context // 8))


class Stage:
    """Serves one scenario. Its text depends on the scenario's name and the model's vocabulary alone."""

    def __init__(self, scenario: str, session: Session) -> None:
        self.scenario = scenario
        self.session = session
        self.context, self.slots = session.client.context_size(), session.client.slots()
        self.turn = turn_length(self.context)
        self._random = random.Random(scenario)

    @property
    def exchanges(self) -> list[Exchange]:
        return [exchange for exchange in self.session.exchanges if exchange.request.name == self.scenario]

    @cached_property
    def _corpus(self) -> Tokens:
        return tuple(self.session.client.tokenize(workload.CORPUS))

    def text(self, length: int) -> Tokens:
        """Return a new prompt, which begins as the model expects."""
        return self._corpus[:1] + self.more(length - 1)

    def more(self, length: int) -> Tokens:
        """Return tokens to append: pieces of the corpus in an order that doesn't repeat."""
        tokens: list[int] = []
        while len(tokens) < length:
            start = self._random.randrange(1, len(self._corpus))
            tokens += self._corpus[start : start + self._random.randint(_SHORTEST_PIECE, _LONGEST_PIECE)]
        return tuple(tokens[:length])

    def send(
        self,
        prompt: Tokens,
        tokens: int,
        *,
        cache: bool | None = None,
        grammar: str | None = None,
        beside: Sequence[Tokens] = (),
    ) -> list[Exchange]:
        """Send a request under the profile's own sampling flags, and return an exchange for each prompt."""
        request = Request(
            self.scenario,
            prompt,
            tokens,
            temperature=None,
            cache=cache,
            seed=self._random.randrange(2**31),
            grammar=grammar,
            beside=tuple(beside),
        )
        return self.session.send(request)

    def call(self, path: str, body: Json | None = None, headers: dict[str, str] | None = None) -> None:
        """Send a request to any endpoint, so that its whole answer is compared."""
        call = Call(path, copy.deepcopy(body), headers or {})
        self.session.send(Request(self.scenario, "", 0, call=call))

    def batches(self, exchange: Exchange) -> list[Batch]:
        return self.session.capture.batches(exchange.span)
