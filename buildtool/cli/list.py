"""The output of `buildtool list`."""

import click

from buildtool.cli.output import Output
from buildtool.workflows.list import ListedBuild, list_builds


@click.command("list")
@click.pass_obj
def command(output: Output) -> None:
    """Show the stored builds, newest first, with their verdicts and last speeds."""
    builds = list_builds()
    if builds:
        headings = ("build", "recipe", "commit", "patches", "arch", "date", "verdict", "last speed")
        output.print_table(headings, map(_build_row, builds))
    else:
        output.say("No build is stored. `buildtool build` makes one.")
    output.finish({"builds": [build.to_json() for build in builds]})


def _build_row(build: ListedBuild) -> list[object]:
    verdict = f"identical; {build.reached}" if build.verdict == "identical" else build.verdict
    last_speed = None
    if build.speeds:
        speed = build.speeds[0]
        last_speed = f"{speed.decode_tps:,.1f} tok/s on {speed.profile} at depth {speed.depth:,}"
    patch_count = None if build.patches is None else len(build.patches)
    return [
        build.key[:12],
        build.recipe,
        build.commit[:9],
        patch_count,
        build.arch,
        build.date,
        verdict,
        last_speed,
    ]
