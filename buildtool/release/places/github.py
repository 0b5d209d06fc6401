"""The assets of one release on GitHub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from buildtool import events, store
from buildtool.errors import PublishError, UsageError
from buildtool.release.places import github_api, web
from buildtool.release.places.github_api import Unavailable, parsed

DEFAULT_TAG = "builds"
_NEW = "{}.new"  # an asset can't be overwritten, so its successor is uploaded under this name first
_CONTENT = {"Accept": "application/octet-stream"}


class GitHub:
    def __init__(self, given: str) -> None:
        match = re.fullmatch(r"(\w[\w.-]*/\.?\w[\w.-]*)(?:@(\S+))?", given, re.ASCII)
        if not match:
            raise UsageError(
                f"github:{given} names no repository.", "Write github:OWNER/REPO or github:OWNER/REPO@TAG."
            )
        self._api, self._tag = github_api.Api(), match[2] or DEFAULT_TAG
        self._name = f"github:{match[1]}@{self._tag}"
        self._releases = f"{self._api.base}/repos/{match[1]}/releases"

    @cached_property
    def _release(self) -> dict[str, Any] | None:
        response = self._api.call("GET", f"{self._releases}/tags/{quote(self._tag, safe='')}", also=(404,))
        if response.ok:
            return dict(parsed(response))
        # A draft has no tag yet, and shows only in the list.
        return next((each for each in self._api.pages(self._releases) if each["tag_name"] == self._tag), None)

    @cached_property
    def _assets(self) -> dict[str, dict[str, Any]]:
        listed = self._api.pages(f"{self._releases}/{self._release['id']}/assets") if self._release else ()
        return {asset["name"]: asset for asset in listed}

    def _find(self, name: str) -> dict[str, Any] | None:
        """A whole asset. Only its successor may be left, if a run was killed while it replaced it."""
        found = (self._assets.get(each) for each in (name, _NEW.format(name)))
        return next((asset for asset in found if asset and asset["state"] == "uploaded"), None)

    def locate(self, name: str) -> str:
        return str((self._find(name) or {}).get("browser_download_url", f"{self._name}/{name}"))

    def read(self, name: str) -> bytes | None:
        asset = self._find(name)
        return self._api.call("GET", asset["url"], headers=_CONTENT).content if asset else None

    def fetch(self, name: str, sha256: str | None) -> Path:
        if not (asset := self._find(name)):
            raise PublishError(f"{self._name} has no asset {name}.", "Publish it again.")
        return web.fetch(asset["url"], sha256, self._api.headers | _CONTENT)

    def require_writable(self) -> None:
        if not self._api.token:
            raise PublishError("Publishing to GitHub needs a token.", "Set GITHUB_TOKEN or GH_TOKEN.")
        self._api.call("GET", f"{self._releases}?per_page=1")

    @contextmanager
    def writing(self) -> Iterator[None]:
        with store.lock(f"github-{store.digest(self._name)[:16]}", self._name):
            if self._release is None:
                body = {"tag_name": self._tag, "name": self._tag, "make_latest": "false"}
                response = self._api.call(
                    "POST", self._releases, json=body, also=(422,)
                )  # 422: made meanwhile
                del self._release
                if self._release is None:
                    raise PublishError(
                        f"Can't create {self._name}: {response.text[:300]}", "Check the tag's name."
                    )
            vars(self).pop("_assets", None)
            yield

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def sha256(self, name: str) -> str:
        digest = str((self._find(name) or {}).get("digest"))  # older assets and servers have none
        return digest[7:] if digest.startswith("sha256:") else store.sha256(self.fetch(name, None))

    def put(self, name: str, file: Path) -> None:
        successor = _NEW.format(name)
        if (old := self._find(name)) is None:
            self._upload(name, file)
            return
        if old["name"] == successor:
            self._rename(successor, name)
        self._delete(successor)
        self._upload(successor, file)
        self._rename(successor, name)

    def _delete(self, name: str) -> None:
        if asset := self._assets.pop(name, None):
            self._api.call("DELETE", asset["url"], also=(404,))

    def _rename(self, old: str, new: str) -> None:
        self._delete(new)
        self._assets[new] = parsed(self._api.call("PATCH", self._assets.pop(old)["url"], json={"name": new}))

    def _upload(self, name: str, file: Path) -> None:
        assert self._release
        url = f"{self._release['upload_url'].partition('{')[0]}?name={quote(name)}"
        headers, failure = {"Content-Type": "application/octet-stream"}, None
        for attempt in range(github_api.ATTEMPTS):
            self._delete(name)  # a failed upload leaves an empty asset that holds the name
            try:
                with events.step(f"Upload {name}"):
                    response = self._api.once("POST", url, file=file, headers=headers, also=(422,))
                failure = PublishError(f"GitHub refused {name}: {response.text[:300]}", "Check the release.")
            except Unavailable as error:
                failure = error
                github_api.pause(attempt)
            else:
                if response.ok:
                    asset = parsed(response)
                    self._assets[asset["name"]] = asset
                    break
            del self._assets  # the upload may have arrived all the same, or someone else's
            if self._assets.get(name, {}).get("state") == "uploaded":
                break
        else:
            assert failure
            raise failure
        if name not in self._assets or self.sha256(name) != store.sha256_afresh(file):
            raise PublishError(
                f"{self._name} doesn't hold the bytes that were uploaded as {name}.",
                "Check that nothing else publishes there at the same time, delete that asset, and run again.",
            )
