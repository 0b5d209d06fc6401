"""The nightly workflow's scripts, run by bash with real git. Only `gh` and the actions are stood in for."""

import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import yaml
from support import Repo, run, write_recipe

BRANCH = "buildtool/follow-main"
# It knows one pull request, whose body it keeps in a file.
GH = """#!/bin/bash
case "$1 $2" in
  "pr list") if [ -e "$BODY" ]; then echo 1; fi ;;
  "pr create") set -o noclobber; cat "${@: -1}" > "$BODY" ;;
  "pr edit") test -e "$BODY" && cp "${@: -1}" "$BODY" ;;
  *) exit 1 ;;
esac
"""


def jobs_of(cli, folder="."):
    (path,) = cli("init", folder, "--workflow", "--arch", "cpu").exits(0)["files"]
    return yaml.safe_load(Path(path).read_text())["jobs"]


class Night:
    """One run of the workflow. Each job gets a new clone; the artifact `move` stays where it was made."""

    def __init__(self, jobs, origin, folder):
        self.jobs, self.origin, self.folder = jobs, origin, folder
        folder.mkdir()
        for name, text in (
            ("gh", GH),
            ("buildtool", f'#!/bin/sh\nexec "{sys.executable}" -m buildtool "$@"\n'),
        ):
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)

    def job(self, name):
        """Return the exit code of each script, but the one that installs."""
        run("git", "clone", "-q", "--depth=1", self.origin.path.as_uri(), self.folder / name)
        env = os.environ | {
            "PATH": f"{self.folder}:{os.environ['PATH']}",
            "GIT_CONFIG_GLOBAL": os.devnull,
            "RUNNER_TEMP": str(self.folder),
            "GITHUB_OUTPUT": str(self.folder / "output"),
            "GITHUB_STEP_SUMMARY": str(self.folder / "summary"),
            "GITHUB_REF_NAME": "main",
            "BODY": str(self.folder.parent / "body"),
        }
        known = {"ARCH": "cpu", "BRANCH": BRANCH} | ({"RECIPE": "recipe.yaml"} if name == "build" else {})
        codes = []
        for step in self.jobs[name]["steps"]:
            if "run" in step and "pip install" not in step["run"]:
                shell = ["bash", "-e", *(["-o", "pipefail"] if step.get("shell") else []), "-c", step["run"]]
                variables = env | step.get("env", {}) | known
                codes.append(subprocess.run(shell, cwd=self.folder / name, env=variables).returncode)
        return codes

    @property
    def moved(self):
        return (self.folder / "output").exists() and "moved=true" in (self.folder / "output").read_text()


@pytest.mark.compile
def test_nights_propose_the_new_pin_and_spare_the_users_commits(cli, recipe, upstream, tmp_path):
    origin = Repo(tmp_path / "origin")
    origin.commit({"recipe.yaml": recipe().read_text()})
    jobs = jobs_of(cli, origin.path)
    origin.commit({})

    quiet = Night(jobs, origin, tmp_path / "quiet")
    assert (quiet.job("follow"), quiet.moved) == ([0, 0, 0], False)

    tip, first = upstream.idle(), Night(jobs, origin, tmp_path / "first")
    assert (first.job("follow"), first.moved) == ([0, 0, 0], True)
    assert (first.job("build"), first.job("propose")) == ([0, 0], [0])
    (manifest,) = first.folder.glob("build/artifacts/*.manifest.json")
    assert tip in manifest.read_text() and tip in origin.git("show", f"{BRANCH}:recipe.yaml")
    attest = next(step for step in jobs["publish"]["steps"] if "attest@" in step.get("uses", ""))
    assert list((first.folder / "build").glob(attest["with"]["subject-path"]))
    assert origin.git("diff", "--name-only", "main", BRANCH).split() == ["recipe.yaml"]

    tip, second = upstream.idle(), Night(jobs, origin, tmp_path / "second")
    assert (second.job("follow"), second.job("propose")) == ([0, 0, 0], [0])
    assert tip in origin.git("show", f"{BRANCH}:recipe.yaml")
    assert f"to {tip[:9]}, 2 commits" in (tmp_path / "body").read_text()

    origin.git("checkout", "-q", BRANCH)
    mine = origin.commit({"mine": ""})
    origin.git("checkout", "-q", "main")
    (second.folder / "propose").rename(second.folder / "earlier")
    assert (second.job("propose"), origin.git("rev-parse", BRANCH).strip()) == ([1], mine)

    upstream.commit({"src/broken.c": "not C"})
    broken = Night(jobs, origin, tmp_path / "broken")
    assert (broken.job("follow"), broken.moved) == ([0, 5, 0], False)
    assert f"    The newest commit that works is {tip}" in (broken.folder / "summary").read_text()


def test_only_jobs_that_run_no_upstream_code_can_write(cli):
    cli("init").exits(0)
    assert {name: job.get("permissions") for name, job in jobs_of(cli).items()} == {
        "follow": None,
        "build": None,
        "publish": {"contents": "write", "id-token": "write", "attestations": "write"},
        "propose": {"contents": "write", "pull-requests": "write"},
    }


