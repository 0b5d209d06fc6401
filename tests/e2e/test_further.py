"""Patches to code that the recipe's one profile never runs."""

import pytest

from buildtool.recipe import load
from buildtool.targets.project import Project
from buildtool.verify import edits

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


@pytest.mark.parametrize(
    ("place", "old", "new", "profile", "words"),
    [
        (ARCHITECTURE, "ggml_add", "ggml_sub", "changed-gemma3-dense", "differs from its reference"),
        (TYPE, "d + m", "d - m", "changed-q5_1", "differs from its reference"),
        (OPERATOR, "floorf", "truncf", "p", "the operator test FLOOR("),
        (SAMPLER, "-=", "+=", "host-api", "in the scenario 'samplers'"),
    ],
    ids=["architecture", "type", "operator", "sampler"],
)
def test_a_fault_is_found_with_no_hint(cli, recipe, patches, place, old, new, profile, words):
    name = patches.replace("planted", *place, place[1].replace(old, new))
    answer = cli("verify", recipe(**PROFILE)).exits(7)
    assert (answer["culprit"], words in answer.error) == (name, True)
    assert [result["profile"] for result in answer["results"] if result["verdict"] == "differs"] == [profile]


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


@pytest.mark.parametrize(
    ("file", "line", "expected"),
    [
        ("ops.cpp", "int sect_dims = sections[0] + sections[1] + sections[2] + sections[3];", "ROPE"),
        ("ggml-cpu.c", "size_t decode   = sizeof(float)", "FLASH_ATTN_EXT"),
        ("ggml-cpu.c", "int chunk_size = 16;\n\n    // We need", "MUL_MAT"),
    ],
    ids=["by its caller", "by its case label", "after a goto's label"],
)
def test_the_operator_of_a_line_that_names_none_is_found(recipe, patches, file, line, expected):
    path = f"ggml/src/ggml-cpu/{file}"
    patches.replace("edit", path, line, f"const {line}")
    project = Project(load.load(recipe()))
    changed = edits.read(project.git, project.series.prefix(0).tree, project.series.tree, [path])
    assert expected in edits.operators(patches.read("ggml/include/ggml.h"), changed)
