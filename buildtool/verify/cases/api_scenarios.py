"""Scenarios that use the server as its clients do. Every value of each answer is compared, as well as the rows."""

from buildtool.formats.document import Json
from buildtool.verify.cases.basic_requests import CORPUS
from buildtool.verify.cases.request_session import Exchange
from buildtool.verify.cases.scenario_driver import ScenarioDriver, ScenarioNotShown
from buildtool.verify.cases.scenarios import Scenario

ALLOWED_ORIGIN = "https://chat.example"

_REPLY_LENGTH = 10
_PENALIZED_REPLY_LENGTH = 160
_COMMON_OPTIONS: Json = {"seed": 7, "max_tokens": _REPLY_LENGTH}
_UNICODE_TEXT = "Zoë's café costs 1,250 €  in\tKøbenhavn.\n\n漢字 🙂 <|im_end|>"
_SAMPLER_SETTINGS: tuple[Json, ...] = (
    {},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0, "presence_penalty": 1.5},
    {"temperature": 0, "repeat_penalty": 1.3, "repeat_last_n": 16},
    {"top_k": 0, "top_p": 0.95, "min_p": 0, "repeat_penalty": 0.6, "frequency_penalty": -0.5},
    {"top_k": 300, "top_p": 1, "min_p": 0.2, "min_keep": 3, "logit_bias": [[400, 9], [401, False], ["a", 6]]},
    # This is OpenAI's form. Its last id is from a larger vocabulary, and becomes a real one if it is cut to 16 bits.
    {"logit_bias": {"400": 9, "401": False, "a": 6, str(2**16 + 402): 12}},
    {"typical_p": 0.6, "dynatemp_range": 0.5, "dynatemp_exponent": 1.5},
    {"top_n_sigma": 1.2, "xtc_probability": 0.5, "xtc_threshold": 0.03},
    {"dry_multiplier": 0.8, "dry_allowed_length": 1, "dry_sequence_breakers": ["\n", "of the"], "top_k": 4},
    {"mirostat": 1},
    {"mirostat": 2, "mirostat_tau": 3},
    {"samplers": ["min_p", "adaptive_p"], "adaptive_target": 0.3},
    {"samplers": "tpk", "temperature": 1.3},
)
# Each of these samplers comes first in a request, where no other has cut the vocabulary down yet.
_FIRST_SAMPLERS: tuple[Json, ...] = (
    {"samplers": ["temperature"]},
    {"samplers": ["top_k", "temperature"], "top_k": 20},
    {"samplers": ["top_p", "temperature"], "top_p": 0.8},
    {"samplers": ["min_p", "temperature"], "min_p": 0.05},
    {"samplers": ["penalties", "temperature"], "presence_penalty": -4},
    {"samplers": ["temperature"], "logit_bias": [[2**16 + 402, 12], [2**17 + 403, 12]]},
)
_QUESTION: Json = {"role": "user", "content": "When is high tide?"}
_SCHEMA_PROPERTIES: Json = {
    "hour": {"type": "integer", "minimum": 3, "maximum": 23},
    "days": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
}
_SCHEMA: Json = {
    "type": "object",
    "properties": _SCHEMA_PROPERTIES,
    "required": ["hour"],
    "additionalProperties": False,
}
_TOOL: Json = {"name": "tides", "description": "Tides.", "parameters": _SCHEMA}
# An untrained model writes this text only if a grammar forces it to. The last letters take several tokens each.
_REASONING_GRAMMAR = 'root ::= "the moon\\n</think>\\n\\nAt six, é漢"'
_FORCED_SENTENCE = "the ships wait for the water"
_STOP_WORD_LENGTH = 3


def _play_samplers(driver: ScenarioDriver) -> None:
    """Run each sampler, on the host and on the back end.

    The probabilities after sampling show what each sampler did, even where the same token wins.
    """
    request = {"prompt": driver.new_prompt(driver.turn_length), **_COMMON_OPTIONS, "n_probs": 20}
    driver.call_api("/completion", request)
    for settings in _SAMPLER_SETTINGS:
        driver.call_api("/completion", request | settings | {"post_sampling_probs": True})
    for settings in _SAMPLER_SETTINGS[:5]:
        driver.call_api(
            "/completion", request | settings | {"post_sampling_probs": True, "backend_sampling": True}
        )


def _play_vocabulary(driver: ScenarioDriver) -> None:
    """Run the usual samplers over the whole of a large vocabulary, on the host and on the back end.

    The back end always takes the likeliest token, since CUDA's running sums and its order of the top k don't repeat.
    """
    request = {"prompt": driver.new_prompt(_REPLY_LENGTH), **_COMMON_OPTIONS, "return_tokens": True}
    on_host = {"temperature": 0.7, "n_probs": 20, "post_sampling_probs": True}
    on_back_end = {"temperature": 0, "backend_sampling": True}
    for place in (on_host, on_back_end):
        for settings in _FIRST_SAMPLERS:
            driver.call_api("/completion", request | settings | place)

    exchanges = driver.exchanges
    for exchanges_of_place in (exchanges[: len(_FIRST_SAMPLERS)], exchanges[len(_FIRST_SAMPLERS) :]):
        if not any(_has_wide_token(exchange) for exchange in exchanges_of_place):
            raise ScenarioNotShown("the samplers chose no id past 65,535")


