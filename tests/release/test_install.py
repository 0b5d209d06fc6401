import gzip
import io
import itertools
import json
import os
import shutil
import signal
import sys
import tarfile
from pathlib import Path

import pytest
from support import free_port, run, run_watched, service, with_flags

from buildtool.release.archives import machine_requirements, release_manifests, tarballs
from buildtool.release.archives.build_manifests import MachineRequirements
from buildtool.system import gpu

pytestmark = pytest.mark.compile


def killed_at(step, *words):
    """Run a command, and kill it as it is about to make its `step`th change in the prefix."""
    changes = itertools.count(1)

    def watch(event, args):
        writes = event in ("os.rename", "os.symlink", "os.mkdir") or (
            event == "open" and args[2] & os.O_CREAT
        )
        if writes and "/opt/" in str(args) and next(changes) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    return run_watched(words, watch)


def current(prefix="opt"):
    run(f"{prefix}/current/llama-server", "--version")
    return Path(prefix, "current").resolve().name


def test_install_and_roll_back_with_the_state_gone(cli, published, tmp_path, monkeypatch):
    one, two, three = (published("out", title) for title in ("one", "two", "three"))
    monkeypatch.setenv("BUILDTOOL_HOME", str(tmp_path / "empty"))
    assert cli("rollback", "--prefix", "opt").exits(9).error_id == "nothing-installed"
    for artifact in (one, two, two, three):
        cli("install", artifact["path"], "--prefix", "opt").exits(0)
        assert current() == artifact["name"]
    (tmp_path / "opt").rename(tmp_path / "moved")
    for artifact in (two, one):
        assert (
            cli("rollback", "--prefix", "moved").exits(0)["current"] == current("moved") == artifact["name"]
        )
    assert cli("rollback", "--prefix", "moved").exits(9).error_id == "no-previous-version"
    cli("rollback", "--prefix", "moved", "--to", three["name"]).exits(0)
    (tmp_path / "moved/versions" / one["name"] / "llama-server").write_text("rot")
    assert cli("rollback", "--prefix", "moved").exits(9).error_id == "unpacked-build-damaged"
    assert current("moved") == three["name"]
    cli("install", one["path"], "--prefix", "moved").exits(0)
    assert current("moved") == one["name"]


def test_rollback_retraces_a_version_that_was_installed_twice(cli, published, tmp_path):
    one, two, three = (published("out", title) for title in ("one", "two", "three"))
    for artifact in (one, two, three, two):
        cli("install", artifact["path"]).exits(0)
    assert [cli("rollback").exits(0)["current"] for _ in range(3)] == [
        three["name"],
        two["name"],
        one["name"],
    ]
    cli("publish", "--from", "out", "--to", "mirror").exits(0)
    assert (tmp_path / "mirror/SHA256SUMS").read_text() == (tmp_path / "out/SHA256SUMS").read_text()


def test_a_prefix_with_other_things_in_it(cli, published, tmp_path):
    (tmp_path / "opt/project/.buildtool-home").mkdir(parents=True)
    (tmp_path / "opt/current").symlink_to("project")
    assert cli("install", published()["path"], "--prefix", "opt").exits(9).error_id == "prefix-link-foreign"
    assert (tmp_path / "opt/current/.buildtool-home").is_dir()


def test_from_a_folder_and_from_a_web_server(cli, published):
    old, new = published("out", "one"), published("out", "two")
    assert cli("install", "out").exits(0)["current"] == new["name"]
    port = free_port()
    with service([sys.executable, "-m", "http.server", "--bind", "127.0.0.1", str(port)], port):
        url = f"http://127.0.0.1:{port}/out"
        assert cli("install", url, "--name", old["name"]).exits(0)["current"] == old["name"]
        assert cli("install", f"{url}/index.html").exits(0)["current"] == new["name"]
        answer = cli("install", f"{url}/{Path(old['path']).name}", "--sha256", old["sha256"].upper()).exits(0)
        assert (answer["current"], answer["verdict"]) == (old["name"], "identical")
        assert cli("install", f"{url}/nothing/").exits(9).error_id == "index-empty"
        assert "404" in cli("install", f"{url}/nothing.tar.gz").exits(9).error
    assert cli("install", "out", "--name", "other").exits(9).error_id == "build-not-in-index"


