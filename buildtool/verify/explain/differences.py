"""Explaining the differences that `verify` has found. It adds to the results, and never changes what they say."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from buildtool import events
from buildtool.changes.affected import AffectedParts
from buildtool.errors import BuildtoolError
from buildtool.verify import judge
from buildtool.verify.execute import Execution
from buildtool.verify.explain import drift, tensor
from buildtool.verify.explain.arms import Arms
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.results import CaseResult, FirstTensor
from buildtool.verify.runners import choose


def explain_differences(execution: Execution, changes: AffectedParts) -> None:
    """Name the first tensor of the difference that matters most, and measure how far the logits drift."""
    differing: dict[CaseGroup, CaseResult] = {}
    for group in execution.plan.groups:
        result = execution.outcome_of(group).result
        if result and result.verdict == "differs" and result.first_row and group.id not in execution.reused:
            differing[group] = result
    breaking = [
        group for group, result in differing.items() if judge.breaks(result, group.check.settings.require)
    ]
    suspect = next(iter(breaking or differing), None)
    for group, result in differing.items():
        explained = _explained(execution, group, result, is_suspect=group is suspect)
        if first := explained.first_tensor:
            code = _changed_code(first, changes, execution.outcome_of(group).kernels)
            explained = explained.replace(first_tensor=first.replace(changed_code=code))
        execution.outcomes[group.id] = execution.outcome_of(group).replace(result=explained)


def _changed_code(first: FirstTensor, changes: AffectedParts, launched: Collection[str]) -> tuple[str, ...]:
    """Return the changed functions that a tensor's operator and types lead to, and such kernels that were launched."""
    if first.tensor is None:
        return ()
    operators = {first.tensor.operator, *(first.computed_with or ())}
    types = {None, first.tensor.type, *(operand.type for operand in first.tensor.operands)}
    names = [
        code.name
        for code in changes.operator_code
        if code.operator in operators
        and code.tensor_type in types
        and (not code.symbol or code.symbol in launched)
    ]
    return tuple(dict.fromkeys(names))


def _explained(execution: Execution, group: CaseGroup, result: CaseResult, *, is_suspect: bool) -> CaseResult:
    setup = execution.setup
    case = choose.server_case(setup, group, execution.outcome_of(group))
    arms = Arms(setup.pair.reference, setup.pair.candidate, case, setup.timeout)
    if is_suspect and result.first_row:
        with _as_note(f"No tensor is named on {case.title}"):
            result = result.replace(first_tensor=tensor.first(arms, result.first_row))
    # Where no bit may change, one quick measure is enough: scenarios are slow, and end at a difference.
    if group.check.settings.require != "bitwise" or (is_suspect and case.is_basic):
        with _as_note(f"No KL divergence is given on {case.title}"):
            result = result.replace(drift=(drift.measure(arms),))
    return result


@contextmanager
def _as_note(what: str) -> Iterator[None]:
    """Turn any failure into a note, since the verdict must be given whatever becomes of its explanation."""
    try:
        yield
    except BuildtoolError as error:
        events.note(f"{what}: {error.message}" + (f" Log: {error.log}" if error.log else ""))
    except Exception as error:
        events.note(f"{what}: {error}.")
