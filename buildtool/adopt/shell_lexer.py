"""Splitting a shell script into tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

# Matches a command substitution: $(...) or `...`.
SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`"

_TOKEN = re.compile(
    rf"""
      (?P<blank> [ \t]+ | \\[ \t]*\n | \\(?=[ \t]+\#) | `\#[^`]*` | \#[^\n]* )
    | (?P<document> (?<!<)<<-?[ \t]*['"\\]?(?P<mark>\w+)['"]?.*?\n[ \t]*(?P=mark)[ \t]*(?=\n|\Z) )
    | (?P<arithmetic> \(\((?:[^()\n]|\([^()]*\))*\)\) )
    | (?P<process> [<>]\((?:[^()]|\([^()]*\))*\) )
    | (?P<redirection> [0-9&]?>>?&? | <<< | < )
    | (?P<array> \w+\+?=\( )
    | (?P<operator> && | \|\| | ;;&? | ;& | \|& | [\n;&|()] )
    | (?P<word> (?: \$'(?:\\.|[^'\\])*' | '[^']*' | "(?:\\.|{SUBSTITUTION}|[^"\\])*+" | {SUBSTITUTION}
                  | \$\{{(?:[^{{}}\n]|\{{[^{{}}\n]*\}})*\}}
                  | \\[^\n] | \\\n(?=[^\s-]) | [^\s;&|<>()\\'"] )++ )
    | (?P<unreadable> ['"] )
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
        if match.lastgroup == "process":
            # Like a command substitution, <(...) gives a word that only running it would show.
            yield ShellToken("word", f"${match[0][1:]}", line)
        elif match.lastgroup not in ("blank", "document", "other"):
            yield ShellToken(str(match.lastgroup), match[0], line)
        line += match[0].count("\n")
    yield ShellToken("end", "", line)


def list_here_documents(text: str) -> list[ShellToken]:
    """Return a script's here-documents, each from its << to its last line."""
    documents = [match for match in _TOKEN.finditer(text) if match.lastgroup == "document"]
    return [ShellToken("document", match[0], text.count("\n", 0, match.start()) + 1) for match in documents]
