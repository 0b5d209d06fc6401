import json
from pathlib import Path

import click

from buildtool import gpu, templating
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
@click.pass_obj
def command(output: Output, folder: Path, arch: tuple[str, ...], workflow: bool) -> None:
    """Start a project: a recipe on the default pin, and a folder for your patches."""
    recipe = folder / paths.LOCAL_RECIPE
    recipes = [path for path in (recipe, *sorted(folder.glob("recipes/*.yaml"))) if path.is_file()]
    taken = folder / _WORKFLOW if workflow else recipe
    if taken.exists():
        raise UsageError(
            f"{taken} already exists, and is left as it is.", "Name another folder, or remove it."
        )
    chosen = [str(each) for each in arches.choose(arch)] if arch or gpu.cards() else []
    files = {} if workflow and recipes else _project(folder, chosen)
    if workflow:
        named = [entry for path in recipes if not arch for entry in load.load(path).recipe.build.arch]
        listed = [str(parsed) for parsed in map(arches.parse, arches.split(named)) if parsed]
        values = {
            "recipes": [str(path.relative_to(folder)) for path in recipes or [recipe]],
            "arches": list(dict.fromkeys(listed or chosen or _COMMON_ARCHES)),
        }
        files[folder / _WORKFLOW] = templating.render("workflow.yml", values)
    written = [path for path in files if not path.exists()]
    try:
        for path in written:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(files[path])
    except OSError as error:
        raise UsageError(f"Can't write in {folder}: {error.strerror}.", "Name a writable folder.") from error
    if recipe in written:
        output.say(
            f"Wrote {recipe}. Put your patches in {folder / 'patches'}, then run `buildtool verify {recipe}`."
        )
    if workflow:
        output.say(f"Wrote {folder / _WORKFLOW}. It needs the repository variable BUILDTOOL_SOURCE.")
    output.result({"recipe": str(recipe.resolve()), "files": [str(path.resolve()) for path in written]})


def _project(folder: Path, chosen: list[str]) -> dict[Path, str]:
    source = load.load(paths.SHIPPED / "recipes/upstream.yaml").recipe.source
    return {
        folder / paths.LOCAL_RECIPE: templating.render("recipe.yaml", {"source": source, "arches": chosen}),
        folder / "patches/README.md": templating.render("patches-readme.md", {}),
        folder / jsonschema.FILE_NAME: json.dumps(jsonschema.generate(), indent=2) + "\n",
        folder / ".gitignore": "/artifacts/\n/*.edit/\n",
        folder / ".gitattributes": "*.patch -text\n",
    }