def test_from_a_host_that_declares_archives_as_gzip(cli, published, web):
    artifact = published("out")
    web.files = {f"/{path.name}": path.read_bytes() for path in Path("out").iterdir()}
    web.declared_gzip = {name for name in web.files if name.endswith(".gz")}
    assert cli("install", web.url, "--prefix", "opt").exits(0)["current"] == current() == artifact["name"]


def test_mending_a_damaged_install_keeps_the_users_files_in_it(cli, published):
    artifact = published("out")
    cli("install", "out", "--prefix", "opt").exits(0)
    Path("opt/current/model.gguf").write_text("mine")
    Path("opt/current/llama-server").unlink()
    cli("install", "out", "--prefix", "opt").exits(0)
    assert (current(), Path("opt/current/model.gguf").read_text()) == (artifact["name"], "mine")


@pytest.mark.parametrize("alone", [False, True])
def test_a_changed_byte_is_refused(cli, published, tmp_path, alone):
    good = published("out", "one")
    cli("install", good["path"], "--prefix", "opt").exits(0)
    path = Path(published("out", "two")["path"])
    path = Path(shutil.copy(path, tmp_path)) if alone else path
    whole = path.read_bytes()
    for at in (0, 4, 9, 40, len(whole) // 2, len(whole) - 6, len(whole) - 1):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        error = cli("install", path, "--prefix", "opt", "--force").exits(9).error
        assert ("damaged" if alone else "wrong sha256") in error
    path.write_bytes(whole[:-20])
    cli("install", path, "--prefix", "opt").exits(9)
    assert [current()] == os.listdir("opt/versions") == [good["name"]]
    path.write_bytes(whole)
    assert "--sha256 says" in cli("install", path, "--prefix", "opt", "--sha256", "0" * 64).exits(9).error
    assert ("No checksum" in cli("install", path, "--prefix", "opt").exits(0).said) == alone


def test_changed_evidence_is_refused(cli, published):
    artifact = published()
    beside = Path(artifact["manifest"])
    beside.write_text(beside.read_text().replace('"rows_compared": 160', '"rows_compared": 999'))
    assert "SHA256SUMS says" in cli("install", artifact["path"]).exits(9).error


def repack(source, change):
    with tarfile.open(source) as tar:
        members = [(info, tar.extractfile(info).read() if info.isreg() else None) for info in tar]
    with (
        open("repacked.tar.gz", "wb") as raw,
        gzip.GzipFile("", "wb", 6, raw, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as tar,
    ):
        for info, content in change(members):
            info.size = len(content or b"")
            tar.addfile(info, content and io.BytesIO(content))
    return "repacked.tar.gz"


def added(name, link=None):
    info = tarfile.TarInfo(name)
    if link:
        info.type, info.linkname = tarfile.SYMTYPE, link
    return lambda members: [*members, (info, None if link else b"x")]


def edited(name, old, new):
    return lambda members: [(i, c.replace(old, new) if i.name.endswith(name) else c) for i, c in members]


def test_an_archive_that_was_packed_again_with_other_content(cli, published, tmp_path, monkeypatch):
    source = published()["path"]
    for change, said in (
        (edited("llama-server", b"--port", b"--post"), "llama-server doesn't have the sha256"),
        (edited("manifest.json", b'"recipe": "demo"', b'"recipe": "dome"'), "doesn't match its name"),
        (edited("manifest.json", b'"format": 1', b'"format": 2'), "Upgrade buildtool"),
        (added("top/libggml-extra.so"), "doesn't list libggml-extra.so"),
        (added("top/../../escaped"), "is not allowed in it"),
        (added("top/out", link=str(tmp_path)), "is not allowed in it"),
    ):
        assert said in cli("install", repack(source, change), "--prefix", "opt").exits(9).error
    monkeypatch.setattr(tarballs, "MAX_BYTES", 1000)
    assert "past the limit" in cli("install", source, "--prefix", "opt").exits(9).error
    assert not os.listdir("opt/versions")
    assert not list(tmp_path.rglob("escaped"))


def test_a_kill_at_any_step_leaves_the_old_version_working(cli, published, tmp_path):
    old, new = published("out", "one"), published("out", "two")
    cli("install", old["path"], "--prefix", "opt").exits(0)
    for step in range(1, 100):
        code = killed_at(step, "install", new["path"], "--prefix", "opt")
        if code.returncode == 0:
            break
        assert (code.returncode, current()) == (-9, old["name"])
    assert step > 10
    assert current() == new["name"]
    assert set(os.listdir("opt")) - {".lock"} == {"current", "install.json", "releases", "versions"}
    assert len(os.listdir("opt/versions")) == 2
    assert cli("rollback", "--prefix", "opt").exits(0)["current"] == old["name"]


def test_a_processor_without_the_instructions_is_refused(cli, published, monkeypatch):
    artifact = published(build={"cpu": "native"})
    monkeypatch.setattr(machine_requirements, "_read_cpu_features", list)
    assert "this processor lacks" in cli("install", artifact["path"]).exits(9).error
    cli("install", artifact["path"], "--force").exits(0)


@pytest.mark.parametrize(
    ("changes", "card", "said"),
    [
        ({"glibc": "2.100"}, None, "needs glibc 2.100"),
        ({"machine": "riscv64"}, None, "it is for riscv64"),
        ({"sms": [86]}, None, "no NVIDIA GPU"),
        ({"sms": [86]}, gpu.Card("T4", 75, "580.1", 13), "fits none of this machine's cards: T4"),
        ({"sms": [86]}, gpu.Card("RTX 3090", 86, "550.1", 12), "driver 550.1 is too old"),
        ({"sms": [86], "cuda": "12.9.86", "driver": 550}, gpu.Card("A10", 86, "535.1", 12), "it needs 550"),
        ({"sms": [100], "suffixed": ["100a"]}, gpu.Card("B300", 103, "580.1", 13), "fits none"),
        ({"sms": [86]}, gpu.Card("RTX 4090", 89, "580.1", 13), ""),
    ],
)
def test_what_a_machine_must_have(published, monkeypatch, changes, card, said):
    requires = json.loads(Path(published()["manifest"]).read_text())["requires"] | {"cuda": "13.0.88"}
    monkeypatch.setattr(gpu, "list_cards", lambda: (card,) if card else ())
    reasons = machine_requirements.list_unmet_requirements(MachineRequirements(**requires | changes))
    assert [said in reason for reason in reasons] == [True] * bool(said)


@pytest.mark.parametrize("content", ["", "\0" * 40, '{"format": 2, "history": 3}'])
def test_a_damaged_history_is_recovered(cli, published, content):
    one, two = (published("out", title) for title in ("one", "two"))
    cli("install", one["path"], "--prefix", "opt").exits(0)
    Path("opt/install.json").write_text(content)
    answer = cli("install", "out", "--prefix", "opt").exits(0)
    assert (answer["release"], answer["previous_release"]) == (two["release"], one["release"])
    assert "install.json was damaged" in answer.said

    Path("opt/install.json").write_text('{"format": 3}')
    assert cli("install", one["path"], "--prefix", "opt").exits(9).error_id == "unsupported-format"
    assert current() == two["name"]


def test_releases_of_one_build_share_its_files_and_are_rolled_back(cli, published):
    def served_flags():
        return " ".join(cli("serve", "--prefix", "opt", "--print").exits(0)["command"])

    for flags in ("-ub 64", "-ub 32"):
        artifact = published("out", **with_flags(flags))
        answer = cli("install", "out", "--prefix", "opt").exits(0)
        assert flags in served_flags()
    assert (answer["versions"], len(answer["releases"])) == ([artifact["name"]], 2)
    cli("rollback", "--prefix", "opt").exits(0)
    assert "-ub 64" in served_flags()


def test_only_a_release_with_a_projector_needs_the_manifests_second_format(cli, published):
    artifact = published("out", **with_flags("-ub 64"))
    manifest = release_manifests.parse_release_manifest(Path(artifact["manifest"]).read_bytes(), "it")
    profile = manifest.settings.profiles["chat"].replace(projector="small")
    number = release_manifests.choose_format(manifest.settings.replace(profiles={"chat": profile}))
    assert (manifest.format, number) == (1, 2)

    alone = Path(shutil.copy(artifact["path"], "."))
    beside = alone.with_name(Path(artifact["manifest"]).name)
    beside.write_text(manifest.replace(format=3).to_text())
    assert cli("install", alone).exits(9).error_id == "unsupported-format"
    beside.write_text(manifest.replace(format=2).to_text())
    cli("install", alone, "--prefix", "opt").exits(0)
    assert cli("serve", "--prefix", "opt", "--print").exits(0)["verdict"] == "identical"
