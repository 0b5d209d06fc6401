"""Publishing to a real registry, judged by skopeo and umoci."""

import json
import os
import re
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import overlap
import pytest
import registries
import requests
from registries import PASSWORD, USER, Base, Container, Fault, basic, inspect, skopeo
from support import Series, free_port, program, run, sha256

from buildtool.errors import UsageError
from buildtool.net import http_client
from buildtool.recipe.schema import Model, Profile, Verify
from buildtool.release import destinations
from buildtool.release.archives.published_checks import PublishedChecks
from buildtool.release.archives.release_manifests import parse_release_manifest
from buildtool.release.oci import container_start
from buildtool.release.oci.address import ImageAddress
from buildtool.release.publishing import fetching, publisher

DIGEST = f"sha256:{'0' * 64}"


@pytest.fixture
def local(published):
    """A verified build in the folder `artifacts`."""
    return published()


@pytest.fixture
def proxy(registry, repository):
    """A proxy before the registry. Its `place` is the fixture `repository`, reached through it."""
    with registries.proxy_before(registry) as server:
        server.place = repository.replace(registry.host, server.host)
        yield server


def carry(cli, to, *words):
    return cli("publish", "--from", "artifacts", "--to", to, *words)


def tags(place):
    return json.loads(skopeo("list-tags", place.replace("oci:", "docker:")))["Tags"]


def has_tags(registry, place):
    return (
        registry.storage / "docker/registry/v2/repositories" / place.split("/")[-1] / "_manifests"
    ).exists()


@pytest.mark.services
@pytest.mark.publishes_afresh
def test_an_image_holds_the_verified_files_and_runs_on_its_own(cli, published, repository, base, tmp_path):
    # Like llama-server, it then takes its port from a variable, and has a default that is not 8080.
    series = Series(tmp_path / "patches-harmless")
    source = series.read("server/main.c").replace(
        "/* before each request */", 'if (getenv("never")) abort();'
    )
    port = 'port = port ?: atoi(getenv("LLAMA_ARG_PORT") ?: "9931");'
    series.write("port", "server/main.c", source.replace("/* before loading */", port))
    artifact = published(repository)
    assert artifact["verified"]
    facts = inspect(artifact["image"])
    assert facts["Layers"] == [*inspect(base)["Layers"], f"sha256:{artifact['sha256']}"]
    assert facts["Labels"]["org.opencontainers.image.base.digest"] == base.partition("@")[2]
    container = Container(artifact["image"], tmp_path / "container")
    folder = container.root / artifact["name"]
    hashes = json.loads((folder / "manifest.json").read_text())["files"]
    assert "llama-server" in hashes
    assert {name: sha256(folder / name) for name in hashes} == hashes
    assert container.process["user"]["uid"] == 65534
    assert len(container.serve({"prompt": "hello", "n_predict": 4})["tokens"]) == 4


@pytest.mark.services
def test_each_profile_of_each_release_has_an_image_and_the_tags_follow_the_publisher(
    cli, published, repository, tmp_path
):
    def publish(micro_batch):
        profiles = {
            "keyed": {"target": "m", "args": "-c 512 --api-key hunter2 --host 0.0.0.0"},
            "default": {"target": "m", "args": f"-c 512 -ub {micro_batch}", "env": {"SWITCH": "1"}},
        }
        return published(repository, models={"m": {"fixture": "dense"}}, profiles=profiles)

    def config(tag):
        return inspect(f"{repository.removeprefix('oci://')}:{tag}", "--config", "--raw")["config"]

    first, second, kind = publish(64), publish(32), f"demo-cpu-{os.uname().machine}"
    assert config(first["release"])["Cmd"] == ["-m", "/models/m.gguf", "-c", "512", "-ub", "64"]
    assert "SWITCH=1" in config(first["release"])["Env"]
    assert config(kind) == config(first["name"]) == config(second["release"]) != config(first["release"])
    assert inspect(first["image"])["Layers"] == inspect(second["image"])["Layers"]
    assert fetching.fetch_build(f"oci://{first['image']}").release_manifest.release == first["release"]
    assert publish(64) == first
    assert config(kind) == config(first["name"]) == config(first["release"])

    keyed = Container(f"{repository.removeprefix('oci://')}:{kind}.keyed", tmp_path / "container")
    assert keyed.config["Labels"]["buildtool.release"] == first["release"]
    assert "hunter2" not in json.dumps(keyed.config)
    refusal = subprocess.run(keyed.command("--help", LLAMA_API_KEY=""), capture_output=True, text=True)
    assert (refusal.returncode, refusal.stdout, "-e LLAMA_API_KEY" in refusal.stderr) == (1, "", True)
    assert "--port" in run(*keyed.command("--help", LLAMA_API_KEY="secret"))


