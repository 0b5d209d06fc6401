"""Which graph differs first, by the files that the observer writes. e2e/test_explain.py runs the observer itself."""

from types import SimpleNamespace

import pytest

from buildtool.server import observer
from buildtool.server.observer import NodeRole, ObserverUnavailable, SourceTensor, TensorStorage
from buildtool.server.tap import TapCapture
from buildtool.verify.explain.first_tensor import _find_differing_graph
from buildtool.verify.explain.rerun import UnexplainedDifference

# The numbers of the two llama_contexts.
TARGET, DRAFT = 0, 1


def graph_text(call, *, context=TARGET, cache="aa", output="bb", output_name="result_output"):
    """Return the lines of a graph that writes to the cache and has one output, with these digests."""
    weight = "0x9\tweight\tblk.0.attn_k.weight\tq4_K\t256 64 1 1 "
    return (
        f"graph\t{call}\t{context}\t{100 * call}\n"
        "view\t0x1\tKcur-0\tRESHAPE\tf32\tCPU\t64 2 1 1 \t\n"
        f"cache\t0x2\tcache_k_l0\tSET_ROWS\tf16\tCPU\t64 256 1 1 \t{cache}\t{weight}\n"
        f"output\t0x3\t{output_name}\tMUL_MAT\tf32\tCPU\t2001 1 1 1 \t{output}\n"
    )


@pytest.fixture
def record(tmp_path):
    """Write a run's graphs, and return the run."""

    def write(name, *graph_texts):
        (tmp_path / f"{name}.nodes").write_text("".join(graph_texts))
        return SimpleNamespace(capture=TapCapture(tmp_path / name))

    return write


def test_graphs_are_read_with_their_nodes_and_sources(record):
    first, second = observer.read_graphs(record("run", graph_text(1), graph_text(2, context=DRAFT)).capture)
    assert (first.call, first.role, first.offset) == (1, "target", 100)
    assert (second.call, second.role, second.offset) == (2, "draft", 200)
    view, write, output = first.nodes
    assert (view.part, view.digest, view.sources) == (NodeRole.VIEW, None, ())
    weight = SourceTensor("0x9", TensorStorage.WEIGHT, "blk.0.attn_k.weight", "q4_K", (256, 64, 1, 1))
    assert (write.operator, write.digest, write.sources) == ("SET_ROWS", "aa", (weight,))
    assert output.shape == (2001, 1, 1, 1)


def test_a_server_that_wrote_no_file_can_not_be_observed(tmp_path):
    with pytest.raises(ObserverUnavailable):
        list(observer.read_graphs(TapCapture(tmp_path / "run")))


def test_an_earlier_write_to_the_cache_comes_before_the_output_that_it_spoils(record):
    reference = record("reference", graph_text(1), graph_text(2), graph_text(3))
    candidate = record("candidate", graph_text(1), graph_text(2, cache="ff"), graph_text(3, output="ff"))
    graph = _find_differing_graph(reference, candidate, last_call=3)
    assert (graph.number, graph.node.name) == (1, "cache_k_l0")


def test_only_the_output_of_the_call_with_the_differing_row_counts(record):
    reference = record("reference", graph_text(1), graph_text(2))
    candidate = record("candidate", graph_text(1, output="ff"), graph_text(2, output="ff"))
    graph = _find_differing_graph(reference, candidate, last_call=2)
    assert (graph.number, graph.node.name) == (1, "result_output")


def test_a_graph_after_the_differing_row_is_not_its_cause(record):
    reference = record("reference", graph_text(1), graph_text(2))
    candidate = record("candidate", graph_text(1), graph_text(2, cache="ff"))
    assert _find_differing_graph(reference, candidate, last_call=1) is None
    assert _find_differing_graph(reference, reference, last_call=2) is None


@pytest.mark.parametrize(
    "candidate_text",
    [graph_text(0), graph_text(1, context=DRAFT), graph_text(1, output_name="result_embd")],
    ids=["another-call", "another-model", "another-output"],
)
def test_graphs_that_can_not_be_paired_explain_nothing(record, candidate_text):
    reference = record("reference", graph_text(1))
    with pytest.raises(UnexplainedDifference):
        _find_differing_graph(reference, record("candidate", candidate_text), last_call=1)
