"""The basic requests of a router, which have it load each of its models, pass answers on, and unload them."""

import time

from buildtool.recipe.router_presets import RouterModel
from buildtool.server import real_answer
from buildtool.server.client import ApiCall, GenerationRequest, ServerClient, ServerRefusal, ServerTimeout
from buildtool.verify.cases.request_session import RequestSession

_TEXTS = ("The ferry left the harbour before dawn, and", "Boots, a map")
_POLL_SECONDS = 0.02
_SECONDS_TO_UNLOAD = 60


def play_router_requests(session: RequestSession, reply_length: int, *, brief: bool) -> None:
    """Ask each model for an answer of its own kind. Unless `brief` is set, go on to what the router must refuse.

    Raises `ServerFailure` if the router does not serve one of its models.
    """
    models = [model for model in session.profile.router_models if model.is_on_this_machine]
    if not models:
        raise ServerRefusal("is a router with no model whose files are on this machine")
    # A model that loads at the start would otherwise race with the first request.
    _unload_all(session.client)
    # The first model is asked again at the end, when the router may have unloaded it to make room.
    for model in models if brief else [*models, models[0]]:
        _ask_model(session, model, reply_length)
    if brief:
        return

    _send(
        session, "router", real_answer.through_router(real_answer.make_call("generation", _TEXTS), "no such")
    )
    _send(session, "router", real_answer.make_call("generation", _TEXTS))
    _unload_all(session.client)
    _send(session, "router", ApiCall("/tokenize?autoload=false", {"content": "a", "model": models[0].name}))
    _send(session, "router", ApiCall("/models"))


def _ask_model(session: RequestSession, model: RouterModel, reply_length: int) -> None:
    """Have one model answer through the router. A model that generates also streams a chat."""
    kind = real_answer.find_answer_kind(model.flags)
    calls = [real_answer.make_call(kind, _TEXTS)]
    if kind == "generation":
        calls = [real_answer.make_call(kind, _TEXTS[:1], {"n_predict": reply_length})]
        messages = [{"role": "user", "content": _TEXTS[1]}]
        chat = {"messages": messages, "max_tokens": reply_length, "seed": 7, "stream": True}
        calls.append(ApiCall("/v1/chat/completions", chat))
    for call in calls:
        status = _send(session, f"model {model.name}", real_answer.through_router(call, model.name))
        if status != "200":
            raise ServerRefusal(f"answered {call.path} for the model {model.name} with {status}")


def _send(session: RequestSession, name: str, call: ApiCall) -> str:
    """Send a request whose whole answer is compared, and return the answer's status."""
    (exchange,) = session.send(GenerationRequest(name, "", 0, call=call))
    return exchange.reply.answer["status"]


def _unload_all(client: ServerClient) -> None:
    """Unload every model, and wait until its server has ended."""
    deadline = time.monotonic() + _SECONDS_TO_UNLOAD
    asked_names = set()
    while names := _list_running_models(client):
        if time.monotonic() > deadline:
            raise ServerTimeout(f"did not unload the model {names[0]} within {_SECONDS_TO_UNLOAD} s")
        for name in names:
            if name not in asked_names:
                client.generate(GenerationRequest("", "", 0, call=ApiCall("/models/unload", {"model": name})))
                asked_names.add(name)
        time.sleep(_POLL_SECONDS)


def _list_running_models(client: ServerClient) -> list[str]:
    models = client.call("/models")["data"]
    return [model["id"] for model in models if model["status"]["value"] in ("loading", "loaded", "sleeping")]
