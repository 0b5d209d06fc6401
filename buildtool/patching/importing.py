"""Fits a foreign patch on top of a series, and adds it as an exact one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from buildtool.errors import PatchError, UsageError
from buildtool.patching import fuzz, layout, saving
from buildtool.patching.export import Exported
from buildtool.recipe import journal
from buildtool.recipe.load import RecipeFile
from buildtool.source import mail, patches, series
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import Base
from buildtool.source.patches import Patch
from buildtool.source.series import ConflictError, Series


@dataclass(frozen=True)
class Imported:
    path: Path
    tree: str
    hunks: list[fuzz.Placement]


def add(
    git: GitStore, file: RecipeFile, source: Series, existing: Sequence[Patch], path: Path, max_fuzz: int
) -> Imported:
    """Add the patch at `path` after `existing`, which give `source`."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder.", "Import its patches one at a time, in order.")
    (patch,) = patches.read_all([path])
    top = git.commit(source.tree, [], "The series")
    with suppress(ConflictError):  # which fuzz may overcome
        if series.apply(git, Base(top, top), [patch]).tree == source.tree:
            raise PatchError(
                f"{patch.name} is already in the source or the series.", "There is nothing to import."
            )
    tree, placements = fuzz.fit(git, source.tree, patch, max_fuzz)
    description = mail.read(git, patch)
    added = Exported(mail.write(git, tree, top, description), None, changed=True, subject=description.subject)
    plan = layout.plan(file, [*(Exported(old.content, old.path, strip=old.strip) for old in existing), added])
    saved = series.apply(git, source.base, plan.patches)
    if saved.tree != tree:
        raise PatchError(
            f"As an exact patch, {patch.name} gives another tree than where it was fitted. Nothing was written.",
            "Look for a commit message that quotes a whole patch, and indent or remove that.",
        )
    journal.write(saving.changed_files(git, file, plan, source.base, {}))
    return Imported(plan.patches[-1].path, saved.tree, placements)
