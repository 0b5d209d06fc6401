"""Reading YAML without guessing types: scalars stay text, so `off`, `12.10` and `1234e56` survive."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from buildtool.errors import NotTextError, UsageError
from buildtool.formats import text_encoding

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded

KeyPath = tuple[str | int, ...]


@dataclass
class YamlDocument:
    """The values of a YAML file, and the line on which each key stands."""

    path: Path
    data: dict[str, Any] = field(default_factory=dict)
    lines: dict[KeyPath, int] = field(default_factory=dict)
    folded: set[KeyPath] = field(default_factory=set)  # the keys of the strings whose lines YAML has joined
    _value_count: int = 0

    def location_of(self, keys: KeyPath) -> str:
        """Return FILE:LINE of a key, or of the nearest key above it that the file has."""
        while keys and keys not in self.lines:
            keys = keys[:-1]
        return f"{self.path}:{self.lines.get(keys, 1)}"

    def _convert(self, node: yaml.Node, keys: KeyPath) -> Any:
        """Return a node as dictionaries, lists and strings, and record the lines of its keys."""
        self._value_count += 1
        if len(keys) > MAX_DEPTH or self._value_count > MAX_VALUES:
            raise _too_large_error(self.path)
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, keys)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.lines[*keys, index] = item.start_mark.line + 1
            return [self._convert(item, (*keys, index)) for index, item in enumerate(node.value)]
        if "\0" in node.value:
            raise UsageError(
                f"{self.location_of(keys)}: the value holds a NUL character.",
                "Remove it.",
                id="yaml-nul-character",
            )
        spans_lines = node.end_mark.line > node.start_mark.line
        if isinstance(node, yaml.ScalarNode) and node.style != "|" and spans_lines:
            self.folded.add(keys)
        return None if node.tag == "tag:yaml.org,2002:null" else node.value

    def _convert_mapping(self, node: yaml.MappingNode, keys: KeyPath) -> dict[str, Any]:
        """Return a map node as a dictionary, with YAML's merge key applied. A repeated key is an error."""
        inherited: dict[str, Any] = {}  # through YAML's merge key, <<
        explicit: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value
            line = key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise UsageError(
                    f"{self.path}:{line}: a key must be plain text.",
                    "Quote the value.",
                    id="yaml-key-not-text",
                )
            if key in explicit:
                raise UsageError(
                    f"{self.path}:{line}: '{key}' is given twice (first on line {self.lines[*keys, key]}).",
                    "Keep one of them, or join them.",
                    id="yaml-duplicate-key",
                )
            self.lines[*keys, key] = line
            value = self._convert(value_node, (*keys, key))
            if key != "<<":
                explicit[key] = value
                continue
            bases = value if isinstance(value, list) else [value]
            for base in reversed(bases):
                if not isinstance(base, dict):
                    raise UsageError(
                        f"{self.path}:{line}: '<<' merges maps only.",
                        "Give it a map's alias.",
                        id="yaml-invalid-merge",
                    )
                inherited.update(base)
        return inherited | explicit


def read_document(path: Path, *, may_be_empty: bool = False) -> YamlDocument:
    """Read a YAML file that holds a map. Raises `UsageError` if it is unreadable, invalid or too large."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"Can't read {path}: {error.strerror}.", "Check the path.", id="yaml-unreadable"
        ) from error
    return parse_document(path, raw, may_be_empty=may_be_empty)


def parse_document(path: Path, raw: bytes, *, may_be_empty: bool = False) -> YamlDocument:
    """Return the document that `raw` holds. Errors name `path` as its file."""
    if len(raw) > MAX_BYTES:
        raise _too_large_error(path)
    try:
        content = text_encoding.decode_text(raw, path)
    except NotTextError:
        # Comments mean nothing, so their encoding doesn't matter as long as all else is ASCII.
        with suppress(UsageError):
            ascii_content = text_encoding.normalize_line_ends(raw.decode("ascii", "replace"))
            document = _parse_text(path, ascii_content, may_be_empty)
            if str(document.data).isascii():
                return document
        raise
    return _parse_text(path, content, may_be_empty)


def replace_no_break_spaces(content: str) -> str:
    """Replace the no-break spaces that text has when it is copied from a web page. No character moves."""
    return content.replace("\N{NO-BREAK SPACE}", " ")


def _parse_text(path: Path, content: str, may_be_empty: bool) -> YamlDocument:
    """Return the document that decoded text holds, and turn PyYAML's errors into `UsageError`."""
    content = replace_no_break_spaces(content)
    try:
        root = yaml.compose(content, yaml.SafeLoader)
    except RecursionError:
        raise _too_large_error(path) from None
    except yaml.MarkedYAMLError as error:
        # YAML's own count also ends a line at NEL and the like, which no editor does.
        position = error.problem_mark.index if error.problem_mark else 0
        line = content.count("\n", 0, position) + 1
        if "\t" in content.split("\n")[line - 1]:
            raise UsageError(
                f"{path}:{line}: YAML allows no tab here.", "Use spaces.", id="yaml-tab"
            ) from error
        raise UsageError(
            f"{path}:{line}: not valid YAML: {error.problem}.",
            "Check the indentation, and quote values that hold ': ', '{' or '#'.",
            id="yaml-syntax",
        ) from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UsageError(
            f"{path} is not a YAML text file.", "Check that this is the right file.", id="not-yaml"
        ) from error
    hint = "`buildtool init DIR` writes a recipe to start from."
    if root is None:
        if may_be_empty:
            return YamlDocument(path)
        raise UsageError(f"{path} is empty.", hint, id="yaml-empty")
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} is not a map of keys and values.", hint, id="yaml-not-a-map")
    document = YamlDocument(path)
    document.data = document._convert(root, ())
    return document


def _too_large_error(path: Path) -> UsageError:
    return UsageError(
        f"{path} is past a limit: 1 MiB, {MAX_DEPTH} levels, or {MAX_VALUES:,} values with aliases expanded.",
        "Check that this is the right file, and that no alias refers to itself.",
        id="yaml-too-large",
    )
