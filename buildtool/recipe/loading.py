"""Loads a recipe file, and those that it extends, as one checked `Recipe`."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from buildtool.errors import UsageError
from buildtool.recipe import args_splitting, editions, journal, recipe_paths, validation_errors, yaml_reader
from buildtool.recipe.editions import ShippedRecipe
from buildtool.recipe.schema import PIN_SELECTORS, SCHEMA_VERSION, Recipe
from buildtool.recipe.serverflags import ServerFlags, is_for_serving_only
from buildtool.recipe.yaml_reader import KeyPath, YamlDocument

# The keys that refine an inherited model or reference. Any other key replaces it.
_REFINING_KEYS = {"sha256", "quant", "revision"}


@dataclass(frozen=True)
class RecipeFile:
    """A loaded recipe, and the files that it came from."""

    path: Path
    recipe: Recipe
    extended: tuple[Path, ...] = ()  # the recipes that it extends, nearest first
    extended_patches: tuple[Path, ...] = ()  # every entry of `patches` in those recipes
    patches_listed_in: Path | None = None  # the recipe whose `patches` counts: this one, or an extended one
    restored_sets: Path | None = None  # set if a lock holds an earlier edition: the folder of its sets

    @property
    def name(self) -> str:
        """The file's name without its extension, or for a recipe.yaml the name of its folder."""
        return self.path.parent.name if self.path.name == recipe_paths.LOCAL_RECIPE else self.path.stem

    def entry_as_listed(self, entry: Path) -> Path:
        """Return an entry of `patches` as the recipe names it: for a restored set, the shipped set."""
        if self.restored_sets and entry.is_relative_to(self.restored_sets):
            return recipe_paths.shipped_sets_folder() / entry.relative_to(self.restored_sets)
        return entry


def load_recipe(
    name: str | Path | None, earlier_recipes: Mapping[str, ShippedRecipe] | None = None
) -> RecipeFile:
    """Load the recipe with this path or shipped name. None means ./recipe.yaml, or else the default recipe.

    A shipped recipe that is in `earlier_recipes` takes its source and its patches from there.
    """
    journal.recover_unfinished_write()
    path = recipe_paths.find_recipe(None if name is None else os.path.expanduser(name), Path.cwd())
    documents = _read_with_parents(path)
    _substitute_shipped_recipe(documents, earlier_recipes or {})
    data: dict[str, Any] = {}
    for document in reversed(documents):
        _make_paths_absolute(document)
        _normalize_args(document)
        _normalize_variables(document)
        data = _merge(data, document.data, ())
    try:
        recipe = Recipe.model_validate(data)
    except ValidationError as error:
        raise validation_errors.explain_validation_error(error, documents, Recipe) from error
    _check_models_of_profiles(recipe, documents)

    parents = documents[1:]
    extended_patches = []
    for parent in parents:
        extended_patches += _list_patch_entries(parent)
    patches_listed_in = next((document.path for document in documents if "patches" in document.data), None)
    extended = tuple(parent.path for parent in parents)
    return RecipeFile(path, recipe, extended, tuple(extended_patches), patches_listed_in)


def _check_models_of_profiles(recipe: Recipe, documents: list[YamlDocument]) -> None:
    """Raise `UsageError` if a profile names a model that the recipe lacks."""
    for profile_name, profile in recipe.profiles.items():
        for role, model in profile.model_names.items():
            if model not in recipe.models:
                location = validation_errors.locate_key(documents, ("profiles", profile_name, role))
                raise UsageError(
                    f"{location}: no model is named '{model}'.",
                    f"Add it under `models`, or use one of: {', '.join(recipe.models) or '(none yet)'}.",
                    id="profile-model-not-defined",
                )


def read_shipped_recipe(path: Path) -> ShippedRecipe:
    """Return what an edition records of a shipped recipe, as the recipe is on disk now."""
    recipe = load_recipe(path).recipe
    return ShippedRecipe(
        source=recipe.source.model_dump(mode="json", exclude_unset=True),
        patches=tuple(os.path.relpath(entry, recipe_paths.shipped_sets_folder()) for entry in recipe.patches),
    )


