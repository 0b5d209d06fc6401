"""Loads a recipe file, and those that it extends, as one checked `Recipe`."""

import copy
import difflib
import os
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from buildtool.errors import UsageError
from buildtool.recipe import editions, journal, paths, words, yamlfile
from buildtool.recipe.editions import ShippedRecipe
from buildtool.recipe.schema import SCHEMA_VERSION, SELECTORS, Recipe
from buildtool.recipe.serverflags import ServerFlags, is_for_serving_only
from buildtool.recipe.yamlfile import Document, KeyPath

_HINT = "docs/recipes.md describes every key."


@dataclass(frozen=True)
class RecipeFile:
    path: Path
    recipe: Recipe
    extended: tuple[Path, ...] = ()
    extended_patches: tuple[Path, ...] = ()  # every entry of `patches` in those recipes
    patches_listed_in: Path | None = None  # the recipe whose `patches` counts: this one, or an extended one
    restored_sets: Path | None = None  # set if a lock holds an earlier edition: the folder of its sets

    @property
    def name(self) -> str:
        return self.path.parent.name if self.path.name == paths.LOCAL_RECIPE else self.path.stem

    def unrestored(self, entry: Path) -> Path:
        """Return an entry of `patches` as the recipe names it: for a restored set, the shipped set."""
        if self.restored_sets and entry.is_relative_to(self.restored_sets):
            return paths.shipped_sets() / entry.relative_to(self.restored_sets)
        return entry


def load(name: str | Path | None, earlier_recipes: Mapping[str, ShippedRecipe] | None = None) -> RecipeFile:
    """Load a path or a shipped name; with None, ./recipe.yaml or else the default recipe.

    A shipped recipe that is in `earlier_recipes` takes its source and its patches from there.
    """
    journal.recover()
    path = paths.find_recipe(None if name is None else os.path.expanduser(name), Path.cwd())
    documents = _chain(path)
    _substitute_shipped_recipe(documents, earlier_recipes or {})
    data: dict[str, Any] = {}
    for document in reversed(documents):
        _make_paths_absolute(document)
        _read_server_flags(document)
        data = _merge(data, document.data, ())
    try:
        recipe = Recipe.model_validate(data)
    except ValidationError as error:
        raise explain(error, documents, Recipe) from error
    for profile_name, profile in recipe.profiles.items():
        for role, model in (("target", profile.target), ("draft", profile.draft)):
            if model is not None and model not in recipe.models:
                raise UsageError(
                    f"{_where(documents, ('profiles', profile_name, role))}: no model is named '{model}'.",
                    f"Add it under `models`, or use one of: {', '.join(recipe.models) or '(none yet)'}.",
                )
    parents = documents[1:]
    extended_patches = tuple(path for parent in parents for path in _patches_of(parent))
    patches_listed_in = next((document.path for document in documents if "patches" in document.data), None)
    extended = tuple(parent.path for parent in parents)
    return RecipeFile(path, recipe, extended, extended_patches, patches_listed_in)


def read_shipped_recipe(path: Path) -> ShippedRecipe:
    """Return what an edition records of a shipped recipe, as that is on disk now."""
    recipe = load(path).recipe
    return ShippedRecipe(
        source=recipe.source.model_dump(mode="json", exclude_unset=True),
        patches=tuple(os.path.relpath(entry, paths.shipped_sets()) for entry in recipe.patches),
    )


def _substitute_shipped_recipe(documents: list[Document], recipes: Mapping[str, ShippedRecipe]) -> None:
    """Give the first document that is one of `recipes` that one's source and patches, and let it inherit none."""
    for position, document in enumerate(documents):
        if paths.is_shipped_recipe(document.path) and (recipe := recipes.get(document.path.stem)):
            for parent in documents[position + 1 :]:
                parent.data.pop("source", None)
                parent.data.pop("patches", None)
            document.data["source"] = copy.deepcopy(recipe.source)
            document.data["patches"] = [str(paths.shipped_sets() / name) for name in recipe.patches]
            return


