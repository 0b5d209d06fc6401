"""Compiling tap.c, and reading what it captured one row at a time."""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Literal, NamedTuple

from buildtool import store
from buildtool.builder import compilers
from buildtool.server.layout import Layout

Role = Literal["target", "draft"]
Span = tuple[int, int]  # byte offsets into a capture

ANY_SEQUENCE = -1

_RECORD = struct.Struct("=11if16s")
_FORCED = struct.Struct("=3i")
_HAS_NAN, _CONSTANT = 1, 2
_TARGET = 0  # contexts are numbered as they first decode, and a draft only ever follows its target
_KEPT_BYTES = 32 * 2**20  # of floats, from the start of a run
_SOURCE = Path(__file__).with_name("tap.c")


class Kind(IntEnum):
    """What a record stands for."""

    LOGITS = 1
    UNREADABLE = 2  # a row that the library did not give
    GRAPH_CAPTURE = 3
    GRAPH_LAUNCH = 4
    SAMPLED = 5  # the logits that a backend sampler kept, with -inf for the others
    HEAD = 6  # an output of a DFlash2 or MTP head
    BATCH = 7


_ROW_KINDS = {kind.value: kind for kind in (Kind.LOGITS, Kind.UNREADABLE, Kind.SAMPLED, Kind.HEAD)}


def version() -> str:
    """Return a hash of the tap's source, which decides what a capture holds."""
    return store.digest([store.sha256(path) for path in (_SOURCE, _SOURCE.with_name("blake2b.h"))])


def library(layout: Layout | None) -> Path:
    """Return the tap for a server whose batches have this layout. With none, it doesn't see llama_decode."""
    flags = layout.flags() if layout else []
    return compilers.shared_library(_SOURCE, store.digest([version(), flags]), "the logits tap", flags)


def role_of(context: int) -> Role:
    return "target" if context == _TARGET else "draft"


class Row(NamedTuple):
    """One output of a decode call."""

    kind: Kind
    role: Role
    sequence: int  # the server's slot
    position: int  # in the sequence
    token: int  # the input at that position
    column: int  # among its sequence's outputs in the batch; in a verify batch, all but column 0 are drafted
    columns: int
    floats: int  # 0 if the row could not be read
    has_nan: bool
    constant: bool
    chosen: int  # the token that a backend sampler chose, or -1
    best: int  # the index of the largest value
    margin: float  # between the two largest values
    digest: str  # BLAKE2b-128 of the floats
    offset: int

    @property
    def place(self) -> tuple[int, ...]:
        """What must be equal for two rows to be the same computation."""
        return self.kind, self.position, self.token, self.column, self.columns, self.floats

    def equals(self, other: "Row") -> bool:
        return (self.place, self.digest, self.chosen) == (other.place, other.digest, other.chosen)


@dataclass(frozen=True)
class Batch:
    """The input of one decode call of the target."""

    tokens: int
    sequences: int


class _Record(NamedTuple):
    kind: int
    context: int
    sequence: int
    position: int
    token: int
    column: int
    columns: int
    floats: int
    flags: int
    chosen: int
    best: int
    margin: float
    digest: bytes


@dataclass(frozen=True)
class Capture:
    """The file of records of one run. Captures in one folder share the floats that they keep."""

    path: Path
    keep: frozenset[str] = frozenset()  # digests of rows whose floats are wanted, however late they come
    kept_bytes: int = _KEPT_BYTES
    layout: Layout | None = None  # of the server's batches
    watched: frozenset[str] = frozenset()  # variables of which to note whether the server asks for them
    # Only for runs that explain a difference:
    beside: Path | None = None  # another library to preload
    settings: Mapping[str, str] = field(default_factory=dict)

    @property
    def _floats(self) -> Path:
        return self.path.parent / "floats"

    @property
    def _asked(self) -> Path:
        return self.path.with_suffix(".asked")

    def unread_variables(self) -> frozenset[str]:
        """Return the watched variables that the server never asked for."""
        return self.watched - set(self._asked.read_text().split())

    def prepare(self) -> dict[str, str]:
        """Clear the capture, and return the variables that make the tap write to it once it exists."""
        self.path.unlink(missing_ok=True)
        self._floats.mkdir(exist_ok=True)
        self._asked.write_text("")
        return {
            "BUILDTOOL_TAP": str(self.path),
            "BUILDTOOL_TAP_FLOATS": str(self._floats),
            "BUILDTOOL_TAP_BYTES": str(self.kept_bytes),
            "BUILDTOOL_TAP_KEEP": ",".join(sorted(self.keep)),
            "BUILDTOOL_TAP_FORCE": "",
            "BUILDTOOL_TAP_WATCH": "".join(f"{name}," for name in sorted(self.watched)),
            "BUILDTOOL_TAP_ASKED": str(self._asked),
            **self.settings,
        }

    def force(self, tokens: Iterable[tuple[int, int, int]]) -> None:
        """Under `forcing`, set the token that follows each sequence and position in the next request."""
        self.path.with_suffix(".forced").write_bytes(b"".join(_FORCED.pack(*each) for each in tokens))

    def size(self) -> int:
        """Return the offset that follows the last whole record."""
        size = self.path.stat().st_size
        return size - size % _RECORD.size

    def _records(self, span: Span) -> Iterator[tuple[int, _Record]]:
        with self.path.open("rb") as file:
            file.seek(span[0])
            content = file.read(span[1] - span[0])
        records = map(_Record._make, _RECORD.iter_unpack(content))
        return zip(range(*span, _RECORD.size), records, strict=True)

    def rows(self, span: Span, role: Role | None = None) -> Iterator[Row]:
        for offset, record in self._records(span):
            own = role_of(record.context)
            if record.kind not in _ROW_KINDS or role not in (None, own):
                continue
            yield Row(
                _ROW_KINDS[record.kind],
                own,
                record.sequence,
                record.position,
                record.token,
                record.column,
                record.columns,
                record.floats,
                bool(record.flags & _HAS_NAN),
                bool(record.flags & _CONSTANT),
                record.chosen,
                record.best,
                record.margin,
                record.digest.hex(),
                offset,
            )

    def batches(self, span: Span) -> list[Batch]:
        records = (record for _, record in self._records(span) if record.kind == Kind.BATCH)
        return [Batch(record.columns, record.sequence) for record in records]

    def floats(self, row: Row) -> bytes | None:
        """Return a row's floats, if a run in this folder kept them."""
        path = self._floats / row.digest
        if path.exists() and path.stat().st_size == 4 * row.floats:
            return path.read_bytes()
        return None

    def graph_replays(self) -> int:
        """Count the launches of a CUDA graph other than the one that follows its capture."""
        kinds = Counter(record.kind for _, record in self._records((0, self.size())))
        return max(0, kinds[Kind.GRAPH_LAUNCH] - kinds[Kind.GRAPH_CAPTURE])


def forcing(path: Path) -> Capture:
    """Return a capture whose server samples the tokens given to `force`, and keeps just those rows' floats."""
    return Capture(path, kept_bytes=0, settings={"BUILDTOOL_TAP_FORCE": str(path.with_suffix(".forced"))})
