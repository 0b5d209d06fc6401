"""Reading a llama.cpp source tree's code and tables from git, with nothing compiled."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from buildtool.source.gitstore import GitStore

NAME_TABLES_FILE = "src/llama-arch.cpp"
VOCABULARY_FILE = "src/llama-vocab.cpp"
SPECULATION_FILE = "common/speculative.cpp"
ARGUMENTS_FILE = "common/arg.cpp"
GGUF_READER_FILE = "ggml/src/gguf.cpp"
ADAPTERS_FILE = "src/llama-adapter.cpp"
_TYPE_ENUM_FILE = "ggml/include/ggml.h"
_TYPE_TRAITS_FILE = "ggml/src/ggml.c"
_BLOCK_STRUCTS_FILE = "ggml/src/ggml-common.h"
_PATHS_READ = (
    "src",
    SPECULATION_FILE,
    ARGUMENTS_FILE,
    GGUF_READER_FILE,
    _TYPE_ENUM_FILE,
    _TYPE_TRAITS_FILE,
    _BLOCK_STRUCTS_FILE,
)

_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")
_C_TYPE_BYTES = {
    "int8_t": 1,
    "uint8_t": 1,
    "int16_t": 2,
    "uint16_t": 2,
    "int32_t": 4,
    "uint32_t": 4,
    "int64_t": 8,
    "ggml_half": 2,
    "ggml_half2": 4,
    "ggml_fp16_t": 2,
    "ggml_bf16_t": 2,
    "float": 4,
    "double": 8,
}
_MAX_MACRO_DEPTH = 6
_MAX_EXPRESSION_LENGTH = 4096


@dataclass(frozen=True)
class TreeTensorType:
    """A tensor type as one tree has it. A size is None if its source does not state it plainly."""

    name: str
    block: int | None  # weights in a block
    size: int | None  # bytes in a block


@dataclass(frozen=True)
class ModelLoadingCode:
    """The code with which one llama.cpp tree loads models. It is read from git when it is first needed."""

    git: GitStore
    hash: str

    @cached_property
    def files(self) -> dict[str, str]:
        """The text of each file that has a say in loading a model, by its path."""
        paths = self.git.list_files(self.hash, *_PATHS_READ)
        code_paths = [path for path in paths if path.endswith((".c", ".cpp", ".h", ".hpp", ".inc"))]
        contents = self.git.read_files(self.hash, code_paths)
        return {path: content.decode(errors="replace") for path, content in contents.items()}

    def file_text(self, path: str) -> str:
        """Return the text of one of `files`, or an empty string if the tree has no such file."""
        return self.files.get(path, "")

    def name_table(self, prefix: str) -> list[tuple[str, str]]:
        """Return each constant of llama-arch.cpp with this prefix, and the name that it has in a GGUF file."""
        return re.findall(rf'\{{\s*({prefix}\w+)\s*,\s*"([^"]+)"\s*\}}', self.file_text(NAME_TABLES_FILE))

    @cached_property
    def tensor_table(self) -> str:
        """The text of the table of tensors' names, which a fork may keep in any file."""
        matches = [re.search(r"(?s)\bLLM_TENSOR_NAMES = \{.*?\n\};", text) for text in self.files.values()]
        return "".join(match[0] for match in matches if match)

    @cached_property
    def architectures(self) -> dict[str, str]:
        """The constant of each architecture, by its name."""
        return {name: constant for constant, name in self.name_table("LLM_ARCH_")}

    @cached_property
    def types(self) -> dict[int, TreeTensorType]:
        """The tensor types by number. Forks add their own, and give some numbers another layout."""
        enum_code = _COMMENT.sub("", self.file_text(_TYPE_ENUM_FILE))
        traits_code = _COMMENT.sub("", self.file_text(_TYPE_TRAITS_FILE))
        blocks_code = _COMMENT.sub("", self.file_text(_BLOCK_STRUCTS_FILE))
        definitions = _find_definitions(f"{enum_code}\n{blocks_code}")
        enumerators = re.findall(r"(?m)^\s*GGML_TYPE_(\w+)\s*(?:=\s*(\w+)\s*)?(?:,|$)", enum_code)

        types_by_id: dict[int, TreeTensorType] = {}
        previous_id = -1
        for name, initializer in enumerators:
            type_id = _evaluate(initializer, definitions) if initializer else previous_id + 1
            if type_id is None or name == "COUNT":
                continue
            previous_id = type_id
            types_by_id.setdefault(type_id, _read_type_traits(name, traits_code, definitions))
        return types_by_id


def _read_type_traits(name: str, traits_code: str, definitions: Mapping[str, str]) -> TreeTensorType:
    """Return a tensor type with the sizes from its entry in ggml's table of type traits."""
    entry = re.search(rf"\[GGML_TYPE_{name}\]\s*=\s*\{{([^}}#]*)\}}", traits_code)
    fields = dict(re.findall(r"\.(\w+)\s*=\s*([^,]+),", entry[1] if entry else ""))
    return TreeTensorType(
        name,
        block=_evaluate(fields.get("blck_size", ""), definitions),
        size=_evaluate(fields.get("type_size", ""), definitions),
    )


def _find_definitions(code: str) -> dict[str, str]:
    """Return what each macro and each asserted sizeof stands for, if it is stated in one way only."""
    values_by_term = {f"sizeof({name})": {str(size)} for name, size in _C_TYPE_BYTES.items()}
    macros = re.findall(r"(?m)^\s*#\s*define\s+(\w+)[ \t]+(.+)", code)
    asserted_sizes = re.findall(r"static_assert\((sizeof\(\w+\))\s*==\s*([^,]+),", code)
    for term, value in macros + asserted_sizes:
        values_by_term.setdefault(term, set()).add(value.strip())
    return {term: values.pop() for term, values in values_by_term.items() if len(values) == 1}


def _evaluate(expression: str, definitions: Mapping[str, str]) -> int | None:
    """Return the value of a C expression after expanding its macros, or None unless it is integer arithmetic."""

    def expand(term: re.Match[str]) -> str:
        return definitions.get(term[0], term[0])

    for _ in range(_MAX_MACRO_DEPTH):
        expression = re.sub(r"sizeof\(\w+\)|\w+", expand, expression[:_MAX_EXPRESSION_LENGTH])
    try:
        return _evaluate_node(ast.parse(" ".join(expression.split()), mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError):
        return None


def _evaluate_node(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.BinOp(left, ast.Add(), right):
            return _evaluate_node(left) + _evaluate_node(right)
        case ast.BinOp(left, ast.Sub(), right):
            return _evaluate_node(left) - _evaluate_node(right)
        case ast.BinOp(left, ast.Mult(), right):
            return _evaluate_node(left) * _evaluate_node(right)
        case ast.BinOp(left, ast.Div(), right):
            return _evaluate_node(left) // _evaluate_node(right)
    raise ValueError("not arithmetic")
