"""Following a difference back through a graph to the node in which it arises."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from buildtool.server.observer import Graph, Node, Part, Source
from buildtool.verify.results import Operand, Tensor

_COPY = re.compile(r"[^#]+#(.*)#\d+")  # the scheduler's name for a tensor that it took to another device
_UNNAMED = re.compile(r"(node_\d+|leaf_\d+)?( \(.*)?")
_LAYER = re.compile(r"(?:-|_l)(\d+)(?: \(|$)")


def first_lasting(reference: Graph, candidate: Graph, parts: Collection[Part]) -> Node | None:
    """Return the candidate's first cache write or output, of these parts, that the reference has with other bytes."""
    expected = dict(_lasting(reference, parts))
    pairs = ((expected.get(key), node) for key, node in _lasting(candidate, parts))
    return next((node for twin, node in pairs if twin and twin.digest != node.digest), None)


def have_same_outputs(reference: Graph, candidate: Graph) -> bool:
    return dict(_lasting(reference, [Part.OUTPUT])).keys() == dict(_lasting(candidate, [Part.OUTPUT])).keys()


def _lasting(graph: Graph, parts: Collection[Part]) -> Iterator[tuple[object, Node]]:
    """Yield each with a key by which it is found in a graph that a patch has rearranged."""
    seen: Counter[object] = Counter()
    for node in graph.nodes:
        if node.part in parts:
            key = (node.name, node.type, node.shape)
            seen[key] += 1
            yield (key, seen[key]), node


def origin(reference: Graph, candidate: Graph, end: Node) -> Node:
    """Return the earliest node from which `end` is reached through nothing but nodes that differ.

    So a node whose difference has no effect is passed over, as is one that a harmless change has added.
    """
    equal = _equal(reference, candidate)
    upstream = _upstream(candidate, end, lambda node: node.address not in equal)
    return next(node for node in upstream if node.digest)


def computed_with(graph: Graph, end: Node) -> tuple[str, ...]:
    """Return the operators that lead to a node from the last ones that were read."""
    unread = _upstream(graph, end, lambda node: node.digest is None)
    return tuple(dict.fromkeys(node.operator for node in unread if node.part is Part.STEP and node != end))


def describe(graph: Graph, node: Node) -> Tensor:
    operands = tuple(map(_operand, node.sources))
    return Tensor(
        model=graph.role,
        name=_original(node.name),
        operator=None if node.part is Part.INPUT else node.operator,
        layer=_layer(graph, node),
        shape=_short_shape(node.shape),
        type=node.type,
        buffer=node.buffer,
        inputs=tuple(_original(source.name) for source in node.sources if source.is_transient),
        stored_inputs=tuple(source.name for source in node.sources if not source.is_transient),
        operands=operands,
        weight_type=next((operand.type for operand in operands if operand.kind == "weight"), None),
    )


def _operand(source: Source) -> Operand:
    name = _original(source.name)
    # The scheduler copies a weight that is kept on the host, such as an expert's, into the graph's own memory.
    is_copied_weight = name != source.name and name.endswith(".weight")
    kind = "weight" if is_copied_weight else source.storage.value
    return Operand(name=name, kind=kind, type=source.type, shape=_short_shape(source.shape))


def _short_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a shape without the sizes of 1 at its end, but with at least two dimensions."""
    while len(shape) > 2 and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def _equal(reference: Graph, candidate: Graph) -> set[str]:
    """Return the addresses of the candidate's nodes whose bytes the reference has too.

    Nodes are matched by their places where the graphs are alike, and otherwise by their bytes alone.
    """

    def outline(graph: Graph) -> list[object]:
        return [(node.name, node.shape) for node in graph.nodes]

    if outline(reference) == outline(candidate):
        pairs = zip(reference.nodes, candidate.nodes, strict=True)
        return {node.address for twin, node in pairs if node.digest and node.digest == twin.digest}
    known = {node.digest for node in reference.nodes if node.digest}
    return {node.address for node in candidate.nodes if node.digest in known}


def _upstream(graph: Graph, end: Node, passes: Callable[[Node], bool]) -> list[Node]:
    """Return `end` and the nodes that lead to it through only such as pass, in the graph's order."""
    by_address = {node.address: node for node in graph.nodes}
    by_name: dict[str, Node] = {}
    sources: dict[str, list[Node | None]] = {}
    for node in graph.nodes:
        sources[node.address] = [
            by_address.get(source.address) or by_name.get(_original(source.name)) for source in node.sources
        ]
        if node.part is Part.INPUT:
            sources[node.address].append(by_name.get(_original(node.name)))
        else:
            by_name[node.name] = node
    reached, due = {end.address}, [end]
    while due:
        for source in sources[due.pop().address]:
            if source and source.address not in reached and passes(source):
                reached.add(source.address)
                due.append(source)
    return [node for node in graph.nodes if node.address in reached]


def _original(name: str) -> str:
    copy = _COPY.fullmatch(name)
    return copy[1] if copy else name


def _layer(graph: Graph, node: Node) -> int | None:
    """llama.cpp puts the layer in a node's name. A node that it left unnamed belongs with the next named one."""
    onward = itertools.dropwhile(lambda each: each != node, graph.nodes)
    if node.part is not Part.INPUT:
        onward = itertools.dropwhile(
            lambda each: each.part is Part.INPUT or _UNNAMED.fullmatch(each.name), onward
        )
    found = _LAYER.search(_original(next(onward, node).name))
    return int(found[1]) if found else None
