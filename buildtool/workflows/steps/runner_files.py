"""The step of `init --workflow` that makes sure that the runner will have the files that the profiles read."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.errors import UsageError
from buildtool.recipe import args_splitting, loading
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server.flags import ACCESS_AND_LOGGING_OVERRIDES, apply_overrides

# GitHub refuses a push with a larger file.
_LARGEST_COMMITTED_BYTES = 100 * 2**20


def require_usable_runner(
    folder: Path, recipe_paths: Sequence[Path], skeleton: RecipeSkeleton, runner_label: str | None
) -> None:
    """Raise `UsageError` if the workflow would run on a hosted runner, which lacks a file that a profile reads.

    The recipes are those at `recipe_paths`, and the new one that `skeleton` describes.
    """
    if runner_label is not None:
        if not re.fullmatch(r"\w[\w.-]{0,255}", runner_label, re.ASCII):
            raise UsageError(
                f"--runner {runner_label[:200]!r} is not a runner's label.",
                "Give one label of letters, digits and . _ -, such as self-hosted.",
                id="runner-label-invalid",
            )
        return
    needed_files = [*_iter_files_of_recipes(recipe_paths), *_iter_files_of_skeleton(skeleton)]
    local_files = [str(path) for path in needed_files if not _can_be_committed(path, folder)]
    if local_files:
        raise UsageError(
            f"GitHub's runners won't have {', '.join(dict.fromkeys(local_files))}, so every run would fail.",
            "Name a runner of your own that has them with --runner LABEL. Or give each model by `hf` or `url`, "
            "and move other files into the project.",
            id="workflow-needs-local-files",
        )


def _iter_files_of_recipes(recipe_paths: Sequence[Path]) -> Iterator[Path]:
    for recipe_path in recipe_paths:
        # A recipe may need a variable that only the runner has.
        with suppress(UsageError):
            recipe = loading.load_recipe(recipe_path).recipe
            for profile in recipe.profiles.values():
                models = [recipe.models[name] for name in profile.model_names.values()]
                yield from (model.path for model in models if model.path)
                yield from _iter_files_of_flags(profile.flags)
            if recipe.verify.reference.binary:
                yield Path(recipe.verify.reference.binary)


def _iter_files_of_skeleton(skeleton: RecipeSkeleton) -> Iterator[Path]:
    for model in skeleton.models.values():
        if "path" in model:
            yield Path(model["path"])
    for profile in skeleton.profiles.values():
        args = args_splitting.split_args("\n".join(profile.lines))
        yield from _iter_files_of_flags(ServerFlags.parse(args, profile.env))


def _iter_files_of_flags(flags: ServerFlags) -> Iterator[Path]:
    """Yield the files that a check reads. It has no use for those of access and logging."""
    for named_path in apply_overrides(flags, ACCESS_AND_LOGGING_OVERRIDES).named_paths:
        if not named_path.is_written:
            yield named_path.path


def _can_be_committed(path: Path, folder: Path) -> bool:
    """Return whether a file lies in the project's folder, and is small enough for its repository."""
    real_path = (folder / os.path.expanduser(path)).resolve()
    if not (real_path.is_relative_to(folder.resolve()) and real_path.exists()):
        return False
    return real_path.stat().st_size <= _LARGEST_COMMITTED_BYTES
