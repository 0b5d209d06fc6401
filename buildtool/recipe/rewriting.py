"""Changes a few keys of a recipe file, and proves by reading the result back that nothing else has changed."""

import copy
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml

from buildtool.errors import UsageError
from buildtool.formats import text_encoding
from buildtool.recipe import yaml_editor, yaml_reader

ListItem = str | dict[str, str]
NewValue = str | Sequence[ListItem] | dict[str, Any] | None  # None removes the key
Key = TypeVar("Key", bound=str | tuple[str, ...])
_Changes = dict[tuple[str, ...], Any]


def rewrite_keys(path: Path, values: Mapping[Key, NewValue]) -> bytes:
    """Return the file's content with these values set. A key in a section is `source.tag`, or a tuple.

    Raises `UsageError` unless the new content has exactly these changes, and every comment but those of the list
    items that are removed.
    """
    raw = path.read_bytes()
    expected = yaml_reader.parse_document(path, raw).data
    original = text_encoding.decode_text(raw, path).removesuffix("\n") + "\n"
    # Removals go last, so that a section is never without a key.
    changes: _Changes = {}
    for key in sorted(values, key=lambda key: values[key] is None):
        key_path = key.split(".") if isinstance(key, str) else key
        changes[tuple(key_path)] = _with_scalars_as_text(values[key])
    editor = yaml_editor.YamlEditor(original)
    try:
        for keys, value in changes.items():
            _set_in_data(expected, keys, value)
            if value is None:
                editor.remove(keys)
            else:
                editor.set(keys, value)
        line_end = "\r\n" if b"\r\n" in text_encoding.convert_to_utf8(raw, path) else "\n"
        content = editor.content.replace("\n", line_end).encode()
        actual = yaml_reader.parse_document(path, content).data
        comments = yaml_editor.find_comments(editor.content) + editor.removed_comments
    except (yaml.YAMLError, UsageError) as error:
        raise _unsafe_rewrite_error(path, changes, "it would no longer load") from error
    if wrong_keys := list(_find_differing_keys(expected, actual, ())):
        raise _unsafe_rewrite_error(
            path, changes, f"{', '.join(wrong_keys)} would get a wrong value, as an alias can cause"
        )
    if lost_comments := Counter(yaml_editor.find_comments(original)) - Counter(comments):
        raise _unsafe_rewrite_error(path, changes, f"it would lose the comment '{next(iter(lost_comments))}'")
    return content


def _with_scalars_as_text(value: Any) -> Any:
    """Return a value as `yaml_reader` will read it back, with every scalar as a string."""
    if isinstance(value, dict):
        return {key: _with_scalars_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_scalars_as_text(item) for item in value]
    return value if value is None or isinstance(value, str) else json.dumps(value)


def _set_in_data(data: dict[str, Any], keys: tuple[str, ...], value: Any) -> None:
    """Set a value in nested dictionaries, and create those that lead to it."""
    for key in keys[:-1]:
        if not isinstance(data.get(key), dict):
            if value is None:
                return
            data[key] = {}
        data = data[key]
    data[keys[-1]] = copy.deepcopy(value)


def _find_differing_keys(expected: Any, actual: Any, keys: tuple[str, ...]) -> Iterator[str]:
    """Yield the dotted keys whose values differ. A key that is null counts as absent."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected | actual:
            yield from _find_differing_keys(expected.get(key), actual.get(key), (*keys, key))
    elif expected != actual:
        yield ".".join(keys)


def _unsafe_rewrite_error(path: Path, changes: _Changes, reason: str) -> UsageError:
    dotted_keys = [".".join(keys) for keys, value in changes.items() if value is not None]
    key_list = ", ".join(dotted_keys)
    return UsageError(
        f"{path} can't be rewritten safely: {reason}. Nothing was written.",
        f"Write {key_list} as plain `key: value` lines, with no alias or `<<` to or from them, and run again.",
        id="recipe-rewrite-unsafe",
    )
