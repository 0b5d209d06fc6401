"""Predicting whether a source tree can load a model, from its architecture, types, tokenizer and tensors."""

import math
import re
from collections.abc import Iterator, Sequence

from buildtool.models import ggml_types, loader_requirements, roles
from buildtool.models.findings import ModelFinding
from buildtool.models.gguf_header import GgufHeader
from buildtool.models.model_loading_code import (
    GGUF_READER_FILE,
    NAME_TABLES_FILE,
    VOCABULARY_FILE,
    ModelLoadingCode,
)

_DFLASH2_TENSOR = re.compile(
    r"selector_(predecessor|successor|hidden)\b|blk\.\d+\.(attn|ffn)_conv_(base|proj)\b"
)
_OTHER_SOURCE_HINT = (
    "The tree is too old for it, or the file was made for a fork. Pin the source that its publisher names."
)
_CONVERT_AGAIN_HINT = (
    "Convert the model again with this tree's script, or pin the source that its publisher names."
)
_MAX_NAMES_IN_MESSAGE = 50
_MAX_LAYERS_CHECKED = 4096
_MAX_WORDS_SEARCHED = 200


def check_loadable(model: GgufHeader, tree: ModelLoadingCode | None) -> list[ModelFinding]:
    """Return what stops a target or a draft from loading, or else what is left for a load to tell."""
    if roles.find_role(model) not in (roles.MODEL, roles.DRAFT):
        return []
    findings = list(_check_stripped_mtp(model))
    if tree:
        findings += _check_against_tree(tree, model)
    return findings


def explain_tensor_count_mismatch(
    model: GgufHeader, claimed_count: int, unclaimed: Sequence[str]
) -> ModelFinding:
    """Return llama.cpp's error "wrong number of tensors", with the unclaimed names and their likely cause."""
    counts = f"holds {len(model.tensors)}, and this tree's loader claims {claimed_count}"
    message = f"Wrong number of tensors: {model.path.name} {counts}."
    if unclaimed:
        message += f" The {len(unclaimed)} unclaimed: {', '.join(unclaimed)}"
    hint = f"The file has tensors that this tree doesn't know. {_OTHER_SOURCE_HINT}"
    if model.draft_kind == "dflash2" and all(map(_DFLASH2_TENSOR.match, unclaimed)):
        hint = (
            "These are DFlash2's tensors, and this tree has only DFlash 1. Upstream PR 27342 adds them "
            "(in master as b10f9ca58): pin that or a later commit."
        )
    details = {
        "tensors_in_file": len(model.tensors),
        "tensors_claimed": claimed_count,
        "unclaimed": list(unclaimed),
    }
    return ModelFinding("error", message, hint, {"tensor_mismatch": details}, id="tensor-count-mismatch")


def _check_stripped_mtp(model: GgufHeader) -> Iterator[ModelFinding]:
    if model.architecture_number("nextn_predict_layers") and not model.mtp_layers:
        yield ModelFinding(
            "unknown",
            f"Whether the loader takes {model.path.name}, which declares an MTP block but lacks its tensors.",
        )


def _check_against_tree(tree: ModelLoadingCode, model: GgufHeader) -> list[ModelFinding]:
    """Return the findings of the first stage that has any: the basics, and then the tensors and keys."""
    name = model.path.name
    if not tree.architectures or not tree.types:
        return [
            ModelFinding("unknown", f"Whether the tree knows {name}: it is not laid out as llama.cpp is.")
        ]
    findings = [*_check_architecture(tree, model), *_check_types(tree, model), *_check_tokenizer(tree, model)]
    if findings:
        return findings
    findings = [*_check_tensor_names(tree, model), *_check_loader_requirements(tree, model)]
    if findings:
        return findings
    return [
        ModelFinding("ok", f"The tree knows the architecture, the types and every tensor name of {name}."),
        ModelFinding(
            "unknown",
            f"Whether the loader for '{model.architecture}' claims each tensor of {name}, in its shape.",
        ),
    ]


def _check_architecture(tree: ModelLoadingCode, model: GgufHeader) -> Iterator[ModelFinding]:
    if model.architecture not in tree.architectures:
        hint = _OTHER_SOURCE_HINT
        if model.architecture == "dflash-draft":
            hint = f"Only forks use that name; upstream's is 'dflash'. {hint}"
        message = f"The tree doesn't know the architecture '{model.architecture}' of {model.path.name}."
        yield ModelFinding("error", message, hint, id="architecture-unknown")


