"""The `#if` blocks of a source file that was not preprocessed, and parsing such a file in spite of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tree_sitter import Node

from buildtool.changes import syntax

_DIRECTIVE = re.compile(rb"\s*#\s*(if|el|endif)")
_COMMENT_OR_LITERAL = re.compile(rb"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_ANY_DIRECTIVE = re.compile(rb"^[ \t]*#(?:.*\\\r?\n)*.*", re.MULTILINE)
# The grammar does not know that these macros stand for qualifiers.
_QUALIFIERS = re.compile(rb"\b(?:GGML_RESTRICT\b|__align__\(\w+\))")
# ggml-common.h writes its tables between these two macros.
_TABLE_BEGIN = re.compile(rb"^(GGML_TABLE_BEGIN\(\w+, *)(\w+)(, .+\))", re.MULTILINE)
_TABLE_END = b"\nGGML_TABLE_END()"


@dataclass(frozen=True)
class Conditional:
    """One `#if` block. Rows count from 0."""

    directives: tuple[range, ...]  # the rows of its `#if`, of each `#elif` and `#else`, and of its `#endif`

    @property
    def branches(self) -> list[range]:
        """The rows between each directive and the next."""
        return [range(above.stop, below.start) for above, below in pairwise(self.directives)]


def find_conditionals(text: bytes) -> list[Conditional]:
    """Return the `#if` blocks of a file, with the inner ones before those that hold them."""
    lines = _code_only(text).split(b"\n")
    finished = []
    unfinished: list[list[range]] = []
    for row, line in enumerate(lines):
        directive = _DIRECTIVE.match(line)
        if directive is None:
            continue
        last_row = row
        while lines[last_row].rstrip().endswith(b"\\") and last_row + 1 < len(lines):
            last_row += 1
        if directive[1] == b"if":
            unfinished.append([])
        if unfinished:
            unfinished[-1].append(range(row, last_row + 1))
            if directive[1] == b"endif":
                finished.append(Conditional(tuple(unfinished.pop())))
    return finished


def parse_source(text: bytes) -> Node:
    """Parse a file that was not preprocessed. Every node has the position that it has in `text`.

    The grammar allows `#if` only around whole statements. Of any other block, only the first branch is read.
    """
    lines = _with_plain_tables(_QUALIFIERS.sub(_blank, text)).split(b"\n")
    code = _ANY_DIRECTIVE.sub(_blank, _code_only(text)).split(b"\n")
    for conditional in find_conditionals(text):
        if all(_is_whole(code[branch.start : branch.stop]) for branch in conditional.branches):
            continue
        for rows in (*conditional.directives, *conditional.branches[1:]):
            for row in rows:
                lines[row] = code[row] = b" " * len(lines[row])
    return syntax.parse(b"\n".join(lines))


def without_comments(text: bytes) -> bytes:
    """Return the text with spaces in place of its comments, so that all else keeps its position."""
    return _COMMENT_OR_LITERAL.sub(lambda match: _blank(match) if match[0][:1] == b"/" else match[0], text)


def _with_plain_tables(text: bytes) -> bytes:
    def as_array(begin: re.Match[bytes]) -> bytes:
        return b"int".ljust(len(begin[1])) + begin[2] + b"[]={".ljust(len(begin[3]))

    return _TABLE_BEGIN.sub(as_array, text).replace(_TABLE_END, b"\n};".ljust(len(_TABLE_END)))


def _is_whole(lines: Sequence[bytes]) -> bool:
    """Return whether some lines hold whole statements or declarations."""
    code = b"".join(lines).strip()
    is_balanced = code.count(b"{") == code.count(b"}") and code.count(b"(") == code.count(b")")
    is_continuation = code.startswith((b"else", b"}"))
    return not code or (is_balanced and not is_continuation and code.endswith((b";", b"}", b":", b",")))


def _code_only(text: bytes) -> bytes:
    return _COMMENT_OR_LITERAL.sub(_blank, text)


def _blank(match: re.Match[bytes]) -> bytes:
    return b"\n".join(b" " * len(line) for line in match[0].split(b"\n"))
