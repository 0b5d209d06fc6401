"""Adding a profile to a recipe's file, in the words of the one that it grew from."""

import itertools
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from buildtool import events, vault
from buildtool.errors import UsageError
from buildtool.recipe import journal, load, paths, rewrite, words, yamlfile
from buildtool.recipe.load import RecipeFile
from buildtool.recipe.schema import Model, Profile
from buildtool.recipe.serverflags import ServerFlags, Setting


def require_writable(file: RecipeFile) -> None:
    if file.path.is_relative_to(paths.SHIPPED / "recipes"):
        raise UsageError(
            f"The shipped recipe {file.name} is not written to.", f"Write one with `extends: {file.name}`."
        )
    if not all(os.access(path, os.W_OK) for path in (file.path, file.path.resolve().parent)):
        raise UsageError(f"Can't write {file.path}.", "Make it and its folder writable.")


def add(file: RecipeFile, origin: str, profile: Profile, models: Mapping[str, Model]) -> str:
    """Add a profile beside `origin`, and the models that it needs. Return its name. Nothing is replaced."""
    file = load.load(file.path)  # it may have been edited since
    settings = list(_as_written(file, origin, profile.flags))
    kept = ServerFlags(tuple(meant for meant, _ in settings))
    stem = f"{origin}-tuned"
    name = stem
    for number in itertools.count(2):
        if name not in file.recipe.profiles:
            break
        if file.recipe.profiles[name] == profile.model_copy(update={"args": kept.args, "env": kept.env}):
            return name
        name = f"{stem}-{number}"
    written = ServerFlags(tuple(raw for _, raw in settings))
    entry = profile.model_copy(update={"env": written.env}).model_dump(mode="json", exclude_defaults=True)
    if written.args:
        entry["args"] = shlex.join(written.args)
    changes: dict[str | tuple[str, ...], rewrite.Value] = {
        ("models", key): model.model_dump(mode="json", exclude_defaults=True) for key, model in models.items()
    }
    changes["profiles", name] = entry
    journal.write({file.path.resolve(): rewrite.changed(file.path, changes)})
    return name


def _as_written(file: RecipeFile, origin: str, flags: ServerFlags) -> Iterator[tuple[Setting, Setting]]:
    """Yield each setting with its form for the file, in which a ${VARIABLE} or a relative path stays one."""
    spellings: dict[Setting, Setting] = {}
    for path in (*reversed(file.extended), file.path):
        for raw in _raw_settings(path, origin):
            expanded = raw.with_values(lambda value: paths.expand(value, str(file.path), keep_unset=True))
            read = ServerFlags((expanded,))
            meant = ServerFlags.read(read.args, read.env).anchored(path.parent).settings[0]
            if path == file.path or any(value.startswith("${") for value in raw.values):
                spellings[meant] = raw
    for setting in flags.settings:
        if setting in spellings or not any(map(vault.is_sealed, setting.values)):
            yield setting, spellings.get(setting, setting)
        else:
            events.warn(f"{setting.name} holds a secret from outside {file.path.name}, so it is not written.")


def _raw_settings(path: Path, name: str) -> list[Setting]:
    entry = (yamlfile.read(path).data.get("profiles") or {}).get(name) or {}
    env = {key: value for key, value in (entry.get("env") or {}).items() if value is not None}
    flags = ServerFlags.read(words.split(entry.get("args") or []), env)
    return [each.with_values(vault.reveal) for each in flags.settings]
