"""Edits the text of a YAML file in place, so that its layout, its anchors and its comments stay.

YAML has more forms than this knows. Use it through `rewrite`, which reads the result back.
"""

import copy
import json
import re
from collections.abc import Sequence
from typing import Any

import yaml

from buildtool.recipe import yamlfile
from buildtool.recipe.yamlfile import KeyPath

_ANCHOR = re.compile(r"&[\w-]+")


class _Loader(yaml.SafeLoader):
    """Gives an alias the place where it stands. YAML's own gives it the place of its anchor."""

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


class Editor:
    """Holds the text of a file, which has LF line ends and ends in one. Values are texts, lists and maps."""

    def __init__(self, content: str) -> None:
        self.content = content
        self.removed_comments: list[str] = []  # those on and above the list items that were removed

    def set(self, keys: KeyPath, value: Any) -> None:
        """Give a key this value, and make the maps that lead to it."""
        parent = self._node(keys[:-1])
        if not isinstance(parent, yaml.MappingNode):
            self.set(keys[:-1], {keys[-1]: value})
        elif self._is_alias(parent):
            self._replace_node(parent, _flow(_plain(parent) | {keys[-1]: value}))
        elif (pair := _pair(parent, keys[-1])) is None:
            self._add_entry(parent, str(keys[-1]), value)
        elif _plain(pair[1]) != value:
            self._replace_value(keys, parent, pair, value)

    def remove(self, keys: KeyPath) -> None:
        """Remove a key. A comment on its line stays."""
        parent = self._node(keys[:-1])
        if not isinstance(parent, yaml.MappingNode):
            return
        pair = _pair(parent, keys[-1])
        if pair is None or _plain(pair[1]) is None:
            return
        if self._is_alias(parent):
            self._replace_node(parent, _flow(_plain(parent) | {keys[-1]: None}))
        elif parent.flow_style:
            self._remove_from_flow(_start(pair[0]), _end(pair[1]))
        else:
            self._cut(_start(pair[0]), _end(pair[1]))

    def _node(self, keys: KeyPath) -> yaml.Node | None:
        """Return the node at these keys, with its place in the text as that is now."""
        node: yaml.Node | None = yaml.compose(yamlfile.with_plain_spaces(self.content), _Loader)
        for key in keys:
            if isinstance(node, yaml.SequenceNode) and isinstance(key, int):
                node = node.value[key]
            elif isinstance(node, yaml.MappingNode) and (pair := _pair(node, key)):
                node = pair[1]
            else:
                return None
        return node

    def _existing_node(self, keys: KeyPath) -> yaml.Node:
        node = self._node(keys)
        assert node, keys
        return node

    def _add_entry(self, parent: yaml.MappingNode, key: str, value: Any) -> None:
        if parent.flow_style:
            self._append_to_flow(parent, f"{_scalar(key)}: {_flow(value)}")
        else:
            indent = parent.value[0][0].start_mark.column
            position = self._next_line(_end(parent))
            self._splice(position, position, f"{' ' * indent}{_scalar(key)}:{_block(value, indent)}\n")

    def _replace_value(
        self, keys: KeyPath, parent: yaml.MappingNode, pair: tuple[yaml.Node, yaml.Node], value: Any
    ) -> None:
        key, node = pair
        if isinstance(node, yaml.SequenceNode) and isinstance(value, list) and not self._is_alias(node):
            self._set_items(keys, key, node, value)
        elif _start(node) == _end(node):  # the key has no value yet
            written = f" {_flow(value)}" if parent.flow_style else _block(value, key.start_mark.column)
            self._splice(_start(node), _end(node), written)
        else:
            self._replace_node(node, _flow(value))

    def _set_items(
        self, keys: KeyPath, key: yaml.Node, node: yaml.SequenceNode, items: Sequence[Any]
    ) -> None:
        """Make a list hold these items. One that stays keeps its text and its comments."""
        old_items = _plain(node)
        origins: list[int | None] = []  # for each new item, the position of the old one that it is
        for item in items:
            alike = [position for position, old in enumerate(old_items) if _is_same_item(old, item)]
            origins.append(next((position for position in alike if position not in origins), None))
        if node.flow_style:
            self._set_flow_items(keys, len(old_items), items, origins)
        else:
            self._set_block_items(key, node, items, origins)
        for position, item in enumerate(items):
            if isinstance(item, dict) and "commit" in item:
                self.set((*keys, position, "commit"), item["commit"])

    def _set_block_items(
        self, key: yaml.Node, node: yaml.SequenceNode, items: Sequence[Any], origins: list[int | None]
    ) -> None:
        start = end = self._next_line(_end(key))
        old_lines = []
        for child in node.value:
            old_lines.append(self.content[end : self._next_line(_end(child))])
            end += len(old_lines[-1])
        dash = re.search(r"(?m)^([^\S\n]*)-", old_lines[0])
        indent = dash[1] if dash else ""
        for position, lines in enumerate(old_lines):
            if position not in origins:
                self.removed_comments += comments(lines)
        new_lines = [
            f"{indent}- {_flow(item)}\n" if origin is None else old_lines[origin]
            for item, origin in zip(items, origins, strict=True)
        ]
        self._splice(start, end, "".join(new_lines))
        if not items:
            after_colon = self.content.index(":", _end(key)) + 1
            self._splice(after_colon, after_colon, " []")

    def _set_flow_items(
        self, keys: KeyPath, old_count: int, items: Sequence[Any], origins: list[int | None]
    ) -> None:
        staying: list[int] = []  # an item that moves before another is removed and added again
        for origin in origins:
            if origin is not None and origin > max(staying, default=-1):
                staying.append(origin)
        current: list[int | None] = list(range(old_count))  # the origin of each item that the text has now
        for position, (item, origin) in enumerate(zip(items, origins, strict=True)):
            if origin in staying:
                continue
            following = next((later for later in origins[position:] if later in staying), None)
            if following is None:
                self._append_to_flow(self._existing_node(keys), _flow(item))
                current.append(None)
            else:
                start = _start(self._existing_node((*keys, current.index(following))))
                self._splice(start, start, f"{_flow(item)}, ")
                current.insert(current.index(following), None)
        for origin in reversed(range(old_count)):
            if origin not in staying:
                child = self._existing_node((*keys, current.index(origin)))
                self.removed_comments += comments(self.content[_start(child) : _end(child)])
                self._remove_from_flow(_start(child), _end(child))

    def _append_to_flow(self, node: yaml.Node, written: str) -> None:
        if node.value:
            position = _end(_last_child(node))
            self._splice(position, position, f", {written}")
        else:
            self._splice(_end(node) - 1, _end(node) - 1, written)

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

    def _replace_node(self, node: yaml.Node, written: str) -> None:
        if anchor := _ANCHOR.match(self.content, _start(node)):
            written = f"{anchor[0]} {written}"
        if self.content[_end(node) - 1] == "\n":  # a text after | or > takes in its line end
            written += "\n"
        self._splice(_start(node), _end(node), written)

    def _is_alias(self, node: yaml.Node) -> bool:
        return self.content.startswith("*", _start(node))

    def _next_line(self, position: int) -> int:
        """Return where the line starts that follows the text that ends at `position`."""
        return self.content.index("\n", position - 1) + 1

    def _splice(self, start: int, end: int, written: str) -> None:
        self.content = self.content[:start] + written + self.content[end:]


