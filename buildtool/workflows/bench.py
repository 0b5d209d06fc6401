"""`bench`: builds, measures the arms of each profile, checks parity, and stores a report.

An arm is one way to run a profile: the candidate, the reference, no draft, a variant, a point of a sweep,
or the profile that it was tuned from.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from datetime import datetime
from pathlib import Path

from buildtool import __version__
from buildtool.bench import (
    aggregate,
    arms,
    before_and_after,
    bench_prompts,
    benchmark_store,
    kernel_times,
    overview,
    paired_speed,
    rounds,
    run_store,
    speed_gate,
    stats,
    sweep_settings,
)
from buildtool.bench.arms import BenchPlan
from buildtool.bench.before_and_after import BeforeAndAfter
from buildtool.bench.bench_prompts import BenchPrompt
from buildtool.bench.bench_report import RESULTS_VERSION, BenchGroup, BenchMachine, BenchReport, BenchSettings
from buildtool.bench.sweep_parsing import SweepAxis
from buildtool.bench.tuning import profile_settings
from buildtool.coverage import launches
from buildtool.errors import BuildtoolError, SlowdownError, SmokeError, UsageError
from buildtool.recipe import profile_writer, recipe_paths
from buildtool.recipe.serverflags import ServerFlags
from buildtool.release.publishing import build_locations
from buildtool.server import launch
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.system import gpu, pausing
from buildtool.targets import profiles, resolve, sweep_models
from buildtool.targets.verify_request import VerifyRequest, build_pair
from buildtool.verify.judge import Verdict
from buildtool.workflows.steps import building_ahead
from buildtool.workflows.steps.verification import Verification
from buildtool.workflows.verify import verify

# This is enough tokens for several micro-batches, and few enough for a card to read in seconds.
COMPARISON_DEPTH = 4096


@dataclass(frozen=True)
class Experiment:
    """What `bench` measures, and how."""

    settings: BenchSettings
    prompts: Sequence[BenchPrompt]
    # The values of --against: reference, no-draft, untuned or none. With no value, those that make sense are chosen.
    controls: Sequence[str]
    sweeps: Sequence[SweepAxis]
    variants: Sequence[Mapping[str, str]]
    # The profile that every other is compared with. By default a tuned profile has the one that it came from.
    baseline_profile: str | None = None
    # The flags of the reference's arm, if it needs them spelled otherwise than the profile has them.
    reference_flags: ServerFlags | None = None
    # Whether the rounds stay stored once the build is measured, so that the same experiment is not run again.
    keeps_rounds: bool = False


def bench(
    request: VerifyRequest, experiment: Experiment, *, check_parity: bool, fresh: bool = False
) -> tuple[BenchReport, BuildtoolError | None]:
    """Run a benchmark. Return its report, and the failure that sets the exit code.

    With `check_parity`, the build is also verified, if it has a reference. Unless `fresh` is set, the rounds of
    an interrupted run are reused.
    """
    sweeps = [sweep_models.obtain_sweep_models(axis, request.project) for axis in experiment.sweeps]
    experiment = replace(experiment, sweeps=sweeps)
    _refuse_what_must_fail(request, experiment)
    will_verify = check_parity and request.find_reference() is not None
    if will_verify:
        request.require_reference()

    plans: list[BenchPlan] = []
    candidates = _build_runnable_candidates(request)
    for candidate in candidates:
        plans += _plan_arms(request, candidate, experiment)
    if will_verify:
        building_ahead.build_checks_then_pause(request, candidates)
    pausing.stop_units()

    settings = experiment.settings
    with run_store.open_saved_runs(_run_identity(plans, experiment), fresh=fresh) as finished_rounds:
        outcomes = rounds.run_rounds(plans, experiment.prompts, settings, finished_rounds)
        groups = [
            aggregate.summarize_group(plan, plan_outcomes, settings)
            for plan, plan_outcomes in zip(plans, outcomes, strict=True)
        ]
        verification = verify(request, find_culprit=False, reuse=True) if will_verify else None
        report = _make_report(request, settings, groups, verification)
        benchmark_store.store_report(report)
        is_build_measured = all(any(row.arm == group.arms[0].name for row in group.rows) for group in groups)
        if not (experiment.keeps_rounds and is_build_measured):
            finished_rounds.discard()
    return report, _find_failure(report, verification.verdict if verification else None)


def measure_before_and_after(
    request: VerifyRequest,
    present_binary: Path | None,
    *,
    present_flags: ServerFlags | None = None,
    fresh: bool = False,
    rounds_each: int = stats.MIN_ROUNDS,
    depth: int = COMPARISON_DEPTH,
    streams: int = 1,
) -> BeforeAndAfter:
    """Measure the request's build beside the server that is used today, under one profile, in a few minutes.

    The profile is the first that the request names, or else the recipe's default. Without `present_binary`, the
    request's reference stands for today's server. `depth` is lowered to what a stream's context holds. Parity is not
    checked. Today's server gets `present_flags`, if it spells the profile's flags otherwise. Unless `fresh` is set, no
    round of an earlier run is repeated. Raises `SmokeError` if the build can't be measured, or if
    `present_binary` is no server that starts. If that only fails under the profile, the result says why.
    """
    if present_binary:
        request = replace(request, reference_name=str(present_binary))
    if not request.command_line_profile:
        names = request.profile_names[:1] or [profiles.default_profile_name(request.recipe)]
        request = replace(request, profile_names=names)

    settings = paired_speed.default_settings(request.recipe.bench, request.timeout)
    context = profile_settings.context_per_stream(request.prepare_profiles()[0], streams)
    if context:
        depth = max(1, min(depth, int(0.9 * (context - settings.tokens))))
    settings = settings.replace(
        rounds=max(rounds_each, stats.MIN_ROUNDS), streams=streams, depths=(depth,), fresh_only=True
    )
    experiment = Experiment(settings, bench_prompts.load_prompts(settings.prompts), ["reference"], (), ())
    experiment = replace(experiment, reference_flags=present_flags, keeps_rounds=True)
    report, _ = bench(request, experiment, check_parity=False, fresh=fresh)
    return before_and_after.from_report(report)


def _refuse_what_must_fail(request: VerifyRequest, experiment: Experiment) -> None:
    """Raise, before anything is compiled, if the benchmark could not run or could not be judged."""
    round_count = experiment.settings.rounds
    if request.recipe.bench.max_slowdown is not None and round_count < stats.MIN_ROUNDS:
        raise UsageError(
            f"A limit on slowdown can't be judged from {round_count} rounds.",
            f"Run at least {stats.MIN_ROUNDS} rounds.",
            id="too-few-rounds-for-gate",
        )
    _require_usable_reference(request)
    if "reference" in experiment.controls and not request.find_reference():
        raise UsageError(
            "There is no reference to measure against.",
            "Name one with --reference.",
            id="bench-needs-reference",
        )
    _refuse_missing_baseline(request, experiment)
    if experiment.settings.kernel_times:
        if not gpu.list_cards():
            raise _no_kernels_error("this machine has no NVIDIA card")
        launches.require_cupti()
    request.require_preflight()


def _no_kernels_error(cause: str) -> UsageError:
    return UsageError(
        f"--kernel-times times CUDA kernels, and {cause}.",
        "Run a CUDA build on a card, or leave the option out.",
        id="kernel-times-needs-cuda",
    )


def _refuse_missing_baseline(request: VerifyRequest, experiment: Experiment) -> None:
    """Raise `UsageError` if a profile is to be compared with one that the recipe lacks."""
    declared_names = profiles.declared_profiles(request.recipe)
    if experiment.baseline_profile and experiment.baseline_profile not in declared_names:
        raise UsageError(
            f"The recipe has no profile '{experiment.baseline_profile}'.",
            f"It has: {', '.join(declared_names)}.",
            id="profile-not-found",
        )
    origin_names = map(profile_writer.find_origin_name, request.profile_names or declared_names)
    if "untuned" in experiment.controls and declared_names.keys().isdisjoint(origin_names):
        raise UsageError(
            "No profile is called NAME-tuned after another profile NAME of the recipe.",
            "Name the profile to compare with by --against-profile.",
            id="bench-needs-tuned-profile",
        )


def _require_usable_reference(request: VerifyRequest) -> None:
    """Refuse a reference that is named by a wrong path, or that doesn't start."""
    location = request.reference_name or request.recipe.verify.reference.binary
    if location is None or recipe_paths.is_url(str(location)):
        return
    is_archive = build_locations.is_published_build(location)
    if not (os.path.isfile(location) and (is_archive or os.access(location, os.X_OK))):
        raise UsageError(
            f"The reference {location} is neither an executable file nor an archive.",
            "Give the path of a llama-server or an archive.",
            id="reference-not-executable",
        )
    if not is_archive:
        # Asking a binary for its flags raises if it doesn't start.
        launch.read_known_flags(Path(location).resolve())


