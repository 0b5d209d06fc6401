"""Finds the newest of the tags that have the same form as a recipe's tag."""

import re
from pathlib import Path

from buildtool import events
from buildtool.errors import UsageError
from buildtool.source import fetch
from buildtool.source.gitstore import Git, GitFailure, GitStore, create_bare_repository
from buildtool.state import store

_HASH = r"(?<![0-9A-Za-z])g?[0-9a-f]{7,40}(?![0-9A-Za-z])"  # `git describe` puts a g before it


def newest_similar_tag(git: GitStore, repo: str, tag: str, commit: str) -> str:
    """Return the newest tag that differs from `tag`, which is at `commit`, only in its numbers and hashes.

    Numbers order the tags, as in b7000 and b7100. A hash has no order, so tags with one are ordered by ancestry.
    """
    parts_between_hashes = re.split(_HASH, tag)
    tag_pattern = _HASH.join(re.sub("[0-9]+", "[0-9]+", re.escape(part)) for part in parts_between_hashes)
    has_hash = len(parts_between_hashes) > 1
    try:
        listing = git.run_with_remote("ls-remote", "--tags", "--", repo)
        # An annotated tag is listed twice. The second line, which ends in ^{}, has its commit.
        matches = re.findall(rf"(?m)^(\w+)\trefs/tags/({tag_pattern})(?:\^\{{\}})?$", listing)
        commits_by_tag = {name: tagged_commit for tagged_commit, name in matches}
        if not has_hash:
            return max(commits_by_tag, key=_numbers_in, default=tag)
        if set(commits_by_tag.values()) <= {commit}:
            return tag
        common_start = re.split("[0-9]", parts_between_hashes[0])[0]
        with store.scratch_folder("tags") as scratch, events.step("Fetch the history of the tags"):
            history = _TagHistory(scratch / "git", repo, common_start)
            return _newest_by_ancestry(history, commits_by_tag, tag, commit)
    except GitFailure as failure:
        raise fetch.unreachable_remote_error(repo, "its tags", failure) from failure


class _TagHistory(Git):
    """A temporary repository with the commits of some tags and, if the server can leave them out, no files."""

    def __init__(self, path: Path, repo: str, common_start: str) -> None:
        self.path = path
        create_bare_repository(path)
        remote = ("-c", f"remote.tags.url={repo}", "-c", "remote.tags.promisor=true")
        flags = ("--quiet", "--no-tags", "--update-shallow", "--filter=tree:0")
        self.run_with_remote(
            *remote, "fetch", *flags, "tags", f"+refs/tags/{common_start}*:refs/tags/{common_start}*"
        )

    def ancestors(self, commits: set[str]) -> set[str]:
        """Return every commit that comes before any of these."""
        parents = "".join(f"{commit}^@\n" for commit in commits)
        return set(self.run_for_text("rev-list", "--stdin", data=parents.encode()).split())

    def commit_time(self, commit: str) -> int:
        """Return a commit's date in seconds since 1970."""
        return int(self.run_for_text("log", "-1", "--format=%ct", commit))


def _newest_by_ancestry(
    history: _TagHistory, commits_by_tag: dict[str, str], pinned_tag: str, pinned_commit: str
) -> str:
    """Return the tag that no other descends from. A fork that is rebased has several, and then numbers decide."""

    def is_abandoned(commit: str) -> bool:
        """Return whether a line of history ended before the pinned commit was made, and doesn't hold it."""
        is_older = history.commit_time(commit) < history.commit_time(pinned_commit)
        return is_older and not history.is_ancestor(pinned_commit, commit)

    superseded = history.ancestors(set(commits_by_tag.values()))
    tips = {name: commit for name, commit in commits_by_tag.items() if commit not in superseded}
    highest_numbers = max(map(_numbers_in, tips))
    tips = {name: commit for name, commit in tips.items() if _numbers_in(name) == highest_numbers}
    if len(set(tips.values())) > 1 and pinned_commit in commits_by_tag.values():
        live_tips = {name: commit for name, commit in tips.items() if not is_abandoned(commit)}
        tips = live_tips or tips
    if len(set(tips.values())) > 1:
        names = ", ".join(sorted(tips)[-8:])
        raise UsageError(
            f"Can't tell which tag is the newest, since none of these descends from another: {names}.",
            "Name the tag to move to with --onto.",
            id="newest-tag-ambiguous",
        )
    return pinned_tag if pinned_commit in tips.values() else max(tips)


def _numbers_in(tag: str) -> list[int]:
    """Return the numbers in a tag's name, apart from the digits of a hash."""
    return [int(number) for number in re.findall("[0-9]+", re.sub(_HASH, "", tag))]
