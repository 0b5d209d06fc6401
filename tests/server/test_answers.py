import json

import pytest

from buildtool.server import answers

ANSWER = {
    "id": "chatcmpl-a1",
    "created": 1,
    "choices": [{"finish_reason": "stop", "logprobs": [{"id": 7, "logprob": -0.25}]}],
    "timings": {"prompt_n": 4, "prompt_ms": 1.5, "predicted_per_second": 9.0},
}


def values(answer, status=200):
    return answers.flatten_answer(status, "application/json", json.dumps(answer))


def difference(**changes):
    return answers.find_first_difference(values(ANSWER), values(ANSWER | changes))


def test_times_random_ids_and_added_keys_are_no_difference():
    timings = {"prompt_n": 4, "prompt_ms": 2.5, "predicted_per_second": 3.0, "new_counter": 1}
    assert difference(id="chatcmpl-b2", created=2, timings=timings, added=True) is None


@pytest.mark.parametrize(
    ("changes", "place"),
    [
        ({"choices": [{"finish_reason": "length"}]}, ".choices[0].finish_reason"),
        ({"choices": [{"finish_reason": "stop", "logprobs": [{"id": 8}]}]}, ".choices[0].logprobs[0].id"),
        ({"choices": ANSWER["choices"] * 2}, "the length of .choices"),
        ({"timings": {"prompt_n": 4, "predicted_per_second": 9.0}}, ".timings.prompt_ms"),
    ],
)
def test_any_other_value_is_named(changes, place):
    assert difference(**changes) == place


def test_a_refusal_may_be_reworded_but_keeps_its_status():
    refusal = values({"error": {"message": "too long", "code": 400}}, 400)
    reworded = {"error": {"message": "too long a prompt", "code": 400}}
    assert answers.find_first_difference(refusal, values(reworded, 400)) is None
    assert answers.find_first_difference(refusal, values(reworded, 500)) == "status"


def test_a_stream_is_read_event_by_event_without_its_pings():
    def stream(*lines):
        return answers.flatten_answer(200, "text/event-stream", "\n\n".join(lines))

    whole = stream('event: delta\ndata: {"text": "a"}', "data: [DONE]")
    assert stream(":", 'event: delta\ndata: {"text": "a"}', "data: [DONE]") == whole
    assert (
        answers.find_first_difference(whole, stream('event: delta\ndata: {"text": "b"}')) == "[1].data.text"
    )
    assert answers.find_first_difference(whole, stream('event: delta\ndata: {"text": "a"}')) == "[2].data"


def test_metrics_are_compared_but_for_their_times():
    def metrics(tokens, seconds):
        text = f"# HELP x\nllamacpp:tokens_total {tokens}\nllamacpp:prompt_seconds_total {seconds}\n"
        return answers.flatten_answer(200, "text/plain", text)

    assert answers.find_first_difference(metrics(5, 0.1), metrics(5, 0.2)) is None
    assert answers.find_first_difference(metrics(5, 0.1), metrics(6, 0.1)) == ".llamacpp:tokens_total"


@pytest.mark.parametrize("last_value", [-0.0, 1e-45, None])
def test_a_vector_is_one_value_in_which_every_bit_counts(last_value):
    reference = values({"embedding": [0.5] * 99 + [0.0]})
    assert [place for place in reference if "embedding" in place] == [".embedding"]
    candidate = values({"embedding": [0.5] * 99 + [last_value]})
    assert answers.find_first_difference(reference, candidate) == ".embedding"


def test_the_flags_that_a_router_gives_its_servers_are_compared():
    def listing(command):
        return values({"data": [{"status": {"args": command.split()}}]})

    reference = listing("/a/llama-server --port 1 --ctx-size 9")
    assert answers.find_first_difference(reference, listing("/b/llama serve --port 2 --ctx-size 9")) is None
    assert (
        answers.find_first_difference(reference, listing("/a/llama-server --port 1"))
        == ".data[0].status.args"
    )
