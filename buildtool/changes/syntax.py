"""Parsing preprocessed C, C++ and CUDA, and finding the tokens in which two versions of a file differ."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import product

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

_TOKEN = re.compile(rb"\w+|\S")
_NO_OP = re.compile(rb"(\(\s*void\s*\)\s*\(?\s*\w+\s*\)?\s*)?;")
_MOST_PAIRS = 2500  # of nodes, when looking for the two that are most alike
_LEAST_LIKENESS = 0.5


@dataclass(frozen=True)
class Token:
    """A token of the new version that the old one lacks."""

    node: Node
    added: Node  # the largest node around it that is new as a whole


@dataclass(frozen=True)
class Gap:
    """Something was deleted before the child of `node` at `index`."""

    node: Node
    index: int


Difference = Token | Gap
Position = tuple[int, int]


@lru_cache(maxsize=256)
def parse(text: bytes) -> Node:
    return Parser(Language(tree_sitter_cuda.language())).parse(text).root_node


def text_of(node: Node) -> bytes:
    return node.text or b""


def is_no_op(node: Node) -> bool:
    """Whether it is an empty statement, or one that only marks a name as unused."""
    return node.type == "expression_statement" and _NO_OP.fullmatch(text_of(node)) is not None


def ancestors(node: Node) -> Iterator[Node]:
    """The node itself, then each one around it."""
    current: Node | None = node
    while current is not None:
        yield current
        current = current.parent


def descendants(node: Node) -> Iterator[Node]:
    """The node itself and all that it holds, in the order of the text."""
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        pending += reversed(current.children)


def declarators(node: Node) -> list[Node]:
    """Return a declarator and those inside it, down to the name."""
    chain = [node]
    while inner := chain[-1].child_by_field_name("declarator") or wrapped(chain[-1]):
        chain.append(inner)
    return chain


def wrapped(node: Node) -> Node | None:
    """Return the declarator inside `&name` or `(name)`, which the grammar gives no field name."""
    if node.type in ("reference_declarator", "parenthesized_declarator"):
        return node.named_children[-1]
    return None


def position(difference: Difference) -> Position:
    """Identify a difference among those of one new version, whichever old version it came from."""
    if isinstance(difference, Gap):
        return difference.node.start_byte, difference.index
    return difference.node.start_byte, -1


def differences(old_text: bytes, new_text: bytes) -> list[Difference]:
    """Compare two syntax trees. Layout does not count, and each result points into the new one."""
    if old_text == new_text:
        return []
    found: list[Difference] = []
    pending = [(parse(old_text), parse(new_text))]
    while pending:
        old, new = pending.pop()
        if text_of(old) == text_of(new):
            continue
        if new.parent and is_no_op(new) and not is_no_op(old):
            found.append(Gap(new.parent, new.parent.children.index(new)))
            continue
        if new.parent and (old.type != new.type or not old.children or not new.children):
            found += _tokens(new)
            continue
        next_old = next_new = 0
        olds, news = old.children, new.children
        for i, j in [*_align(olds, news), (len(olds), len(news))]:
            if i > next_old and all(map(is_no_op, news[next_new:j])):
                found.append(Gap(new, next_new))
            else:
                found += [token for added in news[next_new:j] for token in _tokens(added)]
            if j < len(news):
                pending.append((olds[i], news[j]))
            next_old, next_new = i + 1, j + 1
    return found


def _tokens(added: Node) -> list[Token]:
    return [Token(node, added) for node in descendants(added) if not node.children]


def _align(olds: Sequence[Node], news: Sequence[Node]) -> list[tuple[int, int]]:
    """Pair the indexes of the nodes that are equal, then of those that are versions of each other."""
    old_words, new_words = ([tuple(_TOKEN.findall(text_of(n))) for n in nodes] for nodes in (olds, news))

    def likeness(pair: tuple[int, int]) -> float:
        old, new = old_words[pair[0]], new_words[pair[1]]
        if olds[pair[0]].type != news[pair[1]].type:
            return 0
        return 2 * (Counter(old) & Counter(new)).total() / max(1, len(old) + len(new))

    def most_alike(left: range, right: range) -> list[tuple[int, int]]:
        if not left or not right:
            return []
        if len(left) == len(right) == 1 or len(left) * len(right) > _MOST_PAIRS:
            return list(zip(left, right, strict=False))
        i, j = max(product(left, right), key=likeness)
        if likeness((i, j)) < _LEAST_LIKENESS:
            return []
        before = most_alike(range(left.start, i), range(right.start, j))
        return [*before, (i, j), *most_alike(range(i + 1, left.stop), range(j + 1, right.stop))]

    pairs: list[tuple[int, int]] = []
    for tag, i1, i2, j1, j2 in SequenceMatcher(None, old_words, new_words).get_opcodes():
        if tag == "equal":
            pairs += zip(range(i1, i2), range(j1, j2), strict=True)
        else:
            pairs += most_alike(range(i1, i2), range(j1, j2))
    return pairs
