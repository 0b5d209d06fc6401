"""`patch`: a function for each of its subcommands, `check`, `edit`, `save`, `rebase` and `import`.

Where a function takes a `folder`, that is the git checkout in which the series is edited. The default is
NAME.edit beside the recipe.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from buildtool import store
from buildtool.patching import importing, rebasing, saving
from buildtool.patching.checkout import Checkout
from buildtool.patching.importing import Imported
from buildtool.patching.saving import Saved
from buildtool.source.locked import load_as_locked
from buildtool.source.series import Series
from buildtool.targets.project import Project
from buildtool.targets.project_loading import open_project


def check_series(recipe_name: str | None, *, locked: bool) -> Series:
    """Apply a recipe's patches to its pinned commit, and return the result. Raises `SeriesError` if one fails."""
    return open_project(recipe_name, locked=locked).fetch_and_patch()


def edit_series(recipe_name: str | None, folder: Path | None) -> Path:
    """Make a git checkout with one commit for each patch, and return its path."""
    with _open_exclusively(recipe_name) as project:
        checkout = _open_checkout(project, folder)
        rebasing.forget_unstarted(checkout)
        checkout.prepare(project.git, project.series, project.patches, temporary=False)
        return checkout.folder


def save_series(recipe_name: str | None, folder: Path | None) -> Saved:
    """Write the checkout's commits back as patch files, and return what became of each patch."""
    with _open_exclusively(recipe_name) as project:
        checkout = _open_checkout(project, folder)
        rebasing.forget_unstarted(checkout)
        return saving.save(project.git, project.file, project.patches, checkout, project.base, {})


def rebase_series(recipe_name: str | None, folder: Path | None, onto: str) -> Saved:
    """Move the patches and the pin to `onto`, and return what became of each patch.

    On a conflict this raises `RebaseConflictError`, and leaves the checkout for the user to resolve it in.
    """
    with _open_exclusively(recipe_name) as project:
        checkout = _open_checkout(project, folder)
        rebasing.forget_unstarted(checkout)
        rebase = rebasing.resolve(project.git, project.file, onto)
        if not rebasing.was_interrupted(checkout, rebase):
            checkout.prepare(project.git, project.series, project.patches, temporary=True)
            rebasing.begin(project.git, checkout, rebase)
        return _finish_rebase(project, checkout)


def continue_rebase(recipe_name: str | None, folder: Path | None) -> Saved:
    """Go on with a rebase whose conflict the user has resolved, and return what became of each patch."""
    with _open_exclusively(recipe_name) as project:
        return _finish_rebase(project, _open_checkout(project, folder))


def abort_rebase(recipe_name: str | None, folder: Path | None) -> None:
    """Give up a stopped rebase. The recipe and its patches stay as they were."""
    with _open_exclusively(recipe_name) as project:
        checkout = _open_checkout(project, folder)
        rebasing.abort(checkout)
        checkout.remove_if_temporary()


def import_patch(recipe_name: str | None, path: Path, max_fuzz: int) -> Imported:
    """Apply a patch with fuzz, add an exact version of it to the series, and return where its hunks landed."""
    with _open_exclusively(recipe_name) as project:
        return importing.add(project.git, project.file, project.series, project.patches, path, max_fuzz)


@contextmanager
def _open_exclusively(recipe_name: str | None) -> Iterator[Project]:
    """Wait for any other run that changes patches, and yield the project as that run left it."""
    project = open_project(recipe_name)
    with store.lock("patches", "a series of patches"):
        yield replace(project, file=load_as_locked(project.file.path))


def _open_checkout(project: Project, folder: Path | None) -> Checkout:
    """Return the checkout, after clearing away what a killed run left in it."""
    if folder is None:
        folder = project.file.path.with_suffix(".edit")
    checkout = Checkout(folder.absolute())
    checkout.recover()
    return checkout


def _finish_rebase(project: Project, checkout: Checkout) -> Saved:
    """Run a begun rebase to its end, and write the patches and the new pin."""
    rebase = rebasing.advance(checkout)
    saved = saving.save(project.git, project.file, project.patches, checkout, rebase.base, rebase.pin)
    checkout.remove_if_temporary()
    return saved
