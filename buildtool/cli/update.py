from pathlib import Path

import click

from buildtool.cli import options
from buildtool.cli.output import Output
from buildtool.errors import PublishError
from buildtool.release import deployment
from buildtool.release.prefix import Prefix
from buildtool.release.systemd import SystemdService
from buildtool.release.timer import PLACE_VARIABLE
from buildtool.workflows.update import Outcome, update


@click.command("update")
@click.argument("place", envvar=PLACE_VARIABLE)
@options.prefix
@click.option("--service", "name", default="llama-server", show_default=True, help="The unit that runs it.")
@click.option("--system", is_flag=True, help="It is a system unit, and not a user unit.")
@click.option("--retry", is_flag=True, help="Try the newest build even if it was rolled back.")
@options.timeout
@click.pass_obj
def command(
    output: Output, place: str, prefix: Path | None, name: str, system: bool, retry: bool, timeout: float
) -> None:
    """Install the newest verified build, restart its service, and roll back unless that generates.

    PLACE is a published folder or its URL, github:OWNER/REPO[@TAG], or oci://HOST/REPOSITORY.
    `deploy --update-from PLACE` writes a timer that runs this.
    """
    name = name.removesuffix(".service")
    deployment.require_plain("service", name)
    installs, service = Prefix.at(prefix), SystemdService(name, system)
    outcome = update(place, installs, service, timeout, retry=retry)
    data = installs.summary() | {"status": outcome.status, "build": outcome.build, "reason": outcome.reason}
    if outcome.status == "rolled-back":
        output.result(data, _failure(outcome, installs, service))
    elif outcome.status == "updated":
        output.say(f"{service.unit} now serves {outcome.build}.")
    elif outcome.status == "current":
        output.say(f"No verified build is newer than {installs.current}.")
    else:
        output.say(f"{outcome.build} is not tried: {outcome.reason}.")
    output.result(data)


def _failure(outcome: Outcome, installs: Prefix, service: SystemdService) -> PublishError:
    after, later = f"{installs.current} serves again.", "That build is tried again only with --retry."
    if outcome.fallback_failure:
        after = f"{installs.current} is back, but {outcome.fallback_failure}, so the machine may be at fault."
        later = "The next run tries again."
    return PublishError(
        f"{outcome.build} is rolled back: {outcome.reason}. {after}", f"See {service.journal}. {later}"
    )
