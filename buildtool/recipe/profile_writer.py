"""Adding a tuned profile to a recipe's file, with its flags spelled as in the profile that it came from."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from buildtool import events
from buildtool.errors import UsageError
from buildtool.privacy import vault
from buildtool.recipe import args_splitting, journal, loading, recipe_paths, rewriting, yaml_reader
from buildtool.recipe.loading import RecipeFile
from buildtool.recipe.schema import Model, Profile
from buildtool.recipe.serverflags import ServerFlags, ServerSetting


@dataclass(frozen=True)
class _SpelledSetting:
    """A setting in its two forms."""

    loaded: ServerSetting  # with variables expanded, paths absolute and secrets masked
    written: ServerSetting  # as it stands in the file


def require_writable(file: RecipeFile) -> None:
    """Raise `UsageError` if no profile can be added to this recipe."""
    if file.path.is_relative_to(recipe_paths.SHIPPED / "recipes"):
        raise UsageError(
            f"The shipped recipe {file.name} is read-only.",
            f"Write a recipe of your own with `extends: {file.name}`.",
            id="profile-for-shipped-recipe",
        )
    if not all(os.access(path, os.W_OK) for path in (file.path, file.path.resolve().parent)):
        raise UsageError(
            f"Can't write {file.path}.", "Make it and its folder writable.", id="recipe-file-not-writable"
        )


def add_tuned_profile(file: RecipeFile, origin: str, profile: Profile, models: Mapping[str, Model]) -> str:
    """Add a profile that was tuned from the profile `origin`, and the models that it needs. Return its name.

    No profile is replaced. If an equal tuned profile is there already, nothing is written.
    """
    # The file may have been edited since it was loaded.
    file = loading.load_recipe(file.path)
    settings = list(_spell_settings(file, origin, profile.flags))
    loaded_flags = ServerFlags(tuple(setting.loaded for setting in settings))
    written_flags = ServerFlags(tuple(setting.written for setting in settings))

    loaded_profile = profile.model_copy(update={"args": loaded_flags.args, "env": loaded_flags.env})
    name = f"{origin}-tuned"
    for number in itertools.count(2):
        if name not in file.recipe.profiles:
            break
        if file.recipe.profiles[name] == loaded_profile:
            return name
        name = f"{origin}-tuned-{number}"

    written_profile = profile.model_copy(update={"env": written_flags.env})
    entry = written_profile.model_dump(mode="json", exclude_defaults=True)
    if written_flags.args:
        entry["args"] = shlex.join(written_flags.args)
    changes: dict[str | tuple[str, ...], rewriting.NewValue] = {}
    for model_name, model in models.items():
        changes["models", model_name] = model.model_dump(mode="json", exclude_defaults=True)
    changes["profiles", name] = entry
    journal.write_files({file.path.resolve(): rewriting.rewrite_keys(file.path, changes)})
    return name


def find_origin_name(tuned_name: str) -> str | None:
    """Return the profile that `add_tuned_profile` would have made one of this name from, or None for any other name."""
    match = re.fullmatch(r"(.+)-tuned(-[0-9]+)?", tuned_name)
    return match[1] if match else None


def _spell_settings(file: RecipeFile, origin: str, flags: ServerFlags) -> Iterator[_SpelledSetting]:
    """Yield each setting with its form for the file, in which a ${VARIABLE} or a relative path stays one."""
    spellings: dict[ServerSetting, ServerSetting] = {}
    for path in (*reversed(file.extended), file.path):
        for written in _read_written_settings(path, origin):
            expanded = written.with_values(
                lambda value: recipe_paths.expand_variables(value, str(file.path), keep_unset=True)
            )
            unmasked = ServerFlags((expanded,))
            masked = ServerFlags.parse(unmasked.args, unmasked.env)
            loaded = masked.with_absolute_paths(path.parent).settings[0]
            # From another file only variables are taken over, since its paths start in another folder.
            if path == file.path or any(value.startswith("${") for value in written.values):
                spellings[loaded] = written
    for setting in flags.settings:
        if setting in spellings or not any(map(vault.is_masked, setting.values)):
            yield _SpelledSetting(setting, spellings.get(setting, setting))
        else:
            events.warn(f"{setting.name} holds a secret from outside {file.path.name}, so it is not written.")


def _read_written_settings(path: Path, profile_name: str) -> list[ServerSetting]:
    """Return the settings that one file gives a profile, exactly as they are written there."""
    profiles = yaml_reader.read_document(path).data.get("profiles") or {}
    entry = profiles.get(profile_name) or {}
    variables = entry.get("env") or {}
    env = {name: value for name, value in variables.items() if value is not None}
    flags = ServerFlags.parse(args_splitting.split_args(entry.get("args") or []), env)
    return [setting.with_values(vault.unmask) for setting in flags.settings]
