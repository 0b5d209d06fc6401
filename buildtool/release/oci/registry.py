"""A client for the OCI distribution API, which transfers a repository's manifests, blobs and tags.

Docker Hub counts each GET of a manifest as a pull. So a manifest is looked up with HEAD, which gives its digest, and
is fetched only if the state folder doesn't have the content of that digest.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urljoin

from buildtool import events
from buildtool.errors import PublishError
from buildtool.formats.document import Document
from buildtool.net import retrying
from buildtool.release.oci import spec
from buildtool.release.oci.address import ImageAddress
from buildtool.release.oci.registry_session import RERUN_HINT, RegistrySession, RegistryUnavailableError
from buildtool.release.oci.spec import Descriptor, EncodedManifest, OciManifest
from buildtool.state import store

if TYPE_CHECKING:
    from requests import Response

_MANIFEST_TYPES = (spec.MANIFEST_TYPE, spec.INDEX_TYPE, spec.DOCKER_MANIFEST_TYPE, spec.DOCKER_INDEX_TYPE)
_MANIFEST_HEADERS = {"Accept": ", ".join(_MANIFEST_TYPES)}
_DIGEST_HEADER = "Docker-Content-Digest"
# A registry gives these for an upload that it has forgotten, or of which it has kept a part.
_LOST_UPLOAD_STATUSES = (404, 416)


class _TagListing(Document):
    """One page of a repository's tags."""

    tags: tuple[str, ...] | None = None