def _build_runnable_candidates(request: VerifyRequest) -> list[ServerBuild]:
    """Compile the request's builds, and return those that this machine can run. Raise if it can run none."""
    candidates = resolve.build_candidates(request.origin)
    runnable = [candidate for candidate in candidates if not candidate.why_cannot_run]
    if not runnable and candidates[0].why_cannot_run:
        raise candidates[0].why_cannot_run
    return runnable


def _plan_arms(request: VerifyRequest, candidate: ServerBuild, experiment: Experiment) -> list[BenchPlan]:
    """Return the arms of each profile on one build. This compiles the reference if that is a control."""
    _refuse_overruled_sweep(candidate, experiment)
    controls = _choose_controls(request, experiment)
    reference = None
    if "reference" in controls and request.find_reference():
        reference = build_pair(request, candidate).reference
    # A build with no patches is its own reference, and is not measured against itself.
    if reference and reference.key and reference.binary == candidate.binary:
        reference = None
    no_draft = "no-draft" in controls
    plans = [
        arms.plan_arms(
            candidate,
            reference,
            profile,
            experiment.sweeps,
            experiment.variants,
            no_draft=no_draft,
            baseline_profile=_prepare_baseline(request, profile, experiment),
        )
        for profile in request.prepare_profiles()
    ]
    if reference and experiment.reference_flags:
        for plan in plans:
            plan.arms = [
                replace(arm, profile=arm.profile.with_flags(experiment.reference_flags))
                if arm.build is reference
                else arm
                for arm in plan.arms
            ]
    if experiment.settings.kernel_times:
        _require_kernels_to_compare(candidate, plans)
    return plans


