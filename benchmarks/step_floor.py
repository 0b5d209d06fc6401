"""The least time that a step of decoding can take, given the bytes that it moves and the card's bandwidth."""

import math
from collections.abc import Sequence
from pathlib import Path

import pynvml

from buildtool.models import ggml_types
from buildtool.models.gguf_header import GgufHeader, GgufTensor, read_header
from buildtool.recipe.serverflags import ServerFlags

_BYTES_IN_A_FLOAT = 4


def estimate_floor_ms(target: Path, draft: Path | None, args: Sequence[str], depth: int) -> float:
    """Return the time that the first card takes to move a step's bytes at its nominal bandwidth."""
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    cycles_per_ms = 1000 * pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
    # The memory moves data on both edges of its clock.
    bytes_per_cycle = 2 * pynvml.nvmlDeviceGetMemoryBusWidth(card) / 8
    step_bytes = count_step_bytes(target, draft, ServerFlags.parse(args), depth)
    return float(step_bytes / (cycles_per_ms * bytes_per_cycle))


def count_step_bytes(target: Path, draft: Path | None, flags: ServerFlags, depth: int) -> float:
    """Return the least that a step moves through VRAM: the weights that it uses, the KV caches and the states."""
    streams = flags.number("--parallel") or 1
    width = streams * (1 + (flags.number("--spec-draft-n-max") or 0))
    cells = streams * depth

    target_header = read_header(target)
    total = _count_weight_bytes(target_header, width)
    total += cells * _count_cell_bytes(target_header, flags.value("--cache-type-k"))
    # Each stream's state is read once, and saved after each token.
    total += (streams + width) * _count_state_bytes(target_header)
    if draft:
        draft_header = read_header(draft)
        total += _count_weight_bytes(draft_header, width)
        total += cells * _count_cell_bytes(draft_header, flags.value("-ctkd"))
        # The draft uses the target's output matrix.
        output = next(tensor for tensor in target_header.tensors if tensor.name == "output.weight")
        total += _count_tensor_bytes(output)
    return total


def _count_tensor_bytes(tensor: GgufTensor) -> float:
    tensor_type = ggml_types.BY_ID[tensor.type_id]
    return math.prod(tensor.shape) / tensor_type.block * tensor_type.size


def _list_tensors_in_use(model: GgufHeader) -> list[GgufTensor]:
    """Return a model's tensors, without its MTP block and the tables that are only looked up in."""
    unused = ["token_embd", "selector_predecessor", "selector_successor"]
    if model.architecture_number("nextn_predict_layers"):
        unused.append(f"blk.{model.architecture_value('block_count') - 1}.")
    return [tensor for tensor in model.tensors if not tensor.name.startswith(tuple(unused))]


def _count_weight_bytes(model: GgufHeader, width: int) -> float:
    """Return the bytes of weights that a batch of `width` tokens reads, if they choose their experts at random."""
    total = 0.0
    for tensor in _list_tensors_in_use(model):
        share_read = 1.0
        if "_exps." in tensor.name:
            share_chosen = model.architecture_value("expert_used_count") / model.architecture_value(
                "expert_count"
            )
            share_read = 1 - (1 - share_chosen) ** width
        total += share_read * _count_tensor_bytes(tensor)
    return total


def _count_cell_bytes(model: GgufHeader, cache_type_name: str | None) -> float:
    """Return the bytes that one token takes in the KV cache."""
    cache_type = ggml_types.BY_NAME[(cache_type_name or "f16").upper()]
    projections = ("attn_k.weight", "attn_v.weight")
    values = sum(
        tensor.shape[1] for tensor in _list_tensors_in_use(model) if tensor.name.endswith(projections)
    )
    return values / cache_type.block * cache_type.size


def _count_state_bytes(model: GgufHeader) -> int:
    """Return the bytes of one stream's recurrent states."""
    recurrent_layers = sum(tensor.name.endswith(".ssm_a") for tensor in model.tensors)
    floats = model.architecture_value("ssm.inner_size") * model.architecture_value("ssm.state_size")
    return int(recurrent_layers * floats * _BYTES_IN_A_FLOAT)
