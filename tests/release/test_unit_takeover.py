"""What a service keeps of a unit that had the server's flags in itself."""

from pathlib import Path

import pytest

from buildtool.cli.options import BuildOptions
from buildtool.recipe.serverflags import ServerFlags
from buildtool.targets.served_profiles import ProfileChoice
from buildtool.workflows.steps import unit_takeover

OLD_FLAGS = ServerFlags.parse(["--port", "9000", "--alias", "big"], {"LLAMA_API_KEY": "hunter2"})


@pytest.mark.parametrize(
    ("recipe_args", "command_line", "no_key", "kept"),
    [
        (None, "", False, "--api-key --port --alias"),
        (None, "", True, "--port --alias"),
        (None, "--api-key-file keys", False, "--port --alias --api-key-file"),
        ("--api-key hunter2 --port 8080", "", False, "--port --alias"),
        ("--api-key other --port 9000", "", False, "--api-key --alias"),
    ],
)
def test_the_machines_settings_stay_unless_something_else_gives_them(
    recipe, recipe_args, command_line, no_key, kept
):
    project = None
    if recipe_args:
        path = recipe(
            models={"m": {"fixture": "draft"}}, profiles={"chat": {"target": "m", "args": recipe_args}}
        )
        project = BuildOptions(str(path)).to_project()
    replaced = unit_takeover.ReplacedUnit("chat", OLD_FLAGS, [Path("models")])
    typed = ProfileChoice(None, None, project, ServerFlags.parse(command_line.split()))
    choice = unit_takeover.keep_settings(replaced, typed, no_key=no_key)
    assert choice.name == "chat"
    assert [setting.option.name for setting in choice.overrides.settings] == kept.split()
