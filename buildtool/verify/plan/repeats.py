"""Repeating the cases in which a build is known to differ, so that one rule clears each: its case passes."""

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


def checks_to_repeat(known: Sequence[Difference], planned: Sequence[ProfileCheck]) -> list[ProfileCheck]:
    """Return a check for each difference that the planned ones would not repeat, if its models are at hand."""
    repeats: list[ProfileCheck] = []
    for difference in known:
        if difference.evidence is None:
            continue
        variant = difference.result.variant
        if any(_has_case(check, difference.evidence, variant) for check in (*planned, *repeats)):
            continue
        if profile := _profile_of(difference, difference.evidence.profile):
            in_a_scenario = any(
                case.verdict == "differs" and case.name != BASIC for case in difference.result.cases
            )
            changes = {
                "variants": (Variant(env=variant),),
                "require": planned[0].settings.require,
                "quick": planned[0].settings.quick or not in_a_scenario,
            }
            settings = Verify.model_validate(difference.evidence.settings.section() | changes)
            repeats.append(ProfileCheck.of_profile(profile, settings, _WHY))
    return repeats


def _has_case(check: ProfileCheck, earlier: Evidence, variant: dict[str, str]) -> bool:
    """Return whether a check runs the same models, flags and requests as earlier evidence, in this variant."""
    if variant not in check.variants:
        return False
    planned = evidence_store.run_id(ProfileFacts.of(check.profile), Settings.of(check.settings))
    return planned == evidence_store.run_id(earlier.profile, earlier.settings)


def _profile_of(difference: Difference, facts: ProfileFacts) -> Profile | None:
    """Return the profile on which a difference was seen; None if its files or its secrets are not here as they were."""
    values = (*facts.args, *facts.env.values(), *difference.result.variant.values())
    if not difference.model_paths or not all(map(vault.can_reveal, values)):
        return None
    try:
        models = [files.named(str(path)) for path in difference.model_paths]
    except SmokeError:
        return None
    if [model.hashes() for model in models] != [model.sha256 for model in facts.models]:
        return None
    draft = models[1] if len(models) > 1 else None
    profile = Profile(facts.name, models[0], draft, facts.args, facts.env, cpu_only=difference.cpu_only)
    return profile if set(ProfileFacts.of(profile).files) <= set(facts.files) else None
