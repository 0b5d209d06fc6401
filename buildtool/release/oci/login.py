"""The credentials that `docker login` keeps: in its config.json, or with a credential helper."""

import base64
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import Field, ValidationError

from buildtool import text
from buildtool.document import Document
from buildtool.errors import PublishError
from buildtool.release.oci.address import DOCKER_HUB

_HUB_KEY = "https://index.docker.io/v1/"  # what Docker files its own registry under
_TOKEN_USER = "<token>"
_HELPER_SECONDS = 120


@dataclass(frozen=True)
class Login:
    user: str
    secret: str = field(repr=False)

    @property
    def is_identity_token(self) -> bool:
        """Whether the secret is an OAuth2 refresh token, and not a password."""
        return self.user == _TOKEN_USER

    @property
    def basic(self) -> str:
        return "Basic " + base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()


class _Entry(Document):
    auth: str = ""  # USER:PASSWORD in base64
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _Config(Document):
    auths: dict[str, _Entry] | None = None
    store: str = Field("", alias="credsStore")
    helpers: dict[str, str] | None = Field(None, alias="credHelpers")


class _Answer(Document):
    user: str = Field(alias="Username")
    secret: str = Field(alias="Secret")


def find(host: str) -> Login | None:
    """Return the login for a registry: from its own helper, else the general one, else the file."""
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker") / "config.json"
    if not path.is_file():
        return None
    key = _HUB_KEY if host == DOCKER_HUB else host
    try:
        config = _Config.model_validate_json(text.decode(path.read_bytes(), path).strip() or "{}")
        helper = (config.helpers or {}).get(key, config.store)
        if helper and (found := _from_helper(helper, key)):
            return found
        entries = (entry for name, entry in (config.auths or {}).items() if _host_of(name) == host)
        return next(filter(None, map(_from_entry, entries)), None)
    except ValueError:  # whose text could show a secret
        raise PublishError(f"{path} is not as Docker writes it.", "Mend it, or log in again.") from None


def _host_of(key: str) -> str:
    host = key.rpartition("://")[2].partition("/")[0].lower()
    return DOCKER_HUB if host == "index.docker.io" else host


def _from_entry(entry: _Entry) -> Login | None:
    if entry.identitytoken:
        return Login(_TOKEN_USER, entry.identitytoken)
    if entry.auth:
        user, password = base64.b64decode(entry.auth).decode().split(":", 1)
        return Login(user, password)
    return Login(entry.username, entry.password) if entry.password else None


def _from_helper(helper: str, key: str) -> Login | None:
    program = f"docker-credential-{helper}"
    hint = "Put it on the PATH and unlock it, or set DOCKER_CONFIG to a folder with another config.json."
    try:
        result = subprocess.run(
            [program, "get"], input=key, capture_output=True, text=True, timeout=_HELPER_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PublishError(f"Docker's credential helper {program} can't be run: {error}.", hint) from None
    if result.returncode:
        said = " ".join((result.stdout + result.stderr).split())
        if "credentials not found" in said:
            return None
        raise PublishError(f"Docker's credential helper {program} failed: {said[:300]}", hint)
    try:
        answer = _Answer.model_validate_json(result.stdout)
    except ValidationError:
        raise PublishError(f"Docker's credential helper {program} gave no login.", hint) from None
    return Login(answer.user, answer.secret) if answer.secret else None
