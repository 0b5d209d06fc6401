"""Finds the parts of llama.cpp that a series' changes belong to. They decide which cases a plan adds."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import PurePath
from typing import NamedTuple

from buildtool.changes import uncompiled
from buildtool.changes.architectures import MODELS_FOLDER, ArchitectureIndex
from buildtool.changes.change_set import ChangedToken, ChangeSet, Kernel
from buildtool.changes.dispatch import BackEnd, Dispatch
from buildtool.changes.enumerations import GgmlEnumerations, ggml_type_name
from buildtool.changes.references import SourceIndex, Symbol
from buildtool.changes.syntax import text_of
from buildtool.models import fixtures
from buildtool.source.gitstore import GitStore

_GGML_HEADER = "ggml/include/ggml.h"
_CUDA_CODE = ("ggml/src/ggml-cuda/",)
_CPU_CODE = (
    "ggml/src/ggml-cpu/",
    "ggml/src/ggml.c",
    "ggml/src/ggml-quants.",
    "ggml/src/ggml-common.h",
    "ggml/src/ggml-impl.h",
)
# Code that more types lead to is their common code, and a model of any one of them exercises it.
_MOST_TYPES = 4
# An operator that is changed for more types is tested for all.
_MOST_TYPES_OF_AN_OPERATOR = 10
# ggml's own files make the tensors of every back end, place them on a device and copy them there.
_GGML_CORE_FOLDERS = (PurePath("ggml/src"), PurePath("ggml/include"))
# Code that handles positions, the cache or its mask is written in these types of libllama.
_CACHE_AND_POSITION_TYPES = (
    b"llama_pos",
    b"llama_memory_t",
    b"llama_memory_i",
    b"llama_memory_context_i",
    b"llama_kv_cache",
    b"llama_kv_cells",
)
# These operators take positions, write to the cache, or read the cache through the mask.
_CACHE_AND_POSITION_OPERATORS = ("ROPE", "SET_ROWS", "FLASH_ATTN_EXT")
# No label marks the code for several GPUs, so it is known by these words in its names.
_SEVERAL_GPUS_TERMS = (
    "allreduce",
    "all_reduce",
    "backend_meta",
    "backend_sched",
    "nccl",
    "peer",
    "tensor_split",
    "split_mode",
    "device_count",
    "pipeline_parallel",
)


@dataclass(frozen=True)
class OperatorCode:
    """A changed function or kernel, and an operator that is dispatched to it."""

    name: str
    symbol: str | None  # of a kernel
    operator: str
    tensor_type: str | None  # as ggml spells it; None if the operator runs this code for every type


@dataclass(frozen=True)
class AffectedParts:
    """The architectures, tensor types, operators and other parts that use the changed code of one build."""

    files: tuple[str, ...] = ()  # every path that the series changes, whether or not the build reads it
    architectures: tuple[str, ...] = ()  # as GGUF files name them
    multi_token_prediction: bool = False  # whether the code of an MTP block is changed
    # The tensor types whose kernels are changed, such as Q5_K, and whether those are CUDA's kernels.
    tensor_types: dict[str, bool] = field(default_factory=dict)
    # By device, CPU or CUDA0: operators such as ROPE, or MUL_MAT:q5_K where only that type is concerned.
    operators: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Whether code is changed outside the GPUs' back ends and the files of single architectures and types.
    shared_host_code: bool = False
    # Whether a kernel, the CUDA back end's host code or ggml's core is changed.
    device_code: bool = False
    # Whether host code is changed that handles positions, the cache or its mask.
    cache_or_positions: bool = False
    several_gpus: bool = False  # whether code that spreads a model over several GPUs is changed
    switches: frozenset[str] = frozenset()  # the variables that the series' own lines read with getenv
    changes_kernels: bool = False  # whether any CUDA kernel has other machine code
    operator_code: tuple[OperatorCode, ...] = ()


class _BackEndChanges(NamedTuple):
    """What leads to the changes in one back end."""

    dispatches_by_function: list[list[Dispatch]]  # a list for each changed function or kernel template
    operator_code: list[OperatorCode]  # each changed function and kernel with each of its operators


def find_affected_parts(
    git: GitStore, tree: str, inputs: Collection[str], change_set: ChangeSet
) -> AffectedParts:
    """Return what uses the code that a series changes, given the patched tree and the files that its build read."""
    sites: set[ChangedToken] = set()
    kernels: list[Kernel] = []
    for patch in change_set.patches:
        sites |= patch.sites
        kernels += patch.kernels
    paths = {
        path for path in inputs if path.startswith(("ggml/", "src/")) and uncompiled.is_source_file(path)
    }
    paths.update(site.file for site in sites)
    existing_paths = paths.intersection(git.list_files(tree))
    return find_parts_affected_by(git.read_files(tree, sorted(existing_paths)), sites, kernels)


def find_parts_affected_by(
    files: Mapping[str, bytes], sites: Collection[ChangedToken], kernels: Collection[Kernel]
) -> AffectedParts:
    """Return what uses these changed host lines and kernels, given the source files of the build."""
    host_sites = [site for site in sites if site.probes or not site.device]
    # A prototype, or a declaration that nothing uses, has no code that an operator or a model could reach.
    live_sites = [site for site in host_sites if site.probes or site.required]
    cpu = _find_back_end_changes(files, _CPU_CODE, live_sites, kernels=())
    cuda = _find_back_end_changes(files, _CUDA_CODE, live_sites, kernels)
    operators_by_device = {"CUDA0": _operator_names(cuda), "CPU": _operator_names(cpu)}
    cpu_types = dict.fromkeys(_types_with_own_changes(cpu), False)
    cuda_types = dict.fromkeys(_types_with_own_changes(cuda), True)
    changed_names = _names_near_changes(files, host_sites, kernels)
    return AffectedParts(
        architectures=_find_architectures(files, live_sites),
        multi_token_prediction=any(_has_term(site.function or "", ["mtp"]) for site in host_sites),
        tensor_types=cpu_types | cuda_types,
        operators={device: names for device, names in operators_by_device.items() if names},
        shared_host_code=any(_is_shared_host_code(site.file) for site in host_sites),
        device_code=bool(kernels) or any(_is_device_code(site.file) for site in sites),
        cache_or_positions=_handles_cache_or_positions(files, host_sites, cpu),
        several_gpus=any(_has_term(name, _SEVERAL_GPUS_TERMS) for name in changed_names),
        changes_kernels=bool(kernels),
        operator_code=tuple(dict.fromkeys([*cpu.operator_code, *cuda.operator_code])),
    )


def _find_back_end_changes(
    files: Mapping[str, bytes],
    prefixes: tuple[str, ...],
    sites: Iterable[ChangedToken],
    kernels: Collection[Kernel],
) -> _BackEndChanges:
    """Return what leads to the changes in the back end whose paths start with one of `prefixes`."""
    source = SourceIndex({path: text for path, text in files.items() if path.startswith(prefixes)})
    changed_lines = {(site.file, site.function, site.line) for site in sites if site.file in source}
    if not (changed_lines or kernels):
        return _BackEndChanges([], [])
    back_end = BackEnd(source, GgmlEnumerations(files.get(_GGML_HEADER, b"")))
    dispatches_by_function: dict[object, list[Dispatch]] = defaultdict(list)
    operator_code: list[OperatorCode] = []
    for file, function, line in sorted(changed_lines, key=str):
        dispatch = back_end.dispatch_of_line(file, line)
        dispatches_by_function[file, function].append(dispatch)
        location = function or f"line {line}"
        operator_code += _list_operator_code(f"{location} in {file}", None, dispatch)
    for kernel in kernels:
        dispatch = back_end.dispatch_of_kernel(kernel)
        dispatches_by_function[kernel.template].append(dispatch)
        operator_code += _list_operator_code(f"the kernel {kernel.name}", kernel.symbol, dispatch)
    return _BackEndChanges(list(dispatches_by_function.values()), operator_code)


def _list_operator_code(name: str, symbol: str | None, dispatch: Dispatch) -> list[OperatorCode]:
    """Return a changed function or kernel once for each operator and type that leads to it."""
    operator_code = []
    for use in dispatch.uses:
        type_name = ggml_type_name(use.tensor_type) if use.tensor_type else None
        operator_code.append(OperatorCode(name, symbol, use.operator, type_name))
    return operator_code


def _operator_names(changes: _BackEndChanges) -> tuple[str, ...]:
    """Return the changed operators in the form that the operator tests take: ROPE, or MUL_MAT:q5_K."""
    types_by_operator: dict[str, set[str | None]] = defaultdict(set)
    for dispatch in chain.from_iterable(changes.dispatches_by_function):
        for use in dispatch.uses:
            types_by_operator[use.operator].add(use.tensor_type)
    names = []
    for operator, types in types_by_operator.items():
        if None in types or len(types) > _MOST_TYPES_OF_AN_OPERATOR:
            names.append(operator)
        else:
            names += [f"{operator}:{ggml_type_name(name)}" for name in types if name]
    return tuple(sorted(names))


def _types_with_own_changes(changes: _BackEndChanges) -> list[str]:
    """Return the tensor types that have changed code of their own, and of which a fixture can be made."""
    all_types: set[str] = set()
    for dispatches in changes.dispatches_by_function:
        function_types: set[str] = set()
        for dispatch in dispatches:
            is_limited_to_types = all(use.tensor_type for use in dispatch.uses)
            if is_limited_to_types:
                function_types |= dispatch.types
        if len(function_types) <= _MOST_TYPES:
            all_types |= function_types
    return sorted(all_types.intersection(fixtures.QUANTS))


def _find_architectures(files: Mapping[str, bytes], sites: Iterable[ChangedToken]) -> tuple[str, ...]:
    """Return the model architectures that the changed lines of libllama belong to."""
    source = SourceIndex({path: text for path, text in files.items() if path.startswith("src/")})
    changed_lines = {(site.file, site.line) for site in sites if site.file in source}
    if not changed_lines:
        return ()
    index = ArchitectureIndex(source)
    names: set[str] = set()
    for file, line in changed_lines:
        names |= index.architectures_of_line(file, line)
    return tuple(sorted(names))


def _is_shared_host_code(path: str) -> bool:
    """Return whether a file is outside the GPUs' back ends, and outside the code of single types and models."""
    is_in_back_end = path.startswith("ggml/src/ggml-") and path.count("/") > 2
    is_in_gpu_back_end = is_in_back_end and not path.startswith("ggml/src/ggml-cpu/")
    return not is_in_gpu_back_end and not path.startswith(("ggml/src/ggml-quants.", MODELS_FOLDER))


