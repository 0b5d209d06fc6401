"""The timer's job on real llama-server, under a real systemd."""

from pathlib import Path

import pytest
import usermanager
from support import free_port
from usermanager import SERVICE, run_job, running, systemctl, wait_for

from buildtool.server.client import GenerationRequest, ServerClient

pytestmark = pytest.mark.slow

DECODE = "        case LLAMA_PROCESS_TYPE_DECODE: return ctx->decode(*batch);"
# The warm-up decodes two tokens, so the server loads and reports good health.
FAULT = """        case LLAMA_PROCESS_TYPE_DECODE: {
            const int status = ctx->decode(*batch);
            return getenv("FAULT") && llama_memory_seq_pos_max(ctx->get_memory(), 0) > 8 ? -3 : status;
        }"""


def test_a_build_that_starts_but_cannot_generate(cli, recipe, patches, tmp_path, monkeypatch):
    def publish():
        keys = {
            "models": {"m": {"fixture": "draft"}},
            "profiles": {"p": {"target": "m", "args": "-c 1024 -t 1"}},
        }
        (artifact,) = cli("publish", recipe(**keys), "--quick", "--to", "site").exits(0)["artifacts"]
        assert artifact["verified"]
        return artifact["name"]

    def tokens():
        wait_for(client.is_ready)
        return client.generate(GenerationRequest("served", "Hello", 8)).tokens

    old, port = publish(), free_port()
    client = ServerClient(port, "hunter2", 60)
    cli("install", "site", "--prefix", "opt").exits(0)
    options = ("--port", port, "--env", "FAULT=1", "--update-from", "site", "--", "--api-key", "hunter2")
    cli("deploy", "--prefix", "opt", "--kind", "systemd", *options).exits(0)
    patches.replace("fault", "src/llama-context.cpp", DECODE, FAULT)
    new = publish()
    with usermanager.manager(tmp_path / "deploy", monkeypatch) as log:
        systemctl("start", SERVICE)
        before = tokens()
        assert run_job() == 9
        assert f"{new} is rolled back: its server answered /completion with 500" in log.read_text()
        assert f"{old} serves again" in log.read_text()
        assert running() == Path("opt/current").resolve().name == old
        assert tokens() == before

        # Without the fault, the same build is taken.
        unit = Path(usermanager.show(SERVICE, "FragmentPath"))
        unit.write_text(unit.read_text().replace("FAULT=", "OTHER="))
        systemctl("daemon-reload")
        assert cli("update", "site", "--prefix", "opt", "--retry").exits(0)["status"] == "updated"
        assert (running(), tokens()) == (new, before)
