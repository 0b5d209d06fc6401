"""The step of `follow` that measures what upstream itself changed, apart from the recipe's patches.

It compares the old base with the new base. A base is the source with no patch but the build fixes.
"""

from collections.abc import Iterator
from dataclasses import replace

from buildtool import events
from buildtool.bench import paired_speed
from buildtool.bench.bench_report import PairedChange
from buildtool.errors import BuildError, SmokeError
from buildtool.formats.document import Document
from buildtool.search.classify import classify_outcome
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.targets import planning
from buildtool.targets.build_fixes import build_base
from buildtool.targets.project import Project
from buildtool.targets.verify_request import VerifyRequest
from buildtool.verify.execute import execute
from buildtool.verify.plan.build_pair import BuildPair
from buildtool.verify.result_types import CaseVerdict
from buildtool.verify.runners.protocol import RunSetup


class UpstreamChange(Document):
    """How the bits and the speed of one profile on one arch changed between the two bases."""

    arch: str
    profile: str
    # This is `skipped` if both commits build the same files.
    bits: CaseVerdict
    reason: str | None
    decode: PairedChange | None
    prefill: PairedChange | None


def compare_bases(
    request: VerifyRequest, old_project: Project, new_project: Project
) -> Iterator[UpstreamChange]:
    """Compile both bases, and yield the change of each profile on each arch that this machine can run."""
    for arch in new_project.arches:
        try:
            new_base = build_base(new_project, arch)
            if new_base.why_cannot_run:
                continue
            old_base = build_base(old_project, arch)
        except BuildError as error:
            events.warn(f"The old and the new base can't be compared on {arch}. {error.message}")
            continue
        for profile in request.prepare_profiles():
            yield _compare_on_profile(request, old_base, new_base, profile)


def _compare_on_profile(
    request: VerifyRequest, old_base: ServerBuild, new_base: ServerBuild, profile: ServerProfile
) -> UpstreamChange:
    """Compare the bits of two builds, and then their speed in one batch of rounds."""
    change = UpstreamChange(
        arch=str(new_base.arch),
        profile=profile.name,
        bits="skipped",
        reason="both commits build the same files",
        decode=None,
        prefill=None,
    )
    if old_base.fingerprint == new_base.fingerprint:
        return change

    bits, reason = _compare_bits(request, old_base, new_base, profile)
    change = change.replace(bits=bits, reason=reason)
    try:
        settings = paired_speed.default_settings(request.recipe.bench, request.timeout)
        speeds = paired_speed.measure_speed_change(
            new_base, old_base, profile, settings, is_settled=lambda speeds: True
        )
    except SmokeError as error:
        return change.replace(reason=reason or error.message)
    return change.replace(decode=speeds.decode, prefill=speeds.prefill)


def _compare_bits(
    request: VerifyRequest, old_base: ServerBuild, new_base: ServerBuild, profile: ServerProfile
) -> tuple[CaseVerdict, str | None]:
    """Return the verdict on the new base's logits against the old base's, and the reason unless they are equal."""
    plan = planning.plan_between_commits(replace(request, command_line_profile=profile), new_base)
    execution = execute(plan, RunSetup(BuildPair(new_base, old_base, "binary"), request.timeout))
    if not execution.failed_groups:
        return "identical", None
    outcome = execution.outcome_of(execution.failed_groups[0])
    mark, reason = classify_outcome(outcome, "bitwise")
    if mark == "bad" and not outcome.has_crashed:
        return "differs", reason
    return "inconclusive", reason
