"""The shell's operations on values that are known: integer arithmetic, and trimming a pattern from a text."""

import ast
import fnmatch
import operator
import re
from collections.abc import Callable

_MAX_LENGTH = 1000
_OPERATIONS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: int(base ** min(exponent, 64)),
    ast.LShift: lambda number, bits: number << min(bits, 64),
}


def calculate(expression: str, look_up: Callable[[str], str]) -> int | None:
    """Return the value of $((EXPRESSION)), or None unless it is plain arithmetic on known natural numbers.

    `look_up` returns the value of a variable.
    """
    expression = re.sub(r"\b[A-Za-z_]\w*", lambda name: look_up(name[0]), expression[: _MAX_LENGTH + 1])
    if len(expression) > _MAX_LENGTH or not re.fullmatch(r"[\d\s()+*/%<-]+", expression):
        return None
    try:
        return _evaluate(ast.parse(expression.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError):
        return None


def _evaluate(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(number)):
            value = number
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATIONS:
            value = _OPERATIONS[type(operation)](_evaluate(left), _evaluate(right))
        case _:
            raise ValueError("the operation is not known")
    # Beyond this range, a shell rounds and overflows in other ways than Python.
    if not 0 <= value < 2**63:
        raise ValueError("the number is out of range")
    return value


def trim(text: str, how: str, pattern: str) -> str | None:
    """Return what ${NAME#PATTERN} makes of a text, or None if it is too long. `how` is #, ##, % or %%."""
    if len(text) > _MAX_LENGTH or len(pattern) > _MAX_LENGTH:
        return None
    lengths = range(len(text) + 1)
    for length in reversed(lengths) if len(how) == 2 else lengths:
        cut = len(text) - length
        if how[0] == "#" and fnmatch.fnmatchcase(text[:length], pattern):
            return text[length:]
        if how[0] == "%" and fnmatch.fnmatchcase(text[cut:], pattern):
            return text[:cut]
    return text
