"""Writes the commits of a branch, or of a user's own checkout, as patches that give the same trees."""

from collections.abc import Sequence
from pathlib import Path

from buildtool.errors import UsageError
from buildtool.source import mail
from buildtool.source.gitstore import GitStore
from buildtool.source.mail import PatchDescription
from buildtool.source.patches import Patch
from buildtool.source.user_checkout import MOST_COMMITS, UNCOMMITTED, UserCheckout


def read_commits_as_patches(git: GitStore, base: str, head: str) -> list[Patch]:
    """Return a patch for each commit from `base` to `head`. A merge of the base stands for all the work before it."""
    descendants = set(git.run_for_text("rev-list", "--ancestry-path", f"{base}..{head}").split())
    first_parents = git.run_for_text("rev-list", "--first-parent", "--reverse", f"{base}..{head}").split()
    commits = [commit for commit in first_parents if commit in descendants]
    if len(commits) > MOST_COMMITS:
        raise UsageError(
            f"The branch is {len(commits):,} commits past its base; the limit is {MOST_COMMITS:,}.",
            "Name a later commit with --base. To build the branch with no patch, name the branch itself.",
            id="too-many-commits",
        )
    return _format_steps(
        git, git.tree_of(base), [(git.tree_of(commit), _describe(git, commit)) for commit in commits]
    )


def read_checkout_as_patches(git: GitStore, checkout: UserCheckout) -> list[Patch]:
    """Return a patch for each of a checkout's own commits, and last one for its uncommitted work."""
    steps = []
    for step in checkout.series.steps:
        # The name of a commit's step starts with its hash.
        commit = None if step.name == UNCOMMITTED else git.find_pinned_commit(step.name.split()[0])
        steps.append((step.tree, _describe(git, commit) if commit else PatchDescription(step.name, {})))
    return _format_steps(git, checkout.series.base_tree, steps)


def _describe(git: GitStore, commit: str) -> PatchDescription:
    """Return the message and the author of a commit in the store."""
    fields = git.run_for_text("log", "-1", "--format=%an%x00%ae%x00%aD%x00%B", commit)
    name, email, date, message = fields.split("\0", 3)
    return PatchDescription(
        message, {"GIT_AUTHOR_NAME": name, "GIT_AUTHOR_EMAIL": email, "GIT_AUTHOR_DATE": date}
    )


def _format_steps(
    git: GitStore, base_tree: str, steps: Sequence[tuple[str, PatchDescription]]
) -> list[Patch]:
    """Return a numbered patch from each tree to the next. A step that changes nothing is left out."""
    patches: list[Patch] = []
    earlier_tree = base_tree
    for tree, description in steps:
        if tree != earlier_tree:
            parent = git.make_commit(earlier_tree, [], "The parent")
            name = mail.patch_file_name(len(patches) + 1, description.subject)
            patches.append(Patch(Path(name), mail.format_patch(git, tree, parent, description)))
        earlier_tree = tree
    return patches
