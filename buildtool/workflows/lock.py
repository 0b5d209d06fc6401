"""`lock`: pins a recipe's source to a commit, and records the hash of each patch."""

from pathlib import Path

from buildtool.recipe import lockfile
from buildtool.targets.project_loading import open_project


def lock_recipe(recipe_name: str | None, *, update: bool) -> tuple[Path, lockfile.RecipeLock]:
    """Write a recipe's lock file, and return its path and its content.

    A source that is locked already keeps its commit, unless `update` is set.
    """
    project = open_project(recipe_name)
    content = project.write_lock(update=update)
    return lockfile.lock_path_of(project.file), content
