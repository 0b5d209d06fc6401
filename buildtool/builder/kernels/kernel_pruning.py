"""Prunes a patched tree so that it compiles only the selected CUDA kernels, in fewer translation units."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from buildtool.builder.kernels import cpp_source, pruning_rules, unity_build
from buildtool.builder.kernels.pruning_rules import ALWAYS, ArgumentPattern, PruningRule
from buildtool.builder.kernels.selection import KernelSelection
from buildtool.source.gitstore import GitStore
from buildtool.state import store

_BACKEND = "ggml/src/ggml-cuda/"
_GGML_H = "ggml/include/ggml.h"
# This statement takes the place of the code that would launch a kernel that is left out.
_ABORT_STATEMENT = (
    "GGML_ABORT(\"this build leaves out the CUDA kernel %s; to have it, add the model to the recipe's profiles "
    'and build again, or use buildtool build --kernels all", __PRETTY_FUNCTION__);'
)
# A file of template instances has one #include, and then only DECL_ macros.
_INSTANCE_FILE = re.compile(r"\s*(#\s*include\s+\"[^\"\n]+\")((?:\s*DECL_\w+\([^()]*\);)+)\s*")
_FUNCTION_DECLARATION = re.compile(r"^(void \w+\([^()=]*\));", re.MULTILINE)
# The parts of CUB that the back end uses. <cub/cub.cuh> holds all of it, and takes seconds to read.
_CUB_HEADERS = {
    "DeviceReduce": "device/device_reduce",
    "DeviceScan": "device/device_scan",
    "DeviceRadixSort": "device/device_radix_sort",
    "DeviceSegmentedRadixSort": "device/device_segmented_radix_sort",
    "DeviceSegmentedSort": "device/device_segmented_sort",
    "BlockLoad": "block/block_load",
    "BlockStore": "block/block_store",
    "BlockScan": "block/block_scan",
}


@dataclass(frozen=True)
class PrunedTree:
    """A tree that was pruned to a selection of kernels, and an account of what was left out."""

    selection: KernelSelection
    tree: str
    left_out: list[str]  # in words, a line for each launcher
    left_whole: list[str]  # the launchers of this tree that were not recognised
    units_saved: int
    # Each file that now holds the code of several files, with the list of those files.
    pooled: dict[str, list[str]] = field(default_factory=dict)

    def original_files(self, paths: set[str]) -> set[str]:
        """Return the files of the patched tree whose code is in these files of the pruned tree."""
        original_paths = set(paths)
        for path in paths:
            original_paths.update(self.pooled.get(path, ()))
        return original_paths

    def summary(self) -> dict[str, Any]:
        """Return the account of the pruning as build.json and the JSON output of commands show it."""
        fields = {name: value for name, value in vars(self).items() if name != "pooled"}
        return fields | {"selection": self.selection.to_json(), "covers": self.selection.describe()}


def prune_tree(
    git: GitStore, tree: str, selection: KernelSelection, sms: tuple[int, ...], apart: Sequence[str] = ()
) -> PrunedTree:
    """Prune a tree to a selection of kernels for these arches. The files in `apart` are not joined with others.

    The result is remembered until this package's code changes.
    """
    code_hashes = [store.cached_sha256(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    memo_key = ("cut", code_hashes, tree, selection.to_json(), sms, apart)
    remembered = git.read_memo(*memo_key)
    if remembered is not None:
        return PrunedTree(selection, *remembered)
    pruned = _prune(git, tree, selection, sms, apart)
    fields = [pruned.tree, pruned.left_out, pruned.left_whole, pruned.units_saved, pruned.pooled]
    git.write_memo(fields, *memo_key)
    return pruned


def read_unjoinable_files(git: GitStore, commit: str) -> list[str]:
    """Return the files that have failed to compile as one unit in a build on this commit."""
    return git.read_memo("apart", commit) or []


def record_unjoinable_files(git: GitStore, commit: str, paths: Sequence[str]) -> None:
    """Record files that must not be joined on this commit, so that a build and its reference are pruned alike."""
    git.write_memo(sorted(paths), "apart", commit)


def _prune(
    git: GitStore, tree: str, selection: KernelSelection, sms: tuple[int, ...], apart: Sequence[str]
) -> PrunedTree:
    original_sources, ggml_h = _read_backend(git, tree)
    editor = _BackendEditor(original_sources, apart)
    for rule in pruning_rules.derive_rules(selection, sms, original_sources, ggml_h):
        editor.apply_rule(rule)
    for branch in pruning_rules.find_unused_branches(selection):
        editor.remove_branch(branch)
    # A back end in which no rule matched is too unfamiliar for the further edits.
    if editor.left_out:
        media_calls = "\n".join(
            line for _, line in git.grep(tree, pruning_rules.MEDIA_CALLS, "src", "common")
        )
        editor.stub_operations(pruning_rules.find_unused_operations(selection, media_calls))
        editor.narrow_cub_includes()

    edited_tree = git.edit_tree(tree, editor.edits())
    joined = unity_build.make_unity_tree(
        git, edited_tree, apart=apart, has_projector="media" in selection.layers
    )
    units_saved = len(original_sources) - len(editor.sources)
    units_saved += sum(len(members) - 1 for members in joined.units.values())
    pooled = editor.pooled | joined.units
    return PrunedTree(selection, joined.tree, editor.left_out, editor.left_whole, units_saved, pooled)


def _read_backend(git: GitStore, tree: str) -> tuple[dict[str, str], str]:
    """Return the text of each file of the CUDA back end, by its name in that folder, and the text of ggml.h."""
    paths = [path for path in git.list_files(tree) if path.startswith(_BACKEND) or path == _GGML_H]
    # Latin-1 gives back every byte unchanged, whatever the real encoding is.
    texts = {path: content.decode("latin-1") for path, content in git.read_files(tree, paths).items()}
    ggml_h = texts.pop(_GGML_H, "")
    sources = {path.removeprefix(_BACKEND): text for path, text in texts.items()}
    return sources, ggml_h


class _BackendEditor:
    """Edits the sources of the CUDA back end in memory, and keeps the lists that `PrunedTree` reports."""

    def __init__(self, sources: Mapping[str, str], apart: Sequence[str]) -> None:
        self._original_sources = sources
        self._apart = apart
        self.sources = dict(sources)
        self.left_out: list[str] = []
        self.left_whole: list[str] = []
        self.pooled: dict[str, list[str]] = {}

    def edits(self) -> dict[str, bytes | None]:
        """Return the new content of each changed file by its path in the tree, and None for a deleted file."""
        edits: dict[str, bytes | None] = {}
        for name in self._original_sources.keys() - self.sources.keys():
            edits[_BACKEND + name] = None
        for name, text in self.sources.items():
            if text != self._original_sources.get(name):
                edits[_BACKEND + name] = text.encode("latin-1")
        return edits

    def apply_rule(self, rule: PruningRule) -> None:
        """Make a rule's launcher abort for the unwanted arguments. An unrecognised launcher is left whole."""
        if rule.file not in self.sources:
            return
        body = cpp_source.find_function_body(self.sources[rule.file], rule.function)
        if body is None or not all(set(pattern) <= set(body.parameters) for pattern in rule.unwanted):
            self.left_whole.append(f"{rule.function} in {rule.file}")
            return
        self.sources[rule.file] = _insert_guard(self.sources[rule.file], body, rule.unwanted)
        descriptions = [_describe_pattern(pattern) for pattern in rule.unwanted]
        self.left_out.append(f"{rule.function}: {' or '.join(descriptions)}")
        if rule.instances:
            self._pool_instances(rule, body.parameters)

    def remove_branch(self, branch: pruning_rules.UnusedBranch) -> None:
        """Replace the code of each occurrence of a branch with an abort."""
        bodies = cpp_source.find_branch_bodies(self.sources.get(branch.file, ""), branch.opening)
        for body in bodies:
            self.sources[branch.file] = _insert_guard(self.sources[branch.file], body, ALWAYS)
        if bodies:
            self.left_out.append(f"{branch.file}: {branch.purpose}")

    def _pool_instances(self, rule: PruningRule, parameters: tuple[str, ...]) -> None:
        """Merge the rule's instance files that have little left to compile. The first file of a pool gets them all.

        Each file costs seconds just to read the headers. Every declaration stays, so a misjudged file costs
        time and nothing else.
        """
        for (include, _), names in self._choose_pools(rule, parameters).items():
            declarations = []
            for name in names:
                declarations += re.findall(r"DECL_\w+\([^()]*\);", self.sources.pop(name))
            self.sources[names[0]] = "\n".join([include, *declarations, ""])
            self.pooled[_BACKEND + names[0]] = [_BACKEND + name for name in names]

    def _choose_pools(
        self, rule: PruningRule, parameters: tuple[str, ...]
    ) -> dict[tuple[str, int], list[str]]:
        """Return the instance files to merge, grouped by their #include line and the number of their pool."""
        # The files of the vector kernels are picked by name, according to the build's options.
        if rule.instances == "fattn-vec":
            return {}
        cmake_lists = self.sources.get("CMakeLists.txt", "")
        glob_patterns = re.findall(r'file\(GLOB\s+SRCS\s+"([^"]+)"\)', cmake_lists)
        cmake_code = cpp_source.blank_comments_and_literals(cmake_lists)
        names = fnmatch.filter(sorted(self.sources), f"template-instances/{rule.instances}-instance-*.cu")

        pools: dict[tuple[str, int], list[str]] = {}
        for index, name in enumerate(names):
            # Only a file that CMake finds by a glob, and never names, can be deleted.
            is_globbed = any(fnmatch.fnmatch(name, pattern) for pattern in glob_patterns)
            if not is_globbed or Path(name).name in cmake_code or _BACKEND + name in self._apart:
                continue
            parts = _INSTANCE_FILE.fullmatch(re.sub(r"//[^\n]*", "", self.sources[name]))
            if not parts:
                continue
            include, declarations = parts.groups()
            argument_lists = re.findall(r"\((.*?)\)", declarations)
            if rule.instances in ("mmf", "fattn-mma-f16"):
                # All of these files are small once they are pruned.
                pools.setdefault((include, index % 3), []).append(name)
            elif all(_is_unwanted(arguments, parameters, rule) for arguments in argument_lists):
                pools.setdefault((include, 0), []).append(name)
        return pools

    def stub_operations(self, names: list[str]) -> None:
        """Replace the files of these operations with one file, in which each of their functions aborts.

        An operation stays if its header holds anything but declarations of functions.
        """
        if 'GGML_SOURCES_CUDA "*.cu"' not in self.sources.get("CMakeLists.txt", ""):
            return
        stubs = {}
        for name in names:
            if f"{name}.cu" not in self.sources or f"{name}.cuh" not in self.sources:
                continue
            header = cpp_source.blank_comments_and_literals(self.sources[f"{name}.cuh"])
            code = re.sub(r"(?m)^#(include|define|pragma|ifndef \w+_CUH\b|endif).*", "", header)
            if _FUNCTION_DECLARATION.sub("", code).strip():
                continue
            signatures = _FUNCTION_DECLARATION.findall(code)
            definitions = "".join(f"{signature} {{ {_ABORT_STATEMENT} }}\n" for signature in signatures)
            stubs[name] = f'#include "{name}.cuh"\n{definitions}'
            del self.sources[f"{name}.cu"]
        if stubs:
            self.sources["left-out.cu"] = '#include "common.cuh"\n' + "".join(stubs.values())
            self.left_out.append(f"the operations {', '.join(stubs)}")

    def narrow_cub_includes(self) -> None:
        """Make each .cu file include only the parts of CUB that it uses."""
        for name, text in self.sources.items():
            if name.endswith(".cu"):
                self.sources[name] = _narrow_cub_include(text)


