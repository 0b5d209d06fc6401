"""Follows references upward from code in a back end, to the operators and tensor types that lead to the code."""

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tree_sitter import Node

from buildtool.changes import guards, references, syntax
from buildtool.changes.change_set import Kernel
from buildtool.changes.enumerations import OPERATOR_FAMILIES, GgmlEnumerations
from buildtool.changes.references import SourceIndex, SourceNode, Symbol, SymbolKind
from buildtool.changes.syntax import ancestors, descendants, enclosing, text_of

# Code that more operators lead to is shared plumbing, which the models exercise.
_MOST_OPERATORS = 12
# A fused kernel's test cases hold all of its operators, so these common ones need not be named beside another.
_FUSED_WITH_OTHERS = frozenset(["ADD", "MUL", "SCALE"])
# These two exist only as the second operand of other types' dot products.
_ACTIVATION_TYPES = (b"GGML_TYPE_Q8_1", b"GGML_TYPE_Q8_K")
# These match the template arguments of a kernel as c++filt prints them.
_TYPE_ARGUMENT = re.compile(rb"\(ggml_type\)(\d+)")
_FUNCTION_ARGUMENT = re.compile(rb"&\(?(?:\w+::)*(\w+)")

TensorTypes = frozenset[str]
"""The tensor types to which a path through the code is limited. It is empty if any type can take that path."""


@dataclass(frozen=True)
class OperatorUse:
    """An operator that leads to some code, for one tensor type or, with None, for all."""

    operator: str
    tensor_type: str | None = None


@dataclass(frozen=True)
class Dispatch:
    """What leads to some code. A type may come without an operator, as for code that only loads weights."""

    uses: frozenset[OperatorUse] = frozenset()
    types: TensorTypes = frozenset()

    def __or__(self, other: "Dispatch") -> "Dispatch":
        return Dispatch(self.uses | other.uses, self.types | other.types)


class _LocalLimits(NamedTuple):
    """The operators and types to which the definition around some code limits it."""

    operators: frozenset[str]
    types: TensorTypes
    owner: Symbol | None  # the symbol whose uses lead to the code


