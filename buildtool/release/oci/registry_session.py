"""Sending requests to one repository of a registry: logging in, and telling passing failures from lasting ones."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

from buildtool.errors import PublishError
from buildtool.formats.document import Document
from buildtool.net import http_client, retrying
from buildtool.release.oci import docker_login, spec
from buildtool.release.oci.address import DOCKER_HUB, ImageAddress
from buildtool.release.oci.docker_login import RegistryLogin, StoredLogins

if TYPE_CHECKING:
    from requests import Response

RERUN_HINT = "Check the address, and run again: a rerun is safe."

_BUSY_HINT = "The registry is busy or out of order. Run again later: a rerun is safe."
_RATE_LIMIT_HINT = "The registry's rate limit is reached. Run again later, or log in for a higher limit."
_ACCESS_REFUSED_STATUSES = (401, 403)
# A registry of several servers gives these codes if one of them doesn't know yet what another has received.
_LOST_UPLOAD_CODES = ("BLOB_UPLOAD_UNKNOWN", "BLOB_UPLOAD_INVALID", "MANIFEST_BLOB_UNKNOWN")
_TIMEOUT_SECONDS = (15, 300)  # to connect, and to read


class RegistryUnavailableError(PublishError, retrying.TransientError):
    """The connection to a registry failed, or the registry is busy or has lost an upload."""


class _TokenAnswer(Document):
    """The answer of a registry's token service, which may use either key."""

    token: str = ""
    access_token: str = ""


