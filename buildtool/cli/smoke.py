from collections.abc import Callable
from pathlib import Path

import click

from buildtool.cli import loose, options, report
from buildtool.cli.output import Output
from buildtool.pipeline import smoking
from buildtool.pipeline.project import Project


@click.command("smoke")
@options.building
@options.profile
@loose.options
@options.timeout
@click.pass_obj
def command(
    output: Output,
    project: Callable[[], Project],
    profile_names: tuple[str, ...],
    binary: Path | None,
    target: str | None,
    draft: str | None,
    env: list[dict[str, str]],
    timeout: float,
) -> None:
    """Load target and draft in llama-server, and generate.

    With --target, llama-server's own flags follow `--`.
    """
    setups = loose.setups(binary, target, draft, output.server_flags, env)
    if binary:
        smoked = smoking.smoke_binary(binary, setups[0], timeout)
    else:
        opened = project()
        smoked = smoking.smoke_project(opened, setups or opened.setups(profile_names), timeout)
    report.smoke(output, smoked.results)
    output.result(smoked.summary(), next(iter(smoked.failures + smoked.not_run), None))
