"""Record what a release promises and the files that it writes.

    PYTHONPATH=COPY_OF_THE_RELEASE:tests python -m interface.record tests/interface/released/COMMIT

It needs docker-registry, skopeo, umoci, bubblewrap and systemd.
"""

import json
import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import registries
import requests
from interface import tour
from support import MINI, Repo

LOCKED_RECIPE = """\
schema: 1
source: {repo: ./notes, branch: main, merge: [{pr: 1}]}
patches: [one.patch]
"""


def record_main_tour(step, folder):
    stored = tour.main_tour(step, folder)
    stored["recipe.yaml"] = folder / "project/recipe.yaml"
    return {name: path.read_text() for name, path in stored.items()}


def record_registry_tour(step, folder):
    with registries.registry(folder) as registry:
        base_image = registries.Base(folder).push(f"{registry.host}/base:latest")
        tour.registry_tour(step, folder, f"oci://{registry.host}/builds", base_image)
        artifact = registries.inspect(f"{registry.host}/builds:base.json", "--raw")
        url = f"http://{registry.host}/v2/builds/blobs/{artifact['layers'][0]['digest']}"
        content = requests.get(url).text.replace(registry.host, "registry.example")
    return {"base.json": content, "base.oci.json": json.dumps(artifact, indent=2) + "\n"}


def record_service_tour(step, folder):
    tour.service_tour(step, folder)
    return {"update.json": (folder / "opt/update.json").read_text()}


def record_lock(step, folder):
    tour.notes_repo(folder)
    (folder / "notes.yaml").write_text(LOCKED_RECIPE)
    step.run("lock", "notes.yaml")
    return {name: (folder / name).read_text() for name in ("notes.yaml", "notes.lock")}


def record_difference(step, folder):
    repo = Repo(folder / "mini", MINI)
    recipe = tour.mini_recipe(folder, repo, "switched", tour.FLIP_BY_SWITCH, **tour.ONE_SMALL_PROFILE)
    step.run("verify", recipe, "--quick", "--variant", "SWITCH=1", "--no-blame")
    (difference,) = folder.glob("home/evidence/*/difference-*.json")
    return {difference.name: difference.read_text()}


def record_in_new_folder(recorder):
    """Return the answers and the files of one recorder, with `/recorded` in place of the folder that it ran in."""
    step = tour.Steps(tour.call)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["BUILDTOOL_HOME"] = f"{folder}/home"
        os.environ["XDG_CONFIG_HOME"] = f"{folder}/config"
        files = recorder(step, Path(folder))
    answers = {title: {"exit": code, "keys": tour.keys(data)} for title, (code, data) in step.answers.items()}
    return answers, {name: text.replace(folder, "/recorded") for name, text in files.items()}


def compact_json(value):
    return json.dumps(value, separators=(",", ":")).replace("],", "],\n") + "\n"


def record(destination):
    recorders = {
        "answers.json": record_main_tour,
        "answers-registry.json": record_registry_tour,
        "answers-service.json": record_service_tour,
    }
    files = {"commands.json": compact_json(tour.commands())}
    for name, recorder in recorders.items():
        answers, stored = record_in_new_folder(recorder)
        files |= stored | {name: compact_json(answers)}
    for recorder in (record_lock, record_difference):
        _, stored = record_in_new_folder(recorder)
        files |= stored
    destination.mkdir(exist_ok=True)
    for name, text in files.items():
        (destination / name).write_text(text)


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
