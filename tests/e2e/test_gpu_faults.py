"""Faults of 5% in CUDA code, under a recipe that names no model. These compile, and need BUILDTOOL_E2E_GPU=1."""

import json
import os
import subprocess
import sys
from pathlib import Path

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
# No small fixture has more than 6 heads in a delta net, or is served this deep.
FAULTS_AT_REAL_SIZES = {
    "heads": (
        "gated_delta_net.cu",
        "attn_data[col] = attn_col * scale;",
        "attn_data[col] = attn_col * (h_idx < 16 ? scale : scale * 1.05f);",
    ),
    "full-depth": (*FAULTS["depth"][:2], FAULTS["depth"][2].replace("8192", "131072")),
}


def plant(patches, fault):
    name, old, new = (FAULTS | FAULTS_AT_REAL_SIZES)[fault]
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


@pytest.mark.parametrize("fault", FAULTS_AT_REAL_SIZES)
def test_a_fault_at_a_real_size_is_found_on_a_thin_model(cli, recipe, patches, fault):
    plant(patches, fault)
    answer = cli("verify", recipe(build={"kernels": "models"}), "--no-blame").exits(7)
    differing = [result["profile"] for result in answer["results"] if result["verdict"] == "differs"]
    assert differing and all(name.startswith("thin-") for name in differing)


def test_a_harmless_change_to_a_kernel_passes_on_every_thin_model(cli, recipe, patches):
    path = "ggml/src/ggml-cuda/gated_delta_net.cu"
    _, old, _ = FAULTS["delta"]
    patches.write("harmless", path, patches.read(path).replace(old, f"if (h_idx < 4096) {{ {old} }}"))
    answer = cli("verify", recipe(build={"kernels": "models"})).exits(0)
    depths = [
        case for case in answer["cases"] if case["name"] == "depth" and case["profile"].startswith("thin-")
    ]
    assert [case["outcome"] for case in depths] == ["identical"] * 6
    assert sum(case["depth"] >= 160_000 for case in depths) == 3


def test_a_profile_that_fills_the_card_is_verified():
    script = Path(__file__).parent / "gpu" / "full_card.py"
    answer = json.loads(subprocess.check_output([sys.executable, script, "--kernels", "models"]))
    assert answer["verdict"] == "identical"
    assert "on profile full, for lack of VRAM (a thin copy of the profile was checked" in answer["reached"]