class BackEnd:
    """The source of one back end, in which to look up what leads to a line or a kernel."""

    def __init__(self, source: SourceIndex, enumerations: GgmlEnumerations) -> None:
        self._source = source
        self._enumerations = enumerations
        self._dispatch_cache: dict[tuple[Symbol, TensorTypes], Dispatch] = {}
        self._limits_cache: dict[SourceNode, _LocalLimits] = {}

    def dispatch_of_line(self, file: str, line: int) -> Dispatch:
        """Return the operators and types that lead to a line: those of its own labels, or else of its callers."""
        words = self._source.words_on_line(file, line)
        if not words:
            return Dispatch()
        limits = self._local_limits(words[-1])
        if limits.operators or limits.owner is None:
            return self._make_dispatch(limits.operators, limits.types)
        return self._dispatch_of_symbol(limits.owner, limits.types)

    def dispatch_of_kernel(self, kernel: Kernel) -> Dispatch:
        """Return the operators and types that launch one instance of a CUDA kernel."""
        qualified_name, _, template_arguments = kernel.name.encode().partition(b"<")
        types_by_number = self._enumerations.types_by_number
        type_numbers = _TYPE_ARGUMENT.findall(template_arguments)
        types = frozenset(types_by_number[number] for number in type_numbers if number in types_by_number)
        symbol = Symbol(qualified_name.rpartition(b":")[2])
        # The definition shows whether the kernel is static, and so has nothing to do with its namesakes.
        for definition in self._source.find_definitions(symbol):
            if definition.file == kernel.file:
                symbol = references.owning_symbol(definition) or symbol
        dispatch = self._dispatch_of_symbol(symbol, types)

        # In `unary_kernel<&(op_floor(float))>`, the function that is passed tells the instances apart.
        for function in _FUNCTION_ARGUMENT.findall(template_arguments):
            launching_operators = {use.operator for use in dispatch.uses}
            function_dispatch = self._dispatch_of_symbol(Symbol(function), types)
            shared_uses = frozenset(
                use for use in function_dispatch.uses if use.operator in launching_operators
            )
            if shared_uses:
                dispatch = Dispatch(shared_uses, function_dispatch.types)
        return dispatch

    def _dispatch_of_symbol(self, symbol: Symbol, types: TensorTypes) -> Dispatch:
        if (symbol, types) not in self._dispatch_cache:
            self._dispatch_cache[symbol, types] = self._follow_uses(symbol, types)
        return self._dispatch_cache[symbol, types]

    def _follow_uses(self, start: Symbol, start_types: TensorTypes) -> Dispatch:
        """Return what leads to a symbol, by walking to its users, and on from each until an operator is named."""
        dispatch = Dispatch(types=start_types)
        pending = deque([(start, start_types)])
        visited = set(pending)
        while pending:
            symbol, types_so_far = pending.popleft()
            users = [(alias, types_so_far) for alias in self._source.find_aliases(symbol)]
            for use in self._nearest_uses(symbol):
                limits = self._local_limits(use)
                is_for_other_types = types_so_far and limits.types and types_so_far.isdisjoint(limits.types)
                if is_for_other_types:
                    continue
                types = types_so_far if types_so_far else limits.types
                dispatch |= self._make_dispatch(limits.operators, types)
                if limits.owner is not None and not limits.operators:
                    users.append((limits.owner, types))
            if self._is_shared_plumbing(dispatch):
                return Dispatch(types=start_types)
            pending.extend(user for user in dict.fromkeys(users) if user not in visited)
            visited.update(users)
        return dispatch

    def _is_shared_plumbing(self, dispatch: Dispatch) -> bool:
        """Return whether too many operators lead to some code for all types. A family counts as one operator."""
        families = {
            self._enumerations.family_of(use.operator) for use in dispatch.uses if use.tensor_type is None
        }
        return len(families) > _MOST_OPERATORS

    def _nearest_uses(self, symbol: Symbol) -> list[SourceNode]:
        """Return a symbol's uses; for the entry point of an operator, only its `case` and its wrappers.

        So the matrix product is not put down to every operator that borrows it, such as the convolutions,
        while CPY, which only calls the code of DUP, is named with it.
        """
        uses = self._source.find_uses(symbol)
        operator_cases = [use for use in uses if _is_whole_case(use.node, self._enumerations.operators)]
        if not operator_cases:
            return uses
        wrappers = [use for use in uses if _is_in_wrapper(use.node)]
        return [*operator_cases, *wrappers]

    def _local_limits(self, code: SourceNode) -> _LocalLimits:
        if code not in self._limits_cache:
            self._limits_cache[code] = self._find_local_limits(code)
        return self._limits_cache[code]

    def _find_local_limits(self, code: SourceNode) -> _LocalLimits:
        """Return the operators and the types that the code's own definition limits it to, and what to follow."""
        operators = self._guarding_operators(code.node)
        if not operators:
            operators = self._constructed_operators(code)

        types, owner = self._traits_table_entry(code.node)
        if not types:
            types = self._template_types(code.node)
        if not types:
            types = guards.guarding_constants(code.node, self._enumerations.types)

        if owner is None:
            owner = self._filled_table(code.node)
        if owner is None:
            owner = references.owning_symbol(code)
        return _LocalLimits(operators, types, owner)

    def _make_dispatch(self, operators: Iterable[str], types: TensorTypes) -> Dispatch:
        """Return the dispatch of each of these operators for each of these types. A family gives its members."""
        tensor_types: list[str | None] = list(types) if types else [None]
        uses: set[OperatorUse] = set()
        for operator in operators:
            for member in self._enumerations.families.get(operator, [operator]):
                uses.update(OperatorUse(member, tensor_type) for tensor_type in tensor_types)
        return Dispatch(frozenset(uses), types)

    def _guarding_operators(self, node: Node) -> frozenset[str]:
        """Return the operators of the nearest labels, or those that stand out in the nearest condition."""
        operators = guards.guarding_constants(node, self._enumerations.operators)
        cases = (outer for outer in ancestors(node) if outer.type == "case_statement")
        if any(guards.constants_of_labels(case, self._enumerations.operators) == operators for case in cases):
            return operators
        operators = operators.difference(OPERATOR_FAMILIES)
        uncommon_operators = operators - _FUSED_WITH_OTHERS
        return uncommon_operators if uncommon_operators else operators

    def _constructed_operators(self, code: SourceNode) -> frozenset[str]:
        """Return the operator of a function that makes a node of the graph, as by `result->op = GGML_OP_ROPE`."""
        body = _enclosing_function_body(code.node)
        if body is None or not code.file.endswith("/ggml.c"):
            return frozenset()
        for statement in body.named_children:
            if statement.type == "expression_statement" and text_of(statement).startswith(b"result->op"):
                return guards.constants_spelled_in(statement, self._enumerations.operators)
        return frozenset()

    def _traits_table_entry(self, node: Node) -> tuple[TensorTypes, Symbol | None]:
        """Return the type and the field of code in a table of traits: `[GGML_TYPE_Q4_0] = {.vec_dot = code}`."""
        field = None
        for outer in ancestors(node):
            designator = outer.child_by_field_name("designator") if outer.type == "initializer_pair" else None
            if designator is None:
                continue
            if designator.type == "field_designator":
                field = Symbol(text_of(designator.named_children[0]), SymbolKind.FIELD)
            elif b"GGML_TYPE_" in text_of(designator):
                if field is not None and text_of(designator.named_children[0]) in _ACTIVATION_TYPES:
                    field = Symbol(b"vec_dot", SymbolKind.FIELD)
                return guards.constants_spelled_in(designator, self._enumerations.types), field
        return frozenset(), None

    def _template_types(self, node: Node) -> TensorTypes:
        """Return the types among the template arguments of the call, or of the specialization, that holds a node."""
        for outer in ancestors(node):
            template: Node | None = outer
            if outer.type == "function_definition":
                template = syntax.declared_name(outer)
            elif outer.type == "struct_specifier":
                template = outer.child_by_field_name("name")
            if template is None or template.type not in ("template_function", "template_type"):
                continue
            # In `gemv<block_q4_0, 8, 8, GGML_TYPE_Q8_0>`, only the block gives the type of the weights.
            types = guards.constants_spelled_in(template, self._enumerations.types_by_block)
            if not types:
                types = guards.constants_spelled_in(template, self._enumerations.types)
            if types:
                return types
        return frozenset()

    def _filled_table(self, node: Node) -> Symbol | None:
        """Return the global table that a statement fills, as in `table_gelu[i] = gelu(x)`."""
        assignment = enclosing(node, "assignment_expression")
        target = assignment.child_by_field_name("left") if assignment is not None else None
        if target is None or target.type != "subscript_expression":
            return None
        table = target.named_children[0]
        if table.type != "identifier" or _is_local_name(table):
            return None
        return Symbol(text_of(table)) if self._source.is_global_array(text_of(table)) else None


