"""Finds the newest of the tags that have the same form as a recipe's tag."""

import re
from pathlib import Path

from buildtool import events, store
from buildtool.errors import UsageError
from buildtool.source import fetch
from buildtool.source.gitstore import Git, GitFailure, GitStore, create_bare

_HASH = r"(?<![0-9A-Za-z])g?[0-9a-f]{7,40}(?![0-9A-Za-z])"  # `git describe` puts a g before it


def newest_alike(git: GitStore, repo: str, tag: str, commit: str) -> str:
    """Return the newest tag that differs from `tag`, which is at `commit`, only in its numbers and hashes.

    Numbers order the tags, as in b7000 and b7100. A hash has no order, so tags with one are ordered by ancestry.
    """
    words = re.split(_HASH, tag)
    form = _HASH.join(re.sub("[0-9]+", "[0-9]+", re.escape(word)) for word in words)
    try:
        listed = git.remote("ls-remote", "--tags", "--", repo)
        # An annotated tag is listed twice. The second line, which ends in ^{}, has its commit.
        lines = re.findall(rf"(?m)^(\w+)\trefs/tags/({form})(?:\^\{{\}})?$", listed)
        commits = {name: tagged for tagged, name in lines}
        if len(words) == 1:
            return max(commits, key=_numbers, default=tag)
        if set(commits.values()) <= {commit}:
            return tag
        with store.scratch("tags") as work, events.step("Fetch the history of the tags"):
            history = _History(work / "git", repo, common_start=re.split("[0-9]", words[0])[0])
            return _newest_by_ancestry(history, commits, tag, commit)
    except GitFailure as failure:
        raise fetch.unreachable(repo, "its tags", failure) from failure


class _History(Git):
    """A temporary repository with the commits of some tags and, if the server can leave them out, no files."""

    def __init__(self, path: Path, repo: str, common_start: str) -> None:
        self.path = path
        create_bare(path)
        remote = ("-c", f"remote.tags.url={repo}", "-c", "remote.tags.promisor=true")
        flags = ("--quiet", "--no-tags", "--update-shallow", "--filter=tree:0")
        self.remote(*remote, "fetch", *flags, "tags", f"+refs/tags/{common_start}*:refs/tags/{common_start}*")

    def ancestors(self, commits: set[str]) -> set[str]:
        """Return every commit that comes before any of these."""
        parents = "".join(f"{commit}^@\n" for commit in commits)
        return set(self.text("rev-list", "--stdin", data=parents.encode()).split())

    def time_of(self, commit: str) -> int:
        return int(self.text("log", "-1", "--format=%ct", commit))


def _newest_by_ancestry(history: _History, commits: dict[str, str], tag: str, pin: str) -> str:
    """Return the tag that no other descends from. A fork that is rebased has several, and then numbers decide."""
    superseded = history.ancestors(set(commits.values()))
    tips = {name: commit for name, commit in commits.items() if commit not in superseded}
    highest = max(map(_numbers, tips))
    tips = {name: commit for name, commit in tips.items() if _numbers(name) == highest}
    if len(set(tips.values())) > 1 and pin in commits.values():
        # A line that ended before the pin was made has been abandoned.
        tips = {
            name: commit
            for name, commit in tips.items()
            if history.time_of(commit) >= history.time_of(pin) or history.is_ancestor(pin, commit)
        } or tips
    if len(set(tips.values())) > 1:
        raise UsageError(
            f"The newest tag can't be told, since none of these descends from another: {', '.join(sorted(tips)[-8:])}.",
            "Name the tag to move to with --onto.",
        )
    return tag if pin in tips.values() else max(tips)


def _numbers(tag: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", re.sub(_HASH, "", tag))]
