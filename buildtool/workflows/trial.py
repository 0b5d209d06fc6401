"""Whether a recipe holds on another source: move it there, build, verify and run the speed gate."""

import shlex
from dataclasses import dataclass, replace
from typing import Literal

from buildtool.bench import pairing, prompts
from buildtool.bench.report import Gate
from buildtool.errors import (
    BuildError,
    BuildtoolError,
    InconclusiveError,
    PatchError,
    SlowdownError,
    SmokeError,
)
from buildtool.recipe.schema import Source
from buildtool.source.merge import MergeError
from buildtool.targets import moved
from buildtool.targets.inputs import Inputs
from buildtool.targets.moved import Moved
from buildtool.targets.project import Project
from buildtool.verify import judge
from buildtool.verify.judge import Cause
from buildtool.verify.summary import Summary
from buildtool.workflows import regression
from buildtool.workflows.bench import Experiment, bench
from buildtool.workflows.verify import verify

FailureStatus = Literal["conflict", "build-failed", "regression", "differs", "inconclusive", "slower"]


@dataclass(frozen=True)
class Failure:
    status: FailureStatus
    error: BuildtoolError  # with the exit code
    culprit: str | None = None  # a patch or a pull request
    of_machine: bool = False  # whether this machine is the cause, and so no patch or commit


@dataclass(frozen=True)
class Trial:
    """How far the recipe got on one source."""

    moved: Moved | None = None
    parity: Summary | None = None
    gate: Gate | None = None
    failure: Failure | None = None


def run(inputs: Inputs, project: Project, source: Source, *, find_culprit: bool) -> Trial:
    """Take the steps in order, and stop at the first that fails."""
    done = move(project, source)
    if isinstance(done, Failure):
        return Trial(failure=done)
    prepare(inputs, project)
    there = replace(inputs, origin=done.project)
    parity, failure = check_parity(there, find_culprit=find_culprit)
    # A base that fails a case makes parity inconclusive, or goes unseen where the recipe has no patch.
    if failure is None or (failure.status == "inconclusive" and not failure.of_machine):
        failure = check_base(inputs, project, done.project) or failure
    if failure:
        return Trial(done, parity, failure=failure)
    gate, failure = check_speed(there)
    return Trial(done, parity, gate, failure)


def prepare(inputs: Inputs, project: Project) -> None:
    """Get the models and the toolchain, so that their absence is not laid to a commit."""
    if inputs.profiles:
        for arch in project.arches:
            project.job(project.series, arch)


def move(project: Project, source: Source) -> Moved | Failure:
    try:
        return moved.move(project, source)
    except MergeError as error:
        return Failure("conflict", PatchError(error.message, error.hint), error.name)
    except PatchError as error:
        rebase = ["buildtool", "patch", "rebase", str(project.file.path), "--onto", str(source.commit)]
        hint = f"`{shlex.join(rebase)}` stops at the conflict, for you to mend it."
        if number := project.recipe.source.pr:
            hint += f" It replaces the pin, so add PR {number} to source.merge first, unless it has merged."
        return Failure("conflict", PatchError(error.message, hint), error.data.get("patch"))


def check_parity(inputs: Inputs, *, find_culprit: bool = False) -> tuple[Summary | None, Failure | None]:
    """Build and verify. A build that doesn't load its models counts as failed."""
    try:
        verification = verify(inputs, find_culprit=find_culprit, reuse=True)
    except (BuildError, SmokeError) as error:
        return None, Failure("build-failed", error)
    summary, verdict = verification.summary(), verification.verdict
    if verdict.error is None:
        return summary, None
    if verdict.cause is Cause.SMOKE_FAILED:
        return summary, Failure("build-failed", verdict.error)
    if verdict.cause is Cause.DIFFERS:
        return summary, Failure("differs", verdict.error, summary.culprit)
    doubt = InconclusiveError(verdict.error.message, verdict.error.hint, log=verdict.error.log)
    if verdict.cause in (Cause.NOT_RUN, Cause.UNFINISHED):
        return summary, Failure("inconclusive", doubt, of_machine=True)
    unproven = [each.name for each in summary.proofs if each.status == "missing"]
    unproven += [each.patch for each in summary.reach if not judge.reaches(each, verification.policy.reach)]
    return summary, Failure("inconclusive", doubt, next(iter(unproven), None))


def check_base(inputs: Inputs, old: Project, new: Project) -> Failure | None:
    """Return the failure of a new base that can't run a case which the old one ran."""
    error = regression.find_regression(inputs, old, new)
    return Failure("regression", error) if error else None


def check_speed(inputs: Inputs) -> tuple[Gate | None, Failure | None]:
    """Run the recipe's speed gate. If the rounds don't decide it, run it once more with more of them."""
    if inputs.recipe.bench.max_slowdown is None:
        return None, None
    first = pairing.settings(inputs.recipe.bench, inputs.timeout)
    for settings in (first, first.replace(rounds=pairing.MAX_BATCHES * first.rounds)):
        experiment = Experiment(settings, prompts.choose(settings.prompts), ["reference"], (), ())
        report, error = bench(inputs, experiment, check_parity=False)
        gate = report.gate
        assert gate
        if isinstance(error, SlowdownError):
            return gate, Failure("slower", error)
        if error:
            return gate, Failure("build-failed", error)
        if gate.status != "undecided":
            return gate, None
        doubt = InconclusiveError(
            f"The speed gate is undecided after {settings.rounds} rounds: {gate.reason}.",
            "Raise bench.rounds or bench.tokens, or measure on a quiet machine.",
        )
    return gate, Failure("inconclusive", doubt, of_machine=True)
