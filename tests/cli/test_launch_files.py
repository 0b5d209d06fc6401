"""Launch files in the shapes that public ones have, each with the exact recipe or the error that it must give.

A case is a folder of launch_files/. In its expected.yaml, HERE stands for that folder, and a missing `source` or
`build` for the default pin with a chat page. `mentions` are words that the user must be told. `after` credits the
GitHub repository and the file whose shape a case has. The case itself is typed anew, with other names and values.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import yaml

from buildtool.adopt.launch_files import detect_format, open_launch_file
from buildtool.models import hub
from buildtool.recipe import loading

pytestmark = pytest.mark.usefixtures("no_gpu")
CASES = Path(__file__).parent / "launch_files"
HUB_FILES = {
    "acme/Sprout-GGUF": [
        "README.md",
        "Q8_0/Sprout-Q8_0-00002-of-00002.gguf",
        "Q8_0/Sprout-Q8_0-00001-of-00002.gguf",
        "Sprout-Q4_K_M.gguf",
        "Sprout-Q5_K_M.gguf",
    ]
}


def as_expected(recipe_path):
    """A written recipe without what every recipe has, and with each profile's args on one line."""
    recipe = yaml.load(recipe_path.read_text(), yaml.BaseLoader)
    assert (recipe.pop("schema"), recipe.pop("patches")) == ("1", ["patches"])
    assert recipe["build"].pop("cuda_graphs") == "true"
    for profile in recipe["profiles"].values():
        if "args" in profile:
            profile["args"] = " ".join(profile["args"])
    return recipe


@pytest.mark.parametrize("saved_on_windows", [False, True])
@pytest.mark.parametrize("case", sorted(path.name for path in CASES.iterdir()))
def test_a_launch_file_gives_its_recipe_or_names_the_cause(
    cli, monkeypatch, tmp_path, case, saved_on_windows
):
    monkeypatch.setattr(hub, "list_files", HUB_FILES.get)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "no-cache"))
    monkeypatch.delenv("LLAMA_API_KEY", raising=False)
    folder = shutil.copytree(CASES / case, tmp_path / "case")
    expected = yaml.load((folder / "expected.yaml").read_text().replace("HERE", str(folder)), yaml.BaseLoader)
    for path in filter(Path.is_file, folder.rglob("*")) if saved_on_windows else ():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")

    expected.pop("after", None)
    answer = cli("init", "project", *(f"--from={folder / name}" for name in expected.pop("from")))

    assert "hunter2" not in answer.said + json.dumps(answer.data)
    for words in expected.pop("mentions", []):
        assert words in answer.said
    if "error" in expected:
        assert answer.exits(2).error_id == expected["error"]
        assert not Path("project").exists()
        return
    default_pin = loading.load_recipe("upstream").recipe.source
    defaults = {
        "source": {"repo": default_pin.repo, "commit": default_pin.commit},
        "build": {"web_ui": "true"},
    }
    assert as_expected(Path(answer.exits(0)["recipe"])) == defaults | expected
    for variable in re.findall(r"\$\{(\w+)\}", Path(answer["recipe"]).read_text()):
        monkeypatch.setenv(variable, os.environ.get(variable, "1"))
    for profile in loading.load_recipe("project").recipe.profiles.values():
        profile.flags.validate()


def test_twenty_cases_of_five_formats_are_after_public_files():
    formats = []
    for folder in CASES.iterdir():
        expected = yaml.safe_load((folder / "expected.yaml").read_text())
        if "after" in expected:
            formats.append(detect_format(open_launch_file(folder / expected["from"][0])))
    assert len(formats) >= 20 and len(set(formats)) >= 5
