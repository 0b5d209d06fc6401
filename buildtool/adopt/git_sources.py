"""Reading a checkout, or the URL of a branch, a tag or a pull request, as a source with patches."""

import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.errors import SourceError, UsageError
from buildtool.patching import commit_patches
from buildtool.privacy import redaction
from buildtool.recipe.schema import Pin
from buildtool.source import deepen, fetch, user_checkout
from buildtool.source.gitstore import GitFailure, GitStore, remote_environment
from buildtool.source.patches import Patch
from buildtool.system import process

_REPOSITORY = r"(?P<repo>(?:https?|file)://\S+?)"
_PULL_REQUEST_URL = re.compile(rf"{_REPOSITORY}/(?:pulls?|-/merge_requests)/(?P<name>[0-9]+)([/#?.]\S*)?")
_FIXED_COMMIT_URL = re.compile(
    rf"{_REPOSITORY}/(?:-/)?(?:releases/tag|commit)/(?P<name>[^\s/?#]+)/?([?#]\S*)?"
)
# GitHub's, GitLab's and Gitea's pages of a branch.
_BRANCH_URL = re.compile(rf"{_REPOSITORY}/(?:(?:-/)?tree|commits|src/branch)/(?P<name>[^\s?#]+?)/?([?#]\S*)?")
_REPOSITORY_URL = re.compile(r"(?P<repo>(?:[a-z]+://|\w+@[\w.-]+:)[^\s#?]+?)/?(?:#(?P<name>\S+))?")
_TAG_LOOKUP_SECONDS = 10


def is_git_url(argument: str) -> bool:
    """Return whether an argument is the address of a repository, or of a page of one."""
    return bool(re.fullmatch(r"([a-z]+://|\w+@[\w.-]+:)\S+", argument))


def read_git_url(url: str, base: str | None, default_pin: Pin, skeleton: RecipeSkeleton) -> None:
    """Add the source that a URL names. Of a branch, the commits since `base` or since upstream become patches."""
    if redaction.redact(url) != url and url.startswith("http"):
        raise UsageError(
            "The address holds a login or a token, and a recipe is meant to be shared.",
            "Give the address without it, and leave the login to git's credential helper.",
            id="adopt-url-with-secret",
        )
    if pull_request := _PULL_REQUEST_URL.fullmatch(url):
        skeleton.add_source({"repo": pull_request["repo"], "pr": pull_request["name"]}, url)
        return
    if fixed := _FIXED_COMMIT_URL.fullmatch(url):
        selector = "commit" if "/commit/" in url else "tag"
        skeleton.add_source({"repo": fixed["repo"], selector: fixed["name"]}, url)
        return
    parts = _BRANCH_URL.fullmatch(url) or _REPOSITORY_URL.fullmatch(url)
    if parts is None or re.search(
        r"/(blob|raw|compare)/|\.(sh|service|ya?ml|ini|patch|diff)$", parts["repo"]
    ):
        raise UsageError(
            f"{url} is not the address of a repository, a branch, a tag, a commit or a pull request.",
            "For a file, download it and give its path.",
            id="adopt-url-not-understood",
        )
    _read_branch(parts["repo"], unquote(parts["name"] or ""), base, default_pin, skeleton)


def _read_branch(repo: str, name: str, base: str | None, default_pin: Pin, skeleton: RecipeSkeleton) -> None:
    """Add the commit that a branch grew from as the source, and the branch's own commits as patches."""
    git = GitStore()
    head = _fetch_named_commit(git, repo, name)
    upstream_head = (
        _fetch_named_commit(git, repo, base) if base else _fetch_upstream(git, default_pin, skeleton)
    )
    try:
        with git.locked_for_writing():
            deepen.fetch_history_between(git, upstream_head, head, [repo, default_pin.repo])
        base_commit = git.run_for_text("merge-base", upstream_head, head)
    except (GitFailure, SourceError) as error:
        raise UsageError(
            f"Can't tell which commits of {repo} are its own, since no history in common with "
            f"{base or 'upstream'} could be fetched.",
            "Name the branch, the tag or the commit that it grew from with --base.",
            id="checkout-base-unknown",
        ) from error
    git.pin_commit(base_commit)
    skeleton.add_source({"repo": repo if base else default_pin.repo, "commit": base_commit}, repo)
    if not base and repo != default_pin.repo:
        skeleton.source["mirrors"] = repo
    _add_patches(commit_patches.read_commits_as_patches(git, base_commit, head), skeleton)


