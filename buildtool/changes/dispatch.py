"""Following references upward from code in a back end, to the operators and tensor types that lead to it."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tree_sitter import Node

from buildtool.changes import conditionals, guards, references, syntax
from buildtool.changes.change_set import Kernel
from buildtool.changes.references import Code, Kind, SourceIndex, Symbol, enclosing
from buildtool.changes.syntax import ancestors, descendants, text_of
from buildtool.models import fixtures

# Code that more operators lead to is shared plumbing, which the models exercise.
_MOST_OPERATORS = 12
# These compute nothing. Code tests for them in order to skip a node.
_NO_WORK = ("NONE", "COUNT", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
# A fused kernel's test cases hold all of its operators, so these common ones need not be named beside another.
_FUSED_WITH_OTHERS = frozenset(["ADD", "MUL", "SCALE"])
_FAMILIES = {"UNARY": b"GGML_UNARY_OP_", "GLU": b"GGML_GLU_OP_"}
# The kernels of every type read and write F32 and F16, and no test case has weights of Q8_1 or Q8_K.
_WEIGHT_TYPES = frozenset(fixtures.EMBEDDINGS) - {"F32", "F16"}
# These two exist only as the second operand of other types' dot products.
_ACTIVATION_TYPES = (b"GGML_TYPE_Q8_1", b"GGML_TYPE_Q8_K")

Types = frozenset[str]
"""The tensor types to which a path through the code is limited. It is empty if any type can take that path."""


@dataclass(frozen=True)
class Use:
    """An operator that leads to some code, for one tensor type or for all."""

    operator: str
    tensor_type: str | None = None


@dataclass(frozen=True)
class Dispatch:
    """What leads to some code. A type may come without an operator, as for code that only loads weights."""

    uses: frozenset[Use] = frozenset()
    types: Types = frozenset()

    def __or__(self, other: "Dispatch") -> "Dispatch":
        return Dispatch(self.uses | other.uses, self.types | other.types)


class Enumerations:
    """The operators and tensor types of a tree, read from its ggml.h."""

    def __init__(self, header: bytes) -> None:
        self.operators: dict[bytes, str] = {}
        self.families: dict[str, list[str]] = {family: [] for family in _FAMILIES}
        self.types: dict[bytes, str] = {}
        self.types_by_number: dict[bytes, str] = {}
        for enumeration, constant, value in _enumerators(header):
            name = constant.partition(b"_OP_")[2].decode()
            if enumeration in (b"ggml_op", b"ggml_unary_op", b"ggml_glu_op") and name not in _NO_WORK:
                self.operators[constant] = name
                for family, prefix in _FAMILIES.items():
                    if constant.startswith(prefix):
                        self.families[family].append(name)
            type_name = constant.removeprefix(b"GGML_TYPE_").decode()
            if enumeration == b"ggml_type" and type_name in _WEIGHT_TYPES:
                self.types[constant] = type_name
                self.types_by_number[value] = type_name
        self.blocks = {f"block_{spelled(name)}".encode(): name for name in self.types.values()}

    def family_of(self, operator: str) -> str:
        return next((family for family, members in self.families.items() if operator in members), operator)


class BackEnd:
    """The source of one back end, in which to look up what leads to a line or a kernel."""

    def __init__(self, source: SourceIndex, enumerations: Enumerations) -> None:
        self.source = source
        self._enumerations = enumerations
        self._dispatches: dict[tuple[Symbol, Types], Dispatch] = {}
        self._steps: dict[Code, tuple[frozenset[str], Types, Symbol | None]] = {}

    def of_line(self, file: str, line: int) -> Dispatch:
        """Return the operators and types that lead to a line: its own labels, or else its nearest dispatch."""
        words = self.source.words_on_line(file, line)
        if not words:
            return Dispatch()
        operators, types, symbol = self._step(words[-1])
        if operators or symbol is None:
            return self._dispatch(operators, types)
        return self._of_symbol(symbol, types)

    def of_kernel(self, kernel: Kernel) -> Dispatch:
        """Return the operators and types that launch one instance of a CUDA kernel."""
        qualified_name, _, arguments = kernel.name.encode().partition(b"<")
        name = qualified_name.rpartition(b":")[2]
        numbers = re.findall(rb"\(ggml_type\)(\d+)", arguments)
        types = frozenset(filter(None, map(self._enumerations.types_by_number.get, numbers)))
        symbol = Symbol(name)
        for definition in self.source.definitions(symbol):
            if definition.file == kernel.file:
                symbol = references.owner(definition) or symbol
        dispatch = self._of_symbol(symbol, types)
        # In `unary_kernel<&(op_floor(float))>`, the function that is passed tells the instances apart.
        for function in re.findall(rb"&\(?(?:\w+::)*(\w+)", arguments):
            launching = {use.operator for use in dispatch.uses}
            passing = self._of_symbol(Symbol(function), types)
            if uses := frozenset(use for use in passing.uses if use.operator in launching):
                dispatch = Dispatch(uses, passing.types)
        return dispatch

    def _of_symbol(self, symbol: Symbol, types: Types) -> Dispatch:
        if (symbol, types) not in self._dispatches:
            self._dispatches[symbol, types] = self._follow(symbol, types)
        return self._dispatches[symbol, types]

    def _follow(self, start: Symbol, start_types: Types) -> Dispatch:
        """Walk from a symbol to its users, and on from each of them until an operator is named."""
        dispatch = Dispatch(types=start_types)
        pending = deque([(start, start_types)])
        visited = set(pending)
        while pending:
            symbol, known_types = pending.popleft()
            users = [(alias, known_types) for alias in self.source.renamed(symbol)]
            for use in self._nearest_uses(symbol):
                operators, own_types, user = self._step(use)
                if known_types and own_types and known_types.isdisjoint(own_types):
                    continue  # this call is made for other types
                types = known_types or own_types
                dispatch |= self._dispatch(operators, types)
                if user is not None and not operators:
                    users.append((user, types))
            for_all_types = {use.operator for use in dispatch.uses if use.tensor_type is None}
            if len(set(map(self._enumerations.family_of, for_all_types))) > _MOST_OPERATORS:
                return Dispatch(types=start_types)
            pending.extend(user for user in dict.fromkeys(users) if user not in visited)
            visited.update(users)
        return dispatch

    def _nearest_uses(self, symbol: Symbol) -> list[Code]:
        """Return a symbol's uses; for the entry point of an operator, only its `case` and its wrappers.

        So the matrix product is not put down to every operator that borrows it, such as the convolutions,
        while CPY, which only calls the code of DUP, is named with it.
        """
        uses = self.source.uses(symbol)
        entries = [use for use in uses if _is_whole_case(use.node, self._enumerations.operators)]
        if not entries:
            return uses
        return [*entries, *(use for use in uses if _is_in_wrapper(use.node))]

    def _step(self, code: Code) -> tuple[frozenset[str], Types, Symbol | None]:
        """Return the operators and the types that the code's own definition limits it to, and what to follow."""
        if code not in self._steps:
            operators = self._guarding_operators(code.node) or self._constructed_operators(code)
            types, field = self._table_entry(code.node)
            types = (
                types
                or self._template_types(code.node)
                or guards.nearest(code.node, self._enumerations.types)
            )
            user = field or self._filled_table(code.node) or references.owner(code)
            self._steps[code] = (operators, types, user)
        return self._steps[code]

    def _dispatch(self, operators: Iterable[str], types: Types) -> Dispatch:
        members = [member for name in operators for member in self._enumerations.families.get(name, [name])]
        uses = {Use(member, tensor_type) for member in members for tensor_type in types or [None]}
        return Dispatch(frozenset(uses), types)

    def _guarding_operators(self, node: Node) -> frozenset[str]:
        """Return the operators of the nearest labels, or those that stand out in the nearest condition."""
        operators = guards.nearest(node, self._enumerations.operators)
        cases = (outer for outer in ancestors(node) if outer.type == "case_statement")
        if any(guards.labels(case, self._enumerations.operators) == operators for case in cases):
            return operators
        operators = operators.difference(_FAMILIES)
        return operators - _FUSED_WITH_OTHERS or operators

    def _constructed_operators(self, code: Code) -> frozenset[str]:
        """Return the operator of a function that makes a node of the graph, as by `result->op = GGML_OP_ROPE`."""
        function = enclosing(code.node, "function_definition")
        body = function.child_by_field_name("body") if function is not None else None
        if body is None or not code.file.endswith("/ggml.c"):
            return frozenset()
        for statement in body.named_children:
            if statement.type == "expression_statement" and text_of(statement).startswith(b"result->op"):
                return guards.named_in(statement, self._enumerations.operators)
        return frozenset()

    def _table_entry(self, node: Node) -> tuple[Types, Symbol | None]:
        """Return the type and the field of code in a table of traits: `[GGML_TYPE_Q4_0] = {.vec_dot = code}`."""
        field = None
        for outer in ancestors(node):
            designator = outer.child_by_field_name("designator") if outer.type == "initializer_pair" else None
            if designator is not None and designator.type == "field_designator":
                field = Symbol(text_of(designator.named_children[0]), Kind.FIELD)
            elif designator is not None and b"GGML_TYPE_" in text_of(designator):
                if field is not None and text_of(designator.named_children[0]) in _ACTIVATION_TYPES:
                    field = Symbol(b"vec_dot", Kind.FIELD)
                return guards.named_in(designator, self._enumerations.types), field
        return frozenset(), None

    def _template_types(self, node: Node) -> Types:
        """Return the types among the template arguments of the call, or of the specialization, that holds a node."""
        for outer in ancestors(node):
            template: Node | None = outer
            if outer.type == "function_definition":
                template = syntax.declarators(outer)[-1]
            elif outer.type == "struct_specifier":
                template = outer.child_by_field_name("name")
            if template is None or template.type not in ("template_function", "template_type"):
                continue
            # In `gemv<block_q4_0, 8, 8, GGML_TYPE_Q8_0>`, the block is the weights' and the other is not.
            blocks = guards.named_in(template, self._enumerations.blocks)
            if types := blocks or guards.named_in(template, self._enumerations.types):
                return types
        return frozenset()

    def _filled_table(self, node: Node) -> Symbol | None:
        """Return the global table that a statement fills, as in `table_gelu[i] = gelu(x)`."""
        assignment = enclosing(node, "assignment_expression")
        target = assignment.child_by_field_name("left") if assignment is not None else None
        if target is None or target.type != "subscript_expression":
            return None
        table = target.named_children[0]
        if (
            table.type == "identifier"
            and not _is_local(table)
            and self.source.is_global_array(text_of(table))
        ):
            return Symbol(text_of(table))
        return None


