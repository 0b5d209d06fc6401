"""A client for the part of llama-server's HTTP API that checks and benchmarks use."""

import http.client
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from buildtool.formats.document import Json
from buildtool.server import answers

if TYPE_CHECKING:
    import requests


class ServerFailure(Exception):
    """The server gave no usable answer. The text says what it did, as in "did not load"."""


class ServerTimeout(ServerFailure):
    """The server took too long."""


class ServerRefusal(ServerFailure):
    """The server answered, with an error or without what was asked for."""


@dataclass(frozen=True)
class ApiCall:
    """An HTTP request just as a client of the API would send it. It is a GET if it has no body."""

    path: str
    body: Json | list[Json] | None = None
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Overlap:
    """A second request that arrives at an exact point of a first one. overlap.py sends the two."""

    # The second request arrives during the first batch that begins at this position or later.
    position: int
    prompt: tuple[int, ...]
    tokens: int  # how many to generate
    seed: int
    hangs_up: bool  # whether the first client leaves at that point; the second request then takes its slot
    streamed: bool  # whether both replies are


@dataclass(frozen=True)
class GenerationRequest:
    """A request for the server to generate tokens."""

    name: str
    prompt: str | tuple[int, ...]
    tokens: int  # how many to generate
    chat: bool = False
    temperature: float | None = 0.0  # None for the server's own setting
    cache: bool | None = False  # whether a cached prefix may be used; None for the server's own setting
    seed: int = 1234
    grammar: str | None = None
    beside: tuple[tuple[int, ...], ...] = ()  # more prompts, which start in the same batch on other slots
    call: ApiCall | None = None  # sent in place of all the above; the reply to it has only an `answer`
    overlap: Overlap | None = None

    @property
    def prompt_count(self) -> int:
        """Return how many prompts the request stands for. Each gets a reply."""
        return 2 if self.overlap else 1 + len(self.beside)


@dataclass(frozen=True)
class GenerationReply:
    """What the server generated for one prompt."""

    prompt_tokens: int
    tokens: tuple[int, ...]
    text: str
    drafted: int
    accepted: int
    cached: int = 0  # tokens of the prompt that were not computed again
    slot: int = 0
    unlisted: int = 0  # tokens that were generated after those in `tokens`; some servers list none
    answer: answers.AnswerValues = field(default_factory=dict)  # of a request with a `call` or an `overlap`
    # These three are only for a request with an `overlap`.
    was_held: bool = False  # whether the other request arrived while this one was under way
    was_abandoned: bool = False  # whether the client hung up
    positions: tuple[int, int] | None = None  # the range of its rows, if the other request had the same slot

    @property
    def generated(self) -> int:
        """Return how many tokens were generated."""
        return len(self.tokens) + self.unlisted

    def has_same_tokens_as(self, other: "GenerationReply") -> bool:
        """Return whether both replies are equally long, and have the same tokens as far as both list them."""
        if self.generated != other.generated:
            return False
        return all(
            token == other_token for token, other_token in zip(self.tokens, other.tokens, strict=False)
        )


