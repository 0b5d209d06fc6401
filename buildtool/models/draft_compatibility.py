"""Predicting whether llama-server can speculate with a target, a draft and the values of --spec-type.

A head is a draft that works only beside its target: an MTP block, EAGLE-3, or a kind of DFlash. When a function
is given no tree, only what holds for every known tree is an error.
"""

from collections.abc import Iterator, Sequence

from buildtool.models import loader_requirements, roles, vocabulary_comparison
from buildtool.models.findings import ModelFinding
from buildtool.models.gguf_header import GgufHeader
from buildtool.models.model_loading_code import ARGUMENTS_FILE, SPECULATION_FILE, ModelLoadingCode

_SIMPLE = "draft-simple"
_MTP = "draft-mtp"
_EAGLE3 = "draft-eagle3"
_DFLASH = "draft-dflash"
# draft-dflash runs each of these heads. The others have a --spec-type of their own too.
_DFLASH_HEADS = ("dflash", "dflash2", "dspark", "lilicorr")
_DFLASH_SPEC_TYPES = tuple(f"draft-{head}" for head in _DFLASH_HEADS)
_OWN_DRAFT_HINT = "Use a draft that was made for this target."


def usual_spec_type(draft: GgufHeader) -> str:
    """Return the --spec-type that a draft is made for."""
    if draft.draft_kind in _DFLASH_HEADS:
        return _DFLASH
    if draft.draft_kind == "eagle3":
        return _EAGLE3
    if draft.draft_kind == "mtp" or draft.mtp_layers:
        return _MTP
    return _SIMPLE


def check_speculation(
    target: GgufHeader, draft: GgufHeader | None, spec_types: Sequence[str], tree: ModelLoadingCode | None
) -> list[ModelFinding]:
    """Return what the server will make of a target and its draft, under these values of --spec-type."""
    role_errors = roles.check_as_target(target)
    if draft and not role_errors:
        role_errors = roles.check_as_model(draft)
    if role_errors:
        return role_errors

    if draft and not spec_types:
        findings = list(_check_without_spec_type(target, draft, tree))
    else:
        findings = list(_check_spec_types(target, draft, spec_types, tree))
    if draft is None or any(finding.level != "warning" for finding in findings):
        return findings
    if not findings:
        findings.append(ModelFinding("ok", f"{draft.path.name} fits {target.path.name}."))
    return [*findings, ModelFinding("unknown", "How many of the drafted tokens are accepted.")]


def check_with_usual_spec_type(
    target: GgufHeader, draft: GgufHeader, tree: ModelLoadingCode | None
) -> list[ModelFinding]:
    """Return what the server will make of a target and a draft, under the --spec-type that suits the draft.

    A whole model is taken as an ordinary draft, even if it has an MTP block.
    """
    if _translates_vocabularies(tree):
        return check_speculation(target, draft, (), tree)
    spec_type = usual_spec_type(draft) if draft.draft_kind else _SIMPLE
    return check_speculation(target, draft, (spec_type,), tree)


def max_draft_length(draft: GgufHeader) -> int | None:
    """Return the limit that a draft's block size puts on --spec-draft-n-max, or None if it has no such limit."""
    block_size = draft.architecture_number("block_size")
    if draft.draft_kind not in _DFLASH_HEADS or not block_size:
        return None
    if draft.draft_kind == "dspark" and draft.architecture_value("sample_from_anchor") is not False:
        return block_size
    return block_size - 1


def _speculation_code_has(tree: ModelLoadingCode | None, text: str) -> bool:
    """Return whether there is a tree, and its common/speculative.cpp holds this text."""
    return tree is not None and text in tree.file_text(SPECULATION_FILE)


def _translates_vocabularies(tree: ModelLoadingCode | None) -> bool:
    """Return whether the tree passes text between two vocabularies, as trees did before --spec-type had drafts."""
    if tree is None or '"--spec-replace"' not in tree.file_text(ARGUMENTS_FILE):
        return False
    return not _speculation_code_has(tree, f'"{_SIMPLE}"')


def _check_without_spec_type(
    target: GgufHeader, draft: GgufHeader, tree: ModelLoadingCode | None
) -> Iterator[ModelFinding]:
    """Yield the findings for a draft that is given without --spec-type.

    Older servers use any draft that they are given. Newer ones infer the type, but only that of a head.
    """
    infers_spec_type = _speculation_code_has(tree, "types_from_gguf")
    if draft.draft_kind:
        yield from _check_spec_type(target, draft, usual_spec_type(draft), tree)
    elif draft.mtp_layers and (tree is None or infers_spec_type):
        yield from _check_spec_type(target, draft, _MTP, tree)
    elif _translates_vocabularies(tree):
        for reason in vocabulary_comparison.find_differences(target, draft):
            yield ModelFinding("warning", f"{reason} This tree translates between the two, which is slower.")
    else:
        for reason in vocabulary_comparison.find_differences(target, draft):
            yield ModelFinding(
                "error" if tree else "warning", reason, _OWN_DRAFT_HINT, id="draft-vocabulary-differs"
            )
        if infers_spec_type:
            yield ModelFinding(
                "warning", f"This tree uses {draft.path.name} only under --spec-type {_SIMPLE}."
            )