def _is_device_code(path: str) -> bool:
    """Return whether a file belongs to the CUDA back end, or to the core of ggml that drives every back end."""
    return path.startswith(_CUDA_CODE) or PurePath(path).parent in _GGML_CORE_FOLDERS


def _handles_cache_or_positions(
    files: Mapping[str, bytes], sites: Iterable[ChangedToken], cpu: _BackEndChanges
) -> bool:
    """Return whether changed host code leads to an operator on the cache, or is in a file that uses its types.

    The whole file counts, since a position or a cell's index is often passed on as a plain integer.
    """
    if any(code.operator in _CACHE_AND_POSITION_OPERATORS for code in cpu.operator_code):
        return True
    source = SourceIndex({site.file: files[site.file] for site in sites if site.file in files})
    return any(source.find_mentions(Symbol(name)) for name in _CACHE_AND_POSITION_TYPES)


def _names_near_changes(
    files: Mapping[str, bytes], sites: Iterable[ChangedToken], kernels: Iterable[Kernel]
) -> Iterator[str]:
    """Yield the names of the changed files, functions and kernels, and then the names on the changed lines."""
    for kernel in kernels:
        yield PurePath(kernel.file or "").stem
        yield kernel.name
    for site in sites:
        yield PurePath(site.file).stem
        yield site.function or ""
    source = SourceIndex(files)
    for file, line in sorted({(site.file, site.line) for site in sites if site.file in source}):
        for word in source.words_on_line(file, line):
            if word.node.type.endswith("identifier"):
                yield text_of(word.node).decode(errors="replace")


def _has_term(name: str, terms: Iterable[str]) -> bool:
    """Return whether a name holds one of the terms as whole words, in any case."""
    words = "".join(character if character.isalnum() else "_" for character in name.lower())
    return any(f"_{term}_" in f"_{words}_" for term in terms)
