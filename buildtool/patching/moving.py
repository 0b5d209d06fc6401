"""Tries a recipe on another source inside the state folder, and writes such a move into the user's files."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from buildtool import events
from buildtool.patching import export, layout, rebasing, saving
from buildtool.patching.checkout import Rebase, SeriesCheckout
from buildtool.patching.export import ExportedPatch
from buildtool.recipe import recipe_paths, rewriting, yaml_reader
from buildtool.recipe.loading import RecipeFile
from buildtool.recipe.schema import PIN_SELECTORS, Pin, Source
from buildtool.source import pinning, series
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import SourceBase
from buildtool.source.patches import Patch
from buildtool.source.series import Series
from buildtool.state import store


@dataclass(frozen=True)
class RecipeMove:
    """A recipe on a new base with its patches rebased, none of which is in the user's files yet."""

    trial: RecipeFile  # the moved recipe, with an entry of `patches` for each patch; it lasts for the command
    base: SourceBase
    patches: tuple[ExportedPatch, ...]


class _MergeEntry(NamedTuple):
    """An entry of `source.merge`, as it is loaded and as it is written in the recipe."""

    pin: Pin
    written: dict[str, str]


def move_recipe(
    git: GitStore, file: RecipeFile, old_series: Series, patches: Sequence[Patch], source: Source
) -> RecipeMove:
    """Make the merges of `source`, which names all its commits, and rebase the recipe's patches on them.

    Raises `MergeError` or `PatchError` if a merge or a patch conflicts.
    """
    folder = Path(tempfile.mkdtemp(prefix="move-", dir=store.command_folder()))
    trial = RecipeFile(folder / f"{file.name}.yaml", file.recipe.model_copy(update={"source": source}))
    base = pinning.resolve_base(git, trial, None)
    if patches and base.head != old_series.base.head:
        # The rebase's own steps and notes are about a temporary checkout, so nobody hears of them.
        with (
            events.step(f"Move the series onto {base.commit[:9]}"),
            events.reporting_to(events.ProgressListener()),
        ):
            moved_patches = _rebase_patches(git, old_series, patches, base)
    else:
        moved_patches = [ExportedPatch(patch.content, patch.path, strip=patch.strip) for patch in patches]
    entries = [_write_as_entry(patch, folder / str(number)) for number, patch in enumerate(moved_patches)]
    return RecipeMove(with_patches(trial, entries), base, tuple(moved_patches))


def with_patches(file: RecipeFile, entries: Sequence[Path]) -> RecipeFile:
    """Return a recipe with these entries in place of its `patches`."""
    return replace(file, recipe=file.recipe.model_copy(update={"patches": tuple(entries)}))


def _rebase_patches(
    git: GitStore, old_series: Series, patches: Sequence[Patch], base: SourceBase
) -> list[ExportedPatch]:
    """Rebase the patches onto `base` in a temporary checkout, and return them as they are afterwards."""
    with store.scratch_folder("rebase") as scratch:
        checkout = SeriesCheckout(scratch / "series")
        checkout.prepare(git, old_series, patches, temporary=True)
        rebasing.begin_rebase(git, checkout, Rebase(base=base, pin={}))
        rebasing.advance_rebase(checkout)
        moved_patches = export.export_commits(git, checkout, base.head, patches)
        as_files = [Patch(Path(str(patch.origin)), patch.content, patch.strip) for patch in moved_patches]
        saving.require_same_tree(git, checkout, series.apply_series(git, base, as_files).tree)
        return moved_patches


def _write_as_entry(patch: ExportedPatch, folder: Path) -> Path:
    """Write a patch under its own name into a new folder, and return its entry of `patches`."""
    assert patch.origin, "a rebase adds no patch"
    folder.mkdir()
    (folder / patch.origin.name).write_bytes(patch.content)
    if patch.strip is None:
        return folder / patch.origin.name
    # Only a `series` file can give a -pN.
    (folder / "series").write_text(f"{patch.origin.name} -p{patch.strip}\n")
    return folder


def files_for_move(git: GitStore, file: RecipeFile, recipe_move: RecipeMove) -> dict[Path, bytes | None]:
    """Return the patch files, the recipe and the lock as they must be for the user's recipe to make this move.

    A commit goes into the recipe if the recipe named a commit there before, and otherwise into the lock.
    """
    source, recipe_keys = _source_to_write(file, recipe_move.trial.recipe.source)
    moved_file = replace(file, recipe=file.recipe.model_copy(update={"source": source}))
    must_lock = not all(pin.commit for pin in (source, *source.merge))
    plan = layout.plan_layout(file, recipe_move.patches, moves_pin=True)
    return saving.files_for_recipe_keys(
        git, moved_file, plan, recipe_move.base, recipe_keys, must_lock=must_lock
    )


