"""ggml's tensor types, as upstream numbers them."""

from typing import NamedTuple


class TensorType(NamedTuple):
    """A type in which ggml stores weights, in blocks of a fixed size."""

    id: int
    name: str
    block: int  # weights in a block
    size: int  # bytes in a block


_UPSTREAM_TYPES = (
    TensorType(0, "F32", block=1, size=4),
    TensorType(1, "F16", block=1, size=2),
    TensorType(2, "Q4_0", block=32, size=18),
    TensorType(3, "Q4_1", block=32, size=20),
    TensorType(6, "Q5_0", block=32, size=22),
    TensorType(7, "Q5_1", block=32, size=24),
    TensorType(8, "Q8_0", block=32, size=34),
    TensorType(9, "Q8_1", block=32, size=36),
    TensorType(10, "Q2_K", block=256, size=84),
    TensorType(11, "Q3_K", block=256, size=110),
    TensorType(12, "Q4_K", block=256, size=144),
    TensorType(13, "Q5_K", block=256, size=176),
    TensorType(14, "Q6_K", block=256, size=210),
    TensorType(15, "Q8_K", block=256, size=292),
    TensorType(16, "IQ2_XXS", block=256, size=66),
    TensorType(17, "IQ2_XS", block=256, size=74),
    TensorType(18, "IQ3_XXS", block=256, size=98),
    TensorType(19, "IQ1_S", block=256, size=50),
    TensorType(20, "IQ4_NL", block=32, size=18),
    TensorType(21, "IQ3_S", block=256, size=110),
    TensorType(22, "IQ2_S", block=256, size=82),
    TensorType(23, "IQ4_XS", block=256, size=136),
    TensorType(24, "I8", block=1, size=1),
    TensorType(25, "I16", block=1, size=2),
    TensorType(26, "I32", block=1, size=4),
    TensorType(27, "I64", block=1, size=8),
    TensorType(28, "F64", block=1, size=8),
    TensorType(29, "IQ1_M", block=256, size=56),
    TensorType(30, "BF16", block=1, size=2),
    TensorType(34, "TQ1_0", block=256, size=54),
    TensorType(35, "TQ2_0", block=256, size=66),
    TensorType(39, "MXFP4", block=32, size=17),
    TensorType(40, "NVFP4", block=64, size=36),
    TensorType(41, "Q1_0", block=128, size=18),
    TensorType(42, "Q2_0", block=64, size=18),
    TensorType(43, "F8_E4M3", block=1, size=1),
)

BY_ID = {tensor_type.id: tensor_type for tensor_type in _UPSTREAM_TYPES}
BY_NAME = {tensor_type.name: tensor_type for tensor_type in _UPSTREAM_TYPES}


def name_of(type_id: int) -> str:
    """Return upstream's name for a type's number, or "type N" if upstream has no such type."""
    return BY_ID[type_id].name if type_id in BY_ID else f"type {type_id}"
