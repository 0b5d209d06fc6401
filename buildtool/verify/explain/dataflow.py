"""Following a difference back through a compute graph to the node in which it arises."""

import re
from collections import Counter
from collections.abc import Callable, Collection

from buildtool.server.observer import GraphNode, NodeRole, ObservedGraph, SourceTensor
from buildtool.verify.result_types import GraphTensor, Operand

# The scheduler gives such a name to a tensor that it copied to another device.
_NAME_OF_A_COPY = re.compile(r"[^#]+#(.*)#\d+")
_AUTOMATIC_NAME = re.compile(r"(node_\d+|leaf_\d+)?( \(.*)?")
_LAYER_IN_A_NAME = re.compile(r"(?:-|_l)(\d+)(?: \(|$)")


def first_differing_lasting_node(
    reference: ObservedGraph, candidate: ObservedGraph, parts: Collection[NodeRole]
) -> GraphNode | None:
    """Return the candidate's first node that the reference has with other bytes, or None if there is none.

    The `parts` say which of the nodes that outlast a graph are looked at: cache writes, outputs or both.
    """
    reference_nodes = _nodes_by_key(reference, parts)
    for key, candidate_node in _nodes_by_key(candidate, parts).items():
        reference_node = reference_nodes.get(key)
        if reference_node and reference_node.digest != candidate_node.digest:
            return candidate_node
    return None


def have_same_outputs(reference: ObservedGraph, candidate: ObservedGraph) -> bool:
    """Return whether two graphs have outputs of the same names, types and shapes, whatever their bytes are."""
    return (
        _nodes_by_key(reference, [NodeRole.OUTPUT]).keys()
        == _nodes_by_key(candidate, [NodeRole.OUTPUT]).keys()
    )


def _nodes_by_key(graph: ObservedGraph, parts: Collection[NodeRole]) -> dict[object, GraphNode]:
    """Return the nodes of these parts in their order, by keys that stay the same if a patch rearranges the graph."""
    occurrences: Counter[object] = Counter()
    nodes_by_key: dict[object, GraphNode] = {}
    for node in graph.nodes:
        if node.part in parts:
            signature = (node.name, node.type, node.shape)
            occurrences[signature] += 1
            nodes_by_key[signature, occurrences[signature]] = node
    return nodes_by_key


def find_origin(reference: ObservedGraph, candidate: ObservedGraph, end: GraphNode) -> GraphNode:
    """Return the candidate's earliest node from which `end` is reached through nothing but nodes that differ.

    This passes over a node whose difference has no effect, and over a node that a harmless change has added.
    """
    equal_addresses = _addresses_of_equal_nodes(reference, candidate)
    differing_nodes = _upstream_nodes(candidate, end, lambda node: node.address not in equal_addresses)
    return next(node for node in differing_nodes if node.digest)


def unread_operators_before(graph: ObservedGraph, end: GraphNode) -> tuple[str, ...]:
    """Return the operators that lead to a node from the last nodes whose bytes were read."""
    unread_nodes = _upstream_nodes(graph, end, lambda node: node.digest is None)
    operators = [node.operator for node in unread_nodes if node.part is NodeRole.STEP and node != end]
    return tuple(dict.fromkeys(operators))


def describe_node(graph: ObservedGraph, node: GraphNode) -> GraphTensor:
    """Return the description of a node that goes into the results."""
    operands = tuple(_describe_operand(source) for source in node.sources)
    weight_types = [operand.type for operand in operands if operand.kind == "weight"]
    return GraphTensor(
        model=graph.role,
        name=_original_name(node.name),
        operator=None if node.part is NodeRole.INPUT else node.operator,
        layer=_find_layer(graph, node),
        shape=_short_shape(node.shape),
        type=node.type,
        buffer=node.buffer,
        inputs=tuple(_original_name(source.name) for source in node.sources if source.is_transient),
        stored_inputs=tuple(source.name for source in node.sources if not source.is_transient),
        operands=operands,
        weight_type=weight_types[0] if weight_types else None,
    )