def _check_spec_types(
    target: GgufHeader, draft: GgufHeader | None, spec_types: Sequence[str], tree: ModelLoadingCode | None
) -> Iterator[ModelFinding]:
    """Yield the findings for the list of --spec-type as a whole, and for each of its values."""
    if tree:
        yield from _check_tree_takes_spec_types(draft, spec_types, tree)
    for spec_type in spec_types:
        if spec_type == _MTP:
            yield from _check_spec_type(target, draft or target, spec_type, tree)
        elif spec_type not in (_SIMPLE, _EAGLE3, *_DFLASH_SPEC_TYPES):
            if draft and not spec_type.startswith("ngram"):
                yield ModelFinding("unknown", f"What --spec-type {spec_type} asks of a draft.")
        elif draft:
            yield from _check_spec_type(target, draft, spec_type, tree)
        else:
            yield ModelFinding("warning", f"--spec-type {spec_type} drafts nothing without a draft model.")
    if draft and all(spec_type.startswith("ngram") for spec_type in spec_types):
        yield ModelFinding("warning", f"{draft.path.name} is loaded, but no kind of --spec-type uses it.")


def _check_tree_takes_spec_types(
    draft: GgufHeader | None, spec_types: Sequence[str], tree: ModelLoadingCode
) -> Iterator[ModelFinding]:
    """Yield an error for each value that the tree doesn't have, and for values that it won't combine."""
    if _speculation_code_has(tree, "unknown speculative type"):
        for spec_type in spec_types:
            quoted = f'"{spec_type}"'
            if not _speculation_code_has(tree, quoted) and quoted not in tree.file_text(ARGUMENTS_FILE):
                remedy = f"Use {usual_spec_type(draft)}" if draft else "Check its spelling"
                yield ModelFinding(
                    "error",
                    f"The tree has no --spec-type {spec_type}.",
                    f"{remedy}, or pin a tree that has it.",
                    id="spec-type-unknown",
                )
    dflash_types = [spec_type for spec_type in spec_types if spec_type in _DFLASH_SPEC_TYPES]
    if len(dflash_types) > 1 and _speculation_code_has(tree, "cannot be combined"):
        yield ModelFinding(
            "error",
            f"--spec-type can't have both {dflash_types[0]} and {dflash_types[1]}.",
            f"Use {_DFLASH}.",
            id="spec-types-conflict",
        )


def _check_spec_type(
    target: GgufHeader, draft: GgufHeader, spec_type: str, tree: ModelLoadingCode | None
) -> Iterator[ModelFinding]:
    """Yield the findings for a target and a draft under one value of --spec-type."""
    description = f"a draft of the kind {draft.draft_kind}" if draft.draft_kind else "an ordinary model"
    mismatch = f"--spec-type {spec_type} is not for {draft.path.name}, which is {description}."
    hint = f"Use --spec-type {usual_spec_type(draft)}."
    if spec_type == _MTP:
        yield from _check_mtp(target, draft)
    elif not _can_run_draft(spec_type, draft, tree):
        yield ModelFinding("error", mismatch, hint, id="spec-type-wrong-for-draft")
    elif spec_type == _SIMPLE:
        for reason in vocabulary_comparison.find_differences(target, draft):
            yield ModelFinding("error", reason, _OWN_DRAFT_HINT, id="draft-vocabulary-differs")
        if draft.draft_kind:
            # A head runs as an ordinary draft, but sees nothing of the target.
            yield ModelFinding("warning", f"{mismatch} {hint}")
    else:
        yield from _check_hidden_state_head(target, draft, tree)


def _can_run_draft(spec_type: str, draft: GgufHeader, tree: ModelLoadingCode | None) -> bool:
    """Return whether the server runs this kind of draft at all under a --spec-type other than draft-mtp."""
    if spec_type == _SIMPLE:
        return draft.draft_kind != "mtp"
    if spec_type == _EAGLE3:
        return draft.draft_kind == "eagle3"
    if spec_type != _DFLASH and _speculation_code_has(tree, "does not match the draft model"):
        return spec_type == f"draft-{draft.draft_kind}"
    return draft.draft_kind in _DFLASH_HEADS


