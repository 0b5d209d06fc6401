import json
import math
import os
from contextlib import ExitStack, suppress
from pathlib import Path

import click
import yaml

from buildtool import gpu, store, templating
from buildtool.adopt.draft import Draft
from buildtool.adopt.read import read
from buildtool.cli import options
from buildtool.cli.output import Output
from buildtool.errors import UsageError
from buildtool.recipe import arch as arches
from buildtool.recipe import jsonschema, load, paths

_WORKFLOW = ".github/workflows/buildtool.yml"
_COMMON_ARCHES = ("86", "89", "120")


@click.command("init")
@click.argument("folder", metavar="[DIR]", type=options.FILE, default=".")
@options.arch
@click.option("--workflow", is_flag=True, help="Also, or in a project only, write a GitHub Actions workflow.")
@click.option(
    "--from", "start", metavar="FILE|URL|-", help="A command line, a script, a llama-swap file or a PR."
)
@click.option("--branches", metavar="N,N|none", help="The branches that the script of --from takes.")
@click.pass_obj
def command(
    output: Output,
    folder: Path,
    arch: tuple[str, ...],
    workflow: bool,
    start: str | None,
    branches: str | None,
) -> None:
    """Start a project: a recipe on the default pin, and a folder for your patches."""
    recipe = folder / paths.LOCAL_RECIPE
    recipes = [path for path in (recipe, *sorted(folder.glob("recipes/*.yaml"))) if path.is_file()]
    for taken, is_due in ((folder / _WORKFLOW, workflow), (recipe, start or not workflow)):
        if is_due and os.path.lexists(taken):
            raise UsageError(
                f"{taken} already exists, and is left as it is.", "Name another folder, or remove it."
            )
    if branches and not start:
        raise click.UsageError("--branches needs --from.")
    draft = read(start, _branch_numbers(branches) if branches else None) if start else Draft()
    if arch or (gpu.cards() and not draft.arches):
        draft.arches = [str(each) for each in arches.choose(arch)]
    files = {} if workflow and recipes and not start else _project(folder, draft)
    if workflow:
        named = [entry for path in recipes if not arch for entry in load.load(path).recipe.build.arch]
        listed = [str(parsed) for parsed in map(arches.parse, arches.split(named)) if parsed]
        for path in recipes:
            if "${{" in path.name:
                raise UsageError(f"GitHub would read the name of {path} as an expression.", "Rename it.")
        followed = _followed(recipes) if recipes else [recipe]
        values = {
            "recipes": [str(path.relative_to(folder)) for path in recipes or [recipe]],
            "followed": [str(path.relative_to(folder)) for path in followed],
            "arches": list(dict.fromkeys(listed or draft.arches or _COMMON_ARCHES)),
        }
        files[folder / _WORKFLOW] = templating.render("workflow.yml", values)
    written = [path for path in files if not os.path.lexists(path)]
    try:
        _write_all({path: files[path] for path in written})
    except OSError as error:
        raise UsageError(
            f"Can't write in {folder}: {error.strerror}.", "Name a writable folder with free space."
        ) from error
    if recipe in written:
        output.say(
            f"Wrote {recipe}. Put your patches in {folder / 'patches'}, then run `buildtool verify {recipe}`."
        )
    if workflow:
        output.say(f"Wrote {folder / _WORKFLOW}. It needs the repository variable BUILDTOOL_SOURCE.")
        output.say("To propose new pins, it needs the repository to let Actions create pull requests.")
    for what in draft.not_carried:
        output.say(f"Not carried over: {what.rstrip('.')}.")
    paths_written = [str(path.resolve()) for path in written]
    output.result({"recipe": str(recipe.resolve()), "files": paths_written, "not_carried": draft.not_carried})


def _branch_numbers(answer: str) -> list[int]:
    words = [] if answer == "none" else answer.replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise click.BadParameter("give numbers with commas between, or none", param_hint="--branches")
    return [int(word) for word in words]


def _write_all(files: dict[Path, str]) -> None:
    """Write every file under a temporary name, and only then rename them, the first one last.

    A full disk thus leaves no file behind that would block the next run.
    """
    with ExitStack() as unfinished:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished.enter_context(store.replacing(path)).write_text(content, encoding="utf-8")


def _followed(recipes: list[Path]) -> list[Path]:
    """Return the recipes that have a pin to move. One that inherits its source from another moves with that."""
    files = {}
    for path in recipes:
        with suppress(UsageError):  # it may need a variable that only the runner has
            files[path] = load.load(path)
    sources = {file.path: file.recipe.source for file in files.values()}
    followed = list(recipes)
    for path, file in files.items():
        if file.recipe.source.archive or file.recipe.source in map(sources.get, file.extended):
            followed.remove(path)
    return followed


def _scalar(value: str) -> str:
    """Return text as YAML on one line, in quotes only if it needs them."""
    plain = yaml.safe_dump(value, width=math.inf, allow_unicode=True).removesuffix("\n...\n")
    return value if plain == value else json.dumps(value, ensure_ascii=False)


def _project(folder: Path, draft: Draft) -> dict[Path, str]:
    pin = load.load(paths.SHIPPED / "recipes/upstream.yaml").recipe.source
    draft.source = {"repo": pin.repo} | (draft.source or {"commit": str(pin.commit)})
    recipe = templating.render("recipe.yaml", {"draft": draft}, filters={"scalar": _scalar})
    return {
        folder / paths.LOCAL_RECIPE: recipe,
        folder / "patches/README.md": templating.render("patches-readme.md", {}),
        folder / jsonschema.FILE_NAME: json.dumps(jsonschema.generate(), indent=2) + "\n",
        folder / ".gitignore": "/artifacts/\n/*.edit/\n",
        folder / ".gitattributes": "*.patch -text\n",
    }
