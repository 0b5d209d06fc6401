"""Reading the values in a GGUF header, with limits on their sizes, and without keeping long arrays."""

import hashlib
import mmap
import os
import struct
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, BinaryIO

FREE_TOKENS = 5  # a draft may differ from its target in this many tokens at the start of the vocabulary

_MAX_ARRAY_ITEMS = 2**22
_MAX_STRING_BYTES = 2**26
_MAX_KEPT_ARRAY_ITEMS = 4096
_MAX_KEPT_STRING_BYTES = 2**16

# The code of `struct` for each of GGUF's scalar types, by the type's number.
SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING_TYPE = 8
_ARRAY_TYPE = 9

unpack_string_length = struct.Struct("<Q").unpack_from


@dataclass(frozen=True)
class SkippedValue:
    """A stand-in for an array or a string that is too long to be worth keeping."""

    length: int
    digest: str | None = None  # of an array of strings, without the first `FREE_TOKENS` of them
    start: int = 0  # the position in the file of an array's first string

    def __len__(self) -> int:
        return self.length


class MalformedGguf(Exception):
    """A file breaks the rules of GGUF. The message is a clause that says how."""


class GgufValueReader:
    """A reader of the next value in an open GGUF file. Its methods raise `EOFError` and `MalformedGguf`."""

    def __init__(self, file: BinaryIO, file_size: int) -> None:
        self.file = file
        self.file_size = file_size

    def read_uint32(self) -> int:
        """Read an unsigned number of 32 bits."""
        return int.from_bytes(self._read_bytes(4), "little")

    def read_uint64(self) -> int:
        """Read an unsigned number of 64 bits."""
        return int.from_bytes(self._read_bytes(8), "little")

    def read_count(self, limit: int, what: str) -> int:
        """Read the number of the things that `what` names, and refuse a number above `limit`."""
        count = self.read_uint64()
        if count > limit:
            raise MalformedGguf(f"it claims {count:,} {what}, past the limit of {limit:,}")
        return count

    def read_name(self) -> str:
        """Read the name of a key or of a tensor."""
        length = self.read_count(_MAX_KEPT_STRING_BYTES, "bytes in a name")
        return self._read_bytes(length).decode(errors="replace")

    def read_value(self) -> Any:
        """Read a key's type and value. Long values, and all arrays of strings, come back as a `SkippedValue`."""
        value_type = self.read_uint32()
        if value_type in SCALAR_CODES:
            return self._read_scalars(value_type, 1)[0]
        if value_type == _STRING_TYPE:
            return self._read_string()
        if value_type == _ARRAY_TYPE:
            return self._read_array()
        raise MalformedGguf(f"it has a value of unknown type {value_type}")

    def _read_bytes(self, count: int) -> bytes:
        data = self.file.read(count)
        if len(data) < count:
            raise EOFError
        return data

    def _skip_bytes(self, count: int) -> None:
        if self.file.seek(count, os.SEEK_CUR) > self.file_size:
            raise EOFError

    def _read_scalars(self, value_type: int, count: int) -> list[Any]:
        layout = f"<{count}{SCALAR_CODES[value_type]}"
        return list(struct.unpack(layout, self._read_bytes(struct.calcsize(layout))))

    def _read_string(self) -> str | SkippedValue:
        length = self.read_count(_MAX_STRING_BYTES, "bytes in a string")
        if length <= _MAX_KEPT_STRING_BYTES:
            return self._read_bytes(length).decode(errors="replace")
        self._skip_bytes(length)
        return SkippedValue(length)

    def _read_array(self) -> list[Any] | SkippedValue:
        item_type = self.read_uint32()
        length = self.read_count(_MAX_ARRAY_ITEMS, "items in an array")
        if item_type == _STRING_TYPE:
            return self._skip_strings(length)
        if item_type not in SCALAR_CODES:
            raise MalformedGguf(f"it has an array of unknown type {item_type}")
        if length <= _MAX_KEPT_ARRAY_ITEMS:
            return self._read_scalars(item_type, length)
        self._skip_bytes(length * struct.calcsize(SCALAR_CODES[item_type]))
        return SkippedValue(length)

    def _skip_strings(self, count: int) -> SkippedValue:
        """Step over an array of strings, and return its length, digest and position."""
        array_start = self.file.tell()
        digest_start = array_start
        position = array_start
        with mmap.mmap(self.file.fileno(), 0, prot=mmap.PROT_READ) as data:
            # The checks come between batches, so that the loop over a large vocabulary does nothing but step.
            for first_index, end_index in pairwise([0, *range(FREE_TOKENS, count, 1024), count]):
                if first_index == FREE_TOKENS:
                    digest_start = position
                try:
                    for _ in range(end_index - first_index):
                        position += 8 + unpack_string_length(data, position)[0]
                except (struct.error, OverflowError):
                    if position - digest_start <= _MAX_STRING_BYTES:
                        raise EOFError from None
                if position - digest_start > _MAX_STRING_BYTES:
                    raise MalformedGguf(
                        f"an array of strings is past the limit of {_MAX_STRING_BYTES:,} bytes"
                    )
            digest = hashlib.sha256(data[digest_start:position]).hexdigest()
        self._skip_bytes(position - self.file.tell())
        return SkippedValue(count, digest, array_start)
