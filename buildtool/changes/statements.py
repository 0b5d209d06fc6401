"""Answers questions about the statements of preprocessed code: what holds a token, and what can be skipped."""

import re
from itertools import pairwise

from tree_sitter import Node

from buildtool.changes.syntax import (
    ancestors,
    contains,
    descendants,
    enclosing,
    first_line_of,
    is_no_op,
    text_of,
)

# These are groups of the grammar's node types.
BLOCKS = ("compound_statement", "case_statement")
SCOPES = ("translation_unit", "declaration_list", "field_declaration_list")
CONTROL_STATEMENTS = (
    "if_statement",
    "for_statement",
    "for_range_loop",
    "while_statement",
    "switch_statement",
)
FUNCTIONS = ("function_definition", "lambda_expression")
TYPES = ("struct_specifier", "class_specifier", "union_specifier", "enum_specifier")
DECLARATIONS = ("declaration", "field_declaration", "enumerator", "type_definition", "alias_declaration")
# The keywords and braces of these have no machine code of their own.
ONLY_STRUCTURE = ("compound_statement", "else_clause", "try_statement", "do_statement")

_HOLDERS = (*FUNCTIONS, *DECLARATIONS, "for_range_loop", "catch_clause")
_JUMP_TARGETS = ("}", "case_statement", "labeled_statement")  # where a jump can land in a block
_LOOPS = ("for_statement", "for_range_loop", "while_statement", "do_statement")
# Each kind of jump, with the kinds of node that it can't get beyond.
_JUMP_LIMITS = {
    "break_statement": (*_LOOPS, "switch_statement"),
    "continue_statement": _LOOPS,
    "return_statement": ("lambda_expression",),
    "goto_statement": ("lambda_expression",),
    "throw_statement": (),
}
_ABORT = re.compile(rb"(throw|(std::)?abort|ggml_abort|ggml_cuda_error)\b")


def holder_of(node: Node) -> Node:
    """Return the smallest statement, declaration, type or function that holds a node, or else the root."""
    for outer in ancestors(node):
        if outer.type == "template_declaration":
            return outer.named_children[-1]
        if outer.type == "ERROR" and not _is_small_parse_error(outer):
            return outer
        if outer.type in _HOLDERS or outer.type.endswith("_statement"):
            return outer
        if outer.type in TYPES and outer.child_by_field_name("body"):
            return outer
    return outer


def _is_small_parse_error(node: Node) -> bool:
    """Return whether what the parser could not read is part of one line of a statement or declaration."""
    is_inside_statement = node.parent is not None and node.parent.type not in (*SCOPES, *BLOCKS)
    return is_inside_statement and node.start_point.row == node.end_point.row


def head_of(node: Node) -> list[Node]:
    """Return the children of a function, a loop or a branch that come before its body.

    For `do`, they are the children after the body. For a statement with no body, they are all its children.
    """
    body = node.child_by_field_name("body") or node.child_by_field_name("consequence")
    if body is None:
        return list(node.children)
    if node.type == "do_statement":
        return [child for child in node.children if child.start_byte > body.start_byte]
    return [child for child in node.children if child.start_byte < body.start_byte]


def has_keyword(node: Node, keyword: bytes) -> bool:
    """Return whether a declaration or a function has a keyword, such as `static`, outside its body."""
    return any(text_of(child) == keyword for child in head_of(node))


def is_statement(node: Node) -> bool:
    """Return whether a node is a statement or a declaration that may do something."""
    if is_no_op(node):
        return False
    return node.type.endswith("_statement") or node.type in ("declaration", "for_range_loop")


def may_jump_out(statement: Node) -> bool:
    """Return whether a jump can leave a statement. A jump that stays in a loop or a lambda inside it does not."""
    for node in descendants(statement):
        if node.type in _JUMP_LIMITS:
            limit = enclosing(node, *_JUMP_LIMITS[node.type])
            if limit is None or not contains(statement, limit):
                return True
    return False


def can_line_run_without(node: Node, holder: Node) -> bool:
    """Return whether a node's line can run while the node does not. `holder` is the statement that holds it."""
    row = node.start_point.row
    if holder.type == "lambda_expression":
        return True
    for inner, outer in pairwise(ancestors(node)):
        is_inside_holder = contains(holder, outer)
        if not is_inside_holder and holder.start_point.row < row:
            row = holder.start_point.row
        previous = inner.prev_sibling
        shares_line_with_previous = previous is not None and previous.end_point.row >= row
        if inner in _skippable_children(outer) and (shares_line_with_previous or is_inside_holder):
            return True
        if outer.type in BLOCKS:
            for sibling in outer.children:
                is_earlier_on_line = sibling.end_byte <= inner.start_byte and sibling.end_point.row >= row
                if is_earlier_on_line and may_jump_out(sibling):
                    return True
        if outer.start_point.row < row and not is_inside_holder:
            return False
    return False


def _skippable_children(node: Node) -> list[Node | None]:
    """Return the children that need not run when a node does, with None for each that it lacks."""
    children = [node.child_by_field_name(name) for name in ("consequence", "alternative", "update")]
    if node.type in (*CONTROL_STATEMENTS, "lambda_expression", "catch_clause"):
        children.append(node.child_by_field_name("body"))
    if node.type == "binary_expression" and node.children[1].type in ("&&", "||", "and", "or"):
        children.append(node.child_by_field_name("right"))
    return children


def shares_line_with_later_code(statement: Node, line: int) -> bool:
    """Return whether a statement's line goes on with code that can run without it, as in `b); } total++;`."""
    last = statement
    while last.parent is not None and first_line_of(last.parent) == first_line_of(statement):
        last = last.parent
    # What follows in the same block runs with the statement, up to a point at which a jump can land.
    if last.parent is not None and last.parent.type in BLOCKS:
        while (
            last.next_sibling and last.next_sibling.type not in _JUMP_TARGETS and first_line_of(last) <= line
        ):
            last = last.next_sibling
    following = next((outer.next_sibling for outer in ancestors(last) if outer.next_sibling), None)
    return following is not None and first_line_of(following) == line


def ends_in_abort(statement: Node) -> bool:
    """Return whether a statement, or else the block that it is in, ends by aborting or throwing."""
    last = statement
    if statement.parent is not None and statement.parent.type == "compound_statement":
        last = statement.parent.named_children[-1]
    return _ABORT.match(text_of(last)) is not None


def is_in_empty_if(node: Node) -> bool:
    """Return whether a node is in the body of an `if` that does nothing either way."""
    owner = enclosing(node, *CONTROL_STATEMENTS, *FUNCTIONS)
    if owner is None or owner.type != "if_statement":
        return False
    if any(contains(part, node) for part in head_of(owner)):
        return False
    contents = (inner for inner in descendants(owner) if inner != owner and inner.type not in ONLY_STRUCTURE)
    return not any(map(is_statement, contents))


def fall_through_nodes(label: Node) -> list[Node]:
    """Return the children of the first `case`, from this label on, that has any statement."""
    current: Node | None = label
    while current is not None and not any(map(is_statement, current.children)):
        current = current.next_named_sibling
    return current.children if current else []
