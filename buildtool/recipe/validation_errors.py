"""Turning pydantic's validation errors into messages that name the file, the line and the key."""

import difflib
import types
import typing
from typing import Any

from pydantic import BaseModel, ValidationError

from buildtool.errors import UsageError
from buildtool.recipe.schema import Recipe
from buildtool.recipe.yaml_reader import KeyPath, YamlDocument

DOCS_HINT = "docs/recipe-keys.md describes every key."

# Pydantic's own messages for these name Python's types.
_REASON_BY_ERROR_TYPE = {
    "model_type": "expected a map of keys and values",
    "dict_type": "expected a map of keys and values",
    "tuple_type": "expected a list",
}


def locate_key(documents: list[YamlDocument], keys: KeyPath) -> str:
    """Return FILE:LINE of a key in the first document that has it, or else of the nearest key above it."""
    for length in range(len(keys), 0, -1):
        for document in documents:
            if keys[:length] in document.lines:
                return document.location_of(keys)
    return str(documents[0].path)


def explain_validation_error(
    error: ValidationError, documents: list[YamlDocument], root: type[BaseModel]
) -> UsageError:
    """Return the error to show when the merged `documents` are not a valid `root`. It names one problem."""
    # A misspelt key also leaves the right one missing, so it goes first.
    problem = min(error.errors(), key=lambda entry: entry["type"] != "extra_forbidden")
    keys = tuple(key for key in problem["loc"] if key != "[key]")
    location = locate_key(documents, keys)
    dotted_key = ".".join(map(str, keys))
    if problem["type"] == "extra_forbidden":
        valid_keys = _list_valid_keys(root, keys[:-1])
        similar_keys = difflib.get_close_matches(str(keys[-1]).lower(), valid_keys, 1)
        suggestion = f"Did you mean '{similar_keys[0]}'? " if similar_keys else ""
        return UsageError(
            f"{location}: unknown key '{dotted_key}'.",
            f"{suggestion}Valid here: {', '.join(valid_keys)}.",
            id="unknown-key",
        )
    if problem["type"] == "missing":
        return UsageError(f"{location}: '{dotted_key}' is required.", DOCS_HINT, id="missing-key")
    reason = _REASON_BY_ERROR_TYPE.get(problem["type"], problem["msg"].removeprefix("Value error, "))
    subject = f"{location}: {dotted_key}" if dotted_key else location
    return UsageError(f"{subject}: {reason}.", DOCS_HINT, id="invalid-value")


def _list_valid_keys(root: type[BaseModel], keys: KeyPath) -> list[str]:
    """Return the keys that the section at `keys` takes, by following the type annotations from `root`."""
    annotation: Any = root
    for key in keys:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            annotation = annotation.model_fields[str(key)].annotation
        elif typing.get_origin(annotation) is dict:  # dict[Name, Section]
            annotation = typing.get_args(annotation)[1]
        else:  # tuple[Section, ...]
            annotation = typing.get_args(annotation)[0]
        if isinstance(annotation, types.UnionType):  # Section | None
            annotation = typing.get_args(annotation)[0]
    names = [field.alias or name for name, field in annotation.model_fields.items()]
    return [*names, "extends"] if annotation is Recipe else names
