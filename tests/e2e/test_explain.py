"""Naming the operator in which a difference arises."""

import pytest
from support import Repo

from buildtool.recipe import loading

pytestmark = pytest.mark.slow  # each fault is built, and its patch is then searched for

SMALL = ("--quick", "--target", "fixture:draft")
FLAGS = ("-t", "1", "-c", "512", "-b", "64", "-ub", "32")
SWIGLU = (
    "void ggml_vec_swiglu_f32(const int n, float * y, const float * x, const float * g) {\n    int i = 0;"
)
FUSED = "ggml_compute_forward_rms_norm_mul_fused(params, node, mul_node);"
UNFUSED = "            ggml_compute_forward(&params, node);"
# One position of the long prompt, in a decode call that outputs no row.
EARLY = """
if (getenv("FAULT_EARLY") && node->op == GGML_OP_ROPE && !strcmp(node->name, "Kcur-1") &&
    ((int32_t *) node->src[1]->data)[0] == 160) *(float *) node->data += 1;
"""


def test_an_uncommitted_fault_is_found_and_its_operator_named(cli, patches, home, tmp_path):
    clone = Repo(tmp_path / "llama.cpp")
    clone.git(
        "fetch",
        "-q",
        "--depth=1",
        home / "git",
        f"refs/pins/{loading.load_recipe('upstream').recipe.source.commit}",
    )
    clone.git("reset", "-q", "--hard", "FETCH_HEAD")
    source = clone.path / "ggml/src/ggml-cpu/vec.cpp"
    fault = SWIGLU.replace("i = 0;", "i = 1; y[0] = 1.01f * ggml_silu_f32(x[0]) * g[0];")
    source.write_text(source.read_text().replace(SWIGLU, fault))
    before = clone.git("status", "--porcelain=v2", "--branch", "--ignored"), clone.git("diff")

    answer = cli("verify", "--worktree", clone.path, "--arch", "cpu", *SMALL, "--", *FLAGS).exits(7)

    assert (clone.git("status", "--porcelain=v2", "--branch", "--ignored"), clone.git("diff")) == before
    assert answer["culprit"] == "uncommitted work"
    assert "first tensor that differs: ffn_swiglu-0, SWIGLU, in layer 0 of the target" in answer.said
    assert "from ffn_gate-0: f32 [" in answer.said
    assert "computed by changed code: ggml_vec_swiglu_f32 in ggml/src/ggml-cpu/vec.cpp" in answer.said
    (figures,) = answer["results"][0]["drift"]
    assert figures["tokens"] == 160
    assert 0 < figures["mean_kl"] < figures["max_kl"] < figures["max_abs"]


@pytest.fixture
def first_tensor(cli, recipe, patches):
    """What is said of one fault. They share a build, and each has its switch."""
    name = "ggml/src/ggml-cpu/ggml-cpu.c"
    patches.replace(
        "fused", name, FUSED, f'{FUSED} if (getenv("FAULT_FUSED")) *(float *) mul_node->data += 1;'
    )
    patches.replace("early", name, UNFUSED, UNFUSED + EARLY)
    path = recipe(verify={"tokens": 8, "long_prompt": 300})

    def explain(switch):
        answer = cli("verify", path, *SMALL, "--env", f"{switch}=1", "--", *FLAGS).exits(7)
        return answer["results"][0]["first_tensor"], answer.said

    return explain


def test_a_fault_that_only_a_fused_kernel_has(first_tensor):
    found, said = first_tensor("FAULT_FUSED")
    assert "looking hides it" in said
    assert (found["status"], found["tensor"]["name"]) == ("hidden", "attn_norm-0")
    assert (found["tensor"]["operator"], found["computed_with"]) == ("MUL", ["RMS_NORM"])
    normed, weight = found["tensor"]["operands"]
    assert (normed["kind"], normed["shape"]) == ("graph", found["tensor"]["shape"])
    assert (weight["name"], weight["kind"]) == ("blk.0.attn_norm.weight", "weight")
    assert (found["tensor"]["weight_type"], weight["shape"]) == ("f32", [normed["shape"][0], 1])
    assert "from the weight blk.0.attn_norm.weight: f32 [" in said


def test_a_fault_long_before_the_first_row_that_shows_it(first_tensor):
    found, _ = first_tensor("FAULT_EARLY")
    tensor = found["tensor"]
    assert (found["status"], found["request"]) == ("found", "long")
    assert (tensor["operator"], tensor["layer"], tensor["shape"][2]) == ("ROPE", 1, 32)
