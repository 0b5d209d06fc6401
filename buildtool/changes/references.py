"""Finds where a name is used in a tree's source, and which definition holds a piece of code.

The source is read as it is written, with every branch of the preprocessor. Names are matched by spelling,
so overloads count as one function.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from tree_sitter import Node

from buildtool.changes import conditionals, syntax
from buildtool.changes.syntax import ancestors, enclosing, field_text, text_of

_MACROS = ("preproc_def", "preproc_function_def")
_CLASSES = ("struct_specifier", "class_specifier", "union_specifier")
_GLOBALS = ("declaration", "type_definition", "alias_declaration", "enumerator")
_UNIT_SUFFIXES = (".c", ".cpp", ".cu")
_WORD = re.compile(rb"\w+")
_INNERMOST_TEMPLATE_ARGUMENTS = re.compile(rb"<[^<>]*>")


class SymbolKind(Enum):
    """How code refers to a symbol."""

    PLAIN = auto()  # by its bare name, as to a function, a constant, a type or a macro
    FIELD = auto()  # after a dot or an arrow
    METHOD = auto()  # in either way


@dataclass(frozen=True)
class Symbol:
    """A name in the source, with what is known of how and where code can refer to it."""

    name: bytes
    kind: SymbolKind = SymbolKind.PLAIN
    only_in: str | None = None  # the file outside of which a static function or variable is not visible


@dataclass(frozen=True)
class SourceNode:
    """A node of a syntax tree, with the file that it is in."""

    file: str
    node: Node


class SourceIndex:
    """The source files of one part of a tree. A file is parsed only once a name is found in it."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        self._roots: dict[str, Node] = {}
        self._mentions: dict[Symbol, list[SourceNode]] = {}

    def __contains__(self, file: str) -> bool:
        return file in self._files

    def root_of(self, file: str) -> Node:
        """Return the root of a file's syntax tree."""
        if file not in self._roots:
            self._roots[file] = conditionals.parse_source(self._files[file])
        return self._roots[file]

    def words_on_line(self, file: str, line: int) -> list[SourceNode]:
        """Return the names and keywords on a line, or its first token if it has none. Lines count from 1."""
        lines = self._files[file].split(b"\n", line)
        if len(lines) < line:
            return []
        row = line - 1
        text = lines[row]
        word_columns = [match.start() for match in _WORD.finditer(text)]
        first_token_column = len(text) - len(text.lstrip())
        words = []
        for column in [*word_columns, first_token_column]:
            node = self.root_of(file).descendant_for_point_range((row, column), (row, column + 1))
            if node is not None and node.type not in ("comment", "string_content"):
                words.append(SourceNode(file, node))
        # The first token was put last, and is kept only if there is nothing else.
        return words[:-1] if len(words) > 1 else words

    def find_mentions(self, symbol: Symbol) -> list[SourceNode]:
        """Return every node that spells the symbol's name, in its definition too."""
        if symbol not in self._mentions:
            self._mentions[symbol] = list(self._search_files(symbol))
        return self._mentions[symbol]

    def find_uses(self, symbol: Symbol) -> list[SourceNode]:
        """Return the nodes that use a symbol, without those that declare it."""
        return [mention for mention in self.find_mentions(symbol) if not _is_being_declared(mention.node)]

    def find_definitions(self, symbol: Symbol) -> list[SourceNode]:
        """Return the definitions of the functions that have the symbol's name."""
        functions = []
        for mention in self.find_mentions(symbol):
            function = enclosing(mention.node, "function_definition")
            if (
                function is not None
                and _function_name(function) == symbol.name
                and _is_being_declared(mention.node)
            ):
                functions.append(SourceNode(mention.file, function))
        return functions

    def find_aliases(self, symbol: Symbol) -> list[Symbol]:
        """Return the names that `#define NAME OTHER` gives to a function, as ggml does to its generic kernels."""
        aliases = []
        for mention in self.find_mentions(symbol):
            macro = mention.node.parent
            if macro is None or macro.type != "preproc_def" or not _is_being_declared(mention.node):
                continue
            replacement = field_text(macro, "value").strip()
            if _WORD.fullmatch(replacement):
                aliases.append(Symbol(replacement))
        return aliases

    def is_global_array(self, name: bytes) -> bool:
        """Return whether an array of this name is declared outside every function and parameter list."""
        for mention in self.find_mentions(Symbol(name)):
            parent = mention.node.parent
            is_array = parent is not None and parent.type == "array_declarator"
            if is_array and enclosing(mention.node, "function_definition", "parameter_list") is None:
                return True
        return False

    def _search_files(self, symbol: Symbol) -> Iterator[SourceNode]:
        # A pattern that starts with plain text is searched for faster, so the start of the word is checked apart.
        pattern = re.compile(re.escape(symbol.name) + rb"\b")
        files = [symbol.only_in] if symbol.only_in else list(self._files)
        for file in files:
            text = self._files[file]
            for match in pattern.finditer(text):
                is_end_of_longer_word = _WORD.match(text[match.start() - 1 : match.start()])
                if is_end_of_longer_word:
                    continue
                node = self.root_of(file).descendant_for_byte_range(*match.span())
                if node is not None and _can_refer_to(node, symbol.kind):
                    yield SourceNode(file, node)


