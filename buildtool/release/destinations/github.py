"""A release on GitHub as a destination. Each file is an asset of the release."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from buildtool import events
from buildtool.errors import PublishError, UsageError
from buildtool.net import retrying
from buildtool.net.write_lease import WriteLease
from buildtool.release.archives import tarballs
from buildtool.release.destinations import github_api, web
from buildtool.release.destinations.github_api import GitHubUnavailableError, parse_json
from buildtool.release.destinations.github_lease import LEASE_ASSET_NAME, LeaseAsset
from buildtool.state import store

_DEFAULT_TAG = "builds"
# An asset can't be overwritten, so its replacement is first uploaded under a name with this suffix.
_REPLACEMENT_SUFFIX = ".new"
_DOWNLOAD_HEADERS = {"Accept": "application/octet-stream"}
_UPLOAD_HEADERS = {"Content-Type": "application/octet-stream"}
_MAX_ASSETS = 1000
# This is the text of a release that buildtool created. A draft with another text is left for the user to publish.
_OWN_RELEASE_TEXT = "Builds published by buildtool. `index.json` lists them."


class GitHubRelease:
    """A `Destination` that keeps its files as the assets of one release on GitHub."""

    def __init__(self, repository_and_tag: str) -> None:
        """Take OWNER/REPO or OWNER/REPO@TAG. No request is sent yet."""
        match = re.fullmatch(r"(\w[\w.-]*/\.?\w[\w.-]*)(?:@(\S+))?", repository_and_tag, re.ASCII)
        if not match:
            raise UsageError(
                f"github:{repository_and_tag} names no repository.",
                "Write github:OWNER/REPO or github:OWNER/REPO@TAG.",
                id="github-repository-invalid",
            )
        repository = match[1]
        self._api = github_api.GitHubApi()
        self._tag = match[2] or _DEFAULT_TAG
        self._location = f"github:{repository}@{self._tag}"
        self._releases_url = f"{self._api.base_url}/repos/{repository}/releases"
        self._new_tag_hint = f"Publish under a new tag, with --to github:{repository}@TAG."
        self._lease = WriteLease(LeaseAsset(self._api, lambda: self._release), self._location)

    @cached_property
    def _release(self) -> dict[str, Any] | None:
        """The release as GitHub describes it, or None if it doesn't exist."""
        tag_url = f"{self._releases_url}/tags/{quote(self._tag, safe='')}"
        response = self._api.request("GET", tag_url, allowed_statuses=(404,))
        if response.ok:
            return dict(parse_json(response))
        # A draft has no tag yet, and shows only in the list of all releases.
        drafts = [
            release
            for release in self._api.iter_listing(self._releases_url)
            if release["tag_name"] == self._tag
        ]
        # Runs that each created a draft at the same time all choose the first.
        return min(drafts, key=lambda release: release["id"], default=None)

    @cached_property
    def _assets(self) -> dict[str, dict[str, Any]]:
        """The release's assets by name, including those whose upload did not finish."""
        if not self._release:
            return {}
        assets_url = f"{self._releases_url}/{self._release['id']}/assets"
        assets = self._api.iter_listing(assets_url)
        return {asset["name"]: asset for asset in assets if asset["name"] != LEASE_ASSET_NAME}

    def _forget_release(self) -> None:
        """Have the next use of `_release` ask GitHub again."""
        vars(self).pop("_release", None)

    def _forget_assets(self) -> None:
        """Have the next use of `_assets` ask GitHub again."""
        vars(self).pop("_assets", None)

    def _find_asset(self, name: str) -> dict[str, Any] | None:
        """Return the fully uploaded asset that holds a file, or None.

        If a run was killed while it replaced the asset, only the replacement may be left.
        """
        for asset_name in (name, name + _REPLACEMENT_SUFFIX):
            asset = self._assets.get(asset_name)
            if asset and asset["state"] == "uploaded":
                return asset
        return None

    def _is_own_draft(self) -> bool:
        """Return whether the release is a draft that buildtool created."""
        if not self._release or not self._release.get("draft"):
            return False
        return self._release.get("body") == _OWN_RELEASE_TEXT

    def locate(self, name: str) -> str:
        """Return the URL that a browser downloads a file from, or a github: address if there is no such file."""
        asset = self._find_asset(name) or {}
        url = str(asset.get("browser_download_url", f"{self._location}/{name}"))
        if self._is_own_draft():
            # Give the URL that the file will have once `finish` has created the tag.
            return re.sub(r"/untagged-\w+/", lambda _: f"/{quote(self._tag)}/", url)
        return url

    def read(self, name: str) -> bytes | None:
        """Return the content of a small file, or None if there is no such file."""

        def attempt() -> bytes | None:
            asset = self._find_asset(name)
            if asset is None:
                return None
            response = self._api.request(
                "GET", asset["url"], headers=_DOWNLOAD_HEADERS, allowed_statuses=(404,)
            )
            if response.ok:
                return response.content
            self._forget_assets()
            raise GitHubUnavailableError(
                f"{name} of {self._location} was replaced while it was read.",
                "Run again.",
                id="github-asset-replaced",
            )

        return retrying.call_with_retries(attempt)

    def fetch(self, name: str, sha256: str | None) -> Path:
        """Download a large file, and return its path on this machine."""
        asset = self._find_asset(name)
        if asset is None:
            raise PublishError(
                f"{self._location} has no asset {name}.", "Publish it again.", id="published-file-missing"
            )
        return web.download_file(asset["url"], sha256, self._api.headers | _DOWNLOAD_HEADERS)

    def require_writable(self) -> None:
        """Raise `PublishError` if the token is missing or refused, or the release is immutable."""
        if not self._api.token:
            raise PublishError(
                "Publishing to GitHub needs a token.",
                "Set GITHUB_TOKEN or GH_TOKEN.",
                id="github-token-missing",
            )
        # This request fails if the token is not valid, or can't see the repository.
        self._api.request("GET", f"{self._releases_url}?per_page=1")
        if self.is_immutable():
            raise PublishError(
                f"{self._location} is an immutable release, so nothing in it can be added or changed.",
                f"{self._new_tag_hint} If you create that release as a draft, "
                "builds and evidence can be added to it until you publish it.",
                id="github-release-immutable",
            )

    def is_immutable(self) -> bool:
        """Return whether the release exists, and nothing in it can be changed."""
        return bool(self._release and self._release.get("immutable"))

    def is_nearly_full(self) -> bool:
        """Return whether a run that publishes many builds might pass GitHub's limit on the number of assets."""
        return len(self._assets) > _MAX_ASSETS // 2

    def require_room(self, names: Sequence[str]) -> None:
        """Raise `PublishError` if adding these files would pass GitHub's limit on the number of assets."""
        # While an asset is being replaced, the release holds its replacement and the lease too.
        if len({*self._assets, *names}) + 2 > _MAX_ASSETS:
            raise PublishError(
                f"{self._location} has {len(self._assets):,} assets, "
                f"and GitHub allows {_MAX_ASSETS:,} in a release.",
                f"Add --keep N, to delete all but the last N releases of each kind. {self._new_tag_hint}",
                id="github-release-full",
            )

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Keep out the other runs, and create the release if it is missing.

        Use this only in a function that is `restarted_for_lease`.
        """
        with store.named_lock(f"github-{store.digest_json(self._location)[:16]}", self._location):
            if self._release is None:
                self._create_draft()
            with self._lease.hold_if_needed():
                self._forget_assets()
                yield

    def _create_draft(self) -> None:
        """Create the release if it is missing. Only a draft takes assets where releases are immutable."""
        fields = {"tag_name": self._tag, "name": self._tag, "body": _OWN_RELEASE_TEXT, "draft": True}

        def attempt() -> None:
            # A failed attempt may have created the release all the same, and so may another run. Drafts can share
            # a tag, so a blind retry could create a second.
            self._forget_release()
            if self._release:
                return
            response = self._api.request_once(
                "POST", self._releases_url, json=fields, allowed_statuses=(422,)
            )
            self._forget_release()
            if response.ok:
                created_release = parse_json(response)
                if self._release is None:
                    self._release = created_release
                elif self._release["id"] != created_release["id"]:
                    self._api.request("DELETE", created_release["url"], allowed_statuses=(404,))
            elif not self._release:
                raise PublishError(
                    f"Can't create {self._location}: {response.text[:300]}",
                    "Check the tag's name.",
                    id="github-release-not-created",
                )

        retrying.call_with_retries(attempt)

    def finish(self) -> None:
        """Publish the release, if it is a draft that buildtool created."""
        if not (self._release and self._is_own_draft()):
            return
        changes = {"tag_name": self._tag, "draft": False, "make_latest": "false"}
        response = self._api.request("PATCH", self._release["url"], json=changes, allowed_statuses=(422,))
        if not response.ok:
            raise PublishError(
                f"GitHub refused to publish the draft {self._location}: {response.text[:300]}",
                f"{self._new_tag_hint} The tag of an immutable release can't be used again.",
                id="github-draft-not-published",
            )
        published_release = parse_json(response)
        self._release = published_release
        if published_release.get("immutable"):
            events.note(f"{self._location} is now immutable, so the next builds need another tag.")

    def list_names(self) -> list[str]:
        """Return the names of the files, in the order in which they were uploaded."""
        oldest_first = sorted(self._assets.values(), key=lambda asset: asset["id"])
        names = [asset["name"].removesuffix(_REPLACEMENT_SUFFIX) for asset in oldest_first]
        return [name for name in names if self.has(name)]

    def has(self, name: str) -> bool:
        """Return whether a file of that name has been fully uploaded."""
        return self._find_asset(name) is not None

    def sha256_of(self, name: str) -> str:
        """Return the hash of an existing file. The file is downloaded if GitHub doesn't state its hash."""
        asset = self._find_asset(name) or {}
        digest = str(asset.get("digest"))
        if digest.startswith("sha256:"):
            return digest.removeprefix("sha256:")
        # Older assets and older servers have no digest.
        return store.cached_sha256(self.fetch(name, None))

    def put(self, name: str, file: Path) -> None:
        """Upload a file. An asset that it replaces is deleted only after the upload has finished."""
        # An archive's name stands for its content, so its long upload needs no lease.
        if not name.endswith(tarballs.SUFFIX):
            self._lease.require()
        old_asset = self._find_asset(name)
        if old_asset is None:
            self._upload_asset(name, file)
            return
        replacement_name = name + _REPLACEMENT_SUFFIX
        if old_asset["name"] == replacement_name:
            # Finish the replacement that a killed run began.
            self._rename_asset(replacement_name, name)
        self._delete_asset(replacement_name)
        self._upload_asset(replacement_name, file)
        self._lease.require()
        self._rename_asset(replacement_name, name)

    def delete(self, name: str) -> None:
        """Delete a file, if it exists."""
        self._lease.require()
        self._delete_asset(name + _REPLACEMENT_SUFFIX)
        self._delete_asset(name)

    def _delete_asset(self, name: str) -> None:
        """Delete an asset, if it exists."""
        asset = self._assets.pop(name, None)
        if asset:
            self._api.request("DELETE", asset["url"], allowed_statuses=(404,))

    def _rename_asset(self, old_name: str, new_name: str) -> None:
        """Rename an asset, after deleting any asset that has the new name."""
        self._delete_asset(new_name)
        asset = self._assets.pop(old_name)
        response = self._api.request("PATCH", asset["url"], json={"name": new_name})
        self._assets[new_name] = parse_json(response)

    def _upload_asset(self, name: str, file: Path) -> None:
        """Upload a file as a new asset, and check that the release then holds the same bytes."""
        retrying.call_with_retries(lambda: self._try_upload(name, file))
        if name not in self._assets or self.sha256_of(name) != store.compute_sha256(file):
            raise PublishError(
                f"{self._location} doesn't hold the bytes that were uploaded as {name}.",
                "Check that nothing else publishes there at the same time, delete that asset, and run again.",
                id="github-upload-mismatch",
            )

    def _try_upload(self, name: str, file: Path) -> None:
        """Make one attempt to upload a file, unless the release turns out to have an asset of that name."""
        assert self._release
        # A failed attempt may have arrived all the same, or another run may have uploaded the file.
        if self._is_uploaded(name):
            return
        # A failed upload leaves an empty asset that holds the name.
        self._delete_asset(name)
        upload_url = self._release["upload_url"].partition("{")[0]
        url = f"{upload_url}?name={quote(name)}"
        try:
            with events.step(f"Upload {name}"):
                response = self._api.request_once(
                    "POST", url, body=file, headers=_UPLOAD_HEADERS, allowed_statuses=(422,)
                )
        except GitHubUnavailableError:
            self._forget_assets()
            raise
        if response.ok:
            asset = parse_json(response)
            self._assets[asset["name"]] = asset
            return

        self._forget_assets()
        if self._is_uploaded(name):
            return
        # If the name is taken by an upload that has not finished, the next attempt replaces that upload.
        error_class = GitHubUnavailableError if name in self._assets else PublishError
        raise error_class(
            f"GitHub refused {name}: {response.text[:300]}", "Check the release.", id="github-upload-refused"
        )

    def _is_uploaded(self, name: str) -> bool:
        """Return whether an asset of exactly this name has been fully uploaded."""
        return self._assets.get(name, {}).get("state") == "uploaded"
