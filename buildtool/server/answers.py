"""Flattens an answer of the API into a table of values, and masks those that depend on the clock or on chance."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import dropwhile

from pydantic import JsonValue

AnswerValues = dict[str, str]
"""Each value as JSON, by its place in the answer, such as `.choices[0].finish_reason`."""

_MASK = "(any)"
_UNSTABLE_PLACE = re.compile(
    r"(_ms|_us|second\w*|\.t_\w+|\.created(_at)?|\.completed_at|\.modified_at|Date)$"  # times
    r"|\.(id_task|media_marker)$"
    r"|\.data\[\d+\]\.memory$"  # a router's measurements
    r"|\.(system_fingerprint|build_info|n_written|n_read|error\.message)$"  # a patch is free to change these
)
# A text in such a place is random. A number there identifies a token or a slot, and is compared.
_ID_PLACE = re.compile(r"[._]id$")

# A router lists the command of each of its servers here.
_COMMAND_PLACE = re.compile(r"\.data\[\d+\]\.status\.args")

# A longer list of floats is a vector, and is kept as one digest.
_LONGEST_LISTED_FLOATS = 16


def flatten_answer(status: int, content_type: str, body: str) -> AnswerValues:
    """Return the table of values of an answer that is JSON, a stream of events, or metrics."""
    content: JsonValue
    if "event-stream" in content_type:
        fields = re.findall(r"^(event|data|error): (.*)", body, re.MULTILINE)
        content = [{kind: _parse_if_json(text)} for kind, text in fields]
    elif "json" in content_type:
        content = _parse_if_json(body)
    else:
        content = dict(re.findall(r"^([^#\s]\S*) (\S+)$", body, re.MULTILINE))
    return {"status": str(status), "content type": content_type, **dict(_flatten("", content))}


def find_first_difference(reference: AnswerValues, candidate: AnswerValues) -> str | None:
    """Return the first place at which the candidate lacks the reference's value, or None.

    The candidate may have more keys than the reference.
    """
    for place, value in reference.items():
        if candidate.get(place) != value:
            return place
    return None


def _parse_if_json(text: str) -> JsonValue:
    try:
        parsed: JsonValue = json.loads(text)
    except json.JSONDecodeError:
        return text
    return parsed


def _is_vector(values: list[JsonValue]) -> bool:
    return len(values) > _LONGEST_LISTED_FLOATS and all(isinstance(value, float) for value in values)


def _without_program_and_port(command: list[JsonValue]) -> list[JsonValue]:
    """Return the flags of a server's command, which are the same in every build and every run but for the port."""
    flags = list(dropwhile(lambda word: not str(word).startswith("-"), command))
    return [word for previous, word in zip([None, *flags], flags, strict=False) if previous != "--port"]


def _flatten(place: str, value: JsonValue) -> Iterator[tuple[str, str]]:
    """Yield the place and the JSON text of each scalar in a value, and the length of each list."""
    if _UNSTABLE_PLACE.search(place) or (isinstance(value, str) and _ID_PLACE.search(place)):
        yield place, _MASK
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(f"{place}.{key}", item)
    elif isinstance(value, list) and _COMMAND_PLACE.fullmatch(place):
        yield place, json.dumps(_without_program_and_port(value))
    elif isinstance(value, list) and _is_vector(value):
        # The server writes as many digits as tell one float from the next, so the text has all the bits.
        digest = hashlib.blake2b(json.dumps(value).encode(), digest_size=16).hexdigest()
        yield place, f"({len(value)} floats with the digest {digest})"
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flatten(f"{place}[{index}]", item)
        yield f"the length of {place or 'the list'}", str(len(value))
    else:
        yield place, json.dumps(value)
