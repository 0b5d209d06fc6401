"""Explaining the differences that `verify` has found. This adds to the results, and never changes their verdicts."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from buildtool import events
from buildtool.changes.affected import AffectedParts
from buildtool.errors import BuildtoolError
from buildtool.verify import judge
from buildtool.verify.execute import Execution
from buildtool.verify.explain.drift import measure_drift
from buildtool.verify.explain.first_tensor import find_first_tensor
from buildtool.verify.explain.rerun import CaseRerunner
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.result_types import CaseResult, FirstTensor
from buildtool.verify.runners.choose_runner import case_to_repeat


def explain_differences(execution: Execution, changes: AffectedParts) -> None:
    """Add to the outcomes the first tensor of the difference that matters most, and how far the logits drift."""
    differing_results: dict[CaseGroup, CaseResult] = {}
    for group in execution.plan.groups:
        result = execution.outcome_of(group).result
        if result and result.verdict == "differs" and result.first_row and group.id not in execution.reused:
            differing_results[group] = result

    main_group = _most_important_group(differing_results)
    for group, result in differing_results.items():
        outcome = execution.outcome_of(group)
        explained_result = _explain_result(execution, group, result, is_main_difference=group is main_group)
        first_tensor = explained_result.first_tensor
        if first_tensor:
            changed_code = _find_changed_code(first_tensor, changes, outcome.kernels)
            first_tensor = first_tensor.replace(changed_code=changed_code)
            explained_result = explained_result.replace(first_tensor=first_tensor)
        execution.outcomes[group.id] = execution.outcome_of(group).replace(result=explained_result)


def _most_important_group(differing_results: Mapping[CaseGroup, CaseResult]) -> CaseGroup | None:
    """Return the first group that breaks its requirement, or else the first group that differs at all."""
    for group, result in differing_results.items():
        if judge.breaks_requirement(result, group.check.settings.require):
            return group
    return next(iter(differing_results), None)


def _find_changed_code(
    first_tensor: FirstTensor, changes: AffectedParts, launched_kernels: Collection[str]
) -> tuple[str, ...]:
    """Return the names of the changed functions and launched kernels that a tensor's operator and types lead to."""
    tensor = first_tensor.tensor
    if tensor is None:
        return ()
    operators = {tensor.operator}
    operators.update(first_tensor.computed_with or ())
    tensor_types = {tensor.type}
    tensor_types.update(operand.type for operand in tensor.operands)

    names = []
    for code in changes.operator_code:
        if code.operator not in operators:
            continue
        if code.tensor_type is not None and code.tensor_type not in tensor_types:
            continue
        if code.symbol and code.symbol not in launched_kernels:
            continue
        names.append(code.name)
    return tuple(dict.fromkeys(names))


def _explain_result(
    execution: Execution, group: CaseGroup, result: CaseResult, *, is_main_difference: bool
) -> CaseResult:
    """Return a result with those explanations that are worth their further runs of both builds."""
    setup = execution.setup
    case = case_to_repeat(setup, group, execution.outcome_of(group))
    rerunner = CaseRerunner(setup.pair.reference, setup.pair.candidate, case, setup.timeout)
    if is_main_difference and result.first_row:
        with _failure_as_note(f"No tensor is named on {case.title}"):
            result = result.replace(first_tensor=find_first_tensor(rerunner, result.first_row))
    # Where no bit may change, one quick measure is enough: scenarios are slow, and end at a difference.
    if group.check.settings.require != "bitwise" or (is_main_difference and case.is_basic):
        with _failure_as_note(f"No KL divergence is given on {case.title}"):
            result = result.replace(drift=(measure_drift(rerunner),))
    return result


@contextmanager
def _failure_as_note(heading: str) -> Iterator[None]:
    """Turn any failure into a note, since the verdict must be given whatever becomes of its explanation."""
    try:
        yield
    except BuildtoolError as error:
        log_note = f" Log: {error.log}" if error.log else ""
        events.note(f"{heading}: {error.message}{log_note}")
    except Exception as error:
        events.note(f"{heading}: {error}.")
