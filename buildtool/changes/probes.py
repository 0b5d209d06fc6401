"""For a changed token or a deletion, the lines whose counters can show that it ran."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from tree_sitter import Node

from buildtool.changes import syntax
from buildtool.changes.change_set import Need, Probe, Site
from buildtool.changes.syntax import Difference, Gap, ancestors, descendants, text_of

_BLOCKS = ("compound_statement", "case_statement")
_ENTRANCES = ("}", "case_statement", "labeled_statement")  # where a jump can land in a block
_SCOPES = ("translation_unit", "declaration_list", "field_declaration_list")
_CONTROLS = ("if_statement", "for_statement", "for_range_loop", "while_statement", "switch_statement")
_LOOPS = ("for_statement", "for_range_loop", "while_statement", "do_statement")
_JUMPS = {  # and what each one leaves
    "break_statement": (*_LOOPS, "switch_statement"),
    "continue_statement": _LOOPS,
    "return_statement": ("lambda_expression",),
    "goto_statement": ("lambda_expression",),
    "throw_statement": (),
}
_FUNCTIONS = ("function_definition", "lambda_expression")
_TYPES = ("struct_specifier", "class_specifier", "union_specifier", "enum_specifier")
_DECLARATIONS = ("declaration", "field_declaration", "enumerator", "type_definition", "alias_declaration")
_HOLDERS = (*_FUNCTIONS, *_DECLARATIONS, "for_range_loop", "catch_clause")
_ONLY_STRUCTURE = ("compound_statement", "else_clause", "try_statement", "do_statement")
_ABORTS = re.compile(rb"(throw|(std::)?abort|ggml_abort|ggml_cuda_error)\b")
_CUDA_SPACE = re.compile(rb"__attribute__\(\((global|device|host|constant)\)\)")


@dataclass(frozen=True)
class _Uses:
    probes: frozenset[Probe] = frozenset()
    device: bool = False


class Finder:
    """Finds sites in one unit, given the preprocessed text of each of its files."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        self._uses: dict[tuple[str, Node], _Uses] = {}

    def site(self, file: str, difference: Difference) -> Site | None:
        """Return where a difference lies and what shows that it ran; None for a brace or an `else`."""
        node = difference.node
        if isinstance(difference, Gap):
            return self._gap(file, node, difference.index)
        if node.type == "comment" and node.parent and node.parent.type in _BLOCKS:  # a pragma
            return self._gap(file, node.parent, node.parent.children.index(node))
        if not node.is_named and node.parent and node.parent.type in _ONLY_STRUCTURE:
            return None
        site = self._token(file, node)
        if _holds(difference.added, _holder(node)) and _holder(node).type != "ERROR":
            return replace(site, required=False)  # a new declaration that nothing uses changes nothing
        return site

    def _token(self, file: str, node: Node) -> Site:
        holder = _holder(node)
        site = Site(file, _line(node), _function_name(node), device=_on_device(node))
        function = _around(node, _FUNCTIONS)
        probes: list[Probe] = []
        used = _Uses()
        if holder.type in (*_DECLARATIONS, *_TYPES) and not _only_declares_function(holder, node):
            if function is None or _is_constant(holder):
                used = self._users(file, holder)
                site = replace(site, required=function is None)
            if function is not None and not _has_word(holder, b"static"):
                probes = [_probe(file, node)]
        elif holder.type == "case_statement":
            probes = _following(file, holder.children)
            probes = probes or _following(file, _later_cases(holder))
        elif holder.type == "ERROR":
            probes = [Probe(file, site.line, (site.line, site.line), Need.BLOCKS)]
            site = replace(site, required=True)
        elif holder.type not in (*_DECLARATIONS, "translation_unit"):
            probes = [_probe(file, node)]
            if probes[0].need is Need.BLOCKS and _ends_in_abort(holder):
                probes = []  # the failing half of an assertion
        if function is not None and _has_word(function, b"constexpr"):
            used = self._users(file, function)
        if not _on_host(node):
            probes = []
        device = site.device or used.device
        return replace(
            site, probes=used.probes.union(probes), device=device, required=site.required and not device
        )

    def _gap(self, file: str, parent: Node, index: int) -> Site:
        children = parent.children
        if not children:
            return Site(file, 1)
        neighbour = children[min(index, len(children) - 1)]
        if parent.type in _SCOPES:
            return Site(file, _line(neighbour))
        site = Site(file, _line(neighbour), _function_name(parent), device=_on_device(parent))
        if not _on_host(parent):
            return site
        if _is_in_hollow_if(neighbour):  # the compiler drops that branch, so nothing counts it
            probes = []
        elif parent.type == "if_statement" and index == len(children):  # its else is gone
            probes = [replace(_probe(file, children[0]), need=Need.BRANCHES)]
        elif parent.type in _BLOCKS:
            probes = _following(file, children[index:]) or _preceding(file, parent, children[:index])
        elif syntax.is_no_op(neighbour):  # all that is left of a body
            probes = _preceding(file, parent, [])
        else:
            return self._token(file, neighbour)
        return replace(site, probes=frozenset(probes), required=not site.device)

    def _users(self, file: str, declaration: Node) -> _Uses:
        """The probes of all statements that name what is declared, directly or through other declarations."""
        if (file, declaration) not in self._uses:
            self._uses[file, declaration] = _Uses()  # for declarations that name each other
            sites = [
                self._token(other, use)
                for name in _names(declaration)
                for other, use in self._mentions(file, declaration, name)
            ]
            probes = frozenset(probe for site in sites for probe in site.probes)
            self._uses[file, declaration] = _Uses(probes, any(site.device for site in sites))
        return self._uses[file, declaration]

    def _mentions(self, file: str, declaration: Node, name: bytes) -> list[tuple[str, Node]]:
        """The identifiers that mean this declaration. Those that may mean a namesake are left out."""
        scope = _around(declaration, ("compound_statement",))
        by_function: dict[tuple[str, Node | None], list[Node]] = defaultdict(list)
        for other, text in self._files.items():
            for match in re.finditer(rb"\b%s\b" % re.escape(name), text) if name in text else ():
                node = syntax.parse(text).descendant_for_byte_range(*match.span())
                if node is None or not node.type.endswith("identifier"):
                    continue
                if other == file and _holds(declaration, node):
                    continue
                if scope is None or (other == file and _holds(scope, node)):
                    by_function[other, _around(node, ("function_definition",))].append(node)
        owner = _around(declaration, _TYPES) if declaration.type == "field_declaration" else None
        namesake = any(_is_declared(node) for nodes in by_function.values() for node in nodes)
        found = []
        for (other, function), nodes in by_function.items():
            if function is not None and any(map(_is_declared, nodes)):
                nodes = [node for node in nodes if node.type == "field_identifier"]
            if owner is None:
                nodes = [node for node in nodes if node.type != "field_identifier"]
            elif namesake and not _knows_type(function, owner):
                nodes = []
            found += [(other, node) for node in nodes if not _is_declared(node)]
        return found


