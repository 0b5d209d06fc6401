"""Edits the text of a YAML file in place, so that its layout, its anchors and its comments stay.

YAML has more forms than this module knows. Use it through `rewriting`, which reads the result back.
"""

import copy
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

from buildtool.recipe import yaml_reader
from buildtool.recipe.yaml_reader import KeyPath

_ANCHOR = re.compile(r"&[\w-]+")


class _AliasPositionLoader(yaml.SafeLoader):
    """Gives an alias the position at which it stands. PyYAML's loader gives it that of its anchor."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        assert node
        if isinstance(event, yaml.AliasEvent):
            node = copy.copy(node)
            node.start_mark = event.start_mark
            node.end_mark = event.end_mark
            if isinstance(node, yaml.CollectionNode):
                node.flow_style = True
        return node


class _MapEntry(NamedTuple):
    """The nodes of a key and its value."""

    key: yaml.Node
    value: yaml.Node


class YamlEditor:
    """Edits the text of one file, which must use LF and end in a line end. Values are strings, lists and maps."""

    def __init__(self, content: str) -> None:
        self.content = content
        self.removed_comments: list[str] = []  # those on and above the list items that were removed

    def set(self, keys: KeyPath, value: Any) -> None:
        """Give a key this value, and make the maps that lead to it."""
        parent = self._find_node(keys[:-1])
        if not isinstance(parent, yaml.MappingNode):
            self.set(keys[:-1], {keys[-1]: value})
            return
        entry = _find_entry(parent, keys[-1])
        if self._is_alias(parent):
            self._replace_node(parent, _flow_text(_to_python(parent) | {keys[-1]: value}))
        elif entry is None:
            self._add_entry(parent, str(keys[-1]), value)
        elif _to_python(entry.value) != value:
            self._replace_value(keys, parent, entry, value)

    def remove(self, keys: KeyPath) -> None:
        """Remove a key. A comment on its line stays."""
        parent = self._find_node(keys[:-1])
        if not isinstance(parent, yaml.MappingNode):
            return
        entry = _find_entry(parent, keys[-1])
        if entry is None or _to_python(entry.value) is None:
            return
        if self._is_alias(parent):
            self._replace_node(parent, _flow_text(_to_python(parent) | {keys[-1]: None}))
        elif parent.flow_style:
            self._remove_from_flow(_start_offset(entry.key), _end_offset(entry.value))
        else:
            self._cut(_start_offset(entry.key), _end_offset(entry.value))

    def _find_node(self, keys: KeyPath) -> yaml.Node | None:
        """Return the node at these keys, with its place in the text as that is now."""
        node: yaml.Node | None = yaml.compose(
            yaml_reader.replace_no_break_spaces(self.content), _AliasPositionLoader
        )
        for key in keys:
            if isinstance(node, yaml.SequenceNode) and isinstance(key, int):
                node = node.value[key]
            elif isinstance(node, yaml.MappingNode) and (entry := _find_entry(node, key)):
                node = entry.value
            else:
                return None
        return node

    def _existing_node(self, keys: KeyPath) -> yaml.Node:
        node = self._find_node(keys)
        assert node, keys
        return node

    def _add_entry(self, parent: yaml.MappingNode, key: str, value: Any) -> None:
        """Add a key at the end of a map."""
        if parent.flow_style:
            self._append_to_flow(parent, f"{_scalar_text(key)}: {_flow_text(value)}")
        else:
            indent = parent.value[0][0].start_mark.column
            position = self._start_of_next_line(_end_offset(parent))
            self._splice(
                position, position, f"{' ' * indent}{_scalar_text(key)}:{_block_text(value, indent)}\n"
            )

    def _replace_value(self, keys: KeyPath, parent: yaml.MappingNode, entry: _MapEntry, value: Any) -> None:
        """Give an existing key another value."""
        key, node = entry
        if isinstance(node, yaml.SequenceNode) and isinstance(value, list) and not self._is_alias(node):
            self._set_items(keys, key, node, value)
        elif _start_offset(node) == _end_offset(node):
            # The key has no value yet.
            if parent.flow_style:
                new_text = f" {_flow_text(value)}"
            else:
                new_text = _block_text(value, key.start_mark.column)
            self._splice(_start_offset(node), _end_offset(node), new_text)
        else:
            self._replace_node(node, _flow_text(value))

    def _set_items(
        self, keys: KeyPath, key: yaml.Node, node: yaml.SequenceNode, items: Sequence[Any]
    ) -> None:
        """Make a list hold these items. An item that stays keeps its text and its comments."""
        old_items = _to_python(node)
        # For each item, its position in the old list, or None if it is new.
        origins: list[int | None] = []
        for item in items:
            matching = [position for position, old in enumerate(old_items) if _is_same_item(old, item)]
            unclaimed = [position for position in matching if position not in origins]
            origins.append(unclaimed[0] if unclaimed else None)
        if node.flow_style:
            self._set_flow_items(keys, len(old_items), items, origins)
        else:
            self._set_block_items(key, node, items, origins)
        # An item that stayed may have moved to another commit.
        for position, item in enumerate(items):
            if isinstance(item, dict) and "commit" in item:
                self.set((*keys, position, "commit"), item["commit"])

    def _set_block_items(
        self, key: yaml.Node, node: yaml.SequenceNode, items: Sequence[Any], origins: list[int | None]
    ) -> None:
        """Rewrite a list that has a dash before each item. `origins` is as in `_set_items`."""
        start = self._start_of_next_line(_end_offset(key))
        end = start
        # The text of each item includes the comments above it.
        old_lines = []
        for child in node.value:
            old_lines.append(self.content[end : self._start_of_next_line(_end_offset(child))])
            end += len(old_lines[-1])
        dash = re.search(r"(?m)^([^\S\n]*)-", old_lines[0])
        indent = dash[1] if dash else ""
        for position, lines in enumerate(old_lines):
            if position not in origins:
                self.removed_comments += find_comments(lines)
        new_lines = []
        for item, origin in zip(items, origins, strict=True):
            if origin is None:
                new_lines.append(f"{indent}- {_flow_text(item)}\n")
            else:
                new_lines.append(old_lines[origin])
        self._splice(start, end, "".join(new_lines))
        if not items:
            after_colon = self.content.index(":", _end_offset(key)) + 1
            self._splice(after_colon, after_colon, " []")

    def _set_flow_items(
        self, keys: KeyPath, old_count: int, items: Sequence[Any], origins: list[int | None]
    ) -> None:
        """Rewrite a list in [brackets]. `origins` is as in `_set_items`."""
        # These old items stay where they are. An item that moves before another is removed and added again.
        staying: list[int] = []
        for origin in origins:
            if origin is not None and origin > max(staying, default=-1):
                staying.append(origin)

        # Add the new items. `current` follows the origin of each item that the text has by now.
        current: list[int | None] = list(range(old_count))
        for position, (item, origin) in enumerate(zip(items, origins, strict=True)):
            if origin in staying:
                continue
            following = next((later for later in origins[position:] if later in staying), None)
            if following is None:
                self._append_to_flow(self._existing_node(keys), _flow_text(item))
                current.append(None)
            else:
                start = _start_offset(self._existing_node((*keys, current.index(following))))
                self._splice(start, start, f"{_flow_text(item)}, ")
                current.insert(current.index(following), None)

        # Remove the old items that don't stay.
        for origin in reversed(range(old_count)):
            if origin not in staying:
                child = self._existing_node((*keys, current.index(origin)))
                self.removed_comments += find_comments(
                    self.content[_start_offset(child) : _end_offset(child)]
                )
                self._remove_from_flow(_start_offset(child), _end_offset(child))

    def _append_to_flow(self, node: yaml.Node, new_text: str) -> None:
        """Add an entry at the end of a {map} or a [list]."""
        if node.value:
            position = _end_offset(_last_child(node))
            self._splice(position, position, f", {new_text}")
        else:
            self._splice(_end_offset(node) - 1, _end_offset(node) - 1, new_text)

    def _remove_from_flow(self, start: int, end: int) -> None:
        """Remove an entry of a {map} or a [list], and one of the commas beside it."""
        if comma_after := re.compile(r"((?:\s+#.*\n)*\s*),").match(self.content, end):
            self._splice(comma_after.end(1), comma_after.end(), "")
        elif comma_before := re.search(r",[^\S\n]*\Z", self.content[:start]):
            self._splice(comma_before.start(), end, "")
            return
        self._cut(start, end)

    def _cut(self, start: int, end: int) -> None:
        """Remove some text with the spaces after it, and its line if nothing else is on that."""
        line_start = self.content.rfind("\n", 0, start) + 1
        line_end = self.content.index("\n", end)
        before = self.content[line_start:start]
        after = self.content[end:line_end].lstrip()
        if after.startswith("#") and before.strip() and not before[-1].isspace():
            after = f"  {after}"
        line = (before + after).rstrip()
        self._splice(line_start, line_end + 1, f"{line}\n" if line else "")

    def _replace_node(self, node: yaml.Node, new_text: str) -> None:
        """Replace the text of a value, and keep its anchor."""
        if anchor := _ANCHOR.match(self.content, _start_offset(node)):
            new_text = f"{anchor[0]} {new_text}"
        # A string after | or > includes its line end.
        if self.content[_end_offset(node) - 1] == "\n":
            new_text += "\n"
        self._splice(_start_offset(node), _end_offset(node), new_text)

    def _is_alias(self, node: yaml.Node) -> bool:
        return self.content.startswith("*", _start_offset(node))

    def _start_of_next_line(self, position: int) -> int:
        """Return where the line starts that follows the text that ends at `position`."""
        return self.content.index("\n", position - 1) + 1

    def _splice(self, start: int, end: int, new_text: str) -> None:
        """Replace the text between two offsets."""
        self.content = self.content[:start] + new_text + self.content[end:]


def find_comments(content: str) -> list[str]:
    """Return the comments of a piece of YAML. They are all that lies between its tokens."""
    content = yaml_reader.replace_no_break_spaces(content)
    gaps = []
    position = 0
    for token in yaml.scan(content, yaml.SafeLoader):
        assert token.start_mark is not None and token.end_mark is not None
        gaps.append(content[position : token.start_mark.index])
        position = max(position, token.end_mark.index)
    return [comment.rstrip() for comment in re.findall(r"#.*", "\n".join(gaps))]


def _is_same_item(old: Any, new: Any) -> bool:
    """Return whether two list items are the same. A pull request or a branch stays the same at another commit."""
    if isinstance(old, dict) and isinstance(new, dict) and "commit" in new and new.keys() & {"pr", "branch"}:
        return old | {"commit": ""} == new | {"commit": ""}
    return bool(old == new)


def _find_entry(node: yaml.MappingNode, key: str | int) -> _MapEntry | None:
    for key_node, value_node in node.value:
        if key_node.value == key:
            return _MapEntry(key_node, value_node)
    return None


def _to_python(node: yaml.Node) -> Any:
    """Return a node as dictionaries, lists, strings and None."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: _to_python(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_to_python(item) for item in node.value]
    return None if node.tag.endswith(":null") else node.value


