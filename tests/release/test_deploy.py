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
from launches import START, arguments_given_to, started_by
from support import BUILDTOOL, free_port, program, run, service, with_flags

from buildtool.release.services import deployment_templates, health

ODD = """a b'c"d%h$HOME${PORT}\\e,#f"""

ALL_KINDS = [word for kind in ("wsl", "llama-swap", "docker", "compose") for word in ("--kind", kind)]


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
    flags = ("--", "-c", "64", "--api-key", "hunter2")
    cli("deploy", "--prefix", installed, *ALL_KINDS, "--target", model, *env, *flags).exits(0)
    address = ["--host", "127.0.0.1", "--port", "8080"]
    return [
        str((installed / "current/llama-server").resolve()),
        "-m",
        str(model),
        "-c",
        "64",
        "--alias",
        "big,it's",
        *address,
    ]


@pytest.mark.compile
def test_the_start_script_gives_the_server_only_its_own_settings(deployed, installed):
    words, env = started_by(
        installed / START, GGML_STRAY="1", LLAMA_ARG_UBATCH="1", LLAMA_ARG_API_KEY_FILE="keys"
    )
    assert words == deployed
    assert (env["NOTE"], env["LLAMA_API_KEY"], env["LLAMA_ARG_API_KEY_FILE"]) == (
        'a "b" 5% $c',
        "hunter2",
        "keys",
    )
    assert not {"GGML_STRAY", "LLAMA_ARG_UBATCH", "SECRET_1"} & set(env)
    assert "hunter2" not in (installed / START).read_text()


@pytest.mark.services
def test_the_unit_is_what_systemd_reads(deployed, installed, tmp_path):
    unit = tmp_path / "deploy/llama-server.service"
    verify = [program("systemd-analyze"), "verify", "--man=no", str(unit)]
    quiet = subprocess.run(verify, capture_output=True, text=True)
    assert (quiet.returncode, quiet.stderr) == (0, "")
    dump = run(*verify, env={**os.environ, "SYSTEMD_LOG_LEVEL": "debug"})
    # systemd prints the words in a shell's quoting, and turns $$ into $ only when it starts them.
    words = run("sh", "-c", "printf '%s\\0' " + re.search(r"Command Line: (.*llama-server.*)", dump)[1])
    assert words.replace("$$", "$").split("\0")[4:-1] == [str(installed / START)]
    assert "$" not in words.replace("$$", "")
    assert "hunter2" not in dump


@pytest.mark.services
def test_a_system_unit_from_a_plain_path(cli, published):
    cli("install", published()["path"]).exits(0)
    (unit,) = cli("deploy", "--kind", "systemd", "--run-as", "nobody").exits(0)["files"]
    run(program("systemd-analyze"), "verify", "--man=no", unit)
    assert "User=nobody" in Path(unit).read_text()
    words, _ = started_by(re.search("ExecStart=(.*)", Path(unit).read_text())[1])
    assert words[2].endswith("/dense-q4_k_m.gguf")  # from the profiles that were published with it


@pytest.mark.compile
def test_the_entry_for_llama_swap(deployed):
    entry = yaml.safe_load(Path("deploy/llama-swap.yaml").read_text())["models"]["llama-server"]
    words, env = started_by(*shlex.split(entry["cmd"].replace("${PORT}", "8080")))
    assert words == deployed
    assert entry["aliases"] == ["big", "it's"]
    assert (env["NOTE"], env["LLAMA_API_KEY"]) == ('a "b" 5% $c', "hunter2")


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
    started = {name: started_by(*shlex.split(entry["cmd"])) for name, entry in found.items()}
    assert {name: (found[name].get("aliases"), env.get("A")) for name, (_, env) in started.items()} == {
        "default": (["big", "llama-server"], None),
        "chat": (None, "1"),
    }
    assert ["-md" in words for words, _ in started.values()] == [True, False]
    assert all("-ub 64" in " ".join(words) for words, _ in started.values())
    with service(shlex.split(found["chat"]["cmd"].replace("${PORT}", str(port := free_port()))), port):
        assert requests.get(found["chat"]["proxy"].replace("${PORT}", str(port)) + "/health").ok
    assert list(entries(*swap, "--profile", "chat")) == ["llama-server"]
    assert (
        cli("deploy", "--prefix", "opt", *swap, "--alias", "chat").exits(2).error_id
        == "alias-names-other-profile"
    )


