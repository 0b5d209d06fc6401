"""The lock file: what a recipe's pin resolved to, and the hash of each patch."""

import os
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import Field, ValidationError

from buildtool.errors import UsageError
from buildtool.privacy.redaction import redact
from buildtool.recipe import recipe_paths, yaml_reader
from buildtool.recipe.loading import RecipeFile
from buildtool.recipe.schema import PIN_SELECTORS, Commit, Pin, RecipeSection, Sha256, Source
from buildtool.state import backups, versioned

LOCK_VERSION = 1


class LockedSource(RecipeSection):
    """A pin as the recipe gives it, and the commit that it resolved to."""

    asked: dict[str, str]  # the recipe's lines; the lock holds only while they stay the same
    commit: Annotated[Commit, Field(min_length=40)]


class LockedPatch(RecipeSection):
    """A patch file, and the hash of its content."""

    name: str
    sha256: Sha256


class RecipeLock(RecipeSection):
    """The content of a lock file."""

    lock: int = LOCK_VERSION
    source: LockedSource
    merge: tuple[LockedSource, ...] = ()
    tree: str | None = None  # after the merges, if there are any
    patches: tuple[LockedPatch, ...] = ()


def lock_path_of(file: RecipeFile) -> Path:
    """Return where a recipe's lock file belongs."""
    return file.path.with_suffix(".lock")


def record_pin(file: RecipeFile, pin: Pin | None = None) -> dict[str, str]:
    """Return a pin, by default the source's, as the lock records it: with no credential or absolute path."""

    def make_portable(location: str) -> str:
        return (
            redact(location) if recipe_paths.is_url(location) else os.path.relpath(location, file.path.parent)
        )

    if pin is None:
        pin = file.recipe.source
    if isinstance(pin, Source) and pin.archive:
        recorded_pin = {"archive": make_portable(pin.archive), "sha256": str(pin.sha256)}
        if pin.subdir:
            recorded_pin["subdir"] = pin.subdir
        return recorded_pin
    recorded_pin = {"repo": make_portable(pin.repo)}
    for selector in PIN_SELECTORS:
        if value := getattr(pin, selector):
            recorded_pin[selector] = str(value)
    return recorded_pin


def read_lock(file: RecipeFile) -> RecipeLock | None:
    """Return a recipe's lock, or None if it has no lock file. A damaged lock file raises `UsageError`."""
    path = lock_path_of(file)
    if not path.exists():
        return None
    hint = "Restore it from version control, or write a new one with `buildtool lock --update`."
    try:
        data = yaml_reader.read_document(path).data
    except UsageError as error:
        raise UsageError(error.message, hint, id=error.id) from error
    # The YAML reader gives every scalar as text.
    readable_format = str(LOCK_VERSION)
    versioned.require_format(data.get("lock", readable_format), readable_format, str(path), UsageError)
    try:
        return RecipeLock.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise UsageError(f"{path} is damaged: {field}: {problem['msg']}.", hint, id="lock-damaged") from error


def render_lock(lock: RecipeLock) -> bytes:
    """Return the content of a lock file."""
    non_empty_keys = {key: value for key, value in lock.model_dump(mode="json").items() if value}
    body = yaml.safe_dump(non_empty_keys, sort_keys=False)
    return f"# Written by `buildtool lock`. Keep it with the recipe.\n{body}".encode()


def write_lock(file: RecipeFile, lock: RecipeLock) -> None:
    """Write a recipe's lock file."""
    path = lock_path_of(file)
    try:
        backups.write_generated_file(path, render_lock(lock))
    except OSError as error:
        raise UsageError(
            f"Can't write {path}: {error.strerror}.",
            "Lock a recipe of your own that extends this one.",
            id="lock-not-writable",
        ) from error