def _prepare_baseline(
    request: VerifyRequest, profile: ServerProfile, experiment: Experiment
) -> ServerProfile | None:
    """Return the profile that `profile` is compared with, with its models on disk, or None if there is none."""
    name = experiment.baseline_profile
    if not name and "untuned" in _choose_controls(request, experiment):
        name = profile_writer.find_origin_name(profile.name)
    if not name or name == profile.name or name not in profiles.declared_profiles(request.recipe):
        return None
    return replace(request, command_line_profile=None, profile_names=[name]).prepare_profiles()[0]


def _require_kernels_to_compare(candidate: ServerBuild, plans: Sequence[BenchPlan]) -> None:
    """Raise `UsageError` unless the build has CUDA kernels, and there are two arms to time them in."""
    if not candidate.cuda:
        raise _no_kernels_error("this build has none")
    if not any(kernel_times.list_timed_pairs(plan.pairs) for plan in plans):
        raise UsageError(
            "--kernel-times compares two arms, and there is nothing to compare this build with.",
            "Add a patch, or give --reference, --variant or --sweep.",
            id="kernel-times-needs-two-arms",
        )


def _refuse_overruled_sweep(candidate: ServerBuild, experiment: Experiment) -> None:
    """Raise `UsageError` if the temperature is both swept and fixed by --temperature."""
    server_flags = launch.read_known_flags(candidate.binary)
    sweeps = [sweep for axis in experiment.sweeps for sweep in axis]
    is_swept = any(sweep_settings.sets_option(sweep, "--temp", server_flags) for sweep in sweeps)
    if is_swept and experiment.settings.force_temperature:
        raise UsageError(
            "The sweep would be overruled by --temperature.",
            "Leave one of them out.",
            id="sweep-overruled-by-temperature",
        )


