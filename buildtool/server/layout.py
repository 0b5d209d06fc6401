"""Finds the offsets of the fields of `llama_batch` in a server's libllama.

The tap reads that struct, and forks change it. For a build from this machine, the headers that it read give
the offsets. For any library, batch.c measures them in the batches that the library makes.
"""

import posixpath
import re
from collections import defaultdict
from dataclasses import astuple, dataclass
from pathlib import Path

from buildtool.builder import build_store, compilers
from buildtool.builder.build_store import StoredBuild
from buildtool.server import environment
from buildtool.server.server_build import ServerBuild
from buildtool.source.gitstore import GitStore
from buildtool.state import store
from buildtool.system import process

# The tap passes this many bytes of a batch on, so it need not know the struct's true size.
_MAX_BATCH_BYTES = 256
_PROBE_TOKENS = 997  # the size of the batches that a library is asked to make
_SOURCE = Path(__file__).with_name("batch.c")
_API_HEADER = re.compile(r"(llama|ggml|gguf)[\w-]*\.h")
_DECODE_DECLARATION = re.compile(rb"int\w*\s+llama_decode\s*\(([^)]*)\)\s*;")
_CONTEXT_AND_BATCH_BY_VALUE = re.compile(rb"[^,]*llama_context[^,]*,[\w\s]*\bllama_batch\b[\w\s]*")
_CONDITIONAL_FIELDS = re.compile(rb"struct\s+llama_batch\s*\{[^}]*#\s*if")
_PRINT_OFFSETS = f"""\
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include "llama.h"

#define AT(field, type) _Generic(((struct llama_batch *)0)->field, type: offsetof(struct llama_batch, field))
_Static_assert(sizeof(struct llama_batch) <= {_MAX_BATCH_BYTES}, "too large");

int main(void) {{
    printf("%zu %zu %zu %zu %zu", AT(n_tokens, int32_t), AT(token, int32_t *), AT(pos, int32_t *),
           AT(seq_id, int32_t **), AT(logits, int8_t *));
}}
"""


@dataclass(frozen=True)
class BatchLayout:
    """The offsets of the fields of a `llama_batch`, in bytes."""

    n_tokens: int
    token: int
    seq_id: int
    logits: int
    pos: int
    # An empty batch doesn't show which of two arrays holds the positions, so this is the other candidate.
    # The tap decides between them when it sees a batch in use.
    pos_or: int

    def compiler_flags(self) -> list[str]:
        """Return the -D flags that give tap.c this layout."""
        flags = [f"-DBATCH_ROOM={_MAX_BATCH_BYTES}"]
        flags += [f"-DBATCH_{field.upper()}={offset}" for field, offset in vars(self).items()]
        return flags

    def agrees_with(self, declared: "BatchLayout") -> bool:
        """Return whether this measured layout fits the layout that the headers declare."""
        return (
            self.n_tokens == declared.n_tokens
            and self.token == declared.token
            and self.seq_id == declared.seq_id
            and self.logits == declared.logits
            and declared.pos in (self.pos, self.pos_or)
        )


@dataclass(frozen=True)
class DetectedBatchLayout:
    """The layout with which the tap can read a server's batches, or the reason that it can't."""

    layout: BatchLayout | None  # None if the tap must leave llama_decode alone
    obstacle: str | None = None  # why the tap would then miss rows


_layouts_by_fingerprint: dict[str, DetectedBatchLayout] = {}  # by the server's fingerprint


def detect_batch_layout(server: ServerBuild) -> DetectedBatchLayout:
    """Return the layout of a server's batches, from its library and from its build's headers if they are stored.

    If both give a layout, the two must agree. The result is remembered for the rest of the command.
    """
    if server.fingerprint not in _layouts_by_fingerprint:
        _layouts_by_fingerprint[server.fingerprint] = _detect(server)
    return _layouts_by_fingerprint[server.fingerprint]


def _detect(server: ServerBuild) -> DetectedBatchLayout:
    library, probe_results = _probe_library(server.binary)
    built = server.built
    if built is None:
        built = _find_build_with_library(library)
    llama_headers = _read_llama_headers(built) if built else {}
    if _has_unusual_decode_signature(llama_headers):
        return DetectedBatchLayout(
            None, "no logits can be read, since its llama_decode takes other arguments"
        )

    measured = _measured_layout(probe_results)
    declared = _declared_layout(built, llama_headers) if built else None
    if measured and declared and not measured.agrees_with(declared):
        return DetectedBatchLayout(
            None, "no logits can be read, since llama.h and libllama disagree on llama_batch"
        )
    if declared:
        return DetectedBatchLayout(declared)
    if measured:
        return DetectedBatchLayout(measured)
    if "opaque" in probe_results:
        # The library has no llama_decode. Its batches are opaque, and the tap needs no layout for them.
        return DetectedBatchLayout(None)
    if not probe_results:
        return DetectedBatchLayout(
            None, "no rows of logits can be captured, as with a statically linked libllama"
        )
    return DetectedBatchLayout(
        None, "no logits can be read, since neither llama.h nor libllama shows llama_batch's layout"
    )