@pytest.mark.compile
def test_the_container(deployed, installed):
    dockerfile = Path("deploy/Dockerfile").read_text()
    assert json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1]) == [str(installed / START)]
    words = arguments_given_to("docker", "deploy/docker-run.sh")
    assert words[words.index("--entrypoint") + 1] == str(installed / START)
    mounts = csv.reader(word for word in words if word.startswith("type=bind"))
    sources = [fields[1].removeprefix("source=") for fields in mounts]
    assert deployed[2] in sources

    text = Path("deploy/compose.yaml").read_text()
    assert "$" not in text.replace("$$", "")
    compose = yaml.safe_load(text.replace("$$", "$"))["services"]["llama-server"]
    assert compose["entrypoint"] == [str(installed / START)]
    assert [(volume["source"], volume["read_only"]) for volume in compose["volumes"]] == [
        (path, True) for path in sources
    ]
    assert "hunter2" not in dockerfile + text + Path("deploy/docker-run.sh").read_text()


@pytest.mark.services
def test_a_container_starts_the_current_release_with_only_its_mounts(cli, published):
    """Bubblewrap stands in for Docker, with the machine's own system as the image."""
    port = free_port()
    published("site", **with_flags("-ub 64"))
    cli("install", "site", "--prefix", "opt").exits(0)
    cli("deploy", "--prefix", "opt", "--kind", "compose", "--port", port).exits(0)
    compose = yaml.safe_load(Path("deploy/compose.yaml").read_text())["services"]["llama-server"]
    command = [program("bwrap"), "--die-with-parent", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    for source in ("/usr", "/bin", "/lib", "/lib64", *(volume["source"] for volume in compose["volumes"])):
        command += ["--ro-bind-try", source, source]

    newer = published("site", "two", **with_flags("-ub 16"))
    cli("install", "site", "--prefix", "opt").exits(0)
    with service([*command, *compose["entrypoint"]], port):
        server = health.find_server_process(Path("opt/versions", newer["name"]), os.getpid())
        assert "-ub 16" in " ".join(server.cmdline())
        assert Path(f"/proc/{server.pid}/root", server.cmdline()[2].lstrip("/")).is_file()


@pytest.mark.parametrize(
    ("programs", "env", "kinds"),
    [
        (["systemctl"], {}, ["systemd"]),
        (["systemctl"], {"WSL_DISTRO_NAME": "Debian"}, ["wsl", "systemd"]),
        (["docker", "llama-swap"], {}, ["llama-swap", "docker", "compose"]),
        ([], {}, ["systemd"]),
    ],
)
def test_only_the_kinds_that_suit_the_machine_are_written(monkeypatch, programs, env, kinds):
    monkeypatch.setattr(shutil, "which", programs.__contains__)
    monkeypatch.setattr("platform.release", lambda: "6.1.0")
    monkeypatch.setattr(os, "environ", env)
    assert deployment_templates.choose_kinds(None, only_units=False) == kinds


@pytest.mark.compile
def test_deploy_runs_its_earlier_steps_once(cli, recipe, patches):
    patches.harmless()
    words = ("deploy", recipe(**with_flags("-ub 64")), "--prefix", "opt", "--update-from", "artifacts")
    first = cli(*words, "--kind", "systemd").exits(0)
    assert (first["verdict"], first["started"]) == ("identical", False)
    assert cli("install", "artifacts", "--prefix", "apart").exits(0)["release"] == first["release"]

    assert "Published" in cli("deploy", "demo.yaml", "--out", "other").exits(0).said
    assert "installed already" in cli("deploy", "demo.yaml", "--out", "other").exits(0).said
    changed = cli("deploy", recipe(**with_flags("-ub 32")), "--out", "other").exits(0)
    assert (changed["verdict"], changed["release"] != first["release"]) == ("identical", True)
    assert "-ub 32" in " ".join(started_by(Path("data/buildtool", START))[0])

    patches.after_each_row("bit", "((uint32_t *)row)[1] ^= 1;")
    assert cli("deploy", "demo.yaml", "--out", "other").exits(9).error_id == "publish-checks-failed"
    assert cli("rollback").exits(0)["release"] == first["release"]


@pytest.mark.compile
def test_a_machine_keeps_its_own_settings_and_places(cli, recipe, patches, tmp_path):
    def publish(model, flags):
        models = {"m": {"path": model}}
        args = f"{flags} --port 9001 --api-key hunter2"
        profiles = {
            "chat": {
                "target": "m",
                "args": args,
                "env": {"FILE": tmp_path / "table.bin", "MY_TOKEN": "t0ken"},
            }
        }
        cli("publish", recipe(models=models, profiles=profiles), "--to", "site").exits(0)

    def install(*words):
        assert cli("install", "site", "--prefix", "opt").exits(0)["verdict"] == "identical"
        words, env = started_by(Path("opt", START))
        assert (env["FILE"], env["MY_TOKEN"], env["LLAMA_API_KEY"]) == (
            str(tmp_path / "table.bin"),
            "t0ken",
            "hunter2",
        )
        return " ".join(words[1:])

    patches.harmless()
    Path("table.bin").write_text("one")
    for folder in ("models", "elsewhere"):
        Path(folder).mkdir()
    shutil.copyfile(cli("fixture", "draft")["path"], "models/a.gguf")
    publish("models/a.gguf", "-ub 64")
    cli("install", "site", "--prefix", "opt").exits(0)
    assert cli("deploy", "--prefix", "opt").exits(2).error_id == "published-profiles-not-portable"
    cli("deploy", "demo.yaml", "--prefix", "opt", "--alias", "big", "--env", "UNCHECKED=1").exits(0)

    publish("models/a.gguf", "-ub 32")
    assert install() == f"-m {tmp_path}/models/a.gguf -ub 32 --alias big --host 127.0.0.1 --port 9001"
    assert "UNCHECKED" not in started_by(Path("opt", START))[1]

    # The next release has another model under the same name, which this machine lacks at first.
    shutil.copyfile(cli("fixture", "dense")["path"], "elsewhere/a.gguf")
    publish("elsewhere/a.gguf", "-ub 16")
    refusal = cli("install", "site", "--prefix", "opt").exits(9)
    assert (refusal.error_id, "the model a.gguf with the sha256" in refusal.error) == (
        "release-cannot-be-served",
        True,
    )
    assert "-ub 32" in " ".join(started_by(Path("opt", START))[0])
    cli("deploy", "--prefix", "opt", "--models", "elsewhere", "--force").exits(0)
    assert install() == f"-m {tmp_path}/elsewhere/a.gguf -ub 16 --alias big --host 127.0.0.1 --port 9001"

    Path("table.bin").write_text("two")
    assert (
        "the value of FILE"
        in cli("rollback", "--prefix", "opt", "--to", cli("install", "site").exits(0)["release"]).error
    )


@pytest.mark.compile
def test_services_move_together_unless_one_is_named(cli, published):
    def micro_batches():
        scripts = (Path("opt/services", name, "current/start") for name in ("a", "b"))
        sizes = [started_by(script)[0][4] for script in scripts]
        return [*sizes, cli("serve", "--prefix", "opt", "--print")["command"][4]]

    published("site", **with_flags("-ub 64"))
    cli("install", "site", "--prefix", "opt").exits(0)
    for name in ("a", "b"):
        cli("deploy", "--prefix", "opt", "--name", name, "--kind", "systemd").exits(0)
    published("site", **with_flags("-ub 32"))
    assert cli("install", "site", "--prefix", "opt").exits(0)["services"] == ["a", "b"]
    assert micro_batches() == ["32", "32", "32"]
    cli("rollback", "--prefix", "opt").exits(0)
    assert micro_batches() == ["64", "64", "64"]

    cli("install", "site", "--prefix", "opt", "--service", "b").exits(0)
    assert cli("rollback", "--prefix", "opt").exits(2).error_id == "service-not-named"
    assert micro_batches() == ["64", "32", "64"]
    published("elsewhere", "two", name="other")
    assert "none is moved" in cli("install", "elsewhere", "--prefix", "opt").exits(0).said
    assert micro_batches()[:2] == ["64", "32"]


@pytest.mark.compile
def test_a_timer_that_would_drop_or_never_move_a_profile_is_warned_of(cli, published):
    published("site", **with_flags("-ub 64"))
    deploy = ("deploy", "--prefix", "opt", "--update-from", "site", "--force")
    assert "Warning" not in cli(*deploy).exits(0).said
    assert "brings its own" in cli(*deploy, "--", "-ub", 32).exits(0).said
    assert "`update` takes only" in cli(*deploy, "--target", "fixture:draft").exits(0).said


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
    entry = yaml.safe_load(Path("deploy/llama-swap.yaml").read_text())["models"]["llama-server"]
    words, _ = started_by(*shlex.split(entry["cmd"]))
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
