"""Scenarios for what a profile's flags turn on: images, adapters, saved slots, embeddings and reranking.

Both builds may refuse a request in the same words. Each scenario therefore requires that the requests which use its
feature are served, and is otherwise not shown.
"""

import json
from collections.abc import Sequence
from functools import partial

from buildtool.formats.document import Json
from buildtool.server import real_answer
from buildtool.server.client import ApiCall
from buildtool.verify.cases import basic_requests
from buildtool.verify.cases.basic_requests import CORPUS
from buildtool.verify.cases.pictures import make_picture_url
from buildtool.verify.cases.request_session import Exchange
from buildtool.verify.cases.scenario_driver import ScenarioDriver, ScenarioNotShown
from buildtool.verify.cases.scenarios import Scenario

_REPLY_LENGTH = 8
# llama.cpp adds the adapters up in the order of a hash table of their addresses. With three or more, that order,
# and so the bits, can change with anything that moves the heap, even with a variable that nothing reads.
_MOST_ACTIVE_ADAPTERS = 2
_GENERATION_OPTIONS: Json = {"seed": 7, "max_tokens": _REPLY_LENGTH, "ignore_eos": True}
# These are widths and heights in pixels. The sides of the odd picture are no multiples of any patch.
_WIDE_PICTURE = (288, 160)
_TALL_PICTURE = (96, 224)
_ODD_PICTURE = (131, 77)
_SCREEN_PICTURE = (1280, 720)
# A server with limits on an image's tokens enlarges the first two of these, and shrinks the others.
_PICTURES_TO_RESIZE = (
    (50, 41),
    (23, 90),
    (203, 147),
    (177, 301),
    (421, 119),
    (269, 273),
    (333, 187),
    (141, 237),
)
# A slot of this many tokens also gets a picture of the size that people send.
_CONTEXT_FOR_A_SCREEN = 8192
# These are the values of `embd_normalize`: none, the largest value, and the norms of order 1, 2 and 3.
_NORMALIZATIONS = (-1, 0, 1, 2, 3)
_UNICODE_TEXT = "Zoë's café costs 1,250 € in København. 漢字"


def _send(driver: ScenarioDriver, call: ApiCall) -> Exchange:
    """Send a request whose answer is compared whatever its status, and return the exchange."""
    driver.call_api(call.path, call.body)
    return driver.exchanges[-1]


def _send_required(driver: ScenarioDriver, call: ApiCall, what: str) -> Exchange:
    """Send a request that the server must serve, and return the exchange. `what` names it in the reason if not."""
    exchange = _send(driver, call)
    status = exchange.reply.answer["status"]
    if status != "200":
        raise ScenarioNotShown(f"the server answered {what} with status {status}")
    return exchange


def _count_in(exchange: Exchange, place: str) -> int:
    """Return the whole number at a place in an answer, or 0 if the answer has no such place."""
    return int(exchange.reply.answer.get(place, 0))


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _picture_part(size: tuple[int, int], seed: int) -> Json:
    return {"type": "image_url", "image_url": {"url": make_picture_url(*size, seed)}}


def _chat(messages: Sequence[Json], **options: object) -> ApiCall:
    return ApiCall("/v1/chat/completions", _GENERATION_OPTIONS | options | {"messages": list(messages)})


def _first_turn_with_a_picture() -> Json:
    content = [_text_part("Look at"), _picture_part(_WIDE_PICTURE, 1), _text_part("and say what it shows.")]
    return {"role": "user", "content": content}


def _play_images(driver: ScenarioDriver) -> str | None:
    """Send images to whichever endpoint the profile is for. Return what the server didn't use, if anything."""
    profile = driver.session.profile
    if profile.answer_kind == "embedding":
        tall_picture = [_picture_part(_TALL_PICTURE, 2)]
        inputs: list[Json] = [{"content": _first_turn_with_a_picture()["content"]}, {"content": tall_picture}]
        _send_required(driver, real_answer.make_call("embedding", inputs), "images to embed")
    if profile.answer_kind == "reranking":
        documents: list[Json] = [
            {"text": "A chart.", "image": make_picture_url(*_WIDE_PICTURE, 1)},
            {"image": make_picture_url(*_TALL_PICTURE, 2)},
        ]
        _send_required(driver, real_answer.make_call("reranking", documents), "images to rank")
    return _chat_about_images(driver) if profile.generates else None


def _play_image_sizes(driver: ScenarioDriver) -> None:
    """Ask about pictures that the server must resize, none of which has a side of a whole number of tokens."""
    for seed, size in enumerate(_PICTURES_TO_RESIZE):
        content = [_picture_part(size, seed), _text_part("What is this?")]
        _send_required(driver, _chat([{"role": "user", "content": content}]), "an image to resize")


