"""Reading a GGUF model's header, and checking that its files are whole.

The gguf package takes many seconds and most of a gigabyte on a large vocabulary, and rejects the
tensor types that it doesn't know, which are those that forks bring. This reader skips long arrays.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from buildtool.errors import SmokeError
from buildtool.models import ggml_types
from buildtool.models.gguf_values import GgufValueReader, MalformedGguf, SkippedValue, unpack_string_length

_MAGIC = b"GGUF"
_MAX_ENTRIES = 2**17  # of keys, and of tensors
_DEFAULT_ALIGNMENT = 32
_SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_GET_AGAIN_HINT = "Download or convert the model again."
_SAME_UPLOAD_HINT = "Download every shard again, from the same upload."


@dataclass(frozen=True)
class GgufTensor:
    """A tensor as a GGUF header describes it."""

    name: str
    shape: tuple[int, ...]  # the row's length first
    type_id: int
    room: int = 0  # the bytes from its start to the next tensor's, or to the end of its file
    is_last: bool = False  # of its file
    shard: int = 0  # the index of its file
    start: int = 0  # the position of its data in that file


@dataclass(frozen=True)
class GgufHeader:
    """A model's files, the metadata of the first file, and the tensors of all of them."""

    shards: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: tuple[GgufTensor, ...]

    @property
    def path(self) -> Path:
        """The file that llama.cpp is given, which is the first shard."""
        return self.shards[0]

    @property
    def architecture(self) -> str:
        """The value of general.architecture, or an empty string if there is none."""
        return str(self.metadata.get("general.architecture", ""))

    def architecture_value(self, key: str) -> Any:
        """Return the value of ARCHITECTURE.KEY, or None if there is none."""
        return self.metadata.get(f"{self.architecture}.{key}")

    def architecture_number(self, key: str) -> int | None:
        """Return the value of ARCHITECTURE.KEY if it is a whole number, or else None."""
        value = self.architecture_value(key)
        return value if isinstance(value, int) else None

    def has_tensor(self, pattern: str) -> bool:
        """Return whether any tensor's name begins with a match of this regular expression."""
        return any(re.match(pattern, tensor.name) for tensor in self.tensors)

    @property
    def tokens(self) -> SkippedValue:
        """The length and the digest of the vocabulary. The length is 0 if the file has no vocabulary."""
        tokens = self.metadata.get("tokenizer.ggml.tokens")
        return tokens if isinstance(tokens, SkippedValue) and tokens.digest else SkippedValue(0)

    def read_token_texts(self) -> Iterator[bytes]:
        """Yield each token's text as the loader keeps it: up to a NUL, and numbered if that is empty."""
        with self.path.open("rb") as file:
            file.seek(self.tokens.start)
            for token_id in range(len(self.tokens)):
                (length,) = unpack_string_length(file.read(8))
                text, _, _ = file.read(length).partition(b"\0")
                yield text or b"[EMPTY_%d]" % token_id

    @property
    def alignment(self) -> int:
        """The number of bytes to a multiple of which each tensor's data is padded."""
        return int(self.metadata.get("general.alignment", _DEFAULT_ALIGNMENT))

    @property
    def trunk_layers(self) -> int:
        """The number of layers before the MTP block."""
        all_layers = self.architecture_number("block_count") or 0
        declared_mtp_layers = self.architecture_number("nextn_predict_layers") or 0
        return max(0, all_layers - declared_mtp_layers)

    @property
    def mtp_layers(self) -> int:
        """The number of layers in the MTP block. It is 0 if a tool stripped the block's tensors and left its key."""
        if not self.has_tensor(r".*\bnextn\b"):
            return 0
        return self.architecture_number("nextn_predict_layers") or 0

    @property
    def draft_kind(self) -> str | None:
        """The kind of draft-only model that this is, or None for a model that stands alone."""
        if self.architecture == "eagle3":
            return "eagle3"
        if not self.architecture.startswith("dflash"):
            has_trunk = self.trunk_layers > 0 and self.has_tensor(r"blk\.0\.")
            return "mtp" if self.mtp_layers and not has_trunk else None
        if self.has_tensor("markov_w1"):
            return "dspark"
        if self.has_tensor("selector_hidden"):
            return "dflash2"
        return "lilicorr" if "lilicorr.hidden_size" in self.metadata else "dflash"

    def with_overrides(self, overrides: Iterable[str]) -> "GgufHeader":
        """Return the header as the loader sees it under --override-kv, whose items are KEY=TYPE:VALUE."""
        new_values: dict[str, Any] = {}
        for override in overrides:
            key, _, typed_value = override.partition("=")
            type_name, _, value = typed_value.partition(":")
            if type_name == "bool":
                new_values.setdefault(key, value == "true")
            elif type_name == "int" and re.fullmatch(r"-?[0-9]{1,19}", value):
                new_values.setdefault(key, int(value))
            else:
                new_values.setdefault(key, value)
        # The file is read before any override counts.
        new_values.pop("general.alignment", None)
        return replace(self, metadata=self.metadata | new_values)


