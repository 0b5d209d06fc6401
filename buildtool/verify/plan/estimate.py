"""A rough estimate of how long a plan takes. It is only shown, and decides nothing."""

from typing import NamedTuple

from buildtool.verify.cases.scenarios import DEPTH
from buildtool.verify.plan.verify_plan import CaseGroup, VerifyPlan


class _TokenCost(NamedTuple):
    """The seconds that one token takes for each GiB of weights."""

    in_prompt: float
    generated: float


_COST_ON_A_CORE = _TokenCost(in_prompt=0.08, generated=0.25)
_COST_ON_A_CARD = _TokenCost(in_prompt=0.00005, generated=0.001)

# This size is assumed for a model that is not on this machine yet.
_ASSUMED_MODEL_BYTES = 16 * 2**30
_SECONDS_TO_START = 0.4
_BYTES_LOADED_A_SECOND = 2 * 2**30
_TOKENS_GENERATED_IN_A_SCENARIO = 30
# A scenario reads this many prompts of its size, except that `depth` reads its tokens once.
_PROMPTS_IN_A_SCENARIO = 3
_REQUESTS_IN_THE_BASIC_CASE = 5
# A test is all the cases of one operator, or one unit test.
_SECONDS_FOR_A_TEST = 15
# With this many cores, tests and the servers of small or thin models run side by side on a card.
_CORES_FOR_SIDE_BY_SIDE = 8
_SPEED_UP_SIDE_BY_SIDE = 3


def estimate_seconds(plan: VerifyPlan, *, cores: int, on_a_card: bool) -> float:
    """Return about how many seconds both arms take for the whole plan, with nothing stored."""
    return sum(estimate_group_seconds(plan, cores=cores, on_a_card=on_a_card).values())


def estimate_group_seconds(plan: VerifyPlan, *, cores: int, on_a_card: bool) -> dict[str, float]:
    """Return about how many seconds each group takes, by its id. A batch's first group also runs the reference."""
    seconds_by_id = {}
    for batch in plan.batches:
        first_group = batch[0]
        # A stand-in runs only in place of cases that did not fit the card.
        is_stand_in = first_group.check.stands_in_for is not None
        run_seconds = 0 if is_stand_in else _seconds_for_one_run(first_group, cores, on_a_card)
        if on_a_card and cores >= _CORES_FOR_SIDE_BY_SIDE and _can_share_the_card(first_group):
            run_seconds /= _SPEED_UP_SIDE_BY_SIDE
        candidate_runs = 2 if first_group.kind == "basic" else 1
        for group in batch:
            reference_runs = 1 if group is first_group else 0
            seconds_by_id[group.id] = (reference_runs + candidate_runs) * run_seconds
    return seconds_by_id


def _can_share_the_card(group: CaseGroup) -> bool:
    return bool(group.tests) or group.check.is_thin or group.check.outline.has_small_models


def _seconds_for_one_run(group: CaseGroup, cores: int, on_a_card: bool) -> float:
    """Return about how many seconds one build takes to run a group once."""
    if group.tests:
        return _SECONDS_FOR_A_TEST * len(group.tests)

    prompt_tokens, generated_tokens = _count_tokens(group)
    model_bytes = group.check.outline.model_bytes or _ASSUMED_MODEL_BYTES
    return estimate_server_seconds(
        model_bytes, prompt_tokens, generated_tokens, cores=cores, on_a_card=on_a_card
    )


def estimate_server_seconds(
    model_bytes: int, prompt_tokens: int, generated_tokens: int, *, cores: int, on_a_card: bool
) -> float:
    """Return about how many seconds a server takes to load its models, read prompts and generate."""
    cost = _COST_ON_A_CARD if on_a_card else _COST_ON_A_CORE
    seconds_per_gib = prompt_tokens * cost.in_prompt + generated_tokens * cost.generated
    computing_seconds = model_bytes / 2**30 * seconds_per_gib
    if not on_a_card:
        computing_seconds /= cores
    return _SECONDS_TO_START + model_bytes / _BYTES_LOADED_A_SECOND + computing_seconds


def _count_tokens(group: CaseGroup) -> tuple[int, int]:
    """Return about how many tokens a group's server reads in prompts, and how many it generates."""
    if group.kind == "basic":
        return group.cases[0].size, _REQUESTS_IN_THE_BASIC_CASE * group.check.settings.tokens
    prompt_tokens = 0
    for case in group.cases:
        prompt_count = 1 if case.name == DEPTH else _PROMPTS_IN_A_SCENARIO
        prompt_tokens += case.size * prompt_count
    return prompt_tokens, _TOKENS_GENERATED_IN_A_SCENARIO * len(group.cases)