def test_a_profile_finds_its_files_in_the_models_folder():
    models = {
        "a": Model(path="/home/me/big/model.gguf"),
        "b": Model(url="https://example.invalid/small/model.gguf?download=1"),
        "c": Model(hf="me/repo/q4/eyes%.gguf"),
    }
    args = "--chat-template-file /home/me/chat.jinja --hf-token hunter2 --port 1"
    env = {"CUDA_VISIBLE_DEVICES": "2", "MY_TOKEN": "hunter2"}
    profile = Profile(target="a", draft="b", projector="c", args=args, env=env)
    settings = PublishedChecks.from_recipe_sections({"p": profile}, models, Verify())
    (command,) = container_start.list_profile_commands(settings)
    assert command.files == ("a/model.gguf", "b/model.gguf", "eyes%.gguf", "chat.jinja")
    assert (" ".join(command.args), command.env) == (
        "-m /models/a/model.gguf -md /models/b/model.gguf --mmproj /models/eyes%.gguf --chat-template-file chat.jinja",
        {},
    )


@pytest.mark.services
def test_a_base_of_nvidias_demands_no_newer_driver_than_the_build(local, repository, tmp_path):
    """A CPU build whose manifest names a CUDA version stands in for a CUDA build."""
    made = Base(tmp_path / "base")
    for name in ("compat/libcuda.so.570.86.10", "lib64/libcudart.so.12"):
        made.insert(local["manifest"], f"/usr/local/cuda-12.8/{name}")
    demand = "NVIDIA_REQUIRE_CUDA=cuda>=12.8 brand=tesla,driver>=535,driver<536"
    run("umoci", "config", "--image", made.image, "--config.env", demand)
    place = destinations.open_destination(
        repository, made.push(f"{repository.removeprefix('oci://')}/base:1")
    )
    manifest = parse_release_manifest(Path(local["manifest"]).read_bytes(), "")
    manifest = manifest.replace(requires=manifest.requires.replace(cuda="12.8.1"))
    release = publisher.PreparedRelease(manifest, {manifest.archive.name: Path(local["path"])})
    container = Container(publisher.publish_release(place, release).image, tmp_path / "container")
    assert [each for each in container.process["env"] if "REQUIRE" in each] == [
        "NVIDIA_REQUIRE_CUDA=cuda>=12.0"
    ]
    assert [path.name for path in container.root.glob("usr/local/cuda-12.8/*/*")] == ["libcudart.so.12"]


@pytest.mark.services
def test_two_state_folders_that_publish_at_once_are_both_listed(cli, published, proxy, repository, tmp_path):
    first, second = published("one", "one"), published("two", "two")
    # The second run starts just as the first is about to write the index.
    overlap.publish_overlapping(proxy, proxy.place, "PUT .*/manifests/index.json", tmp_path)
    cli("publish", "--from", repository, "--to", "back").exits(0)
    listed = json.loads(Path("back/index.json").read_text())["builds"]
    assert [entry["release"] for entry in listed] == [first["release"], second["release"]]
    assert second["name"] in inspect(f"{repository[6:]}:demo-cpu-{os.uname().machine}")["Labels"].values()


@pytest.mark.services
@pytest.mark.publishes_afresh
def test_the_manifest_is_a_referrer_and_evidence_changes_no_digest(
    cli, recipe, published, repository, registry
):
    def attached():
        name, digest = re.fullmatch(r"(.*):.*@(.*)", artifact["image"]).groups()
        (listed,) = inspect(f"{name}:{digest.replace(':', '-')}", "--raw")["manifests"]
        referrer = inspect(f"{name}@{listed['digest']}", "--raw")
        assert referrer["subject"]["digest"] == digest
        return json.loads(registry.blob(referrer["layers"][0]["digest"]).read_text())

    artifact = published(repository)
    before = attached()
    assert (before["verdict"], before["archive"]["sha256"]) == ("identical", artifact["sha256"])
    reference = Path(cli("build", recipe("unpatched"))["builds"][0]["bin_dir"], "llama-server")
    other = ("--target", "fixture:draft", "--reference", reference)
    cli("verify", f"oci://{artifact['image']}", "--attach", *other).exits(0)
    assert len(attached()["evidence"]) > len(before["evidence"])
    assert artifact["image"].endswith(inspect(artifact["image"].partition("@")[0])["Digest"])