def _line(node: Node) -> int:
    return node.start_point.row + 1


def _holds(outer: Node, inner: Node) -> bool:
    return outer.start_byte <= inner.start_byte and inner.end_byte <= outer.end_byte


def _around(node: Node, types: tuple[str, ...]) -> Node | None:
    return next((outer for outer in ancestors(node) if outer.type in types), None)


def _holder(node: Node) -> Node:
    """The smallest statement, declaration or function that holds a node."""
    for outer in ancestors(node):
        if outer.type == "template_declaration":
            return outer.named_children[-1]
        if outer.type == "ERROR" and not _is_small_error(outer):
            return outer
        if outer.type in _HOLDERS or outer.type.endswith("_statement"):
            return outer
        if outer.type in _TYPES and outer.child_by_field_name("body"):
            return outer
    return outer


def _is_small_error(node: Node) -> bool:
    """Whether what the parser could not read is part of one line of a statement or declaration."""
    inside = node.parent is not None and node.parent.type not in (*_SCOPES, *_BLOCKS)
    return inside and node.start_point.row == node.end_point.row


def _head(node: Node) -> list[Node]:
    """The children of a function, a loop or a branch that come before its body; all those of a statement."""
    body = node.child_by_field_name("body") or node.child_by_field_name("consequence")
    if body is None or node.type == "do_statement":
        return [child for child in node.children if body is None or child.start_byte > body.start_byte]
    return [child for child in node.children if child.start_byte < body.start_byte]


