"""The first step of `try`: writing the recipe, in a way that can be repeated and that spares the user's edits."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from buildtool.adopt.init_input import AdoptionRequest
from buildtool.errors import UsageError
from buildtool.privacy import vault
from buildtool.recipe import recipe_paths
from buildtool.release.services import deployment_files
from buildtool.release.services.deployment_files import DeploymentFile
from buildtool.source import patches
from buildtool.state import backups, store
from buildtool.targets import project_loading
from buildtool.targets.project import Project
from buildtool.workflows import init
from buildtool.workflows.init import NewProject

_SECRETS_NAME = "recipe.secrets.env"


@dataclass(frozen=True)
class TriedRecipe:
    """The recipe that `try` builds, and what its input said."""

    project: Project
    adopted: NewProject
    # Whether the folder's recipe was kept although the input gives another, as it does after an edit.
    is_kept: bool
    # A shell script that exports the secrets which the input spelled out, if it had any.
    secrets_file: Path | None


def prepare_recipe(
    folder: Path, adoption: AdoptionRequest, arch_names: Sequence[str], jobs: int | None
) -> TriedRecipe:
    """Write the recipe for a user's input into a folder, and open it.

    What an earlier `try` wrote for the same input files is brought up to date, unless it was edited. Any other recipe
    is used as it is if it has the input's profiles, and is otherwise refused with `UsageError`.
    """
    writer = _RecipeWriter(adoption.sources)
    adopted = init.init_project(
        folder,
        adoption,
        arch_names=arch_names,
        with_shipped_patches=True,
        only_needed_kernels=True,
        write_files=writer.write_files,
    )
    with exporting_secrets(adopted.secrets):
        project = project_loading.open_project(str(adopted.recipe_path), arch=tuple(arch_names), jobs=jobs)
    if writer.has_kept_recipe and not _is_recipe_of(project, adopted, writer.has_same_sources):
        raise UsageError(
            f"{adopted.recipe_path} is the recipe of another server, and is left as it is.",
            "Name another folder with --dir.",
            id="try-other-recipe",
        )
    return TriedRecipe(project, adopted, writer.has_kept_recipe, _write_secrets(folder, adopted.secrets))


def _is_recipe_of(project: Project, adopted: NewProject, has_same_sources: bool | None) -> bool:
    """Return whether a recipe that was kept is for the servers of the input."""
    if has_same_sources is not None:
        return has_same_sources
    # Nothing is known of how the recipe came about. `init --from` names its profiles as `try` does.
    return bool(adopted.present_servers) and adopted.present_servers.keys() <= project.recipe.profiles.keys()


class _RecipeWriter:
    """Writes a project's files in place of `init`, and remembers in the state folder what it wrote."""

    def __init__(self, sources: Sequence[str]) -> None:
        # A command line among the sources may hold a key, so only digests are stored.
        self._source_digests = [
            store.digest_json(os.path.realpath(source) if os.path.exists(source) else source)
            for source in sources
        ]
        self.has_kept_recipe = False
        # Whether an earlier `try` made the folder's recipe from one of these sources, or None if none made it.
        self.has_same_sources: bool | None = None

    def write_files(self, folder: Path, contents: dict[Path, bytes]) -> list[Path]:
        """Write the files unless the folder has a recipe to keep, and return the paths that were written."""
        recipe_path = folder / recipe_paths.LOCAL_RECIPE
        memo_key = ("try", os.path.realpath(recipe_path))
        earlier = store.read_memo(*memo_key) if recipe_path.is_file() else None
        if earlier:
            self.has_same_sources = not set(earlier["sources"]).isdisjoint(self._source_digests)

        build_files = {
            str(path.relative_to(folder)): content
            for path, content in contents.items()
            if path == recipe_path or patches.has_patch_name(path)
        }
        digests = {name: _digest(content) for name, content in build_files.items()}
        if recipe_path.is_file() and not _are_on_disk(folder, digests):
            if not (earlier and self.has_same_sources and _are_on_disk(folder, earlier["files"])):
                self.has_kept_recipe = True
                return []
            outdated_paths = [folder / name for name in earlier["files"]]
            backups.back_up(outdated_paths)
            for path in outdated_paths:
                path.unlink()

        written_paths = init.write_new_files(folder, contents)
        store.write_memo({"sources": self._source_digests, "files": digests}, *memo_key)
        return written_paths


def _digest(content: bytes) -> str:
    return store.digest_json(content.hex())


def _are_on_disk(folder: Path, digests_by_name: Mapping[str, str]) -> bool:
    """Return whether each of these files of a folder has the content with its digest."""
    return all(
        (folder / name).is_file() and _digest((folder / name).read_bytes()) == digest
        for name, digest in digests_by_name.items()
    )


def _write_secrets(folder: Path, secrets: Mapping[str, str]) -> Path | None:
    """Write the variables that the recipe names in place of secrets into a private file that git ignores."""
    if not secrets:
        return None
    lines = [f"export {name}={shlex.quote(vault.unmask(value))}\n" for name, value in secrets.items()]
    path = folder / _SECRETS_NAME
    deployment_files.write_files({path: DeploymentFile("".join(lines), holds_secret=True)}, force=True)
    return path


@contextmanager
def exporting_secrets(secrets: Mapping[str, str]) -> Iterator[None]:
    """Set the variables of the secrets for the block alone, so that no compiler and no npm script sees them."""
    earlier_values = {name: os.environ[name] for name in secrets if name in os.environ}
    os.environ.update(vault.unmask_env(secrets))
    try:
        yield
    finally:
        for name in secrets:
            del os.environ[name]
        os.environ.update(earlier_values)
