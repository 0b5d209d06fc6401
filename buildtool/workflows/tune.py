"""`tune`: builds, searches for a profile's fastest settings or largest context, and can add them to the recipe."""

import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import chain, product

from buildtool import events
from buildtool.bench import run_store, stats, sweep_settings
from buildtool.bench.arms import Arm
from buildtool.bench.bench_prompts import BenchPrompt
from buildtool.bench.bench_report import BenchSettings
from buildtool.bench.sweep_parsing import SweepAxis
from buildtool.bench.tuning import findings, largest_context, profile_settings, search_space, tuner
from buildtool.bench.tuning.budget import TuningBudget
from buildtool.bench.tuning.trials import TrialRunner, TuningGoal
from buildtool.bench.tuning.tuning_report import TuningReport
from buildtool.errors import BuildtoolError, InconclusiveError, SmokeError, UsageError
from buildtool.models import draft_compatibility, presence
from buildtool.models.model_store import ModelFile
from buildtool.recipe import profile_writer, schema
from buildtool.server import launch
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.system import gpu, pausing
from buildtool.targets import profiles, resolve, sweep_models
from buildtool.targets.project import Project
from buildtool.targets.verify_request import VerifyRequest

# Under this key, the saved trials also hold the report of the last run that came to its end.
_LAST_REPORT = "report"


@dataclass(frozen=True)
class TuneOptions:
    """The load that the settings must serve, and the limits of the search."""

    settings: BenchSettings
    prompt: BenchPrompt
    # The prompt's length in tokens. The default is most of a stream's context.
    depth: int | None
    vram_limit_mib: float | None
    budget_seconds: float
    sweeps: Sequence[SweepAxis]
    # Whether to search for the most context that fits, and not for the most speed.
    largest_context: bool = False


def tune(
    request: VerifyRequest, options: TuneOptions, *, write: bool, fresh: bool
) -> tuple[TuningReport, BuildtoolError | None]:
    """Search the settings of one profile. Return the report, and the failure that sets the exit code.

    With `write`, settings that were shown to be better are added to the recipe as a new profile. Unless `fresh`
    is set, earlier trials are reused where `_should_measure_anew` allows it.
    """
    sweeps = [sweep_models.obtain_sweep_models(axis, request.project) for axis in options.sweeps]
    options = replace(options, sweeps=sweeps, settings=_with_enough_rounds(options.settings))
    request = _with_single_profile(request)
    project = request.project
    if write:
        if project is None:
            raise UsageError(
                "--write needs a recipe to write to.", "Name a RECIPE.", id="tune-write-needs-recipe"
            )
        profile_writer.require_writable(project.file)
    request.require_preflight()
    original_profile = request.prepare_profiles()[0]
    _require_generating_server(original_profile)

    build = resolve.resolve(request.origin)
    if build.why_cannot_run:
        raise build.why_cannot_run
    _check_vram_limit(build, options.vram_limit_mib)

    streams = options.settings.streams
    start_arm = Arm("the profile", build, profile_settings.adapt_to_streams(original_profile, build, streams))
    goal = TuningGoal(
        options.settings, options.prompt, _choose_depth(start_arm, options), options.vram_limit_mib
    )
    settings_grid = None
    if not options.largest_context:
        find_drafts = partial(_find_usable_drafts, project, start_arm.profile)
        settings_grid = search_space.make_search_space(
            start_arm, options.sweeps, find_drafts, goal.depth * streams
        )

    pausing.stop_units()
    with run_store.open_saved_runs(_run_identity(start_arm, goal), fresh=fresh) as saved_trials:
        if _should_measure_anew(saved_trials.read(_LAST_REPORT, TuningReport), goal, write=write):
            saved_trials.discard()
        trial_runner = TrialRunner(goal, saved_trials, TuningBudget.starting_now(options.budget_seconds))
        if settings_grid:
            report, winner = tuner.tune(settings_grid, trial_runner)
            report = report.replace(summary=findings.describe_fastest(report))
        else:
            report, winner = largest_context.find_largest_context(start_arm, options.sweeps, trial_runner)
            report = report.replace(summary=findings.describe_largest_context(report))

        if write and project and winner and report.has_winner:
            report = report.replace(written=_add_profile_to_recipe(project, original_profile, winner.profile))
        saved_trials.write(_LAST_REPORT, report)
    return report, _find_failure(report)


