"""The options and the output of `buildtool deploy`."""

import os
from pathlib import Path

import click

from buildtool.cli import options, run_options
from buildtool.cli.check_printing import print_verification
from buildtool.cli.options import BuildOptions
from buildtool.cli.output import Output
from buildtool.cli.run_options import ServiceOptions
from buildtool.cli.usage_errors import OptionsError
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.services import deployment_spec, deployment_templates
from buildtool.release.services.update_timer import DEFAULT_SCHEDULE, UpdateTimer
from buildtool.system import pausing
from buildtool.verify.reporting.summary import VerifySummary
from buildtool.workflows.deploy import DeployOptions, ReleaseSources, deploy
from buildtool.workflows.steps.obtaining import PublishingSteps

_EXISTING_FOLDER = click.Path(path_type=Path, exists=True, file_okay=False)
_with_unit_options = options.group_options(
    "unit",
    deployment_spec.ServiceNames,
    click.option(
        "--name",
        default=deployment_spec.DEFAULT_SERVICE_NAME,
        show_default=True,
        help="The name of the service: its systemd unit, the llama-swap entry and the Docker image.",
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
@options.with_build_options
@click.option(
    "--now",
    is_flag=True,
    help="Install the unit, start it, and go back to what ran before unless it answers.",
)
@click.option(
    "--replace",
    "replaced_name",
    metavar="UNIT",
    help="With --now: stop this service of yours, and disable it once the new one answers.",
)
@options.prefix_option
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    type=click.Choice(list(deployment_templates.TEMPLATES_BY_KIND)),
    help="The files to write; may be repeated.  [default: those that this machine has the programs for]",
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
    "--models",
    "model_folders",
    multiple=True,
    type=_EXISTING_FOLDER,
    metavar="DIR",
    help="A folder in which to look for the models and other files of releases; may be repeated.",
)
@click.option(
    "--update-from",
    metavar="PLACE",
    help="Also write a timer that keeps the service on the newest verified release that is published there.",
)
@click.option("--schedule", metavar="CALENDAR", help=f"When the timer runs.  [default: {DEFAULT_SCHEDULE}]")
@click.option(
    "--templates", type=_EXISTING_FOLDER, metavar="DIR", help="Templates to use in place of the shipped ones."
)
@click.option("--force", is_flag=True, help="Replace the files and the settings of an earlier deploy.")
@click.option(
    "--to",
    default="artifacts",
    show_default=True,
    metavar="DEST",
    help="Where to publish the recipe's release, if it is not installed yet.",
)
@run_options.quick_option
@options.timeout_option
@options.pause_option
@click.pass_obj
def command(
    output: Output,
    build_options: BuildOptions,
    now: bool,
    replaced_name: str | None,
    prefix: Path | None,
    kinds: tuple[str, ...],
    out: Path,
    unit: deployment_spec.ServiceNames,
    service_options: ServiceOptions,
    model_folders: tuple[Path, ...],
    update_from: str | None,
    schedule: str | None,
    templates: Path | None,
    force: bool,
    to: str,
    quick: bool,
    timeout: float,
    pause: tuple[str, ...],
) -> None:
    """Make a recipe a service: build, verify, publish and install it, and write the files that start it.

    With no recipe, or with --prefix and without --now, what is installed is deployed as it is. Flags after `--`
    replace the same options in the profile. `--kind llama-swap` takes every profile, unless one is named.
    """
    install_prefix = InstallPrefix.from_option(prefix)
    if schedule and not update_from:
        raise OptionsError("--schedule needs --update-from.", id="schedule-needs-update-from")
    if replaced_name and not now:
        raise OptionsError("--replace needs --now.", id="replace-needs-now")
    has_build_option = build_options != BuildOptions(build_options.recipe)
    project = (
        build_options.to_project() if has_build_option else run_options.open_recipe_at_hand(build_options)
    )
    shown_scopes = []

    def show_summary(summary: VerifySummary) -> None:
        print_verification(output, summary)
        shown_scopes.append(summary.reached)

    sources = ReleaseSources(
        prefers_installed=prefix is not None and not (now or has_build_option),
        update_from=update_from,
        open_default_project=build_options.to_project,
        publishing=PublishingSteps(to, quick, timeout, show_summary),
    )
    deploy_options = DeployOptions(
        profile=service_options.to_profile_choice(output, project),
        address=service_options.address,
        model_folders=[folder.absolute() for folder in model_folders],
        kinds=kinds or deployment_templates.choose_kinds(templates, only_units=now),
        with_all_profiles="llama-swap" in kinds,
        out_dir=out,
        unit=unit,
        update_timer=UpdateTimer.from_options(update_from, install_prefix, schedule) if update_from else None,
        templates_dir=templates,
        force=force,
        now=now,
        replaced_unit=pausing.find_unit(replaced_name) if replaced_name else None,
    )

    # The unit that is replaced may fill the card, which the checks need.
    with pausing.pause_units([*pause, replaced_name] if replaced_name else pause):
        outcome = deploy(install_prefix, sources, deploy_options)

    for path in (*outcome.paths, *outcome.secret_paths):
        output.say(f"Wrote {path}")
    # What the verdict covers is not said twice.
    verdict = outcome.verdict.status if outcome.verdict.reached in shown_scopes else outcome.verdict
    described_release = f"{outcome.release.name} ({verdict})"
    if now:
        output.say(f"{unit.name} serves {described_release} at {outcome.url}")
    else:
        output.say(
            f"From its next start, {unit.name} serves {described_release}. With --now, deploy starts it."
        )
    output.finish(
        {
            "service": unit.name,
            "release": outcome.release.name,
            "started": now,
            "files": [str(path.resolve()) for path in outcome.paths],
            "secret_files": [str(path) for path in outcome.secret_paths],
            "url": outcome.url,
            "verdict": outcome.verdict.status,
            "reached": outcome.verdict.reached,
        }
    )
