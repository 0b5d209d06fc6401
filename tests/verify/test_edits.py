import pytest

from buildtool.verify import edits
from buildtool.verify.edits import Edit

GGML_H = "GGML_OP_NONE = 0, GGML_OP_ROPE, GGML_OP_MUL_MAT, GGML_OP_GATED_DELTA_NET, GGML_UNARY_OP_FLOOR,"
CUDA = "ggml/src/ggml-cuda/"


@pytest.mark.parametrize(
    ("path", "function", "expected"),
    [
        (CUDA + "vecdotq.cuh", "vec_dot_q5_K_q8_1_impl_vmmq", ["MUL_MAT:q5_K", "MUL_MAT_ID:q5_K"]),
        ("ggml/src/ggml-cpu/vec.cpp", "ggml_vec_dot_bf16", ["MUL_MAT:bf16", "MUL_MAT_ID:bf16"]),
        (CUDA + "gated_delta_net.cu", "launch", ["GATED_DELTA_NET"]),
        (CUDA + "fattn-mma-f16.cuh", "iterate", ["FLASH_ATTN_EXT"]),
        ("ggml/src/ggml-cpu/unary-ops.cpp", "op_floor", ["FLOOR"]),
        (CUDA + "common.cuh", "european", []),
    ],
)
def test_operators_follow_from_names(path, function, expected):
    found = edits.operators(GGML_H, [Edit(path, function, "+x")])
    assert [name for name in found if not name.endswith("q8_1")] == expected


def test_an_edit_to_a_table_that_is_filled_at_the_start_tests_the_operator_that_reads_it():
    edit = Edit("ggml/src/ggml-cpu/ggml-cpu.c", "ggml_cpu_init", "-    ggml_table_floor_f16[i] = f;")
    assert edits.operators(GGML_H, [edit]) == ["FLOOR"]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (Edit(CUDA + "allreduce.cu", "kernel", "+x"), True),
        (Edit("ggml/src/ggml-backend.cpp", "ggml_backend_sched_compute_splits", "+x"), True),
        (Edit("src/llama-model.cpp", "load_tensors", "+if (mode == LLAMA_SPLIT_MODE_ROW)"), True),
        (Edit(CUDA + "rope.cu", "rope_norm", "+// a speer"), False),
    ],
)
def test_code_for_several_gpus(edit, expected):
    assert edit.concerns_several_gpus == expected