def comments(content: str) -> list[str]:
    """Return the comments of a piece of YAML. They are all that lies between its tokens."""
    content = yamlfile.with_plain_spaces(content)
    gaps = []
    position = 0
    for token in yaml.scan(content, yaml.SafeLoader):
        gaps.append(content[position : token.start_mark.index])
        position = max(position, token.end_mark.index)
    return [comment.rstrip() for gap in gaps for comment in re.findall(r"#.*", gap)]


def _is_same_item(old: Any, new: Any) -> bool:
    """A pull request or a branch is the same item at another commit."""
    if isinstance(old, dict) and isinstance(new, dict) and "commit" in new and new.keys() & {"pr", "branch"}:
        return old | {"commit": ""} == new | {"commit": ""}
    return bool(old == new)


def _pair(node: yaml.MappingNode, key: str | int) -> tuple[yaml.Node, yaml.Node] | None:
    return next((pair for pair in node.value if pair[0].value == key), None)


def _plain(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key.value: _plain(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    return None if node.tag.endswith(":null") else node.value


def _last_child(node: yaml.Node) -> yaml.Node:
    child: yaml.Node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return child


def _start(node: yaml.Node) -> int:
    return int(node.start_mark.index)


def _end(node: yaml.Node) -> int:
    """Return where a value's own text ends. YAML's mark for a block takes in the comments after it."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style and node.value:
        return _end(_last_child(node))
    return int(node.end_mark.index)


def _scalar(value: str) -> str:
    if re.fullmatch(r"[\w./][\w./+-]*", value) and value.lower() != "null":
        return value
    return json.dumps(value, ensure_ascii=False).replace("\N{NO-BREAK SPACE}", r"\u00a0")


def _flow(value: Any) -> str:
    """Return a value on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_scalar(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    return "null" if value is None else _scalar(value)


def _block(value: Any, indent: int) -> str:
    """Return what follows the colon of a key that has this indent."""
    new_line = "\n" + " " * (indent + 2)
    if value and isinstance(value, dict):
        return "".join(f"{new_line}{_scalar(key)}:{_block(item, indent + 2)}" for key, item in value.items())
    if value and isinstance(value, list):
        return "".join(f"{new_line}- {_flow(item)}" for item in value)
    return f" {_flow(value)}"
