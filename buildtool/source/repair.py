"""Repairs the git store: every pinned commit that is whole stays, and all else is fetched or made again."""

import hashlib
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

from buildtool import events
from buildtool.errors import DamagedStoreError
from buildtool.source import git_runner
from buildtool.source.gitstore import GitFailure, GitStore
from buildtool.state import store


def repair_git_store() -> None:
    """Remove all that is damaged from the git store, and all that may refer to it."""
    git = GitStore()
    with git.locked_for_writing(), events.step("Repair the git store"):
        pinned_commits = sorted(path.name for path in git.path.glob("refs/pins/*"))
        # Without its history a commit needs nothing but its own tree.
        _write_shallow_file(git, pinned_commits)
        shutil.rmtree(git.path / "memo", ignore_errors=True)
        for path in git.path.glob("objects/[0-9a-f][0-9a-f]/*"):
            if not _is_whole_object(path):
                path.unlink(missing_ok=True)
        for stem in {path.with_suffix("") for path in git.path.glob("objects/pack/pack-*")}:
            _index_or_delete_pack(git, stem)
        for ref in git.path.glob("refs/**/*"):
            if ref.is_file() and ref.parent != git.path / "refs/pins":
                ref.unlink()
        whole_commits = [commit for commit in pinned_commits if _pin_again_if_whole(git, commit)]
        _write_shallow_file(git, whole_commits)


def _write_shallow_file(git: GitStore, commits: list[str]) -> None:
    with store.atomic_write(git.path / "shallow") as partial:
        partial.write_text("".join(f"{commit}\n" for commit in commits))


def _is_whole_object(path: Path) -> bool:
    """Return whether a loose object's content has the hash that its path spells."""
    try:
        content = zlib.decompress(path.read_bytes())
    except (OSError, zlib.error):
        return False
    return hashlib.sha1(content, usedforsecurity=False).hexdigest() == path.parent.name + path.name


def _index_or_delete_pack(git: GitStore, stem: Path) -> None:
    """Index a pack afresh, which checks every byte of it."""
    for path in stem.parent.glob(f"{stem.name}.*"):
        if path.suffix != ".pack":
            path.unlink()
    try:
        git.run("index-pack", stem.with_suffix(".pack"))
    except (GitFailure, DamagedStoreError):
        stem.with_suffix(".pack").unlink(missing_ok=True)


def _pin_again_if_whole(git: GitStore, commit: str) -> bool:
    """Pin a commit again if it is whole, and return whether it was kept.

    One of our own merges is never kept, since no remote could give it its parents.
    """
    (git.path / "refs/pins" / commit).unlink()
    with suppress(GitFailure, DamagedStoreError):
        commit_header = git.run_for_text("cat-file", "commit", commit).partition("\n\n")[0]
        is_our_merge = "\nparent " in commit_header and f"<{git_runner.COMMITTER_EMAIL}>" in commit_header
        if not is_our_merge:
            git.pin_commit(commit)
            return True
    return False
