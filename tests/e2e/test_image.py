"""Real llama-server in an image."""

from pathlib import Path

import registries
from support import free_port, service, sha256
from usermanager import wait_for

from buildtool.server.client import GenerationRequest, ServerClient


def test_the_server_generates_with_nothing_of_the_host_but_the_model(cli, recipe, repository, tmp_path):
    profile = {"target": "m", "args": "-c 1024 -t 1"}
    path = recipe(models={"m": {"fixture": "draft"}}, profiles={"p": profile}, verify={"tokens": 8})
    (artifact,) = cli("publish", path, "--quick", "--to", repository).exits(0)["artifacts"]
    assert registries.inspect(artifact["image"])["Layers"][-1] == f"sha256:{artifact['sha256']}"
    container = registries.Container(artifact["image"], tmp_path / "container")
    built = cli("build", path)["builds"][0]["bin_dir"]
    assert sha256(container.root / artifact["name"] / "llama-server") == sha256(Path(built, "llama-server"))
    assert "LLAMA_ARG_HOST=0.0.0.0" in container.process["env"]

    def tokens(command):
        port = free_port()
        with service([*command, *profile["args"].split(), "--host", "127.0.0.1", "--port", port], port):
            client = ServerClient(port, "", 60)
            wait_for(client.is_ready)
            return client.generate(GenerationRequest("served", "Hello", 8)).tokens

    model = cli("fixture", "draft")["path"]
    inside = tokens(container.command("-m", "/model.gguf", model=model))
    assert len(inside) == 8
    assert inside == tokens([f"{built}/llama-server", "-m", model])
