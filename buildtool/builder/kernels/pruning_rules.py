"""Works out which launchers of the CUDA back end a selection of kernels doesn't need.

A rule names a host function that launches kernels, and the template arguments for which it is
unwanted. An unused branch is host code that is never taken. No edit touches a condition or the code of a
kernel. A rule that is wrong therefore aborts the program; it can't lead to another kernel or to other bits.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from buildtool.builder.kernels import cpp_source
from buildtool.builder.kernels.selection import ANY, KernelSelection
from buildtool.models import ggml_types

# Template arguments match a pattern when each parameter in the pattern has one of its listed values.
ArgumentPattern = dict[str, tuple[str, ...]]
# The empty pattern matches all arguments.
ALWAYS: tuple[ArgumentPattern, ...] = ({},)

_HEAD_SIZES = (40, 64, 72, 80, 96, 112, 128, 192, 256, 320, 512, 576)
_COMMON_HEAD_SIZES = (64, 80, 96, 112, 128, 256)  # their dispatch depends only on the card and the GQA ratio
_CPP_FLOAT_TYPES = {
    "F16": ("half", "half2"),
    "BF16": ("nv_bfloat16", "nv_bfloat162"),
    "F8_E4M3": ("ggml_fp8_e4m3_t",),
}
_KV_TYPES = ("F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F8_E4M3")
# The file and the launcher of each kernel that only a rarer kind of layer needs.
_LAUNCHERS_BY_LAYER = {
    "indexer": (("lightning-indexer.cu", "ggml_cuda_lightning_indexer"),),
    "ssm": (("ssm-scan.cu", "ssm_scan_f32_cuda"),),
    "rwkv": (
        ("gla.cu", "ggml_cuda_op_gated_linear_attn"),
        ("wkv.cu", "ggml_cuda_op_rwkv_wkv6"),
        ("wkv.cu", "ggml_cuda_op_rwkv_wkv7"),
    ),
}
# Each operation for images, sound or training has its own file. The pattern matches the calls that need it.
_MEDIA_OPERATIONS = {
    "conv2d": "ggml_conv_2d",
    "conv2d-dw": "ggml_conv_2d",
    "conv2d-transpose": "ggml_conv_transpose_2d",
    "conv3d": "ggml_conv_3d",
    "conv-transpose-1d": "ggml_conv_transpose_1d",
    "col2im-1d": "ggml_col2im_1d",
    "pad_reflect_1d": "ggml_pad_reflect_1d",
    "upscale": "ggml_upscale|ggml_interpolate",
    "snake": "ggml_sin[(_]",
    "tsembd": "ggml_timestep_embedding",
    "opt-step-adamw": "ggml_opt_step",
    "opt-step-sgd": "ggml_opt_step",
    "cross-entropy-loss": "ggml_cross_entropy_loss",
    "count-equal": "ggml_count_equal",
}
MEDIA_CALLS = "|".join(dict.fromkeys(_MEDIA_OPERATIONS.values()))
_TURING_SM = 75
_TILE_WIDTHS = range(8, 129, 8)  # of the quantized matrix multiplications
_NVIDIA_TILE_TABLE = re.compile(r"mmq-config-(?!cdna|gcn|rdna).*\.cuh")
# This matches the code with which a tree sends each GQA ratio to the next larger group of query heads,
# for every card that no earlier branch takes.
_ROUND_UP_DISPATCH = re.compile(
    r"\s+".join(
        rf"^    if \(use_gqa_opt && gqa_ratio > {group // 2}\) \{{\s+\w+<DKQ, DV, {group}>\(ctx, dst\);\s+return;\s+\}}"
        for group in (8, 4, 2)
    ),
    re.MULTILINE,
)


@dataclass(frozen=True)
class PruningRule:
    """A host function that launches kernels, and the template arguments for which it need not be compiled."""

    file: str
    function: str
    unwanted: tuple[ArgumentPattern, ...]
    instances: str | None = None  # NAME in the files template-instances/NAME-instance-*.cu that declare it


@dataclass(frozen=True)
class UnusedBranch:
    """A branch of host code that the selected models never take."""

    file: str
    opening: str  # a regular expression that ends in the branch's opening brace
    purpose: str


_SOFT_CAP = r"\} else \{(?=\s*constexpr bool use_logit_softcap = true;)"
_AMD_BRANCHES = (
    UnusedBranch("mmq.cuh", r"if \(GGML_CUDA_CC_IS_AMD\(cc\)\) \{", "AMD's tile sizes"),
    UnusedBranch(
        "mmq.cuh",
        r"force_tiling = GGML_CUDA_CC_IS_GCN\(cc\) &&\s*\([^;()]*\);\s*if \(force_tiling\) \{",
        "AMD's tiling",
    ),
)
_GENERAL_GRAPH_BRANCHES = (
    UnusedBranch("fattn-mma-f16.cuh", _SOFT_CAP, "soft-capped attention"),
    UnusedBranch("fattn-vec.cuh", _SOFT_CAP, "soft-capped attention"),
    UnusedBranch("mmf.cuh", r"if \(has_ids_data\) \{", "unquantized experts"),
)
_INDEXER_BRANCH = UnusedBranch(
    "fattn-mma-f16.cuh", r"if \(\w+_shall_use_sparse\([^()]*\)\) \{", "sparse attention"
)


def derive_rules(
    selection: KernelSelection, sms: tuple[int, ...], sources: Mapping[str, str], ggml_h: str
) -> list[PruningRule]:
    """Return the rules that leave out the kernels which a selection doesn't need.

    `sms` are the compute capabilities that are built for, `sources` has the text of the back end's files by name,
    and `ggml_h` is the text of ggml.h.
    """
    upstream_types = _find_upstream_types(ggml_h)
    unused_types = upstream_types - {ggml_types.name_of(type_id) for type_id in selection.types}
    rules = [
        *_matrix_rules(unused_types, sources),
        *_elementwise_rules(selection, unused_types, sources.get("binbcast.cu", "")),
        *_attention_rules(selection, sms, upstream_types, sources.get("fattn.cu", "")),
        *_layer_rules(selection),
    ]
    return [rule for rule in rules if rule.unwanted]


def find_unused_branches(selection: KernelSelection) -> list[UnusedBranch]:
    """Return the branches that a selection's models never take on an NVIDIA card."""
    branches = list(_AMD_BRANCHES)
    if selection.is_plain:
        branches += _GENERAL_GRAPH_BRANCHES
        if "indexer" not in selection.layers:
            branches.append(_INDEXER_BRANCH)
    return branches