@pytest.mark.services
@pytest.mark.publishes_afresh
def test_the_same_build_gives_the_same_digest(cli, published, local, repository, tmp_path, monkeypatch):
    first = published(repository)
    assert published(repository) == first
    monkeypatch.setenv("BUILDTOOL_HOME", str(tmp_path / "elsewhere"))
    (copied,) = carry(cli, f"{repository}/copy").exits(0)["artifacts"]
    assert copied["image"] == first["image"].replace(":demo-", "/copy:demo-")
    cli("publish", "--from", repository, "--to", "back").exits(0)
    assert sha256(tmp_path / "back" / Path(local["path"]).name) == local["sha256"]


@pytest.mark.services
def test_install_reads_it_back(cli, published, repository, registry, tmp_path, monkeypatch):
    one, two = published(repository, "one"), published(repository, "two")
    moving = f"{repository}:demo-cpu-{os.uname().machine}"
    assert two["image"].endswith(inspect(moving.removeprefix("oci://"))["Digest"])
    for given, expected in (
        (repository, two),
        (f"oci://{one['image']}", one),
        (moving, two),
        (f"{repository}:{one['name']}", one),
        (two["path"], two),
    ):
        answer = cli("install", given).exits(0)
        assert (answer["current"], answer["verdict"]) == (expected["name"], "identical")
    assert "has no tag or digest nothing" in cli("install", f"{repository}:nothing").exits(9).error
    assert cli("install", f"{repository}:index.json").exits(9).error_id == "registry-reference-not-a-build"
    assert cli("install", f"{repository}/empty").exits(9).error_id == "index-empty"

    monkeypatch.setenv("BUILDTOOL_HOME", str(tmp_path / "elsewhere"))
    blob = registry.blob(one["sha256"])
    whole = blob.read_bytes()
    try:
        blob.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        assert "wrong sha256" in cli("install", f"oci://{one['image']}").exits(9).error
    finally:
        blob.write_bytes(whole)


@pytest.mark.services
def test_a_tag_of_the_base_is_looked_up_once(cli, published, local, repository, tmp_path):
    def base_of(*words):
        image = carry(cli, repository, *words).exits(0)["artifacts"][-1]["image"]
        return f"{tag}@{inspect(image)['Labels']['org.opencontainers.image.base.digest']}"

    tag, made = f"{repository.removeprefix('oci://')}/base:1", Base(tmp_path / "base")
    old = made.push(tag, "--format", "v2s2")
    assert base_of("--base-image", tag) == old
    new = made.insert(local["manifest"], "/etc/note").push(tag)
    published("artifacts", "one")
    assert base_of("--base-image", tag) == base_of() == old != new
    assert base_of("--base-image", new) == base_of("--base-image", tag) == new


@pytest.mark.services
def test_a_base_for_several_machines(cli, local, repository, registry, base):
    def publish_on(*architectures):
        own = {"mediaType": "application/vnd.oci.image.manifest.v1+json", "digest": base.partition("@")[2]}
        own["size"] = registry.blob(own["digest"]).stat().st_size
        index = {"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json"}
        index["manifests"] = [own | {"platform": {"os": "linux", "architecture": a}} for a in architectures]
        url = f"http://{registry.host}/v2/base/manifests/{len(architectures)}"
        requests.put(url, json=index, headers={"Content-Type": index["mediaType"]}).raise_for_status()
        return carry(cli, repository, "--base-image", f"{registry.host}/base:{len(architectures)}")

    assert "is not available for linux/" in publish_on("s390x").exits(9).error
    (artifact,) = publish_on("s390x", inspect(base)["Architecture"]).exits(0)["artifacts"]
    assert inspect(artifact["image"])["Layers"][:-1] == inspect(base)["Layers"]


