"""A client for the OCI distribution API, which logs in and transfers a repository's manifests, blobs and tags."""

import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

from buildtool import events
from buildtool.errors import PublishError
from buildtool.formats.document import Document
from buildtool.net import http_client, retrying
from buildtool.release.oci import docker_login, spec
from buildtool.release.oci.address import DOCKER_HUB, ImageAddress
from buildtool.release.oci.docker_login import RegistryLogin
from buildtool.release.oci.spec import Descriptor, EncodedManifest, OciManifest

if TYPE_CHECKING:
    from requests import Response

_MANIFEST_TYPES = (spec.MANIFEST_TYPE, spec.INDEX_TYPE, spec.DOCKER_MANIFEST_TYPE, spec.DOCKER_INDEX_TYPE)
_UPLOAD_RETRY_POLICY = retrying.RetryPolicy(attempts=3, first_pause_seconds=0)
_RERUN_HINT = "Check the address, and run again: a rerun is safe."


class RegistryUnavailableError(PublishError):
    """The connection to a registry failed, or the registry had an error of its own."""


class _TokenAnswer(Document):
    """The answer of a registry's token service, which may use either key."""

    token: str = ""
    access_token: str = ""


class _TagListing(Document):
    """One page of a repository's tags."""

    tags: tuple[str, ...] | None = None


