"""Keeps the secrets of a server's settings out of every value that could be shown or stored.

A secret is sealed where it enters: a mark takes its place, and only a server or a deployment file gets
it back. Equal secrets have equal marks, so what is keyed by a setting still tells two values apart.
"""

import hashlib
import os
import re
from collections.abc import Mapping

HIDDEN = "***"
MARK = re.compile(r"\*\*\*[0-9a-f]{16}")
_SHORTEST_ECHO = 6  # a shorter secret is told from a log's own words only by the name before it
_BEFORE_SECRET = (
    r"(?i:(?:key|token|secret|passw(?:or)?d|credential|bearer|code)\w{0,40}[\"']?[ \t=:]{1,8}[\"']?)"
)
_SWITCH = re.compile(r"(?i)[0-9]{1,2}|on|off|true|false|yes|no")  # a setting whose name only sounds secret

_secrets: dict[str, str] = {}  # by mark


def seal(secret: str) -> str:
    """Return the mark for a secret. Text that is empty, sealed or hidden already stays as it is."""
    if secret in ("", HIDDEN) or is_sealed(secret):
        return secret
    mark = HIDDEN + hashlib.sha256(b"buildtool secret " + os.fsencode(secret)).hexdigest()[:16]
    _secrets[mark] = secret
    return mark


def is_sealed(text: str) -> bool:
    return bool(MARK.search(text))


def can_reveal(text: str) -> bool:
    """Return whether this run was given each secret in a text, which may come from an earlier run."""
    return all(mark in _secrets for mark in MARK.findall(text))


def reveal(text: str) -> str:
    return MARK.sub(lambda mark: _secrets.get(mark[0], mark[0]), text)


def reveal_all(env: Mapping[str, str]) -> dict[str, str]:
    return {name: reveal(value) for name, value in env.items()}


def without_echoes(output: str) -> str:
    """Return a program's output with the secrets hidden that it repeats."""
    for secret in sorted(_secrets.values(), key=len, reverse=True):
        if len(secret) >= _SHORTEST_ECHO:
            output = output.replace(secret, HIDDEN)
        elif secret in output and not _SWITCH.fullmatch(secret):
            output = re.sub(rf"({_BEFORE_SECRET}){re.escape(secret)}(?![\w-])", rf"\1{HIDDEN}", output)
    return output