def _substitute_shipped_recipe(documents: list[YamlDocument], recipes: Mapping[str, ShippedRecipe]) -> None:
    """Replace the source and patches of the first document that is a shipped recipe in `recipes`.

    The source and patches of the documents that it extends are dropped, so that it inherits neither.
    """
    for position, document in enumerate(documents):
        recipe = recipes.get(document.path.stem)
        if recipe and recipe_paths.is_shipped_recipe(document.path):
            for parent in documents[position + 1 :]:
                parent.data.pop("source", None)
                parent.data.pop("patches", None)
            document.data["source"] = copy.deepcopy(recipe.source)
            document.data["patches"] = [
                str(recipe_paths.shipped_sets_folder() / name) for name in recipe.patches
            ]
            return


def _find_patches(name: str, base: Path) -> Path:
    """Find an entry of `patches`. It may be a name that is no longer shipped, which a lock can still hold."""
    path = recipe_paths.find_patches(name, base)
    if not os.path.exists(path) and editions.was_ever_shipped(name):
        return recipe_paths.shipped_sets_folder() / name
    return path


def _list_patch_entries(document: YamlDocument) -> list[Path]:
    """Return the entries of `patches` in one file, where a single entry may stand for a list."""
    entries = document.data.get("patches")
    if not isinstance(entries, list):
        entries = [entries]
    return [Path(entry) for entry in entries if isinstance(entry, str)]


def _read_with_parents(path: Path) -> list[YamlDocument]:
    """Return the recipe's document, then the document of the recipe which it extends, and so on."""
    documents: list[YamlDocument] = []
    while True:
        document = yaml_reader.read_document(path)
        documents.append(document)
        _check_schema_version(document)
        parent_name = document.data.pop("extends", None)
        if parent_name is None:
            return documents
        location = document.location_of(("extends",))
        path = _find_parent(parent_name, path.parent, location)
        if len(documents) >= yaml_reader.MAX_DEPTH:
            raise UsageError(
                f"{location}: extends goes past the limit of {yaml_reader.MAX_DEPTH} files.",
                "Merge some of these recipes into one file.",
                id="extends-too-deep",
            )
        visited = [earlier.path for earlier in documents]
        if path in visited:
            cycle = " -> ".join(file.name for file in (*visited, path))
            raise UsageError(
                f"{location}: extends makes a cycle: {cycle}.",
                "Remove `extends` from one of these recipes.",
                id="extends-cycle",
            )


def _check_schema_version(document: YamlDocument) -> None:
    """Raise `UsageError` if a file names another version of the recipe format than this release reads."""
    version = document.data.get("schema")
    if version not in (None, str(SCHEMA_VERSION)):
        raise UsageError(
            f"{document.location_of(('schema',))}: schema is {version}; this release reads {SCHEMA_VERSION}.",
            "Upgrade buildtool, or correct the number.",
            id="unsupported-recipe-schema",
        )


def _find_parent(name: object, base: Path, location: str) -> Path:
    """Return the path of the recipe that an `extends` names. Errors start with its `location`."""
    if not isinstance(name, str):
        raise UsageError(
            f"{location}: extends takes one path or shipped name.",
            validation_errors.DOCS_HINT,
            id="invalid-extends",
        )
    expanded_name = recipe_paths.expand_variables(name, location)
    try:
        return recipe_paths.find_recipe(expanded_name, base)
    except UsageError as error:
        raise UsageError(f"{location}: {error.message}", error.hint, id=error.id) from error


def _make_paths_absolute(document: YamlDocument) -> None:
    """Expand a file's paths and make them absolute, before a merge forgets which file named them."""
    base = document.path.parent

    def resolve_path(value: str) -> str:
        return os.path.normpath(base / value)

    def resolve_path_or_url(value: str) -> str:
        return value if recipe_paths.is_url(value) else resolve_path(value)

    resolvers: dict[str, Callable[[str], object]] = {
        "source.repo": resolve_path_or_url,
        "source.archive": resolve_path_or_url,
        "source.merge.*.repo": resolve_path_or_url,
        "source.mirrors": resolve_path_or_url,
        "source.mirrors.*": resolve_path_or_url,
        "source.mirrors.*.repo": resolve_path_or_url,
        "patches": lambda value: _find_patches(value, base),
        "patches.*": lambda value: _find_patches(value, base),
        "models.*.path": resolve_path,
        "models.*.url": str,
        "verify.prompts": resolve_path,
        "verify.prompts.*": resolve_path,
        "verify.reference.binary": resolve_path,
        "verify.reference.recipe": lambda value: recipe_paths.find_recipe(value, base),
    }
    for pattern, resolve in resolvers.items():
        for container, keys in _find_matching_keys(document.data, pattern.split("."), ()):
            value = container[keys[-1]]
            if isinstance(value, str) and value:
                expanded = recipe_paths.expand_variables(value, document.location_of(keys))
                container[keys[-1]] = str(resolve(expanded))


