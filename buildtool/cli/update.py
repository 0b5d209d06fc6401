"""The options and the output of `buildtool update`."""

from pathlib import Path

import click

from buildtool.cli import options
from buildtool.cli.output import Output
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.services import deployment_spec
from buildtool.release.services.systemd import SystemdService
from buildtool.release.services.update_timer import UPDATE_FROM_VARIABLE
from buildtool.workflows.update import update


@click.command("update")
@click.argument("place", envvar=UPDATE_FROM_VARIABLE)
@options.prefix_option
@click.option(
    "--service",
    "service_name",
    default="llama-server",
    show_default=True,
    help="The systemd unit that runs the server.",
)
@click.option("--system", is_flag=True, help="The service is a system unit, and not a user unit.")
@click.option("--retry", is_flag=True, help="Try the newest build even if it was rolled back.")
@options.timeout_option
@click.pass_obj
def command(
    output: Output,
    place: str,
    prefix: Path | None,
    service_name: str,
    system: bool,
    retry: bool,
    timeout: float,
) -> None:
    """Install the newest verified build, restart its service, and roll back unless the server generates.

    PLACE is a published folder or its URL, github:OWNER/REPO[@TAG], or oci://HOST/REPOSITORY.
    `deploy --update-from PLACE` writes a timer that runs this.
    """
    service_name = service_name.removesuffix(".service")
    deployment_spec.require_plain_name("service", service_name)
    install_prefix = InstallPrefix.from_option(prefix)
    service = SystemdService(service_name, system)

    outcome, error = update(place, install_prefix, service, timeout, retry=retry)

    json_result = install_prefix.summary() | {
        "status": outcome.status,
        "build": outcome.build,
        "reason": outcome.reason,
    }
    if outcome.status == "updated":
        output.say(f"{service.unit} now serves {outcome.build}.")
    elif outcome.status == "current":
        output.say(f"No verified build is newer than {install_prefix.current}.")
    elif outcome.status in ("held", "stopped"):
        output.say(f"{outcome.build} is not tried: {outcome.reason}.")
    output.finish(json_result, error)
