"""Finding the first tensor whose bytes differ.

A first pair of runs reads only what each graph leaves behind. That finds the first graph that differs, however
long before the first differing row it ran. A second pair of runs reads every node of that one graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool.server import observer
from buildtool.server.observer import GraphNode, NodeRole, ObservationLevel, ObservedGraph
from buildtool.server.tap import CapturedRow
from buildtool.state import store
from buildtool.verify.cases.record_replay import ReplayWorkload
from buildtool.verify.cases.request_session import Exchange
from buildtool.verify.compare import compare_runs, first_differing_row
from buildtool.verify.explain import dataflow
from buildtool.verify.explain.rerun import ARM_NAMES, ArmName, CaseRerunner, UnexplainedDifference
from buildtool.verify.result_types import FirstTensor, RowDifference
from buildtool.verify.runners.server_run import ServerRun

_PURPOSE_OF_LEVEL = {
    ObservationLevel.LASTING: "to find the first graph that differs",
    ObservationLevel.EVERY: "reading every node of that graph",
    ObservationLevel.FORKS: "with that graph's kernels left fused",
}
# The observer takes this in place of a graph's number when no graph is to be read more closely.
_NO_GRAPH = -1


@dataclass(frozen=True)
class _DifferingGraph:
    """The first graph that leaves something different behind, as each build computed it."""

    number: int
    reference: ObservedGraph
    candidate: ObservedGraph
    # The candidate's first cache write or output that differs.
    node: GraphNode


@dataclass(frozen=True)
class _GraphObserver:
    """Runs both builds with the observer library, which digests the nodes of their graphs."""

    rerunner: CaseRerunner
    libraries: dict[ArmName, Path]
    folder: Path

    def run_both(
        self, exchanges: Sequence[Exchange], graph_number: int, level: ObservationLevel
    ) -> tuple[ServerRun, ServerRun]:
        """Return a run of the reference and a run of the candidate, in which one graph is read at this level."""

        def run_arm(arm: ArmName) -> ServerRun:
            capture = observer.make_observing_capture(
                self.folder / f"{arm}-{level}", self.libraries[arm], graph_number, level
            )
            return self.rerunner.rerun(arm, ReplayWorkload(exchanges), capture, _PURPOSE_OF_LEVEL[level])

        return run_arm("reference"), run_arm("candidate")


def find_first_tensor(rerunner: CaseRerunner, first_row: RowDifference) -> FirstTensor:
    """Return where in the graphs the first differing row arises.

    Raises `UnexplainedDifference`, a server's `SmokeError`, or the observer's error if it can't be built.
    """
    libraries = {arm: observer.compile_observer(rerunner.build_of(arm)) for arm in ARM_NAMES}
    with store.scratch_folder("explain") as folder:
        graph_observer = _GraphObserver(rerunner, libraries, folder)
        exchanges = _exchanges_through(rerunner.reference_exchanges(), first_row.request)
        reference_run, candidate_run = graph_observer.run_both(exchanges, _NO_GRAPH, ObservationLevel.LASTING)
        if compare_runs(reference_run, candidate_run).is_equal:
            return FirstTensor(status="hidden")

        decode_call = _decode_call_of_row(candidate_run, first_differing_row(reference_run, candidate_run))
        graph = _find_differing_graph(reference_run, candidate_run, decode_call)
        if graph is None:
            return FirstTensor(status="outside")
        return _look_inside_graph(graph_observer, candidate_run, graph, decode_call)


def _look_inside_graph(
    graph_observer: _GraphObserver, candidate_run: ServerRun, graph: _DifferingGraph, decode_call: int
) -> FirstTensor:
    """Run both builds again up to the first differing graph, and return the node in which the difference arises."""
    offset = graph.candidate.offset
    begun_exchanges = [exchange for exchange in candidate_run.exchanges if exchange.span[0] <= offset]
    first_tensor = FirstTensor(
        status="hidden",
        request=_exchange_at_offset(begun_exchanges, offset).request.name,
        graph=graph.number,
        tensor=dataflow.describe_node(graph.candidate, graph.node),
    )
    # Reading every node prevents fusion, which can hide the difference. Fewer nodes are then read.
    for level in (ObservationLevel.EVERY, ObservationLevel.FORKS):
        closer_reference_run, closer_candidate_run = graph_observer.run_both(
            begun_exchanges, graph.number, level
        )
        closer_graph = _find_differing_graph(closer_reference_run, closer_candidate_run, decode_call)
        if closer_graph is None:
            continue
        if closer_graph.number != graph.number:
            raise UnexplainedDifference("another graph differed first on the next run, as in a race")
        node = dataflow.find_origin(closer_graph.reference, closer_graph.candidate, closer_graph.node)
        first_tensor = first_tensor.replace(tensor=dataflow.describe_node(closer_graph.candidate, node))
        if level is ObservationLevel.EVERY:
            return first_tensor.replace(status="found")
        return first_tensor.replace(
            computed_with=dataflow.unread_operators_before(closer_graph.candidate, node)
        )
    return first_tensor


def _exchange_at_offset(begun_exchanges: Sequence[Exchange], offset: int) -> Exchange:
    """Return the first exchange that had not ended at an offset in the capture, or else the last exchange."""
    for exchange in begun_exchanges:
        if offset < exchange.span[1]:
            return exchange
    return begun_exchanges[-1]


def _exchanges_through(exchanges: Sequence[Exchange], request_name: str) -> Sequence[Exchange]:
    """Return the exchanges up to and including the last whose request has this name."""
    indexes = [index for index, exchange in enumerate(exchanges) if exchange.request.name == request_name]
    return exchanges[: max(indexes) + 1]


def _decode_call_of_row(run: ServerRun, row: CapturedRow | None) -> int:
    """Return the number of the decode call that output a row.

    It is the last call of the row's model before the tap recorded the row. For a row that the candidate
    never computed, which is given as None, it is the run's last call.
    """
    graphs = observer.read_graphs(run.capture)
    if row is None:
        return max(graph.call for graph in graphs)
    earlier_calls = [graph.call for graph in graphs if graph.role == row.role and graph.offset <= row.offset]
    return max(earlier_calls, default=0)


def _find_differing_graph(
    reference_run: ServerRun, candidate_run: ServerRun, last_call: int
) -> _DifferingGraph | None:
    """Return the first graph that differs, up to the end of a decode call, or None if none does."""
    graph_pairs = zip(
        observer.read_graphs(reference_run.capture), observer.read_graphs(candidate_run.capture), strict=False
    )
    for number, (reference, candidate) in enumerate(graph_pairs):
        if candidate.call > last_call:
            break
        if reference.call != candidate.call or reference.role != candidate.role:
            raise UnexplainedDifference("the two builds divide the same tokens into different batches")

        # The outputs of earlier calls are left to the tap, which found them equal and knows which of them
        # have no fixed order.
        is_last_call = candidate.call == last_call
        parts = (NodeRole.CACHE, NodeRole.OUTPUT) if is_last_call else (NodeRole.CACHE,)
        node = dataflow.first_differing_lasting_node(reference, candidate, parts)
        if node:
            return _DifferingGraph(number, reference, candidate, node)
        if is_last_call and not dataflow.have_same_outputs(reference, candidate):
            raise UnexplainedDifference(
                "the two builds' graphs have different outputs, which can't be paired"
            )
    return None
