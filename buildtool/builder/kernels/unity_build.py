"""Sets up a unity build, in which each group of files is compiled as one translation unit.

Most of a file's compile time goes to headers that its neighbours share. The first file of a group includes
the others. The files that people tune for speed stay separate, so that an edit there compiles no more than before.
"""

import fnmatch
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from buildtool.source.gitstore import GitStore

_CUDA = "ggml/src/ggml-cuda"
_PROJECTORS = "tools/mtmd"
_LESS_OPTIMISED = "-O1"
_SOURCE_LISTING_COMMANDS = ("add_library", "add_executable", "set", "file")


@dataclass(frozen=True)
class _UnityGroup:
    """Files that can be compiled as one translation unit."""

    folder: str  # of the CMakeLists.txt that makes the files' target
    patterns: str  # the files' names or globs, with spaces between them
    is_cold: bool = False  # whether the code never runs for a request to a model, and can be optimised less


_GROUPS = (
    _UnityGroup(
        _CUDA, "acc.cu add-id.cu arange.cu clamp.cu diag.cu fill.cu pad.cu roll.cu set.cu sleep.cu tri.cu"
    ),
    _UnityGroup(_CUDA, "argmax.cu batch-copy.cu fattn-tile.cu fp8.cu mmf.cu scale.cu softcap.cu sumrows.cu"),
    _UnityGroup(_CUDA, "dsv4-hc.cu gla.cu im2col.cu left-out.cu out-prod.cu pool?d.cu solve_tri.cu wkv.cu"),
    _UnityGroup(_CUDA, "cumsum.cu mean.cu ssm-scan.cu sum.cu"),
    _UnityGroup(_CUDA, "fwht.cu lightning-indexer.cu moe-weighted-reduction.cu top-k-mask.cu"),
    _UnityGroup(_CUDA, "concat.cu cpy.cu set-rows.cu"),
    _UnityGroup(_CUDA, "allreduce.cu mmid.cu ssm-conv.cu topk-moe.cu"),
    _UnityGroup("src", "llama-model-loader.cpp unicode-data.cpp", is_cold=True),
    _UnityGroup("src", "llama-adapter.cpp llama-arch.cpp llama-memory.cpp llama-moe-cache.cpp"),
    _UnityGroup("src", "llama-kv-cache-*.cpp llama-memory-hybrid-*.cpp"),
    _UnityGroup("src", "llama-quant.cpp llama-model-saver.cpp llama-chat.cpp", is_cold=True),
    _UnityGroup("common", "parsers/*.cpp"),
    _UnityGroup("common", "jinja/value.cpp jinja/[!v]*.cpp"),
    _UnityGroup("common", "chat-auto-parser-*.cpp chat-diff-analyzer.cpp chat-peg-parser.cpp"),
    _UnityGroup("common", "json-schema*.cpp peg-parser.cpp"),
    _UnityGroup("common", "ngram-*.cpp reasoning-budget.cpp trie.cpp llguidance.cpp"),
    _UnityGroup("common", "arg.cpp preset.cpp", is_cold=True),
    _UnityGroup(
        "common",
        "console.cpp debug.cpp download.cpp file-lock.cpp fit.cpp hf-cache.cpp imatrix-loader.cpp chat-tts-*.cpp",
        is_cold=True,
    ),
    _UnityGroup("tools/server", "server-chat.cpp server-queue.cpp server-s*.cpp"),
    _UnityGroup("tools/server", "server-common.cpp server-decision.cpp server-task.cpp"),
    _UnityGroup("tools/server", "server-mcp.cpp server-realtime.cpp server-tools.cpp", is_cold=True),
    _UnityGroup("tools/server", "server.cpp server-connect.cpp server-models*.cpp", is_cold=True),
    _UnityGroup(_PROJECTORS, "mtmd-audio.cpp mtmd-image.cpp mtmd.cpp"),
    _UnityGroup(_PROJECTORS, "mtmd-helper.cpp mtmd-helper-gen.cpp"),
    _UnityGroup(_PROJECTORS, "mtmd-graph.cpp mtmd-model.cpp mtmd-subcontext.cpp"),
)


@dataclass(frozen=True)
class UnityTree:
    """A tree in which groups of files were joined."""

    tree: str
    units: dict[str, list[str]]  # each file that includes others, with all the files that it then holds


@dataclass(frozen=True)
class _CMakeCommand:
    """A command of a CMake file, with each argument as a path from the tree's root."""

    name: str
    paths: list[str]

    def mentions(self, path: str) -> bool:
        """Return whether an argument names this file, or matches it in the case of `file(GLOB)`."""
        if self.name == "file":
            return any(fnmatch.fnmatch(path, pattern) for pattern in self.paths)
        return path in self.paths