class RegistrySession:
    """Sends requests to one repository, and logs in when the registry asks for that."""

    def __init__(self, address: ImageAddress) -> None:
        self._address = address
        self._token_actions = "pull"
        self._accepted_login: RegistryLogin | None = None
        self.authorization_headers: dict[str, str] = {}

    @cached_property
    def _origin(self) -> str:
        """The scheme and the host of the API. Only a registry on this machine may do without TLS."""
        host = "registry-1.docker.io" if self._address.host == DOCKER_HUB else self._address.host
        http_origin = f"http://{host}"
        # A server that expects TLS answers plain HTTP with 400.
        if http_client.is_loopback(http_origin) and _send("GET", f"{http_origin}/v2/").status_code != 400:
            return http_origin
        return f"https://{host}"

    @cached_property
    def _stored_logins(self) -> StoredLogins:
        return docker_login.find_logins(self._address)

    def make_url(self, path: str) -> str:
        """Return the URL of a path in the repository. A whole URL is returned as it is."""
        return urljoin(f"{self._origin}/v2/{self._address.repository}/", path)

    def ask_for_push_access(self) -> None:
        """From now on, ask for tokens that allow pushing."""
        self._token_actions = "pull,push"
        self.authorization_headers = {}

    def request(self, method: str, path: str, **options: Any) -> "Response":
        """Send a request that is safe to repeat, and retry it while the registry is unavailable.

        `options` are those of `request_once`.
        """
        return retrying.call_with_retries(lambda: self.request_once(method, path, **options))

    def request_once(
        self,
        method: str,
        path: str,
        *,
        headers: Mapping[str, str] | None = None,
        body: bytes | Path | None = None,
        allowed_statuses: tuple[int, ...] = (),
        **options: Any,
    ) -> "Response":
        """Send a request to a path in the repository or to a whole URL, and log in if the registry asks.

        Raises `PublishError` for an error status that is not among `allowed_statuses`.
        """
        url = self.make_url(path)
        # An upload may go to another host, which must not get the login.
        is_for_registry = url.startswith(f"{self._origin}/")

        def send_with_login() -> "Response":
            all_headers = dict(headers or {})
            if is_for_registry:
                all_headers.update(self.authorization_headers)
            with ExitStack() as stack:
                data = stack.enter_context(body.open("rb")) if isinstance(body, Path) else body
                return _send(method, url, headers=all_headers, data=data, **options)

        response = send_with_login()
        # A registry answers 401 to the first request, and whenever a token has expired.
        if response.status_code == 401 and is_for_registry:
            challenge = response.headers.get("WWW-Authenticate", "")
            for login in self._list_logins_to_try():
                authorization = self._answer_challenge(challenge, login)
                if authorization is None:
                    continue
                self.authorization_headers = {"Authorization": authorization}
                response = send_with_login()
                if response.status_code not in _ACCESS_REFUSED_STATUSES:
                    self._accepted_login = login
                    break
        if response.ok or response.status_code in allowed_statuses:
            return response
        raise self._status_error(f"{method} {url.partition('?')[0]}", response)

    def _list_logins_to_try(self) -> list[RegistryLogin | None]:
        """Return the user's logins, starting with any that was accepted before, and then None for no login.

        A public repository can thus be pulled although every stored login has expired.
        """
        logins = sorted(self._stored_logins.logins, key=lambda login: login != self._accepted_login)
        return [*logins, None]

    def _answer_challenge(self, challenge: str, login: RegistryLogin | None) -> str | None:
        """Return the Authorization that a WWW-Authenticate challenge asks for, or None if this login has none."""
        scheme, _, parameter_text = challenge.partition(" ")
        if scheme.lower() != "bearer":
            return login.basic_authorization if login else None
        parameters = dict(re.findall(r'(\w+)="([^"]*)"', parameter_text))
        token = self._fetch_token(parameters, login)
        return None if token is None else f"Bearer {token}"

    def _fetch_token(self, challenge: dict[str, str], login: RegistryLogin | None) -> str | None:
        """Return a bearer token from the service that a challenge names, or None if that refuses the login."""
        realm = challenge.get("realm", "")
        is_local = http_client.is_loopback(realm) and http_client.is_loopback(self._origin)
        if not (realm.startswith("https://") or is_local):
            raise PublishError(
                f"{self._address.host} asks for a login at '{realm}', which has no TLS.",
                "Give the registry's token service an https:// address.",
                id="registry-login-without-tls",
            )
        repository_scope = f"repository:{self._address.repository}:{self._token_actions}"
        scopes = list(dict.fromkeys([repository_scope, *challenge.get("scope", "").split()]))
        service = challenge.get("service")
        if login and login.is_identity_token:
            form = {
                "grant_type": "refresh_token",
                "refresh_token": login.secret,
                "client_id": "buildtool",
                "service": service,
                "scope": " ".join(scopes),
            }
            response = _send("POST", realm, data=form, allow_redirects=False)
        else:
            headers = {"Authorization": login.basic_authorization} if login else {}
            response = _send("GET", realm, params={"service": service, "scope": scopes}, headers=headers)
        if response.status_code in _ACCESS_REFUSED_STATUSES:
            return None
        if not response.ok:
            raise self._status_error("the request for a token", response)
        answer = spec.parse_document(response.content, _TokenAnswer, f"The token for {self._address}")
        return answer.token or answer.access_token

    def _status_error(self, request_description: str, response: "Response") -> PublishError:
        """Return the error for a response with an error status."""
        status = response.status_code
        if status in _ACCESS_REFUSED_STATUSES:
            return self._access_error(status)
        body = " ".join(response.text.split())
        message = f"{self._address.host} answered {request_description} with {status}: {body[:300]}"
        has_lost_upload = any(code in body for code in _LOST_UPLOAD_CODES)
        if not (has_lost_upload or http_client.is_transient_status(status)):
            return PublishError(message, RERUN_HINT, id="registry-request-refused")
        if status == 429:
            error = RegistryUnavailableError(message, _RATE_LIMIT_HINT, id="registry-rate-limit")
        else:
            error = RegistryUnavailableError(message, _BUSY_HINT, id="registry-server-error")
        error.requested_pause_seconds = http_client.read_requested_pause(response)
        return error

    def _access_error(self, status: int) -> PublishError:
        """Return the error for a registry that doesn't let the user pull or push."""
        host = self._address.host
        repository = self._address.repository
        action = self._token_actions.rpartition(",")[2]
        problem = self._stored_logins.problem
        if problem:
            return PublishError(
                f"{host} needs a login to {action} {repository} ({status}). {problem.message}",
                problem.hint,
                id=problem.id,
            )
        if not self._stored_logins.logins:
            return PublishError(
                f"{host} lets nobody {action} {repository} without a login ({status}).",
                f"Check the repository's name, and run `docker login {host}` or `podman login {host}`.",
                id="registry-login-missing",
            )
        users = " or ".join(dict.fromkeys(login.user for login in self._stored_logins.logins))
        return PublishError(
            f"{host} doesn't let {users} {action} {repository} ({status}).",
            f"Check the repository's name and that account's rights, or run `docker login {host}` again.",
            id="registry-access-denied",
        )


def _send(method: str, url: str, **options: Any) -> "Response":
    """Send a request, and return the response. Raises `PublishError` if none comes."""
    try:
        return http_client.send_request(method, url, timeout=_TIMEOUT_SECONDS, **options)
    except http_client.NetworkError as error:
        message = f"{method} {url.partition('?')[0]} got no answer: {error}."
        if not isinstance(error, retrying.TransientError):
            raise PublishError(message, RERUN_HINT, id="registry-unreachable") from None
        unavailable = RegistryUnavailableError(message, RERUN_HINT, id="registry-unreachable")
        unavailable.was_answered = False
        raise unavailable from None
