"""Writes a series to the user's files, together with the recipe's pin and its lock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool.errors import PatchError, UsageError
from buildtool.patching import export, layout
from buildtool.patching.checkout import CheckoutState, SeriesCheckout, names_and_hashes
from buildtool.patching.layout import LayoutPlan, PatchOutcome
from buildtool.recipe import journal, lockfile, recipe_paths, rewriting
from buildtool.recipe.loading import RecipeFile
from buildtool.recipe.schema import Source
from buildtool.source import pinning, series
from buildtool.source.gitstore import GitStore
from buildtool.source.merge import SourceBase
from buildtool.source.patches import Patch

PinKeys = Mapping[str, str | None]  # the keys to set in a recipe's `source`; None removes a key

_MOST_NAMED = 8


@dataclass(frozen=True)
class SavedSeries:
    """A series that was saved: its pinned commit, the tree that it gives, and what became of each patch."""

    commit: str
    tree: str
    patches: list[PatchOutcome]


def save_series(
    git: GitStore,
    file: RecipeFile,
    patches: Sequence[Patch],
    checkout: SeriesCheckout,
    base: SourceBase,
    pin: PinKeys,
) -> SavedSeries:
    """Write the checkout's commits after `base` in place of `patches`, and mark the checkout as saved.

    After a rebase, `pin` has the keys of the new pin, which are written too. Otherwise it is empty.
    """
    is_rebased = bool(pin)
    _require_savable(checkout, patches, base, is_rebased=is_rebased)
    exported = export.export_commits(git, checkout, base.head, patches)
    plan = layout.plan_layout(file, exported, moves_pin=is_rebased)
    head = checkout.git.run_for_text("rev-parse", "HEAD")
    tree = series.apply_series(git, base, plan.patches).tree
    require_same_tree(git, checkout, tree)
    files = files_for_pin(git, file, plan, base, pin)
    saved_state = CheckoutState(
        base=base.head, head=head, files=names_and_hashes(plan.patches), temporary=checkout.state.temporary
    )
    with checkout.running_job("tag"):
        checkout.tag_base(base.head)
    if files:
        # The state is written with the files, so that either all of them change or none does.
        journal.write_files(files | {checkout.state_file: saved_state.model_dump_json().encode()})
    else:
        checkout.update_state(**dict(saved_state))
    return SavedSeries(base.commit, tree, plan.outcomes)


def require_same_tree(git: GitStore, checkout: SeriesCheckout, tree: str) -> None:
    """Raise `PatchError` unless `tree`, which the exported patch files give, is the tree of the checkout's HEAD."""
    if tree != git.tree_of(checkout.git.run_for_text("rev-parse", "HEAD")):
        raise PatchError(
            f"As patch files, the commits in {checkout.folder} give another tree. Nothing was written.",
            "Look for a commit message that quotes a whole patch, and indent or remove the quote.",
            id="patch-file-gives-other-tree",
        )


def _require_savable(
    checkout: SeriesCheckout, patches: Sequence[Patch], base: SourceBase, *, is_rebased: bool
) -> None:
    """Refuse a checkout that is unfinished, or was made from other files than the recipe has now."""
    if checkout.state.rebase and not is_rebased:
        raise UsageError(
            "`patch rebase` is under way.",
            "End it with `buildtool patch rebase --continue` or `buildtool patch rebase --abort`.",
            id="patch-rebase-under-way",
        )
    if checkout.state.base != base.head and not is_rebased:
        raise UsageError(
            f"The recipe's source has changed since {checkout.folder} was made.",
            "Put the old pin back and save, then move it with `buildtool patch rebase --onto REF`.",
            id="source-changed-since-checkout",
        )
    if checkout.is_rebasing():
        raise UsageError(
            f"A rebase is under way in {checkout.folder}.",
            "Finish or abort it first.",
            id="git-rebase-under-way",
        )
    uncommitted_files = checkout.uncommitted_files()
    if uncommitted_files:
        names = ", ".join(uncommitted_files[:_MOST_NAMED])
        raise UsageError(
            f"{checkout.folder} has uncommitted changes, which stay as they are: {names}.",
            "Commit them there (`git add -A`, then `git commit` or `git commit --amend`), or stash them.",
            id="checkout-has-uncommitted-changes",
        )
    if checkout.state.files != names_and_hashes(patches):
        raise UsageError(
            f"The patch files have changed since {checkout.folder} was made, and saving would undo that.",
            "Restore them, or make a second checkout with --dir and cherry-pick your commits into it.",
            id="patches-changed-since-checkout",
        )


def with_pin_keys(file: RecipeFile, pin: PinKeys) -> RecipeFile:
    """Return the recipe as it will load once `pin` is written into it."""
    source = Source.model_validate({**dict(file.recipe.source), **pin})
    return replace(file, recipe=file.recipe.model_copy(update={"source": source}))


def files_for_pin(
    git: GitStore, file: RecipeFile, plan: LayoutPlan, base: SourceBase, pin: PinKeys
) -> dict[Path, bytes | None]:
    """Return the files to write for a plan and a new pin, which may be empty. The recipe and lock are among them."""
    recipe_keys: dict[str, rewriting.NewValue] = {f"source.{key}": value for key, value in pin.items()}
    # A branch, a tag or a pull request can move, so only a lock can hold the commit that was rebased onto.
    must_lock = bool(pin) and not pin["commit"]
    return files_for_recipe_keys(git, with_pin_keys(file, pin), plan, base, recipe_keys, must_lock=must_lock)


def files_for_recipe_keys(
    git: GitStore,
    new_file: RecipeFile,
    plan: LayoutPlan,
    base: SourceBase,
    recipe_keys: Mapping[str, rewriting.NewValue],
    *,
    must_lock: bool,
) -> dict[Path, bytes | None]:
    """Return the files to write: those of the plan, the recipe with `recipe_keys` set, and the lock if it changes.

    `new_file` is the recipe as it will load afterwards. A recipe with no lock gets one only with `must_lock`.
    """
    files = dict(plan.files)
    if plan.entries is not None:
        recipe_keys = {**recipe_keys, "patches": plan.entries}
    if recipe_keys:
        files[new_file.path] = rewriting.rewrite_keys(new_file.path, recipe_keys)
    if files:
        require_own_recipe(new_file)
    old_lock = lockfile.read_lock(new_file)
    new_lock = pinning.make_lock(git, new_file, base, plan.patches)
    if new_lock != old_lock and (old_lock or must_lock):
        files[lockfile.lock_path_of(new_file)] = lockfile.render_lock(new_lock)
    return files


def require_own_recipe(file: RecipeFile) -> None:
    """Raise `UsageError` if a recipe was installed with buildtool, and so must not be changed."""
    if recipe_paths.is_inside_package(file.path):
        raise UsageError(
            f"{file.name} is part of buildtool's installation.",
            "Edit a recipe of your own that extends it.",
            id="recipe-is-installed",
        )