def make_unity_tree(git: GitStore, tree: str, *, apart: Collection[str], has_projector: bool) -> UnityTree:
    """Return the tree with the files of each group joined. A group with a file in `apart` is left as it is.

    The code for multimodal projectors is optimised less, unless `has_projector` says that a model uses it.
    """
    tree_files = git.list_files(tree, *{group.folder for group in _GROUPS})
    cmake_paths = [path for path in tree_files if path.endswith(("CMakeLists.txt", ".cmake"))]
    cmake_files = git.read_files(tree, cmake_paths)
    added_lines = defaultdict(list)
    units = {}
    for group in _GROUPS:
        cmake_lists = f"{group.folder}/CMakeLists.txt"
        if cmake_lists not in cmake_files:
            continue
        commands = _parse_commands(group.folder, cmake_files)
        for members in _find_files_listed_together(group, commands, tree_files):
            if set(members) & set(apart):
                continue
            first_file, *included_files = members
            for included_file in included_files:
                relative_path = posixpath.relpath(included_file, posixpath.dirname(first_file))
                added_lines[first_file].append(f'#include "{relative_path}"')
                added_lines[cmake_lists].append(
                    _property_command(included_file, group, "HEADER_FILE_ONLY ON")
                )
            if group.is_cold:
                option = f"COMPILE_OPTIONS $<$<CONFIG:Release>:{_LESS_OPTIMISED}>"
                added_lines[cmake_lists].append(_property_command(first_file, group, option))
            units[first_file] = members

    projector_lists = f"{_PROJECTORS}/CMakeLists.txt"
    if projector_lists in cmake_files and not has_projector:
        added_lines[projector_lists].append(f'string(APPEND CMAKE_CXX_FLAGS_RELEASE " {_LESS_OPTIMISED}")')
    return UnityTree(_append_lines(git, tree, added_lines), units)


def find_files_of_failed_units(units: Mapping[str, list[str]], output: str) -> list[str]:
    """Return the files of each joined unit that Ninja's output shows failing to compile."""
    files: list[str] = []
    for object_stem in re.findall(r"(?m)^FAILED: (?:\[code=\d+\] )?(\S+)\.o\b", output):
        # CMake keeps the object file of common/jinja/value.cpp in common/CMakeFiles/TARGET.dir/jinja.
        source = re.sub(r"CMakeFiles/[^/]+\.dir/", "", object_stem)
        files += units.get(source, ())
    return files


def _append_lines(git: GitStore, tree: str, lines_by_path: Mapping[str, list[str]]) -> str:
    """Return the tree with these lines added to the end of each file."""
    contents = git.read_files(tree, list(lines_by_path))
    edits = {}
    for path, lines in lines_by_path.items():
        edits[path] = contents[path] + "\n".join(["", *lines, ""]).encode()
    return git.edit_tree(tree, edits)


def _parse_commands(folder: str, cmake_files: Mapping[str, bytes]) -> list[_CMakeCommand]:
    """Return the commands of all CMake files in a folder and its subfolders."""
    commands = []
    for path, content in cmake_files.items():
        if not path.startswith(f"{folder}/"):
            continue
        # Without comments, quotes and the variable for the file's folder, each argument is a relative path.
        text = re.sub(r'#.*|"|\$\{CMAKE_CURRENT_LIST_DIR\}/', "", content.decode("latin-1"))
        for name, arguments in re.findall(r"(\w+)\s*\(([^()]*)\)", text):
            paths = [posixpath.join(posixpath.dirname(path), word) for word in arguments.split()]
            commands.append(_CMakeCommand(name, paths))
    return commands


def _find_files_listed_together(
    group: _UnityGroup, commands: list[_CMakeCommand], tree_files: list[str]
) -> Iterator[list[str]]:
    """Yield the group's files of each command that lists several as sources. Such files share a target and flags."""
    candidates = []
    for pattern in group.patterns.split():
        for path in fnmatch.filter(tree_files, f"{group.folder}/{pattern}"):
            # A file that a second command names may have its own flags, or a second target.
            mention_count = sum(command.mentions(path) for command in commands)
            if mention_count == 1:
                candidates.append(path)
    for command in commands:
        members = [path for path in candidates if command.mentions(path)]
        if command.name in _SOURCE_LISTING_COMMANDS and len(members) > 1:
            yield members


def _property_command(path: str, group: _UnityGroup, setting: str) -> str:
    """Return the line for the group's CMakeLists.txt that sets a property of a source file."""
    return f"set_source_files_properties({posixpath.relpath(path, group.folder)} PROPERTIES {setting})"