def _choose_controls(request: VerifyRequest, experiment: Experiment) -> Sequence[str]:
    """Return the controls that were asked for, or else all. A sweep has the reference only for a speed gate."""
    if experiment.controls:
        return experiment.controls
    if experiment.sweeps and request.recipe.bench.max_slowdown is None:
        return ["no-draft"]
    return ["reference", "no-draft", "untuned"]


def _run_identity(plans: Sequence[BenchPlan], experiment: Experiment) -> object:
    """Return all that must be equal for a run to reuse the rounds of an interrupted run."""
    servers = []
    for plan in plans:
        servers.append([(arm.name, run_store.digest_arm(arm)) for arm in plan.arms])
    settings = experiment.settings.replace(timeout=0).to_json()
    return "bench", servers, settings, [astuple(prompt) for prompt in experiment.prompts]


def _make_report(
    request: VerifyRequest,
    settings: BenchSettings,
    groups: Sequence[BenchGroup],
    verification: Verification | None,
) -> BenchReport:
    max_slowdown = request.recipe.bench.max_slowdown
    now = datetime.now().astimezone()
    report = BenchReport(
        format=RESULTS_VERSION,
        buildtool=__version__,
        title=request.name,
        date=now.date().isoformat(),
        time=now.isoformat(timespec="seconds"),
        machine=BenchMachine.of_this_machine(),
        settings=_with_actual_temperature(settings, groups),
        gate=None if max_slowdown is None else speed_gate.judge_slowdown(groups, max_slowdown),
        parity=verification.summarize() if verification else None,
        groups=tuple(groups),
    )
    return report.replace(summary=overview.describe_finding(report))


def _with_actual_temperature(settings: BenchSettings, groups: Sequence[BenchGroup]) -> BenchSettings:
    """Return the settings with the temperature that the arms had, if they all had the same."""
    temperatures = {arm.temperature for group in groups for arm in group.arms}
    if len(temperatures) == 1:
        return settings.replace(temperature=temperatures.pop())
    return settings


def _find_failure(report: BenchReport, parity: Verdict | None) -> BuildtoolError | None:
    """Return the error that a benchmark ends with, if any. A faster build that gives other bits has failed."""
    if all(len(group.failed_arms) == len(group.arms) for group in report.groups):
        first_arm = report.groups[0].arms[0]
        return SmokeError(
            f"No arm could be measured. {first_arm.reason}", str(first_arm.hint), id="no-arm-measured"
        )
    if parity and parity.status == "differs" and parity.error:
        return parity.error

    reached_depths = {row.depth for group in report.groups for row in group.rows}
    for group in report.groups:
        for missed in group.missed:
            if missed.depth not in reached_depths:
                return SmokeError(
                    f"No arm reached a depth of {missed.depth:,} tokens. {missed.reason}",
                    aggregate.DEPTH_HINT,
                    id="depth-not-reached",
                )

    if report.settings.kernel_times and not any(group.kernel_times for group in report.groups):
        return SmokeError(
            "The kernels of no two arms could be timed.",
            "The warnings above give the cause. `buildtool doctor` checks CUPTI.",
            id="kernels-not-timed",
        )
    if report.gate and report.gate.status == "failed":
        return SlowdownError(
            f"The slowdown is past the limit of {100 * report.gate.max_slowdown:g}%: {report.gate.reason}.",
            "Find the patch that costs the time, or raise bench.max_slowdown.",
            id="speed-gate-failed",
        )
    return None
