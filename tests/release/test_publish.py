import json
import os
import re
import shutil
import tarfile
import time
from pathlib import Path

import pytest
from support import run, with_flags

from buildtool.errors import SmokeError
from buildtool.release.destinations import FolderDestination
from buildtool.release.publishing import fetching
from buildtool.targets import resolve

pytestmark = pytest.mark.compile

FLIP = "((uint32_t *)row)[1] ^= 1;"


def test_an_archive_runs_elsewhere_and_carries_its_evidence(
    cli, recipe, patches, tmp_path, fresh_home, copy_models
):
    copy_models(fresh_home)
    name = patches.harmless()
    (tmp_path / "template.jinja").touch()
    env = {
        "HF_TOKEN": "hunter2",
        "my_apikey": "hunter2",
        "LIST": f"lib:{tmp_path}/lib",
        "FILE": str(tmp_path / "template.jinja"),
    }
    profiles = {"p": {"target": "m", "args": "--api-key hunter2 -c 2048", "env": env}}
    artifact = cli("publish", recipe(models={"m": {"fixture": "dense"}}, profiles=profiles)).exits(0)[
        "artifacts"
    ][0]
    archive = Path(artifact["path"])
    assert archive.parent == tmp_path / "artifacts"
    assert run("sha256sum", "--check", "SHA256SUMS", cwd=archive.parent).count(": OK") == 2
    page = (archive.parent / "index.html").read_text()
    assert all(word in page for word in (archive.name, time.strftime("%Y-%m-"), "dense-q4_k_m.gguf"))
    assert f"{artifact['sha256']}  {archive.name}" in (archive.parent / "SHA256SUMS").read_text()

    text = Path(artifact["manifest"]).read_text()
    assert "hunter2" not in text
    assert str(tmp_path.parent) not in text
    manifest = json.loads(text)
    assert (manifest["format"], manifest["source"]["patches"][0]["name"]) == (1, name)
    (evidence,) = manifest["evidence"]
    assert (evidence["results"][0]["verdict"], evidence["results"][0]["rows_compared"]) == ("identical", 160)
    assert evidence["results"][0]["loaded"]["candidate"] == manifest["files"]
    assert (manifest["verified"], manifest["archive_smoke"][0]["status"]) == (True, "passed")
    versions = re.findall(r"GLIBC_2\.(\d+)", run("objdump", "-p", *fresh_home.glob("builds/*/bin/*")))
    assert manifest["requires"]["glibc"] == f"2.{max(map(int, versions))}"
    assert evidence["candidate"]["key"] == manifest["build"]["key"]

    shutil.rmtree(fresh_home)
    cli("install", archive, "--prefix", "opt").exits(0)
    run("opt/current/llama-server", "--version")
    copy_models(fresh_home)
    with tarfile.open(archive) as tar:
        assert {Path(member).parts[0] for member in tar.getnames()} == {manifest["name"]}
    run("tar", "xf", archive)
    assert (tmp_path / manifest["name"] / "licenses/LICENSE").is_file()
    cli("smoke", "--binary", tmp_path / manifest["name"] / "llama-server", "--target", "fixture:dense").exits(
        0
    )


def test_a_rerun_is_safe_and_other_bytes_are_never_replaced(cli, recipe, patches):
    patches.harmless()
    first = cli("publish", recipe(), "--to", "out").exits(0)
    again = cli("publish", recipe(), "--to", "out").exits(0)
    assert again["artifacts"] == first["artifacts"]
    assert "stored outcomes" in again.said
    archive = Path(first["artifacts"][0]["path"])
    archive.write_bytes(b"other")
    assert cli("publish", recipe(), "--to", "out").exits(9).error_id == "published-with-other-bytes"
    assert archive.read_bytes() == b"other"


def test_a_build_that_differs_is_refused(cli, recipe, patches, tmp_path):
    planted = patches.after_each_row("bit", FLIP)
    answer = cli("publish", recipe()).exits(9)
    assert (answer["artifacts"], answer["verdict"], answer["culprit"]) == ([], "differs", planted)
    assert not (tmp_path / "artifacts").exists()


def test_a_verdict_fits_only_its_own_conditions(cli, recipe, patches):
    patches.after_each_row("switch", f'if (getenv("SWITCH"))\n{FLIP}')
    cli("publish", recipe()).exits(0)
    cli("publish", recipe(verify={"variants": [{"SWITCH": "1"}]})).exits(9)


def test_an_old_pass_does_not_outlive_a_new_failure(cli, recipe, patches, tmp_path):
    patches.insert(
        "fuse", "server/main.c", "/* before loading */", f'if (!access("{tmp_path}/fuse", 0)) abort();'
    )
    cli("verify", recipe()).exits(0)
    (tmp_path / "fuse").touch()
    cli("verify", recipe()).exits(6)
    assert "Aborted" in cli("publish", recipe()).exits(9).error


def test_a_race_that_was_seen_once_is_remembered(cli, recipe, patches, tmp_path):
    patches.after_each_row(
        "race", f'if (!access("{tmp_path}/racy", 0))\nrow[1] += getpid() % 4096 / 8192.0f;'
    )
    cli("verify", recipe()).exits(0)
    (tmp_path / "racy").touch()
    cli("verify", recipe(), "--variant", "A=1").exits(7)
    (tmp_path / "racy").unlink()
    assert "disagree with itself" in cli("publish", recipe()).exits(9).error
    cli("verify", recipe()).exits(0)
    cli("publish", recipe()).exits(0)


