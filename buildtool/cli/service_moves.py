"""The option and the output that `install`, `update` and `rollback` share."""

from collections.abc import Sequence

import click

from buildtool.cli.output import Output
from buildtool.formats.document import Json
from buildtool.release.archives.release_manifests import build_name_of
from buildtool.release.installing.installed_service import InstalledService
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.installing.updates import ReleaseTrack
from buildtool.release.services import deployment_spec
from buildtool.workflows.steps.installing import MoveOutcome


def parse_service_name(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """Return the value of --service, which may be written as a unit's name."""
    if value is None:
        return None
    name = value.removesuffix(".service")
    deployment_spec.require_plain_name("service", name)
    return name


service_option = click.option(
    "--service",
    "service_name",
    metavar="NAME",
    callback=parse_service_name,
    help="Move only this service, as `deploy --name` called it.",
)


def summarize_track(prefix: InstallPrefix, track: ReleaseTrack) -> Json:
    """Return the JSON keys that say where a service or a prefix stands. Some keys name builds, and some releases."""
    *earlier_names, current = track.read_history()
    previous = earlier_names[-1] if earlier_names else None
    return {
        "prefix": str(prefix.path),
        "service": track.name if isinstance(track, InstalledService) else None,
        "release": current,
        "previous_release": previous,
        "releases": prefix.list_releases(),
        "current": build_name_of(current),
        "previous": build_name_of(previous) if previous else None,
        "versions": prefix.list_versions(),
        "path": str(prefix.current_link if current == prefix.current else prefix.release(current).folder),
    }


def print_moves(output: Output, prefix: InstallPrefix, outcomes: Sequence[MoveOutcome]) -> None:
    """Print what `install` or `rollback` has made current, and finish the command.

    Of several services, the JSON describes the first whose profile is not verified, or else the first.
    """
    for outcome in outcomes:
        track = outcome.track
        described_release = f"{track.current} ({outcome.verdict})"
        if isinstance(track, InstallPrefix):
            output.say(f"{prefix.current_link} is now {described_release}. Restart what runs from it.")
        elif outcome.was_restarted:
            output.say(f"{track.name} now serves {described_release}.")
        else:
            output.say(f"From its next start, {track.name} serves {described_release}.")
    described = min(outcomes, key=lambda outcome: outcome.verdict.passed)
    tracks = [outcome.track for outcome in outcomes]
    output.finish(
        summarize_track(prefix, described.track)
        | {
            "services": [track.name for track in tracks if isinstance(track, InstalledService)],
            "restarted": described.was_restarted,
            "verdict": described.verdict.status,
            "reached": described.verdict.reached,
        }
    )
