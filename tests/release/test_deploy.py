import csv
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import requests
import yaml
from support import BUILDTOOL, free_port, program, run, service

ODD = """a b'c"d%h$HOME${PORT}\\e,#f"""


@pytest.fixture
def installed(cli, published, tmp_path):
    prefix = tmp_path / ODD
    cli("install", published()["path"], "--prefix", prefix).exits(0)
    return prefix


@pytest.fixture
def deployed(cli, installed):
    """The command that every file must come to, with odd characters in each of its parts."""
    model = shutil.copy(cli("fixture", "dense")["path"], installed / "m $x %i.gguf")
    env = ("--env", 'NOTE=a "b" 5% $c', "--alias", "big", "--alias", "it's")
    cli(
        "deploy", "--prefix", installed, "--target", model, *env, "--", "-c", "64", "--api-key", "hunter2"
    ).exits(0)
    address = ["--host", "127.0.0.1", "--port", "8080"]
    return [
        f"{installed}/current/llama-server",
        "-m",
        str(model),
        "-c",
        "64",
        "--alias",
        "big,it's",
        *address,
    ]


@pytest.mark.services
def test_the_unit_is_what_systemd_reads(deployed, tmp_path):
    unit = tmp_path / "deploy/llama-server.service"
    verify = [program("systemd-analyze"), "verify", "--man=no", str(unit)]
    quiet = subprocess.run(verify, capture_output=True, text=True)
    assert (quiet.returncode, quiet.stderr) == (0, "")
    dump = run(*verify, env={**os.environ, "SYSTEMD_LOG_LEVEL": "debug"})
    # systemd prints the words in a shell's quoting, and turns $$ into $ only when it starts them.
    words = run("sh", "-c", "printf '%s\\0' " + re.search(r"Command Line: (.*llama-server.*)", dump)[1])
    assert words.replace("$$", "$").split("\0")[4:-1] == deployed
    assert "$" not in words.replace("$$", "")
    assert 'Environment: NOTE=a "b" 5% $c\n' in dump
    assert "hunter2" not in dump


@pytest.mark.services
def test_a_system_unit_from_a_plain_path(cli, published):
    cli("install", published()["path"]).exits(0)
    (unit,) = cli("deploy", "--kind", "systemd", "--run-as", "nobody").exits(0)["files"]
    run(program("systemd-analyze"), "verify", "--man=no", unit)
    assert "User=nobody" in Path(unit).read_text()
    assert "/dense-q4_k_m.gguf" in Path(unit).read_text()  # from the profiles that were published with it


@pytest.mark.compile
def test_the_entry_for_llama_swap(deployed):
    entry = yaml.safe_load(Path("deploy/llama-swap.yaml").read_text())["models"]["llama-server"]
    assert shlex.split(entry["cmd"].replace("${PORT}", "8080")) == deployed
    assert entry["aliases"] == ["big", "it's"]
    assert entry["env"] == ['NOTE=a "b" 5% $c', "LLAMA_API_KEY=hunter2"]


@pytest.mark.compile
def test_llama_swap_gets_every_profile(cli, published):
    def entries(*words):
        cli("deploy", "--prefix", "opt", "--force", *words).exits(0)
        return yaml.safe_load(Path("deploy/llama-swap.yaml").read_text())["models"]

    models = {"big": {"fixture": "dense"}, "small": {"fixture": "draft"}}
    profiles = {
        "chat": {"target": "small", "args": "-c 1024", "env": {"A": "1"}},
        "default": {"target": "big", "draft": "small", "args": "--spec-type draft-simple"},
    }
    cli("install", published(models=models, profiles=profiles)["path"], "--prefix", "opt").exits(0)
    swap = ("--kind", "llama-swap")
    found = entries(*swap, "--alias", "big", "--", "-ub", "64")
    assert entries("demo.yaml", *swap, "--alias", "big", "--", "-ub", "64") == found
    assert {name: (each.get("aliases"), each.get("env")) for name, each in found.items()} == {
        "default": (["big", "llama-server"], None),
        "chat": (None, ["A=1"]),
    }
    assert ["-md" in each["cmd"].split() for each in found.values()] == [True, False]
    assert all("-ub 64" in each["cmd"] for each in found.values())
    with service(shlex.split(found["chat"]["cmd"].replace("${PORT}", str(port := free_port()))), port):
        assert requests.get(found["chat"]["proxy"].replace("${PORT}", str(port)) + "/health").ok
    assert list(entries(*swap, "--profile", "chat")) == list(entries()) == ["llama-server"]
    assert (
        cli("deploy", "--prefix", "opt", *swap, "--alias", "chat").exits(2).error_id
        == "alias-names-other-profile"
    )


