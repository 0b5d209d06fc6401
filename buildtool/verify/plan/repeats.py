"""Adding to a plan the cases in which a build is known to differ.

A single rule then clears every recorded difference: its case was repeated, and passed.
"""

from collections.abc import Sequence
from dataclasses import replace

from buildtool.errors import SmokeError
from buildtool.models import model_store
from buildtool.privacy import vault
from buildtool.recipe.schema import Variant, Verify
from buildtool.server.profile import ServerProfile
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.result_types import BASIC
from buildtool.verify.storage import evidence_store
from buildtool.verify.storage.evidence import Evidence, ProfileFacts, RecordedSettings
from buildtool.verify.storage.evidence_store import StoredDifference

_WHY = "An earlier check saw a difference here."


def checks_to_repeat(
    differences: Sequence[StoredDifference], planned_checks: Sequence[ProfileCheck]
) -> list[ProfileCheck]:
    """Return a check for each known difference that no planned check would repeat.

    A difference is left out if its profile can't be restored, as when its models are gone.
    """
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
            added_checks.append(ProfileCheck.from_profile(profile, settings, _WHY))
    return added_checks


def _settings_to_repeat(
    difference: StoredDifference, earlier_settings: RecordedSettings, current_settings: Verify
) -> Verify:
    """Return the settings of the earlier check, narrowed to the variant that differed.

    They have the current requirement, and they ask for scenarios only if a scenario differed.
    """
    has_scenario_differed = any(
        case.verdict == "differs" and case.name != BASIC for case in difference.result.cases
    )
    section = earlier_settings.as_recipe_section()
    section["variants"] = (Variant(env=difference.result.variant),)
    section["require"] = current_settings.require
    section["quick"] = current_settings.quick or not has_scenario_differed
    return Verify.model_validate(section)


def _repeats_case(check: ProfileCheck, earlier_evidence: Evidence, variant: dict[str, str]) -> bool:
    """Return whether a check runs the same models, flags and requests as earlier evidence, in this variant."""
    if variant not in check.variants:
        return False
    planned_id = evidence_store.basic_case_digest(
        ProfileFacts.from_profile(check.profile), RecordedSettings.from_recipe_section(check.settings)
    )
    earlier_id = evidence_store.basic_case_digest(earlier_evidence.profile, earlier_evidence.settings)
    return planned_id == earlier_id


def _restore_profile(difference: StoredDifference, facts: ProfileFacts) -> ServerProfile | None:
    """Return the profile on which a difference was seen, or None if any of its files or secrets is gone or changed."""
    if not difference.model_paths:
        return None
    values = (*facts.args, *facts.env.values(), *difference.result.variant.values())
    if not all(vault.can_unmask(value) for value in values):
        return None
    try:
        models = [model_store.obtain_named_model(str(path)) for path in difference.model_paths]
    except SmokeError:
        return None
    if [model.shard_hashes() for model in models] != [model.sha256 for model in facts.models]:
        return None

    draft = models[1] if facts.draft else None
    profile = ServerProfile(facts.name, models[0], draft, facts.args, facts.env, cpu_only=difference.cpu_only)
    if facts.projector:
        profile = replace(profile, projector=models[-1])
    if not set(ProfileFacts.from_profile(profile).files) <= set(facts.files):
        return None
    return profile
