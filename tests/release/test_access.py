"""A deployment gives no secret away, is no more open than its profile, and replaces no file of the user's."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import usermanager
import yaml
from launches import START, arguments_given_to, started_by
from support import Repo, free_port
from usermanager import SERVICE, show, systemctl, wait_for

from buildtool.release.services import health
from buildtool.server.client import ServerFailure

KEY = "hunter2-key"
OPEN = ("--host", "0.0.0.0")  # only ever written into files or printed
SWAP = ("--kind", "llama-swap")


@pytest.fixture(scope="module")
def installed_once(tmp_path_factory):
    return tmp_path_factory.mktemp("installed") / "opt"


@pytest.fixture
def deploy(cli, published, installed_once, tmp_path):
    """Runs `deploy` on a prefix `opt`, whose published profile `tls` had TLS files."""
    if not installed_once.exists():
        profiles = {
            "default": {"target": "m"},
            "tls": {"target": "m", "args": "--ssl-key-file k --ssl-cert-file c"},
        }
        artifact = published(models={"m": {"fixture": "draft"}}, profiles=profiles)
        cli("install", artifact["path"], "--prefix", installed_once).exits(0)
    shutil.copytree(installed_once, tmp_path / "opt", symlinks=True)
    return lambda *words: cli("deploy", "--prefix", "opt", *words)


@pytest.mark.compile
def test_beyond_loopback_a_server_needs_a_key_or_no_key_by_name(cli, deploy):
    serve = ("serve", "--prefix", "opt", "--print")
    for words in (OPEN, ("--", "--host", "127.0.0.1,::"), (*OPEN, "--env", "LLAMA_API_KEY=,")):
        assert "--no-key" in deploy(*words).exits(2).error
        assert "--no-key" in cli(*serve, *words).exits(2).error
    assert not Path("deploy").exists()
    cli(*serve, *OPEN, "--no-key").exits(0)
    deploy(*OPEN, "--no-key").exits(0)


@pytest.mark.compile
@pytest.mark.parametrize("content", [b"# my key\n", b"", b"\xef\xbb\xbf# my key\r\n\r\n", b"  # my key\n"])
def test_a_key_file_with_no_key_is_no_key(cli, deploy, content):
    Path("keys").write_bytes(content)
    words = (*OPEN, "--", "--api-key-file", "keys")
    assert "keys holds no key" in deploy(*words).exits(2).error
    assert "keys holds no key" in cli("serve", "--prefix", "opt", "--print", *words).exits(2).error


@pytest.mark.compile
def test_a_service_does_not_start_once_its_key_is_gone(deploy):
    Path("keys").write_text(f"# my key\n{KEY}\n")
    deploy(*OPEN, *SWAP, "--profile", "default", "--", "--api-key-file", "keys").exits(0)
    assert "--api-key-file" in started_by(Path("opt", START))[0]
    Path("keys").write_text("# my key\n\n")
    for script in (Path("opt", START), "deploy/llama-swap-run.sh"):
        stopped = subprocess.run(script, capture_output=True, text=True, env={"PATH": os.defpath})
        assert (stopped.returncode, "finds no API key" in stopped.stderr) == (1, True)

    (secrets,) = deploy(*OPEN, "--force", "--", "--api-key", KEY).exits(0)["secret_files"]
    assert started_by(Path("opt", START))[1]["LLAMA_API_KEY"] == KEY
    Path(secrets).unlink()
    with pytest.raises(AssertionError, match="missing from the secrets"):
        started_by(Path("opt", START))


@pytest.mark.compile
def test_a_service_keeps_its_settings_until_others_are_given(deploy):
    deploy(*OPEN, "--port", 9000, "--", "--api-key", KEY, "-c", 64).exits(0)
    started = started_by(Path("opt", START))[0]
    deploy().exits(0)
    words, env = started_by(Path("opt", START))
    assert (words, env["LLAMA_API_KEY"]) == (started, KEY)

    assert deploy("--out", "other", "--port", 9000).exits(2).error_id == "deploy-settings-differ"
    deploy("--force", "--port", 9000).exits(0)
    assert started_by(Path("opt", START))[0][3:] == ["--host", "127.0.0.1", "--port", "9000"]
    assert not list(Path("opt").glob("services/*/secrets-*"))


@pytest.mark.compile
def test_a_published_profile_does_not_lose_its_tls(deploy):
    words = ("--profile", "tls", *OPEN, "--", "--api-key", KEY)
    assert "had TLS" in deploy(*words).exits(2).error
    deploy(*words, "--ssl-key-file", "", "--ssl-cert-file", "").exits(0)


@pytest.mark.compile
def test_llama_swap_listens_where_the_profile_does(deploy, tmp_path):
    entry = (*SWAP, "--profile", "default")
    deploy(*entry, "--port", 9000).exits(0)
    assert arguments_given_to("llama-swap", "deploy/llama-swap-run.sh")[2:] == ["--listen", "127.0.0.1:9000"]
    deploy(
        *entry, "--force", *OPEN, "--", "--api-key", KEY, "--ssl-key-file", "k", "--ssl-cert-file", "c"
    ).exits(0)
    assert arguments_given_to("llama-swap", "deploy/llama-swap-run.sh")[2:] == [
        *("--listen", "0.0.0.0:8080"),
        *("--tls-key-file", str(tmp_path / "k"), "--tls-cert-file", str(tmp_path / "c")),
    ]


@pytest.mark.compile
def test_llama_swap_keeps_checking_the_keys_that_it_checked(deploy, recipe):
    profile = {"target": "m", "args": f"--api-key {KEY}", "keys_checked_by": "llama-swap"}
    path = recipe(models={"m": {"fixture": "draft"}}, profiles={"a": profile, "b": profile})
    deploy(path, "--kind", "llama-swap").exits(0)
    config = yaml.safe_load(Path("deploy/llama-swap.yaml").read_text())
    assert config["apiKeys"] == [KEY]
    assert "LLAMA_API_KEY" not in started_by(*shlex.split(config["models"]["a"]["cmd"]))[1]


@pytest.mark.compile
@pytest.mark.parametrize("out", ["deploy", "."])
def test_git_stages_no_secret(deploy, tmp_path, out):
    repo = Repo.at(tmp_path)
    repo.git("init", "-q")
    Path(".gitignore").write_text("/mine")
    timer = ("--update-from", f"https://me:{KEY}@example.org/builds")
    deploy("--out", out, *timer, "--", "--api-key", KEY, "--fork-token", KEY).exits(0)
    repo.git("add", "-A")
    assert SERVICE in repo.git("ls-files")
    staged = subprocess.run(["git", "grep", "--cached", "-l", KEY], capture_output=True, text=True)
    assert (staged.returncode, staged.stdout) == (1, "")
    assert Path(".gitignore").read_text().splitlines()[0] == "/mine"


@pytest.mark.compile
def test_no_secret_goes_into_a_file_that_git_tracks(deploy, recipe, tmp_path):
    repo = Repo.at(tmp_path)
    repo.git("init", "-q")
    path = recipe(
        models={"m": {"fixture": "draft"}}, profiles={"a": {"target": "m", "keys_checked_by": "llama-swap"}}
    )
    deploy(path, *SWAP).exits(0)
    repo.git("add", "deploy")
    assert "git rm --cached" in deploy(path, *SWAP, "--force", "--", "--api-key", KEY).exits(2).error
    assert repo.git("diff", "--stat") == ""


@pytest.mark.compile
def test_a_system_unit_holds_no_secret(deploy):
    timer = ("--update-from", f"https://me:{KEY}@example.org/builds")
    answer = deploy(
        "--kind", "systemd", "--run-as", "nobody", *timer, "--", "--api-key", KEY, "--a-token", KEY
    )
    for path in answer.exits(0)["files"]:
        assert KEY not in Path(path).read_text()
    assert len(answer["secret_files"]) == 2
    for path in map(Path, answer["secret_files"]):
        assert KEY in path.read_text()
        assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.services
def test_systemd_gives_the_server_its_secrets(cli, deploy, tmp_path, monkeypatch):
    prefix, secret = tmp_path / "a b'c\"d%h$HOME\\e[f]*", "a b'c\"d%h$HOME\\e`f`"
    Path("opt").rename(prefix)
    words = ("--kind", "systemd", "--port", free_port(), "--", "--api-key", secret)
    url = "https://me:$pw%h`f`@example.org"
    cli("deploy", "--prefix", prefix, *words, "-ctk", url).exits(0)
    with usermanager.manager(tmp_path / "deploy", monkeypatch):
        systemctl("start", SERVICE)
        server = wait_for(lambda: health.find_server_process(prefix, int(show(SERVICE, "MainPID"))), 30)
        assert server.environ()["LLAMA_API_KEY"] == secret
        assert url in server.cmdline()
        assert "`f`" not in systemctl("show", SERVICE)
        # The miniature server checks no key, like a build that has stopped reading the variable.
        with pytest.raises(ServerFailure, match="wrong API key"):
            health.wait_until_healthy(prefix, server.pid, 60)


@pytest.mark.services
def test_a_system_unit_gives_its_keys_in_a_file(deploy, tmp_path, monkeypatch):
    # Some forks read no variable for their keys.
    monkeypatch.setattr("buildtool.server.flags.ignores_variable", lambda flag, knows: True)
    answer = deploy("--kind", "systemd", "--run-as", "nobody", "--", "--api-key", f"{KEY},second").exits(0)
    unit, script = Path("deploy", SERVICE), Path("opt", START)
    assert KEY not in unit.read_text() + script.read_text()
    # A test has only a user manager, whose service can read every file. `cat` shows what the server would read.
    unit.write_text(unit.read_text().replace("User=nobody\n", ""))
    unreadable = script.read_text().replace(answer["secret_files"][0], "/nowhere")
    script.write_text(unreadable.replace('exec "$@"', 'shift $(($# - 1)); exec cat "$1"'))
    with usermanager.manager(tmp_path / "deploy", monkeypatch) as log:
        systemctl("start", SERVICE)
        wait_for(lambda: f"{KEY}\nsecond\n" in log.read_text(), 30)


@pytest.mark.compile
def test_force_replaces_only_what_deploy_made(deploy):
    Path("Dockerfile").write_text("FROM mine\n")
    kinds = ("--kind", "systemd", "--kind", "docker")
    assert "did not make them: Dockerfile" in deploy(*kinds, "--out", ".", "--force").exits(2).error
    assert Path("Dockerfile").read_text() == "FROM mine\n"
    assert not Path(SERVICE).exists()
    assert not Path("opt", START).exists()

    deploy(*kinds).exits(0)
    Path("deploy/.buildtool-deploy").unlink()  # Earlier releases kept no such record.
    deploy(*kinds, "--force", "--run-as", "nobody").exits(0)
    assert "User=nobody" in Path("deploy", SERVICE).read_text()
