"""Faults of 5% in CUDA code, under a recipe that names no model. These compile, and need BUILDTOOL_E2E_GPU=1."""

import os

import pytest

pytestmark = pytest.mark.skipif(os.environ.get("BUILDTOOL_E2E_GPU") != "1", reason="set BUILDTOOL_E2E_GPU=1")

ATTENTION = "    switch (ggml_cuda_get_best_fattn_kernel(ggml_cuda_get_device(), dst)) {"
FAULTS = {
    "q5_k": (
        "mmvq.cu",
        "dst[j*stride_col_dst + i] = result;",
        "dst[j*stride_col_dst + i] = type == GGML_TYPE_Q5_K ? result*1.05f : result;",
    ),
    "delta": (
        "gated_delta_net.cu",
        "attn_data[col] = attn_col * scale;",
        "attn_data[col] = attn_col * scale * 1.05f;",
    ),
    "routing": ("topk-moe.cu", "output_weights[i] * scale_val;", "output_weights[i] * scale_val * 1.05f;"),
    "depth": (
        "fattn.cu",
        ATTENTION,
        "    ggml_tensor copy = *dst;\n"
        "    if (dst->src[1]->ne[1] > 8192) { ((float *) copy.op_params)[0] *= 1.05f; dst = &copy; }\n"
        + ATTENTION,
    ),
}


def plant(patches, fault):
    name, old, new = FAULTS[fault]
    path = f"ggml/src/ggml-cuda/{name}"
    assert old in patches.read(path)
    patches.write(fault, path, patches.read(path).replace(old, new))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_with_no_hint(cli, recipe, patches, fault):
    plant(patches, fault)
    answer = cli("verify", recipe(build={"kernels": "models"}), "--no-blame").exits(7)
    # A small dense model doesn't show it.
    assert "fixture" not in [
        result["profile"] for result in answer["results"] if result["verdict"] == "differs"
    ]
