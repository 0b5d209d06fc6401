"""The options and the output of `buildtool serve`."""

import shlex
from pathlib import Path

import click

from buildtool.cli import options, run_options
from buildtool.cli.options import BuildOptions
from buildtool.cli.output import Output
from buildtool.cli.run_options import ServiceOptions
from buildtool.cli.usage_errors import OptionsError
from buildtool.privacy import redaction
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.publishing import build_locations
from buildtool.targets import resolve
from buildtool.targets.project import Project
from buildtool.targets.release_profiles import MachinePlaces
from buildtool.targets.resolve import BuildOrigin
from buildtool.targets.served_profiles import prepare_served_profiles
from buildtool.workflows.serve import serve


@click.command("serve")
@options.with_build_options
@click.option(
    "--prefix", type=options.PATH, metavar="DIR", help="Run what is installed there, in place of a build."
)
@run_options.binary_option
@run_options.with_service_options
@click.option("--print", "only_print", is_flag=True, help="Print the command, and don't run it.")
@click.pass_obj
def command(
    output: Output,
    build_options: BuildOptions,
    prefix: Path | None,
    binary: str | None,
    service_options: ServiceOptions,
    only_print: bool,
) -> None:
    """Run a profile until it is stopped. Flags after `--` replace the same options in the profile."""
    build_options, binary = run_options.read_archive_as_binary(build_options, binary)
    if binary and only_print and build_locations.is_published_build(binary):
        raise OptionsError(
            "An archive is unpacked only while it runs: install it, and give --prefix.",
            id="print-with-archive",
        )
    origin = _choose_origin(build_options, prefix, binary)
    project = origin if isinstance(origin, Project) else None
    if project is None and not service_options.model_options.target:
        project = run_options.open_recipe_at_hand(build_options)
    choice = service_options.to_profile_choice(output, project)
    (profile,) = prepare_served_profiles(origin, choice, MachinePlaces(), with_others=False)

    definition, verdict = serve(origin, profile, service_options.address, _print_log_line, dry_run=only_print)

    env = redaction.redact_json(definition.env)
    if only_print:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
        output.say(" ".join([*assignments, shlex.join(definition.command)]))
    output.finish(
        {
            "url": definition.listener.url,
            "command": definition.command,
            "env": env,
            "verdict": verdict.status,
            "reached": verdict.reached,
        }
    )


def _choose_origin(build_options: BuildOptions, prefix: Path | None, binary: str | None) -> BuildOrigin:
    """Return the install of --prefix, the binary or archive of --binary, or else the recipe."""
    if prefix and binary:
        raise OptionsError("Give --prefix or --binary, not both.", id="prefix-with-binary")
    if prefix:
        build_options.refuse_with("--prefix")
        return InstallPrefix.from_option(prefix).require_current()
    if binary:
        build_options.refuse_with("--binary")
        return resolve.open_binary_or_archive(binary)
    return build_options.to_project()


def _print_log_line(line: str) -> None:
    click.echo(redaction.redact(line), err=True)
