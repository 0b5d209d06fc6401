"""Prompts of an exact number of tokens, and the time that a context took to fill."""

import itertools
import re
from dataclasses import dataclass

from buildtool.bench import filler
from buildtool.errors import UsageError
from buildtool.server.client import ServerClient, ServerRefusal

MAX_DEPTH = 2**24
_MESSAGE_PLACEHOLDER = "@MESSAGE@"
_PASSAGES_PER_REQUEST = 30  # how many are tokenized at a time


def parse_token_counts(argument: str, option: str = "--depth") -> tuple[int, ...]:
    """Read an option's list of token counts, such as 512,16k, and return it in rising order."""
    counts = set()
    for word in argument.split(","):
        count = 0
        if match := re.fullmatch(r"([0-9]{1,9})(k?)", word.strip().lower()):
            digits, suffix = match.groups()
            count = int(digits) * (1000 if suffix else 1)
        if not 0 < count <= MAX_DEPTH:
            raise UsageError(
                f"{option}: '{word}' is not a number of tokens from 1 to {MAX_DEPTH:,}.",
                "Write it as 512, or as 16k for 16,000.",
                id="token-count-invalid",
            )
        counts.add(count)
    return tuple(sorted(counts))


class DepthPromptMaker:
    """A maker of one stream's prompts: the chat template around filler text and a question.

    The seed chooses the filler, so all prompts of one instance start with the same tokens.
    """

    def __init__(self, client: ServerClient, seed: int, *, chat: bool) -> None:
        self._client = client
        self._passages = filler.generate_passages(seed)
        template = client.apply_chat_template(_MESSAGE_PLACEHOLDER) if chat else _MESSAGE_PLACEHOLDER
        before_message, _, after_message = template.partition(_MESSAGE_PLACEHOLDER)
        self._opening = client.tokenize(before_message)
        self._closing = client.tokenize(after_message, special=False)
        self._filler: list[int] = []

    def make_prompt(self, question: str, depth: int, max_question_tokens: int | None = None) -> list[int]:
        """Return exactly `depth` tokens. The question is cut to its limit, and to the room that there is."""
        room = depth - len(self._opening) - len(self._closing)
        if room < 1:
            raise UsageError(
                f"A depth of {depth} tokens leaves no room beside the chat template.",
                "Raise --depth.",
                id="depth-too-small",
            )
        question_tokens = self._client.tokenize(f"\n\n{question}", special=False)
        question_tokens = question_tokens[:max_question_tokens][:room]
        filler_tokens = self._filler_tokens(room - len(question_tokens))
        return [*self._opening, *filler_tokens, *question_tokens, *self._closing]

    def _filler_tokens(self, count: int) -> list[int]:
        while len(self._filler) < count:
            passages = itertools.islice(self._passages, _PASSAGES_PER_REQUEST)
            tokens = self._client.tokenize("".join(f"{passage}\n\n" for passage in passages), special=False)
            if not tokens:
                raise ServerRefusal("made no tokens of a text")
            self._filler += tokens
        return self._filler[:count]


@dataclass(frozen=True)
class FillTimes:
    """How long a context took to fill. Each mark is a length in tokens, and the seconds from empty to there."""

    marks: tuple[tuple[int, float], ...] = ((0, 0.0),)

    def seconds_until(self, length: int) -> float:
        """Return the seconds for the first `length` tokens, interpolating between the marks."""
        for (start, start_seconds), (end, end_seconds) in itertools.pairwise(self.marks):
            if length <= end:
                return start_seconds + (end_seconds - start_seconds) * (length - start) / (end - start)
        _, total_seconds = self.marks[-1]
        return total_seconds

    def with_request(self, cached: int, length: int, seconds: float) -> "FillTimes":
        """Return the times after a request that reused `cached` tokens, and took `seconds` to reach `length`."""
        earlier_marks = [mark for mark in self.marks if mark[0] < cached]
        cached_seconds = self.seconds_until(cached)
        return FillTimes((*earlier_marks, (cached, cached_seconds), (length, cached_seconds + seconds)))

    @property
    def rate(self) -> float:
        """The tokens a second over the whole context."""
        length, seconds = self.marks[-1]
        return length / seconds

    @property
    def last_rate(self) -> float:
        """The tokens a second over the stretch that was filled last."""
        (start, start_seconds), (end, end_seconds) = self.marks[-2:]
        return (end - start) / (end_seconds - start_seconds)
