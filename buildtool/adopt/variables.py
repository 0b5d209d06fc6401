"""Variables as container tools and systemd read them: ${NAME:-default} in a value, and files of NAME=VALUE."""

import re
from collections.abc import Mapping

from buildtool.adopt.launch_files import MAX_BYTES
from buildtool.adopt.shell_interpreter import COMPUTED
from buildtool.errors import UsageError

_REFERENCE_START = re.compile(r"\$(?:(?P<dollar>\$)|(?P<name>[A-Za-z_]\w*)|\{)")
_BRACED_EXPRESSION = re.compile(
    r"(?P<name>\w+)(?:(?P<colon>:?)(?P<operator>[-+?])(?P<operand>.*))?", re.DOTALL
)
_MAX_NESTING = 20
_COMPOSE_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?(?P<name>[\w.-]+)[ \t]*[=:][ \t]*
    (?: '(?P<single>(?:\\'|[^'])*)' | "(?P<double>(?:\\.|[^"\\])*)" | (?P<bare>[^\n]*) )""",
    re.MULTILINE | re.VERBOSE | re.DOTALL,
)
_SYSTEMD_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?P<name>[A-Za-z_]\w*)[ \t]*=[ \t]*
    (?: '(?P<single>[^']*)' | "(?P<double>(?:\\.|[^"\\])*)" )? (?P<bare>(?:\\.|[^\n\\])*)""",
    re.MULTILINE | re.VERBOSE | re.DOTALL,
)
_ESCAPED_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "$": "$$"}


def interpolate(text: str, variables: Mapping[str, str], nesting: int = 0) -> str:
    """Return text with its variables filled in by Compose's rules, which a Dockerfile shares.

    A variable with no value and no default stays as ${NAME}, since it may come from the user's shell.
    """
    result = ""
    position = 0
    while start := _REFERENCE_START.search(text, position):
        result += text[position : start.start()]
        position = start.end()
        if len(result) > MAX_BYTES or nesting > _MAX_NESTING:
            raise _too_large_error()
        if start["dollar"]:
            result += "$"
        elif start["name"]:
            result += _evaluate(start["name"], variables, nesting)
        else:
            end = _find_closing_brace(text, position)
            result += _evaluate(text[position:end], variables, nesting)
            position = end + 1
    if len(result) > MAX_BYTES:
        raise _too_large_error()
    return result + text[position:]


def _too_large_error() -> UsageError:
    return UsageError(
        f"A variable expands past the limit of 1 MiB, or of {_MAX_NESTING} nested defaults.",
        "Simplify the variables.",
        id="script-variables-too-large",
    )


def _find_closing_brace(text: str, position: int) -> int:
    """Return the index of the brace that closes one before `position`, or the length of the text."""
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, position):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    return len(text)


def _evaluate(expression: str, variables: Mapping[str, str], nesting: int) -> str:
    """Return the value of ${EXPRESSION}."""
    parts = _BRACED_EXPRESSION.fullmatch(expression)
    if not parts:
        return COMPUTED
    value = variables.get(parts["name"])
    is_set = bool(value) if parts["colon"] else value is not None
    if parts["operator"] == "+":
        return interpolate(parts["operand"], variables, nesting + 1) if is_set else ""
    if parts["operator"] == "-" and not is_set:
        return interpolate(parts["operand"], variables, nesting + 1)
    return f"${{{parts['name']}}}" if value is None else value


def parse_compose_env_file(text: str, outer_variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of a `.env` file or an `env_file`. Its values may use `outer_variables`."""
    values: dict[str, str] = {}
    for assignment in _COMPOSE_ASSIGNMENT.finditer(text):
        if assignment["single"] is not None:
            values[assignment["name"]] = assignment["single"].replace("\\'", "'")
            continue
        if assignment["double"] is not None:
            value = re.sub(
                r"\\(.)", lambda escape: _ESCAPED_CHARACTERS.get(escape[1], escape[0]), assignment["double"]
            )
        else:
            value = re.split(r"[ \t]#", assignment["bare"])[0].strip()
        values[assignment["name"]] = interpolate(value, {**values, **outer_variables})
    return values


def parse_docker_env_file(text: str) -> dict[str, str]:
    """Return the variables of a file for `docker run --env-file`, in which quotes are part of the value."""
    values = {}
    for line in text.split("\n"):
        name, has_value, value = line.lstrip().partition("=")
        if name.isidentifier():
            values[name] = value if has_value else f"${{{name}}}"
    return values


def parse_systemd_env_file(text: str) -> dict[str, str]:
    """Return the variables of an `EnvironmentFile`. It has no $NAME, no `export`, and no comment after a value."""
    values = {}
    for assignment in _SYSTEMD_ASSIGNMENT.finditer(text):
        double_quoted = re.sub(r'\\(?:\n|(["\\`$]))', r"\1", assignment["double"] or "")
        unquoted = re.sub(r"\\(?:\n|(.))", r"\1", assignment["bare"].strip())
        values[assignment["name"]] = (assignment["single"] or double_quoted) + unquoted
    return values
