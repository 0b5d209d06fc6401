"""A rough estimate of how long a plan takes. It is only shown, and decides nothing."""

from buildtool.verify.plan.verify_plan import CaseGroup, VerifyPlan

_ASSUMED_MODEL_BYTES = 16 * 2**30  # of a model that is not on this machine yet
_SECONDS_TO_START = 0.4
_BYTES_LOADED_A_SECOND = 2 * 2**30
# Seconds for one token and one GiB of weights: in a prompt, and generated.
_ON_A_CORE = (0.08, 0.25)
_ON_A_CARD = (0.00005, 0.001)
_GENERATED_IN_A_SCENARIO = 30
_PROMPTS_IN_A_SCENARIO = 3  # of its size; `depth` reads its tokens once
_REQUESTS_IN_THE_BASIC_CASE = 5
_SECONDS_FOR_A_TEST = 15  # an operator or a unit test


def estimate_seconds(plan: VerifyPlan, *, cores: int, on_a_card: bool) -> float:
    """Return about how long both arms take for the whole plan, with nothing stored."""
    total = 0.0
    for batch in plan.batches:
        reference_runs = 1
        candidate_runs = len(batch) * (2 if batch[0].kind == "basic" else 1)
        total += (reference_runs + candidate_runs) * _seconds_for_one_run(batch[0], cores, on_a_card)
    return total


def _seconds_for_one_run(group: CaseGroup, cores: int, on_a_card: bool) -> float:
    if group.tests:
        return _SECONDS_FOR_A_TEST * len(group.tests)
    if group.kind == "basic":
        read = group.cases[0].size
        generated = _REQUESTS_IN_THE_BASIC_CASE * group.check.settings.tokens
    else:
        read = sum(
            case.size * (1 if case.name == "depth" else _PROMPTS_IN_A_SCENARIO) for case in group.cases
        )
        generated = _GENERATED_IN_A_SCENARIO * len(group.cases)
    model_bytes = group.check.outline.model_bytes or _ASSUMED_MODEL_BYTES
    to_read, to_generate = _ON_A_CARD if on_a_card else _ON_A_CORE
    computing = model_bytes / 2**30 * (read * to_read + generated * to_generate)
    if not on_a_card:
        computing /= cores
    return _SECONDS_TO_START + model_bytes / _BYTES_LOADED_A_SECOND + computing
