"""The requests of hybrid_speed.py. They are seeded, so that every arm does the same work."""

import random
import sys
import time
from dataclasses import dataclass
from typing import Any

from buildtool.server.client import ServerClient

PROBED_TOKENS = 8
PROBABILITIES_PER_TOKEN = 100


@dataclass(frozen=True)
class Timing:
    """One request. Its work is in passes through the target if it decodes, and in tokens if it prefills."""

    tokens: tuple[int, ...]  # generated, by all streams
    work: int
    ms: float


class Conversations:
    """Seeded requests for each of a server's streams. One request holds them all, so their batches repeat exactly."""

    def __init__(self, client: ServerClient, streams: int, seed: str) -> None:
        self._client = client
        self._random = random.Random(seed)
        self._histories: list[list[int]] = [[] for _ in range(streams)]

    def forget(self) -> None:
        self._histories = [[] for _ in self._histories]

    def longest_next_prompt(self) -> int:
        """Return how many more tokens each stream's context holds, with room for an answer of one token."""
        return self._client.context_size() - max(len(history) for history in self._histories) - 1

    def prefill(self, length: int) -> Timing:
        """Add this many tokens to each stream, timed by the clock on the wall."""
        started = time.perf_counter()
        answers = self._request(prompt_length=length, answer_length=1)
        elapsed_ms = 1e3 * (time.perf_counter() - started)
        prompt_tokens = sum(answer["timings"]["prompt_n"] for answer in answers)
        return Timing(_generated_tokens(answers), prompt_tokens, elapsed_ms)

    def decode(self, length: int) -> Timing:
        """Generate this many tokens in each stream, timed by the stream that takes longest."""
        answers = self._request(prompt_length=16, answer_length=length)
        timings = [answer["timings"] for answer in answers]
        steps = max(timing["predicted_n"] - 1 - timing.get("draft_n_accepted", 0) for timing in timings)
        return Timing(_generated_tokens(answers), steps, max(timing["predicted_ms"] for timing in timings))

    def probe(self) -> list[float]:
        """Return the likeliest tokens' log probabilities in one more answer. They depend on all that is cached.

        The logits tap would tell more, but it costs time for each token of a prompt even while it records nothing.
        """
        answers = self._request(
            prompt_length=16, answer_length=PROBED_TOKENS, n_probs=PROBABILITIES_PER_TOKEN
        )
        positions = [position for answer in answers for position in answer["completion_probabilities"]]
        log_probabilities = [token["logprob"] for position in positions for token in position["top_logprobs"]]
        if not log_probabilities:
            sys.exit("The server returned no probabilities to compare.")
        return log_probabilities

    def _request(self, prompt_length: int, answer_length: int, n_probs: int = 0) -> list[dict[str, Any]]:
        """Continue each stream, and return the server's answer for each."""
        prompts = [
            history + self._random.choices(range(300, 2000), k=prompt_length) for history in self._histories
        ]
        request = {
            "prompt": prompts,
            "n_predict": answer_length,
            "n_probs": n_probs,
            "seed": self._random.randrange(2**31),
            "ignore_eos": True,
            "return_tokens": True,
        }
        reply = self._client.call("/completion", request)
        answers = reply if isinstance(reply, list) else [reply]
        self._histories = [prompt + answer["tokens"] for prompt, answer in zip(prompts, answers, strict=True)]
        return answers


def _generated_tokens(answers: list[dict[str, Any]]) -> tuple[int, ...]:
    return tuple(token for answer in answers for token in answer["tokens"])