class RegistryClient:
    """Reads and writes one repository of a registry."""

    def __init__(self, address: ImageAddress) -> None:
        self.address = address.repository_only
        self._session = RegistrySession(self.address)

    def require_push(self) -> None:
        """Raise `PublishError` unless the user may push, which is tested by starting and cancelling an upload.

        From then on, the client asks for tokens that allow pushing.
        """
        self._session.ask_for_push_access()
        upload_url = retrying.call_with_retries(self._start_upload)
        # Not every registry can cancel an upload, but an unfinished upload expires.
        with suppress(PublishError):
            self._session.request_once("DELETE", upload_url)

    def list_tags(self) -> set[str]:
        """Return the repository's tags. A repository that doesn't exist has none."""
        tags: set[str] = set()
        page_url: str | None = "tags/list"
        while page_url:
            response = self._session.request("GET", page_url, allowed_statuses=(404,))
            if not response.ok:
                break
            listing = spec.parse_document(response.content, _TagListing, f"The tags of {self.address}")
            tags.update(listing.tags or ())
            page_url = response.links.get("next", {}).get("url")
        return tags

    def get_manifest(self, reference: str) -> EncodedManifest | None:
        """Return the manifest that has a tag or a digest, or None if there is none. A digest is checked."""
        stated_digest = self._look_up_manifest(reference)
        if stated_digest is None:
            return None
        is_digest = ":" in reference
        content = _recall_manifest(reference if is_digest else stated_digest)
        if content is None:
            response = self._session.request(
                "GET", f"manifests/{reference}", headers=_MANIFEST_HEADERS, allowed_statuses=(404,)
            )
            if not response.ok:
                return None
            content = response.content
            if is_digest:
                self._require_digest(content, reference)
            _remember_manifest(content)
        what = f"The manifest {reference} of {self.address}"
        return EncodedManifest(spec.parse_document(content, OciManifest, what), content)

    def find_digest(self, tag: str) -> str | None:
        """Return the digest of the manifest that has a tag, or None if there is none."""
        stated_digest = self._look_up_manifest(tag)
        if stated_digest != "":
            return stated_digest
        encoded = self.get_manifest(tag)
        return encoded.descriptor.digest if encoded else None

    def _look_up_manifest(self, reference: str) -> str | None:
        """Return a manifest's digest, an empty string if the registry states none, or None if it is missing."""
        response = self._session.request(
            "HEAD",
            f"manifests/{reference}",
            headers=_MANIFEST_HEADERS,
            # A few registries don't support HEAD.
            allowed_statuses=(404, 405),
        )
        if response.status_code == 404:
            return None
        return response.headers.get(_DIGEST_HEADER, "")

    def put_manifest(
        self, tag: str, encoded: EncodedManifest, *, before_attempt: Callable[[], None] = lambda: None
    ) -> None:
        """Upload a manifest under a tag. If it has a subject, it is listed among the subject's referrers.

        `before_attempt` may raise, to keep a retry from writing what has become out of date.
        """
        headers = {"Content-Type": encoded.manifest.media_type}

        def attempt() -> "Response":
            before_attempt()
            return self._session.request_once(
                "PUT", f"manifests/{tag}", headers=headers, body=encoded.content
            )

        response = retrying.call_with_retries(attempt)
        _remember_manifest(encoded.content)
        has_referrers_api = "OCI-Subject" in response.headers
        if encoded.manifest.subject and not has_referrers_api:
            self._add_to_referrers_index(encoded.manifest.subject, encoded)

    def is_listed_as_referrer(self, referrer: EncodedManifest) -> bool:
        """Return whether a manifest is among the referrers of its subject."""
        assert referrer.manifest.subject
        subject = referrer.manifest.subject
        response = self._session.request(
            "GET", f"referrers/{subject.digest}", allowed_statuses=(400, 404, 405)
        )
        if response.ok:
            what = f"The referrers of {self.address}@{subject.digest}"
            entries = spec.parse_document(response.content, OciManifest, what).manifests
        else:
            entries = self._read_referrers_index(subject)
        return any(entry.digest == referrer.descriptor.digest for entry in entries)

    def _read_referrers_index(self, subject: Descriptor) -> tuple[Descriptor, ...]:
        index = self.get_manifest(_referrers_tag(subject))
        return index.manifest.manifests if index else ()

    def _add_to_referrers_index(self, subject: Descriptor, referrer: EncodedManifest) -> None:
        """List a referrer of `subject`, in place of any earlier referrer of the same artifact type."""
        artifact_type = referrer.manifest.artifact_type
        old_entries = self._read_referrers_index(subject)
        entries = [entry for entry in old_entries if entry.artifact_type != artifact_type]
        entries.append(
            referrer.descriptor.replace(
                artifact_type=artifact_type, annotations=referrer.manifest.annotations
            )
        )
        index = OciManifest(schema_version=2, media_type=spec.INDEX_TYPE, manifests=tuple(entries))
        self.put_manifest(_referrers_tag(subject), EncodedManifest.from_manifest(index))

    def read_blob(self, blob: Descriptor, max_bytes: int) -> bytes:
        """Return the content of a small blob, after checking it against its digest."""
        if blob.size > max_bytes:
            raise PublishError(
                f"{self.address}@{blob.digest} is past the limit of {max_bytes:,} bytes.",
                RERUN_HINT,
                id="registry-blob-too-large",
            )
        content = self._session.request("GET", f"blobs/{blob.digest}").content
        self._require_digest(content, blob.digest)
        return content

    def prepare_blob_download(self, blob: Descriptor) -> tuple[str, dict[str, str]]:
        """Return the URL of a blob, and the headers that authorize its download."""
        # This request logs in, or renews a token that has expired.
        self._has_blob(blob)
        return self._session.make_url(f"blobs/{blob.digest}"), self._session.authorization_headers

    def put_blob(self, blob: Descriptor, content: bytes | Path) -> None:
        """Upload a blob, unless the registry has it already. The registry checks it against its digest."""
        retrying.call_with_retries(lambda: self._try_upload(blob, content))

    def _has_blob(self, blob: Descriptor) -> bool:
        return self._session.request("HEAD", f"blobs/{blob.digest}", allowed_statuses=(404,)).ok

    def _try_upload(self, blob: Descriptor, content: bytes | Path) -> None:
        """Make one attempt to send a blob that the registry lacks. A failure may spoil an upload, so each is new."""
        if self._has_blob(blob):
            return
        with ExitStack() as stack:
            if isinstance(content, Path):
                stack.enter_context(events.step(f"Upload {content.name}"))
            response = self._session.request_once(
                "PUT",
                self._start_upload(),
                headers={"Content-Type": "application/octet-stream"},
                body=content,
                params={"digest": blob.digest},
                allowed_statuses=_LOST_UPLOAD_STATUSES,
            )
        if not response.ok:
            raise RegistryUnavailableError(
                f"{self.address.host} lost the upload of {blob.digest} ({response.status_code}).",
                "Run again later: a rerun is safe. If several servers share its address, they must share uploads.",
                id="registry-upload-lost",
            )

    def _start_upload(self) -> str:
        """Make one attempt to start an upload, and return the URL that takes its content."""
        response = self._session.request_once("POST", "blobs/uploads/")
        if "Location" not in response.headers:
            raise PublishError(
                f"{self.address.host} doesn't answer as a registry does.", RERUN_HINT, id="not-a-registry"
            )
        return urljoin(response.url, response.headers["Location"])

    def _require_digest(self, content: bytes, expected_digest: str) -> None:
        actual_digest = _digest_of(content)
        if actual_digest != expected_digest:
            raise PublishError(
                f"{self.address}@{expected_digest} has the wrong digest: {actual_digest}.",
                "Fetch it again. If it still differs, don't use it.",
                id="registry-digest-mismatch",
            )


def _referrers_tag(subject: Descriptor) -> str:
    """Return the tag of the index in which clients list referrers, if the registry has no referrers API."""
    return subject.digest.replace(":", "-")


def _digest_of(content: bytes) -> str:
    return Descriptor.from_content("", content).digest


def _remember_manifest(content: bytes) -> None:
    """Keep a manifest in the state folder, under its digest."""
    store.write_memo(content.decode(errors="replace"), "oci-manifest", _digest_of(content))


def _recall_manifest(digest: str) -> bytes | None:
    """Return the manifest with this digest from the state folder, or None if it is missing there or damaged."""
    text = store.read_memo("oci-manifest", digest)
    if not isinstance(text, str):
        return None
    content = text.encode(errors="replace")
    return content if _digest_of(content) == digest else None
