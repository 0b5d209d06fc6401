"""The part of llama-server's HTTP API that the checks use."""

from dataclasses import dataclass
from typing import Any


class ServerFailure(Exception):
    """The server gave no usable answer; the text says how."""


@dataclass(frozen=True)
class Request:
    name: str
    prompt: str | tuple[int, ...]
    tokens: int  # to generate
    chat: bool = False
    temperature: float = 0.0


@dataclass(frozen=True)
class Reply:
    prompt_tokens: int
    tokens: tuple[int, ...]
    text: str
    drafted: int
    accepted: int


class Client:
    def __init__(self, port: int, key: str, timeout: float) -> None:
        import requests

        self._base = f"http://127.0.0.1:{port}"
        self._timeout = timeout
        self._session = requests.Session()
        self._session.trust_env = False  # no proxy stands between us and loopback
        self._session.headers.update({"Authorization": f"Bearer {key}", "Connection": "close"})

    def call(self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> Any:
        import requests

        method, limit = "GET" if body is None else "POST", timeout or self._timeout
        try:
            response = self._session.request(method, self._base + path, json=body, timeout=limit)
            if not response.ok:
                raise ServerFailure(f"answered {path} with {response.status_code}: {response.text[:400]}")
            return response.json()
        except requests.Timeout as error:
            raise ServerFailure(f"did not answer {path} within {limit:g} s") from error
        except requests.RequestException as error:
            raise ServerFailure(f"dropped the request to {path}") from error

    def ready(self) -> bool:
        try:
            self.call("/health", timeout=2)
        except ServerFailure:
            return False
        return True

    def context_size(self) -> int:
        return int(self.call("/props")["default_generation_settings"]["n_ctx"])

    def tokenize(self, text: str) -> list[int]:
        return list(self.call("/tokenize", {"content": text, "add_special": True})["tokens"])

    def generate(self, request: Request) -> Reply:
        body = {
            "n_predict": request.tokens,
            "temperature": request.temperature,
            "seed": 1234,
            "ignore_eos": True,
            "cache_prompt": False,
            "return_tokens": True,
        }
        if request.chat:
            messages = [{"role": "user", "content": request.prompt}]
            whole = self.call("/v1/chat/completions", body | {"messages": messages, "verbose": True})
            answer = whole.get("__verbose", {})
        else:
            answer = self.call("/completion", body | {"prompt": request.prompt})
        timings = answer.get("timings", {})
        return Reply(
            answer.get("tokens_evaluated", 0),
            tuple(answer.get("tokens", ())),
            answer.get("content", ""),
            timings.get("draft_n", 0),
            timings.get("draft_n_accepted", 0),
        )
