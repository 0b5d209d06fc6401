"""Keeping a service's secrets in one private file, which its other files refer to by number.

Whoever moves the service to another release thus needs no right to read its secrets.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from buildtool.errors import UsageError
from buildtool.privacy import vault
from buildtool.release.installing.installed_service import InstalledService, ServiceSettings
from buildtool.release.services import quoting
from buildtool.release.services.deployment_files import DeploymentFile

_ASSIGNMENT = re.compile(r'^SECRET_(\d+)="(.*)"$', re.MULTILINE)


def variable_for(numbered_placeholder: str) -> str:
    """Return the name of the variable that holds a secret in the file."""
    return f"SECRET_{int(numbered_placeholder.removeprefix(vault.HIDDEN))}"


def _make_numbered_placeholder(number: int) -> str:
    """Return a placeholder that, unlike the vault's own, is no digest from which a weak secret could be guessed."""
    return f"{vault.HIDDEN}{number:016}"


def separate_service_secrets(
    settings: ServiceSettings, service: InstalledService, earlier: ServiceSettings | None
) -> tuple[ServiceSettings, dict[Path, DeploymentFile]]:
    """Return the settings without their secrets, and the file that has those.

    Secrets that differ from the `earlier` ones get a new file, so that the earlier launch can come back with its own.
    """
    settings, content = _number_secrets(settings)
    if not content:
        return settings, {}
    file_name = f"secrets-{os.urandom(4).hex()}.env"
    with suppress(OSError):
        if earlier and earlier.secrets_file and service.secrets_link.read_bytes() == os.fsencode(content):
            file_name = earlier.secrets_file
    secret_file = DeploymentFile(content, holds_secret=True)
    return settings.replace(secrets_file=file_name), {service.path / file_name: secret_file}


def _number_secrets(settings: ServiceSettings) -> tuple[ServiceSettings, str]:
    """Return the settings with their secrets numbered, and the content of the file that has those secrets.

    Both systemd and sh can read the file.
    """
    text = settings.to_text()
    assignments = []
    for number, placeholder in enumerate(dict.fromkeys(vault.PLACEHOLDER.findall(text)), start=1):
        numbered_placeholder = _make_numbered_placeholder(number)
        text = text.replace(placeholder, numbered_placeholder)
        quoted_secret = quoting.quote_environment_file(vault.unmask(placeholder))
        assignments.append(f"{variable_for(numbered_placeholder)}={quoted_secret}\n")
    return ServiceSettings.model_validate_json(text), "".join(assignments)


def restore_secrets(settings: ServiceSettings, service_folder: Path) -> ServiceSettings:
    """Return the settings with the secrets of their file back in them, masked as this run masks any secret."""
    if settings.secrets_file is None:
        return settings
    path = service_folder / settings.secrets_file
    try:
        content = os.fsdecode(path.read_bytes())
    except OSError as error:
        raise UsageError(
            f"Can't read the service's secrets in {path}: {error.strerror}.",
            "Deploy as the user who deployed it, or give the service's options and its RECIPE again.",
            id="service-secrets-unreadable",
        ) from error
    text = settings.to_text()
    for number, quoted_secret in _ASSIGNMENT.findall(content):
        secret = re.sub(r"\\(.)", r"\1", quoted_secret)
        text = text.replace(_make_numbered_placeholder(int(number)), vault.mask(secret))
    return ServiceSettings.model_validate_json(text)