@pytest.mark.services
@pytest.mark.publishes_afresh
def test_a_library_that_the_base_lacks_goes_along(published, repository, tmp_path):
    artifact = published(repository, build={"cmake": {"CMAKE_EXE_LINKER_FLAGS": "-Wl,--no-as-needed -lgomp"}})
    container = Container(artifact["image"], tmp_path / "container")
    assert [path.name for path in container.root.glob("libraries-*/lib*")] == ["libgomp.so.1"]
    assert "--port" in run(*container.command("--help"))


@pytest.mark.services
def test_a_base_that_could_not_run_the_build(cli, local, repository, registry, tmp_path):
    def refusal():
        pushed = made.push(f"{repository.removeprefix('oci://')}/base:1")
        return carry(cli, repository, "--base-image", pushed).exits(9).error

    made = Base(tmp_path / "base")
    # A library that defines other versions of symbols stands in for an old glibc.
    made.insert(f"/{made.libc.with_name('libdl.so.2')}", f"/{made.libc}")
    assert "its libc.so.6 has no GLIBC_2." in refusal()
    made.insert("--whiteout", f"/{made.libc}")
    assert "it has no libc.so.6" in refusal()
    made.insert("--whiteout", "/usr")
    assert "/ld-linux" in refusal()
    assert not has_tags(registry, repository)


@pytest.mark.services
def test_what_is_refused_before_a_build(cli, recipe, repository, registry, fresh_home):
    def refusal(code, to, *words):
        return cli("publish", recipe(), "--to", to, *words).exits(code).error

    assert "doesn't exist" in refusal(9, repository, "--base-image", f"{registry.host}/base:none")
    assert "got no answer" in refusal(9, f"oci://127.0.0.1:{free_port()}/llama")
    assert "the repository alone" in refusal(2, f"{repository}:latest")
    assert "lower case" in refusal(2, f"oci://{registry.host}/Llama")
    assert "hunter2" not in refusal(2, f"oci://me:hunter2@{registry.host}/llama")
    assert "applies only when publishing to a container registry" in refusal(
        2, "site", "--base-image", f"{registry.host}/base"
    )
    assert not list(fresh_home.glob("builds/*"))


@pytest.mark.services
def test_a_run_that_is_cut_off_at_any_tag_is_finished_by_the_next(cli, local, repository, monkeypatch):
    def request(method, url, **given):
        if method == "PUT" and "/manifests/" in url:
            written.append(url)
            if len(written) == cut:
                raise http_client.NetworkError("cut off")
        return real(method, url, **given)

    real, written, cut = http_client.send_request, [], 0
    monkeypatch.setattr(http_client, "send_request", request)
    whole = carry(cli, repository).exits(0)["artifacts"][0]["image"].partition("@")[2]
    count, expected = len(written), sorted(tags(repository))
    assert count > 5
    for cut in range(1, count + 1):
        written.clear()
        place = f"{repository}/{cut}"
        answer = carry(cli, place)
        # The last write only frees the lease.
        assert "cut off" in answer.exits(9).error if cut < count else answer.exits(0)
        assert carry(cli, place).exits(0)["artifacts"][0]["image"].endswith(whole)
        assert sorted(tags(place)) == expected


UPLOAD = "PUT .*/blobs/uploads/"
FAULTS = {
    "429 to the first POST": Fault("POST", 429, "TOOMANYREQUESTS"),
    "429 to a later POST": Fault("POST", 429, "TOOMANYREQUESTS", retry_after=20, after=2),
    "429 to an upload": Fault(UPLOAD, 429, "TOOMANYREQUESTS", after=1),
    "429 to a manifest": Fault("PUT .*/manifests/", 429, "TOOMANYREQUESTS"),
    "a forgotten upload": Fault(UPLOAD, 404, "BLOB_UPLOAD_UNKNOWN", after=1),
    "a blob that is not seen yet": Fault("PUT .*/manifests/", 400, "MANIFEST_BLOB_UNKNOWN"),
    "502 to uploads for two seconds": Fault(UPLOAD, 502, seconds=2),
    "502 to everything for two seconds": Fault("", 502, after=20, seconds=2),
    "502 to an upload that arrived": Fault(UPLOAD, 502, arrives=True),
    "a dropped connection": Fault(UPLOAD, None, after=1),
}


