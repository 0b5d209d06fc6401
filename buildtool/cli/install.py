"""The options and the output of `buildtool install`."""

import re
from pathlib import Path

import click

from buildtool.cli import options, service_moves
from buildtool.cli.output import Output
from buildtool.cli.usage_errors import OptionsError
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.publishing import fetching
from buildtool.workflows.install import install


@click.command("install")
@click.argument("artifact")
@options.prefix_option
@service_moves.service_option
@click.option("--name", help="Take this release, or the newest of this build or recipe that runs here.")
@click.option("--sha256", metavar="HASH", help="What the archive's hash must be.")
@click.option("--system-runtime", is_flag=True, help="Use this machine's CUDA runtime, not a published one.")
@click.option(
    "--force",
    is_flag=True,
    help="Install even if the build failed its checks or doesn't suit this machine. Hashes are still checked.",
)
@options.timeout_option
@click.pass_obj
def command(
    output: Output,
    artifact: str,
    prefix: Path | None,
    service_name: str | None,
    name: str | None,
    sha256: str | None,
    system_runtime: bool,
    force: bool,
    timeout: float,
) -> None:
    """Check a published release and make it current. A running service is restarted, and checked.

    ARTIFACT is the path or URL of an archive or of its manifest, a published folder or its URL,
    github:OWNER/REPO[@TAG], or oci://HOST/REPOSITORY[:TAG][@DIGEST].
    """
    if sha256 is not None:
        sha256 = sha256.strip().lower()
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise OptionsError("--sha256 takes 64 hex digits.", id="sha256-malformed")
    install_prefix = InstallPrefix.from_option(prefix)

    published_archive = fetching.fetch_build(artifact, name=name, sha256=sha256)
    outcomes = install(
        published_archive, install_prefix, service_name, timeout, force=force, system_runtime=system_runtime
    )

    service_moves.print_moves(output, install_prefix, outcomes)
