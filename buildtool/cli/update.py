"""The options and the output of `buildtool update`."""

from pathlib import Path

import click

from buildtool.cli import options, service_moves
from buildtool.cli.output import Output
from buildtool.release.archives.release_manifests import build_name_of
from buildtool.release.installing import installed_service
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.services import deployment_spec
from buildtool.release.services.systemd import SystemdService
from buildtool.release.services.update_timer import UPDATE_FROM_VARIABLE
from buildtool.workflows.steps.release_trial import ServiceMover
from buildtool.workflows.update import update


@click.command("update")
@click.argument("place", envvar=UPDATE_FROM_VARIABLE)
@options.prefix_option
@service_moves.service_option
@click.option("--system", is_flag=True, help="The service is a system unit, and not a user unit.")
@click.option("--retry", is_flag=True, help="Try the newest release even if it was rolled back.")
@options.timeout_option
@click.pass_obj
def command(
    output: Output,
    place: str,
    prefix: Path | None,
    service_name: str | None,
    system: bool,
    retry: bool,
    timeout: float,
) -> None:
    """Install the newest verified release, restart the service on it, and roll back unless it answers.

    PLACE is a published folder or its URL, github:OWNER/REPO[@TAG], or oci://HOST/REPOSITORY.
    `deploy --update-from PLACE` writes a timer that runs this.
    """
    install_prefix = InstallPrefix.from_option(prefix)
    if service_name is None:
        services = installed_service.list_services(install_prefix)
        service_name = services[0].name if len(services) == 1 else deployment_spec.DEFAULT_SERVICE_NAME
    mover = ServiceMover.for_unit(install_prefix, SystemdService(service_name, system), timeout)

    outcome = update(place, mover, retry=retry)

    if outcome.status == "updated":
        output.say(f"{service_name} now serves {outcome.release}.")
    elif outcome.status == "current" and outcome.differs:
        output.say(f"No verified release can replace {mover.track.current}.")
    elif outcome.status == "current":
        output.say(f"No verified release is newer than {mover.track.current}.")
    elif outcome.status in ("held", "stopped"):
        output.say(f"{outcome.release} is not tried: {outcome.reason}.")
    json_result = service_moves.summarize_track(install_prefix, mover.track) | {
        "status": outcome.status,
        "build": build_name_of(outcome.release) if outcome.release else None,
        "candidate": outcome.release,
        "reason": outcome.reason,
        "differs": outcome.differs,
    }
    output.finish(json_result, outcome.error)