def _should_measure_anew(last_report: TuningReport | None, goal: TuningGoal, *, write: bool) -> bool:
    """Return whether the saved trials are those of a finished search to which this run adds nothing.

    A run carries on from a finished search only to write its winner, or to settle its doubt with more rounds.
    """
    if last_report is None or not last_report.finished:
        return False
    if write and last_report.has_winner and not last_report.written:
        return False
    confirmation = last_report.confirmation
    if last_report.verdict == "unknown" and confirmation:
        return goal.settings.rounds <= confirmation.change.rounds
    return True


def _with_enough_rounds(settings: BenchSettings) -> BenchSettings:
    if settings.rounds >= stats.MIN_ROUNDS:
        return settings
    events.note(f"It takes {stats.MIN_ROUNDS} rounds to show a winner, so that many are run.")
    return settings.replace(rounds=stats.MIN_ROUNDS)


def _require_generating_server(profile: ServerProfile) -> None:
    """Raise `UsageError` for a profile whose use a trial would not measure."""
    if profile.is_router or not profile.generates:
        role = "is a router" if profile.is_router else "generates no text"
        raise UsageError(
            f"`tune` times one model that generates text, and the profile {profile.name} {role}.",
            "Name another profile with --profile, or a model with --target.",
            id="tune-profile-does-not-generate",
        )


def _with_single_profile(request: VerifyRequest) -> VerifyRequest:
    """Return the request with exactly one profile, which is the recipe's default if the request names none."""
    if len(set(request.profile_names)) > 1:
        raise UsageError("`tune` takes one profile.", "Give --profile once.", id="tune-several-profiles")
    if request.command_line_profile or request.profile_names:
        return request
    return replace(request, profile_names=[profiles.default_profile_name(request.recipe)])


def _check_vram_limit(build: ServerBuild, limit_mib: float | None) -> None:
    """Warn if --vram has no effect on this build, and raise if the use of VRAM can't be measured."""
    if limit_mib is None:
        return
    if not build.cuda:
        events.warn("This build uses no NVIDIA card, so --vram limits nothing.")
    elif not gpu.read_memory_per_card():
        raise UsageError(
            "No card reports its memory, so --vram can't be enforced.",
            "See `buildtool doctor`.",
            id="vram-not-measurable",
        )


def _choose_depth(start_arm: Arm, options: TuneOptions) -> int:
    """Return the prompt's length in tokens: --depth, or else 90% of a stream's context. Raise if it can't fit."""
    generated_tokens = options.settings.tokens
    server_flags = launch.read_known_flags(start_arm.build.binary)
    stream_context = profile_settings.context_per_stream(start_arm.profile, options.settings.streams)
    if options.depth is None and stream_context is None:
        raise UsageError("Nothing says how large the context is.", "Give --depth.", id="tune-context-unknown")

    depth = options.depth
    if not depth:
        context = stream_context or 0
        depth = max(1, min(int(0.9 * context), context - generated_tokens))

    sweeps = chain.from_iterable(options.sweeps)
    is_context_swept = any(
        sweep_settings.sets_option(sweep, flag, server_flags)
        for sweep, flag in product(sweeps, profile_settings.CONTEXT_FLAGS)
    )
    if stream_context and depth + generated_tokens > stream_context and not is_context_swept:
        raise UsageError(
            f"A stream has {stream_context:,} tokens of context, and needs {depth:,} for the prompt "
            f"and {generated_tokens:,} for the answer.",
            "Lower --depth, or ask for more context with `-- -c N`.",
            id="tune-depth-exceeds-context",
        )
    return depth


