"""Reading the credentials that `docker login` keeps, in its config.json or with a credential helper."""

import base64
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import Field, ValidationError

from buildtool.errors import PublishError
from buildtool.formats import text_encoding
from buildtool.formats.document import Document
from buildtool.release.oci.address import DOCKER_HUB

# Docker keeps the login for Docker Hub under this key, and every other login under the registry's host.
_DOCKER_HUB_KEY = "https://index.docker.io/v1/"
_IDENTITY_TOKEN_USER = "<token>"
_HELPER_TIMEOUT_SECONDS = 120
_HELPER_HINT = "Put it on the PATH and unlock it, or set DOCKER_CONFIG to a folder with another config.json."


@dataclass(frozen=True)
class RegistryLogin:
    """A user's name for a registry, with a password or an identity token."""

    user: str
    secret: str = field(repr=False)

    @property
    def is_identity_token(self) -> bool:
        """Whether the secret is an OAuth2 refresh token, and not a password."""
        return self.user == _IDENTITY_TOKEN_USER

    @property
    def basic_authorization(self) -> str:
        """The value of an Authorization header for HTTP basic authentication."""
        return "Basic " + base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()


class _DockerAuthEntry(Document):
    """The login for one registry, as config.json holds it."""

    auth: str = ""  # USER:PASSWORD in base64
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _DockerConfig(Document):
    """The keys of Docker's config.json that are about logins."""

    auths: dict[str, _DockerAuthEntry] | None = None
    store: str = Field("", alias="credsStore")  # the credential helper for all registries
    helpers: dict[str, str] | None = Field(None, alias="credHelpers")  # the helpers for single registries


class _CredentialHelperAnswer(Document):
    """The JSON that a credential helper prints."""

    user: str = Field(alias="Username")
    secret: str = Field(alias="Secret")


def find_login(host: str) -> RegistryLogin | None:
    """Return the user's login for a registry, or None if there is none.

    The registry's own credential helper is asked, or the general helper if it has none. If that gives no login,
    the entries of config.json are used.
    """
    config_folder = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    config_path = config_folder / "config.json"
    if not config_path.is_file():
        return None
    try:
        config_text = text_encoding.decode_text(config_path.read_bytes(), config_path).strip()
        config = _DockerConfig.model_validate_json(config_text or "{}")
        return _find_in_config(config, host)
    except ValueError:
        # The error's own text is dropped, since it could show a secret.
        raise PublishError(
            f"{config_path} is not a valid Docker configuration.",
            "Fix the file, or run `docker login` again.",
            id="docker-config-invalid",
        ) from None


def _find_in_config(config: _DockerConfig, host: str) -> RegistryLogin | None:
    server_key = _DOCKER_HUB_KEY if host == DOCKER_HUB else host
    helper = (config.helpers or {}).get(server_key, config.store)
    if helper:
        login = _ask_credential_helper(helper, server_key)
        if login:
            return login
    for entry_key, entry in (config.auths or {}).items():
        if _host_of_key(entry_key) == host:
            login = _decode_entry(entry)
            if login:
                return login
    return None


def _host_of_key(key: str) -> str:
    """Return the host that a key of `auths` stands for. The key may be a host or a whole URL."""
    without_scheme = key.rpartition("://")[2]
    host = without_scheme.partition("/")[0].lower()
    return DOCKER_HUB if host == "index.docker.io" else host


def _decode_entry(entry: _DockerAuthEntry) -> RegistryLogin | None:
    """Return the login in an entry, or None if the entry is empty. Raises `ValueError` if it is malformed."""
    if entry.identitytoken:
        return RegistryLogin(_IDENTITY_TOKEN_USER, entry.identitytoken)
    if entry.auth:
        user, password = base64.b64decode(entry.auth).decode().split(":", 1)
        return RegistryLogin(user, password)
    if entry.password:
        return RegistryLogin(entry.username, entry.password)
    return None


def _ask_credential_helper(helper: str, server_key: str) -> RegistryLogin | None:
    """Return the login that a credential helper has, or None. Raises `PublishError` if the helper fails."""
    program = f"docker-credential-{helper}"
    try:
        result = subprocess.run(
            [program, "get"],
            input=server_key,
            capture_output=True,
            text=True,
            timeout=_HELPER_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PublishError(
            f"Docker's credential helper {program} can't be run: {error}.",
            _HELPER_HINT,
            id="credential-helper-cannot-run",
        ) from None
    if result.returncode:
        output = " ".join((result.stdout + result.stderr).split())
        if "credentials not found" in output:
            return None
        raise PublishError(
            f"Docker's credential helper {program} failed: {output[:300]}",
            _HELPER_HINT,
            id="credential-helper-failed",
        )
    try:
        answer = _CredentialHelperAnswer.model_validate_json(result.stdout)
    except ValidationError:
        raise PublishError(
            f"Docker's credential helper {program} gave no login.",
            _HELPER_HINT,
            id="credential-helper-answer-invalid",
        ) from None
    return RegistryLogin(answer.user, answer.secret) if answer.secret else None
