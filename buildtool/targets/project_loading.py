"""Opens the recipe or the checkout that a command is given as a `Project`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from buildtool import events
from buildtool.errors import UsageError
from buildtool.recipe import recipe_paths
from buildtool.source import pinning
from buildtool.source.locked_edition import load_as_locked
from buildtool.targets.project import Project


def open_project(recipe_name: str | None, **choices: Any) -> Project:
    """Open a recipe by its path or its shipped name, or else the default one. `choices` are fields of `Project`."""
    recipe_file = load_as_locked(recipe_name)
    if recipe_name is None:
        if recipe_file.path.name == recipe_paths.LOCAL_RECIPE:
            events.note(f"Using ./{recipe_file.path.name}.")
        else:
            events.note(f"Using the default recipe, {recipe_file.name}.")
    return Project(recipe_file, **choices)


def open_checkout(folder: Path, base_ref: str | None, recipe_name: str | None, **choices: Any) -> Project:
    """Open the user's own checkout of llama.cpp, which grew from `base_ref`, as a project.

    A recipe still gives the build options and the profiles: the named one, the local one, or else `upstream`.
    """
    # GitPython, which this brings, is slow to import.
    from buildtool.source import user_checkout

    has_recipe = recipe_name or recipe_paths.has_local_recipe(Path.cwd())
    project = open_project(recipe_name if has_recipe else "upstream", **choices)
    if has_recipe:
        events.note(f"The checkout is built instead of the source and the patches of {project.name}.")
    pinned_commits = [] if base_ref else pinning.pinned_commits(project.git, project.file)
    return replace(
        project,
        checkout=user_checkout.read_user_checkout(project.git, folder.expanduser(), base_ref, pinned_commits),
    )


def guard_against_unused_checkout() -> None:
    """Inside a checkout of llama.cpp, refuse to use the default recipe, and warn if a local recipe is used.

    Someone who names no recipe there probably means the checkout.
    """
    cwd = Path.cwd()
    for folder in (cwd, *cwd.parents):
        if not _is_llama_cpp_checkout(folder):
            continue
        if not recipe_paths.has_local_recipe(cwd) and not cwd.is_relative_to(recipe_paths.SHIPPED):
            raise UsageError(
                f"No recipe was named, and the default one would not use the checkout {folder}.",
                f"For the checkout, give `verify` --worktree {folder}. "
                f"For the default recipe, name {recipe_paths.DEFAULT_RECIPE}.",
                id="default-recipe-in-checkout",
            )
        events.warn(f"The checkout {folder} is not used. For that, give `verify` --worktree {folder}.")


def _is_llama_cpp_checkout(folder: Path) -> bool:
    return (
        (folder / ".git").exists() and (folder / "ggml").is_dir() and (folder / "include/llama.h").is_file()
    )
