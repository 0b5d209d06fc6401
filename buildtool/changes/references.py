"""Finding where a name is used in a tree's source, and which definition holds a piece of code.

The source is read as it is written, with every branch of the preprocessor. Names are matched by spelling,
so overloads count as one function.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from tree_sitter import Node

from buildtool.changes import conditionals, syntax
from buildtool.changes.syntax import ancestors, text_of

_MACROS = ("preproc_def", "preproc_function_def")
_CLASSES = ("struct_specifier", "class_specifier", "union_specifier")
_GLOBALS = ("declaration", "type_definition", "alias_declaration", "enumerator")
_UNITS = (".c", ".cpp", ".cu")
_WORD = re.compile(rb"\w+")


class Kind(Enum):
    """How code refers to a symbol."""

    PLAIN = auto()  # by its bare name, as to a function, a constant, a type or a macro
    FIELD = auto()  # after a dot or an arrow
    METHOD = auto()  # in either way


@dataclass(frozen=True)
class Symbol:
    name: bytes
    kind: Kind = Kind.PLAIN
    only_in: str | None = None  # the file outside of which a static function or variable is not visible


@dataclass(frozen=True)
class Code:
    """A node of a file's syntax tree."""

    file: str
    node: Node


class SourceIndex:
    """The source files of one part of a tree. A file is parsed only once a name is found in it."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        self._roots: dict[str, Node] = {}
        self._mentions: dict[Symbol, list[Code]] = {}

    def __contains__(self, file: str) -> bool:
        return file in self._files

    def root(self, file: str) -> Node:
        if file not in self._roots:
            self._roots[file] = conditionals.parse_source(self._files[file])
        return self._roots[file]

    def words_on_line(self, file: str, line: int) -> list[Code]:
        """Return the names and keywords on a line, or its first token if it has none. Lines count from 1."""
        lines = self._files[file].split(b"\n", line)
        if len(lines) < line:
            return []
        text = lines[line - 1]
        offsets = [match.start() for match in _WORD.finditer(text)]
        words = []
        for offset in [*offsets, len(text) - len(text.lstrip())]:
            node = self.root(file).descendant_for_point_range((line - 1, offset), (line - 1, offset + 1))
            if node is not None and node.type not in ("comment", "string_content"):
                words.append(Code(file, node))
        return words[:-1] or words

    def mentions(self, symbol: Symbol) -> list[Code]:
        """Return every node that spells the symbol's name, in its definition too."""
        if symbol not in self._mentions:
            self._mentions[symbol] = list(self._find(symbol))
        return self._mentions[symbol]

    def uses(self, symbol: Symbol) -> list[Code]:
        """Return the nodes that use a symbol, without those that declare it."""
        return [mention for mention in self.mentions(symbol) if not _is_declared(mention.node)]

    def definitions(self, symbol: Symbol) -> list[Code]:
        """Return the functions that have the symbol's name."""
        functions = []
        for mention in self.mentions(symbol):
            function = enclosing(mention.node, "function_definition")
            if function is not None and function_name(function) == symbol.name and _is_declared(mention.node):
                functions.append(Code(mention.file, function))
        return functions

    def renamed(self, symbol: Symbol) -> list[Symbol]:
        """Return the names that `#define NAME OTHER` gives to a function, as ggml does to its generic kernels."""
        names = []
        for mention in self.mentions(symbol):
            macro = mention.node.parent
            if macro is None or macro.type != "preproc_def" or not _is_declared(mention.node):
                continue
            value = macro.child_by_field_name("value")
            if value is not None and _WORD.fullmatch(text_of(value).strip()):
                names.append(Symbol(text_of(value).strip()))
        return names

    def is_global_array(self, name: bytes) -> bool:
        for mention in self.mentions(Symbol(name)):
            parent = mention.node.parent
            is_array = parent is not None and parent.type == "array_declarator"
            if is_array and enclosing(mention.node, "function_definition", "parameter_list") is None:
                return True
        return False

    def _find(self, symbol: Symbol) -> Iterator[Code]:
        pattern = re.compile(re.escape(symbol.name) + rb"\b")
        for file in [symbol.only_in] if symbol.only_in else self._files:
            text = self._files[file]
            for match in pattern.finditer(text):
                if _WORD.match(text[match.start() - 1 : match.start()]):
                    continue
                node = self.root(file).descendant_for_byte_range(*match.span())
                if node is not None and _can_mean(node, symbol.kind):
                    yield Code(file, node)


