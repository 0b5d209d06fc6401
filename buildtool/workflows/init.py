"""`init`: starts a project with a recipe, a folder for patches and, if asked to, a GitHub Actions workflow."""

import json
import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from buildtool.adopt.init_input import AdoptionRequest, read_init_input
from buildtool.adopt.present_server import PresentServer
from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.adopt.shipped_patches import ShippedPatchChoice, choose_shipped_patches
from buildtool.errors import UsageError
from buildtool.formats import templating
from buildtool.privacy import vault
from buildtool.recipe import cuda_arch as arches
from buildtool.recipe import editor_schema, loading, recipe_paths
from buildtool.recipe.loading import RecipeFile
from buildtool.recipe.schema import Recipe
from buildtool.source import patches, pinning
from buildtool.source.gitstore import GitStore
from buildtool.source.patches import Patch
from buildtool.state import store
from buildtool.system import gpu
from buildtool.workflows.steps import runner_files

WORKFLOW_PATH = ".github/workflows/buildtool.yml"
_COMMON_ARCHES = ("86", "89", "120")


@dataclass(frozen=True)
class NewProject:
    """What `init` wrote, and what it learnt of the user's present setup."""

    recipe_path: Path
    written_paths: list[Path]
    # The parts of the input that the recipe could not take, and what it says though the input did not.
    not_carried: list[str]
    assumed: list[str]
    # The server that each profile was made from, by the profile's name.
    present_servers: dict[str, PresentServer]
    # The masked value of each variable that the recipe names in place of a secret that the input spelled out.
    secrets: dict[str, str]
    # This is None unless the shipped patches were asked for.
    shipped_patches: ShippedPatchChoice | None


def init_project(
    folder: Path,
    adoption: AdoptionRequest | None = None,
    *,
    arch_names: Sequence[str] = (),
    with_shipped_patches: bool = False,
    only_needed_kernels: bool = False,
    with_workflow: bool = False,
    runner_label: str | None = None,
    write_files: Callable[[Path, dict[Path, bytes]], list[Path]] | None = None,
) -> NewProject:
    """Write the files of a new project into `folder`, all or none. No file that exists is replaced.

    `adoption` names what the recipe is made from. With `with_shipped_patches`, the source is fetched, and the
    recipe lists those shipped patches that apply to it. If the folder has recipes already and nothing is adopted,
    `with_workflow` writes only the workflow. That runs on the runner with `runner_label`, or else on GitHub's.

    A recipe that exists is refused, unless it is the very one that would be written. So a caller that was
    stopped can simply call this again. A caller with other rules gives `write_files`, in place of `write_new_files`.
    """
    recipe_path = folder / recipe_paths.LOCAL_RECIPE
    possible_recipes = (recipe_path, *sorted(folder.glob("recipes/*.yaml")))
    existing_recipes = [path for path in possible_recipes if path.is_file()]
    is_only_workflow = with_workflow and existing_recipes and not adoption
    if with_workflow:
        _require_absent(folder / WORKFLOW_PATH)
    if not adoption and not is_only_workflow:
        _require_absent(recipe_path)

    default_pin = loading.load_recipe(recipe_paths.SHIPPED / "recipes/upstream.yaml").recipe.source
    if adoption:
        skeleton = read_init_input(adoption, default_pin)
    else:
        skeleton = RecipeSkeleton(source={"repo": default_pin.repo, "commit": str(default_pin.commit)})
    if arch_names or (gpu.list_cards() and not skeleton.arches):
        skeleton.arches = [str(arch) for arch in arches.choose_arches(arch_names)]
    if only_needed_kernels:
        skeleton.build["kernels"] = "models"
    shipped_choice = _add_shipped_patches(recipe_path, skeleton) if with_shipped_patches else None

    contents = {} if is_only_workflow else _render_project(folder, skeleton)
    if with_workflow:
        runner_files.require_usable_runner(folder, existing_recipes, skeleton, runner_label)
        recipe_arches = [] if arch_names else _arches_named_in(existing_recipes)
        workflow_arches = recipe_arches or skeleton.arches or _COMMON_ARCHES
        contents[folder / WORKFLOW_PATH] = _render_workflow(
            folder, existing_recipes, workflow_arches, runner_label
        ).encode()
    written_paths = (write_files or write_new_files)(folder, contents)

    secrets = {}
    for secret, variable in skeleton.secret_variables.items():
        if vault.is_masked(secret):
            secrets[variable] = secret
    present_servers = {
        name: PresentServer.of_launch(profile.launch) for name, profile in skeleton.profiles.items()
    }
    return NewProject(
        recipe_path,
        written_paths,
        skeleton.not_carried,
        skeleton.assumed,
        present_servers,
        secrets,
        shipped_choice,
    )