def _chat_about_images(driver: ScenarioDriver) -> str | None:
    """Hold a conversation with one image and then two more, and then replace its last image.

    Return a few words for the verdict if the server took no image from its cache, or drafted nothing after one.
    """
    turns = [_first_turn_with_a_picture()]
    first_exchange = _send_required(driver, _chat(turns), "a question with an image")
    turns.append({"role": "assistant", "content": "Some boxes."})
    later_exchanges = []
    # The last two pictures differ only in their pixels, so the cache must tell them apart by those.
    for last_seed in (3, 4):
        content = [
            _picture_part(_TALL_PICTURE, 2),
            _picture_part(_ODD_PICTURE, last_seed),
            _text_part("How do these two differ from the first?"),
        ]
        call = _chat([*turns, {"role": "user", "content": content}])
        later_exchanges.append(_send_required(driver, call, "a second turn with two more images"))
    if driver.slot_count > 1:
        _send(driver, _chat(turns[:1], n=2))
    if driver.context_size >= _CONTEXT_FOR_A_SCREEN:
        content = [_picture_part(_SCREEN_PICTURE, 5), _text_part("What is on this screen?")]
        _send_required(driver, _chat([{"role": "user", "content": content}]), "an image of a whole screen")

    unused_parts = []
    # The picture is most of the first turn.
    cached_tokens = _count_in(later_exchanges[0], ".timings.cache_n")
    if 2 * cached_tokens < _count_in(first_exchange, ".usage.prompt_tokens"):
        unused_parts.append("cached images")
    drafted_tokens = sum(_count_in(exchange, ".timings.draft_n") for exchange in later_exchanges)
    if driver.session.profile.must_draft and not drafted_tokens:
        unused_parts.append("drafts after images")
    return " and ".join(unused_parts) or None


def _play_adapters(driver: ScenarioDriver) -> None:
    """Answer one prompt under several scales of the adapters, and leave the scales as they were."""
    listing = _send_required(driver, ApiCall("/lora-adapters"), "a request for its adapters").reply.answer
    adapter_ids = range(int(listing["the length of the list"]))
    original_scales = [json.loads(listing[f"[{number}].scale"]) for number in adapter_ids]
    # An activated adapter applies only to a prompt that has its invocation.
    invocations = [
        json.loads(listing.get(f"[{number}].alora_invocation_string", '""')) for number in adapter_ids
    ]
    prompt = "".join([CORPUS[:100], *invocations, " and then"])
    profile = driver.session.profile
    kind = "generation" if profile.generates else profile.answer_kind

    def as_settings(scales: Sequence[float]) -> list[Json]:
        return [{"id": number, "scale": scale} for number, scale in enumerate(scales)]

    def answer(options: Json | None = None) -> list[str]:
        """Send the prompt, and return the digests of the target's rows."""
        call = real_answer.make_call(kind, [prompt], {"n_predict": _REPLY_LENGTH} | (options or {}))
        exchange = _send_required(driver, call, "a request with adapters")
        return [row.digest for row in driver.session.capture.read_rows(exchange.span, "target")]

    def set_scales(scales: Sequence[float]) -> None:
        _send_required(driver, ApiCall("/lora-adapters", as_settings(scales)), "new scales for its adapters")
        _send(driver, ApiCall("/lora-adapters"))

    def mix(active_ids: range) -> list[float]:
        """Return unequal scales for these adapters, and zero for the others."""
        return [
            (-1) ** number * (0.75 + number / 2) if number in active_ids else 0.0 for number in adapter_ids
        ]

    zero_scales = [0.0 for _ in adapter_ids]
    mixed_scales = mix(adapter_ids[:_MOST_ACTIVE_ADAPTERS])
    # Only a request to generate can bring scales of its own. Each must drop what the scales before it cached.
    if profile.generates:
        answer()
        for number in adapter_ids:
            answer({"lora": [{"id": number, "scale": 0.5}]})
        for scales in (mixed_scales, mixed_scales, [2 * scale for scale in mixed_scales], zero_scales):
            answer({"lora": as_settings(scales)})
        answer()

    rows_by_scales = []
    for scales in (zero_scales, mix(adapter_ids[-_MOST_ACTIVE_ADAPTERS:])):
        set_scales(scales)
        rows_by_scales.append(answer({"cache_prompt": False}))
    set_scales(original_scales)
    answer()
    if rows_by_scales[0] == rows_by_scales[1]:
        raise ScenarioNotShown("the scales of the adapters changed no row")


