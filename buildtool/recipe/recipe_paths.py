"""Finding the files that a recipe or the command line names."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import buildtool
from buildtool.errors import UsageError
from buildtool.privacy.redaction import redact

_PACKAGE = Path(buildtool.__file__).resolve().parent
# A wheel holds recipes/, patches/ and editions/ inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
DEFAULT_RECIPE = "fastfork"
LOCAL_RECIPE = "recipe.yaml"
# Matches each part of a flag's value such as a.gguf:0.5,b.gguf:1.
VALUE_PART = r"[^,:]+"


def expand_variables(value: str, where: str, *, keep_unset: bool = False) -> str:
    """Return a value with each `${VAR}` and a leading `~` replaced.

    A variable that is not set is an error that starts with `where`, unless `keep_unset` is given.
    """

    def look_up_variable(match: re.Match[str]) -> str:
        name = match[1]
        if name in os.environ:
            return os.environ[name]
        if keep_unset:
            return match[0]
        raise UsageError(
            f"{where}: ${{{name}}} is not set.",
            f"Export {name}, or write its value in its place.",
            id="variable-not-set",
        )

    return os.path.expanduser(re.sub(r"\$\{(\w+)\}", look_up_variable, value))


def is_inside_package(path: Path) -> bool:
    """Return whether a path lies inside buildtool's own Python package."""
    return path.is_relative_to(_PACKAGE)


def shipped_sets_folder() -> Path:
    """Return the folder of the patch sets that come with buildtool."""
    return SHIPPED / "patches"


def shipped_name(entry: Path) -> str | None:
    """Return SET or SET/FILE for an entry of `patches` that lies among the shipped sets, and else None."""
    return (
        str(entry.relative_to(shipped_sets_folder())) if entry.is_relative_to(shipped_sets_folder()) else None
    )


def is_shipped_recipe(path: Path) -> bool:
    """Return whether a recipe is one that comes with buildtool."""
    return path.parent == SHIPPED / "recipes"


def is_url(remote: str) -> bool:
    """Return whether git would take this as a URL or as HOST:PATH, and not as a local path."""
    return bool(re.match(r"[\w+.-]+://|[^/]+:", remote))


def has_local_recipe(folder: Path) -> bool:
    """Return whether a folder has a recipe.yaml. A near miss such as recipe.yml raises `UsageError` instead."""
    if (folder / LOCAL_RECIPE).is_file():
        return True
    for path in sorted(folder.glob("[Rr]*")):
        if re.fullmatch(r"recipe\.ya?ml(\.txt)?", path.name, re.IGNORECASE):
            raise UsageError(
                f"No recipe was named, and {path} is not a file named {LOCAL_RECIPE}.",
                f"Rename it, or name the recipe that you mean: {path.name}, or {DEFAULT_RECIPE} for the default.",
                id="recipe-misnamed",
            )
    return False


def find_recipe(name: str | None, base: Path) -> Path:
    """Return the file of a recipe that is named by its path from `base`, its folder, or its shipped name."""
    if name is None:
        name = LOCAL_RECIPE if has_local_recipe(base) else DEFAULT_RECIPE
    for candidate in (base / name, base / name / LOCAL_RECIPE, SHIPPED / "recipes" / f"{name}.yaml"):
        if os.path.isfile(candidate):
            return candidate.resolve()
    shipped_names = ", ".join(sorted(path.stem for path in (SHIPPED / "recipes").glob("*.yaml")))
    if os.path.isdir(base / name):
        reason = f"the folder {base / name} has no {LOCAL_RECIPE}"
    elif os.path.exists(base / name):
        reason = f"{base / name} is not a regular file"
    else:
        reason = f"{base / name} doesn't exist"
    raise UsageError(
        f"No recipe '{name}': {reason}.",
        f"Give a recipe's path, or a shipped name: {shipped_names}.",
        id="recipe-not-found",
    )


def find_patches(name: str, base: Path) -> Path:
    """Return the path of a patch or a folder of patches, named from `base` or as a shipped SET or SET/FILE."""
    if "://" in name:
        raise UsageError(
            f"`patches` takes files and folders, not the URL {redact(name)}.",
            "For a pull request use source.merge, as in `merge: [{pr: 123}]`. Download any other patch.",
            id="patch-is-url",
        )
    shipped = shipped_sets_folder() / name
    looks_like_shipped_name = re.fullmatch(r"\w+(/\w[^/]*)?", name)
    if looks_like_shipped_name and not os.path.exists(base / name) and os.path.exists(shipped):
        return shipped
    return Path(os.path.realpath(base / name))


def find_named_files(values: Iterable[str]) -> list[Path]:
    """Return the existing files that arguments or options name by absolute path, alone or in a list."""
    candidates = []
    for value in values:
        candidates.append(value)
        candidates += re.findall(VALUE_PART, value)
        candidates += re.findall(r"/[^\s,:;\"']+", value)
    return [Path(name) for name in dict.fromkeys(candidates) if name.startswith("/") and os.path.isfile(name)]
