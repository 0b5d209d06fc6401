"""Describes the kinds of CUDA kernel that some models need, and reads the file that records them in a pruned build."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from buildtool.errors import SmokeError
from buildtool.models import ggml_types
from buildtool.state.versioned import read_versioned_json

# The file lies beside the programs of a pruned build, so that it is copied and published with them.
FILE_NAME = "kernels.json"
_FORMAT = 1
# This stands for a head size or a GQA ratio that is not known, so that the kernels for all are needed.
ANY = 0
# A plain graph attends only through a padded KV cache, with a mask and no ALiBi or soft cap. Its activations
# are F32, and its experts are quantized. Any other graph is general.
PLAIN = "plain"
GENERAL = "general"
_GENERAL_DESCRIPTION = "unquantized experts or other architectures than Qwen3, Qwen3.5 and DFlash"


@dataclass(frozen=True)
class KernelSelection:
    """The kinds of CUDA kernel that some models need, or that a pruned build has."""

    types: frozenset[int] = frozenset()  # of the matrices that are multiplied
    attention: frozenset[tuple[int, int]] = frozenset()  # pairs of a head size and a GQA ratio
    kv: frozenset[tuple[str, str]] = frozenset()  # the types of K and V, as ggml.h names them
    layers: frozenset[str] = frozenset()  # the rarer kinds: indexer, rwkv, ssm, and media for a projector
    # PLAIN, GENERAL or both. A build that records neither has the kernels of both.
    graphs: frozenset[str] = frozenset()

    @property
    def is_plain(self) -> bool:
        """Return whether every selected model has a plain graph."""
        return self.graphs == {PLAIN}

    def __or__(self, other: "KernelSelection") -> "KernelSelection":
        return KernelSelection(**{name: value | getattr(other, name) for name, value in vars(self).items()})

    def describe_missing(self, needed: "KernelSelection") -> list[str]:
        """Return a description of each kind of kernel in `needed` that this selection doesn't cover."""
        missing_attention = set()
        for size, ratio in needed.attention:
            if self.attention.isdisjoint({(size, ratio), (size, ANY), (ANY, ANY)}):
                missing_attention.add((size, ratio))
        missing = KernelSelection(
            types=needed.types - self.types,
            attention=frozenset(missing_attention),
            kv=needed.kv - self.kv,
            layers=needed.layers - self.layers,
            graphs=needed.graphs if self.is_plain else frozenset(),
        )
        return missing.describe()

    def describe(self) -> list[str]:
        """Return a description of each kind of kernel in the selection."""
        descriptions = [f"{ggml_types.name_of(type_id)} matrices" for type_id in sorted(self.types)]
        for size, ratio in sorted(self.attention):
            descriptions.append(f"head size {size or 'any'} with GQA ratio {ratio or 'any'}")
        descriptions += [f"{key_type}/{value_type} KV cache" for key_type, value_type in sorted(self.kv)]
        descriptions += [f"{name} layers" for name in sorted(self.layers)]
        if GENERAL in self.graphs:
            descriptions.append(_GENERAL_DESCRIPTION)
        return descriptions

    def to_json(self) -> dict[str, Any]:
        """Return the selection as kernels.json holds it."""
        return {
            "format": _FORMAT,
            "types": sorted(self.types),
            "attention": sorted(map(list, self.attention)),
            "kv": sorted(map(list, self.kv)),
            "layers": sorted(self.layers),
            "graphs": sorted(self.graphs),
        }


def read_selection_of(binary: Path) -> KernelSelection | None:
    """Return the selection that a program was built for, or None if the program has every kernel."""
    path = binary.with_name(FILE_NAME)
    if not path.exists():
        return None
    document = read_versioned_json(path, _FORMAT)
    if document is not None:
        with suppress(ValidationError):
            return TypeAdapter(KernelSelection).validate_python(document)
    raise SmokeError(
        f"{path} is damaged, or from a newer release.",
        "Unpack the build again, or upgrade buildtool.",
        id="kernel-list-unreadable",
    )
