"""Removing credentials and local paths from text and JSON values, before they are shown or published."""

import os
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from buildtool.privacy import vault
from buildtool.state import store

# The `user:password` of a URL. A password may hold a slash.
_URL_LOGIN = re.compile(r"(?<=://)(?:[^/\s]+|[^/\s:\[]*:(?!\d+/)[^\s@]+)(?=@)")
_SECRET_QUERY = re.compile(
    r"(?i)([?&](?:[\w-]*(?:token|key|secret|signature|password|credential)[\w-]*|sig|auth|authorization|jwt|pwd)=)"
    r"([^&\s'\"]+)"
)
# A -DNAME=VALUE of CMake, with or without the quotes that a shell would give it.
_CMAKE_DEFINITION = re.compile(r"('-D(\w+)=)[^']*|(?<!\S)(-D(\w+)=)\S*")
_SECRET_NAME = re.compile(r"(?i)(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|(API)?KEY|CREDENTIALS?)($|_)")
_CREDENTIAL_NAME = re.compile(
    r"(?i)(api|access|secret|private)[_-]?key|(hf|hub|access|auth|api|bearer|bot)[_-]?token"
    r"|secret|passw(or)?d|passphrase|credential|authorization"
)
_JSON_STRING = re.compile(r'(?P<start>"(?P<name>[\w-]+)"\s*:\s*")(?P<value>(?:\\.|[^"\\])*)')
# The JSON maps whose keys users choose.
_MAPS_OF_VARIABLES = ("env", "variant", "when", "options")
_ABSOLUTE_PATH = re.compile(
    r"(?:(?<![\w.:/*$-])|(?<=:)(?!//)|(?<=file://)|(?<=-[ILB])|(?<=-isystem)|(?<=-include)|(?<=-isysroot))"
    r"/[^\s;:,\"']*/[^\s;:,\"']*"
)


def redact(text: str) -> str:
    """Return text with URL credentials, secret CMake options and the placeholders of masked secrets hidden."""
    text = _CMAKE_DEFINITION.sub(_hide_secret_definition, text)
    text = _replace_url_credentials(text, lambda secret: vault.HIDDEN)
    return vault.PLACEHOLDER.sub(vault.HIDDEN, text)


def _hide_secret_definition(match: re.Match[str]) -> str:
    # Groups 1 and 2 are those of the quoted form, and 3 and 4 of the bare form.
    before_value = match[1] or match[3]
    name = match[2] or match[4]
    return before_value + vault.HIDDEN if is_secret_name(name) else match[0]


def redact_json(value: Any, parent_key: str = "") -> Any:
    """Return a JSON value with each of its strings redacted, and with secret CMake options hidden."""
    if isinstance(value, dict):
        redacted = {}
        for key, item in value.items():
            is_secret_option = parent_key == "options" and is_secret_name(key)
            redacted[redact_json(key)] = vault.HIDDEN if is_secret_option else redact_json(item, key)
        return redacted
    if isinstance(value, list | tuple):
        return [redact_json(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def mask_url_credentials(text: str) -> str:
    """Return text with the credentials of every URL masked, so that they can be unmasked later."""
    if "://" not in text:
        return text
    return _replace_url_credentials(text, vault.mask)


def mask_embedded_credentials(text: str) -> str:
    """Return text with URL credentials masked, and also each JSON string with a name such as apiKey."""
    return mask_url_credentials(_JSON_STRING.sub(_mask_json_credential, text))


def _mask_json_credential(match: re.Match[str]) -> str:
    if is_credential_name(match["name"]):
        return match["start"] + vault.mask(match["value"])
    return match[0]


def _replace_url_credentials(text: str, replacement_for: Callable[[str], str]) -> str:
    """Replace the login of each URL, and the values of query parameters such as `token`."""
    text = _URL_LOGIN.sub(lambda login: replacement_for(login[0]), text)
    return _SECRET_QUERY.sub(lambda parameter: parameter[1] + replacement_for(parameter[2]), text)


def is_secret_name(name: str) -> bool:
    """Return whether a variable's name says that its value is a secret."""
    return bool(_SECRET_NAME.search(name))


def is_credential_name(name: str) -> bool:
    """Return whether a name in code or JSON says that its value is a secret.

    This is stricter than `is_secret_name`, since in code `token` or `key` alone says nothing, as in bos_token.
    """
    return bool(_CREDENTIAL_NAME.search(name))


def make_publishable(value: Any, parent_key: str = "") -> Any:
    """Return a JSON value that can be published: it has no secret and no folder of this machine."""
    if isinstance(value, dict):
        cleaned = {}
        for key, item in value.items():
            is_secret_variable = is_secret_name(key) and (key.isupper() or parent_key in _MAPS_OF_VARIABLES)
            cleaned[redact(key)] = vault.HIDDEN if is_secret_variable else make_publishable(item, key)
        return cleaned
    if isinstance(value, list | tuple):
        return [make_publishable(item) for item in value]
    return _make_text_public(value) if isinstance(value, str) else value


def _make_text_public(text: str) -> str:
    """Return text with its secrets hidden, and each absolute path reduced to its file name."""
    if text.startswith("/"):
        return redact(PurePath(text).name)
    text = redact(text).replace(str(store.home()), "/state")
    # The home folder may hold spaces, at which the pattern for paths would stop.
    home = os.path.expanduser("~")
    if len(home) > 1:
        text = text.replace(f"{home}/", "/home/")
    return _ABSOLUTE_PATH.sub(lambda path: PurePath(path[0]).name, text)