def test_only_recipes_with_a_pin_of_their_own_are_followed(cli):
    cli("init").exits(0)
    Path("recipes").mkdir()
    Path("recipes/child.yaml").write_text("extends: ../recipe.yaml\n")
    Path("recipes/packed.yaml").write_text(f"source: {{archive: a.tar.gz, sha256: '{'0' * 64}'}}\n")
    Path("recipes/private.yaml").write_text("source: {repo: '${ONLY_ON_THE_RUNNER}', branch: main}\n")
    followed = [step["env"]["RECIPE"] for step in jobs_of(cli)["follow"]["steps"] if "env" in step]
    assert followed == ["recipe.yaml", "recipes/private.yaml"]


def test_a_name_that_github_would_evaluate_is_refused(cli):
    Path("recipes").mkdir()
    Path("recipes/${{ github.token }}.yaml").write_text("extends: upstream\n")
    assert cli("init", "--workflow").exits(2).error_id == "recipe-name-is-github-expression"
    assert not Path(".github").exists()


def arguments_of(job, tmp_path, **variables):
    """The arguments with which a job's script calls buildtool."""
    script, *_ = [step["run"] for step in job["steps"] if re.search(r"(?m)^buildtool ", step.get("run", ""))]
    (tmp_path / "move").mkdir(exist_ok=True)
    env = {"PATH": os.defpath, "RUNNER_TEMP": str(tmp_path), "RECIPE": "r.yaml", "ARCH": "86", **variables}
    return run("bash", "-c", f'buildtool() {{ printf "%s\\n" "$@"; }}\n{script}', env=env).splitlines()


def test_the_jobs_pause_the_service_ship_the_runtime_and_never_fill_the_release(cli, tmp_path):
    Path("recipes").mkdir()
    for number in range(9):
        Path(f"recipes/{number}.yaml").write_text("extends: upstream\n")
    (path,) = cli("init", "--workflow", "--arch", "86,89,120").exits(0)["files"]
    jobs = yaml.safe_load(Path(path).read_text())["jobs"]
    for name in ("follow", "build"):
        assert jobs[name]["env"]["PAUSE"] == "${{ vars.BUILDTOOL_PAUSE }}"
        assert "--pause" not in arguments_of(jobs[name], tmp_path, PAUSE="")
        assert ("--pause", "a b") in pairwise(arguments_of(jobs[name], tmp_path, PAUSE="a b"))
    assert "--with-runtime" in arguments_of(jobs["build"], tmp_path)
    kept = int(dict(pairwise(arguments_of(jobs["publish"], tmp_path)))["--keep"])
    # Each kind also has its last verified release and tonight's, and each release has up to four files.
    assert kept > 0 and 9 * 3 * (kept + 2) * 4 < 998


@pytest.mark.parametrize(
    "keys",
    [
        {"models": {"m": {"path": "/srv/m.gguf"}}, "profiles": {"p": {"target": "m"}}},
        {"models": {"m": {"path": "large.gguf"}}, "profiles": {"p": {"target": "m"}}},
        {
            "models": {"m": {"fixture": "dense"}},
            "profiles": {"p": {"target": "m", "args": "--lora /srv/a.gguf"}},
        },
    ],
)
def test_files_that_a_hosted_runner_lacks_need_a_runner_of_ones_own(cli, keys):
    with open("large.gguf", "wb") as file:
        file.truncate(2**30)
    write_recipe(Path("recipe.yaml"), extends="upstream", **keys)
    answer = cli("init", "--workflow").exits(2)
    assert (answer.error_id, Path(".github").exists()) == ("workflow-needs-local-files", False)
    assert (
        cli("init", "--workflow", "--runner", "a' || secrets.X").exits(2).error_id == "runner-label-invalid"
    )
    (path,) = cli("init", "--workflow", "--runner", "my-3090").exits(0)["files"]
    jobs = yaml.safe_load(Path(path).read_text())["jobs"]
    assert {jobs[name]["runs-on"] for name in ("follow", "build")} == {
        "${{ vars.BUILDTOOL_RUNNER || 'my-3090' }}"
    }


def test_an_adopted_local_model_is_refused_too_but_no_file_of_the_project_or_key_file(cli):
    Path("run.sh").write_text("llama-server -m /srv/m.gguf\n")
    assert cli("init", "--from", "run.sh", "--workflow").exits(2).error_id == "workflow-needs-local-files"
    Path("run.sh").write_text("llama-server -hf a/b -hff c.gguf --lora /srv/a.gguf\n")
    assert "/srv/a.gguf" in cli("init", "--from", "run.sh", "--workflow").exits(2).error
    assert not Path("recipe.yaml").exists()
    Path("chat.jinja").write_text("")
    profile = {"target": "m", "args": "--chat-template-file chat.jinja --api-key-file /etc/keys"}
    write_recipe(
        Path("recipe.yaml"), extends="upstream", models={"m": {"hf": "a/b/c.gguf"}}, profiles={"p": profile}
    )
    cli("init", "--workflow").exits(0)
