"""What upstream itself changed: the old base against the new one, both with no patch but the build fixes."""

from collections.abc import Iterator
from dataclasses import replace

from buildtool import events
from buildtool.bench import pairing
from buildtool.bench.report import Change
from buildtool.diagnosis import BrokenTreeError
from buildtool.document import Document
from buildtool.errors import BuildError, SmokeError
from buildtool.recipe.arch import Arch
from buildtool.server.profile import Profile
from buildtool.server.target import Target
from buildtool.targets import fixes, planning, resolve
from buildtool.targets.inputs import Inputs
from buildtool.targets.project import Project
from buildtool.verify.classify import classify
from buildtool.verify.execute import execute
from buildtool.verify.pair import BuildPair
from buildtool.verify.results import CaseVerdict
from buildtool.verify.runners.protocol import RunSetup


class UpstreamChange(Document):
    arch: str
    profile: str
    bits: CaseVerdict  # `skipped` if both builds are the same files
    reason: str | None
    decode: Change | None
    prefill: Change | None


def compare(inputs: Inputs, old: Project, new: Project) -> Iterator[UpstreamChange]:
    """Yield the change in each profile's bits and speed, on each arch that this machine can run."""
    for arch in new.arches:
        try:
            after = base_of(new, arch)
            if after.obstacle:
                continue
            before = base_of(old, arch)
        except BuildError as error:
            events.warn(f"The old and the new base can't be compared on {arch}. {error.message}")
            continue
        for profile in inputs.profiles:
            yield _compare(inputs, before, after, profile)


def base_of(project: Project, arch: Arch) -> Target:
    """Return the build of a recipe's source with no patch but the build fixes."""
    return resolve.resolve(project.build(arch, count_fixes(project, arch)))


def count_fixes(project: Project, arch: Arch) -> int:
    """Return how many patches the base needs to compile. The whole series is built only if it needs any."""
    try:
        project.build(arch, 0)
    except BrokenTreeError:
        return fixes.count(project, arch)
    return 0


def _compare(inputs: Inputs, before: Target, after: Target, profile: Profile) -> UpstreamChange:
    found = UpstreamChange(
        arch=str(after.arch),
        profile=profile.name,
        bits="inconclusive",
        reason=None,
        decode=None,
        prefill=None,
    )
    if before.fingerprint == after.fingerprint:
        return found.replace(bits="skipped", reason="both commits build the same files")
    plan = planning.plan_between_commits(replace(inputs, given=profile), after)
    execution = execute(plan, RunSetup(BuildPair(after, before, "binary"), inputs.timeout))
    found = found.replace(bits="identical")
    for group in execution.failed_groups[:1]:
        outcome = execution.outcome_of(group)
        mark, reason = classify(outcome, "bitwise")
        differs = mark == "bad" and not outcome.has_crashed
        found = found.replace(bits="differs" if differs else "inconclusive", reason=reason)
    try:
        settings = pairing.settings(inputs.recipe.bench, inputs.timeout)
        speeds = pairing.measure(after, before, profile, settings, is_settled=lambda speeds: True)
    except SmokeError as error:
        return found.replace(reason=found.reason or error.message)
    return found.replace(decode=speeds.decode, prefill=speeds.prefill)
