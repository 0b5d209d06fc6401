"""Reads from the labels and conditions around some code for which operators, types or architectures it runs."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

from tree_sitter import Node

from buildtool.changes import syntax
from buildtool.changes.syntax import ancestors, descendants, text_of

Constants = Mapping[bytes, str]
"""The constants of one enumeration that are of interest, each with the name that the results have for it."""

_JUMPS = ("return_statement", "continue_statement", "break_statement")
_NOTHING = frozenset[str]()


def guarding_constants(node: Node, constants: Constants) -> frozenset[str]:
    """Return the constants for which a node runs, by the nearest `case` label or condition that says so.

    The result is empty if the node's own function does not say.
    """
    for inner, outer in pairwise(ancestors(node)):
        if outer.type == "function_definition":
            break
        names = _constants_guarding_child(inner, outer, constants)
        if names:
            return names
    return _NOTHING


def constants_of_labels(case: Node, constants: Constants) -> frozenset[str]:
    """Return the constants of a `case` label and of the labels directly above it.

    The result is empty if any of those labels is not among `constants`.
    """
    names = set()
    label: Node | None = case
    while label is not None and (label == case or _is_bare_label(label) or label.type == "comment"):
        if label.type != "comment":
            names.add(_label_name(label, constants))
        label = label.prev_named_sibling
    return _NOTHING if "" in names else frozenset(names)


def constants_spelled_in(node: Node, constants: Constants) -> frozenset[str]:
    """Return the constants that an expression spells anywhere."""
    leaves = (text_of(leaf) for leaf in descendants(node) if not leaf.child_count)
    return frozenset(constants[leaf] for leaf in leaves if leaf in constants)


def _constants_guarding_child(child: Node, parent: Node, constants: Constants) -> frozenset[str]:
    """Return the constants to which a node limits one of its children."""
    if parent.type == "case_statement":
        # A changed label concerns only its own constant.
        if child == parent.child_by_field_name("value"):
            return constants_spelled_in(child, constants)
        checked_names = _constants_of_earlier_checks(child, constants)
        if checked_names:
            return checked_names
        return constants_of_labels(parent, constants)
    if parent.type in ("if_statement", "conditional_expression"):
        is_alternative = child == parent.child_by_field_name("alternative")
        return _implied_constants(
            parent.child_by_field_name("condition"), constants, holds=not is_alternative
        )
    if parent.type == "binary_expression" and child == parent.child_by_field_name("right"):
        operator = parent.children[1].type
        if operator in ("&&", "||"):
            return _implied_constants(parent.child_by_field_name("left"), constants, holds=operator == "&&")
    if parent.type == "compound_statement":
        return _constants_of_earlier_checks(child, constants)
    return _NOTHING


def _constants_of_earlier_checks(statement: Node, constants: Constants) -> frozenset[str]:
    """Return the constants that an earlier `if (op != X) return;` or assertion of the same block lets through."""
    for earlier in _earlier_siblings(statement):
        names = _NOTHING
        if earlier.type == "if_statement" and _always_jumps(earlier.child_by_field_name("consequence")):
            names = _implied_constants(earlier.child_by_field_name("condition"), constants, holds=False)
        elif earlier.type == "expression_statement" and text_of(earlier).startswith(b"GGML_ASSERT("):
            arguments = earlier.named_children[0].child_by_field_name("arguments")
            names = _implied_constants(arguments, constants, holds=True)
        if names:
            return names
    return _NOTHING


def _earlier_siblings(node: Node) -> Iterator[Node]:
    siblings = node.parent.named_children if node.parent is not None else []
    return (sibling for sibling in siblings if sibling.end_byte <= node.start_byte)


def _always_jumps(body: Node | None) -> bool:
    """Return whether the body of an `if` ends with `return`, `continue` or `break`."""
    if body is not None and body.type == "compound_statement" and body.named_children:
        body = body.named_children[-1]
    return body is not None and body.type in _JUMPS


def _implied_constants(condition: Node | None, constants: Constants, *, holds: bool) -> frozenset[str]:
    """Return the constants of which one must be in play if a condition is true, or with `holds` False, false."""
    if condition is None or not condition.named_children:
        return _NOTHING
    if condition.type in ("condition_clause", "parenthesized_expression", "argument_list"):
        return _implied_constants(condition.named_children[-1], constants, holds=holds)
    if condition.type == "unary_expression" and condition.children[0].type == "!":
        return _implied_constants(condition.named_children[-1], constants, holds=not holds)
    if condition.type == "call_expression" and holds:
        return _constants_listed_in_call(condition, constants)
    if condition.type == "binary_expression":
        return _implied_by_binary_expression(condition, constants, holds=holds)
    return _NOTHING


def _implied_by_binary_expression(condition: Node, constants: Constants, *, holds: bool) -> frozenset[str]:
    """Return the result of `_implied_constants` for a comparison, an `&&` or an `||`."""
    left = condition.child_by_field_name("left")
    right = condition.child_by_field_name("right")
    operator_node = condition.child_by_field_name("operator")
    operator = operator_node.type if operator_node is not None else ""
    implies_equality = operator == ("==" if holds else "!=")
    if implies_equality:
        spellings = [text_of(operand) for operand in (left, right) if operand is not None]
        return frozenset(constants[spelling] for spelling in spellings if spelling in constants)
    if operator not in ("&&", "||"):
        return _NOTHING

    left_names = _implied_constants(left, constants, holds=holds)
    right_names = _implied_constants(right, constants, holds=holds)
    # After a true `&&` or a false `||` the value of both operands is known, so either one will do.
    if (operator == "&&") == holds:
        return left_names if left_names else right_names
    # Otherwise either operand may have decided, so both must be limited to some constants.
    if left_names and right_names:
        return left_names | right_names
    return _NOTHING


def _constants_listed_in_call(call: Node, constants: Constants) -> frozenset[str]:
    """Return the constants of a test for a pattern, as in `can_fuse(graph, i, {GGML_OP_NORM, GGML_OP_MUL})`."""
    arguments = call.child_by_field_name("arguments")
    if arguments is None:
        return _NOTHING
    names = _NOTHING
    for argument in arguments.children:
        if argument.type == "initializer_list":
            names |= constants_spelled_in(argument, constants)
    return names


def _label_name(case: Node, constants: Constants) -> str:
    """Return the name for a label's constant, or the empty string for `default` and for any other value."""
    value = case.child_by_field_name("value")
    return constants.get(text_of(value), "") if value is not None else ""


def _is_bare_label(node: Node) -> bool:
    """Return whether a node is a `case` label with no statement of its own, which falls through to the next."""
    if node.type != "case_statement":
        return False
    value = node.child_by_field_name("value")
    return all(
        child == value or child.type == "comment" or syntax.is_no_op(child) for child in node.named_children
    )
