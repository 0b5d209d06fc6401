import hashlib
import os
import subprocess
import time

import pytest
from support import BUILDTOOL

from buildtool import download, store
from buildtool.models import files
from buildtool.recipe.schema import Model

MIB = 2**20


@pytest.fixture
def content(web):
    data = files.obtain(Model(fixture="draft-q2_0")).header.path.read_bytes()
    web.files["/m.gguf"] = web.files["/me/model/resolve/main/m.gguf"] = data
    return data


@pytest.fixture
def smoke(cli, recipe):
    return lambda **model: cli("smoke", recipe(models={"m": model}, profiles={"p": {"target": "m"}}))


def test_a_dropped_connection_is_resumed_and_the_file_checked(smoke, web, content):
    web.cuts = [MIB, MIB]
    model = {"url": f"{web.url}/m.gguf?token=hunter2", "sha256": hashlib.sha256(content).hexdigest()}
    assert "hunter2" not in smoke(**model).exits(0).said
    assert [request.get("Range") for request in web.requests] == [None, f"bytes={MIB}-", f"bytes={2 * MIB}-"]
    smoke(**model).exits(0)
    assert len(web.requests) == 3
    assert "wrong sha256" in smoke(**model | {"sha256": "0" * 64}).exits(6).error


def test_the_next_run_carries_on_unless_the_file_has_changed(smoke, web, content, monkeypatch):
    monkeypatch.setattr(download, "_ATTEMPTS", 1)
    web.cuts = [MIB, 0]
    assert "1,048,576 bytes so far are kept" in smoke(url=f"{web.url}/m.gguf").exits(6).error
    web.files["/m.gguf"] = changed = content.replace(b"buildtool fixture", b"another one of it")
    assert download.fetch(f"{web.url}/m.gguf", None).read_bytes() == changed
    assert web.requests[-1]["Range"] == f"bytes={MIB}-"


def test_an_error_page_is_not_kept(smoke, web, content):
    web.files["/m.gguf"] = b"<html>Please log in</html>"
    assert "HTML page" in smoke(url=f"{web.url}/m.gguf").exits(6).error
    web.files["/m.gguf"] = content
    smoke(url=f"{web.url}/m.gguf").exits(0)
    assert "404" in smoke(url=f"{web.url}/other.gguf").exits(6).error


def test_a_gguf_from_the_hub(recipe, web, content, tmp_path):
    def smoke(name):
        path = recipe(models={"m": {"hf": f"me/model/{name}"}}, profiles={"p": {"target": "m"}})
        env = {
            "HF_ENDPOINT": web.url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_TOKEN": "hunter2",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        return subprocess.run(
            [*BUILDTOOL, "smoke", path], env=os.environ | env, capture_output=True, text=True
        )

    assert smoke("m.gguf").returncode == 0
    assert "Bearer hunter2" in web.requests[-1].values()
    missing = smoke("other.gguf")
    assert (missing.returncode, "Can't get me/model/other.gguf" in missing.stderr) == (6, True)
    assert "hunter2" not in missing.stderr


def test_a_file_is_hashed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    reads, afresh, path = [], store.sha256_afresh, tmp_path / "large"
    monkeypatch.setattr(store, "sha256_afresh", lambda path: reads.append(path) or afresh(path))
    monkeypatch.setattr(store, "_SETTLED_NS", 10**7)
    for text in ("one", "two"):
        path.write_text(text)
        os.utime(path, (0, 0))
        time.sleep(0.03)
        assert store.sha256(path) == store.sha256(path) == hashlib.sha256(text.encode()).hexdigest()
    assert len(reads) == 2