def _has_word(node: Node, word: bytes) -> bool:
    return any(text_of(child) == word for child in _head(node))


def _probe(file: str, node: Node) -> Probe:
    holder = _holder(node)
    head = _head(holder) or [holder]
    lines = (_line(head[0]), head[-1].end_point.row + 1)
    if not _is_conditional(node, holder):  # its own line may count only an exception's cleanup
        return Probe(file, None, lines, Need.BLOCKS if _shares_line(holder, lines[-1]) else Need.LINE)
    choice = _around(node, ("conditional_expression",))
    if choice is not None and _holds(holder, choice):  # gcc may count an arm on any line of the statement
        return Probe(file, None, lines, Need.BLOCKS)
    return Probe(file, _line(node), lines, Need.BLOCKS)


def _is_conditional(node: Node, holder: Node) -> bool:
    """Whether the node's line can run while the node does not."""
    row = node.start_point.row
    if holder.type == "lambda_expression":
        return True
    for inner, outer in pairwise(ancestors(node)):
        if not _holds(holder, outer) and holder.start_point.row < row:
            row = holder.start_point.row
        branches = [outer.child_by_field_name(name) for name in ("consequence", "alternative", "update")]
        if outer.type in (*_CONTROLS, "lambda_expression", "catch_clause"):
            branches.append(outer.child_by_field_name("body"))
        if outer.type == "binary_expression" and outer.children[1].type in ("&&", "||", "and", "or"):
            branches.append(outer.child_by_field_name("right"))
        before = inner.prev_sibling
        shares_line = before is not None and before.end_point.row >= row
        if inner in branches and (shares_line or _holds(holder, outer)):
            return True
        if outer.type in _BLOCKS:
            earlier = [n for n in outer.children if n.end_byte <= inner.start_byte and n.end_point.row >= row]
            if any(map(_may_jump, earlier)):
                return True
        if outer.start_point.row < row and not _holds(holder, outer):
            return False
    return False


def _shares_line(statement: Node, line: int) -> bool:
    """Whether a line of the statement goes on with code that can run without it, as in `b); } total++;`."""
    last = statement
    while last.parent is not None and _line(last.parent) == _line(statement):
        last = last.parent
    if last.parent is not None and last.parent.type in _BLOCKS:
        while last.next_sibling and last.next_sibling.type not in _ENTRANCES and _line(last) <= line:
            last = last.next_sibling
    after = next((outer.next_sibling for outer in ancestors(last) if outer.next_sibling), None)
    return after is not None and _line(after) == line


def _ends_in_abort(statement: Node) -> bool:
    last = statement
    if statement.parent is not None and statement.parent.type == "compound_statement":
        last = statement.parent.named_children[-1]
    return _ABORTS.match(text_of(last)) is not None


def _may_jump(node: Node) -> bool:
    """Whether a statement can be left by a jump. One that stays in a loop or a lambda of its own is none."""
    for jump in descendants(node):
        if jump.type in _JUMPS:
            target = _around(jump, _JUMPS[jump.type])
            if target is None or not _holds(node, target):
                return True
    return False


def _is_statement(node: Node) -> bool:
    if syntax.is_no_op(node):
        return False
    return node.type.endswith("_statement") or node.type in ("declaration", "for_range_loop")


def _is_in_hollow_if(node: Node) -> bool:
    """Whether the node is in the body of an `if` that does nothing either way."""
    owner = _around(node, (*_CONTROLS, *_FUNCTIONS))
    if owner is None or owner.type != "if_statement" or any(_holds(part, node) for part in _head(owner)):
        return False
    inside = (each for each in descendants(owner) if each != owner and each.type not in _ONLY_STRUCTURE)
    return not any(map(_is_statement, inside))