def shard_names(name: str) -> list[str]:
    """Return the names or URLs of all shards, given that of the first. Any other name is returned alone."""
    match = re.search(r"-00001-of-(\d{5})\.gguf(?=$|\?)", name)
    if not match:
        return [name]
    shard_count = int(match[1])
    later_names = [name.replace("-00001-of-", f"-{number:05}-of-") for number in range(2, shard_count + 1)]
    return [name, *later_names]


def is_gguf(path: Path) -> bool:
    """Return whether a file is meant as GGUF, by its first bytes or its suffix. A cached blob has no suffix."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC or path.suffix == ".gguf"
    return False


def read_header(path: Path, *, needs_weights: bool = True) -> GgufHeader:
    """Return a model's header, with the tensors of all its shards. Raises `SmokeError` if the model is not whole.

    Without `needs_weights`, a file may end anywhere after its header.
    """
    first_shard = _read_file(path, needs_weights)
    shard_count = first_shard.metadata.get("split.count")
    if not isinstance(shard_count, int) or shard_count <= 1:
        return first_shard
    if first_shard.metadata.get("split.no") or not _SHARD_SUFFIX.search(path.name):
        raise SmokeError(
            f"{path} is one of {shard_count} shards, but not the first under its own name.",
            f"Name the file that ends in -00001-of-{shard_count:05}.gguf, with the others beside it.",
            id="shard-not-first",
        )

    shard_paths = [path]
    tensors = list(first_shard.tensors)
    for number in range(2, shard_count + 1):
        shard = _read_later_shard(path, number, shard_count, needs_weights)
        shard_paths.append(shard.path)
        tensors += [replace(tensor, shard=number - 1) for tensor in shard.tensors]

    distinct_count = len({tensor.name for tensor in tensors})
    declared_count = first_shard.metadata.get("split.tensors.count")
    if distinct_count != len(tensors) or declared_count not in (None, distinct_count):
        raise SmokeError(
            f"The shards of {path} do not hold each of its tensors once.",
            _SAME_UPLOAD_HINT,
            id="shards-mixed",
        )
    return GgufHeader(tuple(shard_paths), first_shard.metadata, tuple(tensors))


def _read_later_shard(first_path: Path, number: int, shard_count: int, needs_weights: bool) -> GgufHeader:
    """Return the header of the shard with this number, counted from 1, which lies beside the first shard."""
    path = first_path.with_name(_SHARD_SUFFIX.sub(f"-{number:05}-of-{shard_count:05}.gguf", first_path.name))
    if not path.exists():
        raise SmokeError(
            f"Shard {number} of {shard_count} is missing: {path}.",
            "Download every shard.",
            id="shard-missing",
        )
    shard = _read_file(path, needs_weights)
    if shard.metadata.get("split.no") != number - 1:
        raise SmokeError(
            f"{path} is not shard {number}, as its name says.", _SAME_UPLOAD_HINT, id="shard-misnamed"
        )
    return shard


def _read_file(path: Path, needs_weights: bool) -> GgufHeader:
    """Return the header of a single file, and turn every way of failing into a `SmokeError`."""
    try:
        if path.exists() and not path.is_file():
            raise SmokeError(f"The model {path} is not a file.", "Name a GGUF file.", id="model-not-a-file")
        with path.open("rb") as file:
            file_size = os.fstat(file.fileno()).st_size
            first_bytes = file.read(512)
            if not first_bytes.startswith(_MAGIC):
                raise _explain_not_gguf(path, first_bytes)
            file.seek(len(_MAGIC))
            return _parse_header(path, GgufValueReader(file, file_size), needs_weights)
    except OSError as error:
        raise SmokeError(
            f"Can't read the model {path}: {error.strerror}.", "Check the path.", id="model-unreadable"
        ) from error
    except EOFError:
        raise SmokeError(
            f"{path} is cut off inside its header.", _GET_AGAIN_HINT, id="model-header-truncated"
        ) from None
    except MalformedGguf as error:
        raise SmokeError(
            f"{path} is not a valid GGUF file: {error}.", _GET_AGAIN_HINT, id="model-malformed"
        ) from error


def _parse_header(path: Path, reader: GgufValueReader, needs_weights: bool) -> GgufHeader:
    """Read what follows the magic bytes, and check that the file is as long as its tensors need."""
    version = reader.read_uint32()
    if version not in (2, 3):
        raise MalformedGguf(f"its version is {version}, and llama.cpp reads little-endian versions 2 and 3")
    tensor_count = reader.read_count(_MAX_ENTRIES, "tensors")
    key_count = reader.read_count(_MAX_ENTRIES, "keys")
    keys_and_values = []
    for _ in range(key_count):
        key = reader.read_name()
        keys_and_values.append((key, reader.read_value()))
    tensors = []
    offsets = []  # from the start of the tensors' data
    for _ in range(tensor_count):
        tensors.append(_read_tensor(reader))
        offsets.append(reader.read_uint64())
    _require_distinct("key", (key for key, _ in keys_and_values))
    _require_distinct("tensor", (tensor.name for tensor in tensors))

    metadata = dict(keys_and_values)
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or not 0 < alignment <= 2**24 or alignment.bit_count() > 1:
        raise MalformedGguf("its alignment is not a sane power of two")
    header_end = reader.file.tell()
    padding = -header_end % alignment
    data_start = header_end + padding

    data_end = header_end
    if tensors:
        data_end = data_start + _least_data_size(tensors, offsets)
    if needs_weights and reader.file_size < data_end:
        at_least = "at least " if None in map(_known_size, tensors) else ""
        raise SmokeError(
            f"{path} is cut off: it has {reader.file_size:,} bytes of {at_least}{data_end:,}.",
            "Finish or repeat the download.",
            id="model-truncated",
        )
    if "split.count" in metadata and reader.file_size > data_end:
        reader.file.seek(data_end)
        if _MAGIC in reader.file.read(alignment + len(_MAGIC)):
            raise SmokeError(
                f"{path} is several shards joined end to end, as `cat` does.",
                "Keep the shards as separate files and name the first, or use `llama-gguf-split --merge`.",
                id="shards-concatenated",
            )
    return GgufHeader((path,), metadata, _with_room(tensors, offsets, data_start, reader.file_size))


def _read_tensor(reader: GgufValueReader) -> GgufTensor:
    """Read a tensor's name, shape and type. The offset of its data comes next in the file."""
    name = reader.read_name()
    dimension_count = reader.read_uint32()
    if dimension_count > 4:
        raise MalformedGguf(f"the tensor {name} has {dimension_count} dimensions")
    shape = tuple(reader.read_uint64() for _ in range(dimension_count))
    return GgufTensor(name, shape, type_id=reader.read_uint32())


