"""Compiles the graph observer for a server's own tree, and reads the graphs that it recorded.

The observer, observer.c, is preloaded beside the logits tap. It lists the nodes of each ggml graph, with
digests of their results.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum, StrEnum
from pathlib import Path

from buildtool.builder import compilers
from buildtool.server import tap
from buildtool.server.server_build import ServerBuild
from buildtool.server.tap import ModelRole, TapCapture
from buildtool.source.gitstore import GitStore
from buildtool.state import store

_SOURCE = Path(__file__).with_name("observer.c")
_HEADERS = "ggml/include"
_FIELDS_OF_A_SOURCE = 5


class ObserverUnavailable(Exception):
    """A server's graphs can't be observed. The text says why."""


class ObservationLevel(IntEnum):
    """How many of a graph's nodes the observer reads the results of."""

    LASTING = 0  # the graph's writes to caches, and its outputs
    FORKS = 1  # also each result that several nodes use, which leaves most kernels fused
    EVERY = 2


class NodeRole(StrEnum):
    """The role of a tensor in its graph."""

    INPUT = "input"  # filled by the host, or copied from another device
    VIEW = "view"  # it computes nothing
    STEP = "step"
    CACHE = "cache"  # a write to the KV cache or to a recurrent state, under that tensor's name
    OUTPUT = "output"


class TensorStorage(StrEnum):
    """Where the bytes of a tensor are kept."""

    GRAPH = "graph"  # only while its graph runs
    WEIGHT = "weight"
    CACHE = "cache"


@dataclass(frozen=True)
class SourceTensor:
    """A tensor that a node reads. A view of a weight or a cache has that tensor's name, and its own shape."""

    address: str
    storage: TensorStorage
    name: str
    type: str
    shape: tuple[int, ...]

    @property
    def is_transient(self) -> bool:
        """Return whether the tensor exists only while its graph runs."""
        return self.storage is TensorStorage.GRAPH


@dataclass(frozen=True)
class GraphNode:
    """A tensor of a graph, with the operation that computed it."""

    part: NodeRole
    address: str  # tells the node from the others of its graph
    name: str
    operator: str
    type: str
    buffer: str
    shape: tuple[int, ...]
    digest: str | None  # of the node's result; None if that was not read
    sources: tuple[SourceTensor, ...] = ()


@dataclass(frozen=True)
class ObservedGraph:
    """The graph of one micro-batch of a decode call."""

    call: int
    role: ModelRole
    offset: int  # the size of the capture when the graph began
    nodes: list[GraphNode]


def compile_observer(server: ServerBuild) -> Path:
    """Return the compiled observer for a server, or raise `ObserverUnavailable`.

    The observer reads ggml's structures, so it needs the headers of the server's own tree.
    """
    if not (server.built and server.tree):
        raise ObserverUnavailable(f"{server.binary} was not built here, so its ggml's headers are unknown")
    git = GitStore()
    headers = git.list_files(server.tree, _HEADERS)
    if f"{_HEADERS}/ggml-backend.h" not in headers:
        raise ObserverUnavailable(f"the tree has no {_HEADERS}/ggml-backend.h")
    with store.scratch_folder("headers") as scratch:
        git.check_out_files(server.tree, headers, scratch / "tree")
        version = store.digest_json(
            [store.cached_sha256(_SOURCE), git.run_for_text("ls-tree", server.tree, _HEADERS)]
        )
        flags = [f"-I{scratch / 'tree' / _HEADERS}", "-Werror=implicit-function-declaration"]
        if git.grep(server.tree, "GGML_TENSOR_FLAG_COMPUTE", _HEADERS):
            flags.append("-DHAS_COMPUTE_FLAG")
        return compilers.compile_preload_library(_SOURCE, version, "the observer of graphs", flags)


def make_observing_capture(
    path: Path, observer: Path, graph: int = -1, level: ObservationLevel = ObservationLevel.LASTING
) -> TapCapture:
    """Return a capture that also records graphs.

    By default it records every graph. Given the number of a `graph`, it records the graphs up to that graph,
    which is read at `level`.
    """
    capture = TapCapture(path, beside=observer, kept_bytes=0)
    settings = {
        "BUILDTOOL_OBSERVE": str(_nodes_file(capture)),
        "BUILDTOOL_OBSERVE_GRAPH": str(graph),
        "BUILDTOOL_OBSERVE_LEVEL": str(level.value),
    }
    return replace(capture, settings=settings)


def read_graphs(capture: TapCapture) -> Iterator[ObservedGraph]:
    """Yield the graphs of a run, one at a time."""
    if not _nodes_file(capture).exists():
        raise ObserverUnavailable("the server computed no graph through a shared libggml")
    graph = None
    with _nodes_file(capture).open(errors="replace") as lines:
        for line in lines:
            kind, *fields = line.rstrip("\n").split("\t")
            if kind == "graph":
                if graph:
                    yield graph
                call, context, offset = map(int, fields)
                graph = ObservedGraph(call, tap.role_of_context(context), offset, [])
            elif graph:
                graph.nodes.append(_parse_node(NodeRole(kind), fields))
    if graph:
        yield graph


def _nodes_file(capture: TapCapture) -> Path:
    return capture.path.with_suffix(".nodes")


def _parse_node(part: NodeRole, fields: list[str]) -> GraphNode:
    address, name, operator, type_name, buffer, shape, digest, *source_fields = fields
    sources = []
    for start in range(0, len(source_fields), _FIELDS_OF_A_SOURCE):
        sources.append(_parse_source(*source_fields[start : start + _FIELDS_OF_A_SOURCE]))
    return GraphNode(
        part, address, name, operator, type_name, buffer, _parse_shape(shape), digest or None, tuple(sources)
    )


def _parse_source(address: str, storage: str, name: str, type_name: str, shape: str) -> SourceTensor:
    return SourceTensor(address, TensorStorage(storage), name, type_name, _parse_shape(shape))


def _parse_shape(field: str) -> tuple[int, ...]:
    return tuple(map(int, field.split()))
