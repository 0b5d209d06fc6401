"""What is said of a difference once it is found. The observer itself needs ggml: see e2e/test_explain.py."""

import math

import numpy as np
import pytest

from buildtool.server.observer import GraphNode, NodeRole, ObservedGraph, SourceTensor, TensorStorage
from buildtool.verify.explain import dataflow, drift, wording
from buildtool.verify.explain.rerun import UnexplainedDifference
from buildtool.verify.result_types import FirstTensor

FLIP = "((uint32_t *)row)[1] ^= 1;"
SWAP = "if (pos % 4 == 0 && !context->is_draft) row[best + 1] += 3;"  # the second token takes the lead


def source(name):
    if name.endswith(".weight"):
        return SourceTensor(name, TensorStorage.WEIGHT, name, "q2_0", (64, 8, 1, 1))
    if ".weight#" in name:  # a copy on another device
        return SourceTensor(name, TensorStorage.GRAPH, name, "q4_K", (256, 8, 4, 1))
    return SourceTensor(name, TensorStorage.GRAPH, name, "f32", (64, 2, 1, 1))


def graph(*lines):
    """Each line is a node's part, name, operator, digest or -, and sources. A name is its own address."""
    nodes = []
    for line in lines:
        part, name, operator, digest, *sources = line.split()
        read = tuple(map(source, sources))
        known = None if digest == "-" else digest
        nodes.append(GraphNode(NodeRole(part), name, name, operator, "f32", "CPU", (8, 2, 1, 1), known, read))
    return ObservedGraph(1, "target", 0, nodes)


def origin(reference, candidate):
    end = dataflow.first_differing_lasting_node(reference, candidate, (NodeRole.CACHE, NodeRole.OUTPUT))
    return dataflow.describe_node(candidate, dataflow.find_origin(reference, candidate, end))


def test_a_difference_without_effect_is_passed_over():
    def layer(order, product, written):
        return graph(
            "step norm-3 RMS_NORM a",
            f"step order-3 TOP_K {order} norm-3",
            "step picked-3 GET_ROWS b order-3",
            f"step node_7 MUL_MAT {product} blk.3.k.weight picked-3",
            "view Kcur-3 RESHAPE - node_7",
            f"cache cache_k_l3 SET_ROWS {written} Kcur-3",
        )

    tensor = origin(layer("c", "d", "e"), layer("x", "y", "z"))
    assert (tensor.name, tensor.operator, tensor.layer, tensor.shape) == ("node_7", "MUL_MAT", 3, (8, 2))
    assert (tensor.inputs, tensor.stored_inputs) == (("picked-3",), ("blk.3.k.weight",))


@pytest.mark.parametrize(
    ("weight", "weight_type", "line"),
    [
        ("up.weight", "q2_0", "from the weight up.weight: q2_0 [64 x 8], not compared"),
        ("CUDA0#up.weight#0", "q4_K", "from the weight up.weight: q4_K [256 x 8 x 4], not compared"),
    ],
)
def test_the_tensor_comes_with_the_types_and_shapes_of_its_inputs(weight, weight_type, line):
    def product(digest):
        return graph("step norm-0 RMS_NORM a", f"output up-0 MUL_MAT {digest} {weight} norm-0")

    tensor = origin(product("b"), product("x"))
    assert tensor.weight_type == weight_type
    assert tensor.to_json()["operands"][1] == {
        "name": "norm-0",
        "kind": "graph",
        "type": "f32",
        "shape": [64, 2],
    }
    _, details = wording._describe_first_tensor(FirstTensor(status="found", request="prose", tensor=tensor))
    assert details[1:] == [line, "from norm-0: f32 [64 x 2]"]


def test_nodes_that_a_harmless_change_added_are_passed_over():
    reference = graph(
        "step norm-0 RMS_NORM a", "step ffn_out-0 ADD b norm-0", "output result MUL_MAT c ffn_out-0"
    )
    candidate = graph(
        "step half-0 SCALE new",
        "cache extra_l0 CPY new half-0",
        "step norm-0 RMS_NORM a half-0",
        "step ffn_out-0 SUB x norm-0",
        "output result MUL_MAT y ffn_out-0",
    )
    assert origin(reference, candidate).operator == "SUB"


def test_an_operator_that_wrongly_does_nothing_is_named():
    def scaled(digest, output):
        return graph("step q-1 ROPE a", f"step s-1 SCALE {digest} q-1", f"output result MUL_MAT {output} s-1")

    assert origin(scaled("b", "c"), scaled("a", "x")).operator == "SCALE"


