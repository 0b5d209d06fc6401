"""Decoding text files in whichever Unicode encoding and line ends an editor has saved them."""

import json

from buildtool.errors import NotTextError


def convert_to_utf8(data: bytes, name: object) -> bytes:
    """Return a text file's content in UTF-8, with no byte-order mark and its line ends as they are.

    The file must be UTF-8, UTF-16 or UTF-32, and `name` says in the error which file is not. A code page such as
    GBK or cp1251 can only be guessed, and for a short file the guess is often wrong.
    """
    try:
        return data.decode(json.detect_encoding(data)).encode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        bad_byte = error.object[error.start]
        raise NotTextError(
            f"{name} is not UTF-8, UTF-16 or UTF-32 text: line {line} has the byte {bad_byte:#04x}.",
            "Save it as UTF-8 in your editor, or convert it from its encoding, as in `iconv -f GBK -t UTF-8`.",
            id="not-unicode-text",
        ) from None


def decode_text(data: bytes, name: object) -> str:
    """Return a text file's content with LF line ends. See `convert_to_utf8` for the encodings that are accepted."""
    return normalize_line_ends(convert_to_utf8(data, name).decode())


def normalize_line_ends(content: str) -> str:
    """Return text with each CRLF or CR replaced by LF."""
    return content.replace("\r\n", "\n").replace("\r", "\n")
