"""`plan`: what a recipe would do, with nothing built or installed, and no model downloaded."""

import os
from dataclasses import asdict, dataclass, field, replace

from buildtool.builder import options, products, toolchain
from buildtool.builder.kernels.cut import Cut
from buildtool.recipe.arch import Arch
from buildtool.server import flags
from buildtool.targets import changes, outlines, planning, profiles, resolve
from buildtool.targets.inputs import Inputs
from buildtool.targets.project import Project
from buildtool.verify.plan.estimate import estimate_seconds
from buildtool.verify.plan.make import PlanRequest, make_plan
from buildtool.verify.plan.verify_plan import VerifyPlan


@dataclass(frozen=True)
class PlannedBuild:
    arch: str
    programs: tuple[str, ...]
    options: dict[str, str]
    kernels: Cut | None
    toolchain: dict[str, str | None]
    key: str | None = None  # not known until a managed toolkit is set up, and the kernels' models are here
    cached: bool = False
    awaited_models: dict[str, str] = field(default_factory=dict)  # on which the kernels depend
    web_ui: str | None = None  # the folder from which the chat page is built


@dataclass(frozen=True)
class PlannedProfile:
    target: str
    draft: str | None
    args: list[str]


@dataclass(frozen=True)
class PlannedVerification:
    plan: VerifyPlan
    seconds: float  # a rough estimate, with nothing stored
    is_whole: bool  # False if the cases that the patches' changes add are not known yet


def build(project: Project, arch: Arch) -> PlannedBuild:
    settings = project.recipe.build
    awaited = project.awaited_models() if arch.sms else {}
    cut = None if awaited else project.cut(project.series, arch)
    values = options.choose(settings, arch).values
    planned = PlannedBuild(str(arch), settings.programs, values, cut, {}, awaited_models=awaited)
    if arch.sms:
        kit = toolchain.choose_toolkit(arch, settings.cuda_toolkit)
        if isinstance(kit, str):
            return replace(planned, toolchain={"cuda": f"{kit} (managed, to be set up)"})
        if awaited:
            return replace(planned, toolchain={"cuda": kit.version})
    job = project.job(project.series, arch)
    key = job.key()
    return replace(
        planned,
        toolchain=asdict(job.toolchain.versions()),
        key=key,
        cached=bool(products.find(key)),
        web_ui=job.page.app if job.page else None,
    )


def checks(project: Project) -> dict[str, PlannedProfile]:
    """The profiles that would be run, by name."""
    declared, models = profiles.declared(project.recipe)
    for profile in declared.values():
        profile.flags.check()
    return {
        name: PlannedProfile(
            models[profile.target].place,
            profile.draft and models[profile.draft].place,
            list(flags.overridden(profile.flags, flags.PLUMBING).args),
        )
        for name, profile in declared.items()
    }


def verification(inputs: Inputs, project: Project, arch: Arch, planned: PlannedBuild) -> PlannedVerification:
    """Return the cases that `verify` would run. What the patches change is known only from both builds."""
    checks = outlines.outlined_checks(project, cuda=bool(arch.sms))
    own_reference = inputs.recipe.verify.reference
    is_unpatched = not (own_reference.recipe or own_reference.binary)
    has_models = all(check.outline.model_bytes for check in checks)
    has_builds = (
        planned.cached and is_unpatched and products.find(project.job(project.series.prefix(0), arch).key())
    )
    if has_models and has_builds:
        pair = inputs.pair(resolve.resolve(project, arch))
        changed = changes.find_changes(project, pair)
        request = planning.plan_request(inputs, pair, changed, planning.differences_to_repeat(inputs, pair))
        is_whole = True
    else:
        is_whole = is_unpatched and project.series.tree == project.series.base_tree
        request = PlanRequest(str(arch), checks, whole_recipe=True, is_own_reference=is_whole)
    plan = make_plan(request)
    seconds = estimate_seconds(plan, cores=len(os.sched_getaffinity(0)), on_a_card=bool(arch.sms))
    return PlannedVerification(plan, seconds, is_whole)
