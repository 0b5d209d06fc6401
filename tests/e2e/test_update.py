"""`deploy --now`, the timer's job and `rollback` on real llama-server, under a real systemd."""

import pytest
import usermanager
from support import free_port
from usermanager import command_line, run_job, running, systemctl

from buildtool.server.client import GenerationRequest, ServerClient

pytestmark = pytest.mark.slow

DECODE = "        case LLAMA_PROCESS_TYPE_DECODE: return ctx->decode(*batch);"
# The warm-up decodes two tokens, so the server loads and reports good health.
FAULT = """        case LLAMA_PROCESS_TYPE_DECODE: {
            const int status = ctx->decode(*batch);
            return getenv("FAULT") && llama_memory_seq_pos_max(ctx->get_memory(), 0) > 8 ? -3 : status;
        }"""


def test_a_service_follows_its_releases(cli, recipe, patches, tmp_path, monkeypatch):
    def write_recipe(flags):
        profile = {"target": "m", "args": f"-c 1024 -t 1 {flags} --port {port} --api-key hunter2"}
        return recipe(models={"m": {"fixture": "draft"}}, profiles={"p": profile}, verify={"quick": True})

    def publish(flags):
        (artifact,) = cli("publish", write_recipe(flags)).exits(0)["artifacts"]
        assert artifact["verified"]
        return artifact

    def tokens():
        return client.generate(GenerationRequest("served", "Hello", 8)).tokens

    port = free_port()
    client = ServerClient(port, "hunter2", 60)
    (tmp_path / "no-units").mkdir()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    with usermanager.manager(tmp_path / "no-units", monkeypatch) as log:
        systemctl("set-environment", "FAULT=1")  # which only the service gets, and no check
        old = cli("deploy", write_recipe("-ub 64"), "--now", "--update-from", "artifacts").exits(0)["release"]
        systemctl("stop", usermanager.TIMER)
        before = tokens()
        assert "-ub 64" in command_line() and "hunter2" not in command_line()

        publish("-ub 32")
        assert run_job() == 0
        assert "-ub 32" in command_line()
        assert cli("rollback").exits(0)["release"] == old
        assert "-ub 64" in command_line()

        patches.replace("fault", "src/llama-context.cpp", DECODE, FAULT)
        new = publish("-ub 64")
        assert run_job() == 9
        assert f"{new['release']} is rolled back: its server answered /completion with 500" in log.read_text()
        assert f"{old} serves again" in log.read_text()
        assert old.startswith(running())
        assert tokens() == before

        # Without the fault, the same release is taken.
        systemctl("unset-environment", "FAULT")
        assert cli("update", "artifacts", "--retry").exits(0)["status"] == "updated"
        assert (running(), tokens()) == (new["name"], before)
