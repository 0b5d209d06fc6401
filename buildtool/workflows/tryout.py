"""`try`: from the files that start a user's server to a verified build, measured beside the one that they run."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool import events
from buildtool.adopt import running_server
from buildtool.adopt.init_input import AdoptionRequest
from buildtool.adopt.running_server import ServerActivity
from buildtool.bench import stats
from buildtool.errors import SmokeError, UsageError
from buildtool.events import StageForecast
from buildtool.server.profile import ServerProfile
from buildtool.system import gpu
from buildtool.targets import resolve
from buildtool.targets.project import Project
from buildtool.targets.verify_request import VerifyRequest, build_pair
from buildtool.verify.plan import estimate
from buildtool.workflows.bench import COMPARISON_DEPTH
from buildtool.workflows.plan import plan_recipe
from buildtool.workflows.steps import obtaining, tryout_handover, tryout_recipe, tryout_speed
from buildtool.workflows.steps.tryout_handover import Handover
from buildtool.workflows.steps.tryout_recipe import TriedRecipe
from buildtool.workflows.steps.tryout_speed import TriedSpeed
from buildtool.workflows.steps.verification import Verification
from buildtool.workflows.verify import verify

_STAGE_TITLES = (
    "Build llama.cpp with the patches",
    "Build the reference",
    "Verify the build against the reference",
    "Measure the speed",
)
# These figures only feed the time left that is shown. The reference shares most of its objects with the build.
_CORE_SECONDS_TO_BUILD_FOR_CPU = 600
_CORE_SECONDS_TO_BUILD_FOR_CUDA = 1400
_SHARE_COMPILED_FOR_REFERENCE = 0.3
_SHARE_COMPILED_WITH_COUNTERS = 0.2
_SECONDS_FOR_CASES_THAT_PATCHES_ADD = 300


@dataclass(frozen=True)
class TryOptions:
    """What `try` starts from, and how much it checks."""

    adoption: AdoptionRequest
    folder: Path
    arch_names: Sequence[str]
    jobs: int | None
    quick: bool
    # Whether to measure again what an earlier run measured.
    fresh: bool
    # The units that --pause names.
    paused_units: Sequence[str]
    timeout: float


@dataclass(frozen=True)
class TryOutcome:
    """What `try` found. A build that is not verified is not measured, and one that is slower has no handover."""

    recipe: TriedRecipe
    verification: Verification
    profile: ServerProfile
    speed: TriedSpeed | None = None
    handover: Handover | None = None


def try_build(options: TryOptions, show_recipe: Callable[[TriedRecipe], None]) -> TryOutcome:
    """Write a recipe, build it, verify it and measure it. Each of these carries on from where a kill left it.

    `show_recipe` is called as soon as the recipe is written. A failed check is not raised; it shows in the outcome.
    """
    # 1. Write the recipe, with the shipped patches that apply.
    tried = tryout_recipe.prepare_recipe(options.folder, options.adoption, options.arch_names, options.jobs)
    show_recipe(tried)
    project = obtaining.narrow_to_this_machine(tried.project)
    request = VerifyRequest.for_project(project, options.timeout)
    if options.quick:
        request = request.with_verify_settings(quick=True, prompts=())

    # 2. Find out before the long compile whether the build could run here.
    _require_fitting_card(project)
    request.require_preflight()
    profile = _choose_profile(request)
    present = tried.adopted.present_servers.get(profile.name)
    activity = running_server.find_activity(present, options.paused_units) if present else ServerActivity()
    if _is_card_full(project, profile, activity, options):
        if activity.own_unit or activity.other_units:
            raise _full_card_error(activity)
        events.warn(
            "Your server fills the card. It can go on serving during the build, and must then be stopped."
        )

    # 3. Build and verify. The units of --pause are stopped when the building is done.
    rounds = stats.MIN_ROUNDS if options.quick else max(request.recipe.bench.rounds, stats.MIN_ROUNDS)
    with events.step("Plan the work"):
        stage_seconds = _estimate_stage_seconds(project, request, profile, rounds)
    with _begin_stage(0, stage_seconds):
        candidate = resolve.resolve(project)
    with _begin_stage(1, stage_seconds):
        build_pair(request, candidate)
    if present:
        activity = running_server.find_activity(present, options.paused_units)
    if _is_card_full(project, profile, activity, options):
        raise _full_card_error(activity)
    with _begin_stage(2, stage_seconds):
        verification = verify(request, reuse=True)
    outcome = TryOutcome(tried, verification, profile)
    if not verification.verdict.passed:
        return outcome

    # 4. Measure the build beside the user's own binary.
    if _can_be_measured(profile):
        with _begin_stage(3, stage_seconds):
            profile_request = replace(request, profile_names=[profile.name])
            speed = tryout_speed.measure_speed(profile_request, present, rounds, fresh=options.fresh)
        outcome = replace(outcome, speed=speed)

    # 5. Work out the command that serves it. Without a profile of the user's, that would serve a generated model.
    if not project.recipe.profiles or (outcome.speed and outcome.speed.finding == "slower"):
        return outcome
    arch_names = [str(project.arches[0])] if options.arch_names or len(tried.project.arches) > 1 else []
    handover = tryout_handover.plan_handover(
        tried, profile, candidate.binary, activity, arch_names, quick=options.quick
    )
    return replace(outcome, handover=handover)


def _require_fitting_card(project: Project) -> None:
    """Raise `UsageError` if the recipe is for a card that this machine lacks."""
    (arch,) = project.arches
    if arch.sms and not any(arch.runs_on(card.sm) for card in gpu.list_cards()):
        own_arch = "native" if gpu.list_cards() else "cpu"
        raise UsageError(
            f"A build for arch {arch} can't be verified or measured here. Cards present: {gpu.describe_cards()}.",
            f"Run this on the machine with that card, or add --arch {own_arch}.",
            id="try-needs-card",
        )


def _can_be_measured(profile: ServerProfile) -> bool:
    return profile.generates and not profile.is_router


def _choose_profile(request: VerifyRequest) -> ServerProfile:
    """Return the profile to measure and to serve: one that generates if there is any, and `default` before others."""
    return min(
        request.prepare_profiles(),
        key=lambda profile: (not _can_be_measured(profile), profile.name != "default"),
    )


def _count_model_bytes(profile: ServerProfile) -> int:
    return sum(path.stat().st_size for model in profile.models for path in model.header.shards)


def _is_card_full(
    project: Project, profile: ServerProfile, activity: ServerActivity, options: TryOptions
) -> bool:
    """Return whether the user's running server leaves the build no room, and --pause won't change that."""
    if options.paused_units or not project.arches[0].sms:
        return False
    return running_server.fills_card(activity, profile.env, _count_model_bytes(profile) // 2**20)


def _full_card_error(activity: ServerActivity) -> SmokeError:
    hint = "Stop your server, and run this command again. It carries on from here."
    if unit := next(filter(None, (activity.own_unit, *activity.other_units)), None):
        name = unit.name.removesuffix(".service")
        hint = f"Add `--pause {name}`. It serves during the build, and is stopped only for the checks."
    return SmokeError(
        "Your running server leaves no room on the card for a second one.", hint, id="try-card-full"
    )


def _estimate_stage_seconds(
    project: Project, request: VerifyRequest, profile: ServerProfile, rounds: int
) -> list[float]:
    """Return a rough time for each stage."""
    recipe_plan = plan_recipe(project, request)
    cores = len(os.sched_getaffinity(0))
    on_a_card = bool(project.arches[0].sms)
    core_seconds = _CORE_SECONDS_TO_BUILD_FOR_CUDA if on_a_card else _CORE_SECONDS_TO_BUILD_FOR_CPU
    build_seconds = 0 if recipe_plan.builds[0].cached else core_seconds / (project.jobs or cores)

    (planned,) = recipe_plan.verifications
    verify_seconds = planned.estimated_seconds + _SHARE_COMPILED_WITH_COUNTERS * build_seconds
    if not (planned.is_whole or planned.plan.quick):
        verify_seconds += _SECONDS_FOR_CASES_THAT_PATCHES_ADD
    # In each round, each of two servers reads one deep prompt and answers two requests.
    run_seconds = estimate.estimate_server_seconds(
        _count_model_bytes(profile),
        COMPARISON_DEPTH,
        2 * request.recipe.bench.tokens,
        cores=cores,
        on_a_card=on_a_card,
    )
    reference_seconds = _SHARE_COMPILED_FOR_REFERENCE * build_seconds
    return [build_seconds, reference_seconds, verify_seconds, 2 * rounds * run_seconds]


def _begin_stage(index: int, stage_seconds: Sequence[float]) -> AbstractContextManager[object]:
    title = f"[{index + 1}/{len(_STAGE_TITLES)}] {_STAGE_TITLES[index]}"
    return events.stage(title, StageForecast(stage_seconds[index], sum(stage_seconds[index + 1 :])))