class RegistryClient:
    """Reads and writes one repository of a registry, and logs in when the registry asks for that."""

    def __init__(self, address: ImageAddress) -> None:
        self.address = address.repository_only
        self._token_actions = "pull"
        self._authorization_headers: dict[str, str] = {}

    @cached_property
    def _origin(self) -> str:
        """The scheme and the host of the API. Only a registry on this machine may do without TLS."""
        host = "registry-1.docker.io" if self.address.host == DOCKER_HUB else self.address.host
        http_origin = f"http://{host}"
        # A server that expects TLS answers plain HTTP with 400.
        if http_client.is_loopback(http_origin) and _send("GET", f"{http_origin}/v2/").status_code != 400:
            return http_origin
        return f"https://{host}"

    @property
    def _repository_url(self) -> str:
        return f"{self._origin}/v2/{self.address.repository}/"

    @cached_property
    def _login(self) -> RegistryLogin | None:
        return docker_login.find_login(self.address.host)

    def require_push(self) -> None:
        """Raise `PublishError` unless the user may push, which is tested by starting and cancelling an upload.

        From then on, the client asks for tokens that allow pushing.
        """
        self._token_actions = "pull,push"
        self._authorization_headers = {}
        upload_url = self._start_upload()
        # Not every registry can cancel an upload, but an unfinished upload expires.
        with suppress(PublishError):
            self._request("DELETE", upload_url)

    def list_tags(self) -> set[str]:
        """Return the repository's tags. A repository that doesn't exist has none."""
        tags: set[str] = set()
        page_url: str | None = "tags/list"
        while page_url:
            response = self._request("GET", page_url, allowed_statuses=(404,))
            if not response.ok:
                break
            listing = spec.parse_document(response.content, _TagListing, f"The tags of {self.address}")
            tags.update(listing.tags or ())
            page_url = response.links.get("next", {}).get("url")
        return tags

    def get_manifest(self, reference: str) -> EncodedManifest | None:
        """Return the manifest that has a tag or a digest, or None if there is none. A digest is checked."""
        headers = {"Accept": ", ".join(_MANIFEST_TYPES)}
        response = self._request("GET", f"manifests/{reference}", headers=headers, allowed_statuses=(404,))
        if not response.ok:
            return None
        what = f"The manifest {reference} of {self.address}"
        oci_manifest = spec.parse_document(response.content, OciManifest, what)
        is_digest = ":" in reference
        if is_digest:
            self._require_digest(response.content, reference)
        return EncodedManifest(oci_manifest, response.content)

    def put_manifest(self, tag: str, encoded: EncodedManifest) -> None:
        """Upload a manifest under a tag. If it has a subject, it is listed among the subject's referrers."""
        headers = {"Content-Type": encoded.manifest.media_type}
        response = self._request("PUT", f"manifests/{tag}", headers=headers, body=encoded.content)
        has_referrers_api = "OCI-Subject" in response.headers
        if encoded.manifest.subject and not has_referrers_api:
            self._add_to_referrers_index(encoded.manifest.subject, encoded)

    def _add_to_referrers_index(self, subject: Descriptor, referrer: EncodedManifest) -> None:
        """List a referrer of `subject`, in place of any earlier referrer of the same artifact type.

        A registry with no referrers API leaves this list to its clients, as an index under an agreed tag.
        """
        index_tag = subject.digest.replace(":", "-")
        artifact_type = referrer.manifest.artifact_type
        old_index = self.get_manifest(index_tag)
        old_entries = old_index.manifest.manifests if old_index else ()
        entries = [entry for entry in old_entries if entry.artifact_type != artifact_type]
        entries.append(
            referrer.descriptor.replace(
                artifact_type=artifact_type, annotations=referrer.manifest.annotations
            )
        )
        index = OciManifest(schema_version=2, media_type=spec.INDEX_TYPE, manifests=tuple(entries))
        self.put_manifest(index_tag, EncodedManifest.from_manifest(index))

    def read_blob(self, blob: Descriptor, max_bytes: int) -> bytes:
        """Return the content of a small blob, after checking it against its digest."""
        if blob.size > max_bytes:
            raise PublishError(
                f"{self.address}@{blob.digest} is past the limit of {max_bytes:,} bytes.",
                _RERUN_HINT,
                id="registry-blob-too-large",
            )
        content = self._request("GET", f"blobs/{blob.digest}").content
        self._require_digest(content, blob.digest)
        return content

    def prepare_blob_download(self, blob: Descriptor) -> tuple[str, dict[str, str]]:
        """Return the URL of a blob, and the headers that authorize its download."""
        # This request logs in, or renews a token that has expired.
        self._has_blob(blob)
        return f"{self._repository_url}blobs/{blob.digest}", self._authorization_headers

    def put_blob(self, blob: Descriptor, content: bytes | Path) -> None:
        """Upload a blob, unless the registry has it already. The registry checks it against its digest."""
        _UPLOAD_RETRY_POLICY.call(lambda: self._upload_blob(blob, content), retry_on=RegistryUnavailableError)

    def _has_blob(self, blob: Descriptor) -> bool:
        return self._request("HEAD", f"blobs/{blob.digest}", allowed_statuses=(404,)).ok

    def _upload_blob(self, blob: Descriptor, content: bytes | Path) -> None:
        """Make one attempt to upload a blob that the registry lacks."""
        if self._has_blob(blob):
            return
        with ExitStack() as stack:
            if isinstance(content, Path):
                stack.enter_context(events.step(f"Upload {content.name}"))
            self._request(
                "PUT",
                self._start_upload(),
                headers={"Content-Type": "application/octet-stream"},
                body=content,
                params={"digest": blob.digest},
                retries=0,
            )

    def _start_upload(self) -> str:
        """Start an upload, and return the URL that takes its content."""
        response = self._request("POST", "blobs/uploads/")
        if "Location" not in response.headers:
            raise PublishError(
                f"{self.address.host} doesn't answer as a registry does.", _RERUN_HINT, id="not-a-registry"
            )
        return urljoin(response.url, response.headers["Location"])

    def _require_digest(self, content: bytes, expected_digest: str) -> None:
        actual_digest = Descriptor.from_content("", content).digest
        if actual_digest != expected_digest:
            raise PublishError(
                f"{self.address}@{expected_digest} has the wrong digest: {actual_digest}.",
                "Fetch it again. If it still differs, don't use it.",
                id="registry-digest-mismatch",
            )

    def _request(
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
        url = urljoin(self._repository_url, path)
        # An upload may go to another host, which must not get the login.
        is_for_registry = url.startswith(f"{self._origin}/")

        def send_with_login() -> "Response":
            all_headers = dict(headers or {})
            if is_for_registry:
                all_headers.update(self._authorization_headers)
            with ExitStack() as stack:
                data = stack.enter_context(body.open("rb")) if isinstance(body, Path) else body
                return _send(method, url, headers=all_headers, data=data, **options)

        response = send_with_login()
        # A registry answers 401 to the first request, and whenever a token has expired.
        if response.status_code == 401 and is_for_registry:
            self._authorization_headers = self._answer_challenge(response.headers.get("WWW-Authenticate", ""))
            response = send_with_login()
        if response.ok or response.status_code in allowed_statuses:
            return response
        raise self._status_error(f"{method} {url.partition('?')[0]}", response)

    def _answer_challenge(self, challenge: str) -> dict[str, str]:
        """Return the headers that a WWW-Authenticate challenge asks for."""
        scheme, _, parameter_text = challenge.partition(" ")
        if scheme.lower() == "bearer":
            parameters = dict(re.findall(r'(\w+)="([^"]*)"', parameter_text))
            return {"Authorization": f"Bearer {self._fetch_token(parameters)}"}
        if self._login:
            return {"Authorization": self._login.basic_authorization}
        return {}

    def _fetch_token(self, challenge: dict[str, str]) -> str:
        """Return a bearer token from the service that a challenge names. With no login, it is anonymous."""
        login = self._login
        realm = challenge.get("realm", "")
        is_local = http_client.is_loopback(realm) and http_client.is_loopback(self._repository_url)
        if not (realm.startswith("https://") or is_local):
            raise PublishError(
                f"{self.address.host} asks for a login at '{realm}', which has no TLS.",
                "Give the registry's token service an https:// address.",
                id="registry-login-without-tls",
            )
        repository_scope = f"repository:{self.address.repository}:{self._token_actions}"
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
        if not response.ok:
            raise self._status_error("the request for a token", response)
        answer = spec.parse_document(response.content, _TokenAnswer, f"The token for {self.address}")
        return answer.token or answer.access_token

    def _status_error(self, request_description: str, response: "Response") -> PublishError:
        """Return the error for a response with an error status."""
        status = response.status_code
        if status in (401, 403):
            return self._access_error(status)
        body = " ".join(response.text.split())
        message = f"{self.address.host} answered {request_description} with {status}: {body[:300]}"
        if status >= 500:
            return RegistryUnavailableError(message, _RERUN_HINT, id="registry-server-error")
        return PublishError(message, _RERUN_HINT, id="registry-request-refused")

    def _access_error(self, status: int) -> PublishError:
        """Return the error for a registry that doesn't let the user pull or push."""
        host = self.address.host
        action = self._token_actions.rpartition(",")[2]
        if self._login is None:
            return PublishError(
                f"{host} lets nobody {action} {self.address.repository} without a login ({status}).",
                f"Check the repository's name, and run `docker login {host}`.",
                id="registry-login-missing",
            )
        return PublishError(
            f"{host} doesn't let {self._login.user} {action} {self.address.repository} ({status}).",
            f"Check the repository's name and that account's rights, or run `docker login {host}` again.",
            id="registry-access-denied",
        )


def _send(method: str, url: str, **options: Any) -> "Response":
    """Send a request, and return the response. Raises `RegistryUnavailableError` if none comes."""
    try:
        return http_client.send_request(method, url, timeout=(15, 300), **options)
    except http_client.NetworkError as error:
        raise RegistryUnavailableError(
            f"{method} {url.partition('?')[0]} got no answer: {error}.",
            _RERUN_HINT,
            id="registry-unreachable",
        ) from None
