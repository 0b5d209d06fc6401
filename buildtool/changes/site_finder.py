"""Turns an added token or a deletion into a site: its line, its function, and the probes that show that it ran."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tree_sitter import Node

from buildtool.changes import declarations, statements
from buildtool.changes.change_set import ChangedToken, CounterRequirement, LineProbe
from buildtool.changes.probes import (
    probe_for_both_ways,
    probe_for_node,
    probes_for_end_of,
    probes_for_start_of,
)
from buildtool.changes.statements import BLOCKS, DECLARATIONS, FUNCTIONS, ONLY_STRUCTURE, SCOPES, TYPES
from buildtool.changes.syntax import contains, enclosing, first_line_of, is_no_op
from buildtool.changes.syntax_diff import Deletion, SyntaxDifference


@dataclass(frozen=True)
class _DeclarationUses:
    """The probes of the statements that use a declaration, and whether any use is in device code."""

    probes: frozenset[LineProbe] = frozenset()
    is_on_device: bool = False


class SiteFinder:
    """Finds the sites in one unit, given the preprocessed text of each of its files."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        self._uses_by_declaration: dict[tuple[str, Node], _DeclarationUses] = {}

    def site_of(self, file: str, difference: SyntaxDifference) -> ChangedToken | None:
        """Return where a difference lies and what shows that it ran, or None for a brace or an `else`."""
        node = difference.node
        if isinstance(difference, Deletion):
            return self._site_of_point(file, node, difference.index)
        # Preprocessing turns a pragma into a comment, and leaves no other comment.
        if node.type == "comment" and node.parent and node.parent.type in BLOCKS:
            return self._site_of_point(file, node.parent, node.parent.children.index(node))
        if not node.is_named and node.parent and node.parent.type in ONLY_STRUCTURE:
            return None
        site = self._site_of_token(file, node)
        holder = statements.holder_of(node)
        # A new declaration that nothing uses changes nothing.
        if contains(difference.added, holder) and holder.type != "ERROR":
            return replace(site, required=False)
        return site

    def _site_of_token(self, file: str, node: Node) -> ChangedToken:
        """Return the site of a token. A token of a constant or a type has the probes of the code that uses it."""
        holder = statements.holder_of(node)
        function = enclosing(node, *FUNCTIONS)
        is_declaration = holder.type in (*DECLARATIONS, *TYPES) and not declarations.is_in_prototype(
            holder, node
        )

        uses = _DeclarationUses()
        if is_declaration and (function is None or declarations.may_have_no_code(holder)):
            uses = self._uses_of(file, holder)
        # A constexpr function may be evaluated by the compiler, so its callers are probed too.
        if function is not None and statements.has_keyword(function, b"constexpr"):
            uses = self._uses_of(file, function)

        own_probes = []
        if declarations.is_host_code(node):
            if not is_declaration:
                own_probes = _probes_of_statement(file, node, holder)
            elif function is not None and not statements.has_keyword(holder, b"static"):
                own_probes = [probe_for_node(file, node)]

        is_on_device = declarations.is_device_code(node) or uses.is_on_device
        is_required = holder.type == "ERROR" or (is_declaration and function is None)
        return ChangedToken(
            file,
            first_line_of(node),
            declarations.enclosing_function_name(node),
            probes=uses.probes.union(own_probes),
            required=is_required and not is_on_device,
            device=is_on_device,
        )

    def _site_of_point(self, file: str, parent: Node, index: int) -> ChangedToken:
        """Return the site of the point before the child of `parent` at `index`, as for a deletion."""
        children = parent.children
        if not children:
            return ChangedToken(file, 1)
        neighbour = children[min(index, len(children) - 1)]
        line = first_line_of(neighbour)
        if parent.type in SCOPES:
            return ChangedToken(file, line)
        site = ChangedToken(
            file,
            line,
            declarations.enclosing_function_name(parent),
            device=declarations.is_device_code(parent),
        )
        if not declarations.is_host_code(parent):
            return site

        if statements.is_in_empty_if(neighbour):
            # The compiler drops that branch, so nothing counts it.
            probes = []
        elif parent.type == "if_statement" and index == len(children):
            # The `else` was deleted.
            probes = [probe_for_both_ways(file, children[0])]
        elif parent.type in BLOCKS:
            probes = probes_for_start_of(file, children[index:])
            if not probes:
                probes = probes_for_end_of(file, parent, children[:index])
        elif is_no_op(neighbour):
            # An empty statement is all that is left of a body.
            probes = probes_for_end_of(file, parent, [])
        else:
            return self._site_of_token(file, neighbour)
        return replace(site, probes=frozenset(probes), required=not site.device)

    def _uses_of(self, file: str, declaration: Node) -> _DeclarationUses:
        """Return the probes of all statements that use what is declared, directly or through other declarations."""
        key = (file, declaration)
        if key not in self._uses_by_declaration:
            # This empty answer ends the recursion for declarations that name each other.
            self._uses_by_declaration[key] = _DeclarationUses()
            probes: set[LineProbe] = set()
            is_on_device = False
            for name in declarations.names_declared_by(declaration):
                for using_file, use in declarations.find_uses(self._files, file, declaration, name):
                    site = self._site_of_token(using_file, use)
                    probes |= site.probes
                    is_on_device |= site.device
            self._uses_by_declaration[key] = _DeclarationUses(frozenset(probes), is_on_device)
        return self._uses_by_declaration[key]


def _probes_of_statement(file: str, node: Node, holder: Node) -> list[LineProbe]:
    """Return the probes for a token of host code whose `holder` declares no variable, constant or type."""
    if holder.type == "case_statement":
        probes = probes_for_start_of(file, holder.children)
        if not probes:
            probes = probes_for_start_of(file, statements.fall_through_nodes(holder))
        return probes
    if holder.type == "ERROR":
        # Nothing is known of code that could not be parsed, so all of its line must run.
        line = first_line_of(node)
        return [LineProbe(file, line, (line, line), CounterRequirement.BLOCKS)]
    if holder.type in (*DECLARATIONS, "translation_unit"):
        return []
    probe = probe_for_node(file, node)
    is_failing_half_of_assertion = probe.need is CounterRequirement.BLOCKS and statements.ends_in_abort(
        holder
    )
    return [] if is_failing_half_of_assertion else [probe]