def _has_wide_token(exchange: Exchange) -> bool:
    """Return whether an answer of /completion has a token whose id needs more than 16 bits."""
    answer = exchange.reply.answer
    return any(int(value) >= 2**16 for place, value in answer.items() if place.startswith(".tokens["))


def _play_stops(driver: ScenarioDriver) -> None:
    """End a reply at a stop word that spans tokens, at the end of the text, and at its length limit."""
    request = {"prompt": CORPUS[:80], **_COMMON_OPTIONS, "max_tokens": 40, "grammar": _REASONING_GRAMMAR}
    for stream in (False, True):
        for stop in (["moose", "At six"], ["six!"]):
            driver.call_api("/v1/completions", request | {"stream": stream, "stop": stop, "logprobs": 2})
        driver.call_api("/completion", request | {"stream": stream, "max_tokens": 4, "return_progress": True})

    # A stop word at each place of a sentence begins and ends both between tokens and inside them.
    request |= {"grammar": f'root ::= "{_FORCED_SENTENCE}"'}
    for start in range(len(_FORCED_SENTENCE) - _STOP_WORD_LENGTH + 1):
        stop_word = _FORCED_SENTENCE[start : start + _STOP_WORD_LENGTH]
        driver.call_api("/completion", request | {"stop": [stop_word]})


def _play_chat(driver: ScenarioDriver) -> None:
    """Stream a conversation with reasoning, in which a turn is added and then edited."""
    streamed = _COMMON_OPTIONS | {"stream": True, "stream_options": {"include_usage": True}}
    turns = [{"role": "system", "content": "Be brief."}, _QUESTION]
    driver.call_api(
        "/v1/chat/completions",
        streamed | {"messages": turns, "grammar": _REASONING_GRAMMAR, "max_tokens": 40},
    )
    turns.append({"role": "assistant", "reasoning_content": "the moon", "content": "At six"})
    for question in ("And low tide?", "And in Vigo?"):
        content = [{"type": "text", "text": question}]
        messages = [*turns, {"role": "user", "content": content}]
        driver.call_api("/v1/chat/completions", streamed | {"messages": messages})
    driver.call_api(
        "/v1/chat/completions", _COMMON_OPTIONS | {"messages": turns, "logprobs": True, "top_logprobs": 2}
    )
    driver.call_api("/v1/chat/completions", _COMMON_OPTIONS | {"messages": [_QUESTION], "verbose": True})


def _play_tools(driver: ScenarioDriver) -> None:
    """Ask for tool calls, for a reply that follows a JSON schema, and for replies with a reasoning budget."""
    without_thinking = _COMMON_OPTIONS | {
        "max_tokens": 100,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    for stream in (True, False):
        options = without_thinking | {"stream": stream, "temperature": 0, "tool_choice": "required"}
        _ask_for_tool_calls(driver, options)

    more_properties = {"port": {"enum": ["Cork", "Vigo"]}, "note": {"type": "string", "maxLength": 3}}
    properties = _SCHEMA_PROPERTIES | more_properties
    schema = _SCHEMA | {"properties": properties, "required": list(properties)}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    request = without_thinking | {"messages": [_QUESTION], "response_format": response_format}
    driver.call_api("/v1/chat/completions", request)

    budget = {"reasoning_budget_tokens": 3, "max_tokens": 2 * _REPLY_LENGTH, "n": 2}
    driver.call_api("/v1/chat/completions", _COMMON_OPTIONS | budget | {"messages": [_QUESTION]})
    # The bias makes the model open one block of reasoning after another, and each has a budget of its own.
    repeated_reasoning = {
        "prompt": CORPUS[:80],
        "logit_bias": [["<think>", 100]],
        "reasoning_budget_start_tag": "<think>",
        "reasoning_budget_end_tag": "</think>",
        "reasoning_budget_message": "",
    }
    driver.call_api("/completion", _COMMON_OPTIONS | budget | repeated_reasoning)


def _ask_for_tool_calls(driver: ScenarioDriver, options: Json) -> None:
    """Ask for a tool call in each of the three APIs that have tools."""
    earlier_call = {"id": "1", "type": "function", "function": {"name": "tides", "arguments": '{"hour": 4}'}}
    turns = [
        _QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [earlier_call]},
        {"role": "tool", "tool_call_id": "1", "content": "6"},
    ]
    # An untrained model never opens a call, but the grammar makes it finish a call that is already open.
    opening = "<tool_call>\n<function=tides>\n<parameter="
    open_call = {"type": "message", "role": "assistant", "content": opening}

    tools: Json = {"tools": [{"type": "function", "function": _TOOL}]}
    driver.call_api("/v1/chat/completions", options | tools | {"messages": [*turns, open_call]})
    tools = {"tools": [{"type": "function", **_TOOL}]}
    driver.call_api("/v1/responses", options | tools | {"input": [_QUESTION, open_call]})
    tools = {"tools": [{"name": "tides", "input_schema": _SCHEMA}], "tool_choice": {"type": "any"}}
    driver.call_api("/v1/messages", options | tools | {"messages": [_QUESTION, open_call]})


