"""Sends the requests of a fault's demonstration to a llama-server. It uses nothing of `verify`."""

import base64
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

from pydantic import BaseModel

from buildtool.models import fixtures, gguf_header
from buildtool.models.fixtures import companions
from buildtool.server import launch

_TIMEOUT_SECONDS = 300
# A demonstration's own flags come later, and so replace these.
_COMMON_FLAGS = ("-c", "2048", "-t", "2", "-ngl", "99", "--fit", "off")
_COMMON_SETTINGS = {
    "temperature": 0,
    "seed": 1,
    "n_predict": 8,
    "n_probs": 3,
    "ignore_eos": True,
    "return_tokens": True,
}
# These parts of a response are its answer. Times, counts of cached tokens and ids are not.
_ANSWER_KEYS = ("content", "tokens", "completion_probabilities", "stop_type", "choices")
# Every fixture has ordinary pieces of text at these ids.
_ORDINARY_TOKENS = range(300, 1900)


class Demonstration(BaseModel, frozen=True, extra="forbid"):
    """A fixture, the server's flags, and requests that are sent one after another.

    Among the flags, `fixture:NAME` and `companion:KIND:SEED` stand for generated files. In a request,
    `{$tokens: [[SEED, COUNT], ...]}` stands for runs of random tokens, and `{$image: [WIDTH, HEIGHT, SEED]}`
    for an image of noise.
    """

    model: str
    flags: str = ""
    path: Literal["/completion", "/v1/chat/completions"] = "/completion"
    requests: tuple[dict[str, Any], ...]


@dataclass(frozen=True)
class ServerUnderTest:
    """A llama-server, and the variables that it is started with."""

    binary: Path
    env: Mapping[str, str] = field(default_factory=dict)


def collect_answers(demonstration: Demonstration, server: ServerUnderTest, log: Path) -> list[Any]:
    """Return a new server's answers to a demonstration. Raise `ServerFailure` if it fails to give one."""
    model = fixtures.obtain_fixture(fixtures.parse_fixture(demonstration.model))
    flags = [_expand_flag(word, model) for word in demonstration.flags.split()]
    args = ["-m", str(model), *_COMMON_FLAGS, *flags]
    responses: list[Any] = []
    with launch.start_server(server.binary, args, server.env, None, log, _TIMEOUT_SECONDS) as running:
        for request in demonstration.requests:
            body = _COMMON_SETTINGS | _expand_value(request)
            if body.get("stream"):
                responses += running.client.stream(demonstration.path, body)
            else:
                response = running.client.call(demonstration.path, body)
                # A request with several prompts gets a list.
                responses += response if isinstance(response, list) else [response]
    return [{key: response[key] for key in _ANSWER_KEYS if key in response} for response in responses]


def _expand_flag(word: str, model: Path) -> str:
    match word.split(":"):
        case ["fixture", name]:
            return str(fixtures.obtain_fixture(fixtures.parse_fixture(name)))
        case ["companion", kind, seed]:
            header = gguf_header.read_header(model)
            return str(companions.obtain_companion(header, cast(companions.CompanionKind, kind), int(seed)))
    return word


def _expand_value(value: Any) -> Any:
    match value:
        case {"$tokens": runs}:
            return [
                token
                for seed, count in runs
                for token in random.Random(seed).choices(_ORDINARY_TOKENS, k=count)
            ]
        case {"$image": [width, height, seed]}:
            pixmap = b"P6 %d %d 255\n" % (width, height) + random.Random(seed).randbytes(3 * width * height)
            url = "data:image/x-portable-pixmap;base64," + base64.b64encode(pixmap).decode()
            return {"type": "image_url", "image_url": {"url": url}}
        case dict():
            return {key: _expand_value(item) for key, item in value.items()}
        case list():
            return [_expand_value(item) for item in value]
    return value
