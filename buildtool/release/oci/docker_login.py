"""Reading the logins that Docker, Podman and skopeo keep, in their files or with a credential helper."""

import base64
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import Field, ValidationError

from buildtool.errors import NotTextError, PublishError
from buildtool.formats import text_encoding
from buildtool.formats.document import Document
from buildtool.release.oci.address import DOCKER_HUB, ImageAddress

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
    """The keys about logins, which Docker's config.json and Podman's auth.json share."""

    auths: dict[str, _DockerAuthEntry] | None = None
    store: str = Field("", alias="credsStore")  # the credential helper for all registries
    helpers: dict[str, str] | None = Field(None, alias="credHelpers")  # the helpers for single registries


class _CredentialHelperAnswer(Document):
    """The JSON that a credential helper prints."""

    user: str = Field(alias="Username")
    secret: str = Field(alias="Secret")


@dataclass(frozen=True)
class StoredLogins:
    """The logins that the user has for a repository, in the order in which to try them."""

    logins: tuple[RegistryLogin, ...]
    # The first file or credential helper that could not be read. That matters only if the registry refuses access.
    problem: PublishError | None


def find_logins(address: ImageAddress) -> StoredLogins:
    """Return the user's logins for a repository, from every file in which a container tool keeps them.

    Of each file, the registry's own credential helper is asked, or the general helper if it has none. The file's
    entries follow, those for the longest part of the repository's name first.
    """
    logins: list[RegistryLogin] = []
    problems = []
    for path in _list_login_files():
        try:
            config = _read_config(path)
            try:
                logins += _ask_helper_of_config(config, address.host)
            except PublishError as error:
                problems.append(error)
            logins += _iter_entry_logins(config, address)
        except (ValueError, OSError, NotTextError):
            # The error's own text is dropped, since it could show a secret.
            problems.append(
                PublishError(
                    f"{path} can't be read as a file of logins.",
                    "Fix the file, or log in to the registry again.",
                    id="docker-config-invalid",
                )
            )
    return StoredLogins(tuple(dict.fromkeys(logins)), problems[0] if problems else None)


def _list_login_files() -> list[Path]:
    """Return the files of logins that exist: the one that the user names, Docker's, and then Podman's."""
    paths = []
    if named_file := os.environ.get("REGISTRY_AUTH_FILE"):
        paths.append(Path(named_file))
    paths.append(Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json"))
    if runtime_folder := os.environ.get("XDG_RUNTIME_DIR"):
        paths.append(Path(runtime_folder, "containers/auth.json"))
    else:
        paths.append(Path(f"/run/user/{os.getuid()}/containers/auth.json"))
    paths.append(Path(f"/run/containers/{os.getuid()}/auth.json"))
    paths.append(Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers/auth.json"))
    return [path for path in paths if os.path.isfile(path)]


def _read_config(path: Path) -> _DockerConfig:
    config_text = text_encoding.decode_text(path.read_bytes(), path).strip()
    return _DockerConfig.model_validate_json(config_text or "{}")


def _ask_helper_of_config(config: _DockerConfig, host: str) -> list[RegistryLogin]:
    """Return the login that a file's credential helper has for a registry, if it names a helper that has one."""
    helpers = config.helpers or {}
    # Podman names Docker Hub by its host, like any other registry.
    server_key = _DOCKER_HUB_KEY if host == DOCKER_HUB and host not in helpers else host
    helper = helpers.get(server_key, config.store)
    login = _ask_credential_helper(helper, server_key) if helper else None
    return [login] if login else []


def _iter_entry_logins(config: _DockerConfig, address: ImageAddress) -> Iterator[RegistryLogin]:
    """Yield the logins of the entries that cover a repository, the most specific first."""
    entries = config.auths or {}
    for key in sorted(entries, key=lambda key: len(_scope_of_key(key)), reverse=True):
        if f"{address.host}/{address.repository}/".startswith(f"{_scope_of_key(key)}/"):
            login = _decode_entry(entries[key])
            if login:
                yield login


def _scope_of_key(key: str) -> str:
    """Return the HOST or HOST/NAMESPACE that a key of `auths` covers. A whole URL stands for its host."""
    scheme, _, without_scheme = key.rpartition("://")
    host, _, namespace = without_scheme.lower().rstrip("/").partition("/")
    if host in ("index.docker.io", "registry-1.docker.io"):
        host = DOCKER_HUB
    if scheme or namespace in ("", "v1", "v2"):
        return host
    return f"{host}/{namespace}"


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