def _check_types(tree: ModelLoadingCode, model: GgufHeader) -> Iterator[ModelFinding]:
    for type_id in sorted({tensor.type_id for tensor in model.tensors}):
        if type_id not in tree.types:
            upstream_name = (
                f" ({ggml_types.name_of(type_id)} upstream)" if type_id in ggml_types.BY_ID else ""
            )
            message = f"The tree has no tensor type {type_id}{upstream_name}, which {model.path.name} uses."
            yield ModelFinding("error", message, _OTHER_SOURCE_HINT, id="tensor-type-unknown")
        elif finding := _check_type_layout(tree, model, type_id):
            yield finding


def _check_type_layout(tree: ModelLoadingCode, model: GgufHeader, type_id: int) -> ModelFinding | None:
    """Return an error if a tensor of this type doesn't take the bytes that the tree expects.

    That happens when a fork has blocks of another layout under the same number.
    """
    tree_type = tree.types[type_id]
    if not (tree_type.block and tree_type.size and "has offset" in tree.file_text(GGUF_READER_FILE)):
        return None
    for tensor in model.tensors:
        if tensor.type_id != type_id or not tensor.shape:
            continue
        size = math.prod(tensor.shape) // tree_type.block * tree_type.size
        padding = -size % model.alignment
        if tensor.shape[0] % tree_type.block:
            problem = f"rows of {tensor.shape[0]} weights"
        elif tensor.is_last and tensor.room < size:
            problem = f"{tensor.room:,} bytes before the file ends, not {size:,}"
        elif not tensor.is_last and tensor.room != size + padding:
            problem = f"{tensor.room:,} bytes, not {size:,}"
        else:
            continue
        return ModelFinding(
            "error",
            f"In this tree type {type_id} is {tree_type.name}, with {tree_type.block} weights "
            f"in {tree_type.size} bytes, but {tensor.name} of {model.path.name} has {problem}.",
            "The file is damaged, or was made for a fork in which that type has another layout. "
            "Download it again, or pin the source that its publisher names.",
            id="tensor-type-layout-differs",
        )
    return None


def _check_tokenizer(tree: ModelLoadingCode, model: GgufHeader) -> Iterator[ModelFinding]:
    source = tree.file_text(VOCABULARY_FILE)
    if "unknown tokenizer:" not in source:
        return
    name = model.path.name
    tokenizer = model.metadata.get("tokenizer.ggml.model")
    pre_tokenizer = model.metadata.get("tokenizer.ggml.pre")
    if tokenizer is None:
        hint = "Convert the model with llama.cpp's own script."
        yield ModelFinding("error", f"{name} has no tokenizer.", hint, id="tokenizer-missing")
    elif f'"{tokenizer}"' not in source:
        message = f"The tree doesn't know the tokenizer '{tokenizer}' of {name}."
        yield ModelFinding("error", message, _OTHER_SOURCE_HINT, id="tokenizer-unknown")
    elif (
        tokenizer == "gpt2"
        and pre_tokenizer
        and f'"{pre_tokenizer}"' not in source
        and "unknown pre-tokenizer type" in source
    ):
        message = f"The tree doesn't know the pre-tokenizer '{pre_tokenizer}' of {name}."
        yield ModelFinding("error", message, _OTHER_SOURCE_HINT, id="pre-tokenizer-unknown")


def _generalize_name(tensor_name: str) -> str:
    """Return a tensor's name with %d in place of each number, as the tree's table has it."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "%d", tensor_name)


def _possible_stems(tensor_name: str) -> list[str]:
    """Return the names that a tensor may have in the tree's table, which leaves off up to two suffixes."""
    general_name = _generalize_name(tensor_name)
    return [general_name.rsplit(".", suffix_count)[0] for suffix_count in range(3)]


