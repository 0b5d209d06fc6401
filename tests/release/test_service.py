"""A profile's settings on their way into a service."""

import csv
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from support import CHECKOUT, program, run

from buildtool.recipe.serverflags import ServerFlags
from buildtool.release.archives import release_manifests
from buildtool.release.services import deployment_templates
from buildtool.release.services.deployment_spec import Deployment, SecretFiles, ServiceNames
from buildtool.server.service import Service
from buildtool.verify.storage import evidence_store

RELEASED = (CHECKOUT / "tests/interface/released/51f2d25/manifest.json").read_bytes()


def rendered(words="", *, binary="/opt/llama-server", cuda=None, **env):
    manifest = release_manifests.parse_release_manifest(RELEASED, "the record")
    manifest = manifest.replace(requires=manifest.requires.replace(cuda=cuda))
    service = Service(Path(binary), ServerFlags.parse(words.split(), env).with_absolute_paths(Path.cwd()))
    wanted = Deployment(ServiceNames("llm", None, "Ubuntu"), service, manifest, [], [])
    files = deployment_templates.render_deployment(
        wanted, list(deployment_templates.TEMPLATES_BY_KIND), None, SecretFiles(Path("/opt/secrets/llm"))
    )
    return {name: file.content for name, file in files.items()}


def swap_entry(files):
    return yaml.safe_load(files["llama-swap.yaml"])["models"]["llm"]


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
    (tmp_path / "docker").write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")  # CI has no Docker engine
    (tmp_path / "docker").chmod(0o755)
    script = rendered(words, LLAMA_ARG_API_KEY_FILE="keys")["docker-run.sh"]
    given = run("sh", "-c", script, env={"PATH": f"{tmp_path}:{os.defpath}"}).split("\0")
    mounts = csv.reader(word for word in given if word.startswith("type=bind"))
    found = {fields[1].removeprefix(f"source={tmp_path}/"): "readonly" in fields for fields in mounts}
    assert found == {"kv": False, "logs": False, "media": True, "keys": True}
    assert (tmp_path / "logs").is_dir()


def test_llama_swap_reaches_the_server_where_it_looks():
    files = rendered("-c 9 --api-prefix /llm --ssl-key-file k", LLAMA_ARG_SSL_CERT_FILE="c", A="1")
    entry = swap_entry(files)
    assert shlex.split(entry["cmd"])[1:] == ["-c", "9", "--host", "127.0.0.1", "--port", "${PORT}"]
    assert entry["env"] == ["A=1"]
    assert all(word in files["llm.service"] for word in ("/llm", "--ssl-key-file", "LLAMA_ARG_SSL_CERT_FILE"))


@pytest.mark.services
@pytest.mark.parametrize(
    ("devices", "starts"),
    [("  CUDA0: a card", True), ("  (none)", False), ("error: unknown argument: --list-devices", True)],
)
def test_a_cuda_service_starts_only_with_a_gpu(tmp_path, devices, starts):
    server = tmp_path / "llama-server"  # a stand-in, since a test can't give or take a card
    server.write_text(f'#!/bin/sh\n[ "$1" = --list-devices ] && echo "{devices}" || echo "serving $1"\n')
    server.chmod(0o755)
    files = rendered("-c 9", binary=server, cuda="12.8.1")
    unit = tmp_path / "llm.service"
    unit.write_text(files["llm.service"])
    assert "NoNewPrivileges=" not in files["llm.service"]
    assert "NVIDIA_DISABLE_REQUIRE" not in str(files)
    dump = run(program("systemd-analyze"), "verify", "--man=no", unit, env={"SYSTEMD_LOG_LEVEL": "debug"})
    line = re.search(r"Command Line: (.*llama-server.*)", dump)[1]
    entry_point = json.loads(re.search(r"^ENTRYPOINT (.*)", files["Dockerfile"], re.MULTILINE)[1])
    for command in (
        run("sh", "-c", f"printf '%s\\0' {line}").replace("$$", "$").split("\0")[:-1],
        shlex.split(swap_entry(files)["cmd"]),
        [*entry_point[:-1], server, "-c"],
    ):
        result = subprocess.run(command, capture_output=True, text=True)
        expected = (0, "serving -c\n", "") if starts else (1, "", "llama-server finds no CUDA device\n")
        assert (result.returncode, result.stdout, result.stderr) == expected
    for without in (rendered(), rendered("-dev none", cuda="12.8.1")):
        assert "NoNewPrivileges=true" in without["llm.service"]
        assert "--list-devices" not in str(without)
