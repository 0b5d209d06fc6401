"""Moves a checkout's series to another base with `git rebase`."""

from contextlib import suppress
from pathlib import Path

from buildtool import backups, events
from buildtool.errors import PatchError, UsageError
from buildtool.patching import saving
from buildtool.patching.checkout import PATCH_FILE, Checkout, Rebase, Resolution
from buildtool.recipe import lock
from buildtool.recipe.load import RecipeFile
from buildtool.recipe.schema import SELECTORS
from buildtool.source import fetch, mail, pinning
from buildtool.source.gitstore import GitFailure, GitStore


class RebaseConflictError(PatchError):
    """A rebase stopped. `patch_name` is the patch that it stopped at, or None if that can't be told."""

    def __init__(self, problem: str, *, folder: Path, patch_name: str | None, conflicts: list[str]) -> None:
        super().__init__(
            f"{patch_name or 'A patch'} {problem}.",
            f"Mend the files in {folder}, `git add` them, and run `buildtool patch rebase --continue`; "
            "or give up with --abort. The recipe and its patches are unchanged.",
            id="rebase-conflict",
            data={"path": str(folder), "patch": patch_name, "conflicts": conflicts},
        )
        self.patch_name = patch_name


def resolve(git: GitStore, file: RecipeFile, onto: str) -> Rebase:
    """Return the rebase onto a name from the command line, with the recipe's merges on top as they are locked."""
    named = fetch.pin_named(git, file.recipe.source.repo, onto)
    pin: dict[str, str | None] = dict.fromkeys(SELECTORS)
    pin |= {key: str(value) for key, value in named if key in SELECTORS and value}
    if file.recipe.source.archive:
        pin |= {"archive": None, "sha256": None, "subdir": None}
    if held := lock.read(file):  # its merges hold, but not its source
        held = held.model_copy(update={"source": held.source.model_copy(update={"asked": {}})})
    base = pinning.resolve(git, saving.repinned(file, pin), held, fresh=True)
    if named.commit:
        pin["commit"] = base.commit  # in full
    return Rebase(base=base, pin=pin)


def forget_unstarted(checkout: Checkout) -> None:
    """Forget a rebase of which nothing is left, since it was killed or was aborted with git."""
    rebase = checkout.exists() and checkout.state.rebase
    if rebase and not rebase.resolution and checkout.at_saved_commit():
        checkout.update(rebase=None)


def was_interrupted(checkout: Checkout, rebase: Rebase) -> bool:
    """Return whether this same rebase was begun, and waits for no conflict to be resolved."""
    if not checkout.exists() or checkout.rebasing():
        return False
    begun = checkout.state.rebase
    return begun is not None and (begun.base, begun.pin) == (rebase.base, rebase.pin)


def begin(git: GitStore, checkout: Checkout, rebase: Rebase) -> None:
    """Bring the new base into the checkout, and record the rebase for `advance`."""
    if not checkout.is_saved():
        raise UsageError(
            f"{checkout.folder} has work that is not saved, or a rebase under way.",
            "Run `buildtool patch save`, or `buildtool patch rebase` with --continue or --abort.",
        )
    with checkout.running("fetch"):
        checkout.git.copy_from(git, rebase.base.head)
    checkout.update(rebase=rebase)


def _under_way(checkout: Checkout) -> Rebase:
    if checkout.exists() and (rebase := checkout.state.rebase):
        return rebase
    raise UsageError("No rebase is under way.", "Start one with `buildtool patch rebase --onto REF`.")


def advance(checkout: Checkout) -> Rebase:
    """Take the rebase from wherever it stands to its end, and return it. A conflict raises `PatchError`."""
    rebase = _under_way(checkout)
    with events.step(f"Rebase onto {rebase.base.commit[:9]}"):
        if checkout.rebasing():
            _record_resolution(checkout, rebase)
            _run(checkout, "--continue")
        elif checkout.at_saved_commit():
            onto, after = rebase.base.head, checkout.state.base
            if rebase.resolution:
                onto, after = rebase.resolution.resolved, rebase.resolution.original
            checkout.rewind()  # onto the branch `series`, so that no branch of the user's moves
            backups.back_up(checkout.in_the_way_of(onto))
            _run(checkout, "--merge", "--empty=drop", "--no-keep-empty", "--onto", onto, after)
    return rebase


def _record_resolution(checkout: Checkout, rebase: Rebase) -> None:
    original = checkout.git.commit_of("REBASE_HEAD")
    if not original or checkout.git.conflicts():
        return
    tree = checkout.git.text("write-tree")
    with checkout.open() as repo:
        resolved = repo.head.commit.hexsha
        if tree != repo.head.commit.tree.hexsha:
            resolved = mail.commit(checkout.git, tree, resolved, mail.of_commit(repo.commit(original)))
    resolution = Resolution(original=original, resolved=resolved)
    checkout.update(rebase=rebase.model_copy(update={"resolution": resolution}))


def _run(checkout: Checkout, *args: str) -> None:
    failure = None
    with checkout.running("rebase"):
        try:
            checkout.git.run("rebase", *args)
        except GitFailure as stopped:
            failure = stopped
    if failure:
        raise _conflict(checkout, failure) from failure


def _conflict(checkout: Checkout, failure: GitFailure) -> RebaseConflictError:
    name = None
    if stopped := checkout.git.commit_of("REBASE_HEAD"):
        with checkout.open() as repo:
            name = next(iter(PATCH_FILE.findall(mail.of_commit(repo.commit(stopped)).message)), None)
    problem = f"stopped the rebase: {str(failure)[:300]}"
    if files := checkout.git.conflicts():
        problem = f"conflicts in {', '.join(files)}"
    return RebaseConflictError(problem, folder=checkout.folder, patch_name=name, conflicts=files)


def abort(checkout: Checkout) -> None:
    """Go back to the saved series. Resolved conflicts stay on a branch, and other edits where they are."""
    rebase = _under_way(checkout)
    if rebase.resolution:
        checkout.keep(rebase.resolution.resolved)
    edits = checkout.git.run("diff-files", "-0", "--patch", "--binary", "--diff-filter=M")[0]
    checkout.rewind()
    with suppress(GitFailure):  # there are none, or they fit only the new base and are in the backup
        checkout.git.run("apply", data=edits)
    checkout.update(rebase=None)
