"""Generated pictures for requests with images. No flip, turn or swap of colours leaves one as it was."""

import base64
import random
import struct
import zlib

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_BITS_PER_CHANNEL = 8
_TRUE_COLOUR = 2
# Each row of a PNG file begins with the number of its filter.
_NO_FILTER = b"\0"
_BOX_COUNT = 6


def make_picture_url(width: int, height: int, seed: int) -> str:
    """Return a picture as the `data:` URL of a PNG file."""
    header = struct.pack(">2I5B", width, height, _BITS_PER_CHANNEL, _TRUE_COLOUR, 0, 0, 0)
    pixels = zlib.compress(b"".join(_NO_FILTER + row for row in _draw_rows(width, height, seed)))
    png = _PNG_SIGNATURE + _chunk(b"IHDR", header) + _chunk(b"IDAT", pixels) + _chunk(b"IEND", b"")
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _draw_rows(width: int, height: int, seed: int) -> list[bytearray]:
    """Return the RGB bytes of each row: red grows to the right, green grows downwards, and boxes lie on top."""
    rng = random.Random(seed)
    row = bytearray(3 * width)
    row[0::3] = bytes(255 * x // width for x in range(width))
    row[2::3] = rng.randbytes(1) * width
    rows = []
    for y in range(height):
        row[1::3] = bytes([255 * y // height]) * width
        rows.append(row.copy())

    for _ in range(_BOX_COUNT):
        left, right = sorted(rng.sample(range(width), 2))
        top, bottom = sorted(rng.sample(range(height), 2))
        stripe = rng.randbytes(3) * (right - left)
        for box_row in rows[top:bottom]:
            box_row[3 * left : 3 * right] = stripe
    return rows


def _chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
