"""Patches to code that the recipe's one profile never runs."""

from dataclasses import replace

import pytest

from buildtool.changes import affected
from buildtool.changes.change_set import ChangedToken, Kernel
from buildtool.recipe import loading
from buildtool.targets.project import Project
from buildtool.verify.runners.operator_tests import OperatorSuite

PROFILE = {
    "models": {"m": {"fixture": "draft"}},
    "profiles": {"p": {"target": "m", "args": "-c 512 -ub 64 -t 1"}},
    "verify": {"tokens": 8},
}
ARCHITECTURE = ("src/models/gemma3.cpp", "cur = ggml_add(ctx0, cur, sa_out);")
TYPE = (
    "ggml/src/ggml-quants.c",
    "            y[i*qk + j + qk/2] = x1*d + m;\n        }\n    }\n}\n\nvoid dequantize_row_q8_0",
)
OPERATOR = ("ggml/src/ggml-cpu/unary-ops.cpp", "return floorf(x);")
SAMPLER = ("src/llama-sampler.cpp", "cur_p->data[i].logit -= float(count) * ctx->penalty_freq")
LIKELIEST_TOKEN = ("ggml/src/ggml-cpu/ops.cpp", "dst_[0] = v;")


@pytest.mark.slow  # a build and a whole plan for each fault
@pytest.mark.parametrize(
    ("place", "old", "new", "profile", "words"),
    [
        (ARCHITECTURE, "ggml_add", "ggml_sub", "changed-gemma3-dense", "differs from its reference"),
        (TYPE, "d + m", "d - m", "changed-q5_1", "differs from its reference"),
        (OPERATOR, "floorf", "truncf", "p", "the operator test FLOOR("),
        (SAMPLER, "float(count)", "float(count + 1)", "host-api", "in the scenario 'samplers'"),
        (LIKELIEST_TOKEN, "= v", "= (uint16_t) v", "host-vocabulary", "in the scenario 'vocabulary'"),
    ],
    ids=["architecture", "type", "operator", "sampler", "narrowed token"],
)
def test_a_fault_is_found_with_no_hint(cli, recipe, patches, place, old, new, profile, words):
    name = patches.replace("planted", *place, place[1].replace(old, new))
    answer = cli("verify", recipe(**PROFILE)).exits(7)
    assert (answer["culprit"], words in answer.error) == (name, True)
    assert [result["profile"] for result in answer["results"] if result["verdict"] == "differs"] == [profile]


@pytest.mark.slow  # a build and a whole plan
def test_harmless_changes_there_pass_as_run(cli, recipe, patches):
    patches.replace("architecture", *ARCHITECTURE, "cur = ggml_add(ctx0, sa_out, cur);")
    patches.replace("operator", *OPERATOR, "volatile float kept = x; return floorf(kept);")
    patches.replace("ngram", "common/ngram-mod.cpp", "used++;", "used = get_used() + (tokens[0] >= 0);")
    answer = cli("verify", recipe(**PROFILE), "--reach", "lines").exits(0)
    assert [reach["lines"] for reach in answer["reach"]] == [{"changed": 1, "run": 1}] * 3
    added = [case for case in answer["cases"] if case["profile"].startswith("host-") or "CPU" in case["name"]]
    assert {case["name"] for case in added} >= {
        "operators on CPU",
        "samplers",
        "tools",
        "endpoints",
        "access",
        "drafts",
    }
    assert {case["verdict"] for case in added} == {"identical"}


@pytest.mark.slow  # compiles the tree's operator tests
def test_skipped_operator_cases_leave_the_other_outputs_as_they_were(recipe):
    project = Project(loading.load_recipe(recipe()))
    build = project.build(project.arches[0])
    suite = OperatorSuite(project.git, build, "CPU", ["FLOOR"], timeout=60)
    outputs = suite.run(build, {}).outputs_by_number
    first, *others = outputs
    remaining = replace(suite, skipped_cases=frozenset([first])).run(build, {}).outputs_by_number
    assert others
    assert remaining == {number: outputs[number] for number in others}


@pytest.fixture
def sources(recipe):
    """The pinned tree's source files, without the code for other machines."""
    project = Project(loading.load_recipe(recipe()))
    git, tree = project.git, project.series.tree
    paths = git.list_files(
        tree, "src", "ggml/include", "ggml/src/ggml-cpu", "ggml/src/ggml-cuda", "ggml/src/ggml.c"
    )
    return git.read_files(tree, [path for path in paths if "/arch/" not in path and "/spacemit/" not in path])


def test_what_uses_a_line_or_a_kernel_of_the_real_tree(sources):
    def using(path, text):
        line = sources[path].count(b"\n", 0, sources[path].index(text.encode())) + 1
        return affected.find_parts_affected_by(sources, [ChangedToken(path, line, required=True)], [])

    def operators(file, text):
        return using(f"ggml/src/ggml-cpu/{file}", text).operators.get("CPU", ())

    def launching(name):
        return affected.find_parts_affected_by(sources, [], [Kernel(name, name)]).operators["CUDA0"]

    assert operators("ops.cpp", "int sect_dims = sections[0] + sections[1]") == ("ROPE", "ROPE_BACK")
    assert operators("ggml-cpu.c", "size_t decode   = sizeof(float)") == ("FLASH_ATTN_EXT",)
    assert operators("ggml-cpu.c", "int chunk_size = 16;\n\n    // We need") == ("MUL_MAT",)
    assert operators("ggml-cpu.c", "ggml_table_gelu_f16[i] =") == ("GEGLU", "GELU")
    assert operators("ggml-cpu.c", "ggml_compute_forward(&params, node);") == ()
    assert operators("ggml-cpu.c", "void ggml_barrier(") == ()
    dot_product = using("ggml/src/ggml-cpu/quants.c", "void ggml_vec_dot_q2_0_q8_0")
    assert dot_product.tensor_types == {"Q2_0": False}
    assert dot_product.operators == {"CPU": ("FLASH_ATTN_EXT:q2_0", "MUL_MAT:q2_0", "MUL_MAT_ID:q2_0")}
    assert launching("mul_mat_q<(ggml_type)13, 8, false>") == ("MUL_MAT:q5_K", "MUL_MAT_ID:q5_K")
    assert launching("gated_delta_net_cuda<64>") == ("GATED_DELTA_NET",)
    assert launching("flash_attn_ext_f16<64>") == ("FLASH_ATTN_EXT",)
    assert using(*ARCHITECTURE).architectures == ("gemma3",)
    assert {"qwen35", "qwen3next"} < set(
        using("src/models/delta-net-base.cpp", "ggml_gated_delta_net").architectures
    )
