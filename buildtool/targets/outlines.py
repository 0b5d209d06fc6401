"""Outlines the checks of a recipe's profiles for `plan`, with nothing built and no model downloaded."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from buildtool.errors import SmokeError
from buildtool.models import presence
from buildtool.recipe import schema
from buildtool.recipe.schema import Model
from buildtool.server import flags, real_answer
from buildtool.server.profile import ServerProfile
from buildtool.source import proofs
from buildtool.targets import planning, profiles
from buildtool.targets.project import Project
from buildtool.verify.plan.profile_check import ProfileCheck, ProfileOutline


def outline_checks(project: Project, *, cuda: bool) -> list[ProfileCheck]:
    """Return a check of each profile. If a profile's models are not here, only the recipe describes it."""
    own_profiles = profiles.declared_profiles(project.recipe)
    own_models = profiles.declared_models(project.recipe)
    hybrids = profiles.declared_hybrids(project.recipe, cuda=cuda)
    settings, switches = planning.with_declared_switches(
        project.recipe.verify,
        [profile.env for profile in own_profiles.values()],
        proofs.read_patch_proofs(project.patches),
        cuda=cuda,
    )
    checks = []
    for name, declared in (own_profiles | hybrids).items():
        is_added = name in hybrids
        why = profiles.WHY_HYBRIDS if is_added else planning.WHY_OWN_PROFILE
        models = profiles.HYBRID_MODELS if is_added else own_models
        outline = _outline_profile(project, name, declared, models)
        load_profile = partial(_prepare_profile, project, name)
        checks.append(ProfileCheck(outline, load_profile, settings, why, is_added, switches))
        if outline.is_router and outline.model_bytes:
            checks += planning.check_routed_profiles(checks[-1])
    return checks


def _prepare_profile(project: Project, name: str) -> ServerProfile:
    (profile,) = project.prepare_profiles([name])
    return profile


def _outline_profile(
    project: Project, name: str, declared: schema.Profile, models: Mapping[str, Model]
) -> ProfileOutline:
    """Describe a profile from its model files if they are all here, and otherwise from the recipe."""
    used_models = [models[model_name] for model_name in declared.model_names.values()]
    if not any(presence.find_slow_step(model) for model in used_models):
        # A local file may be missing, which `verify` will report.
        with suppress(SmokeError):
            return ProfileOutline.from_profile(_prepare_profile(project, name))
    return ProfileOutline(
        name=name,
        flags=flags.apply_overrides(declared.flags, flags.ACCESS_AND_LOGGING_OVERRIDES),
        has_draft=declared.draft is not None,
        contents=tuple(model.sha256 or model.location for model in used_models),
        media=("images",) if declared.projector or declared.flags.settings_of("--mmproj") else (),
        generates=real_answer.find_answer_kind(declared.flags) == "generation",
    )