def _describe_pattern(pattern: ArgumentPattern) -> str:
    """Return a pattern in words, such as "type in Q4_0, Q5_0"."""
    if not pattern:
        return "all"
    conditions = []
    for parameter, values in pattern.items():
        short_values = ", ".join(values).replace("GGML_TYPE_", "")
        conditions.append(f"{parameter} in {short_values}")
    return " and ".join(conditions)


def _insert_guard(text: str, body: cpp_source.CodeBlock, unwanted: tuple[ArgumentPattern, ...]) -> str:
    """Return a file's text in which a body aborts for the unwanted template arguments.

    The kernels that the body would launch for those arguments are then never compiled.
    """
    before = text[: body.start]
    code = text[body.start : body.end]
    after = text[body.end :]
    if unwanted == ALWAYS:
        return f"{before} {_ABORT_STATEMENT}\n#if 0\n{code}#endif\n{after}"
    condition = " || ".join(f"({_pattern_as_cpp(pattern)})" for pattern in unwanted)
    return f"{before} if constexpr ({condition}) {{ {_ABORT_STATEMENT} }} else {{{code}}}{after}"


def _pattern_as_cpp(pattern: ArgumentPattern) -> str:
    """Return the C++ condition that holds for the template arguments that match a pattern."""
    conditions = []
    for parameter, values in pattern.items():
        is_type_parameter = parameter == "T" or parameter.endswith("_t")
        if is_type_parameter:
            comparisons = [f"std::is_same_v<{parameter}, {value}>" for value in values]
        else:
            comparisons = [f"{parameter} == {value}" for value in values]
        conditions.append(f"({' || '.join(comparisons)})")
    return " && ".join(conditions)


def _is_unwanted(arguments: str, parameters: tuple[str, ...], rule: PruningRule) -> bool:
    """Return whether the arguments of a DECL_ macro match one of a rule's unwanted patterns."""
    values_by_parameter = dict(zip(parameters, re.findall(r"\w+", arguments), strict=False))
    for pattern in rule.unwanted:
        if all(values_by_parameter.get(parameter) in values for parameter, values in pattern.items()):
            return True
    return False


def _narrow_cub_include(text: str) -> str:
    """Return a file's text with includes of only the parts of CUB that it names, if all of them are known."""
    code = cpp_source.blank_comments_and_literals(text)
    used_parts = set(re.findall(r"\b((?:Device|Block|Warp)[A-Z]\w+)\s*(?:::|<)", code))
    other_names = set(re.findall(r"\bcub::(?!BLOCK_)(\w+)", code)) - used_parts
    if not used_parts or other_names or not used_parts <= _CUB_HEADERS.keys():
        return text
    includes = "\n".join(f"#include <cub/{_CUB_HEADERS[name]}.cuh>" for name in sorted(used_parts))
    return re.sub(r"#\s*include <cub/cub\.cuh>", includes, text)