@pytest.mark.publishes_afresh
def test_the_same_build_packs_to_the_same_bytes(cli, published, tmp_path):
    first = published("out")
    os.utime(Path(cli("build", tmp_path / "demo.yaml")["builds"][0]["bin_dir"], "llama-server"), (1, 1))
    assert published("elsewhere")["sha256"] == first["sha256"]


def test_native_code_is_named_as_such(published):
    artifact = published(build={"cpu": "native"})
    assert "-native-" in artifact["name"]
    assert json.loads(Path(artifact["manifest"]).read_text())["requires"]["cpu_features"]


def test_a_build_that_works_only_in_the_store_is_refused(cli, recipe, patches, tmp_path):
    code = 'if (!strstr(argv[0], "/builds/"))\nreturn 1;'
    patches.insert("rooted", "server/main.c", "/* before loading */", code)
    assert cli("publish", recipe()).exits(9).error_id == "archive-not-relocatable"
    assert not (tmp_path / "artifacts").exists()


def test_files_that_are_not_ours_are_left_alone(cli, published, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("mine")
    published("site")
    assert (tmp_path / "site/index.html").read_text() == "mine"
    (tmp_path / "site/index.json").write_text("[1]")
    assert (
        cli("publish", "--from", published("out")["path"], "--to", "site").exits(9).error_id
        == "release-document-foreign"
    )
    assert (tmp_path / "site/index.json").read_text() == "[1]"


def test_merged_folders_are_carried_to_one_place(cli, published, tmp_path):
    names = [published(f"jobs/{word}", word)["name"] for word in ("one", "two")]
    cli("publish", "--from", "jobs", "--to", "all").exits(0)
    assert [
        build["name"] for build in json.loads((tmp_path / "all/index.json").read_text())["builds"]
    ] == names
    assert run("sha256sum", "--check", "SHA256SUMS", cwd=tmp_path / "all").count(": OK") == 4


def test_a_lost_index_or_list_of_sums_is_made_again(cli, published, tmp_path):
    def read_files():
        entries = json.loads(index.read_text())["builds"]
        return [entry | {"published": None} for entry in entries], sums.read_bytes()

    # The order is neither that of the files' ages nor, for long, that of their names.
    *_, last = (published("site", title) for title in ("one", "two", "harmless", "one", "two"))
    index, sums = tmp_path / "site/index.json", tmp_path / "site/SHA256SUMS"
    whole = read_files()
    for path, size in ((index, 0), (index, 500), (index, None), (sums, 0)):
        path.unlink() if size is None else path.write_bytes(path.read_bytes()[:size])
        if size == 500:
            assert cli("install", "site").exits(9).error_id == "index-damaged"
        cli("publish", "--from", last["path"], "--to", "site").exits(0)
        assert read_files() == whole


def test_the_users_own_lines_in_the_list_of_sums_stay(published, tmp_path):
    lines = ["# Our models", f"SHA256 (a.gguf) = {'a' * 64}", f"{'b' * 64}  elsewhere.gguf"]
    sums = tmp_path / "site/SHA256SUMS"
    sums.parent.mkdir()
    sums.write_text("".join(f"{line}\n" for line in lines))
    artifact = published("site")
    assert {*lines, f"{artifact['sha256']}  {artifact['name']}.tar.gz"} < set(sums.read_text().splitlines())


def listed_releases(place):
    return [entry["release"] for entry in json.loads(Path(place, "index.json").read_text())["builds"]]


def test_other_flags_make_another_release_of_the_same_archive(published):
    first = published("site", **with_flags("-ub 64"))
    first_manifest = Path(first["manifest"]).read_bytes()
    second = published("site", **with_flags("-ub 32"))
    assert (second["name"], second["path"]) == (first["name"], first["path"])
    assert listed_releases("site") == [first["release"], second["release"]]
    assert Path(first["manifest"]).read_bytes() == first_manifest
    assert run("sha256sum", "--check", "SHA256SUMS", cwd="site").count(": OK") == 3
    assert fetching.fetch_build(first["path"]).release_manifest.release == second["release"]
    assert fetching.fetch_build(first["manifest"]).release_manifest.release == first["release"]

    assert published("site", **with_flags("-ub 64")) == first
    assert listed_releases("site") == [second["release"], first["release"]]
    assert fetching.fetch_build("site").release_manifest.release == first["release"]


def test_a_mirror_never_shows_an_older_release_last(cli, published, monkeypatch):
    releases = [published("site", title)["release"] for title in ("one", "two")]
    cli("publish", "--from", "site", "--to", "mirror").exits(0)
    monkeypatch.setattr(FolderDestination, "put", lambda *_: pytest.fail("nothing has changed"))
    cli("publish", "--from", "site", "--to", "mirror").exits(0)
    assert listed_releases("mirror") == releases


def test_a_difference_counts_against_every_release_of_its_build(cli, recipe, patches, home):
    patches.after_each_row("switch", f'if (getenv("SWITCH"))\n{FLIP}')
    cli("publish", recipe(**with_flags("-ub 64"))).exits(0)
    with pytest.MonkeyPatch.context() as elsewhere:
        elsewhere.setattr(resolve, "why_cannot_run", lambda built: SmokeError("Not run.", "", id="no-card"))
        (second,) = cli("publish", recipe(**with_flags("-ub 32")), "--allow-unverified").exits(0)["artifacts"]
    cli("verify", second["path"], "--attach", "--variant", "SWITCH=1").exits(7)
    shutil.rmtree(home / "evidence")
    cli("publish", recipe(**with_flags("-ub 16")))
    entries = json.loads(Path("artifacts/index.json").read_text())["builds"]
    assert [(entry["verified"], entry["verdict"]) for entry in entries] == [(False, "differs")] * 3
    run("sha256sum", "--check", "--strict", "SHA256SUMS", cwd="artifacts")