def find_unused_operations(selection: KernelSelection, media_calls: str) -> list[str]:
    """Return the file stems of the operations for images, sound and training that the selected models don't use.

    `media_calls` are the lines of the tree's own code that match `MEDIA_CALLS`. An operation that they call is
    kept, and so is every operation if a profile has a projector.
    """
    if "media" in selection.layers:
        return []
    return [name for name, call in _MEDIA_OPERATIONS.items() if not re.search(call, media_calls)]


def _find_upstream_types(ggml_h: str) -> set[str]:
    """Return the tensor types that ggml.h declares with upstream's name and number.

    Only these are ever left out, since a fork could make tensors of its own types at load time.
    """
    declarations = re.findall(
        r"\bGGML_TYPE_(\w+)\s*=\s*(\d+)", cpp_source.blank_comments_and_literals(ggml_h)
    )
    return {name for name, number in declarations if name == ggml_types.name_of(int(number))}


def _make_patterns(*candidates: Mapping[str, Iterable[int] | Iterable[str]]) -> tuple[ArgumentPattern, ...]:
    """Return a pattern for each candidate, with its values sorted and turned into strings.

    A candidate is left out if one of its parameters has no values, since it could never match.
    """
    patterns = []
    for candidate in candidates:
        pattern = {parameter: tuple(map(str, sorted(values))) for parameter, values in candidate.items()}
        if all(pattern.values()):
            patterns.append(pattern)
    return tuple(patterns)


def _names_used_in(source: str, names: Iterable[str]) -> list[str]:
    """Return those of the names that occur in a file's code. A rule with any other name might not compile."""
    identifiers = set(re.findall(r"\w+", cpp_source.blank_comments_and_literals(source)))
    return [name for name in names if name in identifiers]


def _cpp_float_types(type_names: set[str]) -> list[str]:
    """Return the C++ types in which the kernels hold the floating-point types among these tensor types."""
    cpp_types: list[str] = []
    for type_name in type_names & _CPP_FLOAT_TYPES.keys():
        cpp_types += _CPP_FLOAT_TYPES[type_name]
    return cpp_types


