"""The lock file: what a recipe's pin resolved to, and the hash of each patch."""

import os
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import Field, ValidationError

from buildtool import backups
from buildtool.errors import UsageError
from buildtool.recipe import paths, yamlfile
from buildtool.recipe.load import RecipeFile
from buildtool.recipe.schema import SELECTORS, Commit, Pin, Section, Sha256, Source
from buildtool.text import redact

LOCK_VERSION = 1


class LockedSource(Section):
    asked: dict[str, str]  # the recipe's lines; the lock holds only while they stay the same
    commit: Annotated[Commit, Field(min_length=40)]


class LockedPatch(Section):
    name: str
    sha256: Sha256


class Lock(Section):
    lock: int = LOCK_VERSION
    source: LockedSource
    merge: tuple[LockedSource, ...] = ()
    tree: str | None = None  # after the merges, if there are any
    patches: tuple[LockedPatch, ...] = ()


def path_of(file: RecipeFile) -> Path:
    return file.path.with_suffix(".lock")


def asked(file: RecipeFile, pin: Pin | None = None) -> dict[str, str]:
    """Return a pin, by default the source's, as the lock records it: with no credential or absolute path."""

    def portable(place: str) -> str:
        return redact(place) if paths.is_url(place) else os.path.relpath(place, file.path.parent)

    pin = pin or file.recipe.source
    if isinstance(pin, Source) and pin.archive:
        subdir = {"subdir": pin.subdir} if pin.subdir else {}
        return {"archive": portable(pin.archive), "sha256": str(pin.sha256)} | subdir
    return {"repo": portable(pin.repo)} | {
        name: str(value) for name in SELECTORS if (value := getattr(pin, name))
    }


def read(file: RecipeFile) -> Lock | None:
    path = path_of(file)
    if not path.exists():
        return None
    hint = "Restore it from version control, or write a new one with `buildtool lock --update`."
    try:
        data = yamlfile.read(path).data
    except UsageError as error:
        raise UsageError(error.message, hint) from error
    if data.get("lock", str(LOCK_VERSION)) != str(LOCK_VERSION):
        raise UsageError(
            f"{path} has format {data['lock']}; this release reads {LOCK_VERSION}.", "Upgrade buildtool."
        )
    try:
        return Lock.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise UsageError(f"{path} is damaged: {field}: {problem['msg']}.", hint) from error


def render(lock: Lock) -> bytes:
    keys = {key: value for key, value in lock.model_dump(mode="json").items() if value}
    body = yaml.safe_dump(keys, sort_keys=False)
    return f"# Written by `buildtool lock`. Keep it with the recipe.\n{body}".encode()


def write(file: RecipeFile, lock: Lock) -> None:
    path = path_of(file)
    try:
        backups.write_output(path, render(lock))
    except OSError as error:
        raise UsageError(
            f"Can't write {path}: {error.strerror}.", "Lock a recipe of your own that extends this one."
        ) from error
