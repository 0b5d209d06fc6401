"""The options and the output of `buildtool init`."""

from pathlib import Path

import click

from buildtool.cli import options
from buildtool.cli.output import Output
from buildtool.cli.usage_errors import OptionsError
from buildtool.workflows.init import WORKFLOW_PATH, init_project


@click.command("init")
@click.argument("folder", metavar="[DIR]", type=options.PATH, default=".")
@options.arch_option
@click.option(
    "--workflow",
    is_flag=True,
    help="Also write a GitHub Actions workflow. In an existing project, write only that.",
)
@click.option(
    "--from",
    "adopt_from",
    metavar="FILE|URL|-",
    help="Make the recipe from a command line, a script, a llama-swap file or a PR.",
)
@click.option("--branches", metavar="N,N|none", help="The branches that the script of --from takes.")
@click.pass_obj
def command(
    output: Output,
    folder: Path,
    arch: tuple[str, ...],
    workflow: bool,
    adopt_from: str | None,
    branches: str | None,
) -> None:
    """Start a project: a recipe on the default pin, and a folder for your patches."""
    if branches and not adopt_from:
        raise OptionsError("--branches needs --from.", id="branches-needs-from")
    branch_numbers = _parse_branch_numbers(branches) if branches else None

    project = init_project(
        folder, arch, with_workflow=workflow, adopt_from=adopt_from, branch_numbers=branch_numbers
    )

    recipe_path = project.recipe_path
    if recipe_path in project.written_paths:
        output.say(
            f"Wrote {recipe_path}. Put your patches in {folder / 'patches'}, "
            f"then run `buildtool verify {recipe_path}`."
        )
    if workflow:
        output.say(f"Wrote {folder / WORKFLOW_PATH}. It needs the repository variable BUILDTOOL_SOURCE.")
        output.say("To propose new pins, it needs the repository to let Actions create pull requests.")
    for description in project.not_carried:
        output.say(f"Not carried over: {description.rstrip('.')}.")
    output.finish(
        {
            "recipe": str(recipe_path.resolve()),
            "files": [str(path.resolve()) for path in project.written_paths],
            "not_carried": project.not_carried,
        }
    )


def _parse_branch_numbers(branches: str) -> list[int]:
    if branches == "none":
        return []
    numbers = branches.replace(",", " ").split()
    if not all(number.isdecimal() and len(number) < 10 for number in numbers):
        raise click.BadParameter("give numbers with commas between, or none", param_hint="--branches")
    return [int(number) for number in numbers]
