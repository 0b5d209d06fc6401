"""Text as editors save it, and text that is safe to show."""

import math
import os
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from buildtool import store, vault

# Statistics misread short files, so a reading with no NUL wins, then the lowest rank, then the shortest.
_ENCODINGS = {"utf_8": 0, "utf_16": 1, "cp1252": 2, "latin_1": 3, "utf_16_le": 4, "utf_16_be": 4}
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s]+|[^/\s:\[]*:(?!\d+/)[^\s@]+)(?=@)")  # a password may hold a /
_SECRET_QUERY = re.compile(
    r"(?i)([?&](?:[\w-]*(?:token|key|secret|signature|password|credential)[\w-]*|sig|auth|authorization|jwt|pwd)=)"
    r"([^&\s'\"]+)"
)
_DEFINITION = re.compile(r"('-D(\w+)=)[^']*|(?<!\S)(-D(\w+)=)\S*")  # of CMake, as a shell quotes it
_SECRET_NAME = re.compile(r"(?i)(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|(API)?KEY|CREDENTIALS?)($|_)")
_CREDENTIAL_NAME = re.compile(
    r"(?i)(api|access|secret|private)[_-]?key|(hf|hub|access|auth|api|bearer|bot)[_-]?token"
    r"|secret|passw(or)?d|passphrase|credential|authorization"
)
_JSON_TEXT = re.compile(r'(?P<start>"(?P<name>[\w-]+)"\s*:\s*")(?P<value>(?:\\.|[^"\\])*)')
_VARIABLES = ("env", "variant", "when", "options")  # the maps whose keys users choose
_PATH = re.compile(
    r"(?:(?<![\w.:/*$-])|(?<=:)(?!//)|(?<=file://)|(?<=-[ILB])|(?<=-isystem)|(?<=-include)|(?<=-isysroot))"
    r"/[^\s;:,\"']*/[^\s;:,\"']*"
)


def to_utf8(data: bytes) -> bytes:
    """Return a text file's content in UTF-8, with no byte-order mark and its line ends as they are."""
    from charset_normalizer import from_bytes

    # With no threshold, this gives each of the encodings in which the bytes are valid.
    readings = from_bytes(data, cp_isolation=list(_ENCODINGS), threshold=math.inf, preemptive_behaviour=False)
    best = min(readings, key=lambda each: ("\0" in str(each), _ENCODINGS[each.encoding], len(each.output())))
    return str(best).encode()


def decode(data: bytes) -> str:
    """Return a text file's content with LF line ends, whichever editor wrote it."""
    return to_utf8(data).decode().replace("\r\n", "\n").replace("\r", "\n")


def redact(text: str) -> str:
    """Hide the credentials of every URL in `text`, each secret CMake option, and the mark of every sealed secret."""

    def definition(found: re.Match[str]) -> str:
        start, name = found[1] or found[3], found[2] or found[4]
        return start + vault.HIDDEN if is_secret(name) else found[0]

    text = _DEFINITION.sub(definition, text)
    return vault.MARK.sub(vault.HIDDEN, _in_urls(text, lambda secret: vault.HIDDEN))


def redact_all(value: Any, under: str = "") -> Any:
    """Return a JSON value with each of its texts redacted, and with no secret CMake option."""
    if isinstance(value, dict):
        return {
            redact_all(key): vault.HIDDEN if under == "options" and is_secret(key) else redact_all(item, key)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact_all(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def seal_urls(text: str) -> str:
    """Seal the credentials of every URL in `text`."""
    return _in_urls(text, vault.seal) if "://" in text else text


def seal_embedded(text: str) -> str:
    """Seal the credentials of every URL in `text`, and each JSON string with a name such as apiKey."""

    def json_text(match: re.Match[str]) -> str:
        return match["start"] + vault.seal(match["value"]) if is_credential(match["name"]) else match[0]

    return seal_urls(_JSON_TEXT.sub(json_text, text))


def _in_urls(text: str, change: Callable[[str], str]) -> str:
    text = _CREDENTIALS.sub(lambda found: change(found[0]), text)
    return _SECRET_QUERY.sub(lambda found: found[1] + change(found[2]), text)


def parse_size(size: object) -> int:
    """Return the bytes in text such as 500M, 1.5 GiB or 20gb. Units are powers of 1024. Raises ValueError."""
    match = re.fullmatch(r"\s*([0-9]{1,15}(?:\.[0-9]+)?)\s*(?:([kmgt])i?)?b?\s*", str(size).lower())
    if not match:
        raise ValueError(f"'{size}' is not a size such as 500M or 20G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def show_size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def is_secret(name: str) -> bool:
    """Return whether a variable's name says that its value is a secret."""
    return bool(_SECRET_NAME.search(name))


def is_credential(name: str) -> bool:
    """Return whether a name in code or JSON says so. There `token` or `key` alone says nothing, as in bos_token."""
    return bool(_CREDENTIAL_NAME.search(name))


def public(value: Any, under: str = "") -> Any:
    """Return a JSON value with no secret and no folder of this machine."""
    if isinstance(value, dict):
        return {
            redact(key): "***"
            if is_secret(key) and (key.isupper() or under in _VARIABLES)
            else public(item, key)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [public(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith("/"):
        return redact(PurePath(value).name)
    value = redact(value).replace(str(store.home()), "/state")
    if len(home := os.path.expanduser("~")) > 1:  # it may hold spaces, at which the pattern would stop
        value = value.replace(f"{home}/", "/home/")
    return _PATH.sub(lambda path: PurePath(path[0]).name, value)
