"""Fits patches from elsewhere on top of a series, and adds them as patches that apply exactly."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool import events
from buildtool.errors import PatchError
from buildtool.patching import fuzz, layout, saving
from buildtool.patching.export import ExportedPatch
from buildtool.recipe import journal
from buildtool.recipe.loading import RecipeFile
from buildtool.source import mail, series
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


def import_patches(
    git: GitStore,
    file: RecipeFile,
    applied: Series,
    existing: Sequence[Patch],
    new_patches: Sequence[Patch],
    max_fuzz: int,
) -> list[ImportedPatch]:
    """Add patches to the end of a recipe's series, all or none, and write the files that this changes.

    `existing` has the recipe's patches so far, and `applied` is the result of applying them. A patch that the
    series holds already is left out, unless that leaves nothing to import.
    """
    new_series = [ExportedPatch(earlier.content, earlier.path, strip=earlier.strip) for earlier in existing]
    tree = applied.tree
    trees_and_placements = []
    for patch in new_patches:
        series_head = git.make_commit(tree, [], "The series")
        if _is_already_applied(git, patch, series_head, tree, existing):
            events.note(f"{patch.name} is already in the source or the series.")
            continue
        tree, placements = fuzz.apply_with_fuzz(git, tree, patch, max_fuzz)
        description = mail.describe_patch(git, patch)
        exact_content = mail.format_patch(git, tree, series_head, description)
        new_series.append(ExportedPatch(exact_content, None, changed=True, subject=description.subject))
        trees_and_placements.append((tree, placements))
    names = ", ".join(patch.name for patch in new_patches)
    if not trees_and_placements:
        raise PatchError(
            f"The source or the series already holds {names or 'all that the checkout has'}.",
            "There is nothing to import.",
            id="patch-already-applied",
        )

    plan = layout.plan_layout(file, new_series)
    if series.apply_series(git, applied.base, plan.patches).tree != tree:
        raise PatchError(
            f"Written as a patch file, {names} gives another tree than it did when it was fitted. "
            "Nothing was written.",
            "Look for a commit message that quotes a whole patch, and indent or remove the quote.",
            id="patch-file-gives-other-tree",
        )
    journal.write_files(saving.files_for_pin(git, file, plan, applied.base, {}))
    written_patches = plan.patches[len(existing) :]
    return [
        ImportedPatch(written.path, fitted_tree, placements)
        for written, (fitted_tree, placements) in zip(written_patches, trees_and_placements, strict=True)
    ]


def _is_already_applied(
    git: GitStore, patch: Patch, commit: str, tree: str, existing: Sequence[Patch]
) -> bool:
    """Return whether a commit, whose tree is `tree` and whose patches are `existing`, holds the patch's change."""
    # A conflict is no failure yet, since fuzz may overcome it.
    with suppress(PatchConflictError):
        return series.apply_series(git, SourceBase(commit, commit), [patch]).tree == tree
    # A later patch of the series may have changed the same lines again.
    return any(earlier.sha256 == patch.sha256 for earlier in existing)