def _probe_library(binary: Path) -> tuple[Path | None, dict[str, list[int]]]:
    """Return the libllama that a server loads, and the offsets at which batch.c found each kind of field."""
    flags = [f"-DTOKENS={_PROBE_TOKENS}", "-fno-builtin"]
    version = store.digest_json([store.cached_sha256(_SOURCE), flags])
    with store.scratch_folder("batch") as scratch:
        probe = compilers.compile_preload_library(_SOURCE, version, "the probe of batches", flags)
        # LD_PRELOAD can't hold a path with a space or a colon, so it gets a relative link.
        (scratch / "batch.so").symlink_to(probe)
        env = environment.clean_environment(binary, scratch) | {"LD_PRELOAD": "./batch.so"}
        result = process.run_captured([binary, "--help"], env=env, cwd=scratch)
    offsets_by_kind = defaultdict(list)
    for kind, offset in re.findall(r"(?m)^batch (\w+) (\d+)$", result.output):
        offsets_by_kind[kind].append(int(offset))
    library_line = re.search(r"(?m)^libllama (/.+)$", result.output)
    library = Path(library_line[1]) if library_line else None
    return library, dict(offsets_by_kind)


def _measured_layout(probe_results: dict[str, list[int]]) -> BatchLayout | None:
    """Return the layout that batch.c found, or None unless exactly one field has each role.

    An array is recognised by the size of its items.
    """
    unique_results = []
    for kind in ("size", "count", "token", "array8", "array1"):
        results = probe_results.get(kind, [])
        if len(results) != 1:
            return None
        unique_results.append(results[0])
    batch_bytes, n_tokens, token, seq_id, logits = unique_results
    # Three arrays have items of 4 bytes: token, pos and n_seq_id.
    int32_arrays = probe_results.get("array4", [])
    if batch_bytes > _MAX_BATCH_BYTES or len(int32_arrays) != 3 or token not in int32_arrays:
        return None
    pos, pos_or = (offset for offset in int32_arrays if offset != token)
    return BatchLayout(n_tokens, token, seq_id, logits, pos, pos_or)


def _find_build_with_library(library: Path | None) -> StoredBuild | None:
    """Return a stored build that has a library with the same content, or None if there is none."""
    if library is None or not library.is_file():
        return None
    library_hash = store.cached_sha256(library)
    for built in build_store.list_builds():
        if library_hash in built.files.values():
            return built
    return None


def _read_llama_headers(built: StoredBuild) -> dict[str, bytes]:
    """Return the content of each llama.h that a build read, by path. There are none if its tree is not stored."""
    git = GitStore()
    tree = built.record.tree
    if not git.has_object(tree):
        return {}
    return git.read_files(
        tree, [path for path in built.read_tree_inputs() if posixpath.basename(path) == "llama.h"]
    )


def _has_unusual_decode_signature(llama_headers: dict[str, bytes]) -> bool:
    """Return whether llama_decode is declared to take anything but a context and a batch by value."""
    for header in llama_headers.values():
        for parameters in _DECODE_DECLARATION.findall(header):
            if not _CONTEXT_AND_BATCH_BY_VALUE.fullmatch(parameters):
                return True
    return False


def _declared_layout(built: StoredBuild, llama_headers: dict[str, bytes]) -> BatchLayout | None:
    """Return the layout in a build's headers, or None if they name other fields or leave the fields to a macro."""
    if not llama_headers or any(_CONDITIONAL_FIELDS.search(header) for header in llama_headers.values()):
        return None
    memo_key = ("llama_batch", _PRINT_OFFSETS, built.key)
    remembered_offsets = store.read_memo(*memo_key)
    if remembered_offsets:
        return BatchLayout(*remembered_offsets)

    api_headers = [
        path for path in built.read_tree_inputs() if _API_HEADER.fullmatch(posixpath.basename(path))
    ]
    api_folders = sorted({posixpath.dirname(path) for path in api_headers})
    include_flags = [f"-Itree/{folder}" for folder in api_folders]
    outputs = set()
    with store.scratch_folder("headers") as scratch:
        GitStore().check_out_files(built.record.tree, built.read_tree_inputs(), scratch / "tree")
        (scratch / "offsets.c").write_text(_PRINT_OFFSETS)
        for path in llama_headers:
            outputs.add(_print_offsets(scratch, [f"-Itree/{posixpath.dirname(path)}", *include_flags]))
    # If the build read several files called llama.h, they must all agree.
    if len(outputs) > 1:
        return None
    output = outputs.pop()
    if not output:
        return None

    n_tokens, token, pos, seq_id, logits = map(int, output.split())
    layout = BatchLayout(n_tokens, token, seq_id, logits, pos, pos)
    store.write_memo(astuple(layout), *memo_key)
    return layout


def _print_offsets(folder: Path, include_flags: list[str]) -> str | None:
    """Compile and run the folder's offsets.c, and return what it prints. Return None if either step fails."""
    compiler = compilers.find_c_compiler().path
    command: process.CommandLine = [compiler, "-w", *include_flags, "offsets.c", "-o", "offsets"]
    if not process.run_captured(command, env=compilers.build_environment(), cwd=folder).ok:
        return None
    result = process.run_captured([folder / "offsets"], env=compilers.build_environment())
    return result.output if result.ok else None
