"""Splitting a shell script into tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

# Matches a command substitution: $(...) or `...`.
SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`"

_TOKEN = re.compile(
    rf"""
      (?P<blank> [ \t]+ | \\[ \t]*\n | \\(?=[ \t]+\#) | `\#[^`]*` | \#[^\n]* )
    | (?P<document> <<-?[ \t]*['"]?(?P<mark>\w+)['"]?.*?\n[ \t]*(?P=mark)\b )
    | (?P<redirection> [0-9&]?>>?&? | <<< | < )
    | (?P<array> \w+\+?=\( )
    | (?P<operator> && | \|\| | ;;&? | ;& | \|& | [\n;&|()] )
    | (?P<word> (?: '[^']*' | "(?:\\.|{SUBSTITUTION}|[^"\\])*+" | {SUBSTITUTION} | \$\{{[^}}\n]*\}}
                  | \\[^\n] | [^\s;&|<>()\\] )++ )
    | (?P<other> . )
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class ShellToken:
    """A word, an operator or a redirection, and the line on which it starts."""

    kind: str  # a group of _TOKEN, or "end"
    text: str
    line: int


def tokenize(text: str) -> Iterator[ShellToken]:
    """Yield a script's tokens without its comments and here-documents, and last a token of the kind `end`."""
    line = 1
    for match in _TOKEN.finditer(text):
        if match.lastgroup in ("redirection", "array", "operator", "word"):
            yield ShellToken(match.lastgroup, match[0], line)
        line += match[0].count("\n")
    yield ShellToken("end", "", line)