def _layer_rules(selection: KernelSelection) -> Iterator[PruningRule]:
    """Yield the rules for the rarer kinds of layer that the selected models don't have."""
    for layer, launchers in _LAUNCHERS_BY_LAYER.items():
        if layer not in selection.layers:
            for file, function in launchers:
                yield PruningRule(file, function, ALWAYS)


def _matrix_rules(unused_types: set[str], sources: Mapping[str, str]) -> Iterator[PruningRule]:
    """Yield the rules for matrix multiplications of unused types, and with tile sizes that no NVIDIA card uses."""
    quantized_types = [f"GGML_TYPE_{name}" for name in unused_types if ggml_types.BY_NAME[name].block > 1]
    unused_quants = _make_patterns({"type": quantized_types})
    yield PruningRule("mmq.cuh", "mul_mat_q_case", unused_quants, "mmq")
    yield PruningRule("mmq.cuh", "launch_mul_mat_q", _find_unlisted_tiles(sources))
    yield PruningRule("mmvq.cu", "mul_mat_vec_q_switch_ncols_dst", unused_quants)
    yield PruningRule("mmq-few.cu", "launch_mul_mat_q_few_switch_ncg", unused_quants)

    unused_floats = _cpp_float_types(unused_types)
    mmvf_floats = {"T": _names_used_in(sources.get("mmvf.cu", ""), unused_floats)}
    yield PruningRule("mmvf.cu", "launch_mul_mat_vec_f_cuda", _make_patterns(mmvf_floats))

    mmf_source = sources.get("mmf.cuh", "")
    mmf_floats = {"T": _names_used_in(mmf_source, unused_floats)}
    amd_block_size = {"rows_per_block": _names_used_in(mmf_source, ["MMF_ROWS_PER_BLOCK_CDNA"])}
    yield PruningRule("mmf.cuh", "mul_mat_f_cuda", _make_patterns(mmf_floats, amd_block_size), "mmf")


def _find_unlisted_tiles(sources: Mapping[str, str]) -> tuple[ArgumentPattern, ...]:
    """Return patterns for the tile widths that none of the tree's tables for NVIDIA cards lists.

    There is one pattern for kernels with the template argument `fallback`, and one for those without. The result is
    empty if the tables are not in the expected form.
    """
    macro = re.search(r"#define CASE\(([^()]*)\)", sources.get("mmq.cuh", ""))
    columns = re.findall(r"\w+", macro[1]) if macro else []
    if "J_" not in columns or "fallback_" not in columns:
        return ()
    tables = []
    for name, text in sources.items():
        if _NVIDIA_TILE_TABLE.fullmatch(name):
            tables.append(cpp_source.blank_comments_and_literals(text))
    if not tables or not all("CASE(" in table for table in tables):
        return ()

    widths_by_fallback: dict[str, set[int]] = {"true": set(), "false": set()}
    for arguments in re.findall(r"\bCASE\((.*)\)", "\n".join(tables)):
        values = [value.strip() for value in arguments.split(",")]
        row = dict(zip(columns, values, strict=False))
        if row.get("fallback_") not in widths_by_fallback or not row.get("J_", "").isdecimal():
            return ()
        widths_by_fallback[row["fallback_"]].add(int(row["J_"]))
    return _make_patterns(
        {"J": set(_TILE_WIDTHS) - widths_by_fallback["true"], "fallback": ["true"]},
        {"J": set(_TILE_WIDTHS) - widths_by_fallback["false"], "fallback": ["false"]},
    )


def _elementwise_rules(
    selection: KernelSelection, unused_types: set[str], source: str
) -> Iterator[PruningRule]:
    """Yield the rule for element-wise operations on unused float types, which a plain graph never has."""
    if selection.is_plain:
        unused_floats = _names_used_in(source, _cpp_float_types(unused_types))
        yield PruningRule("binbcast.cu", "launch_bin_bcast_pack", _make_patterns({"src0_t": unused_floats}))


