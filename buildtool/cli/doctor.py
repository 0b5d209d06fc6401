"""The options and the output of `buildtool doctor`."""

import click

from buildtool.cli import options
from buildtool.cli.output import Output
from buildtool.workflows.doctor import check_machine


@click.command("doctor")
@options.recipe_argument
@options.arch_option
@click.pass_obj
def command(output: Output, recipe: str | None, arch: tuple[str, ...]) -> None:
    """Check the compilers, toolkits, driver, cards, CUPTI, memory, disk, caches and models."""
    checks, error = check_machine(recipe, arch)
    for check in checks:
        output.say(f"{check.status:<9}{check.name:<14}{check.detail}")
        if check.fix:
            output.say(f"{'':<23}{check.fix}")
    output.finish({"passed": error is None, "checks": [vars(check) for check in checks]}, error)
