"""Parsing the addresses of repositories and images, in the form that Docker uses."""

import re
from dataclasses import dataclass, replace
from typing import Self

from buildtool.errors import UsageError
from buildtool.privacy.redaction import redact

SCHEME = "oci://"
DOCKER_HUB = "docker.io"
TAG_PATTERN = r"\w[\w.-]{0,127}"
DIGEST_PATTERN = r"sha256:[0-9a-f]{64}"

_HOST_PATTERN = r"(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[0-9a-fA-F:]+\])(?::\d{1,5})?|[\w-]+:\d{1,5}"
_COMPONENT_PATTERN = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_ADDRESS = re.compile(
    rf"(?:(?P<host>{_HOST_PATTERN})/)?"
    rf"(?P<repository>{_COMPONENT_PATTERN}(?:/{_COMPONENT_PATTERN})*)/?"
    rf"(?::(?P<tag>{TAG_PATTERN}))?"
    rf"(?:@(?P<digest>{DIGEST_PATTERN}))?",
    re.ASCII,
)
_MAX_ADDRESS_LENGTH = 500


@dataclass(frozen=True)
class ImageAddress:
    """The address of a repository in a registry or, with a tag or a digest, of one image in it."""

    host: str
    repository: str
    tag: str | None = None
    digest: str | None = None

    @classmethod
    def parse(cls, address: str) -> Self:
        """Parse oci://HOST/REPOSITORY[:TAG][@DIGEST]. Without the scheme, a missing host means Docker Hub."""
        match = None
        if len(address) <= _MAX_ADDRESS_LENGTH:
            match = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
        if not match or (address.startswith(SCHEME) and not match["host"]):
            raise UsageError(
                f"{redact(address)[:_MAX_ADDRESS_LENGTH]} names no repository of a registry.",
                f"Write {SCHEME}HOST/REPOSITORY in lower case, as in {SCHEME}ghcr.io/me/llama. "
                "A password belongs in `docker login`.",
                id="registry-address-invalid",
            )
        host = (match["host"] or DOCKER_HUB).lower()
        if host in ("index.docker.io", "registry-1.docker.io"):
            host = DOCKER_HUB
        repository = match["repository"]
        if host == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(host, repository, match["tag"], match["digest"])

    def __str__(self) -> str:
        tag = f":{self.tag}" if self.tag else ""
        digest = f"@{self.digest}" if self.digest else ""
        return f"{self.host}/{self.repository}{tag}{digest}"

    @property
    def reference(self) -> str | None:
        """The digest, or else the tag. It is None if the address names a whole repository."""
        return self.digest or self.tag

    @property
    def repository_only(self) -> Self:
        """This address without its tag and its digest."""
        return replace(self, tag=None, digest=None)