def _play_saved_slots(driver: ScenarioDriver) -> None:
    """Save a conversation to a file, erase it, restore it into the last slot, and carry on with it there."""
    last_slot = driver.slot_count - 1

    def move_to_last_slot(slot: int) -> None:
        file = {"filename": "saved"}
        _send_required(driver, ApiCall(f"/slots/{slot}?action=save", file), "a request to save a slot")
        _send(driver, ApiCall(f"/slots/{slot}?action=erase", {}))
        _send_required(driver, ApiCall(f"/slots/{last_slot}?action=restore", file), "a saved slot")

    prompt = driver.new_prompt(driver.turn_length)
    (first_exchange,) = driver.send(prompt, _REPLY_LENGTH, cache=True)
    move_to_last_slot(first_exchange.reply.slot)
    longer_prompt = prompt + first_exchange.reply.tokens + driver.more_tokens(driver.turn_length // 4)
    options = _GENERATION_OPTIONS | {"prompt": longer_prompt, "id_slot": last_slot, "cache_prompt": True}
    exchange = _send_required(driver, ApiCall("/completion", options), "a prompt for a restored slot")
    if _count_in(exchange, ".timings.cache_n") < len(prompt):
        raise ScenarioNotShown("the server did not go on from the restored slot")

    if driver.session.profile.takes_images:
        turns = [_first_turn_with_a_picture()]
        _send(driver, _chat(turns, id_slot=0, max_tokens=1))
        move_to_last_slot(0)
        _send(driver, _chat([*turns, {"role": "assistant", "content": "Some"}], id_slot=last_slot))


def _texts_of_unequal_lengths(driver: ScenarioDriver) -> list[str]:
    """Return more texts than the server has slots. Some begin alike, and two are the same."""
    longest_text = basic_requests.make_text(driver.session.client, _longest_unsplit_input(driver) // 2)
    texts = [
        longest_text[: max(1, len(longest_text) // divisor)] for divisor in range(1, driver.slot_count + 3)
    ]
    return [*texts, _UNICODE_TEXT[: len(longest_text) // 3], texts[1]]


def _longest_unsplit_input(driver: ScenarioDriver) -> int:
    return basic_requests.longest_unsplit_input(driver.session.client, driver.session.profile.flags)


def _long_inputs(driver: ScenarioDriver, wanted_depth: int | None) -> list[int]:
    """Return the lengths of inputs past a micro-batch, which only a model with a cache can read in parts."""
    longest_input = min(wanted_depth or driver.context_size, driver.context_size * 9 // 10)
    return sorted({min(2 * _longest_unsplit_input(driver) + 5, longest_input), longest_input})


def _play_embeddings(driver: ScenarioDriver, wanted_depth: int | None) -> None:
    """Embed texts together and alone, in each normalization and encoding, and as long as the context allows."""
    texts = _texts_of_unequal_lengths(driver)
    _send_required(driver, real_answer.make_call("embedding", texts), "texts to embed")
    for normalization in _NORMALIZATIONS:
        _send(driver, real_answer.make_call("embedding", texts[-2:], {"embd_normalize": normalization}))
    for encoding in ("float", "base64"):
        _send(driver, ApiCall("/v1/embeddings", {"input": texts[:3], "encoding_format": encoding}))
    for length in (1, _longest_unsplit_input(driver), *_long_inputs(driver, wanted_depth)):
        _send(driver, ApiCall("/embedding", {"content": driver.new_prompt(length)}))
    _send(driver, ApiCall("/v1/embeddings", {"input": []}))


def _play_reranking(driver: ScenarioDriver, wanted_depth: int | None) -> None:
    """Rank documents in both formats of the API, and then documents as long as the context allows."""
    texts = _texts_of_unequal_lengths(driver)
    _send_required(driver, real_answer.make_call("reranking", texts), "documents to rank")
    _send(driver, ApiCall("/v1/rerank", {"query": texts[-2], "documents": texts[1:], "top_n": 2}))
    _send(driver, ApiCall("/rerank", {"query": real_answer.QUERY, "texts": texts[1:], "return_text": True}))
    for length in _long_inputs(driver, wanted_depth):
        document = basic_requests.make_text(driver.session.client, length)
        _send(driver, real_answer.make_call("reranking", [document]))
    _send(driver, real_answer.make_call("reranking", []))


def play_prompt_as_vector(driver: ScenarioDriver, prompt: str) -> None:
    """Have a server that doesn't generate embed or rank one of the user's prompts."""
    _send_required(driver, real_answer.make_call(driver.session.profile.answer_kind, [prompt]), "the prompt")


def vectors_scenario(kind: real_answer.AnswerKind, context: int, depth: int | None) -> Scenario:
    """Return the scenario for a profile that embeds or reranks, with slots of this context size."""
    size = min(depth or context, context * 9 // 10)
    if kind == "reranking":
        play = partial(_play_reranking, wanted_depth=depth)
        return Scenario(RERANKING, play, "Documents are ranked together and alone.", size, (depth,))
    play = partial(_play_embeddings, wanted_depth=depth)
    return Scenario(EMBEDDINGS, play, "Texts are embedded together and alone.", size, (depth,))


EMBEDDINGS = "embeddings"
RERANKING = "reranking"
# The sizes are round figures, since the projector decides how many tokens an image takes.
IMAGE_SIZES = Scenario("image sizes", _play_image_sizes, "Small and large images are resized.", 50)
IMAGES = Scenario("images", _play_images, "Images of unequal sides stand between texts, and are cached.", 200)
ADAPTERS = Scenario("adapters", _play_adapters, "Requests and the endpoint set the adapters' scales.", 50)
SAVED_SLOTS = Scenario("saved slots", _play_saved_slots, "A slot is saved to a file and restored.", 100)
# Each of these scenarios has the name of its feature.
FEATURE_NAMES = (IMAGES.name, ADAPTERS.name, SAVED_SLOTS.name, EMBEDDINGS, RERANKING)