def require_rewritable(file: RecipeFile, new_source: Source) -> None:
    """Refuse, before anything is built, a recipe into which this source could not be written."""
    _, recipe_keys = _source_to_write(file, new_source)
    if recipe_keys:
        rewriting.rewrite_keys(file.path, recipe_keys)


def _source_to_write(file: RecipeFile, new_source: Source) -> tuple[Source, dict[str, rewriting.NewValue]]:
    """Return the source as the moved recipe will load it, and the recipe's keys to set for that."""
    old_source = file.recipe.source
    selectors = {name: getattr(new_source, name) for name in PIN_SELECTORS}
    selectors["commit"] = _commit_to_write(old_source, new_source)
    recipe_keys: dict[str, rewriting.NewValue] = {}
    if any(getattr(old_source, name) != value for name, value in selectors.items()):
        for name, value in selectors.items():
            recipe_keys[f"source.{name}"] = str(value) if value else value
    merges = _merges_to_write(file, new_source)
    merge_pins = [merge.pin for merge in merges]
    if merge_pins != old_source.merges:
        recipe_keys["source.merge"] = [merge.written for merge in merges]
    return old_source.model_copy(update=selectors | {"merge": tuple(merge_pins)}), recipe_keys


def _commit_to_write(old_pin: Pin, new_pin: Pin) -> str | None:
    """Return the commit that the recipe is to name for a pin, or None if only the lock is to hold it."""
    if old_pin.commit and str(new_pin.commit).startswith(old_pin.commit):
        # The pin has not moved, so a short hash stays as the user wrote it.
        return old_pin.commit
    if old_pin.commit or not new_pin.ref:
        return new_pin.commit
    return None


def _merges_to_write(file: RecipeFile, new_source: Source) -> list[_MergeEntry]:
    """Return each merge that the moved recipe is to have, in the words that the recipe has for it now."""
    old_source = file.recipe.source
    old_merges = []
    if old_source.pr:
        # A pull request that was the pin may have become a merge.
        pin = Pin(repo=old_source.repo, pr=old_source.pr, commit=old_source.commit)
        old_merges.append(_MergeEntry(pin, {"pr": str(old_source.pr)}))
    for pin, written in zip(old_source.merges, _written_merges(file), strict=True):
        old_merges.append(_MergeEntry(pin, written))

    new_merges = []
    for new_pin in new_source.merges:
        merge = next(old_merge for old_merge in old_merges if _is_same_change(old_merge.pin, new_pin))
        commit = _commit_to_write(merge.pin, new_pin)
        if commit:
            merge = _MergeEntry(
                merge.pin.model_copy(update={"commit": commit}), merge.written | {"commit": commit}
            )
        new_merges.append(merge)
    return new_merges


def _is_same_change(old_pin: Pin, new_pin: Pin) -> bool:
    """Return whether two pins name the same pull request, the same branch or the same commit."""
    if old_pin.repo != new_pin.repo or old_pin.ref != new_pin.ref:
        return False
    if old_pin.pr or old_pin.branch:
        return True
    return str(new_pin.commit).startswith(old_pin.commit or "")


def _written_merges(file: RecipeFile) -> list[dict[str, str]]:
    """Return `source.merge` in the user's own words, in which a variable may stand for a secret."""
    if not file.recipe.source.merge:
        return []
    for path in (file.path, *file.extended):
        written_source = yaml_reader.read_document(path).data.get("source") or {}
        entries = written_source.get("merge")
        if entries:
            return [_with_repo_relative_to(file.path.parent, entry, path.parent) for entry in entries]
    raise AssertionError("a merge is written somewhere")


def _with_repo_relative_to(new_folder: Path, entry: dict[str, str], old_folder: Path) -> dict[str, str]:
    """Return a merge that was written in `old_folder`, with any relative `repo` starting at `new_folder`."""
    repo = entry.get("repo")
    if new_folder == old_folder or not repo or recipe_paths.is_url(repo) or repo.startswith(("/", "~", "${")):
        return entry
    return entry | {"repo": os.path.relpath(old_folder / repo, new_folder)}
