"""The files that each release wrote open whole. They are in `released`, and are never edited.

No binary is recorded. Where a file names a build by its hashes, a test puts those of today's build in their place.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import registries
import requests
from interface import tour
from interface.releases import RELEASES, lost_values, recorded, recorded_json
from support import sha256

for_each_release = pytest.mark.parametrize("release", RELEASES)


def build_folder(cli, recipe):
    return Path(cli("build", recipe).exits(0)["builds"][0]["bin_dir"])


def with_hashes_of(folder, files, text):
    """Return the text with each hash of `files` replaced by that of the file of the same name in `folder`."""
    for name, old_hash in files.items():
        text = text.replace(old_hash, sha256(folder / name))
    return text


@for_each_release
def test_the_recipe_that_init_wrote(cli, mini, release, tmp_path):
    shutil.copy(recorded(release, "recipe.yaml"), tmp_path)
    (tmp_path / "patches").mkdir()
    source = f"source: {{repo: {mini.path}, commit: '{mini.first}'}}"
    (tmp_path / "local.yaml").write_text(f"extends: recipe.yaml\n{source}\n")
    plan = cli("plan", "local.yaml", "--arch", "cpu").exits(0)
    assert (plan["commit"], plan["verify"]["require"]) == (mini.first, "bitwise")


@for_each_release
def test_a_lock(cli, release, tmp_path):
    repo = tour.notes_repo(tmp_path)
    for name in ("notes.yaml", "notes.lock"):
        shutil.copy(recorded(release, name), tmp_path)
    pinned = repo.git("rev-parse", "HEAD").strip()
    repo.commit({"later.txt": "the branch has moved\n"})
    assert cli("patch", "check", "notes.yaml", "--locked").exits(0)["commit"] == pinned
    cli("lock", "notes.yaml").exits(0)
    assert (tmp_path / "notes.lock").read_text() == recorded(release, "notes.lock").read_text()


@for_each_release
def test_an_index_keeps_its_builds(cli, recipe, release, tmp_path):
    (old,) = recorded_json(release, "index.json")["builds"]
    site = tmp_path / "site"
    site.mkdir()
    shutil.copy(recorded(release, "index.json"), site)
    shutil.copy(recorded(release, "manifest.json"), site / old["manifest"]["name"])
    (site / old["archive"]["name"]).touch()
    cli("publish", recipe(**tour.ONE_SMALL_PROFILE), "--to", site).exits(0)
    kept, _ = json.loads((site / "index.json").read_text())["builds"]
    assert lost_values(kept, old) == []
    assert old["name"] in (site / "index.html").read_text()
    # The manifest is read, and the empty file that stands in for the archive is what fails.
    refusal = cli("install", site, "--name", old["name"]).exits(9).error
    assert f"{old['archive']['name']} has the wrong sha256" in refusal


@for_each_release
def test_an_install_and_its_manifest(cli, recipe, release, tmp_path):
    manifest = recorded_json(release, "manifest.json")
    first, second = recorded_json(release, "install.json")["history"]
    small = recipe(**tour.ONE_SMALL_PROFILE)
    built = build_folder(cli, small)
    for name in (first, second):
        shutil.copytree(built, tmp_path / "opt/versions" / name, symlinks=True)
    shutil.copy(recorded(release, "install.json"), tmp_path / "opt")
    manifest_text = with_hashes_of(built, manifest["files"], recorded(release, "manifest.json").read_text())
    (tmp_path / "opt/versions" / first / "published.json").write_text(manifest_text)
    (tmp_path / "opt/current").symlink_to(f"versions/{first}")
    served = cli("serve", "--prefix", "opt", "--profile", "fixture-draft", "--print").exits(0)
    assert " ".join(manifest["settings"]["profiles"]["fixture-draft"]["args"]) in " ".join(served["command"])
    assert served["verdict"] == "identical"

    (tmp_path / "opt/current").unlink()
    (tmp_path / "opt/current").symlink_to(f"versions/{second}")
    newest = cli("publish", small).exits(0)["artifacts"][0]
    assert cli("install", newest["path"], "--prefix", "opt").exits(0)["previous"] == second
    history = json.loads((tmp_path / "opt/install.json").read_text())["history"]
    # A build that has its manifest is now listed as the release that it is.
    assert history[0].startswith(f"{first}-p")
    assert history[1:] == [second, newest["release"]]


@for_each_release
def test_a_benchmark(cli, release):
    path = recorded(release, "bench.json")
    (group,) = recorded_json(release, "bench.json")["groups"]
    comparison = cli("compare", path, path).exits(0)
    assert (comparison["changes"], comparison["same_machine"]) == ([], True)
    (row,) = (row for row in group["rows"] if (row["arm"], row["state"]) == ("candidate", "fresh"))
    (speed,) = (change["a"] for change in comparison["speeds"])
    assert speed["decode_tps"] == row["engine_tps"]["median"]
    assert speed["prefill_tps"] == row["prefill_tps"]["median"]


def test_a_kernel_selection(cli, recipe, tmp_path):
    shutil.copytree(build_folder(cli, recipe()), tmp_path / "bin", symlinks=True)
    shutil.copy(recorded("51f2d25", "kernels.json"), tmp_path / "bin")
    words = ("serve", "--binary", tmp_path / "bin/llama-server", "--print", "--target")
    cli(*words, "fixture:dense").exits(0)
    assert "Q2_0" in cli(*words, "fixture:biased").exits(6).error


def test_the_configuration(cli, recipe, tmp_path):
    path = tmp_path / "config/buildtool/config.yaml"
    path.parent.mkdir(parents=True)
    shutil.copy(recorded("51f2d25", "config.yaml"), path)
    checks = {check["name"]: check["detail"] for check in cli("doctor", recipe())["checks"]}
    assert "sccache" in checks["cache"]


def test_a_recorded_difference(cli, recipe, patches, home):
    """The build is harmless, so nothing but the record can count against it."""
    (path,) = recorded("99c145e", "").glob("difference-*.json")
    old = json.loads(path.read_text())
    reference = build_folder(cli, recipe())
    patches.after_each_row("harmless", tour.HARMLESS.format(1))
    patched = recipe(**tour.ONE_SMALL_PROFILE)
    candidate = build_folder(cli, patched)
    (artifact,) = cli("publish", patched).exits(0)["artifacts"]
    text = with_hashes_of(reference, old["reference"]["files"], path.read_text())
    changed_files = dict(old["candidate"]["files"].items() - old["reference"]["files"].items())
    text = with_hashes_of(candidate, changed_files, text)
    # 99c145e filed evidence under this digest of the build's files.
    hashes = sorted(sha256(candidate / name) for name in old["candidate"]["files"])
    folder = home / "evidence" / hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:24]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / path.name).write_text(text)

    assert "SWITCH=1" in cli("publish", patched).exits(9).error
    # Whatever this check's own verdict is, it attaches the known differences to the manifest.
    cli("verify", artifact["path"], "--reference", reference / "llama-server", "--attach")
    evidence = json.loads(Path(artifact["manifest"]).read_text())["evidence"]
    (difference,) = (result for entry in evidence for result in entry["results"] if result["variant"])
    assert lost_values(difference, json.loads(text)["results"][0]) == []


def test_the_builds_that_update_rolled_back(cli, recipe, patches, tmp_path):
    old = recorded_json("99c145e", "update.json")
    ((old_name, reason),) = old["rejected"].items()
    cli("publish", recipe(**tour.ONE_SMALL_PROFILE), "--to", "site").exits(0)
    cli("install", "site", "--prefix", "opt").exits(0)
    patches.after_each_row("harmless", tour.HARMLESS.format(1))
    (newer,) = cli("publish", recipe(**tour.ONE_SMALL_PROFILE), "--to", "site").exits(0)["artifacts"]
    text = recorded("99c145e", "update.json").read_text().replace(old_name, newer["name"])
    (tmp_path / "opt/update.json").write_text(text)
    answer = cli("update", "site", "--prefix", "opt").exits(0)
    assert (answer["status"], answer["build"], answer["reason"]) == ("held", newer["name"], reason)
    assert lost_values(json.loads((tmp_path / "opt/update.json").read_text()), json.loads(text)) == []


def upload_blob(url, content):
    """Put a blob into the repository whose API is at `url`, and return its digest."""
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
    location = requests.post(f"{url}/blobs/uploads/").headers["Location"]
    requests.put(location, params={"digest": digest}, data=content).raise_for_status()
    return digest


def test_the_base_that_a_registry_is_pinned_to(cli, recipe, registry, repository, base):
    """The pin names a copy of the default base, so an image shows which of the two it was put on."""
    pinned_name = f"{registry.host}/pinned:latest"
    registries.skopeo("copy", registries.by_digest(base), f"docker://{pinned_name}")
    old_image = recorded_json("99c145e", "base.json")["image"]
    new_image = f"{pinned_name}@{registries.inspect(pinned_name)['Digest']}"
    content = recorded("99c145e", "base.json").read_text().replace(old_image, new_image).encode()
    url = f"http://{registry.host}/v2/{repository.rpartition('/')[2]}"
    artifact = recorded_json("99c145e", "base.oci.json")
    upload_blob(url, b"{}")
    artifact["layers"][0] |= {"digest": upload_blob(url, content), "size": len(content)}
    headers = {"Content-Type": artifact["mediaType"]}
    requests.put(f"{url}/manifests/base.json", data=json.dumps(artifact), headers=headers).raise_for_status()

    (published,) = cli("publish", recipe(**tour.ONE_SMALL_PROFILE), "--to", repository).exits(0)["artifacts"]
    labels = registries.inspect(published["image"])["Labels"]
    assert labels["org.opencontainers.image.base.name"].startswith(f"{registry.host}/pinned")
