import shutil
import subprocess
from pathlib import Path

import pytest
from support import write_recipe

from buildtool.recipe import loading, recipe_paths

# Flags, each with a value, that a recipe's own source may know and the default pin doesn't.
EXCEPTIONS = {"ornith-4090": ("-ctr", "-cts")}


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in (recipe_paths.SHIPPED / "recipes").glob("*.yaml"))
)
def test_the_real_server_takes_its_flags(cli, name):
    server = Path(cli("build", "upstream", "--arch", "cpu").exits(0)["builds"][0]["bin_dir"], "llama-server")

    def accepts(args):
        return subprocess.run([server, *args, "--version"], capture_output=True).returncode == 0

    assert accepts([])
    for profile in loading.load_recipe(name).recipe.profiles.values():
        args = list(profile.args)
        for flag in EXCEPTIONS.get(name, ()):
            at = args.index(flag)
            assert not accepts(args[at : at + 2])
            del args[at : at + 2]
        assert accepts(args)


def test_the_shipped_series_rebases_to_an_older_commit_and_back(cli, tmp_path):
    shutil.copytree(recipe_paths.SHIPPED / "patches/fastfork", tmp_path / "patches")
    write_recipe(tmp_path / "recipe.yaml", extends="upstream", patches=["patches"])
    # Upstream rewrote the code around 0002 between these commits; the others need at most a three-way merge.
    (staging,) = tmp_path.glob("patches/0002-*")
    assert f"{staging.name} conflicts" in cli("patch", "rebase", "--onto", "0c1e57098").exits(4).error
    cli("patch", "rebase", "--abort").exits(0)
    staging.unlink()
    start = cli("patch", "check").exits(0)
    older = cli("patch", "rebase", "--onto", "0c1e57098").exits(0)
    assert older["commit"].startswith("0c1e57098")
    assert [patch["status"] for patch in cli("patch", "check")["patches"]] == ["applies"] * len(
        start["patches"]
    )
    assert (
        cli("patch", "rebase", "--onto", start["commit"]).exits(0)["tree"] == start["tree"] != older["tree"]
    )
