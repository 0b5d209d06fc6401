"""Reads the declarations of one preprocessed unit: what they declare, where that is used, and where it runs."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from tree_sitter import Node

from buildtool.changes import statements, syntax
from buildtool.changes.statements import FUNCTIONS, TYPES
from buildtool.changes.syntax import ancestors, contains, enclosing, text_of

# This is what the preprocessor makes of `__global__` and the like.
_CUDA_SPACE = re.compile(rb"__attribute__\(\((global|device|host|constant)\)\)")


def names_declared_by(declaration: Node) -> list[bytes]:
    """Return the names that a declaration introduces, without class, namespace and template arguments."""
    nodes = declaration.children_by_field_name("declarator") or declaration.children_by_field_name("name")
    names = []
    for node in nodes:
        unqualified_name = text_of(syntax.declared_name(node)).rpartition(b"::")[2]
        names.append(unqualified_name.partition(b"<")[0])
    return names


def find_uses(
    files: Mapping[str, bytes], file: str, declaration: Node, name: bytes
) -> list[tuple[str, Node]]:
    """Return the file and the node of each use of a name that a declaration in `file` introduces.

    A use that may mean something else of the same name is left out.
    """
    mentions_by_function: dict[tuple[str, Node | None], list[Node]] = defaultdict(list)
    has_namesake = False
    for mentioning_file, node in _mentions_in_scope(files, file, declaration, name):
        mentions_by_function[mentioning_file, enclosing(node, "function_definition")].append(node)
        if _is_being_declared(node):
            has_namesake = True
    owning_type = enclosing(declaration, *TYPES) if declaration.type == "field_declaration" else None

    uses = []
    for (mentioning_file, function), nodes in mentions_by_function.items():
        # In a function that has a local of this name, only a use as a field can mean the declaration.
        if function is not None and any(map(_is_being_declared, nodes)):
            nodes = [node for node in nodes if node.type == "field_identifier"]
        if owning_type is None:
            nodes = [node for node in nodes if node.type != "field_identifier"]
        elif has_namesake and not _knows_type(function, owning_type):
            nodes = []
        uses += [(mentioning_file, node) for node in nodes if not _is_being_declared(node)]
    return uses


def _mentions_in_scope(
    files: Mapping[str, bytes], file: str, declaration: Node, name: bytes
) -> Iterator[tuple[str, Node]]:
    """Yield the identifiers that spell a name where a declaration is visible, except in the declaration itself."""
    local_scope = enclosing(declaration, "compound_statement")
    for mentioning_file, text in files.items():
        if name not in text:
            continue
        is_same_file = mentioning_file == file
        for match in re.finditer(rb"\b%s\b" % re.escape(name), text):
            node = syntax.parse(text).descendant_for_byte_range(*match.span())
            if node is None or not node.type.endswith("identifier"):
                continue
            if is_same_file and contains(declaration, node):
                continue
            if local_scope is None or (is_same_file and contains(local_scope, node)):
                yield mentioning_file, node


def _is_being_declared(name: Node) -> bool:
    """Return whether an identifier is the name in a declaration, and not a use."""
    parent = name.parent
    if parent is None:
        return False
    return name in parent.children_by_field_name("declarator") or syntax.wrapped_declarator(parent) == name


def _knows_type(function: Node | None, type_node: Node) -> bool:
    """Return whether a function is inside a type, or spells the type's name."""
    if function is None:
        return False
    # An anonymous type goes by the name of the typedef or the variable around it.
    names = names_declared_by(type_node) or names_declared_by(type_node.parent or type_node)
    spells_name = any(re.search(rb"\b%s\b" % re.escape(name), text_of(function)) for name in names)
    return spells_name or type_node in ancestors(function)


def is_in_prototype(declaration: Node, node: Node) -> bool:
    """Return whether a node of a declaration is part of a function's prototype, other than a default argument."""
    chain = syntax.declarators(declaration)
    declares_function = len(chain) >= 2 and chain[-2].type == "function_declarator"
    if not declares_function or enclosing(node, *FUNCTIONS):
        return False
    return enclosing(node, "optional_parameter_declaration") is None


def may_have_no_code(declaration: Node) -> bool:
    """Return whether a declaration inside a function may have no machine code of its own, as a constant has none."""
    if declaration.type != "declaration":
        return True
    return statements.has_keyword(declaration, b"static") or statements.has_keyword(declaration, b"constexpr")


def is_device_code(node: Node) -> bool:
    """Return whether a node is compiled for the GPU. It may be compiled for the host as well."""
    return bool(_cuda_spaces(node) - {b"host"})


def is_host_code(node: Node) -> bool:
    """Return whether a node is compiled for the host. It may be compiled for the GPU as well."""
    spaces = _cuda_spaces(node)
    return b"host" in spaces or not spaces


def _cuda_spaces(node: Node) -> set[bytes]:
    """Return CUDA's marks, such as `global` and `host`, on the functions and the declaration around a node."""
    functions = [outer for outer in ancestors(node) if outer.type in FUNCTIONS]
    spaces = set()
    for outer in (statements.holder_of(node), *functions):
        for child in outer.children:
            if child.type == "attribute_specifier":
                spaces.update(_CUDA_SPACE.findall(text_of(child)))
    return spaces


def enclosing_function_name(node: Node) -> str | None:
    """Return the name of the function around a node, with its class. A lambda goes by the function that holds it."""
    function = enclosing(statements.holder_of(node), "function_definition")
    if function is None:
        return None
    parts = [text_of(syntax.declared_name(function))]
    for outer in ancestors(function):
        if outer.type in TYPES:
            parts = [*names_declared_by(outer), *parts]
    return " ".join(b"::".join(parts).decode(errors="replace").split())