@pytest.mark.compile
def test_the_container(deployed, tmp_path):
    dockerfile = Path("deploy/Dockerfile").read_text()
    assert json.loads(re.search(r"^CMD (.*)", dockerfile, re.MULTILINE)[1]) == deployed[1:]
    assert 'ENV NOTE="a \\"b\\" 5% \\$c"\n' in dockerfile
    assert "hunter2" not in dockerfile
    (tmp_path / "docker").write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")  # CI has no Docker engine
    (tmp_path / "docker").chmod(0o755)
    words = run("deploy/docker-run.sh", env={"PATH": f"{tmp_path}:{os.defpath}"}).split("\0")
    assert deployed[0].removesuffix("llama-server") in words
    assert f"source={deployed[2]}" in next(csv.reader([words[words.index("--mount") + 1]]))


@pytest.mark.compile
def test_the_files_for_wsl(deployed):
    task = ElementTree.parse("deploy/wsl-keepalive.xml")
    assert task.findtext(".//{*}Arguments").endswith("--exec sleep infinity")
    assert task.findtext(".//{*}ExecutionTimeLimit") == "PT0S"
    for action in ("start", "stop"):
        assert (
            f"systemctl --user {action} 'llama-server.service'"
            in Path(f"deploy/wsl-{action}.ps1").read_text()
        )


@pytest.mark.compile
def test_templates_of_ones_own_and_edits_by_hand(cli, installed, tmp_path):
    words = ("deploy", "demo.yaml", "--prefix", installed, "--kind", "llama-swap", "--templates", tmp_path)
    template, written = tmp_path / "llama-swap.yaml.j2", tmp_path / "deploy/llama-swap.yaml"
    template.write_bytes(b"\xef\xbb\xbfport: {{ port }}\r\n")
    cli(*words).exits(0)
    assert written.read_bytes() == b"port: 8080\n"
    assert "--force" in cli(*words, "--port", "9").exits(2).error
    cli(*words, "--port", "9", "--force").exits(0)
    template.write_text("{{ prot }}")
    assert "'prot' is undefined" in cli(*words, "--force").exits(2).error
    assert (
        cli(*words, "--", "--x", "a\nExecStartPre=/bin/false").exits(2).error_id
        == "deploy-value-not-printable"
    )
    assert written.read_text() == "port: 9\n"


@pytest.mark.compile
def test_a_deployment_outlives_the_state_folder(cli, fresh_home, installed):
    cli("deploy", "demo.yaml", "--prefix", installed, "--kind", "llama-swap").exits(0)
    shutil.rmtree(fresh_home)
    words = shlex.split(
        yaml.safe_load(Path("deploy/llama-swap.yaml").read_text())["models"]["llama-server"]["cmd"]
    )
    assert cli("inspect", words[words.index("-m") + 1]).code == 0


@pytest.mark.compile
def test_serve_runs_a_profile_on_loopback(cli, installed):
    port = free_port()
    command = [*BUILDTOOL, "serve", "demo.yaml", "--prefix", str(installed), "--port", str(port)]
    with service(command, port):
        body = {"prompt": "hello", "n_predict": 4}
        assert len(requests.post(f"http://127.0.0.1:{port}/completion", json=body).json()["tokens"]) == 4
        assert "exited with code 1" in cli(*command[3:]).exits(6).error
    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://127.0.0.1:{port}/health")
    printed = cli("serve", "demo.yaml", "--print", "--", "--api-key", "hunter2", "--port", "99").exits(0)
    assert printed["command"][-4:] == ["--host", "127.0.0.1", "--port", "99"]
    assert "hunter2" not in f"{printed.data}{printed.said}"


@pytest.mark.services
def test_the_workflow_passes_actionlint(cli, tmp_path):
    cli("init", "--arch", "86,3090,120").exits(0)
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/it's $x.yaml").write_text("extends: upstream\n")
    (path,) = cli("init", "--workflow").exits(0)["files"]
    run(program("actionlint"), path)
    matrix = yaml.safe_load(Path(path).read_text())["jobs"]["build"]["strategy"]["matrix"]
    assert matrix == {"recipe": ["recipe.yaml", "recipes/it's $x.yaml"], "arch": ["86", "120"]}
    assert cli("init", "--workflow").exits(2).error_id == "init-file-exists"
