"""`plan`: works out what a recipe would build and check, with nothing built or installed and no model downloaded."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from buildtool import events
from buildtool.builder import build_store, cmake_options, toolchain
from buildtool.builder.kernels.kernel_pruning import PrunedTree
from buildtool.formats.document import Json
from buildtool.recipe import lockfile
from buildtool.recipe.cuda_arch import Arch
from buildtool.recipe.schema import Verify
from buildtool.server import flags, tree_flags
from buildtool.server.server_build import SERVER_PROGRAM
from buildtool.source.series import Series
from buildtool.targets import outlines, planning, profiles, resolve, series_changes
from buildtool.targets.project import Project
from buildtool.targets.verify_request import VerifyRequest, build_pair
from buildtool.verify.plan.estimate import estimate_seconds
from buildtool.verify.plan.make import PlanRequest, make_plan
from buildtool.verify.plan.verify_plan import VerifyPlan


@dataclass(frozen=True)
class PlannedBuild:
    """The build for one arch. These fields are keys of the JSON."""

    arch: str
    programs: tuple[str, ...]
    options: dict[str, str]
    kernels: PrunedTree | None
    toolchain: dict[str, str | None]
    # The key is not known until a managed toolkit is set up, and the models that decide the kernels are here.
    key: str | None = None
    cached: bool = False
    # The missing models that decide the kernels, each with what has yet to be done to it.
    awaited_models: dict[str, str] = field(default_factory=dict)
    # The folder from which the chat page is built.
    web_ui: str | None = None

    def to_json(self) -> Json:
        """Return the build's part of the JSON result."""
        return asdict(self) | {"kernels": self.kernels.summary() if self.kernels else None}


@dataclass(frozen=True)
class PlannedProfile:
    """Where a profile's models come from, and its flags. These fields are keys of the JSON."""

    target: str
    draft: str | None
    projector: str | None
    args: list[str]


@dataclass(frozen=True)
class PlannedVerification:
    """The cases that `verify` would run on one build."""

    plan: VerifyPlan
    # A rough estimate, which assumes that no outcome is stored.
    estimated_seconds: float
    # This is False if the cases that the patches' changes add are not known yet.
    is_whole: bool


@dataclass(frozen=True)
class RecipePlan:
    """All that `plan` says of a recipe."""

    recipe_path: Path
    # The source as the recipe names it.
    pin: dict[str, str]
    series: Series
    builds: list[PlannedBuild]
    profiles: dict[str, PlannedProfile]
    verify_settings: Verify
    # This is empty if the recipe doesn't build llama-server.
    verifications: list[PlannedVerification]

    def to_json(self) -> Json:
        """Return the JSON result of `plan`."""
        cases: list[Json] = []
        left_out: list[str] = []
        for verification in self.verifications:
            cases += [case.to_json() for case in verification.plan.cases]
            left_out += verification.plan.left_out
        seconds = sum(verification.estimated_seconds for verification in self.verifications)
        return {
            "recipe": str(self.recipe_path),
            "source": self.pin,
            **self.series.as_json(),
            "builds": [build.to_json() for build in self.builds],
            "profiles": {name: asdict(profile) for name, profile in self.profiles.items()},
            "verify": self.verify_settings.model_dump(mode="json")
            | {"reach": self.verify_settings.reach_rule},
            "cases": cases,
            "planned": len(cases),
            "whole_plan": all(verification.is_whole for verification in self.verifications),
            "left_out": left_out,
            "estimated_seconds": round(seconds),
        }


def plan_recipe(project: Project, request: VerifyRequest) -> RecipePlan:
    """Fetch and patch the source, and return the builds, the profiles and the cases that `verify` would have."""
    pin = lockfile.record_pin(project.file)
    patched_source = project.fetch_and_patch()
    builds = [_plan_build(project, arch) for arch in project.arches]
    planned_profiles = _plan_profiles(project)
    verifications = []
    if SERVER_PROGRAM in project.recipe.build.programs:
        for arch, build in zip(project.arches, builds, strict=True):
            verifications.append(_plan_verification(request, project, arch, build))
    return RecipePlan(
        project.file.path, pin, patched_source, builds, planned_profiles, request.recipe.verify, verifications
    )