def _check_mtp(target: GgufHeader, draft: GgufHeader) -> Iterator[ModelFinding]:
    """Yield the findings under draft-mtp. `draft` is the target itself if the profile has no draft.

    The server takes the MTP block from the draft if there is one, even when the target has its own.
    """
    if not draft.mtp_layers:
        hint = "Use a GGUF that was converted with its MTP layers, or another --spec-type."
        if draft is not target and target.mtp_layers:
            hint = "With a draft, the server looks for them only there. Leave out the draft, or draft-mtp."
        message = f"--spec-type {_MTP} needs at least 1 MTP layer, and {draft.path.name} has 0."
        yield ModelFinding("error", message, hint, id="mtp-layers-missing")
        return
    target_size = _output_hidden_size(target)
    draft_size = _output_hidden_size(draft)
    if target_size and draft_size and target_size != draft_size:
        yield _size_mismatch("hidden size", target_size, draft_size)
    yield from _check_head_vocabulary(target, draft)


def _output_hidden_size(model: GgufHeader) -> int | None:
    return model.architecture_number("embedding_length_out") or model.architecture_number("embedding_length")


def _check_hidden_state_head(
    target: GgufHeader, draft: GgufHeader, tree: ModelLoadingCode | None
) -> Iterator[ModelFinding]:
    """Yield the findings for an EAGLE-3 or DFlash head, which reads the hidden states of its target's layers."""
    if tree and loader_requirements.withholds_hidden_states(tree, target.architecture):
        yield ModelFinding(
            "error",
            f"{draft.path.name} reads its target's hidden states, and in this tree '{target.architecture}' gives none.",
            "Pin the source that the draft's publisher names.",
            id="target-gives-no-hidden-states",
        )
    target_size = target.architecture_number("embedding_length")
    draft_size = draft.architecture_number("target_hidden_size") or draft.architecture_number(
        "embedding_length"
    )
    if target_size and draft_size and target_size != draft_size:
        mismatch = _size_mismatch("hidden size", target_size, draft_size)
        yield _soften_for_old_tree(mismatch, tree) if draft.draft_kind == "eagle3" else mismatch
    yield from _check_target_layers(target, draft)
    for finding in _check_head_vocabulary(target, draft):
        yield _soften_for_old_tree(finding, tree)


def _check_target_layers(target: GgufHeader, draft: GgufHeader) -> Iterator[ModelFinding]:
    """Yield a finding if a head reads a layer that its target lacks, or may not offer."""
    layers_read = draft.architecture_value("target_layers")
    if not isinstance(layers_read, list):
        return
    layer_count = target.trunk_layers
    missing_layers = [layer for layer in layers_read if not 0 <= layer <= layer_count]
    if layer_count and missing_layers:
        message = f"The draft reads the target's layer {missing_layers[0]}, and the target has {layer_count} layers."
        yield ModelFinding("error", message, _OWN_DRAFT_HINT, id="draft-reads-missing-layer")
    elif layer_count in layers_read and draft.draft_kind in _DFLASH_HEADS:
        yield ModelFinding(
            "unknown", "Whether the target gives the output of its last layer, which the draft reads."
        )


def _soften_for_old_tree(finding: ModelFinding, tree: ModelLoadingCode | None) -> ModelFinding:
    """Turn an error into a warning for a tree from before llama_process.

    Such a tree goes on serving with a head whose batches don't fit.
    """
    if finding.level != "error" or not tree:
        return finding
    if not tree.file_text(SPECULATION_FILE) or _speculation_code_has(tree, "llama_process("):
        return finding
    return ModelFinding(
        "warning", f"{finding.message} This tree may load it, and it will draft nothing of use."
    )


def _check_head_vocabulary(target: GgufHeader, draft: GgufHeader) -> Iterator[ModelFinding]:
    """Yield a finding if a head's vocabulary is not its target's.

    The server doesn't compare the two. It aborts at a token that either of them lacks.
    """
    target_size = len(target.tokens)
    draft_size = len(draft.tokens)
    if (
        target_size
        and draft_size
        and abs(target_size - draft_size) > vocabulary_comparison.MAX_SIZE_DIFFERENCE
    ):
        mismatch = _size_mismatch("vocabulary size", target_size, draft_size)
        if (
            vocabulary_comparison.count_text_tokens_from(target, draft_size)
            > vocabulary_comparison.MAX_SIZE_DIFFERENCE
        ):
            yield mismatch
        else:
            yield ModelFinding(
                "warning", f"{mismatch.message} The server stops at a token that either lacks."
            )
    elif difference := vocabulary_comparison.describe_first_different_token(target, draft):
        yield ModelFinding("warning", f"{difference} {_OWN_DRAFT_HINT}")


def _size_mismatch(what: str, target_size: int, draft_size: int) -> ModelFinding:
    message = f"The draft's {what} is {draft_size}, and the target's is {target_size}."
    return ModelFinding("error", message, _OWN_DRAFT_HINT, id="draft-size-differs")
