"""The driver through which a scenario makes up prompts and sends them to a live server."""

import copy
import random
from collections.abc import Sequence
from functools import cached_property

from buildtool.formats.document import Json
from buildtool.server import overlap
from buildtool.server.client import ApiCall, GenerationRequest, Overlap
from buildtool.server.tap import CapturedBatch
from buildtool.verify.cases.basic_requests import CORPUS
from buildtool.verify.cases.request_session import Exchange, RequestSession

Tokens = tuple[int, ...]

# All of these are numbers of tokens.
_SHORTEST_TURN = 16
_LONGEST_TURN = 64
_SHORTEST_PIECE = 5
_LONGEST_PIECE = 25


class ScenarioNotShown(Exception):
    """The server did not do what a scenario is for. The message says what it did instead."""


def turn_length(context: int) -> int:
    """Return the number of tokens in an ordinary prompt, for a slot with this context size."""
    return max(_SHORTEST_TURN, min(_LONGEST_TURN, context // 8))


class ScenarioDriver:
    """A driver makes the prompts of one scenario and sends its requests.

    The prompts and seeds depend only on the scenario's name, the model's vocabulary and the order of the calls.
    """

    def __init__(self, scenario_name: str, session: RequestSession) -> None:
        self.scenario_name = scenario_name
        self.session = session
        self.context_size = session.client.context_size()
        self.slot_count = session.client.slot_count()
        self.turn_length = turn_length(self.context_size)
        self._random = random.Random(scenario_name)

    @property
    def exchanges(self) -> list[Exchange]:
        """Return the exchanges that this scenario has had so far."""
        return [
            exchange for exchange in self.session.exchanges if exchange.request.name == self.scenario_name
        ]

    @cached_property
    def _corpus(self) -> Tokens:
        return tuple(self.session.client.tokenize(CORPUS))

    def new_prompt(self, length: int) -> Tokens:
        """Return a new prompt of this many tokens, which begins as the model expects a text to begin."""
        return self._corpus[:1] + self.more_tokens(length - 1)

    def more_tokens(self, length: int) -> Tokens:
        """Return tokens to append to a prompt. They are pieces of the corpus in an order that doesn't repeat."""
        tokens: list[int] = []
        while len(tokens) < length:
            start = self._random.randrange(1, len(self._corpus))
            piece_length = self._random.randint(_SHORTEST_PIECE, _LONGEST_PIECE)
            tokens += self._corpus[start : start + piece_length]
        return tuple(tokens[:length])

    def send(
        self,
        prompt: Tokens,
        reply_length: int,
        *,
        cache: bool | None = None,
        grammar: str | None = None,
        parallel_prompts: Sequence[Tokens] = (),
    ) -> list[Exchange]:
        """Send a completion request, and return an exchange for each of its prompts.

        The profile's own sampling flags apply. The `parallel_prompts` go to other slots at the same time.
        """
        request = GenerationRequest(
            self.scenario_name,
            prompt,
            reply_length,
            temperature=None,
            cache=cache,
            seed=self._random.randrange(2**31),
            grammar=grammar,
            beside=tuple(parallel_prompts),
        )
        return self.session.send(request)

    def can_hold_server(self) -> bool:
        """Return whether `send_overlapping` can be tried on this server."""
        return overlap.can_follow_requests(self.session.client, self.session.capture)

    def send_overlapping(
        self,
        first: tuple[Tokens, int],
        second: tuple[Tokens, int],
        *,
        position: int,
        hangs_up: bool = False,
        streamed: bool = True,
    ) -> list[Exchange]:
        """Send two requests, each given as a prompt and the length of its reply, and return their exchanges.

        The second arrives during the first batch that begins at `position` or later. With `hangs_up`, the first
        client leaves just before that, and the second request takes its slot.
        """
        first_seed = self._random.randrange(2**31)
        second_seed = self._random.randrange(2**31)
        arrival = Overlap(position, *second, seed=second_seed, hangs_up=hangs_up, streamed=streamed)
        request = GenerationRequest(
            self.scenario_name, *first, temperature=None, cache=None, seed=first_seed, overlap=arrival
        )
        return self.session.send(request)

    def call_api(
        self, path: str, body: Json | list[Json] | None = None, headers: dict[str, str] | None = None
    ) -> None:
        """Send a request to any endpoint, so that its whole answer is compared."""
        call = ApiCall(path, copy.deepcopy(body), headers or {})
        self.session.send(GenerationRequest(self.scenario_name, "", 0, call=call))

    def decoded_batches(self, exchange: Exchange) -> list[CapturedBatch]:
        """Return the batches that the server decoded for an exchange's request."""
        return self.session.capture.read_batches(exchange.span)
