import os
from dataclasses import replace
from pathlib import Path

import click

from buildtool.cli import options, running
from buildtool.cli.output import Output
from buildtool.release import deployfiles, deployment
from buildtool.release.prefix import Prefix
from buildtool.release.timer import DEFAULT_SCHEDULE, Timer
from buildtool.workflows.serve import deploy

_FOLDER = click.Path(path_type=Path, exists=True, file_okay=False)
_unit = options.group(
    "unit",
    deployment.Unit,
    click.option(
        "--name", default="llama-server", show_default=True, help="Of the unit, the entry and the image."
    ),
    click.option(
        "--run-as", metavar="USER", help="Write a system unit for this user, in place of a user unit."
    ),
    click.option(
        "--distro",
        default=lambda: os.environ.get("WSL_DISTRO_NAME", "Ubuntu"),
        help="WSL's name for this Linux.  [default: the present one, else Ubuntu]",
    ),
)


@click.command("deploy")
@options.recipe
@options.prefix
@click.option(
    "--kind", "kinds", multiple=True, type=click.Choice(list(deployment.KINDS)), help="[default: all of them]"
)
@click.option(
    "--out", type=options.FILE, default="deploy", show_default=True, metavar="DIR", help="Where to."
)
@_unit
@running.serving
@click.option(
    "--update-from",
    metavar="PLACE",
    help="Also write a timer that keeps the service on its newest verified build.",
)
@click.option("--schedule", metavar="CALENDAR", help=f"When that runs.  [default: {DEFAULT_SCHEDULE}]")
@click.option("--templates", type=_FOLDER, metavar="DIR", help="Templates to use in place of ours.")
@click.option("--force", is_flag=True, help="Replace files of an earlier deploy that have other content.")
@click.pass_obj
def command(
    output: Output,
    recipe: str | None,
    prefix: Path | None,
    kinds: tuple[str, ...],
    out: Path,
    unit: deployment.Unit,
    service: running.ServiceOptions,
    update_from: str | None,
    schedule: str | None,
    templates: Path | None,
    force: bool,
) -> None:
    """Write the files that run the installed build as a service. It starts nothing.

    Flags after `--` replace the same options in the profile. `--kind llama-swap` takes every profile, unless
    one is named.
    """
    place = Prefix.at(prefix)
    place.require_current()
    if schedule and not update_from:
        raise click.UsageError("--schedule needs --update-from.")
    timer = Timer.of(update_from, place, schedule) if update_from else None
    first, *others = service.profiles(
        output, options.BuildOptions(recipe), place, every="llama-swap" in kinds
    )
    wanted, verdict = deploy(place, first, service.address, unit)
    unnamed = replace(service.address, aliases=())
    profiles = {first.name: wanted} | {each.name: deploy(place, each, unnamed, unit)[0] for each in others}
    secret_files = deployment.SecretFiles.in_prefix(place, unit, out)
    rendered = deployment.render(
        wanted, kinds or list(deployment.KINDS), templates, secret_files, profiles=profiles, timer=timer
    )
    files = {out / name: file for name, file in rendered.items()}
    secrets = {
        path: deployfiles.File(content, holds_secret=True) for path, content in secret_files.contents.items()
    }
    deployfiles.write(files | secrets, force=force)
    for path in (*files, *secrets):
        output.say(f"Wrote {path}")
    output.result(
        {
            "files": [str(path.resolve()) for path in files],
            "secret_files": [str(path) for path in secrets],
            "url": wanted.service.listener.url,
            "verdict": verdict.status,
            "reached": verdict.reached,
        }
    )
