"""Parses C, C++ and CUDA with tree-sitter, and finds its way around the syntax tree."""

import re
from collections.abc import Iterator
from functools import lru_cache

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

_NO_OP = re.compile(rb"(\(\s*void\s*\)\s*\(?\s*\w+\s*\)?\s*)?;")


@lru_cache(maxsize=256)
def parse(text: bytes) -> Node:
    """Return the root of the syntax tree of some source code."""
    return Parser(Language(tree_sitter_cuda.language())).parse(text).root_node


def text_of(node: Node) -> bytes:
    """Return the source text of a node."""
    return node.text or b""


def field_text(node: Node, field: str) -> bytes:
    """Return the source text of a node's child with this field name, which is empty if there is no such child."""
    child = node.child_by_field_name(field)
    return text_of(child) if child is not None else b""


def first_line_of(node: Node) -> int:
    """Return the number of the line on which a node starts, counted from 1."""
    return node.start_point.row + 1


def is_no_op(node: Node) -> bool:
    """Return whether a node is an empty statement, or a statement that only marks a name as unused."""
    return node.type == "expression_statement" and _NO_OP.fullmatch(text_of(node)) is not None


def contains(outer: Node, inner: Node) -> bool:
    """Return whether the text of `inner` lies within that of `outer`. A node contains itself."""
    return outer.start_byte <= inner.start_byte and inner.end_byte <= outer.end_byte


def ancestors(node: Node) -> Iterator[Node]:
    """Yield the node itself, and then each node around it up to the root."""
    current: Node | None = node
    while current is not None:
        yield current
        current = current.parent


def descendants(node: Node) -> Iterator[Node]:
    """Yield the node itself and every node inside it, in the order of the text."""
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        pending += reversed(current.children)


def enclosing(node: Node, *types: str) -> Node | None:
    """Return the nearest node of one of these types around a node, which may be the node itself."""
    return next((outer for outer in ancestors(node) if outer.type in types), None)


def declarators(node: Node) -> list[Node]:
    """Return a declaration or declarator and each declarator nested in it. The last is the declared name."""
    chain = []
    current: Node | None = node
    while current is not None:
        chain.append(current)
        current = current.child_by_field_name("declarator") or wrapped_declarator(current)
    return chain


def declared_name(node: Node) -> Node:
    """Return the node that spells the name in a declaration or a definition, with any class or namespace."""
    return declarators(node)[-1]


def wrapped_declarator(node: Node) -> Node | None:
    """Return the declarator inside `&name` or `(name)`, which the grammar gives no field name."""
    if node.type in ("reference_declarator", "parenthesized_declarator"):
        return node.named_children[-1]
    return None
