"""A real sccache-dist scheduler and worker on loopback. The worker needs root and bubblewrap."""

import os
import time
from pathlib import Path

import pytest
import requests
from support import free_port, program, run, service, write_recipe

from buildtool.builder.cache import sccache

TOKEN = "hunter2"


@pytest.fixture
def scheduler(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("an sccache-dist worker runs only as root")
    front, back = free_port(), free_port()
    url = f"http://127.0.0.1:{front}"
    (tmp_path / "scheduler.toml").write_text(f"""
        public_addr = "127.0.0.1:{front}"
        client_auth = {{type = "token", token = "{TOKEN}"}}
        server_auth = {{type = "token", token = "worker"}}
    """)
    (tmp_path / "worker.toml").write_text(f"""
        public_addr = "127.0.0.1:{back}"
        scheduler_url = "{url}"
        cache_dir = "{tmp_path}/toolchains"
        scheduler_auth = {{type = "token", token = "worker"}}
        builder = {{type = "overlay", build_dir = "{tmp_path}/work", bwrap_path = "{program("bwrap")}"}}
    """)
    dist = sccache.find_program("sccache-dist")
    with (
        service([dist, "scheduler", "--config", tmp_path / "scheduler.toml"], front, SCCACHE_NO_DAEMON="1"),
        service([dist, "server", "--config", tmp_path / "worker.toml"], back, SCCACHE_NO_DAEMON="1"),
    ):
        for _ in range(600):
            if requests.get(f"{url}/api/v1/scheduler/status", headers={"Accept": "application/json"}).json()[
                "num_servers"
            ]:
                break
            time.sleep(0.1)
        yield url


def test_compiles_run_on_the_worker(cli, mini, scheduler, configure, tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("BUILDTOOL_HOME", str(home))
    configure(distributed={"scheduler": scheduler, "token": TOKEN})
    recipe = write_recipe(
        tmp_path / "r.yaml", source={"repo": mini.path, "commit": mini.first}, build={"arch": "cpu"}
    )
    answer = cli("build", recipe).exits(0)
    built = answer["builds"][0]
    assert built["cache"]["distributed"] == 3, answer.said
    assert run(Path(built["bin_dir"], "llama-server"), "--version") == "mini\n"
    assert not [path for path in home.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