def _fetch_named_commit(git: GitStore, repo: str, name: str) -> str:
    """Fetch the commit of a branch, a tag or a hash, or with no name that of the default branch."""
    if name:
        return fetch.fetch_pin(git, fetch.pin_for_name(git, repo, name), None, fresh=True)
    try:
        commit = fetch.look_up_remote_ref(git, repo, "HEAD")
        if commit is None:
            raise GitFailure("it has no default branch")
    except GitFailure as failure:
        raise fetch.unreachable_remote_error(repo, "its default branch", failure) from failure
    return fetch.fetch_commit(git, repo, commit)


def _fetch_upstream(git: GitStore, default_pin: Pin, skeleton: RecipeSkeleton) -> str:
    """Fetch upstream's newest commit, or the default pin if upstream can't be reached."""
    try:
        return _fetch_named_commit(git, default_pin.repo, "")
    except SourceError:
        skeleton.note_assumed(
            "every commit after the default pin is the branch's own, since upstream can't be asked"
        )
        return fetch.fetch_pin(git, default_pin, None)


def read_checkout(folder: Path, base: str | None, default_pin: Pin, skeleton: RecipeSkeleton) -> None:
    """Add the commit that a checkout grew from as the source, and its commits and uncommitted work as patches."""
    git = GitStore()
    checkout = user_checkout.read_user_checkout(git, folder, base, [str(default_pin.commit)])
    checkout.require_known_base()
    base_commit = checkout.series.base.commit
    # The checkout is only a mirror. As the repo, it would make `follow` take the user's commits for upstream's.
    repo = _find_remote_with(checkout.folder, base_commit)
    if repo is None:
        repo = default_pin.repo
        skeleton.note_assumed(f"upstream is {repo}, since no remote with a public address has the base")
    source = {"repo": repo, "commit": base_commit, "mirrors": str(checkout.folder)}
    if tags := _ask_checkout(checkout.folder, "tag", "--points-at", base_commit, "--list", "b[0-9]*"):
        source["tag"] = tags[0]
    skeleton.add_source(source, str(folder))
    _add_patches(commit_patches.read_checkout_as_patches(git, checkout), skeleton)
    if any(checkout.folder.glob("*/CMakeCache.txt")):
        skeleton.note_not_carried(
            "the options in the checkout's build folder: give the script that runs cmake too"
        )


def _ask_checkout(folder: Path, *args: str) -> list[str]:
    """Return the words that a git command prints in a checkout, or none if it fails."""
    result = process.run_captured(["git", "-C", str(folder), *args], env=remote_environment())
    return result.output.split() if result.ok else []


def _find_remote_with(folder: Path, commit: str) -> str | None:
    """Return the address of a checkout's remote that has a commit, by preference upstream's."""
    refs = _ask_checkout(
        folder, "for-each-ref", "--format=%(refname:lstrip=2)", "--contains", commit, "refs/remotes"
    )
    urls = []
    for remote in sorted(
        {ref.partition("/")[0] for ref in refs}, key=lambda name: (name != "upstream", name)
    ):
        # A recipe is shared, so the address as it is written goes before this machine's `insteadOf` of it.
        urls += _ask_checkout(folder, "config", "--get", f"remote.{remote}.url")
        urls += _ask_checkout(folder, "remote", "get-url", remote)
    public_urls = [url for url in urls if is_git_url(url) and redaction.redact(url) == url]
    upstream_urls = [url for url in public_urls if re.search(r"(ggml-org|ggerganov)/llama\.cpp", url)]
    return next(iter(upstream_urls + public_urls), None)


def _add_patches(patches: list[Patch], skeleton: RecipeSkeleton) -> None:
    skeleton.new_patches |= {patch.name: patch.content for patch in patches}


def add_release_tag(skeleton: RecipeSkeleton) -> None:
    """Add to a pinned commit the tag such as b6500 that its repository has for it, if it can be asked.

    The build takes its number for `--version` from that tag. It is looked up here, once, so that a build's key
    depends on the recipe alone.
    """
    commit = skeleton.source.get("commit")
    if not commit or {"tag", "branch", "pr"}.intersection(skeleton.source):
        return
    with suppress(GitFailure):
        listing = GitStore().run_with_remote(
            "ls-remote", "--tags", "--", skeleton.source["repo"], "b[0-9]*", timeout=_TAG_LOOKUP_SECONDS
        )
        if tag := re.search(rf"^{commit}\w*\trefs/tags/(b[0-9]+)(\^\{{\}})?$", listing, re.MULTILINE):
            skeleton.source["tag"] = tag[1]
