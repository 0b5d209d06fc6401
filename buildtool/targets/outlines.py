"""The checks of a recipe's profiles as far as they are known with nothing built and no model downloaded."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from buildtool.errors import SmokeError
from buildtool.models import presence
from buildtool.recipe import schema
from buildtool.recipe.schema import Model
from buildtool.server import flags
from buildtool.server.profile import Profile
from buildtool.source import proofs
from buildtool.targets import planning, profiles
from buildtool.targets.project import Project
from buildtool.verify.plan.profile_check import ProfileCheck, ProfileOutline


def outlined_checks(project: Project, *, cuda: bool) -> list[ProfileCheck]:
    """Return a check of each profile. One whose models are not here goes by what the recipe says of them."""
    own, models = profiles.declared(project.recipe)
    hybrids = profiles.declared_hybrids(project.recipe, cuda=cuda)
    settings, switches = planning.with_declared_switches(
        project.recipe.verify,
        [profile.env for profile in own.values()],
        proofs.of_patches(project.patches),
        cuda=cuda,
    )
    checks = []
    for name, declared in (own | hybrids).items():
        is_added = name in hybrids
        why = profiles.WHY_HYBRIDS if is_added else planning.OWN_PROFILE
        outline = _outline(project, name, declared, profiles.HYBRID_MODELS if is_added else models)
        checks.append(ProfileCheck(outline, partial(_load, project, name), settings, why, is_added, switches))
    return checks


def _load(project: Project, name: str) -> Profile:
    (profile,) = project.profiles([name])
    return profile


def _outline(
    project: Project, name: str, declared: schema.Profile, models: Mapping[str, Model]
) -> ProfileOutline:
    used = [models[model] for model in (declared.target, declared.draft) if model]
    if not any(map(presence.work_left, used)):
        with suppress(SmokeError):  # a local file may be missing, which `verify` will report
            return ProfileOutline.of_profile(_load(project, name))
    return ProfileOutline(
        name=name,
        flags=flags.overridden(declared.flags, flags.PLUMBING),
        has_draft=declared.draft is not None,
        contents=tuple(model.sha256 or model.place for model in used),
    )
