"""Finds the paths that a tree's CMake files may refer to, by reading the files and not by running them.

Any word may be a path, and every branch of a condition counts. So this errs on the side of too many paths.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator

CMAKE_LISTS = "CMakeLists.txt"
CODE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hh", ".hpp", ".inc", ".inl", ".s", ".S")

_BUILD_SUFFIXES = (*CODE_SUFFIXES, ".cmake")
_STRING_OR_COMMENT = re.compile(r'"((?:\\.|[^"\\])*)"|#\[\[.*?\]\]|#[^\n]*', re.DOTALL)
_WORD = re.compile(r"""[^\s"'();,:=<>\\]+""")
_VARIABLE = re.compile(r"\$(?:ENV)?\{[^{}]*\}")
_OWN_FOLDER = re.compile(r"\$\{CMAKE_CURRENT_(?:SOURCE|LIST)_DIR\}")
_PROJECT_FOLDER = re.compile(r"\$\{(?:CMAKE|PROJECT)_SOURCE_DIR\}")
_WILDCARD = re.compile(r"(?:[*?]|\[[^\]]+\])+")
_GLOB_OF_EVERYTHING = re.compile(r'GLOB[^)]*\s"?\*"?[\s)]')
_ANY_FOLDERS = "(?:.*/)?"


def is_cmake_file(path: str) -> bool:
    """Return whether a path names a CMakeLists.txt or a CMake module."""
    return posixpath.basename(path) == CMAKE_LISTS or path.endswith(".cmake")


def folders_of(files: Iterable[str]) -> set[str]:
    """Return every folder that holds one of the files, however deep. The top is the empty string."""
    folders = {""}
    for path in files:
        folder = posixpath.dirname(path)
        while folder not in folders:
            folders.add(folder)
            folder = posixpath.dirname(folder)
    return folders


def tails_of(path: str) -> Iterator[tuple[str, str]]:
    """Yield each way to split a path into a leading folder, which may be the top, and the rest."""
    parts = path.split("/")
    for depth in range(len(parts)):
        yield "/".join(parts[:depth]), "/".join(parts[depth:])


class _Globs:
    """A set of paths, some of which have wildcards."""

    def __init__(self) -> None:
        self._exact: set[str] = set()
        self._patterns: set[str] = set()
        self._compiled: re.Pattern[str] | None = None

    def add(self, glob: str, *, is_recursive: bool) -> None:
        """Add a path or a pattern. With `is_recursive`, a pattern also matches in subfolders."""
        if not _WILDCARD.search(glob):
            self._exact.add(glob)
            return
        folder, slash, file_name = glob.rpartition("/")
        if file_name == "*":
            # This takes all that is below the folder, but no hidden file such as `.env`.
            pattern = f"{_ANY_FOLDERS}[^./][^/]*"
        elif re.search(r"\w", _WILDCARD.sub("", file_name)):
            pattern = _glob_to_regex(file_name)
            if is_recursive and "*" in file_name:
                pattern = _ANY_FOLDERS + pattern
        else:
            return  # It is a regular expression, and no path.
        self._patterns.add(_glob_to_regex(folder) + slash + pattern)
        self._compiled = None

    def __contains__(self, path: str) -> bool:
        self._compiled = self._compiled or re.compile("|".join(self._patterns))
        return path in self._exact or bool(self._compiled.fullmatch(path))


def _glob_to_regex(glob: str) -> str:
    return "[^/]*".join(map(re.escape, _WILDCARD.split(glob)))


class CMakePaths:
    """The files and folders that the CMake files which were added so far may name."""

    def __init__(self, source_folders: set[str]) -> None:
        """A path that begins with an unknown variable is taken to start at any of `source_folders`."""
        self._source_folders = source_folders
        self._from_top = _Globs()
        self._from_any_folder = _Globs()

    def __contains__(self, path: str) -> bool:
        if (path or ".") in self._from_top:
            return True
        return any(
            folder in self._source_folders and rest in self._from_any_folder
            for folder, rest in tails_of(path)
        )

    def add_file(self, path: str, content: str) -> None:
        """Record every path that the CMake file at `path` may refer to."""
        code = _with_plain_variables_filled_in(_without_comments(content))
        # A module or a function takes relative paths from the folder of whichever file uses it.
        is_module = path.endswith(".cmake")
        has_functions = bool(_first_arguments("function|macro", code))
        is_recursive = "GLOB_RECURSE" in code
        for word in _possible_paths(code):
            start_folders, rest = _split_start(word, path)
            has_unknown_start = _is_unknown_variable(word.partition("/")[0])
            if "BINARY_DIR}" in word or not _is_specific(rest, has_unknown_start):
                continue
            glob = _VARIABLE.sub("*", rest)
            for folder in start_folders:
                glob_from_top = posixpath.normpath(posixpath.join(folder, glob))
                self._from_top.add(glob_from_top, is_recursive=is_recursive)
            is_relative_to_caller = has_functions and rest == word and "*" not in glob.partition("/")[0]
            if (has_unknown_start or is_module or is_relative_to_caller) and _is_specific_anywhere(rest):
                self._from_any_folder.add(without_leading_dots(glob), is_recursive=is_recursive)