def _plan_build(project: Project, arch: Arch) -> PlannedBuild:
    """Return as much of a build as is known without downloading a toolkit or a model."""
    settings = project.recipe.build
    awaited_models = project.awaited_models() if arch.sms else {}
    pruning = None if awaited_models else project.prune_kernels(project.series, arch)
    planned = PlannedBuild(
        arch=str(arch),
        programs=settings.programs,
        options=cmake_options.choose_options(settings, arch).values,
        kernels=pruning,
        toolchain={},
        awaited_models=awaited_models,
    )
    if arch.sms:
        # A toolkit that is not set up yet is given by its version alone.
        cuda_toolkit = toolchain.choose_toolkit(arch, settings.cuda_toolkit)
        if isinstance(cuda_toolkit, str):
            return replace(planned, toolchain={"cuda": f"{cuda_toolkit} (managed, to be set up)"})
        if awaited_models:
            return replace(planned, toolchain={"cuda": cuda_toolkit.version})

    job = project.make_job(project.series, arch)
    key = job.key()
    return replace(
        planned,
        toolchain=asdict(job.toolchain.versions()),
        key=key,
        cached=bool(build_store.find_build(key)),
        web_ui=job.page.app if job.page else None,
    )


def _plan_profiles(project: Project) -> dict[str, PlannedProfile]:
    """Check the flags of the profiles that would be run, and return those profiles by name."""
    declared_profiles = profiles.declared_profiles(project.recipe)
    models = profiles.declared_models(project.recipe)
    known_flags = tree_flags.read_tree_flags(project.git, project.series.tree)
    for name, profile in declared_profiles.items():
        profile.flags.validate()
        for finding in tree_flags.check_flags(name, profile.flags, known_flags):
            if finding.level == "error":
                raise finding.as_error()
            events.warn(finding.message)
    planned = {}
    for name, profile in declared_profiles.items():
        planned[name] = PlannedProfile(
            target=models[profile.target].location,
            draft=profile.draft and models[profile.draft].location,
            projector=profile.projector and models[profile.projector].location,
            args=list(flags.apply_overrides(profile.flags, flags.ACCESS_AND_LOGGING_OVERRIDES).args),
        )
    return planned


def _plan_verification(
    request: VerifyRequest, project: Project, arch: Arch, build: PlannedBuild
) -> PlannedVerification:
    """Return the cases that `verify` would run.

    The cases that the patches add are known only if both builds are stored, and this machine can run them.
    """
    checks = outlines.outline_checks(project, cuda=bool(arch.sms))
    recipe_reference = request.recipe.verify.reference
    is_reference_unpatched = not (recipe_reference.recipe or recipe_reference.binary)
    has_models = all(check.outline.model_bytes for check in checks)
    has_both_builds = build.cached and is_reference_unpatched and _is_unpatched_build_stored(project, arch)
    candidate = resolve.resolve(project, arch) if has_models and has_both_builds else None

    if candidate and not candidate.why_cannot_run:
        pair = build_pair(request, candidate)
        affected_parts = series_changes.find_changes(project, pair)
        differences = planning.differences_to_repeat(request, pair)
        plan_request = planning.gather_plan_request(request, pair, affected_parts, differences)
        is_whole = True
    else:
        # A series that changes nothing adds no cases, so its plan is whole even now.
        is_whole = is_reference_unpatched and project.series.tree == project.series.base_tree
        plan_request = PlanRequest(str(arch), checks, whole_recipe=True, is_own_reference=is_whole)

    plan = make_plan(plan_request)
    seconds = estimate_seconds(plan, cores=len(os.sched_getaffinity(0)), on_a_card=bool(arch.sms))
    return PlannedVerification(plan, seconds, is_whole)


def _is_unpatched_build_stored(project: Project, arch: Arch) -> bool:
    unpatched_job = project.make_job(project.series.first_patches(0), arch)
    return bool(build_store.find_build(unpatched_job.key()))
