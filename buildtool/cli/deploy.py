"""The options and the output of `buildtool deploy`."""

import os
from pathlib import Path

import click

from buildtool.cli import options, run_options
from buildtool.cli.options import BuildOptions
from buildtool.cli.output import Output
from buildtool.cli.run_options import ServiceOptions
from buildtool.cli.usage_errors import OptionsError
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.services import deployment_spec, deployment_templates
from buildtool.release.services.update_timer import DEFAULT_SCHEDULE, UpdateTimer
from buildtool.workflows.deploy import DeployOptions, deploy

_EXISTING_FOLDER = click.Path(path_type=Path, exists=True, file_okay=False)
_with_unit_options = options.group_options(
    "unit",
    deployment_spec.ServiceNames,
    click.option(
        "--name",
        default="llama-server",
        show_default=True,
        help="The name of the systemd unit, the llama-swap entry and the Docker image.",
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
@options.recipe_argument
@options.prefix_option
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    type=click.Choice(list(deployment_templates.TEMPLATES_BY_KIND)),
    help="[default: all of them]",
)
@click.option(
    "--out",
    type=options.PATH,
    default="deploy",
    show_default=True,
    metavar="DIR",
    help="The folder to write to.",
)
@_with_unit_options
@run_options.with_service_options
@click.option(
    "--update-from",
    metavar="PLACE",
    help="Also write a timer that keeps the service on the newest verified build that is published there.",
)
@click.option("--schedule", metavar="CALENDAR", help=f"When the timer runs.  [default: {DEFAULT_SCHEDULE}]")
@click.option(
    "--templates", type=_EXISTING_FOLDER, metavar="DIR", help="Templates to use in place of the shipped ones."
)
@click.option("--force", is_flag=True, help="Replace files of an earlier deploy that have other content.")
@click.pass_obj
def command(
    output: Output,
    recipe: str | None,
    prefix: Path | None,
    kinds: tuple[str, ...],
    out: Path,
    unit: deployment_spec.ServiceNames,
    service_options: ServiceOptions,
    update_from: str | None,
    schedule: str | None,
    templates: Path | None,
    force: bool,
) -> None:
    """Write the files that run the installed build as a service. It starts nothing.

    Flags after `--` replace the same options in the profile. `--kind llama-swap` takes every profile, unless
    one is named.
    """
    install_prefix = InstallPrefix.from_option(prefix)
    install_prefix.require_current()
    if schedule and not update_from:
        raise OptionsError("--schedule needs --update-from.", id="schedule-needs-update-from")
    deploy_options = DeployOptions(
        kinds=kinds,
        out_dir=out,
        unit=unit,
        address=service_options.address,
        update_timer=UpdateTimer.from_options(update_from, install_prefix, schedule) if update_from else None,
        templates_dir=templates,
        force=force,
    )
    served_profiles = service_options.to_profiles(
        output, BuildOptions(recipe), install_prefix, with_others="llama-swap" in kinds
    )

    outcome = deploy(install_prefix, served_profiles, deploy_options)

    for path in (*outcome.paths, *outcome.secret_paths):
        output.say(f"Wrote {path}")
    output.finish(
        {
            "files": [str(path.resolve()) for path in outcome.paths],
            "secret_files": [str(path) for path in outcome.secret_paths],
            "url": outcome.url,
            "verdict": outcome.verdict.status,
            "reached": outcome.verdict.reached,
        }
    )
