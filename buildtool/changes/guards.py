"""Reading from the syntax around a piece of code for which operators, types or architectures it runs."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

from tree_sitter import Node

from buildtool.changes import syntax
from buildtool.changes.syntax import ancestors, descendants, text_of

Constants = Mapping[bytes, str]
"""The constants of one enumeration that are of interest, each with our name for it."""

_JUMPS = ("return_statement", "continue_statement", "break_statement")
_NOTHING = frozenset[str]()


def nearest(node: Node, constants: Constants) -> frozenset[str]:
    """Return the constants for which the code runs, by the nearest `case` label or condition that says so.

    The result is empty if the code's own function does not say.
    """
    for inner, outer in pairwise(ancestors(node)):
        if outer.type == "function_definition":
            break
        if names := _guard(inner, outer, constants):
            return names
    return _NOTHING


def labels(case: Node, constants: Constants) -> frozenset[str]:
    """Return the constants of a `case` label and of those directly above it; none if one is of no interest."""
    names = set()
    label: Node | None = case
    while label is not None and (label == case or _is_bare_label(label) or label.type == "comment"):
        if label.type != "comment":
            names.add(_label_name(label, constants))
        label = label.prev_named_sibling
    return _NOTHING if "" in names else frozenset(names)


def named_in(node: Node, constants: Constants) -> frozenset[str]:
    """Return the constants that an expression spells anywhere."""
    leaves = (text_of(leaf) for leaf in descendants(node) if not leaf.child_count)
    return frozenset(constants[leaf] for leaf in leaves if leaf in constants)


def _guard(inner: Node, outer: Node, constants: Constants) -> frozenset[str]:
    """Return the constants to which a node limits one of its children."""
    if outer.type == "case_statement":
        if inner == outer.child_by_field_name("value"):  # a changed label concerns only its own constant
            return named_in(inner, constants)
        return _earlier_checks(inner, constants) or labels(outer, constants)
    if outer.type in ("if_statement", "conditional_expression"):
        is_alternative = inner == outer.child_by_field_name("alternative")
        return _implied(outer.child_by_field_name("condition"), constants, holds=not is_alternative)
    if outer.type == "binary_expression" and inner == outer.child_by_field_name("right"):
        operator = outer.children[1].type
        if operator in ("&&", "||"):
            return _implied(outer.child_by_field_name("left"), constants, holds=operator == "&&")
    if outer.type == "compound_statement":
        return _earlier_checks(inner, constants)
    return _NOTHING


def _earlier_checks(statement: Node, constants: Constants) -> frozenset[str]:
    """Return what is known after an earlier `if (op != X) return;` or assertion of the same block."""
    for earlier in _earlier_siblings(statement):
        names = _NOTHING
        if earlier.type == "if_statement" and _always_jumps(earlier.child_by_field_name("consequence")):
            names = _implied(earlier.child_by_field_name("condition"), constants, holds=False)
        elif earlier.type == "expression_statement" and text_of(earlier).startswith(b"GGML_ASSERT("):
            arguments = earlier.named_children[0].child_by_field_name("arguments")
            names = _implied(arguments, constants, holds=True)
        if names:
            return names
    return _NOTHING


def _earlier_siblings(node: Node) -> Iterator[Node]:
    siblings = node.parent.named_children if node.parent is not None else []
    return (sibling for sibling in siblings if sibling.end_byte <= node.start_byte)


def _always_jumps(body: Node | None) -> bool:
    if body is not None and body.type == "compound_statement" and body.named_children:
        body = body.named_children[-1]
    return body is not None and body.type in _JUMPS


def _implied(condition: Node | None, constants: Constants, *, holds: bool) -> frozenset[str]:
    """Return the constants of which one must be in play if a condition holds, or if it does not."""
    if condition is None or not condition.named_children:
        return _NOTHING
    if condition.type in ("condition_clause", "parenthesized_expression", "argument_list"):
        return _implied(condition.named_children[-1], constants, holds=holds)
    if condition.type == "unary_expression" and condition.children[0].type == "!":
        return _implied(condition.named_children[-1], constants, holds=not holds)
    if condition.type == "call_expression":
        return _listed_in_call(condition, constants) if holds else _NOTHING
    if condition.type != "binary_expression":
        return _NOTHING
    operands = [condition.child_by_field_name("left"), condition.child_by_field_name("right")]
    operator = condition.child_by_field_name("operator")
    spelling = operator.type if operator is not None else ""
    if spelling == ("==" if holds else "!="):
        spellings = [text_of(operand) for operand in operands if operand is not None]
        return frozenset(constants[name] for name in spellings if name in constants)
    if spelling not in ("&&", "||"):
        return _NOTHING
    left, right = (_implied(operand, constants, holds=holds) for operand in operands)
    if (spelling == "&&") == holds:  # both operands are known, so either one will do
        return left or right
    return left | right if left and right else _NOTHING


def _listed_in_call(call: Node, constants: Constants) -> frozenset[str]:
    """Return the constants of a test for a pattern, as in `can_fuse(graph, i, {GGML_OP_NORM, GGML_OP_MUL})`."""
    arguments = call.child_by_field_name("arguments")
    lists = [child for child in arguments.children if child.type == "initializer_list"] if arguments else []
    return _NOTHING.union(*(named_in(listed, constants) for listed in lists))


def _label_name(case: Node, constants: Constants) -> str:
    value = case.child_by_field_name("value")
    return constants.get(text_of(value), "") if value is not None else ""


def _is_bare_label(node: Node) -> bool:
    if node.type != "case_statement":
        return False
    value = node.child_by_field_name("value")
    return all(
        child == value or child.type == "comment" or syntax.is_no_op(child) for child in node.named_children
    )
