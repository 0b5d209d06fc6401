"""A profile's settings on their way into a service."""

import csv
import json
import subprocess
from pathlib import Path

import pytest
from launches import arguments_given_to, started_by
from support import CHECKOUT

from buildtool.recipe.serverflags import ServerFlags
from buildtool.release.archives import release_manifests
from buildtool.release.installing.installed_service import InstalledService
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.services import deployment_templates, llama_swap, start_scripts
from buildtool.release.services.deployment_spec import Deployment, ServiceNames
from buildtool.server.service import Service
from buildtool.verify.storage import evidence_store

RELEASED = (CHECKOUT / "tests/interface/released/51f2d25/manifest.json").read_bytes()


def rendered(words="", *, binary="/opt/llama-server", cuda=None, **env):
    """Writes a service's scripts and its files of every kind into the current folder, and gives their content."""
    manifest = release_manifests.parse_release_manifest(RELEASED, "the record")
    manifest = manifest.replace(requires=manifest.requires.replace(cuda=cuda))
    service = Service(Path(binary), ServerFlags.parse(words.split(), env).with_absolute_paths(Path.cwd()))
    wanted = Deployment(service, manifest, [], [])
    installed = InstalledService(InstallPrefix(Path.cwd()), "llm")
    kinds = list(deployment_templates.TEMPLATES_BY_KIND)
    files = deployment_templates.render_deployment(
        installed, ServiceNames("llm", None, "Ubuntu"), {"p": wanted}, kinds, None, None
    )
    contents = {name: file.content for name, file in files.items()}
    for name, deployment in (("start", wanted), ("entry", llama_swap.put_behind_proxy(wanted))):
        contents[name] = start_scripts.render_start_script(
            deployment, Path.cwd(), None, is_swap_entry=name == "entry"
        )
    for name, content in contents.items():
        Path(name).write_text(content)
        Path(name).chmod(0o755)
    return contents


@pytest.mark.compile
def test_an_installed_profile_is_not_served_without_its_key(cli, published, monkeypatch):
    profiles = {
        "flags": {"target": "m", "args": "-c 2048 --api-key hunter2 --port 9001 --log-file x.log"},
        "variables": {"target": "m", "env": {"LLAMA_ARG_API_KEY_FILE": "keys", "LLAMA_ARG_PORT": "9002"}},
    }
    artifact = published(models={"m": {"fixture": "dense"}}, profiles=profiles)
    assert artifact["verified"]
    cli("install", artifact["path"], "--prefix", "opt").exits(0)
    serve = ("serve", "--prefix", "opt", "--print", "--profile")
    assert "--api-key, --log-file, --port" in cli(*serve, "flags").exits(2).error
    assert "--api-key-file, --port" in cli(*serve, "variables").exits(2).error
    assert (
        cli("deploy", "--prefix", "opt", "--env", "LLAMA_API_KEY=").exits(2).error_id
        == "api-key-not-published"
    )
    assert (
        "left --log-file, --port out"
        in cli("deploy", "--prefix", "opt", "--", "--api-key", "k").exits(0).said
    )
    assert "keys is not a file" in cli(*serve, "variables", "--", "--api-key-file", "keys").exits(6).error
    monkeypatch.setenv("LLAMA_API_KEY", "new")
    whole = cli(*serve, "variables", "--port", 9002, "--host", "0.0.0.0").exits(0)
    assert (whole["url"], whole["verdict"]) == ("http://0.0.0.0:9002", "identical")
    assert "Publishing left" not in whole.said


def test_a_missing_path_is_found_before_the_build(cli, recipe, fresh_home):
    words = ("smoke", recipe(), "--target", "fixture:draft", "--")
    answer = cli(*words, "--chat-template-file", "chatml", "--slot-save-path", "kv", "stray").exits(6)
    assert "--chat-template." in answer.error
    assert "--slot-save-path takes a folder" in answer.said
    assert "'stray' is neither" in answer.said
    assert not list(fresh_home.glob("builds/*"))


def test_what_the_release_recorded_of_variables_for_access_still_counts():
    old = json.loads(RELEASED)
    env = {"LLAMA_ARG_PORT": "9", "LLAMA_API_KEY": "***"}
    for profile in (*old["settings"]["profiles"].values(), *(each["profile"] for each in old["evidence"])):
        profile["env"] = env
    assert not release_manifests.parse_release_manifest(
        json.dumps(old).encode(), "the record"
    ).results.unchecked

    evidence = release_manifests.parse_release_manifest(RELEASED, "the record").evidence[0]
    then = evidence.profile.replace(env=env | {"MY_TOKEN": "plain"}, files=(("keys", "0" * 64),))
    now = evidence.profile.replace(env=ServerFlags.parse(env={"MY_TOKEN": "plain"}).env)
    ids = [
        evidence_store.basic_case_digest(each, evidence.settings) for each in (then, now, evidence.profile)
    ]
    assert ids[0] == ids[1] != ids[2]


def test_the_container_gets_every_path(tmp_path):
    words = "--slot-save-path ./kv/ --log-file logs/a.log --media-path media --alias docker"
    rendered(words, LLAMA_ARG_API_KEY_FILE="keys")
    given = arguments_given_to("docker", "./docker-run.sh")
    mounts = csv.reader(word for word in given if word.startswith("type=bind"))
    found = {fields[1].removeprefix(f"source={tmp_path}/"): "readonly" in fields for fields in mounts}
    assert found == {"kv": False, "logs": False, "media": True, "keys": True}
    assert (tmp_path / "logs").is_dir()


def test_llama_swap_reaches_the_server_where_it_looks():
    rendered("-c 9 --api-prefix /llm --ssl-key-file k", LLAMA_ARG_SSL_CERT_FILE="c", A="1")
    words, env = started_by("entry", 77)
    assert words[1:] == ["-c", "9", "--host", "127.0.0.1", "--port", "77"]
    assert (env["A"], "LLAMA_ARG_SSL_CERT_FILE" in env) == ("1", False)
    words, env = started_by("start")
    assert {"/llm", "--ssl-key-file", "LLAMA_ARG_SSL_CERT_FILE"} <= {*words, *env}


@pytest.mark.parametrize(
    ("devices", "starts"),
    [("  CUDA0: a card", True), ("  (none)", False), ("error: unknown argument: --list-devices", True)],
)
def test_a_cuda_service_starts_only_with_a_gpu(tmp_path, devices, starts):
    server = tmp_path / "llama-server"  # a stand-in, since a test can't give or take a card
    server.write_text(f'#!/bin/sh\n[ "$1" = --list-devices ] && echo "{devices}" || echo "serving $1"\n')
    server.chmod(0o755)
    files = rendered("-c 9", binary=server, cuda="12.8.1")
    assert "NoNewPrivileges=" not in files["llm.service"]
    assert "nvidia/cuda" not in files["Dockerfile"]
    for command in (["./start"], ["./entry", "77"]):
        result = subprocess.run(command, capture_output=True, text=True)
        expected = (0, "serving -c\n", "") if starts else (1, "", "llama-server finds no CUDA device\n")
        assert (result.returncode, result.stdout, result.stderr) == expected
    assert "NoNewPrivileges=true" in rendered()["llm.service"]
    for without in (rendered(), rendered("-dev none", cuda="12.8.1")):
        assert "--list-devices" not in str(without)
