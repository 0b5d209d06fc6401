"""Reads the operators and the tensor types of a tree from its ggml.h."""

from collections.abc import Iterator

from buildtool.changes import conditionals
from buildtool.changes.syntax import descendants, enclosing, field_text
from buildtool.models import fixtures

# Each of these operators stands for a family, whose members have an enumeration with this prefix.
OPERATOR_FAMILIES = {"UNARY": b"GGML_UNARY_OP_", "GLU": b"GGML_GLU_OP_"}

_OPERATOR_ENUMERATIONS = (b"ggml_op", b"ggml_unary_op", b"ggml_glu_op")
# These compute nothing. Code tests for them in order to skip a node.
_OPERATORS_WITHOUT_WORK = ("NONE", "COUNT", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
# The kernels of every type read and write F32 and F16, and no test case has weights of Q8_1 or Q8_K.
_WEIGHT_TYPES = frozenset(fixtures.EMBEDDINGS) - {"F32", "F16"}


class GgmlEnumerations:
    """The operators that compute something and the types that weights can have, by how the source spells them."""

    def __init__(self, header: bytes) -> None:
        self.operators: dict[bytes, str] = {}  # such as GGML_OP_ROPE: ROPE
        self.families: dict[str, list[str]] = {family: [] for family in OPERATOR_FAMILIES}
        self.types: dict[bytes, str] = {}  # such as GGML_TYPE_Q5_K: Q5_K
        self.types_by_number: dict[bytes, str] = {}
        for enumeration, constant, value in _read_enumerators(header):
            if enumeration in _OPERATOR_ENUMERATIONS:
                self._add_operator(constant)
            elif enumeration == b"ggml_type":
                self._add_type(constant, value)
        self.types_by_block = {f"block_{ggml_type_name(name)}".encode(): name for name in self.types.values()}

    def _add_operator(self, constant: bytes) -> None:
        name = constant.partition(b"_OP_")[2].decode()
        if name in _OPERATORS_WITHOUT_WORK:
            return
        self.operators[constant] = name
        for family, prefix in OPERATOR_FAMILIES.items():
            if constant.startswith(prefix):
                self.families[family].append(name)

    def _add_type(self, constant: bytes, number: bytes) -> None:
        name = constant.removeprefix(b"GGML_TYPE_").decode()
        if name in _WEIGHT_TYPES:
            self.types[constant] = name
            self.types_by_number[number] = name

    def family_of(self, operator: str) -> str:
        """Return the family that an operator belongs to, such as UNARY, or else the operator itself."""
        for family, members in self.families.items():
            if operator in members:
                return family
        return operator


def ggml_type_name(type_name: str) -> str:
    """Return a tensor type's name as ggml prints it: q5_K for Q5_K."""
    return type_name.lower().replace("_k", "_K")


def _read_enumerators(header: bytes) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Yield the enumeration, the name and the written value of each constant of a header."""
    for node in descendants(conditionals.parse_source(header)):
        if node.type != "enumerator":
            continue
        enumeration = enclosing(node, "enum_specifier")
        if enumeration is not None:
            yield field_text(enumeration, "name"), field_text(node, "name"), field_text(node, "value")
