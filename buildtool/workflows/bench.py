"""`bench`: builds, measures the arms of each profile, checks parity, and stores a report.

An arm is one way to run a profile: the candidate, the reference, no draft, a variant or a point of a sweep.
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
    benchmark_store,
    rounds,
    run_store,
    speed_gate,
    stats,
    sweep_settings,
)
from buildtool.bench.arms import BenchPlan
from buildtool.bench.bench_prompts import BenchPrompt
from buildtool.bench.bench_report import RESULTS_VERSION, BenchGroup, BenchMachine, BenchReport, BenchSettings
from buildtool.bench.sweep_parsing import SweepAxis
from buildtool.errors import BuildtoolError, SlowdownError, SmokeError, UsageError
from buildtool.recipe import recipe_paths
from buildtool.release.publishing import build_locations
from buildtool.server import launch
from buildtool.server.server_build import ServerBuild
from buildtool.system import pausing
from buildtool.targets import resolve, sweep_models
from buildtool.targets.verify_request import VerifyRequest, build_pair
from buildtool.verify.judge import Verdict
from buildtool.workflows.steps import building_ahead
from buildtool.workflows.steps.verification import Verification
from buildtool.workflows.verify import verify


@dataclass(frozen=True)
class Experiment:
    """What `bench` measures, and how."""

    settings: BenchSettings
    prompts: Sequence[BenchPrompt]
    # The values of --against: reference, no-draft or none. If there are none, those that make sense are chosen.
    controls: Sequence[str]
    sweeps: Sequence[SweepAxis]
    variants: Sequence[Mapping[str, str]]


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
        finished_rounds.discard()
    return report, _find_failure(report, verification.verdict if verification else None)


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
    request.require_preflight()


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
    return [
        arms.plan_arms(
            candidate, reference, profile, experiment.sweeps, experiment.variants, no_draft=no_draft
        )
        for profile in request.prepare_profiles()
    ]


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
    """Return the controls that were asked for, or else both. A sweep has the reference only for a speed gate."""
    if experiment.controls:
        return experiment.controls
    if experiment.sweeps and request.recipe.bench.max_slowdown is None:
        return ["no-draft"]
    return ["reference", "no-draft"]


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
    return BenchReport(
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

    if report.gate and report.gate.status == "failed":
        return SlowdownError(
            f"The slowdown is past the limit of {100 * report.gate.max_slowdown:g}%: {report.gate.reason}.",
            "Find the patch that costs the time, or raise bench.max_slowdown.",
            id="speed-gate-failed",
        )
    return None