@pytest.mark.services
def test_publishing_succeeds_through_each_fault(cli, local, repository, proxy, monkeypatch, clock, tmp_path):
    monkeypatch.setattr("buildtool.net.retrying.sleep", time.sleep)
    digest = carry(cli, repository).exits(0)["artifacts"][0]["image"].partition("@")[2]
    for number, (name, fault) in enumerate(FAULTS.items()):
        proxy.faults = [fault := replace(fault)]
        (artifact,) = carry(cli, f"{proxy.place}/{number}").exits(0)["artifacts"]
        assert fault.began, name
        assert time.monotonic() >= fault.began + max(0.5, fault.seconds, fault.retry_after or 0), name
        assert artifact["image"].endswith(digest), name
        assert sorted(tags(f"{repository}/{number}")) == sorted(tags(repository)), name
    # skopeo checks every blob against its digest.
    Container(artifact["image"], tmp_path / "container")
    uploads = [line.partition("?")[0] for line in proxy.requests if re.match(UPLOAD, line)]
    assert len(set(uploads)) == len(uploads)


@pytest.mark.services
def test_a_fault_that_lasts_is_named_for_what_it_is(cli, local, proxy, retry_pauses):
    for fault, error_id in (
        (Fault(UPLOAD, 429, seconds=1000), "registry-rate-limit"),
        (Fault("HEAD .*/blobs/", 502, seconds=1000), "registry-server-error"),
        (Fault(UPLOAD, 404, seconds=1000), "registry-upload-lost"),
    ):
        proxy.faults = [fault]
        retry_pauses.clear()
        answer = carry(cli, proxy.place).exits(9)
        assert (answer.error_id, len(retry_pauses)) == (error_id, 6)
        assert "Check the address" not in answer.error


@pytest.mark.services
def test_a_publish_with_nothing_to_do_pulls_no_manifest_and_writes_nothing(
    cli, published, proxy, base, registry, tmp_path, monkeypatch
):
    def pulls():
        proxy.requests.clear()
        carry(cli, proxy.place, "--base-image", base.replace(registry.host, proxy.host)).exits(0)
        return [line for line in proxy.requests if re.match("GET .*/manifests/|PUT", line)]

    published("artifacts", "one"), published("artifacts", "two")
    assert pulls()
    assert pulls() == []
    # Another state folder has to fetch a manifest once.
    monkeypatch.setenv("BUILDTOOL_HOME", str(tmp_path / "elsewhere"))
    first_pulls = pulls()
    assert len(first_pulls) == len(set(first_pulls)) and not any("PUT" in line for line in first_pulls)
    assert pulls() == []


@pytest.mark.services
def test_a_password_from_each_place_that_docker_keeps_one(cli, local, repository, tmp_path, monkeypatch):
    def publish(**config):
        if config:
            path.write_bytes(b"\xef\xbb\xbf" + json.dumps(config, indent=1).replace("\n", "\r\n").encode())
        answer = carry(cli, f"oci://{private.host}/llama")
        assert "hunter2" not in answer.said and basic() not in answer.said
        return answer

    run(program("htpasswd"), "-Bbc", "-C", "4", "users", USER, PASSWORD)
    auth = {"htpasswd": {"realm": "test", "path": tmp_path / "users"}}
    path = Path(os.environ["DOCKER_CONFIG"], "config.json")
    with registries.registry(tmp_path / "private", auth=auth) as private:
        host, wrong = private.host, {private.host: {"auth": basic("hunter2-old")}}
        assert f"docker login {host}" in publish().exits(9).error
        skopeo("login", "--authfile", path, "--username", USER, "--password", PASSWORD, host)
        publish().exits(0)
        assert cli("install", f"oci://{host}/llama").exits(0)["current"] == local["name"]
        assert "doesn't let me push" in publish(auths=wrong).exits(9).error
        publish(auths={f"https://{host}/v1/": {"auth": basic()}}).exits(0)

        helper = tmp_path / "bin/docker-credential-test"
        helper.parent.mkdir()
        login = json.dumps({"ServerURL": host, "Username": USER, "Secret": PASSWORD}, ensure_ascii=False)
        helper.write_text(f'#!/bin/sh\n[ "$1 $(cat)" = "get {host}" ] && echo \'{login}\'\n')
        helper.chmod(0o755)
        monkeypatch.setenv("PATH", f"{helper.parent}:{os.environ['PATH']}")
        publish(auths={host: {}}, credsStore="test").exits(0)
        publish(auths=wrong, credsStore="absent", credHelpers={host: "test"}).exits(0)
        assert "docker-credential-absent can't be run" in publish(credsStore="absent").exits(9).error
        helper.write_text("#!/bin/sh\necho credentials not found in native keychain; exit 1\n")
        assert publish(credsStore="test").exits(9).error_id == "registry-login-missing"
        assert publish(auths={host: {"auth": "hunter2"}}).exits(9).error_id == "docker-config-invalid"

        # skopeo and Podman keep their logins in files of their own. A stale login of Docker's is passed over.
        (tmp_path / "run").mkdir()
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "run"))
        with monkeypatch.context() as patch:
            # With this variable, skopeo would write to Docker's file.
            patch.delenv("DOCKER_CONFIG")
            patch.setenv("HOME", str(tmp_path))
            skopeo("login", "--username", USER, "--password", PASSWORD, host)
        publish(auths=wrong).exits(0)
        publish(credsStore="absent").exits(0)
        lasting = tmp_path / "config/containers/auth.json"
        os.renames(tmp_path / "run/containers/auth.json", lasting)
        publish(auths={}).exits(0)
        monkeypatch.setenv("REGISTRY_AUTH_FILE", str(lasting.rename(tmp_path / "named.json")))
        publish().exits(0)

        # A login for a namespace is sent for that namespace alone.
        monkeypatch.delenv("REGISTRY_AUTH_FILE")
        publish(auths={f"{host}/llama": {"auth": basic()}}).exits(0)
        assert publish(auths={f"{host}/lla": {"auth": basic()}}).exits(9).error_id == "registry-login-missing"


