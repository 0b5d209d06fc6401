"""The record of a GitHub release's write lease, which is an asset. GitHub lets only one run create it."""

import secrets
from collections.abc import Callable
from typing import Any

from buildtool.release.destinations.github_api import GitHubApi, parse_json

LEASE_ASSET_NAME = "buildtool-lease"


class LeaseAsset:
    """A `LeaseRecord` in a release. A record's token is the URL of its asset, which no other asset ever has."""

    def __init__(self, api: GitHubApi, get_release: Callable[[], dict[str, Any] | None]) -> None:
        """`get_release` gives the release as GitHub describes it, which exists by the time of any call here."""
        self._api = api
        self._get_release = get_release
        self._last_token: str | None = None

    @property
    def _release(self) -> dict[str, Any]:
        release = self._get_release()
        assert release
        return release

    def read(self) -> str | None:
        """Return the token of the present record, or None if the lease is free."""
        # Asking for one asset spares the rate limit, since listing them takes up to ten requests.
        if self._last_token and self._api.request("GET", self._last_token, allowed_statuses=(404,)).ok:
            return self._last_token
        assets = self._api.iter_listing(f"{self._release['url']}/assets")
        self._last_token = next((asset["url"] for asset in assets if asset["name"] == LEASE_ASSET_NAME), None)
        return self._last_token

    def try_take(self, replaced_token: str | None) -> str | None:
        """Write a record in place of the one with this token, or of none. Return its token, or None on failure."""
        if replaced_token and not self._api.request("DELETE", replaced_token, allowed_statuses=(404,)).ok:
            return None
        upload_url = self._release["upload_url"].partition("{")[0]
        response = self._api.request(
            "POST",
            f"{upload_url}?name={LEASE_ASSET_NAME}",
            body=f"Keeps the runs that publish here apart: {secrets.token_hex(16)}\n".encode(),
            headers={"Content-Type": "text/plain"},
            allowed_statuses=(422,),
        )
        if response.ok:
            return str(parse_json(response)["url"])
        if "already_exists" not in response.text:
            raise self._api.make_status_error("the upload of its lease", response)
        return None

    def free(self, token: str) -> None:
        """Delete the record."""
        self._api.request("DELETE", token, allowed_statuses=(404,))