def _add_shipped_patches(recipe_path: Path, skeleton: RecipeSkeleton) -> ShippedPatchChoice:
    """Fetch the skeleton's source, and add the shipped patches that apply after its own."""
    git = GitStore()
    recipe_file = RecipeFile(recipe_path, Recipe.model_validate({"source": skeleton.source}))
    base = pinning.resolve_base(git, recipe_file, None)
    own_patches = list(patches.read_patches([Path(entry) for entry in skeleton.patches]))
    own_patches += [Patch(Path(name), content) for name, content in skeleton.new_patches.items()]
    choice = choose_shipped_patches(git, base, own_patches)
    skeleton.shipped_patches = choice.entries
    return choice


def write_new_files(folder: Path, contents: dict[Path, bytes]) -> list[Path]:
    """Write the files that don't exist yet, and return their paths."""
    for path, content in contents.items():
        # The user may keep their own version of any other file.
        decides_the_build = path.name == recipe_paths.LOCAL_RECIPE or patches.has_patch_name(path)
        if decides_the_build and not (path.is_file() and path.read_bytes() == content):
            _require_absent(path)
    new_contents = {path: content for path, content in contents.items() if not os.path.lexists(path)}
    try:
        _write_all(new_contents)
    except OSError as error:
        raise UsageError(
            f"Can't write in {folder}: {error.strerror}.",
            "Name a writable folder with free space.",
            id="init-folder-not-writable",
        ) from error
    return list(new_contents)


def _require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise UsageError(
            f"{path} already exists, and is left as it is.",
            "Name another folder, or remove it.",
            id="init-file-exists",
        )


def _render_project(folder: Path, skeleton: RecipeSkeleton) -> dict[Path, bytes]:
    """Return the content of each file of a new project."""
    recipe_text = templating.render_template(
        "recipe.yaml", {"draft": skeleton}, filters={"scalar": _as_yaml_scalar}
    )
    texts = {
        folder / recipe_paths.LOCAL_RECIPE: recipe_text,
        folder / "patches/README.md": templating.render_template("patches-readme.md", {}),
        folder / editor_schema.FILE_NAME: json.dumps(editor_schema.generate_json_schema(), indent=2) + "\n",
        folder / ".gitignore": "/artifacts/\n/*.edit/\n",
        folder / ".gitattributes": "*.patch -text\n",
    }
    contents = {path: text.encode() for path, text in texts.items()}
    return contents | {folder / "patches" / name: content for name, content in skeleton.new_patches.items()}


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


def _render_workflow(
    folder: Path, existing_recipes: list[Path], arch_names: Sequence[str], runner_label: str | None
) -> str:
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
        "runner": runner_label,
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


def _write_all(contents: dict[Path, bytes]) -> None:
    """Write every file under a temporary name, and only then rename them, the first file last.

    A full disk thus leaves no file behind that would block the next run.
    """
    with ExitStack() as pending_renames:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = pending_renames.enter_context(store.atomic_write(path))
            temporary_path.write_bytes(content)
