"""Moves a checkout's series to another base with `git rebase`."""

from contextlib import suppress
from pathlib import Path

from buildtool import events
from buildtool.errors import PatchError, UsageError
from buildtool.patching import saving
from buildtool.patching.checkout import PATCH_FILE_TRAILER, ConflictResolution, Rebase, SeriesCheckout
from buildtool.recipe import lockfile
from buildtool.recipe.loading import RecipeFile
from buildtool.recipe.schema import PIN_SELECTORS
from buildtool.source import fetch, mail, pinning
from buildtool.source.gitstore import GitFailure, GitStore
from buildtool.state import backups

_MOST_CHARACTERS_FROM_GIT = 300


class RebaseConflictError(PatchError):
    """A rebase stopped. `patch_name` is the patch that it stopped at, or None if that can't be told."""

    def __init__(self, problem: str, *, folder: Path, patch_name: str | None, conflicts: list[str]) -> None:
        super().__init__(
            f"{patch_name or 'A patch'} {problem}.",
            f"Resolve the conflicts in {folder}, `git add` the files, and run `buildtool patch rebase --continue`; "
            "or give up with `buildtool patch rebase --abort`. The recipe and its patches are unchanged.",
            id="rebase-conflict",
            data={"path": str(folder), "patch": patch_name, "conflicts": conflicts},
        )
        self.patch_name = patch_name


def resolve_rebase(git: GitStore, file: RecipeFile, onto: str) -> Rebase:
    """Return the rebase onto a name from the command line, with the recipe's merges on top as they are locked."""
    new_pin = fetch.pin_for_name(git, file.recipe.source.repo, onto)
    pin_keys: dict[str, str | None] = dict.fromkeys(PIN_SELECTORS)
    pin_keys |= {key: str(value) for key, value in new_pin if key in PIN_SELECTORS and value}
    if file.recipe.source.archive:
        pin_keys |= {"archive": None, "sha256": None, "subdir": None}
    saved_lock = lockfile.read_lock(file)
    if saved_lock:
        # The merges stay locked. The source must not, so its entry is made to match no pin.
        unlocked_source = saved_lock.source.model_copy(update={"asked": {}})
        saved_lock = saved_lock.model_copy(update={"source": unlocked_source})
    base = pinning.resolve_base(git, saving.with_pin_keys(file, pin_keys), saved_lock, fresh=True)
    if new_pin.commit:
        # The recipe gets the full hash.
        pin_keys["commit"] = base.commit
    return Rebase(base=base, pin=pin_keys)


def forget_unstarted_rebase(checkout: SeriesCheckout) -> None:
    """Forget a rebase of which nothing is left, since it was killed or was aborted with git."""
    if not checkout.exists():
        return
    rebase = checkout.state.rebase
    if rebase and not rebase.resolution and checkout.is_at_saved_commit():
        checkout.update_state(rebase=None)


def was_interrupted(checkout: SeriesCheckout, rebase: Rebase) -> bool:
    """Return whether this same rebase was begun, and waits for no conflict to be resolved."""
    if not checkout.exists() or checkout.is_rebasing():
        return False
    recorded = checkout.state.rebase
    return recorded is not None and recorded.base == rebase.base and recorded.pin == rebase.pin


def begin_rebase(git: GitStore, checkout: SeriesCheckout, rebase: Rebase) -> None:
    """Bring the new base into the checkout, and record the rebase for `advance_rebase`."""
    if not checkout.is_saved():
        raise UsageError(
            f"{checkout.folder} has work that is not saved, or a rebase under way.",
            "Run `buildtool patch save`, `buildtool patch rebase --continue`, or `buildtool patch rebase --abort`.",
            id="checkout-not-saved",
        )
    with checkout.running_job("fetch"):
        checkout.git.copy_from(git, rebase.base.head)
    checkout.update_state(rebase=rebase)


def _require_rebase(checkout: SeriesCheckout) -> Rebase:
    """Return the rebase that is under way in a checkout, or raise `UsageError` if there is none."""
    rebase = checkout.state.rebase if checkout.exists() else None
    if rebase is None:
        raise UsageError(
            "No rebase is under way.",
            "Start one with `buildtool patch rebase --onto REF`.",
            id="no-rebase-under-way",
        )
    return rebase


