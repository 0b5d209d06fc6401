"""Text as editors save it, and text that is safe to show."""

import json
import os
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from buildtool import store, vault
from buildtool.errors import NotTextError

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


def to_utf8(data: bytes, name: object) -> bytes:
    """Return a text file's content in UTF-8, with no byte-order mark and its line ends as they are.

    The file must be UTF-8, UTF-16 or UTF-32, and `name` says in the error which file is not. A code page such as
    GBK or cp1251 can only be guessed, and for a short file the guess is often wrong.
    """
    try:
        return data.decode(json.detect_encoding(data)).encode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise NotTextError(
            f"{name} is not UTF-8, UTF-16 or UTF-32 text: line {line} has the byte {error.object[error.start]:#04x}.",
            "Save it as UTF-8 in your editor, or convert it from its encoding, as in `iconv -f GBK -t UTF-8`.",
        ) from None


def decode(data: bytes, name: object) -> str:
    """Return a text file's content with LF line ends, whichever editor wrote it. See `to_utf8` for the encodings."""
    return with_lf(to_utf8(data, name).decode())


def with_lf(content: str) -> str:
    return content.replace("\r\n", "\n").replace("\r", "\n")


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
