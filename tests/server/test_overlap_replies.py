"""How the events of overlapping requests become replies, and how deep two slots are planned, on recorded data."""

from concurrent.futures import Future

import pytest

from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import answers, overlap
from buildtool.server.client import GenerationRequest, Overlap, ServerFailure
from buildtool.verify.cases import overlap_scenarios

PROGRESS = {"content": "", "tokens": [0], "tokens_predicted": 0, "prompt_progress": {"total": 3}}


def token_event(number, text):
    return {"content": text, "tokens": [10 + number], "tokens_predicted": number, "stop": False}


def last_event(count, **fields):
    timings = {"cache_n": 1, "prompt_n": 2, "prompt_ms": 0.4}
    usual = {"stop": True, "tokens": [], "id_slot": 1, "tokens_evaluated": 3, "stop_type": "limit"}
    return usual | {"content": "", "tokens_predicted": count, "timings": timings} | fields


def test_a_stream_adds_up_to_one_reply():
    reply = overlap._whole_reply([PROGRESS, token_event(1, "a"), token_event(2, "b"), last_event(2)])
    assert (reply.text, reply.tokens, reply.unlisted, reply.slot, reply.cached) == ("ab", (11, 12), 0, 1, 1)


def test_a_stream_that_skips_half_a_character_leaves_its_tokens_to_the_rows():
    reply = overlap._whole_reply([PROGRESS, token_event(2, "é"), last_event(2)])
    assert (reply.text, reply.tokens, reply.unlisted) == ("é", (), 2)


def test_a_stream_that_breaks_off_is_a_failure():
    with pytest.raises(ServerFailure):
        overlap._whole_reply([PROGRESS, token_event(1, "a")])


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"stop_type": "word"}, ".stop_type"),
        ({"timings": {"cache_n": 0, "prompt_n": 2}}, ".timings.cache_n"),
        ({"timings": {"cache_n": 1, "prompt_n": 2, "prompt_ms": 9.0}, "model": "another"}, None),
    ],
)
def test_the_fields_of_the_slots_state_are_compared_and_no_others(fields, place):
    reference = overlap._whole_reply([last_event(1, model="one")])
    candidate = overlap._whole_reply([last_event(1, **fields)])
    assert answers.find_first_difference(reference.answer, candidate.answer) == place


def test_an_abandoned_reply_is_cut_at_the_hold_however_far_a_draft_went():
    arrival = Overlap(position=5, prompt=(1,), tokens=1, seed=1, hangs_up=True, streamed=True)
    events = Future()
    events.set_result([PROGRESS, *(token_event(number, text) for number, text in enumerate("abcd", 1))])
    reply = overlap._abandoned_reply(GenerationRequest("", (1, 2, 3), 9), arrival, events, slot=0)
    assert (reply.text, reply.generated) == ("ab", 3)


@pytest.mark.parametrize(
    ("args", "on_cpu", "depth"),
    [
        ("-np 1", False, None),
        ("", True, None),
        ("", False, 79_936),
        ("-np 2 --kv-unified", True, 79_936),
        ("-np 2", False, 159_936),
        ("-np 2 --kv-unified --kv-unified-per-slot 160000", False, 159_936),
        ("-np 2 --kv-unified --kv-unified-per-slot 160000 -c 200000", False, 99_936),
    ],
)
def test_two_deep_slots_fit_the_cells_that_they_have(args, on_cpu, depth):
    flags = ServerFlags.parse(args.split())
    scenarios = overlap_scenarios.make_overlap_scenarios(flags, 160_000, None, on_cpu=on_cpu)
    sizes = {scenario.name: scenario.size for scenario in scenarios}
    assert sizes.get("deep slots") == depth
    # Their prompts take more than one batch.
    assert sizes["joining"] == sizes["hang-ups"] == 2048 + 36
