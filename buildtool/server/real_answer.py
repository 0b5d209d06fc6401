"""Tells what a server is for, which is to generate, to embed or to rerank, and asks it for such an answer."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import JsonValue

from buildtool.formats.document import Json
from buildtool.recipe import router_presets
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server.client import ApiCall, ServerClient, ServerFailure

AnswerKind = Literal["generation", "embedding", "reranking"]

QUERY = "When does the ferry leave?"
_TEXT = "The quick brown fox jumps over the lazy dog, and then"
_GENERATED_TOKENS = 16


def find_answer_kind(flags: ServerFlags) -> AnswerKind:
    """Return the kind of answer that a server with these settings is started for."""
    has_embeddings = flags.is_switched_on("--embedding")
    if flags.is_switched_on("--rerank") or (has_embeddings and flags.value("--pooling") == "rank"):
        return "reranking"
    return "embedding" if has_embeddings else "generation"


def make_call(kind: AnswerKind, texts: Sequence[str | Json], options: Json | None = None) -> ApiCall:
    """Return the request that continues, embeds or ranks each of the texts. The `options` go into its body."""
    body: Json
    if kind == "reranking":
        path = "/rerank"
        body = {"query": QUERY, "documents": list(texts)}
    elif kind == "embedding":
        # Unlike /v1/embeddings, this endpoint also answers for a model without pooling.
        path = "/embedding"
        body = {"content": list(texts)}
    else:
        path = "/completion"
        prompt = texts[0] if len(texts) == 1 else list(texts)
        body = {"prompt": prompt, "n_predict": _GENERATED_TOKENS, "ignore_eos": True, "seed": 7}
        body["return_tokens"] = True
    return ApiCall(path, body | (options or {}))


def through_router(call: ApiCall, model_name: str) -> ApiCall:
    """Return a POST request as it is sent to a router, which loads the named model if it has to."""
    assert isinstance(call.body, dict)
    return ApiCall(f"{call.path}?autoload=true", call.body | {"model": model_name}, call.headers)


def ask_for_answer(client: ServerClient, flags: ServerFlags) -> None:
    """Have the server with these settings generate tokens, embed a text or rank it, whichever it is for.

    A router is asked for one of its models, and for a loaded one if there is any. Raises `ServerRefusal` if the
    server refuses the request, and otherwise `ServerFailure` unless the answer is usable.
    """
    model_name = None
    if router_presets.is_router(flags):
        model_name, flags = _choose_router_model(client)
    kind = find_answer_kind(flags)
    call = make_call(kind, [_TEXT])
    if model_name:
        call = through_router(call, model_name)
    answer = client.call(call.path, call.body)

    if kind == "generation":
        if not (answer.get("tokens") or answer.get("tokens_predicted")):
            raise ServerFailure("generated no token")
        return
    key = "embedding" if kind == "embedding" else "relevance_score"
    numbers = list(_values_under(key, answer))
    # The server writes a NaN as null, and gives zeros for a vector that it could not get.
    are_finite = all(isinstance(number, int | float) and math.isfinite(number) for number in numbers)
    if not are_finite or not any(numbers):
        raise ServerFailure(f"gave no usable {key.replace('_', ' ')}: it is missing, zero or not finite")


def _choose_router_model(client: ServerClient) -> tuple[str, ServerFlags]:
    """Return the name and the settings of a router's first loaded model, or else of its first model."""
    models = client.call("/models").get("data")
    if not models:
        raise ServerFailure("is a router that has no model")
    model = min(models, key=lambda model: model["status"]["value"] != "loaded")
    return model["id"], ServerFlags.parse(model["status"].get("args", [])[1:])


def _values_under(key: str, value: JsonValue, *, is_under_key: bool = False) -> Iterator[JsonValue]:
    """Yield each scalar that an answer has under this key, at any depth."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _values_under(key, item, is_under_key=name == key)
    elif isinstance(value, list):
        for item in value:
            yield from _values_under(key, item, is_under_key=is_under_key)
    elif is_under_key:
        yield value
