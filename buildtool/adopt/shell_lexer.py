"""Splitting a shell script into tokens.

tree-sitter-bash is not used: it drops a word such as ==, and joins some lines that a shell keeps apart.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_TOKEN = re.compile(
    r"""
      (?P<blank> [ \t]+ | \\[ \t]*\n | \\(?=[ \t]+\#) | `\#[^`]*` | \#[^\n]* )
    | (?P<document> (?<!<)<<-?[ \t]*['"\\]?(?P<mark>\w+)['"]?.*?\n[ \t]*(?P=mark)[ \t]*(?=\n|\Z) )
    | (?P<arithmetic> \(\((?:[^()\n]|\([^()]*\))*\)\) )
    | (?P<process> [<>]\( )
    | (?P<redirection> [0-9&]?>>?&? | <<< | < )
    | (?P<array> \w+\+?=\( )
    | (?P<operator> && | \|\| | ;;&? | ;& | \|& | [\n;&|()] )
    """,
    re.VERBOSE | re.DOTALL,
)
# A piece of a word. A backslash joins two lines into one word, unless the second starts with a flag.
_WORD_PIECE = re.compile(
    r"""(?P<opening> \$[({] | ["`] ) | \$'(?:\\.|[^'\\])*' | '[^']*' | \\[^\n] | \\\n(?=[^\s-]) | [^\s;&|<>()\\']""",
    re.VERBOSE,
)
_CLOSING_CHARACTERS = {"$(": ")", "(": ")", "${": "}", '"': '"', "`": "`"}
# What matters inside each kind of bracket or quote, by the character that closes it.
_NESTED_PIECES = {
    ")": re.compile(r"""\\.|'[^']*'|(?<=\s)#[^\n]*|\$[({]|[()"`]""", re.DOTALL),
    "}": re.compile(r"""\\.|\$[({]|[}"`]""", re.DOTALL),
    '"': re.compile(r"""\\.|\$[({]|["`]""", re.DOTALL),
    "`": re.compile(r"\\.|`", re.DOTALL),
}


@dataclass(frozen=True)
class ShellToken:
    """A word, an operator or a redirection, and the line on which it starts."""

    kind: str  # a group of _TOKEN, "word", "unclosed" for a quote or a bracket that has no end, or "end"
    text: str
    line: int


def tokenize(text: str) -> Iterator[ShellToken]:
    """Yield a script's tokens without its comments, and last a token of the kind `end`."""
    line = 1
    position = 0
    while position < len(text):
        kind, end = _read_token(text, position)
        if kind == "process":
            # Like a command substitution, <(...) gives a word that only running it would show.
            yield ShellToken("word", f"${text[position + 1 : end]}", line)
        elif kind != "blank":
            yield ShellToken(kind, text[position:end], line)
        if kind == "unclosed":
            break
        line += text.count("\n", position, end)
        position = end
    yield ShellToken("end", "", line)


def _read_token(text: str, start: int) -> tuple[str, int]:
    """Return the kind of the token that begins at `start`, and the index of its end."""
    if token := _TOKEN.match(text, start):
        if token.lastgroup != "process":
            return str(token.lastgroup), token.end()
        end = find_closing(text, token.end(), "(")
        return ("process", end) if end else ("unclosed", token.end())
    position = start
    while piece := _WORD_PIECE.match(text, position):
        end = find_closing(text, piece.end(), piece["opening"]) if piece["opening"] else piece.end()
        if end is None:
            break
        position = end
    if position > start:
        return "word", position
    return ("unclosed" if text[start] in "'\"`$" else "blank"), start + 1


def find_closing(text: str, position: int, opening: str) -> int | None:
    """Return the index after the end of a quote or a bracket such as $( that is open at `position`, or None."""
    awaited = [_CLOSING_CHARACTERS[opening]]
    while awaited:
        piece = _NESTED_PIECES[awaited[-1]].search(text, position)
        if piece is None:
            return None
        position = piece.end()
        if piece[0] == awaited[-1]:
            awaited.pop()
        elif piece[0] in _CLOSING_CHARACTERS:
            awaited.append(_CLOSING_CHARACTERS[piece[0]])
    return position