def _describe_operand(source: SourceTensor) -> Operand:
    name = _original_name(source.name)
    # The scheduler copies a weight that is kept on the host, such as an expert's, into the graph's own memory.
    is_copied_weight = name != source.name and name.endswith(".weight")
    kind = "weight" if is_copied_weight else source.storage.value
    return Operand(name=name, kind=kind, type=source.type, shape=_short_shape(source.shape))


def _short_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a shape without the sizes of 1 at its end, but with at least two dimensions."""
    while len(shape) > 2 and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def _addresses_of_equal_nodes(reference: ObservedGraph, candidate: ObservedGraph) -> set[str]:
    """Return the addresses of the candidate's nodes whose bytes the reference has too.

    Nodes are matched by their places where the graphs are alike, and otherwise by their bytes alone.
    """
    reference_outline = [(node.name, node.shape) for node in reference.nodes]
    candidate_outline = [(node.name, node.shape) for node in candidate.nodes]
    if reference_outline != candidate_outline:
        reference_digests = {node.digest for node in reference.nodes if node.digest}
        return {node.address for node in candidate.nodes if node.digest in reference_digests}

    addresses = set()
    for reference_node, candidate_node in zip(reference.nodes, candidate.nodes, strict=True):
        if candidate_node.digest and candidate_node.digest == reference_node.digest:
            addresses.add(candidate_node.address)
    return addresses


def _upstream_nodes(
    graph: ObservedGraph, end: GraphNode, can_pass: Callable[[GraphNode], bool]
) -> list[GraphNode]:
    """Return `end` and the nodes that lead to it through only nodes that `can_pass` allows, in the graph's order."""
    sources_by_address = _link_sources(graph)
    reached_addresses = {end.address}
    nodes_to_visit = [end]
    while nodes_to_visit:
        node = nodes_to_visit.pop()
        for source in sources_by_address[node.address]:
            if source.address not in reached_addresses and can_pass(source):
                reached_addresses.add(source.address)
                nodes_to_visit.append(source)
    return [node for node in graph.nodes if node.address in reached_addresses]


def _link_sources(graph: ObservedGraph) -> dict[str, list[GraphNode]]:
    """Return the nodes that each node reads, by the address of the reading node."""
    nodes_by_address = {node.address: node for node in graph.nodes}
    latest_nodes_by_name: dict[str, GraphNode] = {}
    sources_by_address = {}
    for node in graph.nodes:
        source_nodes: list[GraphNode | None] = []
        for source in node.sources:
            if source.address in nodes_by_address:
                source_nodes.append(nodes_by_address[source.address])
            else:
                source_nodes.append(latest_nodes_by_name.get(_original_name(source.name)))
        # An input that was copied from another device comes from the node whose name it has.
        if node.part is NodeRole.INPUT:
            source_nodes.append(latest_nodes_by_name.get(_original_name(node.name)))
        else:
            latest_nodes_by_name[node.name] = node
        sources_by_address[node.address] = [source_node for source_node in source_nodes if source_node]
    return sources_by_address


def _original_name(name: str) -> str:
    """Return the name that a tensor had before the scheduler copied it to another device."""
    copy_match = _NAME_OF_A_COPY.fullmatch(name)
    return copy_match[1] if copy_match else name


def _find_layer(graph: ObservedGraph, node: GraphNode) -> int | None:
    """Return the layer that a node belongs to, which llama.cpp puts in the names of nodes, or None."""
    layer_match = _LAYER_IN_A_NAME.search(_original_name(_next_named_node(graph, node).name))
    return int(layer_match[1]) if layer_match else None


def _next_named_node(graph: ObservedGraph, node: GraphNode) -> GraphNode:
    """Return the node itself or, if llama.cpp left it unnamed, the next named node, with which it belongs."""
    if node.part is NodeRole.INPUT or node not in graph.nodes:
        return node
    for later_node in graph.nodes[graph.nodes.index(node) :]:
        if later_node.part is not NodeRole.INPUT and not _AUTOMATIC_NAME.fullmatch(later_node.name):
            return later_node
    return node
