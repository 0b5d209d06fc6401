import click

from buildtool.cli import options
from buildtool.cli.output import Output
from buildtool.recipe import lock


@click.command("lock")
@options.recipe
@click.option(
    "--update",
    is_flag=True,
    help="Move a locked branch, tag or PR to where it now stands, and take the current shipped pin and patches.",
)
@click.pass_obj
def command(output: Output, recipe: str | None, update: bool) -> None:
    """Pin the recipe's source to a commit, and record each patch's hash."""
    project = options.open_project(recipe)
    locked, path = project.write_lock(update=update), lock.path_of(project.file)
    output.say(f"{path} holds commit {locked.source.commit}; patches: {len(locked.patches)}")
    patches = [patch.model_dump() for patch in locked.patches]
    output.result({"path": str(path), "commit": locked.source.commit, "patches": patches})
