"""Reading from an architecture's C++ what its loader is certain to ask of a model file.

Only statements that always run count: none under a condition, and none after a way out of its block.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

from buildtool.models.model_loading_code import NAME_TABLES_FILE, ModelLoadingCode

_CLASSES_FILE = "src/models/models.h"

# These three are matched against code from which all white space has been removed.
_REQUIRED_KEY = re.compile(r"ml\.get_key\((LLM_KV_\w+),[\w.]+(?:,true)?\);")
_REQUIRED_TENSOR = re.compile(
    r'[\w.\[\]]+=create_tensor\(tn\((LLM_TENSOR_\w+),"(\w+)"(?:,(\w+))?\),\{([^{}]*)\},0\);'
)
_LOOP_OVER_LAYERS = re.compile(r"for\((?:int|uint32_t)(\w+)=0;\1<n_layer;(?:\+\+\1|\1\+\+)\)\{")

_LEAVES_FUNCTION = re.compile(r"\b(return|goto)\b")
_LEAVES_ITERATION = re.compile(r"\b(return|goto|continue)\b")
_ASSIGNS_LAYER_COUNT = re.compile(r"\bn_layer(?:_all|_nextn)?\s*[-+*/]?=[^=]")
_ASSIGNS_VOCABULARY_SIZE = re.compile(r"\bn_vocab\s*[-+*/]?=[^=]")
_ASSIGNS_LAYER_INPUT = re.compile(r"t_layer_inp\[[^]]*\]\s*=[^=]")


@dataclass(frozen=True)
class LoaderRequirements:
    """What a model file must have, and must not have, for one architecture's loader."""

    keys: tuple[str, ...]  # in which %s is the architecture
    tensors: tuple[str, ...]  # in which %d is any layer before the MTP block
    token_tables: tuple[str, ...]  # the tensors that must have a row for each token
    foreign_stems: frozenset[str]  # of the tensors that only other architectures' loaders name


class _CreatedTensor(NamedTuple):
    """The arguments of a call to create_tensor."""

    constant: str  # such as LLM_TENSOR_ATTN_Q
    suffix: str  # such as weight
    layer_variable: str  # empty for a tensor that belongs to no layer
    shape: str


def read_requirements(tree: ModelLoadingCode, architecture: str) -> LoaderRequirements | None:
    """Return what an architecture's loader requires, or None if the tree gives the architecture no class."""
    classes = _class_hierarchy(tree, architecture)
    if not classes:
        return None
    own_files = _files_using_classes(tree, classes)
    tensor_names = dict(tree.name_table("LLM_TENSOR_"))
    body = _parse_method_body(tree, classes, "load_arch_tensors")
    counts_layers_itself = any(map(_ASSIGNS_LAYER_COUNT.search, own_files.values()))
    sizes_vocabulary_itself = _ASSIGNS_VOCABULARY_SIZE.search(_source_text(body))

    tensors = []
    token_tables = []
    for created in _find_required_tensors(body, in_layers=not counts_layers_itself):
        stem = tensor_names.get(created.constant)
        is_in_layer = bool(created.layer_variable)
        if stem is None or ("%d" in stem) != is_in_layer:
            continue
        name = f"{stem}.{created.suffix}"
        tensors.append(name)
        if created.shape.endswith(",n_vocab") and not is_in_layer and not sizes_vocabulary_itself:
            token_tables.append(name)
    return LoaderRequirements(
        keys=tuple(_find_required_keys(tree, classes)),
        tensors=tuple(tensors),
        token_tables=tuple(token_tables),
        foreign_stems=_find_foreign_stems(tree, own_files),
    )


def withholds_hidden_states(tree: ModelLoadingCode, architecture: str) -> bool:
    """Return whether an architecture's graph is sure not to offer its layers' inputs, which some drafts read."""
    classes = _class_hierarchy(tree, architecture)
    if not classes or "layer input tensor is null" not in tree.file_text("src/llama-graph.cpp"):
        return False
    code = "".join(_files_using_classes(tree, classes).values())
    for class_name in classes:
        declaration = re.search(
            rf"(?ms)^struct {class_name}\b[^;]*?\{{.*?^\}};", tree.file_text(_CLASSES_FILE)
        )
        if declaration:
            code += declaration[0]
    # An architecture may use the graph of another.
    graph_classes = re.findall(r"\b(llama_model_\w+)::graph", code)
    own_files = _files_using_classes(tree, [*classes, *graph_classes])
    return not any(map(_ASSIGNS_LAYER_INPUT.search, _reachable_code(tree, own_files)))


def _files_using_classes(tree: ModelLoadingCode, classes: list[str]) -> dict[str, str]:
    """Return the text of each file that defines or uses members of these classes, by its path."""
    member = re.compile(f"(?:{'|'.join(set(classes))})::")
    return {path: text for path, text in tree.files.items() if member.search(text)}