def owning_symbol(code: SourceNode) -> Symbol | None:
    """Return the macro, function, type, constant or table whose definition holds the code.

    A structure of function pointers, such as a back end's interface, gives None. Its users call any of them.
    """
    macro = enclosing(code.node, *_MACROS)
    if macro:
        return Symbol(field_text(macro, "name"), only_in=_file_unless_header(code.file))
    function = enclosing(code.node, "function_definition")
    if function:
        return _function_symbol(code.file, function)
    definition = enclosing(code.node, *_CLASSES, *_GLOBALS)
    if definition is None:
        return None
    # An anonymous class goes by the name of the typedef or the variable around it.
    if definition.type in _CLASSES and not definition.child_by_field_name("name"):
        definition = enclosing(definition, *_GLOBALS) or definition
    if definition.type == "declaration":
        return _variable_symbol(code, definition)
    name = field_text(definition, "name") or text_of(syntax.declared_name(definition))
    if not name:
        return None
    return Symbol(_unqualified_name(name), only_in=_file_unless_header(code.file))


def _variable_symbol(code: SourceNode, declaration: Node) -> Symbol | None:
    """Return the global variable or table of the declaration that holds the code, or None if it declares none."""
    declarators = syntax.declarators(declaration)
    declarator_types = {declarator.type for declarator in declarators}
    is_prototype = "function_declarator" in declarator_types
    # A call of a macro, as in `extern DECLARE(name);`, reads as a name in brackets.
    is_macro_call = "parenthesized_declarator" in declarator_types
    has_no_name = len(declarators) == 1
    is_interface = (
        enclosing(code.node, "initializer_list") is not None and "array_declarator" not in declarator_types
    )
    if is_prototype or is_macro_call or has_no_name or is_interface:
        return None
    return Symbol(
        _unqualified_name(text_of(declarators[-1])), only_in=_file_if_static(code.file, declaration)
    )


def outermost_class(code: SourceNode) -> Symbol | None:
    """Return the top-level class that holds the code, in its body or in a method that is defined outside it."""
    outermost_name = b""
    for outer in ancestors(code.node):
        if outer.type in _CLASSES and outer.child_by_field_name("body"):
            outermost_name = field_text(outer, "name")
        elif outer.type == "function_definition":
            scope, separator, _ = text_of(syntax.declared_name(outer)).partition(b"::")
            if separator:
                outermost_name = scope
    return Symbol(_unqualified_name(outermost_name)) if outermost_name else None


def _function_name(function: Node) -> bytes:
    """Return a function's name without its class, namespace and template arguments."""
    return _unqualified_name(text_of(syntax.declared_name(function)))


def _function_symbol(file: str, function: Node) -> Symbol | None:
    """Return the symbol whose uses may lead to a function or a method."""
    name = _function_name(function)
    if not name:
        return None
    is_in_class = enclosing(function, *_CLASSES) is not None
    is_qualified = syntax.declared_name(function).type == "qualified_identifier"
    if not is_in_class and not is_qualified:
        return Symbol(name, only_in=_file_if_static(file, function))
    # No call spells the name of a destructor or an operator, so any use of the class may lead here.
    if name.startswith((b"~", b"operator")):
        return outermost_class(SourceNode(file, function))
    return Symbol(name, SymbolKind.METHOD)


def _unqualified_name(spelling: bytes) -> bytes:
    """Return a name without its scopes and its template arguments: `c` for `a<T>::b::c<U>`."""
    while _INNERMOST_TEMPLATE_ARGUMENTS.search(spelling):
        spelling = _INNERMOST_TEMPLATE_ARGUMENTS.sub(b"", spelling)
    return spelling.rpartition(b"::")[2].strip()


def _file_unless_header(file: str) -> str | None:
    """Return the file to which its private names are confined, or None for a header, whose names spread."""
    return file if file.endswith(_UNIT_SUFFIXES) else None


def _file_if_static(file: str, definition: Node) -> str | None:
    """Return the file to which a static definition is confined, or None if other files can see the definition."""
    is_static = any(text_of(child) == b"static" for child in definition.children)
    return _file_unless_header(file) if is_static else None


def _can_refer_to(node: Node, kind: SymbolKind) -> bool:
    """Return whether a node that spells a symbol's name can refer to a symbol of this kind."""
    # The body of a macro is one token.
    if node.type == "preproc_arg":
        return True
    if node.type == "field_identifier":
        is_designator = node.parent is not None and node.parent.type == "field_designator"
        return kind is not SymbolKind.PLAIN and not is_designator
    return node.type.endswith("identifier") and kind is not SymbolKind.FIELD


def _is_being_declared(name: Node) -> bool:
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