def _attention_rules(
    selection: KernelSelection, sms: tuple[int, ...], upstream_types: set[str], dispatch: str
) -> Iterator[PruningRule]:
    """Yield the rules for the MMA, tile and vector kernels of flash attention. `dispatch` is the text of fattn.cu."""
    head_sizes = {size for size, _ in selection.attention}
    if ANY in head_sizes:
        return
    unused_sizes = set(_HEAD_SIZES) - head_sizes
    common_sizes = sorted(head_sizes.intersection(_COMMON_HEAD_SIZES))
    is_turing_or_newer = min(sms) >= _TURING_SM

    # Whatever the ratio, attention that is not plain may take one query head at a time.
    removable_groups = {1, 2, 4, 8} if selection.is_plain else {2, 4, 8}
    dispatch_code = cpp_source.blank_comments_and_literals(dispatch)
    rounds_up = is_turing_or_newer and _ROUND_UP_DISPATCH.search(dispatch_code) is not None
    unused_groups = []
    for size in common_sizes:
        used_groups = _find_query_group_sizes(selection, size, rounds_up=rounds_up)
        unused_groups.append({"DKQ": {size}, "ncols2": removable_groups - used_groups})
    unused_mma = _make_patterns({"DKQ": unused_sizes}, *unused_groups)
    yield PruningRule(
        "fattn-mma-f16.cuh", "ggml_cuda_flash_attn_ext_mma_f16_case", unused_mma, "fattn-mma-f16"
    )

    unused_tile_sizes = unused_sizes
    if is_turing_or_newer and _turing_avoids_tiles(dispatch):
        unused_tile_sizes = unused_sizes.union(common_sizes)
    unused_tile = _make_patterns({"DKQ": unused_tile_sizes})
    yield PruningRule("fattn-tile.cuh", "ggml_cuda_flash_attn_ext_tile_case", unused_tile, "fattn-tile")

    # F16 always stays: F32 runs as F16, and a pair of types that the tree has no kernel for falls back to it.
    cache_types = {"F16"}
    for key_and_value_types in selection.kv:
        cache_types.update(key_and_value_types)
    unused_caches = [f"GGML_TYPE_{name}" for name in upstream_types.intersection(_KV_TYPES) - cache_types]
    unused_vector = _make_patterns({"D": unused_sizes}, {"type_K": unused_caches}, {"type_V": unused_caches})
    yield PruningRule("fattn-vec.cuh", "ggml_cuda_flash_attn_ext_vec_case", unused_vector, "fattn-vec")


def _find_query_group_sizes(selection: KernelSelection, head_size: int, *, rounds_up: bool) -> set[int]:
    """Return each number of query heads that may share a block at this head size. The kernel calls it `ncols2`.

    Cards and trees differ: some round the GQA ratio up, and some take a divisor of it. `rounds_up` says that this
    tree is known to round up on these cards.
    """
    group_sizes = set()
    for size, ratio in selection.attention:
        if size != head_size:
            continue
        if ratio == ANY:
            return {1, 2, 4, 8}
        rounded_up = min((group for group in (1, 2, 4) if group >= ratio), default=8)
        group_sizes.add(rounded_up)
        if not rounds_up:
            largest_divisor = max(group for group in (1, 2, 4, 8) if ratio % group == 0)
            group_sizes.add(largest_divisor)
    return group_sizes


def _turing_avoids_tiles(dispatch: str) -> bool:
    """Return whether fattn.cu is seen never to choose a tile kernel for the common head sizes from Turing on.

    `dispatch` is the text of that file. The answer is False if its code is not in the expected form.
    """
    function = cpp_source.find_function_body(dispatch, "ggml_cuda_get_best_fattn_kernel", "best_fattn_kernel")
    if function is None:
        return False
    body = cpp_source.blank_comments_and_literals(dispatch)[function.start : function.end]
    turing_branch = re.search(
        r"^    if \(turing_mma_available\(cc\)(?: && Q->ne\[0\] != (?:40|72))*\) \{", body, re.MULTILINE
    )
    if turing_branch is None:
        return False
    branch_end = cpp_source.find_closing_bracket(body, turing_branch.end() - 1)
    if branch_end is None:
        return False
    # The branch must always return, and nothing up to its end may choose a tile kernel.
    code_so_far = body[:branch_end].rstrip()
    return code_so_far.endswith("return BEST_FATTN_KERNEL_MMA_F16;") and "TILE" not in code_so_far
