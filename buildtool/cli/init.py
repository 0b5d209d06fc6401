import json
from pathlib import Path

import click

from buildtool import gpu
from buildtool.cli import options, templating
from buildtool.cli.output import Output
from buildtool.errors import UsageError
from buildtool.recipe import jsonschema, load, paths


@click.command("init")
@click.argument("folder", metavar="[DIR]", type=options.FILE, default=".")
@click.pass_obj
def command(output: Output, folder: Path) -> None:
    """Start a project: a recipe on the default pin, and a folder for your patches."""
    recipe = folder / paths.LOCAL_RECIPE
    if recipe.exists():
        raise UsageError(f"{recipe} already exists, and is left as it is.", "Name another folder.")
    source = load.load(paths.SHIPPED / "recipes/upstream.yaml").recipe.source
    files = {
        recipe: templating.render(
            "recipe.yaml", source=source, sms=sorted({card.sm for card in gpu.cards()})
        ),
        folder / "patches/README.md": templating.render("patches-readme.md"),
        folder / jsonschema.FILE_NAME: json.dumps(jsonschema.generate(), indent=2) + "\n",
        folder / ".gitignore": "/artifacts/\n/*.edit/\n",
        folder / ".gitattributes": "*.patch -text\n",
    }
    written = [path for path in files if not path.exists()]
    try:
        for path in written:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(files[path])
    except OSError as error:
        raise UsageError(f"Can't write in {folder}: {error.strerror}.", "Name a writable folder.") from error
    output.say(
        f"Wrote {recipe}. Put your patches in {folder / 'patches'}, then run `buildtool verify {recipe}`."
    )
    output.result({"recipe": str(recipe.resolve()), "files": [str(path.resolve()) for path in written]})