def _may_be_claimed(tree: ModelLoadingCode, tensor_names: Sequence[str]) -> bool:
    """Return whether a loader might accept these tensors, although its table doesn't name them.

    A loader can put a name together itself, skip a whole family of tensors, or take only part of a file.
    """
    first_words = {_generalize_name(name).removeprefix("blk.%d.").partition(".")[0] for name in tensor_names}
    word_patterns = [
        re.sub(r"[^A-Za-z0-9_]", ".", word) for word in sorted(first_words)[:_MAX_WORDS_SEARCHED]
    ]
    word_in_string = f'"[^"]*({"|".join(word_patterns)})[."]'
    partial_load = r"[.>]done_getting_tensors\([^)]"
    return bool(tree.git.grep(tree.hash, f"{word_in_string}|{partial_load}", "src", f":!{NAME_TABLES_FILE}"))


def _check_tensor_names(tree: ModelLoadingCode, model: GgufHeader) -> list[ModelFinding]:
    """Return a finding if the model has tensors that the tree's table doesn't name."""
    names_in_table = set(re.findall(r'"([\w.%-]+)"', tree.file_text(NAME_TABLES_FILE) + tree.tensor_table))
    unlisted = [
        tensor.name for tensor in model.tensors if names_in_table.isdisjoint(_possible_stems(tensor.name))
    ]
    if not unlisted:
        return []
    if _may_be_claimed(tree, unlisted):
        message = f"Whether the loader claims these, which are not in its table: {_list_names(unlisted)}."
        return [ModelFinding("unknown", message)]
    return [explain_tensor_count_mismatch(model, len(model.tensors) - len(unlisted), unlisted)]


def _check_loader_requirements(tree: ModelLoadingCode, model: GgufHeader) -> Iterator[ModelFinding]:
    """Yield an error for what the architecture's loader misses in the model, and for what it doesn't know."""
    requirements = loader_requirements.read_requirements(tree, model.architecture)
    if requirements is None:
        return
    name = model.path.name
    loader_name = f"this tree's loader for '{model.architecture}'"
    shapes = {tensor.name: tensor.shape for tensor in model.tensors}

    missing = _find_missing_keys_and_tensors(model, requirements)
    if missing:
        message = f"{name} lacks what {loader_name} requires: {_list_names(missing)}."
        yield ModelFinding("error", message, _CONVERT_AGAIN_HINT, id="model-incomplete")

    token_count = len(model.tokens)
    for table in requirements.token_tables:
        shape = shapes.get(table, ())
        if token_count and len(shape) > 1 and shape[-1] != token_count:
            message = f"{name} has {token_count} tokens, but {shape[-1]} rows in {table}."
            hint = f"Its tokenizer does not belong to its weights. {_CONVERT_AGAIN_HINT}"
            yield ModelFinding("error", message, hint, id="token-table-size-differs")

    foreign_tensors = []
    for tensor_name in shapes:
        stem = re.sub(r"\.(weight|bias)$", "", _generalize_name(tensor_name))
        if stem in requirements.foreign_stems:
            foreign_tensors.append(tensor_name)
    if foreign_tensors:
        what = (
            "an MTP block" if any(".nextn." in tensor_name for tensor_name in foreign_tensors) else "tensors"
        )
        message = f"{name} has {what} that {loader_name} doesn't know: {_list_names(foreign_tensors)}."
        yield ModelFinding("error", message, _OTHER_SOURCE_HINT, id="tensors-of-other-architecture")


def _find_missing_keys_and_tensors(
    model: GgufHeader, requirements: loader_requirements.LoaderRequirements
) -> list[str]:
    required_keys = [key.replace("%s", model.architecture) for key in requirements.keys]
    required_tensors = []
    for layer in range(min(model.trunk_layers, _MAX_LAYERS_CHECKED)):
        required_tensors += [name.replace("%d", str(layer)) for name in requirements.tensors]
    tensor_names = {tensor.name for tensor in model.tensors}
    missing_keys = [key for key in required_keys if key not in model.metadata]
    missing_tensors = [name for name in dict.fromkeys(required_tensors) if name not in tensor_names]
    return missing_keys + missing_tensors


def _list_names(names: Sequence[str]) -> str:
    """Join names for a message. Of a very long list, the rest is only counted."""
    listing = ", ".join(names[:_MAX_NAMES_IN_MESSAGE])
    if len(names) > _MAX_NAMES_IN_MESSAGE:
        listing += f" and {len(names) - _MAX_NAMES_IN_MESSAGE} more"
    return listing