def _known_size(tensor: GgufTensor) -> int | None:
    """Return a tensor's size in bytes, or None if the layout of its type is not certain."""
    tensor_type = ggml_types.BY_ID.get(tensor.type_id)
    # Forks number their own types from where upstream's table stood, so the newest ids say nothing sure.
    if tensor_type is None or tensor_type.id >= ggml_types.BY_NAME["NVFP4"].id:
        return None
    return math.prod(tensor.shape) // tensor_type.block * tensor_type.size


def _least_data_size(tensors: Sequence[GgufTensor], offsets: Sequence[int]) -> int:
    """Return the bytes of data that the tensors need. A tensor of unknown size counts as one byte."""
    ends = []
    for tensor, offset in zip(tensors, offsets, strict=True):
        size = _known_size(tensor)
        ends.append(offset + (1 if size is None else size))
    return max(ends)


def _with_room(
    tensors: Sequence[GgufTensor], offsets: Sequence[int], data_start: int, file_size: int
) -> tuple[GgufTensor, ...]:
    """Return the tensors of a file with their fields `start`, `room` and `is_last` filled in."""
    placed_tensors = []
    for index, tensor in enumerate(tensors):
        is_last = index == len(tensors) - 1
        next_offset = file_size - data_start if is_last else offsets[index + 1]
        room = next_offset - offsets[index]
        placed_tensors.append(replace(tensor, start=data_start + offsets[index], room=room, is_last=is_last))
    return tuple(placed_tensors)


def _require_distinct(what: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise MalformedGguf(f"it has the {what} {name} {count} times")


def _explain_not_gguf(path: Path, first_bytes: bytes) -> SmokeError:
    """Return the error for a file that is not GGUF, which says what the file is if its start shows that."""
    if not first_bytes:
        return SmokeError(f"{path} is empty.", _GET_AGAIN_HINT, id="model-empty")
    text = first_bytes.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if text.startswith(b"version https://git-lfs"):
        return SmokeError(
            f"{path} is a Git LFS pointer, not the model.",
            "Run `git lfs pull` beside it.",
            id="model-is-lfs-pointer",
        )
    if text.startswith(b"<"):
        return SmokeError(
            f"{path} is an HTML page, not a model.",
            "Download the file itself: on Hugging Face its address has /resolve/, not /blob/.",
            id="model-is-html",
        )
    # A safetensors file starts with a length of eight bytes, and then has JSON.
    if first_bytes[8:10] == b'{"':
        return SmokeError(
            f"{path} is a safetensors file, not a GGUF file.",
            "Convert the model to GGUF.",
            id="model-is-safetensors",
        )
    return SmokeError(
        f"{path} is not a GGUF file: it starts with {first_bytes[:16]!r}.",
        _GET_AGAIN_HINT,
        id="model-not-gguf",
    )
