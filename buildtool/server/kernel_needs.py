"""Works out which CUDA kernels a profile calls, from its GGUF headers and its flags."""

import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from buildtool.builder.kernels import selection
from buildtool.builder.kernels.selection import ANY, GENERAL, PLAIN, KernelSelection
from buildtool.errors import SmokeError
from buildtool.models import ggml_types, gguf_header
from buildtool.models.gguf_header import GgufHeader
from buildtool.server.profile import ServerProfile

_TARGET_CACHE_FLAGS = ("--cache-type-k", "--cache-type-v")
_DRAFT_CACHE_FLAGS = ("--spec-draft-type-k", "--spec-draft-type-v")
# These patterns in the names of tensors mark the rarer kinds of layer. A delta net has other tensors that
# begin with ssm_, and needs no scan.
_TENSOR_PATTERNS_BY_LAYER = {"indexer": "index", "rwkv": "time_mix", "ssm": r"ssm_d\b"}
_FLOAT_TYPES = ("F32", "F16", "BF16", "F8_E4M3")
_INTEGER_TYPES = ("I8", "I16", "I32", "I64")
_PLAIN_ARCHITECTURES = ("qwen3", "qwen3moe", "qwen35", "qwen35moe", "dflash")
_ALL_ATTENTION_KERNELS = KernelSelection(attention=frozenset({(ANY, ANY)}), graphs=frozenset({GENERAL}))


def find_needed_kernels(
    profile: ServerProfile, variants: Iterable[Mapping[str, str]] = ()
) -> KernelSelection:
    """Return the kernels that a profile calls, as it is and under each of these sets of variables."""
    variants = list(variants)
    # Activations are multiplied with each other too.
    needed = _matrix_kernels("F32")
    for routed_profile in profile.routed_profiles:
        needed |= find_needed_kernels(routed_profile, variants)
    for model in profile.models:
        if model is profile.projector:
            needed |= _kernels_for_adapter_or_projector(model.header)
            continue
        graph = PLAIN if model.header.architecture in _PLAIN_ARCHITECTURES else GENERAL
        needed |= _kernels_for_weights(model.header)
        needed |= _kernels_for_attention(model.header)
        needed |= KernelSelection(graphs=frozenset({graph}))
    if profile.answer_kind != "generation":
        # Pooling and classifiers are not part of a plain graph. Without a cache, attention converts K and V to F16.
        needed |= _matrix_kernels("F16") | KernelSelection(
            graphs=frozenset({GENERAL}), kv=frozenset({("F16", "F16")})
        )
    for path in profile.other_files:
        if gguf_header.is_gguf(path):
            needed |= _kernels_for_adapter_or_projector(gguf_header.read_header(path))
    for variant in ({}, *variants):
        needed |= _kernels_for_caches(profile, variant, has_indexer="indexer" in needed.layers)
    return needed


def require_kernels(binary: Path, profile: ServerProfile, variant: Mapping[str, str]) -> None:
    """Raise `SmokeError` if the binary was built without a kernel that the profile calls."""
    compiled_kernels = selection.read_selection_of(binary)
    if compiled_kernels is None or profile.cpu_only:
        return
    missing = compiled_kernels.describe_missing(find_needed_kernels(profile, [variant]))
    if missing:
        raise SmokeError(
            f"This build has only the CUDA kernels for its recipe's models. It lacks: {'; '.join(missing)}.",
            "Add these models and flags to the recipe's profiles and build again, or build with --kernels all.",
            id="build-lacks-kernels",
        )


def _matrix_kernels(*type_names: str) -> KernelSelection:
    """Return the kernels that multiply matrices of these types. A name that is not a type is skipped."""
    return KernelSelection(
        types=frozenset(ggml_types.BY_NAME[name].id for name in type_names if name in ggml_types.BY_NAME)
    )


def _kernels_for_adapter_or_projector(model: GgufHeader) -> KernelSelection:
    """Return the kernels for a LoRA adapter or a multimodal projector."""
    needed = _kernels_for_weights(model)
    # A projector's header doesn't describe its graph.
    if model.architecture == "clip":
        needed |= (
            _ALL_ATTENTION_KERNELS | _matrix_kernels("F16") | KernelSelection(layers=frozenset({"media"}))
        )
    return needed


