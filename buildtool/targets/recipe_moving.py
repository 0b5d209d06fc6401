"""Moves a recipe to another commit, with its pull requests and its patches. The user's files don't change."""

from dataclasses import dataclass, replace

from buildtool.patching import moving
from buildtool.patching.moving import RecipeMove
from buildtool.recipe.schema import Source
from buildtool.source import upstream
from buildtool.targets.project import Project


@dataclass(frozen=True)
class MovedRecipe:
    """A recipe on its new commit, ready to build, and what the move did to its files."""

    project: Project
    move: RecipeMove

    def with_first_patches(self, length: int) -> Project:
        """Return the moved recipe with only its first `length` patches."""
        recipe_file = self.project.file
        shortened = moving.with_patches(recipe_file, recipe_file.recipe.patches[:length])
        return replace(self.project, file=shortened)


def move_recipe(project: Project, source: Source) -> MovedRecipe:
    """Return the recipe on an exactly pinned source, without the pull requests and patches that it has merged.

    Raises `MergeError` or `PatchError` on a conflict.
    """
    still_open = tuple(pin for pin in source.merges if not upstream.has_landed(project.git, source, pin))
    source = source.model_copy(update={"merge": still_open})
    series_move = moving.move_recipe(project.git, project.file, project.series, project.patches, source)
    return MovedRecipe(replace(project, file=series_move.trial, locked=False), series_move)
