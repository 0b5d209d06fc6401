"""Writes a series to the user's files, together with the recipe's pin and its lock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool.errors import PatchError, UsageError
from buildtool.patching import export, layout
from buildtool.patching.checkout import Checkout, State, hashes
from buildtool.patching.layout import Outcome, Plan
from buildtool.recipe import journal, lock, paths, rewrite
from buildtool.recipe.load import RecipeFile
from buildtool.recipe.schema import Source
from buildtool.source import pinning, series
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import Base
from buildtool.source.patches import Patch

PinKeys = Mapping[str, str | None]  # the keys to set in a recipe's `source`; None removes one


@dataclass(frozen=True)
class Saved:
    commit: str
    tree: str
    patches: list[Outcome]


def save(
    git: GitStore, file: RecipeFile, patches: Sequence[Patch], checkout: Checkout, base: Base, pin: PinKeys
) -> Saved:
    """Write the checkout's commits on `base` in place of `patches`, and mark the checkout as saved."""
    _check(checkout, patches, base, rebased=bool(pin))
    plan = layout.plan(file, export.export(git, checkout, base.head, patches), moves_pin=bool(pin))
    head = checkout.git.text("rev-parse", "HEAD")
    tree = series.apply(git, base, plan.patches).tree
    require_same_tree(git, checkout, tree)
    files = changed_files(git, file, plan, base, pin)
    state = State(base=base.head, head=head, files=hashes(plan.patches), temporary=checkout.state.temporary)
    with checkout.running("tag"):
        checkout.tag_base(base.head)
    if files:
        journal.write(files | {checkout.state_file: state.model_dump_json().encode()})
    else:
        checkout.update(**dict(state))
    return Saved(base.commit, tree, plan.outcomes)


def require_same_tree(git: GitStore, checkout: Checkout, tree: str) -> None:
    """Refuse patch files that give `tree`, if the commits that they were made from give another."""
    if tree != git.tree_of(checkout.git.text("rev-parse", "HEAD")):
        raise PatchError(
            f"As patch files, the commits in {checkout.folder} give another tree. Nothing was written.",
            "Look for a commit message that quotes a whole patch, and indent or remove that.",
        )


def _check(checkout: Checkout, patches: Sequence[Patch], base: Base, *, rebased: bool) -> None:
    """Refuse a checkout that is unfinished, or was made from other files than the recipe has now."""
    if checkout.state.rebase and not rebased:
        raise UsageError(
            "`patch rebase` is under way.", "End it with `buildtool patch rebase --continue` or --abort."
        )
    if checkout.state.base != base.head and not rebased:
        raise UsageError(
            f"The recipe's source has changed since {checkout.folder} was made.",
            "Put the old pin back and save, then move it with `buildtool patch rebase --onto`.",
        )
    if checkout.rebasing():
        raise UsageError(f"A rebase is under way in {checkout.folder}.", "Finish or abort it first.")
    if files := checkout.uncommitted():
        raise UsageError(
            f"{checkout.folder} has uncommitted changes, which stay as they are: {', '.join(files[:8])}.",
            "Commit them there (`git add -A`, then `git commit` or `git commit --amend`), or stash them.",
        )
    if checkout.state.files != hashes(patches):
        raise UsageError(
            f"The patch files have changed since {checkout.folder} was made, and saving would undo that.",
            "Restore them, or make a second checkout with --dir and cherry-pick your commits into it.",
        )


def repinned(file: RecipeFile, pin: PinKeys) -> RecipeFile:
    """Return the recipe as it will load once `pin` is written into it."""
    source = Source.model_validate({**dict(file.recipe.source), **pin})
    return replace(file, recipe=file.recipe.model_copy(update={"source": source}))


def changed_files(
    git: GitStore, file: RecipeFile, plan: Plan, base: Base, pin: PinKeys
) -> dict[Path, bytes | None]:
    """Return the plan's files with the recipe and the lock, if these change too."""
    keys: dict[str, rewrite.Value] = {f"source.{key}": value for key, value in pin.items()}
    moving_name = bool(pin) and not pin["commit"]
    return with_recipe(git, repinned(file, pin), plan, base, keys, must_lock=moving_name)


def with_recipe(
    git: GitStore,
    after: RecipeFile,
    plan: Plan,
    base: Base,
    keys: Mapping[str, rewrite.Value],
    *,
    must_lock: bool,
) -> dict[Path, bytes | None]:
    """Return the plan's files, the recipe with `keys` set so that it loads as `after`, and its lock if that is due."""
    files = dict(plan.files)
    if plan.entries is not None:
        keys = {**keys, "patches": plan.entries}
    if keys:
        files[after.path] = rewrite.changed(after.path, keys)
    if files:
        require_own(after)
    old, new = lock.read(after), pinning.as_lock(git, after, base, plan.patches)
    if new != old and (old or must_lock):
        files[lock.path_of(after)] = lock.render(new)
    return files


def require_own(file: RecipeFile) -> None:
    if paths.is_installed(file.path):
        raise UsageError(
            f"{file.name} is part of buildtool's installation.", "Edit a recipe of your own that extends it."
        )
