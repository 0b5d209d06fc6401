"""Fits a patch from elsewhere on top of a series, and adds it as a patch that applies exactly."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool.errors import PatchError, UsageError
from buildtool.patching import fuzz, layout, saving
from buildtool.patching.export import ExportedPatch
from buildtool.recipe import journal
from buildtool.recipe.loading import RecipeFile
from buildtool.source import mail, patches, series
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import SourceBase
from buildtool.source.patches import Patch
from buildtool.source.series import PatchConflictError, Series


@dataclass(frozen=True)
class ImportedPatch:
    """A patch that was added to a series: its new file, the tree that it gives, and where its hunks landed."""

    path: Path
    tree: str
    hunks: list[fuzz.HunkPlacement]


def import_patch(
    git: GitStore, file: RecipeFile, applied: Series, existing: Sequence[Patch], path: Path, max_fuzz: int
) -> ImportedPatch:
    """Add the patch at `path` to the end of a recipe's series, and write the files that this changes.

    `existing` has the recipe's patches so far, and `applied` is the result of applying them.
    """
    if path.is_dir():
        raise UsageError(
            f"{path} is a folder.", "Import its patches one at a time, in order.", id="import-of-folder"
        )
    (patch,) = patches.read_patches([path])
    series_head = git.make_commit(applied.tree, [], "The series")
    _refuse_if_already_applied(git, patch, series_head, applied.tree)

    fitted_tree, placements = fuzz.apply_with_fuzz(git, applied.tree, patch, max_fuzz)
    description = mail.describe_patch(git, patch)
    exact_content = mail.format_patch(git, fitted_tree, series_head, description)
    new_series = [ExportedPatch(earlier.content, earlier.path, strip=earlier.strip) for earlier in existing]
    new_series.append(ExportedPatch(exact_content, None, changed=True, subject=description.subject))

    plan = layout.plan_layout(file, new_series)
    if series.apply_series(git, applied.base, plan.patches).tree != fitted_tree:
        raise PatchError(
            f"Written as a patch file, {patch.name} gives another tree than it did when it was fitted. "
            "Nothing was written.",
            "Look for a commit message that quotes a whole patch, and indent or remove the quote.",
            id="patch-file-gives-other-tree",
        )
    journal.write_files(saving.files_for_pin(git, file, plan, applied.base, {}))
    return ImportedPatch(plan.patches[-1].path, fitted_tree, placements)


def _refuse_if_already_applied(git: GitStore, patch: Patch, commit: str, tree: str) -> None:
    """Raise `PatchError` if a commit, whose tree is `tree`, already holds the patch's change."""
    # A conflict is no failure yet, since fuzz may overcome it.
    with suppress(PatchConflictError):
        if series.apply_series(git, SourceBase(commit, commit), [patch]).tree == tree:
            raise PatchError(
                f"{patch.name} is already in the source or the series.",
                "There is nothing to import.",
                id="patch-already-applied",
            )
