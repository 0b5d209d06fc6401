"""`patch`: a function for each of its subcommands, `check`, `edit`, `save`, `rebase` and `import`.

Where a function takes a `folder`, that is the git checkout in which the series is edited. The default is
NAME.edit beside the recipe.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from buildtool.errors import UsageError
from buildtool.patching import commit_patches, importing, rebasing, saving
from buildtool.patching.checkout import SeriesCheckout
from buildtool.patching.importing import ImportedPatch
from buildtool.patching.saving import SavedSeries
from buildtool.source import patches, user_checkout
from buildtool.source.locked_edition import load_as_locked
from buildtool.source.series import Series
from buildtool.state import store
from buildtool.targets.project import Project
from buildtool.targets.project_loading import open_project


def check_series(recipe_name: str | None, *, locked: bool) -> Series:
    """Apply a recipe's patches to its pinned commit, and return the result. Raises `SeriesError` if one fails."""
    return open_project(recipe_name, locked=locked).fetch_and_patch()


def edit_series(recipe_name: str | None, folder: Path | None) -> Path:
    """Make a git checkout with one commit for each patch, and return its path."""
    with _open_exclusively(recipe_name) as project:
        checkout = _open_checkout(project, folder)
        rebasing.forget_unstarted_rebase(checkout)
        checkout.prepare(project.git, project.series, project.patches, temporary=False)
        return checkout.folder


def save_series(recipe_name: str | None, folder: Path | None) -> SavedSeries:
    """Write the checkout's commits back as patch files, and return what became of each patch."""
    with _open_exclusively(recipe_name) as project:
        checkout = _open_checkout(project, folder)
        rebasing.forget_unstarted_rebase(checkout)
        return saving.save_series(project.git, project.file, project.patches, checkout, project.base, {})


def rebase_series(recipe_name: str | None, folder: Path | None, onto: str) -> SavedSeries:
    """Move the patches and the pin to `onto`, and return what became of each patch.

    On a conflict this raises `RebaseConflictError`, and leaves the checkout for the user to resolve it in.
    """
    with _open_exclusively(recipe_name) as project:
        checkout = _open_checkout(project, folder)
        rebasing.forget_unstarted_rebase(checkout)
        rebase = rebasing.resolve_rebase(project.git, project.file, onto)
        if not rebasing.was_interrupted(checkout, rebase):
            checkout.prepare(project.git, project.series, project.patches, temporary=True)
            rebasing.begin_rebase(project.git, checkout, rebase)
        return _finish_rebase(project, checkout)


def continue_rebase(recipe_name: str | None, folder: Path | None) -> SavedSeries:
    """Go on with a rebase whose conflict the user has resolved, and return what became of each patch."""
    with _open_exclusively(recipe_name) as project:
        return _finish_rebase(project, _open_checkout(project, folder))


def abort_rebase(recipe_name: str | None, folder: Path | None) -> None:
    """Give up a stopped rebase. The recipe and its patches stay as they were."""
    with _open_exclusively(recipe_name) as project:
        checkout = _open_checkout(project, folder)
        rebasing.abort_rebase(checkout)
        checkout.remove_if_temporary()


def import_patches(
    recipe_name: str | None, path: Path, max_fuzz: int, base: str | None
) -> list[ImportedPatch]:
    """Apply patches with fuzz, add exact versions of them to the series, and return where their hunks landed.

    `path` is a patch, a folder of patches, or a checkout whose commits since `base` are to be the patches.
    """
    with _open_exclusively(recipe_name) as project:
        if (path / ".git").exists() and (path / "CMakeLists.txt").exists():
            pins = [project.base.head, project.base.commit]
            checkout = user_checkout.read_user_checkout(project.git, path, base, pins)
            checkout.require_known_base()
            new_patches = commit_patches.read_checkout_as_patches(project.git, checkout)
        else:
            new_patches = list(patches.read_patches([path]))
            if not new_patches:
                raise UsageError(
                    f"{path} is neither a folder of patches nor the top of a checkout.",
                    "Name a patch, a folder of patches or a checkout.",
                    id="import-of-folder",
                )
        return importing.import_patches(
            project.git, project.file, project.series, project.patches, new_patches, max_fuzz
        )


@contextmanager
def _open_exclusively(recipe_name: str | None) -> Iterator[Project]:
    """Wait for any other run that changes patches, and yield the project as that run left it."""
    project = open_project(recipe_name)
    with store.named_lock("patches", "a series of patches"):
        yield replace(project, file=load_as_locked(project.file.path))


def _open_checkout(project: Project, folder: Path | None) -> SeriesCheckout:
    """Return the checkout, after clearing away what a killed run left in it."""
    if folder is None:
        folder = project.file.path.with_suffix(".edit")
    checkout = SeriesCheckout(folder.absolute())
    checkout.recover()
    return checkout


def _finish_rebase(project: Project, checkout: SeriesCheckout) -> SavedSeries:
    """Run a begun rebase to its end, and write the patches and the new pin."""
    rebase = rebasing.advance_rebase(checkout)
    saved = saving.save_series(project.git, project.file, project.patches, checkout, rebase.base, rebase.pin)
    checkout.remove_if_temporary()
    return saved
