"""Deciding what it means when a group runs out of VRAM.

People serve on a full card. Only a profile as its user wrote it, alone on the card, is bound to fit.
"""

from collections.abc import Iterator, Mapping

from buildtool.system import diagnosis, gpu
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.plan.verify_plan import CaseGroup, VerifyPlan
from buildtool.verify.runners.protocol import GroupOutcome

# This includes the model's caches and CUDA's own context, with room to spare.
_VRAM_FOR_A_SMALL_MODEL_MIB = 4096
# This holds the caches and buffers for 160,000 tokens, and a switch's copy of the weights.
_VRAM_BESIDE_A_THIN_MODEL_MIB = 7168
_MOST_NAMED_VARIABLES = 2


def ample_vram_mib(check: ProfileCheck) -> int | None:
    """Return the free VRAM that should be ample for a profile's server, or None if no figure is known."""
    model_bytes = check.outline.model_bytes
    # A stand-in has a user's flags, which may ask for any amount.
    if model_bytes is None or check.stands_in_for:
        return None
    if check.is_thin:
        return model_bytes // 2**20 + _VRAM_BESIDE_A_THIN_MODEL_MIB
    return _VRAM_FOR_A_SMALL_MODEL_MIB if check.outline.has_small_models else None


def has_run_out_of_vram(outcome: GroupOutcome) -> bool:
    """Return whether either arm ran out of VRAM in a group that showed no difference."""
    if any(case.outcome in ("differs", "race") for case in outcome.cases):
        return False
    return any(diagnosis.describe_vram_shortage() in (case.reason or "") for case in outcome.cases)


def is_bound_to_fit(group: CaseGroup) -> bool:
    """Return whether it is the candidate's fault if a group that is alone on the card runs out of VRAM.

    That is so for a user's own profile and variants, and for an added profile on a card with ample room.
    """
    if not group.check.is_added:
        return group.variant not in group.check.switches
    ample_mib = ample_vram_mib(group.check)
    return ample_mib is not None and gpu.read_least_free_mib(group.check.outline.flags.env) >= ample_mib


def list_what_did_not_fit(plan: VerifyPlan, outcomes: Mapping[str, GroupOutcome]) -> Iterator[str]:
    """Yield a few words for the verdict's line on each profile, switch or test that was left out for lack of VRAM."""
    short_groups = [
        group
        for group in plan.groups
        if group.id in outcomes
        and has_run_out_of_vram(outcomes[group.id])
        and outcomes[group.id].passes(group.check.settings.require)
    ]
    short_profiles = {group.check for group in short_groups if not group.variant and not group.tests}
    for group in short_groups:
        profile_name = group.check.outline.name
        if group.tests:
            yield f"the {group.cases[0].name}, for lack of VRAM"
        elif group.check in short_profiles:
            yield f"profile {profile_name}, for lack of VRAM"
        else:
            words = f"{describe_variant(group.variant)} on profile {profile_name}, for lack of VRAM"
            if _has_passed_on_a_stand_in(plan, outcomes, group):
                words += " (a thin copy of the profile was checked instead)"
            yield words


def describe_variant(variant: Mapping[str, str]) -> str:
    """Return a variant's variables for the verdict's line. If there are many, only the first few are named."""
    settings = [f"{name}={value}" for name, value in variant.items()]
    if len(settings) <= _MOST_NAMED_VARIABLES + 1:
        return " ".join(settings)
    named = " ".join(settings[:_MOST_NAMED_VARIABLES])
    return f"{named} with {len(settings) - _MOST_NAMED_VARIABLES} more variables"


def _has_passed_on_a_stand_in(
    plan: VerifyPlan, outcomes: Mapping[str, GroupOutcome], group: CaseGroup
) -> bool:
    """Return whether a thin copy of a group's profile was compared in the group's variant, with no case left."""
    has_compared = False
    for other in plan.groups:
        if other.check.stands_in_for is not group.check or other.variant != group.variant:
            continue
        outcome = outcomes.get(other.id)
        if (
            outcome is None
            or has_run_out_of_vram(outcome)
            or not outcome.passes(other.check.settings.require)
        ):
            return False
        has_compared = has_compared or outcome.result is not None
    return has_compared