@pytest.mark.services
def test_a_registry_that_takes_tokens(cli, local, repository, tmp_path, monkeypatch):
    def publish(name, **entry):
        path.write_text(json.dumps({"auths": {public.host: entry}}))
        return carry(cli, f"oci://{public.host}/{name}")

    path = Path(os.environ["DOCKER_CONFIG"], "config.json")
    path.parent.mkdir()
    with registries.with_tokens(tmp_path) as public:
        assert "lets nobody push a/b without a login" in publish("a/b").exits(9).error
        assert "doesn't let me push" in publish("a/b", auth=basic("old")).exits(9).error
        publish("a/b", auth=basic()).exits(0)
        publish("c", auth=basic(""), identitytoken=registries.REFRESH_TOKEN).exits(0)
        shutil.rmtree(path.parent)
        monkeypatch.setenv("BUILDTOOL_HOME", str(tmp_path / "elsewhere"))
        assert cli("install", f"oci://{public.host}/c").exits(0)["current"] == local["name"]

        # No trouble with a login keeps anybody from a public repository.
        path.parent.mkdir()
        for config in ({"credsStore": "absent"}, {"auths": {public.host: {"auth": basic("old")}}}, "damaged"):
            path.write_text(json.dumps(config))
            cli("install", f"oci://{public.host}/c").exits(0)


@pytest.mark.services
def test_a_registry_with_tls(cli, local, repository, tmp_path, monkeypatch):
    tls = registries.certificate(tmp_path)
    # Loading the usual authorities anew for each request would take most of this test's time.
    (tmp_path / "unrelated").mkdir()
    monkeypatch.setenv(
        "REQUESTS_CA_BUNDLE", str(registries.certificate(tmp_path / "unrelated")["certificate"])
    )
    with registries.registry(tmp_path / "tls", tls=tls) as secure:
        place = f"oci://{secure.host}/llama"
        assert "certificate was refused" in carry(cli, place).exits(9).error
        monkeypatch.setenv("SSL_CERT_FILE", str(tls["certificate"]))
        carry(cli, place).exits(0)
        assert cli("install", place).exits(0)["current"] == local["name"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("debian:13-slim", ImageAddress("docker.io", "library/debian", "13-slim")),
        ("nvidia/cuda", ImageAddress("docker.io", "nvidia/cuda")),
        ("oci://index.docker.io/me/a", ImageAddress("docker.io", "me/a")),
        (f"oci://Example.com:5000/a/b.c:T@{DIGEST}", ImageAddress("example.com:5000", "a/b.c", "T", DIGEST)),
        ("oci://[::1]:5000/a/", ImageAddress("[::1]:5000", "a")),
        *((given, None) for given in ("oci://", "oci://me/a", "oci://localhost", "a@sha256:0", "a" * 10**6)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_reading_a_name(given, expected):
    if expected:
        assert ImageAddress.parse(given) == expected
    else:
        with pytest.raises(UsageError):
            ImageAddress.parse(given)