class ServerClient:
    """Sends requests to a llama-server on loopback. A request that fails raises `ServerFailure`."""

    def __init__(self, port: int, key: str, timeout: float) -> None:
        import requests

        self._port = port
        self._base = f"http://127.0.0.1:{port}"
        self._timeout = timeout
        self._session = requests.Session()
        # A proxy that the shell names must not be used for loopback.
        self._session.trust_env = False
        self._headers = {"Authorization": f"Bearer {key}", "Connection": "close"}
        self._session.headers.update(self._headers)

    @contextmanager
    def _open(
        self, call: ApiCall, timeout: float | None = None, *, may_refuse: bool = False
    ) -> Iterator["requests.Response"]:
        """Send a request, and yield the response before its body is read.

        An error status raises `ServerRefusal`, unless `may_refuse` is set.
        """
        import requests
        from urllib3.exceptions import ReadTimeoutError

        path = call.path
        seconds = timeout or self._timeout
        method = "GET" if call.body is None else "POST"
        try:
            with self._session.request(
                method, self._base + path, json=call.body, headers=call.headers, timeout=seconds, stream=True
            ) as response:
                if not (response.ok or may_refuse):
                    raise ServerRefusal(f"answered {path} with {response.status_code}: {response.text[:400]}")
                yield response
        except (requests.RequestException, json.JSONDecodeError) as error:
            # A timeout in the body arrives as a ConnectionError around urllib3's own.
            if isinstance(error, requests.Timeout) or isinstance(error.__context__, ReadTimeoutError):
                raise ServerTimeout(f"did not answer {path} within {seconds:g} s") from error
            raise ServerFailure(f"dropped the request to {path}") from error

    def call(self, path: str, body: Json | list[Json] | None = None, timeout: float | None = None) -> Any:
        """Send a request, which is a POST if it has a body, and return the JSON of the answer."""
        with self._open(ApiCall(path, body), timeout) as response:
            return response.json()

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """Send a streaming request, and yield each event as soon as it arrives."""
        with self._open(ApiCall(path, body | {"stream": True})) as response:
            yield from parse_stream(path, response.iter_lines(chunk_size=None))

    def post_without_waiting(self, call: ApiCall) -> http.client.HTTPConnection:
        """Send a request that has a body, and return its connection. The caller reads the answer and closes it."""
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=self._timeout)
        headers = self._headers | {"Content-Type": "application/json"} | call.headers
        try:
            connection.request("POST", call.path, json.dumps(call.body).encode(), headers)
        except OSError as error:
            connection.close()
            raise ServerFailure(f"dropped the request to {call.path}") from error
        return connection

    def read_metrics(self) -> dict[str, float]:
        """Return the counters of /metrics. There are none if the server doesn't have that endpoint."""
        try:
            with self._open(ApiCall("/metrics")) as response:
                counters = re.findall(r"^llamacpp:(\w+) ([\d.e+]+)$", response.text, re.MULTILINE)
        except ServerFailure:
            return {}
        return {name: float(value) for name, value in counters}

    def is_ready(self) -> bool:
        """Return whether the server has loaded its model and answers /health."""
        try:
            self.call("/health", timeout=2)
        except ServerFailure:
            return False
        return True

    def frees_slots_late(self) -> bool:
        """Return whether the server is of the older design, which frees a slot only after answering.

        Such a server is recognised by the count of slots in its /health.
        """
        return "slots_processing" in self.call("/health")

    def context_size(self) -> int:
        """Return the context size of a slot, in tokens."""
        return int(self.call("/props")["default_generation_settings"]["n_ctx"])

    def slot_count(self) -> int:
        """Return how many slots the server has."""
        return int(self.call("/props").get("total_slots", 1))

    def tokenize(self, text: str, *, special: bool = True) -> list[int]:
        """Return the tokens of a text. With `special`, the model's BOS token and the like are added."""
        return list(self.call("/tokenize", {"content": text, "add_special": special})["tokens"])

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Return the text of these tokens."""
        return str(self.call("/detokenize", {"tokens": list(tokens)})["content"])

    def apply_chat_template(self, text: str) -> str:
        """Return the prompt that the model's chat template makes of a user's message."""
        return str(self.call("/apply-template", {"messages": [{"role": "user", "content": text}]})["prompt"])

    def generate(self, request: GenerationRequest) -> GenerationReply:
        """Return the reply to a request with one prompt."""
        return self.generate_all(request)[0]

    def generate_all(self, request: GenerationRequest) -> list[GenerationReply]:
        """Return a reply for each prompt of a request, in their order."""
        if request.call:
            return [self._send_raw(request.call)]
        body = generation_settings(request)
        if request.chat:
            messages = [{"role": "user", "content": request.prompt}]
            answer = self.call("/v1/chat/completions", body | {"messages": messages, "verbose": True})
            completion = answer.get("__verbose")
            if not completion:
                completion = as_completion(answer)
            return [parse_reply(completion)]
        if not request.beside:
            return [parse_reply(self.call("/completion", body | {"prompt": request.prompt}))]

        prompts = [request.prompt, *request.beside]
        completions = self.call("/completion", body | {"prompt": prompts})
        if not isinstance(completions, list) or len(completions) != len(prompts):
            raise ServerFailure(f"did not give {len(prompts)} answers to a list of {len(prompts)} prompts")
        completions.sort(key=lambda completion: completion.get("index", 0))
        return [parse_reply(completion) for completion in completions]

    def _send_raw(self, call: ApiCall) -> GenerationReply:
        """Send an HTTP request as it is, and return a reply that holds only the answer, even if that is an error."""
        with self._open(call, may_refuse=True) as response:
            content_type = response.headers.get("Content-Type", "")
            body = response.content.decode(errors="replace")
        answer = answers.flatten_answer(response.status_code, content_type, body)
        return GenerationReply(prompt_tokens=0, tokens=(), text="", drafted=0, accepted=0, answer=answer)


def parse_stream(path: str, lines: Iterable[bytes]) -> Iterator[Json]:
    """Yield the events in the lines of a streamed answer. An event that reports an error raises `ServerRefusal`."""
    for line in lines:
        kind, _, data = line.partition(b": ")
        event = json.loads(data.decode(errors="replace")) if data.startswith(b"{") else {}
        if kind == b"error" or "error" in event:
            raise ServerRefusal(f"ended {path} with an error: {data[:400].decode(errors='replace')}")
        if kind == b"data" and event:
            yield event


def generation_settings(request: GenerationRequest) -> Json:
    """Return the body of a request without its prompt. What the request leaves to the server is not in it."""
    settings = {
        "n_predict": request.tokens,
        "temperature": request.temperature,
        "seed": request.seed,
        "ignore_eos": request.grammar is None,  # the server refuses this together with a grammar
        "cache_prompt": request.cache,
        "return_tokens": True,
        "grammar": request.grammar,
    }
    return {name: value for name, value in settings.items() if value is not None}


def as_completion(answer: Json) -> Json:
    """Return an answer or an event of the OpenAI API under the keys that /completion has."""
    if not answer.get("choices"):
        return answer
    choice = answer["choices"][0]
    usage = answer.get("usage") or {}
    message = choice.get("message", {})
    pieces = (choice.get("text"), message.get("reasoning_content"), message.get("content"))
    return {
        "content": "".join(piece for piece in pieces if piece),
        "stop": bool(choice.get("finish_reason")),
        "tokens_evaluated": usage.get("prompt_tokens", 0),
        "tokens_predicted": usage.get("completion_tokens", 0),
        "timings": answer.get("timings", {}),
    }


def parse_reply(completion: Json) -> GenerationReply:
    """Return the reply in an answer of /completion."""
    timings = completion.get("timings", {})
    prompt_tokens = completion.get("tokens_evaluated", 0)
    computed_tokens = timings.get("prompt_n", prompt_tokens)
    return GenerationReply(
        prompt_tokens=prompt_tokens,
        tokens=tuple(completion.get("tokens", ())),
        text=completion.get("content", ""),
        drafted=timings.get("draft_n", 0),
        accepted=timings.get("draft_n_accepted", 0),
        cached=timings.get("cache_n", prompt_tokens - computed_tokens),
        slot=completion.get("id_slot", 0),
        unlisted=0 if "tokens" in completion else completion.get("tokens_predicted", 0),
    )