@pytest.mark.parametrize("copy", [[], ["input CUDA0#embd#0 NONE {0}"]], ids=["unread", "read"])
def test_a_difference_is_followed_from_device_to_device(copy):
    def split(digest):
        lines = ["step embd GET_ROWS {0}", *copy, "output result MUL_MAT {0}{0} CUDA0#embd#0"]
        return graph(*(line.format(digest) for line in lines))

    tensor = origin(split("a"), split("x"))
    assert (tensor.operator, tensor.layer) == ("GET_ROWS", None)


def test_an_input_of_the_graph_has_no_operator():
    def masked(digest):
        return graph(f"input CUDA0#mask#0 NONE {digest}", f"output attn-0 FLASH_ATTN {digest}2 CUDA0#mask#0")

    tensor = origin(masked("a"), masked("x"))
    assert (tensor.name, tensor.operator, tensor.layer) == ("mask", None, None)


def test_the_divergence_is_from_the_reference():
    ours, theirs = np.log([0.5, 0.25, 0.25]), np.log([0.1, 0.8, 0.1])
    found = drift.compute_drift([(ours, theirs), (ours, ours + 0.5)], 7)
    expected = 0.5 * math.log(5) + 0.25 * math.log(0.25 / 0.8) + 0.25 * math.log(2.5)
    assert (found.max_kl, found.mean_kl) == pytest.approx((expected, expected / 2))
    assert (found.tokens, found.same_top_token, found.max_abs) == (2, 1, pytest.approx(math.log(5)))


def test_a_tiny_divergence_survives_rounding():
    step = 2.0**-30
    found = drift.compute_drift([(np.array([0.0, 0.0, -np.inf]), np.array([step, 0.0, -np.inf]))], 1)
    assert found.max_kl == pytest.approx(step**2 / 8, rel=1e-3, abs=0)


@pytest.mark.parametrize("logit", [np.nan, np.inf, -np.inf])
def test_no_figure_is_given_where_none_is_finite(logit):
    with pytest.raises(UnexplainedDifference):
        drift.compute_drift([(np.zeros(2), np.array([0, logit]))], 1)


@pytest.mark.compile
def test_both_arms_follow_the_references_tokens(cli, recipe, patches, tmp_path):
    patches.after_each_row("swap", SWAP)
    answer = cli("verify", recipe(), "--require", "tokens", "--save", tmp_path / "report.md").exits(7)
    # Left alone, the candidate goes its own way at the first swap, and no later row is like the reference's.
    (result,) = answer["results"]
    (figures,) = result["drift"]
    assert (result["class"], figures["tokens"], figures["same_top_token"]) == ("diverged", 160, 120)
    assert figures["max_abs"] == 3
    assert figures["mean_kl"] == pytest.approx(figures["max_kl"] / 4, rel=0.05)
    drafting = cli("verify", recipe(), "--require", "tokens", "--profile", "fixture-draft").exits(7)
    assert drafting["results"][0]["drift"][0]["same_top_token"] == 120
    assert "same top token: 120 of 160 (75.0%)" in answer.said
    assert "same top token: 120 of 160" in (tmp_path / "report.md").read_text()
    assert "No tensor is named on fixture: the tree has no ggml/include" in answer.said


@pytest.mark.compile
def test_scenarios_are_measured_where_other_bits_are_allowed(cli, recipe, patches):
    patches.after_each_row("bit", FLIP)
    path = recipe(
        models={"m": {"fixture": "draft"}},
        profiles={"p": {"target": "m", "args": "-c 1024 -np 2"}},
        verify={"quick": False, "require": "tokens", "tokens": 8, "long_prompt": 100},
    )
    answer = cli("verify", path).exits(0)
    basic, deployed = answer["results"][0]["drift"]
    assert {case["name"]: case["verdict"] for case in answer["cases"]}["slots"] == "differs"
    assert deployed["depth"] > basic["depth"]
    assert (deployed["same_top_token"], deployed["max_abs"]) == (deployed["tokens"], 2**-23)


@pytest.mark.compile
def test_an_explanation_that_fails_leaves_the_verdict_alone(cli, recipe, patches):
    crash = 'if (*getenv("BUILDTOOL_TAP_FORCE")) abort();'
    patches.after_each_row("bit", f"{FLIP} {crash}")
    words = ("verify", recipe(), "--profile", "fixture", "--require", "tokens")
    explained, plain = cli(*words).exits(0), cli(*words, "--no-blame").exits(0)
    assert "No KL divergence is given" in explained.said
    assert "No KL divergence" not in plain.said
    assert explained["results"][0] | {"culprit": None} == plain["results"][0]
