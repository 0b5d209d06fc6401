"""Chooses the lines whose coverage counters can show that a token ran, or that a point in a block was passed."""

from collections.abc import Iterable
from dataclasses import replace

from tree_sitter import Node

from buildtool.changes import statements
from buildtool.changes.change_set import CounterRequirement, LineProbe
from buildtool.changes.statements import CONTROL_STATEMENTS, FUNCTIONS, ONLY_STRUCTURE
from buildtool.changes.syntax import contains, enclosing, first_line_of


def probe_for_node(file: str, node: Node) -> LineProbe:
    """Return the probe that shows that a node ran."""
    holder = statements.holder_of(node)
    head = statements.head_of(holder) or [holder]
    last_line = head[-1].end_point.row + 1
    statement_lines = (first_line_of(head[0]), last_line)
    if not statements.can_line_run_without(node, holder):
        # The whole statement is probed, since the node's own line may count only an exception's cleanup.
        need = (
            CounterRequirement.BLOCKS
            if statements.shares_line_with_later_code(holder, last_line)
            else CounterRequirement.LINE
        )
        return LineProbe(file, None, statement_lines, need)
    conditional = enclosing(node, "conditional_expression")
    if conditional is not None and contains(holder, conditional):
        # gcc may count an arm of `?:` on any line of the statement.
        return LineProbe(file, None, statement_lines, CounterRequirement.BLOCKS)
    return LineProbe(file, first_line_of(node), statement_lines, CounterRequirement.BLOCKS)


def probe_for_both_ways(file: str, node: Node) -> LineProbe:
    """Return the probe that shows that the condition of the statement around a node went every way."""
    return replace(probe_for_node(file, node), need=CounterRequirement.BRANCHES)


def probes_for_start_of(file: str, nodes: Iterable[Node]) -> list[LineProbe]:
    """Return probes for the first statements among these nodes, which run only if the point before them is passed."""
    probes: list[LineProbe] = []
    for node in filter(statements.is_statement, nodes):
        # A jump can reach a label without passing the point.
        if node.type in ("case_statement", "labeled_statement"):
            break
        if node.type in ONLY_STRUCTURE:
            return probes + probes_for_start_of(file, node.children)
        if not statements.has_keyword(node, b"static"):
            probes.append(probe_for_node(file, node))
        # A declaration may have no code, so the statement after it is probed too.
        if node.type != "declaration":
            break
    return probes


def probes_for_end_of(file: str, block: Node, nodes: Iterable[Node]) -> list[LineProbe]:
    """Return probes that show that the point after these nodes, which end a block, was reached."""
    block_statements = list(filter(statements.is_statement, nodes))
    if block_statements and block_statements[-1].type != "case_statement":
        last = block_statements[-1]
        if not statements.may_jump_out(last):
            return probes_for_start_of(file, [last])
        if last.type == "if_statement" and not last.child_by_field_name("alternative"):
            return [probe_for_both_ways(file, last)]
        return []

    # The block has no statement to probe, so what leads into it must do.
    owner = enclosing(block, *CONTROL_STATEMENTS, *FUNCTIONS)
    if owner is None:
        return []
    if owner.type in CONTROL_STATEMENTS:
        return [probe_for_both_ways(file, owner)]
    return [probe_for_node(file, owner)]
