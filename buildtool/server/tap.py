"""Compiles the logits tap, and reads what it captured one row at a time.

The tap, tap.c, is a library that is preloaded into a server. It writes a record for each output of each
decode call.
"""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from buildtool.builder import compilers
from buildtool.server import hold
from buildtool.server.layout import BatchLayout
from buildtool.state import store

ModelRole = Literal["target", "draft"]
CaptureSpan = tuple[int, int]  # byte offsets into a capture

ANY_SEQUENCE = -1

_RECORD = struct.Struct("=11if16s")
_FORCED_TOKEN = struct.Struct("=3i")
# The bits of a record's flags.
_HAS_NAN = 1
_CONSTANT = 2
# Contexts are numbered as they first decode, and a draft model only ever follows its target.
_TARGET_CONTEXT = 0
_KEPT_BYTES = 32 * 2**20  # how much of the floats is kept, from the start of a run
_REMEMBERED_SPANS = 32
_SOURCE = Path(__file__).with_name("tap.c")


class TapRecordKind(IntEnum):
    """The kinds of record that the tap writes."""

    LOGITS = 1
    UNREADABLE = 2  # a row that the library did not give
    GRAPH_CAPTURE = 3
    GRAPH_LAUNCH = 4
    SAMPLED = 5  # the logits that a backend sampler kept, with -inf for the others
    HEAD = 6  # an output of a DFlash2 or MTP head, an embedding, or a reranker's score
    BATCH = 7


_ROW_KINDS = {
    kind.value: kind
    for kind in (TapRecordKind.LOGITS, TapRecordKind.UNREADABLE, TapRecordKind.SAMPLED, TapRecordKind.HEAD)
}


def source_version() -> str:
    """Return a hash of the tap's source, which decides what a capture holds."""
    return store.digest_json(
        [
            store.cached_sha256(path)
            for path in (_SOURCE, _SOURCE.with_name("blake2b.h"), _SOURCE.with_name("hold.h"))
        ]
    )


def compile_tap(layout: BatchLayout | None) -> Path:
    """Return the compiled tap for a server whose batches have this layout.

    Without a layout, the tap doesn't intercept llama_decode.
    """
    flags = layout.compiler_flags() if layout else []
    return compilers.compile_preload_library(
        _SOURCE, store.digest_json([source_version(), flags]), "the logits tap", flags
    )


def role_of_context(context: int) -> ModelRole:
    """Return whether the llama_context with this number belongs to the target model or to a draft."""
    return "target" if context == _TARGET_CONTEXT else "draft"


class CapturedRow(NamedTuple):
    """One output of a decode call."""

    kind: TapRecordKind
    role: ModelRole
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
    offset: int  # of the row's record in the capture

    @property
    def computation(self) -> tuple[int, ...]:
        """Return the fields that must be equal for two rows to come from the same computation."""
        return self.kind, self.position, self.token, self.column, self.columns, self.floats

    def equals(self, other: "CapturedRow") -> bool:
        """Return whether both rows come from the same computation, and have the same bits and sampled token."""
        return (self.computation, self.digest, self.chosen) == (other.computation, other.digest, other.chosen)


@dataclass(frozen=True)
class CapturedBatch:
    """The input of one decode call of the target."""

    tokens: int
    sequences: int