def _enclosing_function_body(node: Node) -> Node | None:
    function = enclosing(node, "function_definition")
    return function.child_by_field_name("body") if function is not None else None


def _is_local_name(name: Node) -> bool:
    """Return whether the function around a name has a parameter or a variable of that name."""
    function = enclosing(name, "function_definition")
    if function is None:
        return False
    declarations = (node for node in descendants(function) if node.type.endswith("declaration"))
    return any(text_of(syntax.declared_name(node)) == text_of(name) for node in declarations)


def _is_whole_case(name: Node, operators: guards.Constants) -> bool:
    """Return whether a call is all that an operator's label does: `case GGML_OP_X: name(...); break;`."""
    call = name.parent
    if call is None or call.type != "call_expression":
        return False
    statement = call.parent
    if statement is None or statement.type != "expression_statement" or statement.parent is None:
        return False
    block = statement.parent
    case = block.parent if block.type == "compound_statement" else block
    if case is None or case.type != "case_statement":
        return False
    statements = [
        child for child in block.named_children if child.type.endswith(("_statement", "declaration"))
    ]
    is_alone = all(other == statement or other.type == "break_statement" for other in statements)
    return is_alone and bool(guards.constants_of_labels(case, operators))


def _is_in_wrapper(node: Node) -> bool:
    """Return whether the function around a node has only one statement beside its declarations."""
    body = _enclosing_function_body(node)
    if body is None:
        return False
    statement_types = [
        child.type for child in body.named_children if child.type not in ("declaration", "comment")
    ]
    return statement_types == ["expression_statement"]
