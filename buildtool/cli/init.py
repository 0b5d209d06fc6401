"""The options and the output of `buildtool init`."""

import shlex
from dataclasses import asdict
from pathlib import Path

import click

from buildtool.adopt.init_input import AdoptionRequest
from buildtool.cli import options
from buildtool.cli.output import Output
from buildtool.cli.usage_errors import OptionsError
from buildtool.source import patches
from buildtool.workflows.init import WORKFLOW_PATH, NewProject, init_project


@click.command("init")
@click.argument("folder", metavar="[DIR]", type=options.PATH, default=".")
@options.arch_option
@click.option(
    "--workflow",
    is_flag=True,
    help="Also write a GitHub Actions workflow. In an existing project, write only that.",
)
@click.option("--runner", metavar="LABEL", help="Run the workflow on your own runner, which has your models.")
@click.option(
    "--from",
    "sources",
    multiple=True,
    metavar="SOURCE",
    help="Make the recipe from a script, a unit, a Compose file, a Dockerfile, a llama-swap file, presets, flags, "
    "a checkout or a URL; may be repeated.",
)
@click.option("--branches", metavar="N,N|none", help="The branches that the scripts of --from take.")
@click.option(
    "--profile", "profile_names", multiple=True, help="Take only this server of --from; may be repeated."
)
@click.option("--base", metavar="REF", help="What the checkout or the branch of --from grew from.")
@click.option(
    "--shipped-patches", is_flag=True, help="Fetch the source, and add the shipped patches that apply."
)
@click.pass_obj
def command(
    output: Output,
    folder: Path,
    arch: tuple[str, ...],
    workflow: bool,
    runner: str | None,
    sources: tuple[str, ...],
    branches: str | None,
    profile_names: tuple[str, ...],
    base: str | None,
    shipped_patches: bool,
) -> None:
    """Start a project: a recipe, and a folder for your patches."""
    for option, value in (("branches", branches), ("profile", profile_names), ("base", base)):
        if value and not sources:
            raise OptionsError(f"--{option} needs --from.", id=f"{option}-needs-from")
    if runner is not None and not workflow:
        raise OptionsError("--runner needs --workflow.", id="runner-needs-workflow")
    branch_numbers = parse_branch_numbers(branches) if branches else None
    adoption = AdoptionRequest(sources, branch_numbers, profile_names, base) if sources else None

    project = init_project(
        folder,
        adoption,
        arch_names=arch,
        with_shipped_patches=shipped_patches,
        with_workflow=workflow,
        runner_label=runner,
    )

    print_adoption_notes(output, project)
    if project.recipe_path in project.written_paths:
        verify_command = f"buildtool verify {shlex.quote(str(project.recipe_path))}"
        if any(patches.has_patch_name(path) for path in project.written_paths):
            advice = (
                f"Your changes are the patches in {folder / 'patches'}. Check them with `{verify_command}`."
            )
        else:
            advice = f"Put any patches of your own in {folder / 'patches'}, then run `{verify_command}`."
        output.say(f"Wrote {project.recipe_path}. {advice}")
    elif adoption:
        output.say(f"{project.recipe_path} is this recipe already.")
    if workflow:
        output.say(f"Wrote {folder / WORKFLOW_PATH}. It needs the repository variable BUILDTOOL_SOURCE.")
        output.say("To propose new pins, it needs the repository to let Actions create pull requests.")
    output.finish(
        {
            "recipe": str(project.recipe_path.resolve()),
            "files": [str(path.resolve()) for path in project.written_paths],
            "not_carried": project.not_carried,
            "assumed": project.assumed,
            "shipped_patches": asdict(project.shipped_patches) if project.shipped_patches else None,
        }
    )


def print_adoption_notes(output: Output, project: NewProject) -> None:
    """Print what the recipe assumes, what it lacks of the input, and which shipped patches it lacks."""
    for description in project.assumed:
        output.say(f"Assumed: {description.rstrip('.')}.")
    for description in project.not_carried:
        output.say(f"Not carried over: {description.rstrip('.')}.")
    if choice := project.shipped_patches:
        output.say(
            f"Added {len(choice.applied)} of the {len(choice.applied) + len(choice.left_out)} shipped patches."
        )
        for reason in choice.left_out.values():
            output.say(f"Left out: {reason}")


def parse_branch_numbers(branches: str) -> list[int]:
    """Return the numbers in the value of --branches."""
    if branches == "none":
        return []
    numbers = branches.replace(",", " ").split()
    if not all(number.isdecimal() and len(number) < 10 for number in numbers):
        raise click.BadParameter("give numbers with commas between, or none", param_hint="--branches")
    return [int(number) for number in numbers]