def advance_rebase(checkout: SeriesCheckout) -> Rebase:
    """Take the recorded rebase from wherever it stands to its end, and return it.

    A conflict raises `RebaseConflictError`.
    """
    rebase = _require_rebase(checkout)
    with events.step(f"Rebase onto {rebase.base.commit[:9]}"):
        if checkout.is_rebasing():
            _record_resolution(checkout, rebase)
            _run_git_rebase(checkout, "--continue")
        elif checkout.is_at_saved_commit():
            _start_git_rebase(checkout, rebase)
    return rebase


def _start_git_rebase(checkout: SeriesCheckout, rebase: Rebase) -> None:
    """Rebase the saved series, or only its commits after the last conflict that the user resolved."""
    if rebase.resolution:
        new_base = rebase.resolution.resolved
        old_base = rebase.resolution.original
    else:
        new_base = rebase.base.head
        old_base = checkout.state.base
    # This checks out the branch `series`, so that no branch of the user's moves.
    checkout.rewind()
    backups.back_up(checkout.files_in_the_way_of(new_base))
    _run_git_rebase(checkout, "--merge", "--empty=drop", "--no-keep-empty", "--onto", new_base, old_base)


def _record_resolution(checkout: SeriesCheckout, rebase: Rebase) -> None:
    """Record the user's resolution of the current conflict, if it is complete, so that a kill can't lose it."""
    original = checkout.git.resolve_commit("REBASE_HEAD")
    if not original or checkout.git.conflicting_files():
        return
    tree = checkout.git.run_for_text("write-tree")
    with checkout.open_repo() as repo:
        resolved = repo.head.commit.hexsha
        if tree != repo.head.commit.tree.hexsha:
            description = mail.describe_commit(repo.commit(original))
            resolved = mail.make_described_commit(checkout.git, tree, resolved, description)
    resolution = ConflictResolution(original=original, resolved=resolved)
    checkout.update_state(rebase=rebase.model_copy(update={"resolution": resolution}))


def _run_git_rebase(checkout: SeriesCheckout, *args: str) -> None:
    """Run `git rebase`, and raise `RebaseConflictError` if it stops."""
    failure = None
    # The error is raised after the block. Inside it, a conflict would pass for a run that was killed.
    with checkout.running_job("rebase"):
        try:
            checkout.git.run("rebase", *args)
        except GitFailure as error:
            failure = error
    if failure:
        raise _conflict_error(checkout, failure) from failure


def _conflict_error(checkout: SeriesCheckout, failure: GitFailure) -> RebaseConflictError:
    """Return the error for a rebase that stopped, with the patch and the files that conflict."""
    patch_name = None
    stopped_at = checkout.git.resolve_commit("REBASE_HEAD")
    if stopped_at:
        with checkout.open_repo() as repo:
            trailer = PATCH_FILE_TRAILER.search(mail.describe_commit(repo.commit(stopped_at)).message)
        patch_name = trailer[1] if trailer else None
    conflicts = checkout.git.conflicting_files()
    if conflicts:
        problem = f"conflicts in {', '.join(conflicts)}"
    else:
        problem = f"stopped the rebase: {str(failure)[:_MOST_CHARACTERS_FROM_GIT]}"
    return RebaseConflictError(problem, folder=checkout.folder, patch_name=patch_name, conflicts=conflicts)


def abort_rebase(checkout: SeriesCheckout) -> None:
    """Go back to the saved series. Resolved conflicts stay on a branch, and other edits where they are."""
    rebase = _require_rebase(checkout)
    if rebase.resolution:
        checkout.keep_on_branch(rebase.resolution.resolved)
    edits, _ = checkout.git.run("diff-files", "-0", "--patch", "--binary", "--diff-filter=M")
    checkout.rewind()
    # This fails if there are no edits, or if they fit only the new base. They are then in the backup.
    with suppress(GitFailure):
        checkout.git.run("apply", data=edits)
    checkout.update_state(rebase=None)