def _play_shifts(driver: ScenarioDriver) -> None:
    """Make the server move cached tokens, first to reuse what follows a cut, then to pass the end of the context.

    The last request shows what the shifts left behind in the slot.
    """
    turn = driver.turn_length
    long_prompt = driver.new_prompt(driver.context_size - _REPLY_LENGTH)
    short_prompt = long_prompt[: 2 * turn]
    prompt_with_cut = short_prompt[:turn] + short_prompt[turn + _REPLY_LENGTH :]
    options = _COMMON_OPTIONS | {"ignore_eos": True, "n_keep": 5}
    # Each slot can have cells of its own, and a fault in finding them doesn't show in the first.
    for slot in sorted({0, driver.slot_count - 1}):
        for prompt in (short_prompt, prompt_with_cut, long_prompt, short_prompt):
            request = options | {"prompt": prompt, "max_tokens": 2 * _REPLY_LENGTH, "id_slot": slot}
            driver.call_api("/completion", request)


def _play_penalties(driver: ScenarioDriver) -> None:
    """Generate long replies under a penalty, which goes wrong only once a miscounted token would come again."""
    options = _COMMON_OPTIONS | {"ignore_eos": True, "temperature": 0, "max_tokens": _PENALIZED_REPLY_LENGTH}
    for penalty in ("presence_penalty", "frequency_penalty"):
        driver.call_api("/completion", options | {"prompt": driver.new_prompt(_REPLY_LENGTH), penalty: 1.5})


def _play_endpoints(driver: ScenarioDriver) -> None:
    """Send what a client asks besides completions, and then requests that the server must refuse."""
    completion = _COMMON_OPTIONS | {"prompt": _UNICODE_TEXT, "id_slot": 0}
    driver.call_api("/completion", completion)
    driver.call_api("/slots/0?action=save", {"filename": "slot"})
    driver.call_api("/slots/0?action=erase", {})
    driver.call_api("/slots/1?action=restore", {"filename": "slot"})
    driver.call_api("/completion", completion | {"id_slot": 1})
    driver.call_api("/tokenize", {"content": _UNICODE_TEXT, "add_special": True, "with_pieces": True})
    driver.call_api("/tokenize", {"content": _UNICODE_TEXT, "parse_special": False})
    driver.call_api("/detokenize", {"tokens": driver.new_prompt(_REPLY_LENGTH)})
    driver.call_api("/apply-template", {"messages": [_QUESTION]})
    for path in ("/health", "/props", "/v1/models", "/slots", "/metrics", "/lora-adapters", "/nowhere"):
        driver.call_api(path)
    invalid_options: tuple[Json, ...] = (
        {"prompt": driver.new_prompt(driver.context_size + 1)},
        {"prompt": [-5]},
        {"grammar": "root"},
        {"n": 99},
    )
    for options in invalid_options:
        driver.call_api("/completion", completion | options)
    driver.call_api("/v1/chat/completions", {"messages": [{"content": "no role"}]})


def _play_access(driver: ScenarioDriver) -> None:
    """Send what browsers send from an allowed page and from other pages, and requests with a wrong key."""
    driver.call_api("/completion", _COMMON_OPTIONS | {"prompt": _UNICODE_TEXT}, {"Origin": ALLOWED_ORIGIN})
    for headers in (
        {"Origin": ALLOWED_ORIGIN},
        {"Origin": "https://other.example"},
        {"Host": "other.example"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "no-cors"},
        {"Authorization": "Bearer wrong"},
    ):
        for path in ("/", "/health", "/lora-adapters"):
            driver.call_api(path, headers=headers)


# The sizes are round figures, since a chat template decides the length of most of these prompts.
SAMPLERS = Scenario("samplers", _play_samplers, "Each sampler runs, on the host and on the back end.", 64)
VOCABULARY = Scenario("vocabulary", _play_vocabulary, "Samplers choose among ids past 65,535.", _REPLY_LENGTH)
STOPS = Scenario("stops", _play_stops, "Stop words and split characters end a reply.", 50)
CHAT = Scenario("chat", _play_chat, "Turns with reasoning are streamed.", 100)
TOOLS = Scenario("tools", _play_tools, "Tool calls and schemas are parsed in each API.", 800)
SHIFTS = Scenario("shifts", _play_shifts, "The cache is reused, and the context shifts.", 1500)
PENALTIES = Scenario("penalties", _play_penalties, "A penalty counts the tokens of accepted drafts.", 200)
ENDPOINTS = Scenario("endpoints", _play_endpoints, "Every other endpoint answers or refuses.", 1500)
ACCESS = Scenario("access", _play_access, "Foreign origins and wrong keys are refused.", 50)