def _following(file: str, nodes: Iterable[Node]) -> list[Probe]:
    """Probes for the first statements among these nodes, which only run if the point before them is passed."""
    probes: list[Probe] = []
    for node in filter(_is_statement, nodes):
        if node.type in ("case_statement", "labeled_statement"):
            break
        if node.type in _ONLY_STRUCTURE:
            return probes + _following(file, node.children)
        if not _has_word(node, b"static"):
            probes.append(_probe(file, node))
        if node.type != "declaration":
            break
    return probes


def _preceding(file: str, block: Node, nodes: Iterable[Node]) -> list[Probe]:
    """Probes that show that the end of a block was reached."""
    statements = list(filter(_is_statement, nodes))
    if statements and statements[-1].type != "case_statement":
        last = statements[-1]
        if not _may_jump(last):
            return _following(file, [last])
        if last.type == "if_statement" and not last.child_by_field_name("alternative"):
            return [replace(_probe(file, last), need=Need.BRANCHES)]
        return []
    owner = _around(block, (*_CONTROLS, *_FUNCTIONS))
    if owner is None:
        return []
    probe = _probe(file, owner)
    return [replace(probe, need=Need.BRANCHES) if owner.type in _CONTROLS else probe]


def _later_cases(label: Node) -> list[Node]:
    """The statements that a label with none of its own falls through to."""
    current: Node | None = label
    while current is not None and not any(map(_is_statement, current.children)):
        current = current.next_named_sibling
    return current.children if current else []


def _names(declaration: Node) -> list[bytes]:
    named = declaration.children_by_field_name("declarator") or declaration.children_by_field_name("name")
    return [text_of(syntax.declarators(node)[-1]).rpartition(b"::")[2].partition(b"<")[0] for node in named]


def _is_declared(name: Node) -> bool:
    parent = name.parent
    if parent is None:
        return False
    return name in parent.children_by_field_name("declarator") or syntax.wrapped(parent) == name


def _only_declares_function(declaration: Node, node: Node) -> bool:
    """Whether the node is part of a prototype, other than a default argument."""
    chain = syntax.declarators(declaration)
    if len(chain) < 2 or chain[-2].type != "function_declarator" or _around(node, _FUNCTIONS):
        return False
    return _around(node, ("optional_parameter_declaration",)) is None


def _is_constant(declaration: Node) -> bool:
    """Whether a declaration inside a function may have no code of its own."""
    if declaration.type != "declaration":
        return True
    return _has_word(declaration, b"static") or _has_word(declaration, b"constexpr")


def _knows_type(function: Node | None, owner: Node) -> bool:
    """Whether a function is inside the type or names it."""
    if function is None:
        return False
    names = _names(owner) or _names(owner.parent or owner)
    named = any(re.search(rb"\b%s\b" % re.escape(name), text_of(function)) for name in names)
    return named or owner in ancestors(function)


def _spaces(node: Node) -> set[bytes]:
    """CUDA's marks, such as `global` and `host`, on the functions and declarations around a node."""
    marked = [_holder(node), *(outer for outer in ancestors(node) if outer.type in _FUNCTIONS)]
    marks = [child for outer in marked for child in outer.children if child.type == "attribute_specifier"]
    return {space for mark in marks for space in _CUDA_SPACE.findall(text_of(mark))}


def _on_device(node: Node) -> bool:
    return bool(_spaces(node) - {b"host"})


def _on_host(node: Node) -> bool:
    return b"host" in _spaces(node) or not _spaces(node)


def _function_name(node: Node) -> str | None:
    """The name of the function around a node, with its class. A lambda goes by the function that holds it."""
    function = _around(_holder(node), ("function_definition",))
    if function is None:
        return None
    parts = [text_of(syntax.declarators(function)[-1])]
    for outer in ancestors(function):
        if outer.type in _TYPES:
            parts = [*_names(outer), *parts]
    return " ".join(b"::".join(parts).decode(errors="replace").split())
