"""`bench`: build, measure each profile's arms, check parity, and report."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from datetime import datetime
from pathlib import Path

from buildtool import __version__
from buildtool.bench import arms, history, progress, results, rounds, stats
from buildtool.bench.arms import Axis, Plan, Sweep
from buildtool.bench.prompts import Prompt
from buildtool.bench.report import RESULTS_VERSION, Group, Machine, Report, Settings
from buildtool.errors import BuildtoolError, SlowdownError, SmokeError, UsageError
from buildtool.models import files
from buildtool.recipe import paths
from buildtool.release import published
from buildtool.server import launch
from buildtool.server.target import Target
from buildtool.targets import resolve
from buildtool.targets.inputs import Inputs
from buildtool.targets.project import Project
from buildtool.verify.judge import Verdict
from buildtool.workflows.verify import verify


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    prompts: Sequence[Prompt]
    against: Sequence[str]  # the controls: reference, no-draft or none; if empty, those that make sense
    sweeps: Sequence[Axis]
    variants: Sequence[Mapping[str, str]]


def bench(
    inputs: Inputs, experiment: Experiment, *, check_parity: bool, fresh: bool = False
) -> tuple[Report, BuildtoolError | None]:
    """The report, and the failure that sets the exit code. Unless `fresh`, an interrupted run is carried on."""
    _refuse_what_must_fail(inputs, experiment)
    if check_parity and inputs.against:
        inputs.require_reference()
    targets = resolve.resolve_all(inputs.origin)
    if targets[0].obstacle and all(target.obstacle for target in targets):
        raise targets[0].obstacle
    plans = [plan for target in targets if not target.obstacle for plan in _plan(inputs, target, experiment)]
    settings, limit = experiment.settings, inputs.recipe.bench.max_slowdown
    with progress.resuming(_identity(plans, experiment), fresh=fresh) as finished:
        outcomes = rounds.measure(plans, experiment.prompts, settings, finished)
        groups = [results.summarize(*each, settings) for each in zip(plans, outcomes, strict=True)]
        verification = None
        if check_parity and inputs.against:
            verification = verify(inputs, find_culprit=False, reuse=True)
        now = datetime.now().astimezone()
        report = Report(
            format=RESULTS_VERSION,
            buildtool=__version__,
            title=inputs.name,
            date=now.date().isoformat(),
            time=now.isoformat(timespec="seconds"),
            machine=Machine.here(),
            settings=_as_sampled(settings, groups),
            gate=None if limit is None else results.gate(groups, limit),
            parity=verification.summary() if verification else None,
            groups=tuple(groups),
        )
        history.keep(report)
        finished.discard()
    return report, _failure(report, verification.verdict if verification else None)


def with_models(axis: Axis, project: Project | None) -> Axis:
    """Return the sweeps with the file of each model that they name, or the error that says why it can't be had."""
    known = project.models if project else {}

    def obtain(name: str) -> files.ModelFile | SmokeError:
        try:
            return project.model(name) if project and name in known else files.named(name)
        except SmokeError as error:
            return error

    def names(sweep: Sweep) -> list[str]:
        keywords = {"none", "mtp"} - set(known) if sweep.name == "draft" else set()
        return [value for value in sweep.values if sweep.name in arms.MODELS and value not in keywords]

    return tuple(replace(sweep, models={name: obtain(name) for name in names(sweep)}) for sweep in axis)


def _identity(plans: Sequence[Plan], experiment: Experiment) -> object:
    servers = [[(arm.name, progress.identity(arm)) for arm in plan.arms] for plan in plans]
    settings = experiment.settings.replace(timeout=0).to_json()
    return "bench", servers, settings, [astuple(prompt) for prompt in experiment.prompts]


def _as_sampled(settings: Settings, groups: Sequence[Group]) -> Settings:
    """Return the settings with the temperature that the arms had, if they all had the same."""
    temperatures = {arm.temperature for group in groups for arm in group.arms}
    return settings.replace(temperature=temperatures.pop()) if len(temperatures) == 1 else settings


def _refuse_what_must_fail(inputs: Inputs, experiment: Experiment) -> None:
    count = experiment.settings.rounds
    if inputs.recipe.bench.max_slowdown is not None and count < stats.MIN_ROUNDS:
        raise UsageError(
            f"A limit on slowdown can't be judged from {count} rounds.", f"Run at least {stats.MIN_ROUNDS}."
        )
    _check_reference(inputs)
    if "reference" in experiment.against and not inputs.against:
        raise UsageError("There is no reference to measure against.", "Name one with --reference.")
    if refused := inputs.preflight():
        raise refused[0].error()


def _check_reference(inputs: Inputs) -> None:
    """Refuse a reference that is named by a wrong path, or that doesn't start."""
    named = inputs.reference or inputs.recipe.verify.reference.binary
    if named is None or paths.is_url(str(named)):
        return
    is_archive = published.is_archive(named)
    if not (os.path.isfile(named) and (is_archive or os.access(named, os.X_OK))):
        raise UsageError(
            f"The reference {named} is neither an executable file nor an archive.",
            "Give the path of a llama-server or an archive.",
        )
    if not is_archive:
        launch.known_flags(Path(named).resolve())


def _plan(inputs: Inputs, target: Target, experiment: Experiment) -> list[Plan]:
    """Return the arms of each profile on one target."""
    knows = launch.known_flags(target.binary)
    is_swept = any(arms.sets(sweep, "--temp", knows) for axis in experiment.sweeps for sweep in axis)
    if is_swept and experiment.settings.force_temperature:
        raise UsageError("The sweep would be overruled by --temperature.", "Leave one of them out.")
    against = experiment.against
    if not against:
        gated = inputs.recipe.bench.max_slowdown is not None
        against = ["no-draft"] if experiment.sweeps and not gated else ["reference", "no-draft"]
    reference = None
    if "reference" in against and inputs.against:
        reference = inputs.pair(target).reference
    if reference and reference.key and reference.binary == target.binary:  # a build with no patches
        reference = None
    return [
        arms.plan(
            target, reference, profile, experiment.sweeps, experiment.variants, no_draft="no-draft" in against
        )
        for profile in inputs.profiles
    ]


def _failure(report: Report, parity: Verdict | None) -> BuildtoolError | None:
    """A faster build that gives other bits has not passed."""
    if all(len(group.failed_arms) == len(group.arms) for group in report.groups):
        first = report.groups[0].arms[0]
        return SmokeError(f"No arm could be measured. {first.reason}", str(first.hint))
    if parity and parity.status == "differs" and parity.error:
        return parity.error
    reached = {row.depth for group in report.groups for row in group.rows}
    for missed in (each for group in report.groups for each in group.missed):
        if missed.depth not in reached:
            return SmokeError(
                f"No arm reached a depth of {missed.depth:,}. {missed.reason}", results.DEPTH_HINT
            )
    if report.gate and report.gate.status == "failed":
        return SlowdownError(
            f"The slowdown is past the limit of {100 * report.gate.max_slowdown:g}%: {report.gate.reason}.",
            "Find the patch that costs the time, or raise bench.max_slowdown.",
        )
    return None
