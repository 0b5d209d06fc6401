"""Adding to a plan the cases in which a build is known to differ.

A single rule then clears every recorded difference: its case was repeated, and passed.
"""

from collections.abc import Sequence

from buildtool import vault
from buildtool.errors import SmokeError
from buildtool.models import files
from buildtool.recipe.schema import Variant, Verify
from buildtool.server.profile import Profile
from buildtool.verify import evidence_store
from buildtool.verify.evidence import Evidence, ProfileFacts, Settings
from buildtool.verify.evidence_store import Difference
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.results import BASIC

_WHY = "An earlier check saw a difference here."


def checks_to_repeat(
    differences: Sequence[Difference], planned_checks: Sequence[ProfileCheck]
) -> list[ProfileCheck]:
    """Return a check for each difference that no planned check would repeat, if its models are on this machine."""
    added_checks: list[ProfileCheck] = []
    for difference in differences:
        evidence = difference.evidence
        if evidence is None:
            continue
        variant = difference.result.variant
        if any(_repeats_case(check, evidence, variant) for check in (*planned_checks, *added_checks)):
            continue
        profile = _restore_profile(difference, evidence.profile)
        if profile is not None:
            settings = _settings_to_repeat(difference, evidence.settings, planned_checks[0].settings)
            added_checks.append(ProfileCheck.of_profile(profile, settings, _WHY))
    return added_checks


def _settings_to_repeat(
    difference: Difference, earlier_settings: Settings, current_settings: Verify
) -> Verify:
    """Return the settings of the earlier check, narrowed to the variant that differed.

    They have the current requirement, and they ask for scenarios only if a scenario differed.
    """
    has_scenario_differed = any(
        case.verdict == "differs" and case.name != BASIC for case in difference.result.cases
    )
    section = earlier_settings.section()
    section["variants"] = (Variant(env=difference.result.variant),)
    section["require"] = current_settings.require
    section["quick"] = current_settings.quick or not has_scenario_differed
    return Verify.model_validate(section)


def _repeats_case(check: ProfileCheck, earlier_evidence: Evidence, variant: dict[str, str]) -> bool:
    """Return whether a check runs the same models, flags and requests as earlier evidence, in this variant."""
    if variant not in check.variants:
        return False
    planned_id = evidence_store.run_id(ProfileFacts.of(check.profile), Settings.of(check.settings))
    earlier_id = evidence_store.run_id(earlier_evidence.profile, earlier_evidence.settings)
    return planned_id == earlier_id


def _restore_profile(difference: Difference, facts: ProfileFacts) -> Profile | None:
    """Return the profile on which a difference was seen, or None if any of its files or secrets is gone or changed."""
    if not difference.model_paths:
        return None
    values = (*facts.args, *facts.env.values(), *difference.result.variant.values())
    if not all(vault.can_reveal(value) for value in values):
        return None
    try:
        models = [files.named(str(path)) for path in difference.model_paths]
    except SmokeError:
        return None
    if [model.hashes() for model in models] != [model.sha256 for model in facts.models]:
        return None

    draft = models[1] if len(models) > 1 else None
    profile = Profile(facts.name, models[0], draft, facts.args, facts.env, cpu_only=difference.cpu_only)
    if not set(ProfileFacts.of(profile).files) <= set(facts.files):
        return None
    return profile
