"""Explanations in words, for the terminal and the saved report. Each is a heading and then its details."""

import math

from buildtool.verify.results import CaseResult, Drift, FirstTensor, Operand, Tensor

_HIDDEN = "looking hides it: reading every node ends the difference, as with fusion, CUDA graphs or a race"


def of(case: CaseResult) -> list[tuple[str, list[str]]]:
    said = [_first_tensor(case.first_tensor)] if case.first_tensor else []
    return said + [_drift(drift) for drift in case.drift]


def _first_tensor(first: FirstTensor) -> tuple[str, list[str]]:
    tensor = first.tensor
    if first.status == "outside":
        return "no tensor differs up to the first row that does, so the cause is outside the graphs", []
    if tensor is None:
        return _HIDDEN, []
    details = [f"{_type_and_shape(tensor)} on {tensor.buffer}, during the {first.request} request"]
    details += _inputs(tensor)
    details += [f"computed by changed code: {name}" for name in first.changed_code]
    if first.status == "hidden":
        if first.computed_with:
            details.append(f"computed together with: {', '.join(first.computed_with)}")
        return _HIDDEN, [f"first to differ when fewer are read: {_place(tensor)}", *details]
    return f"first tensor that differs: {_place(tensor)}", details


def _inputs(tensor: Tensor) -> list[str]:
    """Return a line for each input. Evidence of 0.1.0 has only their names."""
    if not tensor.operands:
        return [f"from {name}" for name in (*tensor.inputs, *tensor.stored_inputs)]
    lines = []
    for operand in tensor.operands:
        if operand.kind == "graph":
            lines.append(f"from {operand.name}: {_type_and_shape(operand)}")
        else:
            lines.append(f"from the {operand.kind} {operand.name}: {_type_and_shape(operand)}, not compared")
    return lines


def _type_and_shape(tensor: Tensor | Operand) -> str:
    return f"{tensor.type} [{' x '.join(map(str, tensor.shape))}]"


def _place(tensor: Tensor) -> str:
    layer = "" if tensor.layer is None else f"layer {tensor.layer} of "
    return f"{tensor.name}, {tensor.operator or 'an input of the graph'}, in {layer}the {tensor.model}"


def _drift(drift: Drift) -> tuple[str, list[str]]:
    share = math.floor(1000 * drift.same_top_token / drift.tokens) / 1000  # 100% only if it is all
    return (
        f"the target over the same {drift.tokens:,} forced tokens, after prompts of up to {drift.depth:,}",
        [
            f"KL divergence: mean {drift.mean_kl:.2g}, largest {drift.max_kl:.2g} nats",
            f"same top token: {drift.same_top_token:,} of {drift.tokens:,} ({share:.1%})",
            f"largest error in a logit: {drift.max_abs:.3g}",
        ],
    )
