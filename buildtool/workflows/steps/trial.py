"""The step of `follow` that tries a recipe on another source: it moves, builds, verifies and times the recipe."""

import shlex
from dataclasses import dataclass, replace
from typing import Literal

from buildtool.bench import bench_prompts, paired_speed
from buildtool.bench.bench_report import SpeedGate
from buildtool.errors import (
    BuildError,
    BuildtoolError,
    InconclusiveError,
    PatchError,
    SlowdownError,
    SmokeError,
)
from buildtool.patching.rebasing import RebaseConflictError
from buildtool.recipe.schema import Source
from buildtool.search.regression import find_base_regression
from buildtool.source.merge import MergeError
from buildtool.targets.project import Project
from buildtool.targets.recipe_moving import MovedRecipe, move_recipe
from buildtool.targets.verify_request import VerifyRequest
from buildtool.verify import judge
from buildtool.verify.judge import VerdictCause
from buildtool.verify.reporting.summary import VerifySummary
from buildtool.workflows.bench import Experiment, bench
from buildtool.workflows.verify import verify

FailureStatus = Literal["conflict", "build-failed", "regression", "differs", "inconclusive", "slower"]


@dataclass(frozen=True)
class RecipeFailure:
    """Why a recipe doesn't work on a source."""

    status: FailureStatus
    # The error that `follow` ends with, and takes its exit code from.
    error: BuildtoolError
    # The patch or the pull request that is at fault.
    culprit: str | None = None
    # Whether this machine is the cause, so that no patch or commit is to blame.
    is_machine_at_fault: bool = False


@dataclass(frozen=True)
class RecipeTrial:
    """How far a recipe got on one source. The result of a step that was not reached is None."""

    moved_recipe: MovedRecipe | None = None
    parity: VerifySummary | None = None
    gate: SpeedGate | None = None
    failure: RecipeFailure | None = None


def try_recipe(
    request: VerifyRequest, project: Project, source: Source, *, find_culprit: bool
) -> RecipeTrial:
    """Move a recipe to `source`, verify it there and run its speed gate. Stop at the first step that fails."""
    moved_recipe = try_move(project, source)
    if isinstance(moved_recipe, RecipeFailure):
        return RecipeTrial(failure=moved_recipe)
    _fetch_models_and_toolchains(request, project)
    moved_request = replace(request, origin=moved_recipe.project)

    parity, failure = check_parity(moved_request, find_culprit=find_culprit)
    # A base that fails a case makes parity inconclusive, or goes unseen where the recipe has no patch.
    if failure is None or (failure.status == "inconclusive" and not failure.is_machine_at_fault):
        base_failure = check_base(request, project, moved_recipe.project)
        if base_failure:
            failure = base_failure
    if failure:
        return RecipeTrial(moved_recipe, parity, failure=failure)

    gate, failure = check_speed(moved_request)
    return RecipeTrial(moved_recipe, parity, gate, failure)


def _fetch_models_and_toolchains(request: VerifyRequest, project: Project) -> None:
    """Get the models and the toolchains now, so that a failure to get them is not blamed on a commit."""
    if request.prepare_profiles():
        for arch in project.arches:
            project.make_job(project.series, arch)


def try_move(project: Project, source: Source) -> MovedRecipe | RecipeFailure:
    """Return the recipe with its merges and patches moved to `source`, or the conflict that prevents that."""
    try:
        return move_recipe(project, source)
    except MergeError as error:
        return RecipeFailure("conflict", PatchError(error.message, error.hint, id=error.id), error.name)
    except PatchError as error:
        rebase_command = [
            "buildtool",
            "patch",
            "rebase",
            str(project.file.path),
            "--onto",
            str(source.commit),
        ]
        hint = f"`{shlex.join(rebase_command)}` stops at the conflict, for you to resolve it."
        if pr_number := project.recipe.source.pr:
            hint += (
                f" It replaces the pin, so add PR {pr_number} to source.merge first, unless it has merged."
            )
        culprit = error.patch_name if isinstance(error, RebaseConflictError) else None
        return RecipeFailure("conflict", PatchError(error.message, hint, id=error.id), culprit)


def check_parity(
    request: VerifyRequest, *, find_culprit: bool = False
) -> tuple[VerifySummary | None, RecipeFailure | None]:
    """Build and verify, and return the summary and any failure. A build that doesn't load counts as not built."""
    try:
        verification = verify(request, find_culprit=find_culprit, reuse=True)
    except (BuildError, SmokeError) as error:
        return None, RecipeFailure("build-failed", error)

    summary = verification.summarize()
    verdict = verification.verdict
    if verdict.error is None:
        return summary, None
    if verdict.cause is VerdictCause.SMOKE_FAILED:
        return summary, RecipeFailure("build-failed", verdict.error)
    if verdict.cause is VerdictCause.DIFFERS:
        return summary, RecipeFailure("differs", verdict.error, summary.culprit)

    inconclusive = InconclusiveError(
        verdict.error.message, verdict.error.hint, id=verdict.error.id, log=verdict.error.log
    )
    if verdict.cause in (VerdictCause.NOT_RUN, VerdictCause.UNFINISHED):
        return summary, RecipeFailure("inconclusive", inconclusive, is_machine_at_fault=True)

    # The culprit is the first patch whose code was not seen to run.
    reach_rule = verification.policy.reach
    unproven_patches = [proof.name for proof in summary.proofs if proof.status == "missing"]
    unproven_patches += [
        reach.patch for reach in summary.reach if not judge.meets_reach_rule(reach, reach_rule)
    ]
    culprit = unproven_patches[0] if unproven_patches else None
    return summary, RecipeFailure("inconclusive", inconclusive, culprit)


def check_base(request: VerifyRequest, old_project: Project, new_project: Project) -> RecipeFailure | None:
    """Return a failure if the new base can't run a case that the old base ran."""
    error = find_base_regression(request, old_project, new_project)
    return RecipeFailure("regression", error) if error else None


def check_speed(request: VerifyRequest) -> tuple[SpeedGate | None, RecipeFailure | None]:
    """Run the recipe's speed gate, if it has one, and return the gate's result and any failure.

    If the rounds don't decide the gate, it is run once more with more rounds.
    """
    if request.recipe.bench.max_slowdown is None:
        return None, None
    usual_settings = paired_speed.default_settings(request.recipe.bench, request.timeout)
    longer_settings = usual_settings.replace(rounds=paired_speed.MAX_BATCHES * usual_settings.rounds)
    for settings in (usual_settings, longer_settings):
        experiment = Experiment(
            settings,
            bench_prompts.load_prompts(settings.prompts),
            controls=["reference"],
            sweeps=(),
            variants=(),
        )
        bench_report, error = bench(request, experiment, check_parity=False)
        gate = bench_report.gate
        assert gate
        if isinstance(error, SlowdownError):
            return gate, RecipeFailure("slower", error)
        if error:
            return gate, RecipeFailure("build-failed", error)
        if gate.status != "undecided":
            return gate, None
        undecided = InconclusiveError(
            f"The speed gate is undecided after {settings.rounds} rounds: {gate.reason}.",
            "Raise bench.rounds or bench.tokens, or measure on a quiet machine.",
            id="speed-gate-undecided",
        )
    return gate, RecipeFailure("inconclusive", undecided, is_machine_at_fault=True)
