"""The options and the output of `buildtool install`."""

import re
from pathlib import Path

import click

from buildtool.cli import options
from buildtool.cli.output import Output
from buildtool.cli.usage_errors import OptionsError
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.workflows.install import install


@click.command("install")
@click.argument("artifact")
@options.prefix_option
@click.option(
    "--name", help="Among several published builds, take this build, or this recipe's newest that runs here."
)
@click.option("--sha256", metavar="HASH", help="What the archive's hash must be.")
@click.option("--system-runtime", is_flag=True, help="Use this machine's CUDA runtime, not a published one.")
@click.option(
    "--force",
    is_flag=True,
    help="Install even if the build failed its checks or doesn't suit this machine. Hashes are still checked.",
)
@click.pass_obj
def command(
    output: Output,
    artifact: str,
    prefix: Path | None,
    name: str | None,
    sha256: str | None,
    system_runtime: bool,
    force: bool,
) -> None:
    """Check a published build and make it current.

    ARTIFACT is an archive's path or URL, a published folder or its URL, github:OWNER/REPO[@TAG], or
    oci://HOST/REPOSITORY[:TAG][@DIGEST].
    """
    if sha256 is not None:
        sha256 = sha256.strip().lower()
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise OptionsError("--sha256 takes 64 hex digits.", id="sha256-malformed")
    install_prefix = InstallPrefix.from_option(prefix)

    verdict = install(
        artifact, install_prefix, name=name, sha256=sha256, force=force, system_runtime=system_runtime
    )

    output.say(f"Installed {install_prefix.current} ({verdict}) as {install_prefix.current_link}")
    output.finish(install_prefix.summary() | {"verdict": verdict.status, "reached": verdict.reached})