def _last_child(node: yaml.Node) -> yaml.Node:
    child: yaml.Node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return child


def _start_offset(node: yaml.Node) -> int:
    return int(node.start_mark.index)


def _end_offset(node: yaml.Node) -> int:
    """Return where a value's own text ends. YAML's mark for a block takes in the comments after it."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style and node.value:
        return _end_offset(_last_child(node))
    return int(node.end_mark.index)


def _scalar_text(value: str) -> str:
    """Return a string as YAML, in quotes unless it is plainly safe without."""
    if re.fullmatch(r"[\w./][\w./+-]*", value) and value.lower() != "null":
        return value
    return json.dumps(value, ensure_ascii=False).replace("\N{NO-BREAK SPACE}", r"\u00a0")


def _flow_text(value: Any) -> str:
    """Return a value as YAML on one line."""
    if isinstance(value, dict):
        entries = [f"{_scalar_text(key)}: {_flow_text(item)}" for key, item in value.items()]
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow_text, value)) + "]"
    return "null" if value is None else _scalar_text(value)


def _block_text(value: Any, indent: int) -> str:
    """Return what follows the colon of a key that has this indent."""
    new_line = "\n" + " " * (indent + 2)
    if value and isinstance(value, dict):
        return "".join(
            f"{new_line}{_scalar_text(key)}:{_block_text(item, indent + 2)}" for key, item in value.items()
        )
    if value and isinstance(value, list):
        return "".join(f"{new_line}- {_flow_text(item)}" for item in value)
    return f" {_flow_text(value)}"