def enclosing(node: Node, *types: str) -> Node | None:
    """Return the nearest node of one of these types around a node, which may be the node itself."""
    return next((outer for outer in ancestors(node) if outer.type in types), None)


def owner(code: Code) -> Symbol | None:
    """Return the macro, function, type, constant or table whose definition holds the code.

    A structure of function pointers, such as a back end's interface, has none. Its users call any of them.
    """
    if macro := enclosing(code.node, *_MACROS):
        return Symbol(_field_text(macro, "name"), only_in=_own_file(code.file))
    if function := enclosing(code.node, "function_definition"):
        return _function_symbol(code.file, function)
    definition = enclosing(code.node, *_CLASSES, *_GLOBALS)
    if definition is None:
        return None
    if definition.type in _CLASSES and not definition.child_by_field_name("name"):
        definition = enclosing(definition, *_GLOBALS) or definition
    declarators = syntax.declarators(definition)
    if definition.type != "declaration":
        name = _field_text(definition, "name") or text_of(declarators[-1])
        return Symbol(_last_name(name), only_in=_own_file(code.file)) if name else None
    forms = {declarator.type for declarator in declarators}
    is_interface = enclosing(code.node, "initializer_list") is not None and "array_declarator" not in forms
    # A call of a macro, as in `extern DECLARE(name);`, reads as a name in brackets.
    if forms & {"function_declarator", "parenthesized_declarator"} or len(declarators) == 1 or is_interface:
        return None
    return Symbol(_last_name(text_of(declarators[-1])), only_in=_file_if_static(code.file, definition))


def outermost_class(code: Code) -> Symbol | None:
    """Return the top-level class that holds the code, in its body or in a method that is defined outside it."""
    names = []
    for outer in ancestors(code.node):
        if outer.type in _CLASSES and outer.child_by_field_name("body"):
            names.append(_field_text(outer, "name"))
        elif outer.type == "function_definition":
            scope, separator, _ = text_of(syntax.declarators(outer)[-1]).partition(b"::")
            if separator:
                names.append(scope)
    return Symbol(_last_name(names[-1])) if names and names[-1] else None


def function_name(function: Node) -> bytes:
    """Return a function's name without its class, namespace and template arguments."""
    return _last_name(text_of(syntax.declarators(function)[-1]))


def _function_symbol(file: str, function: Node) -> Symbol | None:
    name = function_name(function)
    holder = enclosing(function, *_CLASSES)
    is_qualified = syntax.declarators(function)[-1].type == "qualified_identifier"
    if holder is None and not is_qualified:
        return Symbol(name, only_in=_file_if_static(file, function)) if name else None
    if name.startswith((b"~", b"operator")):  # no call spells these, so any use of the class may lead here
        return outermost_class(Code(file, function))
    return Symbol(name, Kind.METHOD) if name else None


def _last_name(spelling: bytes) -> bytes:
    """Return `c` for `a<T>::b::c<U>`."""
    while (shorter := re.sub(rb"<[^<>]*>", b"", spelling)) != spelling:
        spelling = shorter
    return spelling.rpartition(b"::")[2].strip()


def _field_text(node: Node, field: str) -> bytes:
    child = node.child_by_field_name(field)
    return text_of(child) if child is not None else b""


def _own_file(file: str) -> str | None:
    return file if file.endswith(_UNITS) else None


def _file_if_static(file: str, definition: Node) -> str | None:
    is_static = any(text_of(child) == b"static" for child in definition.children)
    return _own_file(file) if is_static else None


def _can_mean(node: Node, kind: Kind) -> bool:
    if node.type == "preproc_arg":  # the body of a macro is one token
        return True
    if node.type == "field_identifier":
        is_designator = node.parent is not None and node.parent.type == "field_designator"
        return kind is not Kind.PLAIN and not is_designator
    return node.type.endswith("identifier") and kind is not Kind.FIELD


def _is_declared(name: Node) -> bool:
    """Return whether a name stands where a function, variable, class or macro is declared or defined."""
    while name.parent is not None and name.parent.type in ("qualified_identifier", "template_function"):
        if name.parent.child_by_field_name("name") != name:
            return False
        name = name.parent
    parent = name.parent
    if parent is None:
        return False
    if parent.type in _MACROS or (parent.type in _CLASSES and parent.child_by_field_name("body")):
        return parent.child_by_field_name("name") == name
    return name in parent.children_by_field_name("declarator")
