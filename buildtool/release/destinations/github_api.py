"""A client for GitHub's REST API, with authentication, paging, rate limits and retries."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from buildtool.errors import PublishError
from buildtool.net import http_client, retrying
from buildtool.privacy.redaction import redact

if TYPE_CHECKING:
    from requests import Response

# GitHub asks for this pause after a rate limit that names none.
_LEAST_RATE_LIMIT_PAUSE_SECONDS = 60
_RERUN_HINT = "Run again: a rerun is safe."
_HINT_BY_STATUS = {
    401: "Set GITHUB_TOKEN to a valid token.",
    403: "Give the token write access to the repository's contents.",
    404: "Check the repository's name, and that GITHUB_TOKEN may see it and write its contents.",
}


class GitHubUnavailableError(PublishError, retrying.TransientError):
    """The connection or the server failed, or a rate limit is reached. The request may have taken effect."""


class GitHubApi:
    """Sends requests to GitHub, with the address and the token that the environment gives."""

    def __init__(self) -> None:
        self.base_url = (os.environ.get("GITHUB_API_URL") or "https://api.github.com").rstrip("/")
        self.token = (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN") or "").strip()
        self.headers = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}
        if self.token:
            self.headers["Authorization"] = f"Bearer {self.token}"

    def request(self, method: str, url: str, **options: Any) -> "Response":
        """Send a request that is safe to repeat, and retry it while GitHub is unavailable.

        `options` are those of `request_once`.
        """
        return retrying.call_with_retries(lambda: self.request_once(method, url, **options))

    def request_once(
        self,
        method: str,
        url: str,
        *,
        allowed_statuses: tuple[int, ...] = (),
        body: bytes | Path | None = None,
        **options: Any,
    ) -> "Response":
        """Send a request once, and return the response. `body` may be a file.

        Raises `PublishError` for an error status that is not among `allowed_statuses`.
        """
        headers = self.headers | options.pop("headers", {})
        response = _send(method, url, headers, body, options)
        wait_seconds = _rate_limit_wait_seconds(response)
        if wait_seconds is not None:
            raise self._rate_limit_error(wait_seconds)
        if response.ok or response.status_code in allowed_statuses:
            return response
        raise self.make_status_error(_describe_request(method, url), response)

    def iter_listing(self, url: str) -> Iterator[dict[str, Any]]:
        """Yield every item of a paged list. A page is requested only when its items are needed."""
        page_url: str | None = f"{url}?per_page=100"
        while page_url:
            response = self.request("GET", page_url)
            yield from parse_json(response)
            page_url = response.links.get("next", {}).get("url")

    def _rate_limit_error(self, wait_seconds: float) -> PublishError:
        if self.token:
            hint = "Run again then."
        else:
            hint = "Run again then, or set GITHUB_TOKEN for a higher limit."
        error = GitHubUnavailableError(
            f"GitHub's rate limit is reached, for another {wait_seconds:.0f} s.", hint, id="github-rate-limit"
        )
        error.requested_pause_seconds = wait_seconds
        return error

    def make_status_error(self, request_description: str, response: "Response") -> PublishError:
        """Return the error for a response with an error status. The token is masked if GitHub echoes it."""
        status = response.status_code
        body = " ".join(response.text[:300].split())
        if self.token:
            body = body.replace(self.token, "***")
        message = f"GitHub answered {request_description} with {status}: {body}"
        hint = _HINT_BY_STATUS.get(status, _RERUN_HINT)
        if http_client.is_transient_status(status):
            error = GitHubUnavailableError(message, hint, id="github-server-error")
            error.requested_pause_seconds = http_client.read_requested_pause(response)
            return error
        return PublishError(message, hint, id="github-request-refused")


def parse_json(response: "Response") -> Any:
    """Return the JSON body of a response. Raises `PublishError` if the body is not JSON."""
    try:
        return response.json()
    except ValueError as error:
        raise PublishError(
            f"{redact(response.url)} did not answer in JSON.",
            "Check GITHUB_API_URL and your proxy.",
            id="github-answer-not-json",
        ) from error


def _send(
    method: str, url: str, headers: dict[str, str], body: bytes | Path | None, options: dict[str, Any]
) -> "Response":
    """Send a request, and return the response. Raises `PublishError` if none comes."""
    try:
        with ExitStack() as stack:
            data = stack.enter_context(body.open("rb")) if isinstance(body, Path) else body
            return http_client.send_request(
                method,
                url,
                headers=headers,
                data=data,
                # Without an `auth`, an entry of ~/.netrc would replace the token.
                auth=lambda prepared: prepared,
                timeout=(15, 300),
                **options,
            )
    except http_client.NetworkError as error:
        message = f"GitHub did not answer {_describe_request(method, url)}: {error}."
        if not isinstance(error, retrying.TransientError):
            raise PublishError(message, _RERUN_HINT, id="github-unreachable") from None
        unavailable = GitHubUnavailableError(message, _RERUN_HINT, id="github-unreachable")
        unavailable.was_answered = False
        raise unavailable from None


def _describe_request(method: str, url: str) -> str:
    """Return a request's method and URL for a message, with no query and no login."""
    return f"{method} {redact(url.partition('?')[0])}"


def _rate_limit_wait_seconds(response: "Response") -> float | None:
    """Return how long to wait if a rate limit turned the request away, and otherwise None."""
    if response.status_code not in (403, 429):
        return None
    if "Retry-After" in response.headers:
        return http_client.read_requested_pause(response)
    reset_time = response.headers.get("X-RateLimit-Reset", "")
    if response.headers.get("X-RateLimit-Remaining") == "0" and reset_time.isdecimal():
        return max(1.0, float(reset_time) - time.time())
    if response.status_code == 429 or "rate limit" in response.text.lower():
        return _LEAST_RATE_LIMIT_PAUSE_SECONDS
    return None
