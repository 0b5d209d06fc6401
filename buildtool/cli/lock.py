"""The options and the output of `buildtool lock`."""

import click

from buildtool.cli import options
from buildtool.cli.output import Output
from buildtool.workflows.lock import lock_recipe


@click.command("lock")
@options.recipe_argument
@click.option(
    "--update",
    is_flag=True,
    help="Move a locked branch, tag or PR to where it now stands, and take the current shipped pin and patches.",
)
@click.pass_obj
def command(output: Output, recipe: str | None, update: bool) -> None:
    """Pin the recipe's source to a commit, and record each patch's hash."""
    path, content = lock_recipe(recipe, update=update)
    output.say(f"{path} holds commit {content.source.commit}; patches: {len(content.patches)}")
    output.finish(
        {
            "path": str(path),
            "commit": content.source.commit,
            "patches": [patch.model_dump() for patch in content.patches],
        }
    )
