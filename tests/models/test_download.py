import gzip
import hashlib
import os
import subprocess
import time

import pytest
from support import BUILDTOOL

from buildtool.errors import SmokeError
from buildtool.models import hub, model_store
from buildtool.net import download, retrying
from buildtool.recipe.schema import Model
from buildtool.state import store

MIB = 2**20


@pytest.fixture
def content(web):
    data = model_store.obtain_model(Model(fixture="draft-q2_0")).header.path.read_bytes()
    web.files["/m.gguf"] = web.files["/me/model/resolve/main/m.gguf"] = data
    return data


@pytest.fixture
def smoke(cli, recipe):
    return lambda **model: cli("smoke", recipe(models={"m": model}, profiles={"p": {"target": "m"}}))


@pytest.mark.compile
def test_a_dropped_connection_is_resumed_and_the_file_checked(smoke, web, content):
    web.cuts = [MIB, MIB]
    model = {"url": f"{web.url}/m.gguf?token=hunter2", "sha256": hashlib.sha256(content).hexdigest()}
    assert "hunter2" not in smoke(**model).exits(0).said
    assert [request.get("Range") for request in web.requests] == [None, f"bytes={MIB}-", f"bytes={2 * MIB}-"]
    smoke(**model).exits(0)
    assert len(web.requests) == 3
    assert "wrong sha256" in smoke(**model | {"sha256": "0" * 64}).exits(6).error


def test_the_next_run_carries_on_unless_the_file_has_changed(smoke, web, content, monkeypatch):
    monkeypatch.setattr(retrying, "MAX_ATTEMPTS", 1)
    web.cuts = [MIB]
    assert "1,048,576 bytes so far are kept" in smoke(url=f"{web.url}/m.gguf").exits(6).error
    web.files["/m.gguf"] = changed = content.replace(b"buildtool fixture", b"another one of it")
    assert download.fetch_file(f"{web.url}/m.gguf", None).read_bytes() == changed
    assert web.requests[-1]["Range"] == f"bytes={MIB}-"


@pytest.mark.parametrize("lacks", ["etags", "if_range"])
def test_parts_of_two_versions_are_never_joined(web, monkeypatch, fresh_home, lacks):
    monkeypatch.setattr(retrying, "MAX_ATTEMPTS", 1)
    setattr(web, lacks, False)
    web.files["/f"], web.cuts = b"a" * 2 * MIB, [MIB]
    with pytest.raises(download.DownloadError):
        download.fetch_file(f"{web.url}/f", None)
    monkeypatch.setattr(retrying, "MAX_ATTEMPTS", 2)
    web.files["/f"] = b"b" * 2 * MIB
    assert set(download.fetch_file(f"{web.url}/f", None).read_bytes()) == {ord("b")}


def test_a_hash_lets_any_server_resume_and_mends_a_damaged_file(web, fresh_home):
    web.etags, web.files["/f"], web.cuts = False, (data := os.urandom(2 * MIB)), [MIB]
    path = download.fetch_file(f"{web.url}/f", sha256 := hashlib.sha256(data).hexdigest())
    assert [request.get("Range") for request in web.requests] == [None, f"bytes={MIB}-"]
    path.write_bytes(b"damaged")
    assert download.fetch_file(f"{web.url}/f", sha256).read_bytes() == data


def test_addresses_that_differ_only_in_a_secret(web, fresh_home):
    web.files = {f"/f?token=hunter{number}": b"%d" % number for number in (2, 3)}
    for _ in range(2):
        assert {
            name: download.fetch_file(web.url + name, None).read_bytes() for name in web.files
        } == web.files
    assert len(web.requests) == 2
    stored = [bytes(path) + path.read_bytes() for path in fresh_home.rglob("*") if path.is_file()]
    assert b"hunter" not in b"".join(stored)


def shards(web, folder, sha256=None):
    paths = download.fetch_shards([f"{web.url}/{folder}/{number}" for number in (1, 2)], sha256)
    return [path.read_bytes() for path in paths]


