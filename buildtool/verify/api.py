"""Scenarios that use the server as its clients do. Every value of each answer is compared, beside the rows."""

from buildtool.document import Json
from buildtool.verify import workload
from buildtool.verify.scenarios import Scenario
from buildtool.verify.stage import Stage

ALLOWED_ORIGIN = "https://chat.example"

_TOKENS = 10
_FIXED: Json = {"seed": 7, "max_tokens": _TOKENS}
_TEXT = "Zoë's café costs 1,250 €  in\tKøbenhavn.\n\n漢字 🙂 <|im_end|>"
_SAMPLERS: tuple[Json, ...] = (
    {},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0, "presence_penalty": 1.5},
    {"temperature": 0, "repeat_penalty": 1.3, "repeat_last_n": 16},
    {"top_k": 0, "top_p": 0.95, "min_p": 0, "repeat_penalty": 0.6, "frequency_penalty": -0.5},
    {"top_k": 300, "top_p": 1, "min_p": 0.2, "min_keep": 3, "logit_bias": [[400, 9], [401, False], ["a", 6]]},
    {"typical_p": 0.6, "dynatemp_range": 0.5, "dynatemp_exponent": 1.5},
    {"top_n_sigma": 1.2, "xtc_probability": 0.5, "xtc_threshold": 0.03},
    {"dry_multiplier": 0.8, "dry_allowed_length": 1, "dry_sequence_breakers": ["\n", "of the"], "top_k": 4},
    {"mirostat": 1},
    {"mirostat": 2, "mirostat_tau": 3},
    {"samplers": ["min_p", "adaptive_p"], "adaptive_target": 0.3},
    {"samplers": "tpk", "temperature": 1.3},
)
_QUESTION: Json = {"role": "user", "content": "When is high tide?"}
_FIELDS: Json = {
    "hour": {"type": "integer", "minimum": 3, "maximum": 23},
    "days": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
}
_SCHEMA: Json = {"type": "object", "properties": _FIELDS, "required": ["hour"], "additionalProperties": False}
_TOOL: Json = {"name": "tides", "description": "Tides.", "parameters": _SCHEMA}
# An untrained model says this only if a grammar makes it. Its last letters take several tokens each.
_THOUGHT = 'root ::= "the moon\\n</think>\\n\\nAt six, é漢"'


def _samplers(stage: Stage) -> None:
    """The probabilities after sampling show what each sampler did, even where the same token wins."""
    prompt = {"prompt": stage.text(stage.turn), **_FIXED, "n_probs": 20}
    stage.call("/completion", prompt)
    for settings in _SAMPLERS:
        stage.call("/completion", prompt | settings | {"post_sampling_probs": True})
    for settings in _SAMPLERS[:5]:
        stage.call("/completion", prompt | settings | {"post_sampling_probs": True, "backend_sampling": True})


def _stops(stage: Stage) -> None:
    """End a reply by a word that spans tokens, by the end of the text, and by its length."""
    prompt = {"prompt": workload.CORPUS[:80], **_FIXED, "max_tokens": 40, "grammar": _THOUGHT}
    for stream in (False, True):
        for stop in (["moose", "At six"], ["six!"]):
            stage.call("/v1/completions", prompt | {"stream": stream, "stop": stop, "logprobs": 2})
        stage.call("/completion", prompt | {"stream": stream, "max_tokens": 4, "return_progress": True})


def _chat(stage: Stage) -> None:
    """A streamed conversation with reasoning, in which a turn is added and then edited."""
    chat = _FIXED | {"stream": True, "stream_options": {"include_usage": True}}
    turns = [{"role": "system", "content": "Be brief."}, _QUESTION]
    stage.call("/v1/chat/completions", chat | {"messages": turns, "grammar": _THOUGHT, "max_tokens": 40})
    turns.append({"role": "assistant", "reasoning_content": "the moon", "content": "At six"})
    for question in ("And low tide?", "And in Vigo?"):
        content = [{"type": "text", "text": question}]
        stage.call(
            "/v1/chat/completions", chat | {"messages": [*turns, {"role": "user", "content": content}]}
        )
    stage.call("/v1/chat/completions", _FIXED | {"messages": turns, "logprobs": True, "top_logprobs": 2})
    stage.call("/v1/chat/completions", _FIXED | {"messages": [_QUESTION], "verbose": True})