def _normalize_args(document: YamlDocument) -> None:
    """Rewrite the `args` of a file's profiles as lists of words, with absolute paths and masked secrets."""
    for profile, keys in _find_matching_keys(document.data, ["profiles", "*", "args"], ()):
        location = document.location_of(keys)
        try:
            args = args_splitting.split_args(profile["args"], is_folded=keys in document.folded)
        except args_splitting.FoldedCommentError as error:
            raise UsageError(
                f"{location}: args: {error}.",
                "Write `args: |`, which keeps the lines.",
                id="comment-in-folded-args",
            ) from error
        except ValueError as error:
            raise UsageError(
                f"{location}: args: {error}.", "Close the quote.", id="unclosed-quote-in-args"
            ) from error
        # Any other value is left for validation to refuse.
        if isinstance(args, list) and all(isinstance(arg, str) for arg in args):
            flags = ServerFlags.parse(_expand_args(args, location))
            profile["args"] = flags.with_absolute_paths(document.path.parent).args


def _expand_args(args: list[str], location: str) -> list[str]:
    """Return `args` with their variables expanded. The variable of a secret that no check uses may be unset."""
    expanded_args = []
    for previous, arg in zip(["", *args], args, strict=False):
        is_value_of_previous = not arg.startswith("-") and "=" not in previous
        flag = previous if is_value_of_previous else arg
        expanded_args.append(
            recipe_paths.expand_variables(arg, location, keep_unset=is_for_serving_only(flag))
        )
    return expanded_args


def _normalize_variables(document: YamlDocument) -> None:
    """Rewrite the variables of a file's profiles and variants, with absolute paths and masked secrets."""
    short_form_of_variant = "verify.variants.*.*"
    for pattern in ("profiles.*.env.*", "verify.variants.*.env.*", short_form_of_variant):
        for container, keys in _find_matching_keys(document.data, pattern.split("."), ()):
            # The other keys of a variant that has `env` are no variables.
            if pattern == short_form_of_variant and "env" in container:
                continue
            name = keys[-1]
            value = container[name]
            if isinstance(name, str) and isinstance(value, str):
                expanded = recipe_paths.expand_variables(
                    value, document.location_of(keys), keep_unset=is_for_serving_only(name)
                )
                flags = ServerFlags.parse(env={name: expanded})
                container[name] = flags.with_absolute_paths(document.path.parent).env[name]


def _find_matching_keys(node: Any, pattern: list[str], keys: KeyPath) -> Iterator[tuple[Any, KeyPath]]:
    """Yield each key path that a pattern matches, after the map or list that holds its last key.

    A `*` in the pattern matches any key or index. `keys` is the path to `node`.
    """
    if not isinstance(node, dict | list):
        return
    child_keys = list(node) if isinstance(node, dict) else range(len(node))
    for key in child_keys:
        if pattern[0] not in ("*", key):
            continue
        if len(pattern) == 1:
            yield node, (*keys, key)
        else:
            yield from _find_matching_keys(node[key], pattern[1:], (*keys, key))


def _merge(base: dict[str, Any], overrides: dict[str, Any], keys: KeyPath) -> dict[str, Any]:
    """Return the map at `keys` with a recipe's `overrides` laid over the `base` that it extends.

    Maps are merged, null removes a key, and any other value replaces the inherited one.
    """
    merged = _inherited_keys(base, overrides, keys)
    for key, value in overrides.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            inherited = merged.get(key)
            if not isinstance(inherited, dict):
                inherited = {}
            merged[key] = _merge(inherited, value, (*keys, key))
        else:
            merged[key] = value
    return merged


def _inherited_keys(base: dict[str, Any], overrides: dict[str, Any], keys: KeyPath) -> dict[str, Any]:
    """Return a copy of what is inherited from `base`. A new pin, model or reference replaces the old one whole."""
    if keys == ("source",) and any(overrides.get(name) for name in (*PIN_SELECTORS, "archive")):
        keys_of_old_pin = [*PIN_SELECTORS, "archive", "sha256"]
        if not overrides.get("archive"):
            keys_of_old_pin.append("subdir")
        return {key: value for key, value in base.items() if key not in keys_of_old_pin}
    is_model = len(keys) == 2 and keys[0] == "models"
    is_reference = keys == ("verify", "reference")
    if (is_model or is_reference) and not set(overrides) <= _REFINING_KEYS:
        return {}
    return dict(base)
