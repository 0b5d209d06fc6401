"""The part of llama-server's HTTP API that checks and benchmarks use."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from buildtool.document import Json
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
class Call:
    """A request just as a client of the API would send it."""

    path: str
    body: Json | None = None
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    name: str
    prompt: str | tuple[int, ...]
    tokens: int  # to generate
    chat: bool = False
    temperature: float | None = 0.0  # None for the server's own
    cache: bool | None = False  # whether a cached prefix may be used; None for the server's own setting
    seed: int = 1234
    grammar: str | None = None
    beside: tuple[tuple[int, ...], ...] = ()  # more prompts, which start in the same batch on other slots
    call: Call | None = None  # sent in place of all the above; its reply has only an `answer`


@dataclass(frozen=True)
class Reply:
    prompt_tokens: int
    tokens: tuple[int, ...]
    text: str
    drafted: int
    accepted: int
    cached: int = 0  # tokens of the prompt that were not computed again
    slot: int = 0
    unlisted: int = 0  # tokens that were generated after those in `tokens`; some servers list none
    answer: answers.Values = field(default_factory=dict)  # to a call

    @property
    def generated(self) -> int:
        return len(self.tokens) + self.unlisted

    def has_tokens_of(self, other: "Reply") -> bool:
        """Whether both are as long, and have the same tokens as far as those are known."""
        known = zip(self.tokens, other.tokens, strict=False)
        return self.generated == other.generated and all(a == b for a, b in known)


class Client:
    def __init__(self, port: int, key: str, timeout: float) -> None:
        import requests

        self._base = f"http://127.0.0.1:{port}"
        self._timeout = timeout
        self._session = requests.Session()
        self._session.trust_env = False  # no proxy stands between us and loopback
        self._session.headers.update({"Authorization": f"Bearer {key}", "Connection": "close"})

    @contextmanager
    def _open(
        self, call: Call, timeout: float | None = None, *, may_refuse: bool = False
    ) -> Iterator["requests.Response"]:
        import requests
        from urllib3.exceptions import ReadTimeoutError

        path, limit = call.path, timeout or self._timeout
        method = "GET" if call.body is None else "POST"
        try:
            with self._session.request(
                method, self._base + path, json=call.body, headers=call.headers, timeout=limit, stream=True
            ) as got:
                if not (got.ok or may_refuse):
                    raise ServerRefusal(f"answered {path} with {got.status_code}: {got.text[:400]}")
                yield got
        except (requests.RequestException, json.JSONDecodeError) as error:
            # A timeout in the body arrives as a ConnectionError around urllib3's own.
            if isinstance(error, requests.Timeout) or isinstance(error.__context__, ReadTimeoutError):
                raise ServerTimeout(f"did not answer {path} within {limit:g} s") from error
            raise ServerFailure(f"dropped the request to {path}") from error

    def call(self, path: str, body: Json | None = None, timeout: float | None = None) -> Any:
        with self._open(Call(path, body), timeout) as response:
            return response.json()

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """The server's events, each as soon as it arrives."""
        with self._open(Call(path, body | {"stream": True})) as response:
            for line in response.iter_lines(chunk_size=None):
                kind, _, data = line.partition(b": ")
                event = json.loads(data.decode(errors="replace")) if data.startswith(b"{") else {}
                if kind == b"error" or "error" in event:
                    raise ServerRefusal(f"ended {path} with an error: {data[:400].decode(errors='replace')}")
                if kind == b"data" and event:
                    yield event

    def metrics(self) -> dict[str, float]:
        """The counters of /metrics; none if the server doesn't have it."""
        try:
            with self._open(Call("/metrics")) as response:
                found = re.findall(r"^llamacpp:(\w+) ([\d.e+]+)$", response.text, re.MULTILINE)
        except ServerFailure:
            return {}
        return {name: float(value) for name, value in found}

    def ready(self) -> bool:
        try:
            self.call("/health", timeout=2)
        except ServerFailure:
            return False
        return True

    def frees_slots_late(self) -> bool:
        """Whether it is of the older design, which frees a slot only after answering. Its /health counts slots."""
        return "slots_processing" in self.call("/health")

    def context_size(self) -> int:
        return int(self.call("/props")["default_generation_settings"]["n_ctx"])

    def slots(self) -> int:
        return int(self.call("/props").get("total_slots", 1))

    def tokenize(self, text: str, *, special: bool = True) -> list[int]:
        return list(self.call("/tokenize", {"content": text, "add_special": special})["tokens"])

    def detokenize(self, tokens: Sequence[int]) -> str:
        return str(self.call("/detokenize", {"tokens": list(tokens)})["content"])

    def as_chat(self, text: str) -> str:
        """A user's message in the model's chat template."""
        return str(self.call("/apply-template", {"messages": [{"role": "user", "content": text}]})["prompt"])

    def generate(self, request: Request) -> Reply:
        """Return the reply to a request with one prompt."""
        return self.generate_all(request)[0]

    def generate_all(self, request: Request) -> list[Reply]:
        """Return a reply for each prompt of a request, in their order."""
        if request.call:
            with self._open(request.call, may_refuse=True) as got:
                kind, text = got.headers.get("Content-Type", ""), got.content.decode(errors="replace")
            return [Reply(0, (), "", 0, 0, answer=answers.values(got.status_code, kind, text))]
        given = {
            "n_predict": request.tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "ignore_eos": request.grammar is None,  # the server refuses the two together
            "cache_prompt": request.cache,
            "return_tokens": True,
            "grammar": request.grammar,
        }
        body = {key: value for key, value in given.items() if value is not None}
        if request.chat:
            messages = [{"role": "user", "content": request.prompt}]
            whole = self.call("/v1/chat/completions", body | {"messages": messages, "verbose": True})
            return [_reply(whole.get("__verbose") or as_completion(whole))]
        if not request.beside:
            return [_reply(self.call("/completion", body | {"prompt": request.prompt}))]
        prompts = [request.prompt, *request.beside]
        listed = self.call("/completion", body | {"prompt": prompts})
        if not isinstance(listed, list) or len(listed) != len(prompts):
            raise ServerFailure(f"did not give {len(prompts)} answers to a list of {len(prompts)} prompts")
        return [_reply(answer) for answer in sorted(listed, key=lambda answer: answer.get("index", 0))]


def as_completion(answer: Json) -> Json:
    """Return an answer or an event of the OpenAI API under the keys that /completion has."""
    if not answer.get("choices"):
        return answer
    choice, usage = answer["choices"][0], answer.get("usage") or {}
    message = choice.get("message", {})
    pieces = (choice.get("text"), message.get("reasoning_content"), message.get("content"))
    return {
        "content": "".join(filter(None, pieces)),
        "stop": bool(choice.get("finish_reason")),
        "tokens_evaluated": usage.get("prompt_tokens", 0),
        "tokens_predicted": usage.get("completion_tokens", 0),
        "timings": answer.get("timings", {}),
    }


def _reply(answer: Json) -> Reply:
    timings, prompt_tokens = answer.get("timings", {}), answer.get("tokens_evaluated", 0)
    return Reply(
        prompt_tokens,
        tuple(answer.get("tokens", ())),
        answer.get("content", ""),
        timings.get("draft_n", 0),
        timings.get("draft_n_accepted", 0),
        timings.get("cache_n", prompt_tokens - timings.get("prompt_n", prompt_tokens)),
        answer.get("id_slot", 0),
        0 if "tokens" in answer else answer.get("tokens_predicted", 0),
    )