def spelled(type_name: str) -> str:
    """Return a tensor type's name as ggml prints it: q5_K for Q5_K."""
    return type_name.lower().replace("_k", "_K")


def _enumerators(header: bytes) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Yield the enumeration, the name and the written value of each constant of a header."""
    for node in descendants(conditionals.parse_source(header)):
        if node.type == "enumerator" and (enumeration := enclosing(node, "enum_specifier")):
            parts = (
                enumeration.child_by_field_name("name"),
                *map(node.child_by_field_name, ("name", "value")),
            )
            enumeration_name, name, value = (text_of(part) if part else b"" for part in parts)
            yield enumeration_name, name, value


def _is_local(name: Node) -> bool:
    """Return whether the function around a name has a parameter or a variable of that name."""
    function = enclosing(name, "function_definition")
    if function is None:
        return False
    declarations = (node for node in descendants(function) if node.type.endswith("declaration"))
    return any(text_of(syntax.declarators(node)[-1]) == text_of(name) for node in declarations)


def _is_whole_case(name: Node, operators: guards.Constants) -> bool:
    """Return whether a call is all that an operator's label does: `case GGML_OP_X: name(...); break;`."""
    call = name.parent
    statement = call.parent if call is not None and call.type == "call_expression" else None
    if statement is None or statement.type != "expression_statement":
        return False
    block = statement.parent
    case = block.parent if block is not None and block.type == "compound_statement" else block
    if block is None or case is None or case.type != "case_statement":
        return False
    statements = [
        child for child in block.named_children if child.type.endswith(("_statement", "declaration"))
    ]
    is_alone = all(other == statement or other.type == "break_statement" for other in statements)
    return is_alone and bool(guards.labels(case, operators))


def _is_in_wrapper(node: Node) -> bool:
    """Return whether the function around a node has only one statement beside its declarations."""
    function = enclosing(node, "function_definition")
    body = function.child_by_field_name("body") if function is not None else None
    if body is None:
        return False
    statements = [child.type for child in body.named_children if child.type not in ("declaration", "comment")]
    return statements == ["expression_statement"]
