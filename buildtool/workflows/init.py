"""`init`: starts a project with a recipe, a folder for patches and, if asked to, a GitHub Actions workflow."""

import json
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from buildtool.adopt.init_input import read_init_input
from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.errors import UsageError
from buildtool.formats import templating
from buildtool.recipe import cuda_arch as arches
from buildtool.recipe import editor_schema, loading, recipe_paths
from buildtool.state import store
from buildtool.system import gpu

WORKFLOW_PATH = ".github/workflows/buildtool.yml"
_COMMON_ARCHES = ("86", "89", "120")


@dataclass(frozen=True)
class NewProject:
    """What `init` wrote."""

    recipe_path: Path
    written_paths: list[Path]
    # The parts of the --from script that the recipe could not take, each in a few words.
    not_carried: list[str]


def init_project(
    folder: Path,
    arch_names: Sequence[str],
    *,
    with_workflow: bool,
    adopt_from: str | None,
    branch_numbers: list[int] | None,
) -> NewProject:
    """Write the files of a new project into `folder`. No file that exists is replaced.

    `adopt_from` is a command line, a script, a llama-swap file or a pull request to make the recipe from, and
    `branch_numbers` are the branches that such a script takes. If the folder has recipes already and nothing is
    adopted, `with_workflow` writes only the workflow.
    """
    recipe_path = folder / recipe_paths.LOCAL_RECIPE
    possible_recipes = (recipe_path, *sorted(folder.glob("recipes/*.yaml")))
    existing_recipes = [path for path in possible_recipes if path.is_file()]
    if with_workflow:
        _require_absent(folder / WORKFLOW_PATH)
    if adopt_from or not with_workflow:
        _require_absent(recipe_path)

    skeleton = read_init_input(adopt_from, branch_numbers) if adopt_from else RecipeSkeleton()
    if arch_names or (gpu.list_cards() and not skeleton.arches):
        skeleton.arches = [str(arch) for arch in arches.choose_arches(arch_names)]

    is_only_workflow = with_workflow and existing_recipes and not adopt_from
    contents = {} if is_only_workflow else _render_project(folder, skeleton)
    if with_workflow:
        recipe_arches = [] if arch_names else _arches_named_in(existing_recipes)
        workflow_arches = recipe_arches or skeleton.arches or _COMMON_ARCHES
        contents[folder / WORKFLOW_PATH] = _render_workflow(folder, existing_recipes, workflow_arches)

    new_contents = {path: content for path, content in contents.items() if not os.path.lexists(path)}
    try:
        _write_all(new_contents)
    except OSError as error:
        raise UsageError(
            f"Can't write in {folder}: {error.strerror}.",
            "Name a writable folder with free space.",
            id="init-folder-not-writable",
        ) from error
    return NewProject(recipe_path, list(new_contents), skeleton.not_carried)


def _require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise UsageError(
            f"{path} already exists, and is left as it is.",
            "Name another folder, or remove it.",
            id="init-file-exists",
        )


def _render_project(folder: Path, skeleton: RecipeSkeleton) -> dict[Path, str]:
    """Return the content of each file of a new project. A skeleton with no source gets the default pin."""
    default_source = loading.load_recipe(recipe_paths.SHIPPED / "recipes/upstream.yaml").recipe.source
    if not skeleton.source:
        skeleton.source = {"commit": str(default_source.commit)}
    skeleton.source = {"repo": default_source.repo} | skeleton.source
    recipe_text = templating.render_template(
        "recipe.yaml", {"draft": skeleton}, filters={"scalar": _as_yaml_scalar}
    )
    return {
        folder / recipe_paths.LOCAL_RECIPE: recipe_text,
        folder / "patches/README.md": templating.render_template("patches-readme.md", {}),
        folder / editor_schema.FILE_NAME: json.dumps(editor_schema.generate_json_schema(), indent=2) + "\n",
        folder / ".gitignore": "/artifacts/\n/*.edit/\n",
        folder / ".gitattributes": "*.patch -text\n",
    }


def _as_yaml_scalar(value: str) -> str:
    """Return text as YAML on one line, in quotes only if it needs them."""
    dumped = yaml.safe_dump(value, width=math.inf, allow_unicode=True).removesuffix("\n...\n")
    return value if dumped == value else json.dumps(value, ensure_ascii=False)


def _arches_named_in(yaml_paths: Sequence[Path]) -> list[str]:
    """Return the arches that recipes build for. `native` is left out, since it depends on the machine."""
    entries: list[str] = []
    for path in yaml_paths:
        entries += loading.load_recipe(path).recipe.build.arch
    parsed_arches = [arches.parse_arch(name) for name in arches.split_entries(entries)]
    return [str(arch) for arch in parsed_arches if arch]


def _render_workflow(folder: Path, existing_recipes: list[Path], arch_names: Sequence[str]) -> str:
    """Return the GitHub Actions workflow for a folder's recipes, or for the new recipe if it has none."""
    for path in existing_recipes:
        if "${{" in path.name:
            raise UsageError(
                f"GitHub would read the name of {path} as an expression.",
                "Rename it.",
                id="recipe-name-is-github-expression",
            )
    if existing_recipes:
        built_recipes = existing_recipes
        followed_recipes = _recipes_to_follow(existing_recipes)
    else:
        built_recipes = followed_recipes = [folder / recipe_paths.LOCAL_RECIPE]
    variables = {
        "recipes": [str(path.relative_to(folder)) for path in built_recipes],
        "followed": [str(path.relative_to(folder)) for path in followed_recipes],
        "arches": list(dict.fromkeys(arch_names)),
    }
    return templating.render_template("workflow.yml", variables)


def _recipes_to_follow(yaml_paths: list[Path]) -> list[Path]:
    """Return the recipes that have a pin to move. A recipe that inherits its source moves with its parent."""
    recipe_files = {}
    for path in yaml_paths:
        # A recipe may need a variable that only the CI runner has. It is then followed in any case.
        with suppress(UsageError):
            recipe_files[path] = loading.load_recipe(path)
    sources_by_path = {recipe_file.path: recipe_file.recipe.source for recipe_file in recipe_files.values()}

    followed = list(yaml_paths)
    for path, recipe_file in recipe_files.items():
        source = recipe_file.recipe.source
        parent_sources = [sources_by_path.get(parent) for parent in recipe_file.extended]
        if source.archive or source in parent_sources:
            followed.remove(path)
    return followed


def _write_all(contents: dict[Path, str]) -> None:
    """Write every file under a temporary name, and only then rename them, the first file last.

    A full disk thus leaves no file behind that would block the next run.
    """
    with ExitStack() as pending_renames:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = pending_renames.enter_context(store.atomic_write(path))
            temporary_path.write_text(content, encoding="utf-8")