def _without_comments(code: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda match: match[0] if match[0].startswith('"') else "", code)


def _possible_paths(code: str) -> set[str]:
    """Return the words and strings of CMake code, and the paths that its commands imply."""
    words = {word.removeprefix("-I") for word in _WORD.findall(code)}
    words |= {string for string in _STRING_OR_COMMENT.findall(code) if string and "\n" not in string}
    if not _GLOB_OF_EVERYTHING.search(code):
        words.discard("*")
    for folder in _first_arguments("aux_source_directory", code):
        words |= {f"{folder}/*{suffix}" for suffix in (".c", ".cc", ".cpp", ".cu")}
    for folder in _first_arguments("add_subdirectory", code):
        # A folder whose whole name is a variable, as for ggml's back ends, is taken to lie beside this file.
        subfolder = "*" if _VARIABLE.fullmatch(folder) else folder
        words.add(f"{subfolder}/{CMAKE_LISTS}")
    for module in _first_arguments("include|find_package", code):
        words |= {f"${{CMAKE_MODULE_PATH}}/{prefix}{module}.cmake" for prefix in ("", "Find")}
    return words


def _split_start(word: str, cmake_file: str) -> tuple[set[str], str]:
    """Return the folders at which a word's path most likely starts, and the path from there."""
    first_part, _, rest = word.partition("/")
    if _PROJECT_FOLDER.fullmatch(first_part):
        # The project may be a nested one, such as ggml.
        return folders_of([cmake_file]), rest
    path = rest if _VARIABLE.fullmatch(first_part) else word
    return {posixpath.dirname(cmake_file)}, path


def _is_specific(path: str, has_unknown_start: bool) -> bool:
    """Return whether enough is known of a path to take its files. `${name}.sh` must not take every script."""
    file_name = posixpath.basename(path)
    if "$" in file_name:
        return file_name.endswith(_BUILD_SUFFIXES)
    return not (has_unknown_start and path == "*")


def _is_specific_anywhere(path: str) -> bool:
    """Return whether a path is worth looking for in every folder. `${name}.c` and `index.html` are not."""
    folder, file_name = posixpath.split(path)
    if file_name.endswith(_BUILD_SUFFIXES):
        return not _VARIABLE.sub("", file_name).startswith(".")
    return bool(file_name) and not _WILDCARD.search(path) and (bool(folder) or "." not in file_name)


def _is_unknown_variable(text: str) -> bool:
    is_known_folder = _OWN_FOLDER.fullmatch(text) or _PROJECT_FOLDER.fullmatch(text)
    return bool(_VARIABLE.fullmatch(text)) and not is_known_folder


def _with_plain_variables_filled_in(code: str) -> str:
    """Fill in each variable that the file sets only once, and to one word."""
    assigned = _first_arguments("set", code)
    for name in dict.fromkeys(assigned):
        assignment = re.search(rf'\b(?i:set)\s*\(\s*{re.escape(name)}\s+"?([^\s")]{{1,200}})"?\s*\)', code)
        is_also_changed = re.search(rf"(APPEND|foreach\s*\()\s*{re.escape(name)}\s", code)
        if assignment and assigned.count(name) == 1 and not is_also_changed:
            code = code.replace(f"${{{name}}}", assignment[1])
    return code


def without_leading_dots(path: str) -> str:
    """Return a relative path without the `./` and `../` that it begins with."""
    return re.sub(r"^(\.\./)+", "", posixpath.normpath(path))


def _first_arguments(command: str, code: str) -> list[str]:
    """Return the first argument of each call of a command, whose name is a regular expression."""
    return re.findall(rf'\b(?:{command})\s*\(\s*"?([^\s")]+)', code, re.IGNORECASE)
