"""Moves a recipe to another source in the state folder, and writes such a move into the user's files."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool import events, store
from buildtool.patching import export, layout, rebasing, saving
from buildtool.patching.checkout import Checkout, Rebase
from buildtool.patching.export import Exported
from buildtool.recipe import paths, rewrite, yamlfile
from buildtool.recipe.load import RecipeFile
from buildtool.recipe.schema import SELECTORS, Pin, Source
from buildtool.source import pinning, series
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import Base
from buildtool.source.patches import Patch
from buildtool.source.series import Series


@dataclass(frozen=True)
class Move:
    trial: RecipeFile  # the moved recipe, with an entry of `patches` for each patch; it lasts for the command
    base: Base
    patches: tuple[Exported, ...]


def move(git: GitStore, file: RecipeFile, old: Series, patches: Sequence[Patch], source: Source) -> Move:
    """Make an exact source's merges, and rebase the series on them. Raises `MergeError` or `PatchError`."""
    folder = Path(tempfile.mkdtemp(prefix="move-", dir=store.own_folder()))
    trial = RecipeFile(folder / f"{file.name}.yaml", file.recipe.model_copy(update={"source": source}))
    base = pinning.resolve(git, trial, None)
    if patches and base.head != old.base.head:
        with events.step(f"Move the series onto {base.commit[:9]}"), events.listening(events.Listener()):
            moved = _rebased(git, old, patches, base)
    else:
        moved = [Exported(patch.content, patch.path, strip=patch.strip) for patch in patches]
    entries = [_stage(patch, folder / str(number)) for number, patch in enumerate(moved)]
    return Move(with_patches(trial, entries), base, tuple(moved))


def with_patches(file: RecipeFile, entries: Sequence[Path]) -> RecipeFile:
    return replace(file, recipe=file.recipe.model_copy(update={"patches": tuple(entries)}))


def _rebased(git: GitStore, old: Series, patches: Sequence[Patch], base: Base) -> list[Exported]:
    with store.scratch("rebase") as work:
        checkout = Checkout(work / "series")
        checkout.prepare(git, old, patches, temporary=True)
        rebasing.begin(git, checkout, Rebase(base=base, pin={}))
        rebasing.advance(checkout)
        moved = export.export(git, checkout, base.head, patches)
        as_files = [Patch(Path(str(each.origin)), each.content, each.strip) for each in moved]
        saving.require_same_tree(git, checkout, series.apply(git, base, as_files).tree)
        return moved


def _stage(patch: Exported, folder: Path) -> Path:
    """Write a patch under its own name into a new folder, and return its entry of `patches`."""
    assert patch.origin, "a rebase adds no patch"
    folder.mkdir()
    (folder / patch.origin.name).write_bytes(patch.content)
    if patch.strip is None:
        return folder / patch.origin.name
    (folder / "series").write_text(f"{patch.origin.name} -p{patch.strip}\n")
    return folder


def changed_files(git: GitStore, file: RecipeFile, moved: Move) -> dict[Path, bytes | None]:
    """Return the patch files, the recipe and the lock as they must be for the recipe to build `moved`.

    A commit goes into the recipe where it spelled one out, and else into the lock.
    """
    source, keys = _source_to_write(file, moved.trial.recipe.source)
    after = replace(file, recipe=file.recipe.model_copy(update={"source": source}))
    must_lock = not all(pin.commit for pin in (source, *source.merge))
    plan = layout.plan(file, moved.patches, moves_pin=True)
    return saving.with_recipe(git, after, plan, moved.base, keys, must_lock=must_lock)


def require_rewritable(file: RecipeFile, new: Source) -> None:
    """Refuse, before anything is built, a recipe into which this source could not be written."""
    if keys := _source_to_write(file, new)[1]:
        rewrite.changed(file.path, keys)


def _source_to_write(file: RecipeFile, new: Source) -> tuple[Source, dict[str, rewrite.Value]]:
    """Return the source as the moved recipe will load it, and the keys to set for that."""
    old = file.recipe.source
    pin = {name: getattr(new, name) for name in SELECTORS}
    pin["commit"] = _commit_to_write(old, new)
    keys: dict[str, rewrite.Value] = {}
    if any(getattr(old, name) != value for name, value in pin.items()):
        keys |= {f"source.{name}": value and str(value) for name, value in pin.items()}
    merges = _merges(file, new)
    pins = tuple(merged for merged, _ in merges)
    if list(pins) != old.merges:
        keys["source.merge"] = [entry for _, entry in merges]
    return old.model_copy(update=pin | {"merge": pins}), keys


def _commit_to_write(old: Pin, new: Pin) -> str | None:
    if old.commit and str(new.commit).startswith(old.commit):
        return old.commit
    return new.commit if old.commit or not new.ref else None


def _merges(file: RecipeFile, new: Source) -> list[tuple[Pin, dict[str, str]]]:
    """Return each merge that the recipe is to have: as it will be read, and as it is to be written."""
    old = file.recipe.source
    known = list(zip(old.merges, _written_merges(file), strict=True))
    if old.pr:
        known.insert(0, (Pin(repo=old.repo, pr=old.pr, commit=old.commit), {"pr": str(old.pr)}))
    merges = []
    for moved in new.merges:
        pin, entry = next((pin, entry) for pin, entry in known if _is_same_change(pin, moved))
        if commit := _commit_to_write(pin, moved):
            pin, entry = pin.model_copy(update={"commit": commit}), entry | {"commit": commit}
        merges.append((pin, entry))
    return merges


def _is_same_change(pin: Pin, moved: Pin) -> bool:
    if (pin.repo, pin.ref) != (moved.repo, moved.ref):
        return False
    return bool(pin.pr or pin.branch) or str(moved.commit).startswith(pin.commit or "")


def _written_merges(file: RecipeFile) -> list[dict[str, str]]:
    """Return `source.merge` in the user's own words, in which a variable may stand for a secret."""
    if not file.recipe.source.merge:
        return []
    for path in (file.path, *file.extended):
        if entries := (yamlfile.read(path).data.get("source") or {}).get("merge"):
            return [_as_seen_from(file.path.parent, entry, path.parent) for entry in entries]
    raise AssertionError("a merge is written somewhere")


def _as_seen_from(folder: Path, entry: dict[str, str], home: Path) -> dict[str, str]:
    """Return an entry of a recipe in `home` with its relative path starting at `folder`."""
    repo = entry.get("repo")
    if folder == home or not repo or paths.is_url(repo) or repo.startswith(("/", "~", "${")):
        return entry
    return entry | {"repo": os.path.relpath(home / repo, folder)}