def _tools(stage: Stage) -> None:
    """Tool calls and a JSON schema, in each of the three APIs that have them."""
    brief = _FIXED | {"max_tokens": 100, "chat_template_kwargs": {"enable_thinking": False}}
    call = {"id": "1", "type": "function", "function": {"name": "tides", "arguments": '{"hour": 4}'}}
    turns = [
        _QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "6"},
    ]
    # An untrained model never opens a call, but the grammar makes it finish one.
    opening = "<tool_call>\n<function=tides>\n<parameter="
    begun = {"type": "message", "role": "assistant", "content": opening}
    for stream in (True, False):
        asked = brief | {"stream": stream, "temperature": 0, "tool_choice": "required"}
        tools: Json = {"tools": [{"type": "function", "function": _TOOL}]}
        stage.call("/v1/chat/completions", asked | tools | {"messages": [*turns, begun]})
        tools = {"tools": [{"type": "function", **_TOOL}]}
        stage.call("/v1/responses", asked | tools | {"input": [_QUESTION, begun]})
        tools = {"tools": [{"name": "tides", "input_schema": _SCHEMA}], "tool_choice": {"type": "any"}}
        stage.call("/v1/messages", asked | tools | {"messages": [_QUESTION, begun]})
    fields = _FIELDS | {"port": {"enum": ["Cork", "Vigo"]}, "note": {"type": "string", "maxLength": 3}}
    schema = _SCHEMA | {"properties": fields, "required": list(fields)}
    shape = {"type": "json_schema", "json_schema": {"schema": schema}}
    stage.call("/v1/chat/completions", brief | {"messages": [_QUESTION], "response_format": shape})
    budget = {"reasoning_budget_tokens": 3, "max_tokens": 2 * _TOKENS, "n": 2}
    stage.call("/v1/chat/completions", _FIXED | budget | {"messages": [_QUESTION]})


def _shifts(stage: Stage) -> None:
    """Move cached tokens: to reuse what follows a cut, and to go on past the end of the context.

    The last request shows what that left behind in the slot.
    """
    prompt, options = stage.text(stage.context - _TOKENS), _FIXED | {"ignore_eos": True, "n_keep": 5}
    short = prompt[: 2 * stage.turn]
    for each in (short, short[: stage.turn] + short[stage.turn + _TOKENS :], prompt, short):
        stage.call("/completion", options | {"prompt": each, "max_tokens": 2 * _TOKENS, "id_slot": 0})


def _endpoints(stage: Stage) -> None:
    """What a client asks besides completions, and requests that the server must refuse."""
    completion = _FIXED | {"prompt": _TEXT, "id_slot": 0}
    stage.call("/completion", completion)
    stage.call("/slots/0?action=save", {"filename": "slot"})
    stage.call("/slots/0?action=erase", {})
    stage.call("/slots/1?action=restore", {"filename": "slot"})
    stage.call("/completion", completion | {"id_slot": 1})
    stage.call("/tokenize", {"content": _TEXT, "add_special": True, "with_pieces": True})
    stage.call("/tokenize", {"content": _TEXT, "parse_special": False})
    stage.call("/detokenize", {"tokens": stage.text(_TOKENS)})
    stage.call("/apply-template", {"messages": [_QUESTION]})
    for path in ("/health", "/props", "/v1/models", "/slots", "/metrics", "/lora-adapters", "/nowhere"):
        stage.call(path)
    for wrong in (
        {"prompt": stage.text(stage.context + 1)},
        {"prompt": [-5]},
        {"grammar": "root"},
        {"n": 99},
    ):
        stage.call("/completion", completion | wrong)
    stage.call("/v1/chat/completions", {"messages": [{"content": "no role"}]})


def _access(stage: Stage) -> None:
    """What browsers send from an allowed page and from others, and requests with a wrong key."""
    stage.call("/completion", _FIXED | {"prompt": _TEXT}, {"Origin": ALLOWED_ORIGIN})
    for headers in (
        {"Origin": ALLOWED_ORIGIN},
        {"Origin": "https://other.example"},
        {"Host": "other.example"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "no-cors"},
        {"Authorization": "Bearer wrong"},
    ):
        for path in ("/", "/health", "/lora-adapters"):
            stage.call(path, headers=headers)


# The sizes are round figures, since a chat template decides the length of most of these prompts.
SAMPLERS = Scenario("samplers", _samplers, "Each sampler runs, on the host and on the back end.", 64)
STOPS = Scenario("stops", _stops, "Stop words and split characters end a reply.", 50)
CHAT = Scenario("chat", _chat, "Turns with reasoning are streamed.", 100)
TOOLS = Scenario("tools", _tools, "Tool calls and schemas are parsed in each API.", 800)
SHIFTS = Scenario("shifts", _shifts, "The cache is reused, and the context shifts.", 1500)
ENDPOINTS = Scenario("endpoints", _endpoints, "Every other endpoint answers or refuses.", 1500)
ACCESS = Scenario("access", _access, "Foreign origins and wrong keys are refused.", 50)
