"""`deploy --now`, the timer's job, `rollback` and `--pause` on real llama-server, under a real systemd."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import usermanager
from interface import tour
from support import BUILDTOOL, CHECKOUT, free_port, run
from usermanager import SERVICE, command_line, run_job, running, show, systemctl, wait_for

from buildtool.server.client import GenerationRequest, ServerClient, ServerRefusal

pytestmark = pytest.mark.slow

KEY = "hunter2"
DECODE = "        case LLAMA_PROCESS_TYPE_DECODE: return ctx->decode(*batch);"
# The warm-up decodes two tokens, so the server loads and reports good health.
FAULT = """        case LLAMA_PROCESS_TYPE_DECODE: {
            const int status = ctx->decode(*batch);
            return getenv("FAULT") && llama_memory_seq_pos_max(ctx->get_memory(), 0) > 8 ? -3 : status;
        }"""


class Publisher:
    """Publishes a recipe of one profile, whose service listens on `port`."""

    def __init__(self, cli, recipe):
        self.cli, self.recipe, self.port = cli, recipe, free_port()

    def write_recipe(self, flags):
        profile = {"target": "m", "args": f"-c 1024 -t 1 {flags}"}
        return self.recipe(
            models={"m": {"fixture": "draft"}}, profiles={"p": profile}, verify={"quick": True}
        )

    def publish(self, flags):
        (artifact,) = self.cli("publish", self.write_recipe(flags)).exits(0)["artifacts"]
        assert artifact["verified"]
        return artifact

    def served_tokens(self, key=KEY):
        wait_for(ServerClient(self.port, KEY, 60).is_ready)
        return ServerClient(self.port, key, 60).generate(GenerationRequest("served", "Hello", 8)).tokens


@pytest.fixture
def site(cli, recipe, tmp_path, monkeypatch):
    (tmp_path / "no-units").mkdir()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return Publisher(cli, recipe)


def test_a_service_follows_its_releases(cli, site, patches, tmp_path, monkeypatch):
    access = f"--port {site.port} --api-key {KEY}"
    with usermanager.manager(tmp_path / "no-units", monkeypatch) as log:
        systemctl("set-environment", "FAULT=1")  # which only the service gets, and no check
        path = site.write_recipe(f"-ub 64 {access}")
        old = cli("deploy", path, "--now", "--update-from", "artifacts").exits(0)["release"]
        systemctl("stop", usermanager.TIMER)
        before = site.served_tokens()
        assert "-ub 64" in command_line() and KEY not in command_line()

        site.publish(f"-ub 32 {access}")
        assert run_job() == 0
        assert "-ub 32" in command_line()
        assert cli("rollback").exits(0)["release"] == old
        assert "-ub 64" in command_line()

        patches.replace("fault", "src/llama-context.cpp", DECODE, FAULT)
        new = site.publish(f"-ub 64 {access}")
        assert run_job() == 9
        assert f"{new['release']} is rolled back: its server answered /completion with 500" in log.read_text()
        assert f"{old} serves again" in log.read_text()
        assert old.startswith(running())
        assert site.served_tokens() == before

        # Without the fault, the same release is taken.
        systemctl("unset-environment", "FAULT")
        assert cli("update", "artifacts", "--retry").exits(0)["status"] == "updated"
        assert (running(), site.served_tokens()) == (new["name"], before)


def test_a_prefix_and_a_unit_of_99c145e(cli, site, patches, tmp_path, monkeypatch):
    def run_release(*words):
        env = os.environ | {"PYTHONPATH": "99c145e", "BUILDTOOL_HOME": str(tmp_path / "its-home")}
        code, data = tour.call(*words, env=env)
        assert code == 0, data

    run("git", "-C", CHECKOUT, "archive", "--prefix=99c145e/", "--output", tmp_path / "old.tar", "99c145e")
    run("tar", "--extract", "--file", "old.tar")
    old = site.publish("-ub 64")
    run_release("install", old["path"])
    run_release("deploy", "--kind", "systemd", "--port", site.port, "--alias", "big", "--", "--api-key", KEY)
    assert "-ub 64" in Path("deploy", SERVICE).read_text()

    with usermanager.manager(tmp_path / "deploy", monkeypatch):
        systemctl("start", SERVICE)
        before = site.served_tokens()
        patches.replace("fault", "src/llama-context.cpp", DECODE, FAULT)
        new = site.publish("-ub 64")
        assert cli("update", "artifacts").exits(0)["status"] == "updated"
        assert (running(), site.served_tokens()) == (new["name"], before)
        cli("rollback").exits(0)
        systemctl("restart", SERVICE)
        assert (running(), site.served_tokens()) == (old["name"], before)

        site.publish("-ub 32")
        assert cli("update", "artifacts").exits(9).error_id == "unit-has-own-flags"
        assert cli("deploy", "--now").exits(0)["release"] == old["release"]
        assert cli("update", "artifacts").exits(0)["status"] == "updated"
        assert running() == new["name"] and "-ub 32 --alias big" in command_line()
        assert site.served_tokens()
        with pytest.raises(ServerRefusal):
            site.served_tokens(key="other")
        cli("rollback").exits(0)
        assert "-ub 64 --alias big" in command_line()
        assert (running(), site.served_tokens()) == (old["name"], before)


def test_a_paused_service_comes_back_even_after_a_kill(cli, site, patches, tmp_path, monkeypatch):
    def list_servers(check):
        return [child for child in check.children(recursive=True) if is_serving(child)]

    def is_serving(child):
        try:
            return child.name() == "llama-server" and "--port" in child.cmdline()
        except psutil.Error:
            return False

    patches.replace("fault", "src/llama-context.cpp", DECODE, FAULT)
    path = site.write_recipe("-ub 64")
    with usermanager.manager(tmp_path / "no-units", monkeypatch):
        cli("deploy", path, "--now", "--port", site.port, "--", "--api-key", KEY).exits(0)
        before = site.served_tokens()
        for exit_code in (0, -signal.SIGKILL):
            command = [*BUILDTOOL, "verify", path, "--pause", "llama-server"]
            with psutil.Popen(command, stdout=subprocess.DEVNULL) as check:
                servers = wait_for(lambda: list_servers(check), 300)
                assert show(SERVICE, "ActiveState") == "inactive"
                if exit_code:
                    check.kill()
                assert check.wait() == exit_code
            wait_for(lambda: show(SERVICE, "ActiveState") == "active")
            assert not any(map(is_serving, servers))
            assert site.served_tokens() == before
