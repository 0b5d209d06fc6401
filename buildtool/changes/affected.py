"""The parts of llama.cpp that a series' changes belong to. They choose the cases that a plan adds."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import PurePath

from buildtool.changes import uncompiled
from buildtool.changes.architectures import MODELS_FOLDER, Architectures
from buildtool.changes.change_set import ChangeSet, Kernel, Site
from buildtool.changes.dispatch import BackEnd, Dispatch, Enumerations, spelled
from buildtool.changes.references import SourceIndex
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
# No label marks the code for several GPUs, so it is known by these words in its names.
_SEVERAL_GPUS = (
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
    """What the changed code of one build is used by."""

    files: tuple[str, ...] = ()  # every path that the series changes, whether or not the build reads it
    architectures: tuple[str, ...] = ()  # as GGUF files name them
    multi_token_prediction: bool = False  # whether the code of an MTP block is changed
    # The tensor types whose kernels are changed, such as Q5_K, and whether those are CUDA's kernels.
    tensor_types: dict[str, bool] = field(default_factory=dict)
    # By device, CPU or CUDA0: operators such as ROPE, or MUL_MAT:q5_K where only that type is concerned.
    operators: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Whether code is changed outside the GPUs' back ends and the files of single architectures and types.
    shared_host_code: bool = False
    several_gpus: bool = False  # whether code that spreads a model over several GPUs is changed
    switches: frozenset[str] = frozenset()  # the variables that the series' own lines read with getenv
    changes_kernels: bool = False  # whether any CUDA kernel has other machine code
    operator_code: tuple[OperatorCode, ...] = ()


def find_affected(git: GitStore, tree: str, inputs: Collection[str], change_set: ChangeSet) -> AffectedParts:
    """Return what uses the code that a series changes, given the patched tree and the files that its build read."""
    paths = [path for path in inputs if path.startswith(("ggml/", "src/")) and uncompiled.is_source(path)]
    sites = {site for patch in change_set.patches for site in patch.sites}
    present = set(git.files(tree)).intersection([*paths, *(site.file for site in sites)])
    kernels = [kernel for patch in change_set.patches for kernel in patch.kernels]
    return affected_by(git.read(tree, sorted(present)), sites, kernels)


def affected_by(
    files: Mapping[str, bytes], sites: Collection[Site], kernels: Collection[Kernel]
) -> AffectedParts:
    """Return what uses these changed host lines and kernels, given the source files of the build."""
    host_sites = [site for site in sites if site.probes or not site.device]
    # A prototype, or a declaration that nothing uses, has no code that an operator or a model could reach.
    live_sites = [site for site in host_sites if site.probes or site.required]
    cpu, cpu_code = _dispatches(files, _CPU_CODE, live_sites, kernels=())
    cuda, cuda_code = _dispatches(files, _CUDA_CODE, live_sites, kernels)
    operators = {"CUDA0": _operator_names(cuda), "CPU": _operator_names(cpu)}
    return AffectedParts(
        architectures=_architectures(files, live_sites),
        multi_token_prediction=any(_has_term(site.function or "", ["mtp"]) for site in host_sites),
        tensor_types=dict.fromkeys(_tensor_types(cpu), False) | dict.fromkeys(_tensor_types(cuda), True),
        operators={device: names for device, names in operators.items() if names},
        shared_host_code=any(_is_shared_host_code(site.file) for site in host_sites),
        several_gpus=any(_has_term(name, _SEVERAL_GPUS) for name in _names(files, host_sites, kernels)),
        changes_kernels=bool(kernels),
        operator_code=tuple(dict.fromkeys([*cpu_code, *cuda_code])),
    )


def _dispatches(
    files: Mapping[str, bytes], prefixes: tuple[str, ...], sites: Iterable[Site], kernels: Collection[Kernel]
) -> tuple[list[list[Dispatch]], list[OperatorCode]]:
    """Return what leads to the changes in one back end, with a list for each function or kernel template.

    Also return each changed function and kernel with each of its operators.
    """
    source = SourceIndex({path: text for path, text in files.items() if path.startswith(prefixes)})
    lines = {(site.file, site.function, site.line) for site in sites if site.file in source}
    if not (lines or kernels):
        return [], []
    back_end = BackEnd(source, Enumerations(files.get(_GGML_HEADER, b"")))
    by_function: dict[object, list[Dispatch]] = defaultdict(list)
    code: list[OperatorCode] = []
    for file, function, line in sorted(lines, key=str):
        dispatch = back_end.of_line(file, line)
        by_function[file, function].append(dispatch)
        code += _operator_code(f"{function or f'line {line}'} in {file}", None, dispatch)
    for kernel in kernels:
        dispatch = back_end.of_kernel(kernel)
        by_function[kernel.template].append(dispatch)
        code += _operator_code(f"the kernel {kernel.name}", kernel.symbol, dispatch)
    return list(by_function.values()), code


def _operator_code(name: str, symbol: str | None, dispatch: Dispatch) -> list[OperatorCode]:
    return [
        OperatorCode(name, symbol, use.operator, use.tensor_type and spelled(use.tensor_type))
        for use in dispatch.uses
    ]


def _operator_names(functions: Iterable[Sequence[Dispatch]]) -> tuple[str, ...]:
    """Return the operators as the operator tests are asked for them: ROPE, or MUL_MAT:q5_K."""
    types_by_operator: dict[str, set[str | None]] = defaultdict(set)
    for dispatch in chain.from_iterable(functions):
        for use in dispatch.uses:
            types_by_operator[use.operator].add(use.tensor_type)
    names = []
    for operator, types in types_by_operator.items():
        if None in types or len(types) > _MOST_TYPES_OF_AN_OPERATOR:
            names.append(operator)
        else:
            names += [f"{operator}:{spelled(name)}" for name in types if name]
    return tuple(sorted(names))


def _tensor_types(functions: Iterable[Sequence[Dispatch]]) -> list[str]:
    """Return the types that have changed code of their own, and of which a fixture can be made."""
    names: set[str] = set()
    for dispatches in functions:
        limited = [dispatch for dispatch in dispatches if all(use.tensor_type for use in dispatch.uses)]
        types = {name for dispatch in limited for name in dispatch.types}
        if len(types) <= _MOST_TYPES:
            names |= types
    return sorted(names.intersection(fixtures.QUANTS))


def _architectures(files: Mapping[str, bytes], sites: Iterable[Site]) -> tuple[str, ...]:
    source = SourceIndex({path: text for path, text in files.items() if path.startswith("src/")})
    own_lines = {(site.file, site.line) for site in sites if site.file in source}
    if not own_lines:
        return ()
    architectures = Architectures(source)
    return tuple(sorted({name for file, line in own_lines for name in architectures.of_line(file, line)}))


def _is_shared_host_code(path: str) -> bool:
    is_in_back_end = path.startswith("ggml/src/ggml-") and path.count("/") > 2
    is_in_gpu_back_end = is_in_back_end and not path.startswith("ggml/src/ggml-cpu/")
    return not is_in_gpu_back_end and not path.startswith(("ggml/src/ggml-quants.", MODELS_FOLDER))


def _names(files: Mapping[str, bytes], sites: Iterable[Site], kernels: Iterable[Kernel]) -> Iterator[str]:
    """Yield the names of the changed files, functions and kernels, and then those on the changed lines."""
    for kernel in kernels:
        yield from (PurePath(kernel.file or "").stem, kernel.name)
    for site in sites:
        yield from (PurePath(site.file).stem, site.function or "")
    source = SourceIndex(files)
    for file, line in sorted({(site.file, site.line) for site in sites if site.file in source}):
        for word in source.words_on_line(file, line):
            if word.node.type.endswith("identifier"):
                yield text_of(word.node).decode(errors="replace")


def _has_term(name: str, terms: Iterable[str]) -> bool:
    """Return whether a name holds one of the terms as whole words, in any case."""
    words = "".join(character if character.isalnum() else "_" for character in name.lower())
    return any(f"_{term}_" in f"_{words}_" for term in terms)
