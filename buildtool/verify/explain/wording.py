"""Putting the explanations of a difference in words, for the terminal and the saved report."""

import math

from buildtool.verify.result_types import CaseResult, Drift, FirstTensor, GraphTensor, Operand

Explanation = tuple[str, list[str]]
"""An explanation is a heading, and the lines of detail that go under it."""

_HIDDEN_HEADING = (
    "looking hides it: reading every node ends the difference, as with fusion, CUDA graphs or a race"
)


def describe_explanations(result: CaseResult) -> list[Explanation]:
    """Return the explanations that a result has, which are its first differing tensor and its drift."""
    explanations = []
    if result.first_tensor:
        explanations.append(_describe_first_tensor(result.first_tensor))
    explanations += [_describe_drift(drift) for drift in result.drift]
    return explanations


def _describe_first_tensor(first_tensor: FirstTensor) -> Explanation:
    """Return the explanation that names the first differing tensor, or says why none can be named."""
    tensor = first_tensor.tensor
    if first_tensor.status == "outside":
        return "no tensor differs up to the first row that does, so the cause is outside the graphs", []
    if tensor is None:
        return _HIDDEN_HEADING, []

    details = [f"{_type_and_shape(tensor)} on {tensor.buffer}, during the {first_tensor.request} request"]
    details += _describe_inputs(tensor)
    details += [f"computed by changed code: {name}" for name in first_tensor.changed_code]
    if first_tensor.status == "hidden":
        if first_tensor.computed_with:
            details.append(f"computed together with: {', '.join(first_tensor.computed_with)}")
        return _HIDDEN_HEADING, [f"first to differ when fewer are read: {_name_and_place(tensor)}", *details]
    return f"first tensor that differs: {_name_and_place(tensor)}", details


def _describe_inputs(tensor: GraphTensor) -> list[str]:
    """Return a line for each input of a tensor."""
    # Evidence from release 0.1.0 has only the inputs' names.
    if not tensor.operands:
        return [f"from {name}" for name in (*tensor.inputs, *tensor.stored_inputs)]
    lines = []
    for operand in tensor.operands:
        if operand.kind == "graph":
            lines.append(f"from {operand.name}: {_type_and_shape(operand)}")
        else:
            lines.append(f"from the {operand.kind} {operand.name}: {_type_and_shape(operand)}, not compared")
    return lines


def _type_and_shape(tensor: GraphTensor | Operand) -> str:
    shape = " x ".join(str(size) for size in tensor.shape)
    return f"{tensor.type} [{shape}]"


def _name_and_place(tensor: GraphTensor) -> str:
    """Return a tensor's name and operator, and the layer and the model that it is in."""
    operator = tensor.operator or "an input of the graph"
    layer = "" if tensor.layer is None else f"layer {tensor.layer} of "
    return f"{tensor.name}, {operator}, in {layer}the {tensor.model}"


def _describe_drift(drift: Drift) -> Explanation:
    """Return the explanation that gives the figures of a drift."""
    # The share is rounded down, so that it shows as 100% only if every top token is the same.
    same_top_share = math.floor(1000 * drift.same_top_token / drift.tokens) / 1000
    heading = f"the target over the same {drift.tokens:,} forced tokens, after prompts of up to {drift.depth:,} tokens"
    details = [
        f"KL divergence: mean {drift.mean_kl:.2g}, largest {drift.max_kl:.2g} nats",
        f"same top token: {drift.same_top_token:,} of {drift.tokens:,} ({same_top_share:.1%})",
        f"largest error in a logit: {drift.max_abs:.3g}",
    ]
    return heading, details
