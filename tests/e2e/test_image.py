"""Real llama-server in an image."""

import shutil
from pathlib import Path

import registries
import requests
from support import free_port, service, sha256
from usermanager import wait_for

from buildtool.server.client import ServerClient


def test_the_image_serves_its_profile_when_it_is_started_as_the_manual_does(
    cli, recipe, repository, tmp_path
):
    profile = {"target": "m", "args": "-c 1024 -t 1"}
    path = recipe(models={"m": {"fixture": "draft"}}, profiles={"p": profile}, verify={"tokens": 8})
    (artifact,) = cli("publish", path, "--quick", "--to", repository).exits(0)["artifacts"]
    assert registries.inspect(artifact["image"])["Layers"][-1] == f"sha256:{artifact['sha256']}"
    container = registries.Container(artifact["image"], tmp_path / "container")
    built = cli("build", path)["builds"][0]["bin_dir"]
    assert sha256(container.root / artifact["name"] / "llama-server") == sha256(Path(built, "llama-server"))

    model = Path(cli("fixture", "draft")["path"])
    (tmp_path / "models").mkdir()
    shutil.copy(model, tmp_path / "models/m.gguf")
    body = {"prompt": "Hello", "n_predict": 8, "temperature": 0, "ignore_eos": True, "return_tokens": True}
    # A published port leads to another address than the container's 127.0.0.1.
    inside = container.serve(body, models=tmp_path / "models", host="127.0.0.2")["tokens"]
    assert len(inside) == 8
    assert container.config["Cmd"] == ["-m", "/models/m.gguf", *profile["args"].split()]

    port = free_port()
    with service([f"{built}/llama-server", "-m", model, *profile["args"].split(), "--port", port], port):
        wait_for(ServerClient(port, "", 60).is_ready)
        assert requests.post(f"http://127.0.0.1:{port}/completion", json=body).json()["tokens"] == inside
