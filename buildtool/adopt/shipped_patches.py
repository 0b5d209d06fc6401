"""Finding which of the shipped patches apply on top of a source and its own patches."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from buildtool.recipe import loading, recipe_paths
from buildtool.source import patches, series
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import SourceBase
from buildtool.source.patches import Patch
from buildtool.source.series import SeriesError

_NEW_FILE = re.compile(rb"^--- /dev/null\n\+\+\+ (\S+)", re.MULTILINE)


@dataclass(frozen=True)
class ShippedPatchChoice:
    """The shipped patches that a source takes, and those that it doesn't."""

    # What to list under `patches`: the name of a set that applies whole, and else SET/FILE.
    entries: list[str]
    applied: list[str]  # the names of the files
    left_out: dict[str, str]  # for the name of each other file, the reason as a sentence


def choose_shipped_patches(
    git: GitStore, base: SourceBase, own_patches: Sequence[Patch]
) -> ShippedPatchChoice:
    """Return which patches of the default recipe apply exactly after `own_patches`.

    Raise `SeriesError` if one of `own_patches` doesn't apply.
    """
    series.apply_series(git, base, own_patches)
    set_folders = loading.load_recipe(
        recipe_paths.SHIPPED / f"recipes/{recipe_paths.DEFAULT_RECIPE}.yaml"
    ).recipe.patches
    shipped = patches.read_patches(set_folders)

    chosen = list(shipped)
    left_out: dict[str, str] = {}
    while True:
        try:
            applied = series.apply_series(git, base, [*own_patches, *chosen])
            break
        except SeriesError as error:
            failed = chosen[len(error.applied.steps) - len(own_patches)]
            left_out[failed.name] = error.message.partition("\n")[0]
            for patch in chosen:
                if patch != failed and _belong_together(patch, failed):
                    left_out[patch.name] = f"{patch.name} goes with {failed.name}, which doesn't apply."
            chosen = [patch for patch in chosen if patch.name not in left_out]
    for step in applied.steps[len(own_patches) :]:
        if step.status == "already-upstream":
            left_out[step.name] = f"{step.name} is in the source already."
    chosen = [patch for patch in chosen if patch.name not in left_out]

    entries = []
    for folder in set_folders:
        members = [patch for patch in shipped if patch.path.parent == folder]
        chosen_members = [patch for patch in members if patch in chosen]
        entries += (
            [folder.name]
            if chosen_members == members
            else [f"{folder.name}/{patch.name}" for patch in chosen_members]
        )
    return ShippedPatchChoice(entries, [patch.name for patch in chosen], left_out)


def _belong_together(first: Patch, second: Patch) -> bool:
    """Return whether one patch adds a file that the other names. Alone, either would not compile or never run."""
    for adding, using in ((first, second), (second, first)):
        for path in _NEW_FILE.findall(adding.content):
            if PurePath(path.decode()).name.encode() in using.content:
                return True
    return False