def _reachable_code(tree: ModelLoadingCode, own_files: dict[str, str]) -> Iterator[str]:
    """Yield the text of an architecture's own files and of those that all share, apart from the name tables."""
    for path, text in tree.files.items():
        is_shared = "::load_arch_tensors(" not in text or "llama_model_base::" in text
        if (is_shared or path in own_files) and path not in (NAME_TABLES_FILE, "src/llama-arch.h"):
            yield text


def _class_hierarchy(tree: ModelLoadingCode, architecture: str) -> list[str]:
    """Return the architecture's class, then those that it derives from, without the base class that all share."""
    if architecture not in tree.architectures:
        return []
    case_pattern = rf"case {tree.architectures[architecture]}:(?:\s*case \w+:)*\s*return new (\w+)\("
    case = re.search(case_pattern, tree.file_text("src/llama-model.cpp"))
    if not case:
        return []
    parents = dict(re.findall(r"struct (\w+)(?: final)? : public (\w+) \{", tree.file_text(_CLASSES_FILE)))
    classes = [case[1]]
    parent = parents.get(case[1])
    while parent in parents and parent not in classes:
        classes.append(parent)
        parent = parents[parent]
    return classes


def _parse_method_body(tree: ModelLoadingCode, classes: list[str], method: str) -> Node | None:
    """Return the body of the first class's method, which may be inherited. None if it is missing or unparsable."""
    for class_name in classes:
        for text in tree.files.values():
            start = text.find(f"\nvoid {class_name}::{method}(")
            if start < 0:
                continue
            end = text.find("\n}", start) + 2
            root = Parser(Language(tree_sitter_cuda.language())).parse(text[start:end].encode()).root_node
            if root.has_error or not root.children:
                return None
            return root.children[0].child_by_field_name("body")
    return None


def _statements_always_reached(
    block: Node | None, way_out: re.Pattern[str] = _LEAVES_FUNCTION
) -> Iterator[Node]:
    """Yield the statements of a block, up to the first that holds a way out of the block."""
    if not block:
        return
    for statement in block.named_children:
        if statement.type == "comment":
            continue
        # In a declaration, a `return` belongs to a lambda and leaves only that.
        if statement.type != "declaration" and way_out.search(_source_text(statement)):
            return
        yield statement


def _find_required_keys(tree: ModelLoadingCode, classes: list[str]) -> Iterator[str]:
    """Yield the metadata keys that load_arch_hparams always requires."""
    key_names = dict(tree.name_table("LLM_KV_"))
    for statement in _statements_always_reached(_parse_method_body(tree, classes, "load_arch_hparams")):
        match = _REQUIRED_KEY.fullmatch(_without_spaces(statement))
        if match and match[1] in key_names:
            yield key_names[match[1]]


def _find_required_tensors(body: Node | None, *, in_layers: bool) -> Iterator[_CreatedTensor]:
    """Yield the tensors that load_arch_tensors always requires. With `in_layers`, those of every layer count too."""
    for statement in _statements_always_reached(body):
        created = _match_required_tensor(statement)
        if created and not created.layer_variable:
            yield created
        elif in_layers:
            yield from _find_tensors_of_every_layer(statement)


def _find_tensors_of_every_layer(statement: Node) -> Iterator[_CreatedTensor]:
    """Yield the tensors that a statement always requires, if it is a loop that goes through all layers."""
    code = _without_spaces(statement)
    loop = _LOOP_OVER_LAYERS.match(code)
    if not loop or "break;" in code:
        return
    for inner in _statements_always_reached(statement.child_by_field_name("body"), _LEAVES_ITERATION):
        created = _match_required_tensor(inner)
        if created and created.layer_variable == loop[1]:
            yield created


def _match_required_tensor(statement: Node) -> _CreatedTensor | None:
    match = _REQUIRED_TENSOR.fullmatch(_without_spaces(statement))
    return _CreatedTensor(*match.groups("")) if match else None


def _find_foreign_stems(tree: ModelLoadingCode, own_files: dict[str, str]) -> frozenset[str]:
    """Return the tensor names in the table that neither these files nor any code that architectures share uses."""
    used_constants: set[str] = set()
    for text in _reachable_code(tree, own_files):
        used_constants.update(re.findall(r"LLM_TENSOR_\w+", text))
    table = tree.name_table("LLM_TENSOR_")
    used_stems = {stem for constant, stem in table if constant in used_constants}
    return frozenset(stem for _, stem in table) - used_stems


def _source_text(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def _without_spaces(statement: Node) -> str:
    return "".join(_source_text(statement).split())