def _find_patches(name: str, base: Path) -> Path:
    """Find an entry of `patches`. It may be a name that is no longer shipped, which a lock can still hold."""
    path = paths.find_patches(name, base)
    if not os.path.exists(path) and editions.was_ever_shipped(name):
        return paths.shipped_sets() / name
    return path


def _patches_of(document: Document) -> list[Path]:
    entries = document.data.get("patches")
    if not isinstance(entries, list):
        entries = [entries]
    return [Path(entry) for entry in entries if isinstance(entry, str)]


def _chain(path: Path) -> list[Document]:
    """Read the recipe, then what it extends, and so on."""
    documents: list[Document] = []
    while True:
        document = yamlfile.read(path)
        documents.append(document)
        if (version := document.data.get("schema")) not in (None, str(SCHEMA_VERSION)):
            raise UsageError(
                f"{document.where(('schema',))}: schema is {version}; this release reads {SCHEMA_VERSION}.",
                "Upgrade buildtool, or correct the number.",
            )
        parent, where = document.data.pop("extends", None), document.where(("extends",))
        if parent is None:
            return documents
        if not isinstance(parent, str):
            raise UsageError(f"{where}: extends takes one path or shipped name.", _HINT)
        parent = paths.expand(parent, where)
        try:
            path = paths.find_recipe(parent, path.parent)
        except UsageError as error:
            raise UsageError(f"{where}: {error.message}", error.hint) from error
        if len(documents) >= yamlfile.MAX_DEPTH:
            raise UsageError(
                f"{where}: extends goes past the limit of {yamlfile.MAX_DEPTH} files.", "Join some."
            )
        if any(path == earlier.path for earlier in documents):
            cycle = " -> ".join([*(earlier.path.name for earlier in documents), path.name])
            raise UsageError(f"{where}: extends makes a cycle: {cycle}.", "Remove one of these links.")


def _make_paths_absolute(document: Document) -> None:
    """Expand a file's paths and make them absolute, before a merge forgets which file named them."""
    base = document.path.parent

    def local(value: str) -> str:
        return os.path.normpath(base / value)

    def remote(value: str) -> str:
        return value if paths.is_url(value) else local(value)

    rules: dict[str, Callable[[str], object]] = {
        "source.repo": remote,
        "source.archive": remote,
        "source.merge.*.repo": remote,
        "source.mirrors": remote,
        "source.mirrors.*": remote,
        "source.mirrors.*.repo": remote,
        "patches": lambda value: _find_patches(value, base),
        "patches.*": lambda value: _find_patches(value, base),
        "models.*.path": local,
        "models.*.url": str,
        "verify.prompts": local,
        "verify.prompts.*": local,
        "verify.reference.binary": local,
        "verify.reference.recipe": lambda value: paths.find_recipe(value, base),
    }
    for pattern, rule in rules.items():
        for holder, keys in _select(document.data, pattern.split("."), ()):
            if isinstance(value := holder[keys[-1]], str) and value:
                holder[keys[-1]] = str(rule(paths.expand(value, document.where(keys))))


def _read_server_flags(document: Document) -> None:
    """Rewrite a file's `args`, `env` and variants with absolute paths and sealed secrets."""
    base = document.path.parent
    for holder, keys in _select(document.data, ["profiles", "*", "args"], ()):
        where = document.where(keys)
        try:
            args = words.split(holder["args"], is_folded=keys in document.folded)
        except words.FoldedComment as error:
            raise UsageError(f"{where}: args: {error}.", "Write `args: |`, which keeps the lines.") from error
        except ValueError as error:
            raise UsageError(f"{where}: args: {error}.", "Close the quote.") from error
        if isinstance(args, list) and all(isinstance(arg, str) for arg in args):
            expanded_args = []
            for previous, arg in zip(["", *args], args, strict=False):
                flag = arg if arg.startswith("-") or "=" in previous else previous
                expanded_args.append(paths.expand(arg, where, keep_unset=is_for_serving_only(flag)))
            holder["args"] = ServerFlags.read(expanded_args).anchored(base).args
    for pattern in ("profiles.*.env.*", "verify.variants.*.env.*", "verify.variants.*.*"):
        for holder, keys in _select(document.data, pattern.split("."), ()):
            name, value = keys[-1], holder[keys[-1]]
            is_beside_env = pattern == "verify.variants.*.*" and "env" in holder
            if isinstance(name, str) and isinstance(value, str) and not is_beside_env:
                expanded = paths.expand(value, document.where(keys), keep_unset=is_for_serving_only(name))
                holder[name] = ServerFlags.read(env={name: expanded}).anchored(base).env[name]


