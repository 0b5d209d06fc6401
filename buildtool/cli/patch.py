"""The subcommands of `buildtool patch`, with their options and their output."""

from dataclasses import asdict
from pathlib import Path

import click

from buildtool.cli import options
from buildtool.cli.output import Output
from buildtool.cli.usage_errors import OptionsError
from buildtool.patching.importing import ImportedPatch
from buildtool.patching.saving import SavedSeries
from buildtool.source.series import SeriesError
from buildtool.workflows.patch import (
    abort_rebase,
    check_series,
    continue_rebase,
    edit_series,
    import_patches,
    rebase_series,
    save_series,
)

_folder_option = click.option(
    "--dir", "folder", type=options.PATH, help="The checkout; by default NAME.edit beside the recipe."
)


@click.group("patch")
def command() -> None:
    """Work with a recipe's series of patches."""


@command.command("check")
@options.recipe_argument
@options.locked_option
@click.pass_obj
def check_command(output: Output, recipe: str | None, locked: bool) -> None:
    """Apply the series to the pinned commit, compiling nothing."""
    try:
        applied = check_series(recipe, locked=locked)
    except SeriesError as error:
        _print_statuses(output, error.statuses())
        raise
    _print_statuses(output, applied.statuses())
    output.say(f"tree {applied.tree}")
    output.finish(applied.as_json())


@command.command("edit")
@options.recipe_argument
@_folder_option
@click.pass_obj
def edit_command(output: Output, recipe: str | None, folder: Path | None) -> None:
    """Make a git checkout with one commit for each patch, and print its path."""
    path = edit_series(recipe, folder)
    output.note("Commit, amend or `git rebase -i base` there, then run `buildtool patch save`.")
    output.say(str(path))
    output.finish({"path": str(path)})


@command.command("save")
@options.recipe_argument
@_folder_option
@click.pass_obj
def save_command(output: Output, recipe: str | None, folder: Path | None) -> None:
    """Write the checkout's commits back as patch files."""
    _finish_with_saved_series(output, save_series(recipe, folder))


@command.command("rebase")
@options.recipe_argument
@click.option("--onto", metavar="REF", help="The new pin: a commit, a tag, a branch, or pr:N.")
@click.option("--continue", "resume", is_flag=True, help="Go on after resolving a conflict.")
@click.option(
    "--abort", is_flag=True, help="Give up the rebase. The recipe and its patches stay as they were."
)
@_folder_option
@click.pass_obj
def rebase_command(
    output: Output, recipe: str | None, onto: str | None, resume: bool, abort: bool, folder: Path | None
) -> None:
    """Move the series and the pin to another commit, with three-way merges."""
    if [bool(onto), resume, abort].count(True) != 1:
        raise OptionsError("Give one of --onto, --continue and --abort.", id="rebase-needs-one-action")
    if onto:
        _finish_with_saved_series(output, rebase_series(recipe, folder, onto))
    elif resume:
        _finish_with_saved_series(output, continue_rebase(recipe, folder))
    else:
        abort_rebase(recipe, folder)
        output.say("The rebase is abandoned.")
        output.finish({"aborted": True})


@command.command("import")
@click.argument("arguments", metavar="[RECIPE] PATCH|FOLDER", nargs=-1, required=True)
@click.option(
    "--fuzz", type=click.IntRange(0), default=2, show_default=True, help="Context lines to ignore at most."
)
@click.option("--base", metavar="REF", help="What the checkout grew from; by default the pin, or upstream.")
@click.pass_obj
def import_command(output: Output, arguments: tuple[str, ...], fuzz: int, base: str | None) -> None:
    """Add a patch, a folder of patches or a checkout's commits to the series, with fuzz if need be."""
    if len(arguments) > 2:
        raise OptionsError("Import one patch, folder or checkout at a time.", id="import-several-patches")
    recipe = arguments[0] if len(arguments) == 2 else None

    imported_patches = import_patches(recipe, Path(arguments[-1]).expanduser().absolute(), fuzz, base)

    patches_as_json = []
    for imported in imported_patches:
        _print_imported_patch(output, imported)
        patches_as_json.append(asdict(imported) | {"path": str(imported.path)})
    # The keys at the top are those of the last patch.
    output.finish(patches_as_json[-1] | {"patches": patches_as_json})


def _print_imported_patch(output: Output, imported: ImportedPatch) -> None:
    for hunk in imported.hunks:
        line = f"{hunk.file}: hunk {hunk.hunk} landed at line {hunk.line}, written for {hunk.stated_line}"
        if hunk.fuzz:
            line += f", fuzz {hunk.fuzz}"
        if hunk.whitespace:
            line += ", white space ignored"
        output.say(line)
        if hunk.fuzz or hunk.whitespace:
            output.say(hunk.text)
    output.say(f"Saved {imported.path}")


def _print_statuses(output: Output, statuses: list[tuple[str, str]]) -> None:
    for name, status in statuses:
        output.say(f"{status:<18}{name}")


def _finish_with_saved_series(output: Output, saved: SavedSeries) -> None:
    for patch in saved.patches:
        output.say(f"{patch.status:<11}{patch.name}")
    output.say(f"tree {saved.tree} on commit {saved.commit}")
    output.finish(asdict(saved))