def _find_usable_drafts(project: Project | None, profile: ServerProfile) -> dict[str, ModelFile]:
    """Return the recipe's models that are on this machine and fit `profile` as drafts, by name.

    A model that the recipe uses only as a target is not tried.
    """
    if project is None:
        return {}
    declared_profiles = profiles.declared_profiles(project.recipe).values()
    target_names = {declared.target for declared in declared_profiles}
    draft_names = {declared.draft for declared in declared_profiles}
    excluded_names = (target_names - draft_names) | sweep_models.DRAFT_KEYWORDS

    drafts = {}
    for name, model in project.models.items():
        if name in excluded_names:
            continue
        if work_left := presence.find_slow_step(model):
            events.note(
                f"{name} has yet to be {work_left}, so only --sweep draft={name} tries it as a draft."
            )
            continue
        try:
            draft = project.obtain_model(name)
        except SmokeError as error:
            events.note(f"{name} is not tried as a draft: {error.message}")
            continue
        findings = draft_compatibility.check_with_usual_spec_type(profile.target.header, draft.header, None)
        if draft != profile.target and all(finding.level != "error" for finding in findings):
            drafts[name] = draft
    return drafts


def _run_identity(start_arm: Arm, goal: TuningGoal) -> object:
    """Return all that must be equal for a run to reuse the trials of an unfinished run.

    Sweeps and rounds are no part of this, so a wider search takes up the trials of a search that was cut short.
    """
    settings = goal.settings.replace(timeout=0, rounds=0).to_json()
    return "tune", run_store.digest_arm(start_arm), settings, astuple(goal.prompt), goal.depth, goal.limit_mib


def _add_profile_to_recipe(project: Project, original: ServerProfile, winner: ServerProfile) -> str:
    """Write the winning settings into the recipe, with any model that it lacks. Return the new profile's name."""
    new_models: dict[str, schema.Model] = {}
    target_name = _name_model(project, winner.target, new_models)
    draft_name = _name_model(project, winner.draft, new_models) if winner.draft else None
    projector_name = _name_model(project, winner.projector, new_models) if winner.projector else None
    # What the original profile expects of its answers holds only for the same models.
    expect = original.expect if winner.models == original.models else schema.Expect()
    profile = schema.Profile(
        target=target_name,
        draft=draft_name,
        projector=projector_name,
        expect=expect,
        keys_checked_by=original.keys_checked_by,
    )
    profile = profile.model_copy(update={"args": winner.args, "env": winner.env})
    return profile_writer.add_tuned_profile(project.file, original.name, profile, new_models)


def _name_model(project: Project, model_file: ModelFile, new_models: dict[str, schema.Model]) -> str:
    """Return a model's name in the recipe. A model that the recipe lacks is added to `new_models`."""
    for name, model in project.recipe.models.items():
        if model.location != model_file.place:
            continue
        # A model from Hugging Face that is not here yet can't be this file, and is not fetched to find that out.
        if model.hf and presence.find_slow_step(model):
            continue
        if project.obtain_model(name) == model_file:
            return name

    name = re.sub(r"^\W|[^\w.+-]", "_", model_file.header.path.stem)
    while name in project.recipe.models or name in new_models:
        name += "+"
    if model_file.place.startswith("fixture:"):
        new_models[name] = schema.Model(fixture=model_file.place.removeprefix("fixture:"))
    else:
        new_models[name] = schema.Model(path=model_file.header.path)
    return name


def _find_failure(report: TuningReport) -> BuildtoolError | None:
    """Return the error that `tune` ends with if no settings served the request."""
    if report.best:
        return None
    if not report.finished:
        return InconclusiveError(
            "The budget ran out before any settings served the request.",
            "Run the command again to carry on.",
            id="tune-out-of-budget",
        )
    last_trial = report.trials[-1]
    if last_trial.lacks_memory:
        hint = (
            "Raise --vram, lower --depth, or let it give up some quality, as with --sweep ctk+ctv=q8_0,q4_0."
        )
    else:
        hint = f"See that server's log: {last_trial.log}"
    return SmokeError(
        f"No settings serve the request. The last that were tried: {last_trial.reason}",
        hint,
        id="tune-nothing-fits",
    )