def _select(node: Any, pattern: list[str], keys: KeyPath) -> Iterator[tuple[Any, KeyPath]]:
    """Yield the containers and key paths that a dotted pattern with `*` matches."""
    if not isinstance(node, dict | list):
        return
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        if pattern[0] in ("*", key):
            if len(pattern) == 1:
                yield node, (*keys, key)
            else:
                yield from _select(node[key], pattern[1:], (*keys, key))


def _merge(base: dict[str, Any], over: dict[str, Any], keys: KeyPath) -> dict[str, Any]:
    """Maps merge, all else replaces, and null removes. A new pin, model or reference replaces the old."""
    merged = dict(base)
    if keys == ("source",) and any(over.get(name) for name in (*SELECTORS, "archive")):
        of_pin = (*SELECTORS, "archive", "sha256", *(() if over.get("archive") else ("subdir",)))
        merged = {key: value for key, value in base.items() if key not in of_pin}
    elif keys == ("verify", "reference") or (keys[:1] == ("models",) and len(keys) == 2):
        refines = set(over) <= {"sha256", "quant", "revision"}
        if not refines:
            merged = {}
    for key, value in over.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            inherited = merged.get(key)
            merged[key] = _merge(inherited if isinstance(inherited, dict) else {}, value, (*keys, key))
        else:
            merged[key] = value
    return merged


def _where(documents: list[Document], keys: KeyPath) -> str:
    for length in range(len(keys), 0, -1):
        for document in documents:
            if keys[:length] in document.lines:
                return document.where(keys)
    return str(documents[0].path)


def explain(error: ValidationError, documents: list[Document], root: type[BaseModel]) -> UsageError:
    # A misspelt key also leaves the right one missing, so it goes first.
    problem = min(error.errors(), key=lambda entry: entry["type"] != "extra_forbidden")
    keys = tuple(key for key in problem["loc"] if key != "[key]")
    where, dotted = _where(documents, keys), ".".join(map(str, keys))
    if problem["type"] == "extra_forbidden":
        valid = _valid_keys(root, keys[:-1])
        near = difflib.get_close_matches(str(keys[-1]).lower(), valid, 1)
        guess = f"Did you mean '{near[0]}'? " if near else ""
        return UsageError(f"{where}: unknown key '{dotted}'.", f"{guess}Valid here: {', '.join(valid)}.")
    if problem["type"] == "missing":
        return UsageError(f"{where}: '{dotted}' is required.", _HINT)
    reason = {
        "model_type": "expected a map of keys and values",
        "dict_type": "expected a map of keys and values",
        "tuple_type": "expected a list",
    }.get(problem["type"], problem["msg"].removeprefix("Value error, "))
    return UsageError(": ".join(filter(None, (where, dotted, f"{reason}."))), _HINT)


def _valid_keys(root: type[BaseModel], keys: KeyPath) -> list[str]:
    kind: Any = root
    for key in keys:
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            kind = kind.model_fields[str(key)].annotation
        else:  # dict[Name, Section] or tuple[Section, ...]
            kind = typing.get_args(kind)[1 if typing.get_origin(kind) is dict else 0]
        if isinstance(kind, types.UnionType):  # Section | None
            kind = typing.get_args(kind)[0]
    names = [field.alias or name for name, field in kind.model_fields.items()]
    return [*names, "extends"] if kind is Recipe else names
