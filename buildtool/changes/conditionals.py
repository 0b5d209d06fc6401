"""Finds the `#if` blocks of a source file that was not preprocessed, and parses such a file in spite of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tree_sitter import Node

from buildtool.changes import syntax

_CONDITIONAL_DIRECTIVE = re.compile(rb"\s*#\s*(if|el|endif)")
_COMMENT_OR_LITERAL = re.compile(rb"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_ANY_DIRECTIVE = re.compile(rb"^[ \t]*#(?:.*\\\r?\n)*.*", re.MULTILINE)
# The grammar does not know that these macros stand for qualifiers.
_QUALIFIERS = re.compile(rb"\b(?:GGML_RESTRICT\b|__align__\(\w+\))")
# ggml-common.h writes its tables between these two macros.
_TABLE_BEGIN = re.compile(rb"^(GGML_TABLE_BEGIN\(\w+, *)(\w+)(, .+\))", re.MULTILINE)
_TABLE_END = b"\nGGML_TABLE_END()"


@dataclass(frozen=True)
class ConditionalBlock:
    """One `#if` block. Rows count from 0."""

    directives: tuple[range, ...]  # the rows of its `#if`, of each `#elif` and `#else`, and of its `#endif`

    @property
    def branches(self) -> list[range]:
        """The rows between each directive and the next."""
        return [range(above.stop, below.start) for above, below in pairwise(self.directives)]


def find_conditionals(text: bytes) -> list[ConditionalBlock]:
    """Return the `#if` blocks of a file, with each inner block before the blocks that hold it."""
    lines = _without_comments_and_literals(text).split(b"\n")
    blocks = []
    # This has the directives so far of each block whose `#endif` is still to come.
    open_blocks: list[list[range]] = []
    for row, line in enumerate(lines):
        directive = _CONDITIONAL_DIRECTIVE.match(line)
        if directive is None:
            continue
        # A backslash continues a directive on the next row.
        last_row = row
        while lines[last_row].rstrip().endswith(b"\\") and last_row + 1 < len(lines):
            last_row += 1
        if directive[1] == b"if":
            open_blocks.append([])
        if open_blocks:
            open_blocks[-1].append(range(row, last_row + 1))
            if directive[1] == b"endif":
                blocks.append(ConditionalBlock(tuple(open_blocks.pop())))
    return blocks


def parse_source(text: bytes) -> Node:
    """Parse a file that was not preprocessed. Every node has the position that it has in `text`.

    The grammar allows `#if` only around whole statements. Of any other block, only the first branch is read.
    """
    lines = _with_plain_tables(_QUALIFIERS.sub(_blank_out, text)).split(b"\n")
    code_lines = _ANY_DIRECTIVE.sub(_blank_out, _without_comments_and_literals(text)).split(b"\n")
    for block in find_conditionals(text):
        if all(_holds_whole_statements(code_lines[branch.start : branch.stop]) for branch in block.branches):
            continue
        for rows in (*block.directives, *block.branches[1:]):
            for row in rows:
                blank_line = b" " * len(lines[row])
                lines[row] = blank_line
                code_lines[row] = blank_line
    return syntax.parse(b"\n".join(lines))


def without_comments(text: bytes) -> bytes:
    """Return the text with spaces in place of its comments, so that all else keeps its position."""

    def blank_out_comment(match: re.Match[bytes]) -> bytes:
        is_comment = match[0].startswith(b"/")
        return _blank_out(match) if is_comment else match[0]

    return _COMMENT_OR_LITERAL.sub(blank_out_comment, text)


def _with_plain_tables(text: bytes) -> bytes:
    """Return the text with ggml's table macros rewritten as array definitions of the same length."""

    def as_array(begin: re.Match[bytes]) -> bytes:
        before_name, name, after_name = begin.groups()
        return b"int".ljust(len(before_name)) + name + b"[]={".ljust(len(after_name))

    return _TABLE_BEGIN.sub(as_array, text).replace(_TABLE_END, b"\n};".ljust(len(_TABLE_END)))


def _holds_whole_statements(lines: Sequence[bytes]) -> bool:
    """Return whether some lines hold only whole statements or declarations."""
    code = b"".join(lines).strip()
    if not code:
        return True
    is_balanced = code.count(b"{") == code.count(b"}") and code.count(b"(") == code.count(b")")
    is_continuation = code.startswith((b"else", b"}"))
    return is_balanced and not is_continuation and code.endswith((b";", b"}", b":", b","))


def _without_comments_and_literals(text: bytes) -> bytes:
    return _COMMENT_OR_LITERAL.sub(_blank_out, text)


def _blank_out(match: re.Match[bytes]) -> bytes:
    """Return spaces in place of the matched text, with its line breaks kept."""
    return b"\n".join(b" " * len(line) for line in match[0].split(b"\n"))
