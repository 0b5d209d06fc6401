"""Finds the tokens in which two versions of a preprocessed file differ, by comparing their syntax trees."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import product

from tree_sitter import Node

from buildtool.changes.syntax import descendants, is_no_op, parse, text_of

_TOKEN = re.compile(rb"\w+|\S")
_MOST_PAIRS = 2500  # of nodes, when looking for the two that are most alike
_LEAST_LIKENESS = 0.5


@dataclass(frozen=True)
class AddedToken:
    """A token of the new version that the old version lacks."""

    node: Node
    added: Node  # the largest node around it that is new as a whole


@dataclass(frozen=True)
class Deletion:
    """A point of the new version at which something was deleted: before the child of `node` at `index`."""

    node: Node
    index: int


SyntaxDifference = AddedToken | Deletion
Position = tuple[int, int]


def position_of(difference: SyntaxDifference) -> Position:
    """Return a key for a difference in the new version, which is the same whichever old version it came from."""
    if isinstance(difference, Deletion):
        return difference.node.start_byte, difference.index
    return difference.node.start_byte, -1


def find_differences(old_text: bytes, new_text: bytes) -> list[SyntaxDifference]:
    """Return what was added and where something was deleted. Layout does not count.

    Every difference points into the syntax tree of `new_text`.
    """
    if old_text == new_text:
        return []
    differences: list[SyntaxDifference] = []
    pending = [(parse(old_text), parse(new_text))]
    while pending:
        old, new = pending.pop()
        if text_of(old) == text_of(new):
            continue
        if new.parent and is_no_op(new) and not is_no_op(old):
            differences.append(Deletion(new.parent, new.parent.children.index(new)))
        elif new.parent and (old.type != new.type or not old.children or not new.children):
            differences += _tokens_of(new)
        else:
            unpaired_differences, child_pairs = _compare_children(old, new)
            differences += unpaired_differences
            pending += child_pairs
    return differences


def _compare_children(old: Node, new: Node) -> tuple[list[SyntaxDifference], list[tuple[Node, Node]]]:
    """Return the differences that come of children with no counterpart, and the pairs of all other children."""
    old_children = old.children
    new_children = new.children
    differences: list[SyntaxDifference] = []
    child_pairs = []
    next_old = 0
    next_new = 0
    # A last pair beyond the end makes the loop look at the children after the last real pair.
    end = (len(old_children), len(new_children))
    for old_index, new_index in [*_align(old_children, new_children), end]:
        has_deleted_children = old_index > next_old
        added_children = new_children[next_new:new_index]
        if has_deleted_children and all(map(is_no_op, added_children)):
            differences.append(Deletion(new, next_new))
        else:
            for added in added_children:
                differences += _tokens_of(added)
        if new_index < len(new_children):
            child_pairs.append((old_children[old_index], new_children[new_index]))
        next_old = old_index + 1
        next_new = new_index + 1
    return differences, child_pairs


def _tokens_of(added: Node) -> list[AddedToken]:
    return [AddedToken(node, added) for node in descendants(added) if not node.children]


def _align(old_nodes: Sequence[Node], new_nodes: Sequence[Node]) -> list[tuple[int, int]]:
    """Return, in order, the indexes of the nodes that are equal, and of those that are versions of each other."""
    old_tokens = [tuple(_TOKEN.findall(text_of(node))) for node in old_nodes]
    new_tokens = [tuple(_TOKEN.findall(text_of(node))) for node in new_nodes]

    def likeness(pair: tuple[int, int]) -> float:
        """Return the share of their tokens that two nodes have in common, from 0 to 1."""
        old_index, new_index = pair
        if old_nodes[old_index].type != new_nodes[new_index].type:
            return 0
        old = old_tokens[old_index]
        new = new_tokens[new_index]
        shared_count = (Counter(old) & Counter(new)).total()
        return 2 * shared_count / max(1, len(old) + len(new))

    def pair_by_likeness(old_range: range, new_range: range) -> list[tuple[int, int]]:
        """Pair the two nodes that are most alike, and then do the same before and after them."""
        if not old_range or not new_range:
            return []
        if len(old_range) == len(new_range) == 1 or len(old_range) * len(new_range) > _MOST_PAIRS:
            return list(zip(old_range, new_range, strict=False))
        best_pair = max(product(old_range, new_range), key=likeness)
        if likeness(best_pair) < _LEAST_LIKENESS:
            return []
        old_index, new_index = best_pair
        before = pair_by_likeness(range(old_range.start, old_index), range(new_range.start, new_index))
        after = pair_by_likeness(range(old_index + 1, old_range.stop), range(new_index + 1, new_range.stop))
        return [*before, best_pair, *after]

    pairs: list[tuple[int, int]] = []
    for tag, old_start, old_end, new_start, new_end in SequenceMatcher(
        None, old_tokens, new_tokens
    ).get_opcodes():
        if tag == "equal":
            pairs += zip(range(old_start, old_end), range(new_start, new_end), strict=True)
        else:
            pairs += pair_by_likeness(range(old_start, old_end), range(new_start, new_end))
    return pairs