def test_split_models_with_the_same_first_shard(web, fresh_home):
    web.files = {"/a/1": b"head", "/a/2": b"a", "/b/1": b"head", "/b/2": b"b", "/c/1": b"other", "/c/2": b"c"}
    sha256 = hashlib.sha256(b"head").hexdigest()
    assert [shards(web, name, sha256)[1] for name in "abab"] == [b"a", b"b", b"a", b"b"]
    with pytest.raises(download.DownloadError, match="wrong sha256"):
        shards(web, "c", sha256)


@pytest.mark.parametrize("first", [b"old 1", b"new 1"])
def test_a_whole_shard_of_an_unfinished_model_is_checked_again(web, fresh_home, first):
    web.files = {"/a/1": b"old 1"}
    with pytest.raises(download.DownloadError, match="404"):
        shards(web, "a")
    web.files, web.requests = {"/a/1": first, "/a/2": b"2"}, []
    assert shards(web, "a") == [first, b"2"]
    assert "Range" in web.requests[-2]


@pytest.mark.compile
def test_an_error_page_is_not_kept(smoke, web, content):
    web.files["/m.gguf"] = b"<html>Please log in</html>"
    assert smoke(url=f"{web.url}/m.gguf").exits(6).error_id == "model-is-html"
    web.files["/m.gguf"] = content
    smoke(url=f"{web.url}/m.gguf").exits(0)
    assert "404" in smoke(url=f"{web.url}/other.gguf").exits(6).error


@pytest.mark.compile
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
    reads, afresh, path = [], store.compute_sha256, tmp_path / "large"
    monkeypatch.setattr(store, "compute_sha256", lambda path: reads.append(path) or afresh(path))
    monkeypatch.setattr(store, "_SETTLED_NS", 10**7)
    for text in ("one", "two"):
        path.write_text(text)
        os.utime(path, (0, 0))
        time.sleep(0.03)
        assert (
            store.cached_sha256(path)
            == store.cached_sha256(path)
            == hashlib.sha256(text.encode()).hexdigest()
        )
    assert len(reads) == 2


def test_a_hub_blob_that_is_shared_under_its_xet_hash(tmp_path, monkeypatch, fresh_home):
    """The cache is laid out as huggingface_hub leaves it after a Xet download."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repo, shared = tmp_path / "models--me--model", tmp_path / "blobs/ab" / ("ab" * 32)
    blob = repo / "blobs" / hashlib.sha256(b"weights").hexdigest()
    snapshot = repo / "snapshots" / ("1" * 40)
    for folder in (shared.parent, blob.parent, snapshot):
        folder.mkdir(parents=True)
    blob.symlink_to(os.path.relpath(shared, blob.parent))
    (snapshot / "m.gguf").symlink_to(os.path.relpath(blob, snapshot))
    shared.write_bytes(b"damaged")
    with pytest.raises(SmokeError, match=f"{shared} has the wrong sha256"):
        hub.download_gguf("me/model", "m.gguf", snapshot.name)
    shared.write_bytes(b"weights")
    assert hub.download_gguf("me/model", "m.gguf", snapshot.name).read_bytes() == b"weights"


@pytest.mark.parametrize("has_hash", [True, False])
@pytest.mark.parametrize(
    ("name", "zipped_by_server"), [("/a.tar.gz", False), ("/a.tar.gz", True), ("/m.gguf", True)]
)
def test_a_file_that_is_declared_as_gzip_arrives_as_it_was_published(
    web, fresh_home, name, zipped_by_server, has_hash
):
    published = os.urandom(MIB)
    if name.endswith(".gz"):
        published = gzip.compress(published)
    web.files[name] = gzip.compress(published) if zipped_by_server else published
    web.declared_gzip.add(name)
    web.cuts = [MIB // 2]
    sha256 = hashlib.sha256(published).hexdigest() if has_hash else None
    assert download.fetch_file(web.url + name, sha256).read_bytes() == published
    assert web.requests[-1]["Range"] == f"bytes={MIB // 2}-"


def test_the_limit_holds_for_what_a_download_unzips_to(web, fresh_home):
    web.files["/f"] = gzip.compress(bytes(2 * MIB))
    web.declared_gzip.add("/f")
    with pytest.raises(download.DownloadError, match="larger than the limit"):
        download.fetch_file(f"{web.url}/f", None, limit=MIB)
