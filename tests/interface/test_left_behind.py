"""Each release is run from the project's history, and today's code carries on with what it left."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import usermanager
from interface import tour
from interface.releases import RELEASES, lost_values
from support import CHECKOUT, MINI, Repo, free_port, run

# The only difference that 51f2d25 recorded was a race, so its fault depends on the process.
FAULTS = {
    "51f2d25": 'if (getenv("SWITCH")) row[best + 1] += getpid() % 1000 * 1e-5f;',
    "99c145e": tour.FLIP_BY_SWITCH,
}


@pytest.fixture(params=RELEASES)
def run_release(request, tmp_path):
    """Runs a command of the release, checks its exit code, and returns its JSON."""
    commit = request.param
    if commit == "51f2d25" and not hasattr(os, "memfd_create"):
        pytest.skip("51f2d25 itself needs os.memfd_create, which this Python lacks")
    if subprocess.run(["git", "-C", CHECKOUT, "cat-file", "-e", commit], capture_output=True).returncode:
        pytest.skip("this copy of the project has no history")
    folder = tmp_path / "release"
    folder.mkdir()
    run("git", "-C", CHECKOUT, "archive", "--output", tmp_path / "release.tar", commit)
    run("tar", "--extract", "--file", tmp_path / "release.tar", "--directory", folder)

    def run_command(*words, exits=0):
        code, data = tour.call(*words, env=os.environ | {"PYTHONPATH": str(folder)})
        assert code == exits, data
        return data

    run_command.commit = commit
    return run_command


def test_a_state_folder_a_lock_a_site_and_a_prefix(cli, run_release, fresh_home, tmp_path, monkeypatch):
    """This is one test, since running the release takes most of its time."""
    repo = Repo(tmp_path / "mini", MINI)
    good = tour.mini_recipe(tmp_path, repo, "small", tour.HARMLESS.format(1), **tour.ONE_SMALL_PROFILE)
    bad = tour.mini_recipe(tmp_path, repo, "switched", FAULTS[run_release.commit], **tour.ONE_SMALL_PROFILE)
    run_release("lock", good)
    locked_tree = run_release("patch", "check", good, "--locked")["tree"]
    (artifact,) = run_release("publish", good, "--to", "site")["artifacts"]
    run_release("install", "site", "--prefix", "opt")
    port = free_port()
    run_release("deploy", "--prefix", "opt", "--kind", "systemd", "--port", port)
    run_release("verify", bad, "--variant", "SWITCH=1", "--no-blame", exits=7)

    (build,) = cli("build", good, "--locked").exits(0)["builds"]
    assert (build["tree"], build["cached"]) == (locked_tree, True)
    check_that_the_difference_stands(cli, bad)
    check_the_site(cli, good, artifact)
    cli("gc", "--max-size", 0).exits(0)
    left = {path.relative_to(fresh_home).parts[0] for path in fresh_home.rglob("*") if path.is_file()}
    assert left <= {"git", "evidence", "memo", "seals", "locks", "tap", "backups"}

    served = cli("serve", "--prefix", "opt", "--print").exits(0)
    assert served["verdict"] == "identical"
    newer = tour.mini_recipe(
        tmp_path / "newer", repo, "small", tour.HARMLESS.format(2), **tour.ONE_SMALL_PROFILE
    )
    (newer_artifact,) = cli("publish", newer, "--quick", "--to", "site").exits(0)["artifacts"]
    assert "Upgrade buildtool" in run_release("install", "site", "--prefix", "old", exits=9)["error"]["hint"]
    assert (
        run_release("install", newer_artifact["path"], "--prefix", "old")["current"] == newer_artifact["name"]
    )
    with usermanager.manager(tmp_path / "deploy", monkeypatch):
        check_update_and_rollback(cli, artifact["name"], newer_artifact["name"])
        check_that_the_unit_moves_to_the_releases_own_flags(cli, newer, port)
    cli("deploy", "--prefix", "opt", "--out", "deployed-again").exits(0)


def check_that_the_difference_stands(cli, recipe):
    """The build equals its reference without the variable, so only the stored difference can count against it."""
    (build,) = cli("build", recipe).exits(0)["builds"]
    verdicts = {listed["key"]: listed["verdict"] for listed in cli("list").exits(0)["builds"]}
    assert verdicts[build["key"]] == "differs"
    assert cli("serve", recipe, "--print").exits(0)["verdict"] == "differs"


def check_the_site(cli, recipe, artifact):
    manifest = json.loads(Path(artifact["manifest"]).read_text())
    assert cli("install", "site", "--prefix", "other").exits(0)["verdict"] == "identical"
    assert cli("smoke", artifact["path"]).exits(0)["passed"]
    (carried,) = cli("publish", "--from", "site", "--to", "mirror").exits(0)["artifacts"]
    carried_manifest = json.loads(Path(carried["manifest"]).read_text())
    # The verdict's line now goes on to say how many cases were run.
    assert carried_manifest["reached"].startswith(manifest.pop("reached", ""))
    assert (
        f"{carried_manifest['completed']} of {carried_manifest['planned']} cases"
        in carried_manifest["reached"]
    )
    assert lost_values(carried_manifest, manifest) == []
    (again,) = cli("publish", recipe, "--to", "mirror").exits(0)["artifacts"]
    assert (again["sha256"], again["verified"]) == (artifact["sha256"], True)
    evidence = json.loads(Path(again["manifest"]).read_text())["evidence"]
    assert lost_values(evidence[:1], manifest["evidence"]) == []


def check_update_and_rollback(cli, old_name, new_name):
    """The service runs from the unit that the release wrote."""
    usermanager.systemctl("start", usermanager.SERVICE)
    updated = cli("update", "site", "--prefix", "opt").exits(0)
    assert (updated["status"], updated["previous"]) == ("updated", old_name)
    assert sorted(updated["versions"]) == sorted([old_name, new_name])
    assert usermanager.running() == new_name
    rolled_back = cli("rollback", "--prefix", "opt").exits(0)
    assert (rolled_back["current"], rolled_back["verdict"]) == (old_name, "identical")
    usermanager.systemctl("restart", usermanager.SERVICE)
    assert usermanager.running() == old_name


def check_that_the_unit_moves_to_the_releases_own_flags(cli, recipe, port):
    """The release's unit has its flags in itself, until the changelog's step replaces it."""
    recipe.write_text(recipe.read_text().replace("target: small", "target: small\n    args: -ub 32"))
    cli("publish", recipe, "--quick", "--to", "site").exits(0)
    pid = usermanager.show(usermanager.SERVICE, "MainPID")
    refusal = cli("update", "site", "--prefix", "opt").exits(9)
    assert refusal.error_id == "unit-has-own-flags"
    assert "was not verified with those" in cli("install", "site", "--prefix", "opt").exits(0).said
    assert "was not verified with those" not in cli("rollback", "--prefix", "opt").exits(0).said
    assert usermanager.show(usermanager.SERVICE, "MainPID") == pid

    hinted_words = shlex.split(re.search(r"`.* (deploy --now .*)`", refusal.error)[1])
    old_release = cli(*hinted_words).exits(0)["release"]
    assert cli("update", "site", "--prefix", "opt", "--retry").exits(0)["status"] == "updated"
    assert f"-ub 32 --host 127.0.0.1 --port {port}" in usermanager.command_line()
    assert cli("rollback", "--prefix", "opt").exits(0)["release"] == old_release
    assert "-ub" not in usermanager.command_line()
