import os
from collections.abc import Callable
from pathlib import Path

import click

from buildtool.cli import options, report
from buildtool.cli.output import Output
from buildtool.pipeline import publishing
from buildtool.pipeline.project import Project
from buildtool.pipeline.verifying import Verifier
from buildtool.recipe import paths


@click.command("publish")
@options.building
@click.option("--to", "destination", default="artifacts", show_default=True, metavar="DIR", help="Where to.")
@options.timeout
@click.pass_obj
def command(output: Output, project: Callable[[], Project], destination: str, timeout: float) -> None:
    """Build, smoke-test and verify, then write an archive, its manifest and SHA256SUMS."""
    if paths.is_url(destination):
        raise click.UsageError(f"--to takes a folder, not {destination}.")
    opened = project()
    verified = Verifier(opened.recipe.verify, opened.setups(), timeout, reuse=True).project(opened)
    summary = verified.summary()
    report.verification(output, summary)
    artifacts = publishing.publish(opened, verified, Path(os.path.expanduser(destination)).resolve())
    for artifact in artifacts:
        output.say(f"Published {artifact.path}")
    output.result(
        {"artifacts": [artifact.summary() for artifact in artifacts], "verdict": summary["verdict"]}
    )
