"""The record of a repository's write lease, kept in two tags.

A registry can't write a tag on a condition, so this is Lamport's splitter, which needs only reads and writes. A run
signs the first tag, checks that the second is free, signs that too, and has won if the first still has its
signature. Two runs can't both win. If both lose, the lease is taken over like that of a killed run.
"""

import secrets

from buildtool.release.oci import spec
from buildtool.release.oci.registry import RegistryClient
from buildtool.release.oci.spec import Descriptor, EncodedManifest, OciManifest

LATEST_CLAIM_TAG = "buildtool-lease-claim"
HOLDER_TAG = "buildtool-lease"

_ARTIFACT_TYPE = "application/vnd.buildtool.lease.v1"
_EMPTY_BLOB = Descriptor.from_content(spec.EMPTY_TYPE, spec.EMPTY_CONTENT)


class LeaseTags:
    """A `LeaseRecord` in a registry. A record's token is the digest of its manifest."""

    def __init__(self, registry: RegistryClient) -> None:
        self._registry = registry

    def read(self) -> str | None:
        """Return the token of the present record, or None if the lease is free."""
        digest = self._registry.find_digest(HOLDER_TAG)
        return None if digest == _make_record("free").descriptor.digest else digest

    def try_take(self, replaced_token: str | None) -> str | None:
        """Write a record in place of the one with this token, or of none. Return its token, or None on failure."""
        record = _make_record(secrets.token_hex(16))
        token = record.descriptor.digest
        self._registry.put_blob(_EMPTY_BLOB, spec.EMPTY_CONTENT)
        self._registry.put_manifest(LATEST_CLAIM_TAG, record)
        if self.read() != replaced_token:
            return None
        self._registry.put_manifest(HOLDER_TAG, record)
        return token if self._registry.find_digest(LATEST_CLAIM_TAG) == token else None

    def free(self, token: str) -> None:
        """Mark the lease as free. Many registries can't delete a tag."""
        self._registry.put_manifest(HOLDER_TAG, _make_record("free"))


def _make_record(signature: str) -> EncodedManifest:
    manifest = OciManifest(
        schema_version=2,
        media_type=spec.MANIFEST_TYPE,
        artifact_type=_ARTIFACT_TYPE,
        config=_EMPTY_BLOB,
        layers=(_EMPTY_BLOB,),
        annotations={spec.DESCRIPTION_ANNOTATION: f"Keeps the runs that publish here apart: {signature}"},
    )
    return EncodedManifest.from_manifest(manifest)
