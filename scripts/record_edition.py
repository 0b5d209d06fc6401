"""Records the shipped recipes and patches as a new edition, so that existing locks keep their trees.

Run it as `./run edition` after changing a shipped patch, or the source or patches of a shipped recipe.
"""

import hashlib
import subprocess
import sys

from buildtool.recipe import editions, loading, recipe_paths
from buildtool.recipe.editions import Edition
from buildtool.state import store
from buildtool.targets.project import Project


def describe_current_edition() -> Edition:
    recipe_files = sorted((recipe_paths.SHIPPED / "recipes").glob("*.yaml"))
    set_folders = sorted(path for path in recipe_paths.shipped_sets_folder().iterdir() if path.is_dir())
    return Edition(
        recipes={path.stem: loading.read_shipped_recipe(path) for path in recipe_files},
        sets={folder.name: editions.hash_current_set(folder.name) for folder in set_folders},
    )


def run_git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=recipe_paths.SHIPPED, capture_output=True).stdout


def read_from_history(path: str, sha256: str) -> bytes:
    """Return the version of a file that has this hash, from the commits that touched it."""
    for commit in run_git("log", "--format=%H", "--", path).decode().split():
        content = run_git("show", f"{commit}:{path}")
        if hashlib.sha256(content).hexdigest() == sha256:
            return content
    sys.exit(
        f"No commit has the version of {path} with the sha256 {sha256}. "
        "If the edition that names it was never committed, delete that edition's file and run this again."
    )


def keep_superseded_patches() -> None:
    """Keep exactly those patches of the editions that no current set has."""
    available = editions.index_patches()
    needed = set()
    for edition in editions.read_editions().values():
        for set_name, hashes in edition.sets.items():
            for name, sha256 in hashes.items():
                destination = editions.superseded_patch_path(sha256)
                if sha256 not in available:
                    content = read_from_history(f"patches/{set_name}/{name}", sha256)
                    destination.parent.mkdir(exist_ok=True)
                    destination.write_bytes(content)
                    available[sha256] = destination
                needed.add(available[sha256])
    for path in editions.editions_folder().glob("superseded/*.patch"):
        if path not in needed:
            path.unlink()


def record_edition() -> int:
    """Record what is on disk unless the newest edition has it, and return that edition's number."""
    editions.editions_folder().mkdir(exist_ok=True)
    keep_superseded_patches()
    recorded = editions.read_editions()
    number = max(recorded, default=0)
    current = describe_current_edition()
    if recorded.get(number) != current:
        number += 1
        (editions.editions_folder() / f"{number}.json").write_text(current.model_dump_json(indent=2) + "\n")
    return number


def update_shipped_locks() -> None:
    for lock_file in sorted((recipe_paths.SHIPPED / "recipes").glob("*.lock")):
        Project(loading.load_recipe(lock_file.with_suffix(".yaml"))).write_lock(update=True)


if __name__ == "__main__":
    try:
        edition_number = record_edition()
        update_shipped_locks()
    finally:
        store.end_command()
    print(f"The newest edition is {edition_number}. Commit editions/ and recipes/ with your change.")
