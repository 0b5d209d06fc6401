"""Keeps the secrets of a server's settings out of every value that could be shown or stored.

A secret is masked where it enters: a placeholder takes its place, and only a server or a deployment file gets
the secret back. Equal secrets have equal placeholders, so a cache key still tells two values apart.
"""

import hashlib
import os
import re
from collections.abc import Mapping

HIDDEN = "***"
PLACEHOLDER = re.compile(r"\*\*\*[0-9a-f]{16}")

# A shorter secret can be told from a log's own words only by the name before it.
_MIN_RECOGNIZABLE_LENGTH = 6
_NAME_BEFORE_SECRET = (
    r"(?i:(?:key|token|secret|passw(?:or)?d|credential|bearer|code)\w{0,40}[\"']?[ \t=:]{1,8}[\"']?)"
)
# The value of a setting whose name only sounds secret.
_SWITCH_VALUE = re.compile(r"(?i)[0-9]{1,2}|on|off|true|false|yes|no")

_secrets_by_placeholder: dict[str, str] = {}


def mask(secret: str) -> str:
    """Remember a secret and return its placeholder. Text that is empty, masked or hidden stays as it is."""
    if secret in ("", HIDDEN) or is_masked(secret):
        return secret
    placeholder = HIDDEN + hashlib.sha256(b"buildtool secret " + os.fsencode(secret)).hexdigest()[:16]
    _secrets_by_placeholder[placeholder] = secret
    return placeholder


def is_masked(text: str) -> bool:
    """Return whether text holds the placeholder of a secret."""
    return bool(PLACEHOLDER.search(text))


def can_unmask(text: str) -> bool:
    """Return whether this run knows the secret of each placeholder in text, which an earlier run may have stored."""
    return all(placeholder in _secrets_by_placeholder for placeholder in PLACEHOLDER.findall(text))


def unmask(text: str) -> str:
    """Return text with its secrets put back. A placeholder that this run does not know stays."""
    return PLACEHOLDER.sub(
        lambda placeholder: _secrets_by_placeholder.get(placeholder[0], placeholder[0]), text
    )


def unmask_env(env: Mapping[str, str]) -> dict[str, str]:
    """Return environment variables with their secrets put back."""
    return {name: unmask(value) for name, value in env.items()}


def hide_echoed_secrets(output: str) -> str:
    """Return a program's output with every secret hidden that this run has masked."""
    for secret in sorted(_secrets_by_placeholder.values(), key=len, reverse=True):
        if len(secret) >= _MIN_RECOGNIZABLE_LENGTH:
            output = output.replace(secret, HIDDEN)
        elif secret in output and not _SWITCH_VALUE.fullmatch(secret):
            output = re.sub(rf"({_NAME_BEFORE_SECRET}){re.escape(secret)}(?![\w-])", rf"\1{HIDDEN}", output)
    return output