def _kernels_for_weights(model: GgufHeader) -> KernelSelection:
    """Return the kernels that the types and the names of a model's tensors call for."""
    tensor_names = " ".join(tensor.name for tensor in model.tensors)
    layers = {
        layer for layer, pattern in _TENSOR_PATTERNS_BY_LAYER.items() if re.search(pattern, tensor_names)
    }
    multiplied_types = set()
    graphs = set()
    for tensor in model.tensors:
        type_name = ggml_types.name_of(tensor.type_id)
        # A vector can be multiplied too, as a shared expert's gate is. A table of integers is only looked up.
        if len(tensor.shape) > 1 or type_name not in _INTEGER_TYPES:
            multiplied_types.add(tensor.type_id)
        if "_exps.weight" in tensor.name and type_name in _FLOAT_TYPES:
            graphs.add(GENERAL)
    return KernelSelection(
        types=frozenset(multiplied_types), layers=frozenset(layers), graphs=frozenset(graphs)
    )


def _kernels_for_attention(model: GgufHeader) -> KernelSelection:
    """Return the attention kernels for a model's head sizes and GQA ratios, or all if its header doesn't say."""
    head_counts = _positive_integers(model.architecture_value("attention.head_count"))
    head_sizes = _find_head_sizes(model, head_counts)
    if not head_sizes or not head_counts:
        return _ALL_ATTENTION_KERNELS

    latent_ranks = _positive_integers(model.architecture_value("attention.kv_lora_rank"))
    if latent_ranks:
        # Latent attention rearranges the heads, which gives further head sizes and an unknown ratio.
        for rope_size in _positive_integers(model.architecture_value("rope.dimension_count")):
            head_sizes |= {rank + rope_size for rank in latent_ranks}
        ratios = {ANY}
    else:
        ratios = _find_gqa_ratios(model, head_counts)
    return KernelSelection(attention=frozenset(itertools.product(head_sizes, ratios)))


def _find_head_sizes(model: GgufHeader, head_counts: set[int]) -> set[int]:
    """Return the sizes of a model's attention heads."""
    # Other keys add _swa, _mla or a future suffix to this key.
    key_length = f"{model.architecture}.attention.key_length"
    head_sizes: set[int] = set()
    for key, value in model.metadata.items():
        if key.startswith(key_length):
            head_sizes |= _positive_integers(value)
    if key_length not in model.metadata:
        for width in _positive_integers(model.architecture_value("embedding_length")):
            head_sizes |= {width // head_count for head_count in head_counts}
    return head_sizes


def _find_gqa_ratios(model: GgufHeader, head_counts: set[int]) -> set[int]:
    """Return how many query heads may share a KV head in a model. The result is {ANY} if no count divides."""
    kv_head_counts = _positive_integers(model.architecture_value("attention.head_count_kv"))
    if not kv_head_counts:
        kv_head_counts = head_counts
    ratios = set()
    for head_count, kv_head_count in itertools.product(head_counts, kv_head_counts):
        if head_count % kv_head_count == 0:
            ratios.add(head_count // kv_head_count)
    return ratios if ratios else {ANY}


def _positive_integers(value: object) -> set[int]:
    """Return the positive integers in a value of a header, which may be a list with an item for each layer."""
    items = value if isinstance(value, list) else [value]
    return {item for item in items if isinstance(item, int) and item > 0}


def _kernels_for_caches(
    profile: ServerProfile, variant: Mapping[str, str], *, has_indexer: bool
) -> KernelSelection:
    """Return the kernels for the types of the profile's KV caches under a set of variables."""
    settings = profile.flags.with_variant(variant)

    def read_setting(flag: str, default: str) -> str:
        return (settings.value(flag) or default).upper()

    cache_flags = [_TARGET_CACHE_FLAGS]
    if profile.must_draft:
        cache_flags.append(_DRAFT_CACHE_FLAGS)
    type_pairs = set()
    for key_flag, value_flag in cache_flags:
        type_pairs.add((read_setting(key_flag, "f16"), read_setting(value_flag, "f16")))
    needed = KernelSelection(kv=frozenset(type_pairs))

    has_flash_attention = read_setting("--flash-attn", "auto") in ("ON", "1", "TRUE", "ENABLED")
    # Without flash attention, and in an indexer, the cache itself is a matrix that is multiplied.
    if has_indexer or not has_flash_attention:
        needed |= _matrix_kernels("F16", *itertools.chain.from_iterable(type_pairs))
    return needed