class _TapRecord(NamedTuple):
    """A record as tap.c writes it."""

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
class TapCapture:
    """The file of records of one run. Captures in one folder share the floats that they keep."""

    path: Path
    keep: frozenset[str] = frozenset()  # digests of rows whose floats are wanted, however late they come
    kept_bytes: int = _KEPT_BYTES
    layout: BatchLayout | None = None  # of the server's batches
    watched: frozenset[str] = (
        frozenset()
    )  # environment variables; the tap notes which of them the server reads
    # These two are only for runs that explain a difference, and for a reference that spills its weights.
    beside: Path | None = None  # another library to preload
    settings: Mapping[str, str] = field(default_factory=dict)  # more variables for the preloaded libraries

    @property
    def _floats_folder(self) -> Path:
        return self.path.parent / "floats"

    @property
    def _read_variables_file(self) -> Path:
        return self.path.with_suffix(".asked")

    def unread_variables(self) -> frozenset[str]:
        """Return the watched variables that the server never asked for."""
        return self.watched - set(self._read_variables_file.read_text().split())

    def prepare(self) -> dict[str, str]:
        """Clear the capture, and return the server's variables that make the tap write to it once its file exists."""
        self.path.unlink(missing_ok=True)
        self._floats_folder.mkdir(exist_ok=True)
        self._read_variables_file.write_text("")
        return {
            "BUILDTOOL_TAP": str(self.path),
            "BUILDTOOL_TAP_FLOATS": str(self._floats_folder),
            "BUILDTOOL_TAP_BYTES": str(self.kept_bytes),
            "BUILDTOOL_TAP_KEEP": ",".join(sorted(self.keep)),
            "BUILDTOOL_TAP_FORCE": "",
            "BUILDTOOL_TAP_WATCH": "".join(f"{name}," for name in sorted(self.watched)),
            "BUILDTOOL_TAP_ASKED": str(self._read_variables_file),
            **hold.prepare_fifos(self.path),
            **self.settings,
        }

    def force_tokens(self, tokens: Iterable[tuple[int, int, int]]) -> None:
        """Set the tokens that the server samples in the next request, for a `make_forcing_capture`.

        Each item has a sequence, a position, and the token that is to follow that position.
        """
        records = [_FORCED_TOKEN.pack(sequence, position, token) for sequence, position, token in tokens]
        self.path.with_suffix(".forced").write_bytes(b"".join(records))

    def size(self) -> int:
        """Return the offset that follows the last whole record."""
        size = self.path.stat().st_size
        return size - size % _RECORD.size

    def _read_span(self, span: CaptureSpan) -> bytes:
        start, end = span
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)

    def _records(self, span: CaptureSpan) -> Iterator[_TapRecord]:
        """Return each record in a span."""
        return map(_TapRecord._make, _RECORD.iter_unpack(self._read_span(span)))

    def read_rows(self, span: CaptureSpan, role: ModelRole | None = None) -> Iterator[CapturedRow]:
        """Yield the rows in a span, of all models or of only the model with this role."""
        rows = _parse_rows(self._read_span(span), *span)
        return (row for row in rows if role in (None, row.role))

    def read_batches(self, span: CaptureSpan) -> list[CapturedBatch]:
        """Return the target model's batches in a span."""
        records = (record for record in self._records(span) if record.kind == TapRecordKind.BATCH)
        # A batch's record keeps its two counts in fields that are named for rows.
        return [CapturedBatch(tokens=record.columns, sequences=record.sequence) for record in records]

    def read_floats(self, row: CapturedRow) -> bytes | None:
        """Return a row's floats, if a run in this folder kept them."""
        path = self._floats_folder / row.digest
        if path.exists() and path.stat().st_size == 4 * row.floats:
            return path.read_bytes()
        return None

    def count_graph_replays(self) -> int:
        """Return how often a CUDA graph was launched, without the launch that follows each graph's capture."""
        kinds = Counter(record.kind for record in self._records((0, self.size())))
        return max(0, kinds[TapRecordKind.GRAPH_LAUNCH] - kinds[TapRecordKind.GRAPH_CAPTURE])


@lru_cache(maxsize=_REMEMBERED_SPANS)
def _parse_rows(content: bytes, start: int, end: int) -> tuple[CapturedRow, ...]:
    """Return the rows among the records of a span. A comparison asks for the same ones many times."""
    records = map(_TapRecord._make, _RECORD.iter_unpack(content))
    return tuple(
        CapturedRow(
            kind=_ROW_KINDS[record.kind],
            role=role_of_context(record.context),
            sequence=record.sequence,
            position=record.position,
            token=record.token,
            column=record.column,
            columns=record.columns,
            floats=record.floats,
            has_nan=bool(record.flags & _HAS_NAN),
            constant=bool(record.flags & _CONSTANT),
            chosen=record.chosen,
            best=record.best,
            margin=record.margin,
            digest=record.digest.hex(),
            offset=offset,
        )
        for offset, record in zip(range(start, end, _RECORD.size), records, strict=True)
        if record.kind in _ROW_KINDS
    )


def make_forcing_capture(path: Path) -> TapCapture:
    """Return a capture whose server samples the tokens given to `force_tokens`, and keeps only those rows' floats."""
    return TapCapture(path, kept_bytes=0, settings={"BUILDTOOL_TAP_FORCE": str(path.with_suffix(".forced"))})
