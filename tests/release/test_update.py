"""The timer's job, under a real systemd."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests
import usermanager
from support import BUILDTOOL, Series, free_port, program, run
from usermanager import JOB, SERVICE, TIMER, run_job, running, show, systemctl, wait_for

from buildtool.release.installing import updates
from buildtool.release.installing.prefix import InstalledRelease, InstallPrefix
from buildtool.release.services import health
from buildtool.release.services.systemd import SystemdService
from buildtool.server.client import ServerFailure
from buildtool.system import gpu, pausing, process

PLACE = """a b'c"d%h$HOME"""
# What a verified build does only as it is deployed, with FAULT set.
FAULTS = {
    "crash": ("/* before each request */", "abort();"),
    "hang": ("/* before each request */", 'fclose(fopen(getenv("FAULT"), "w")), pause();'),
    "quit": ("/* before loading */", "return 0;"),
}


class Site:
    """A first build that is installed and deployed, and the place that later ones are published to."""

    def __init__(self, cli, published, tmp_path):
        self.cli, self.published, self.folder, self.port = cli, published, tmp_path, free_port()
        self.place, self.hanging = PLACE, tmp_path / "hanging"

    def publish(self, title, **keys):
        if title in FAULTS:
            marker, code = FAULTS[title]
            series = Series(self.folder / f"patches-{title}")
            series.insert(title, "server/main.c", marker, f'if (getenv("FAULT"))\n{code}')
        return self.published(self.place, title, **keys)["name"]

    def deploy(self, *words):
        self.first = self.publish("one")
        self.cli("install", self.place, "--prefix", "opt").exits(0)
        options = ("--port", self.port, "--update-from", self.place)
        return self.cli("deploy", "--prefix", "opt", "--kind", "systemd", *options, *words)

    def update(self, *words):
        return self.cli("update", self.place, "--prefix", "opt", *words)

    def generates(self):
        body = {"prompt": "hello", "n_predict": 4}
        try:
            answer = requests.post(f"http://127.0.0.1:{self.port}/completion", json=body, timeout=30)
        except requests.ConnectionError:
            return False
        return len(answer.json()["tokens"]) == 4

    def serves(self, name):
        return wait_for(self.generates) and running() == Path("opt/current").resolve().name == name


@pytest.fixture
def site(cli, published, tmp_path):
    return Site(cli, published, tmp_path)


@pytest.fixture
def start(site, tmp_path, monkeypatch):
    """Deploys the site and starts its service. Gives the units' log."""

    def started(*words):
        site.deploy(*words).exits(0)
        monkeypatch.setenv("FAULT", str(site.hanging))  # which systemd passes on, and no check does
        log = stack.enter_context(usermanager.manager(tmp_path / "deploy", monkeypatch))
        systemctl("start", SERVICE)
        assert site.serves(site.first)
        return log

    with ExitStack() as stack:
        yield started


@pytest.mark.services
def test_the_timer_moves_the_service_to_a_newer_build(site, start, repository):
    site.place = repository
    log = start("--schedule", "*:*:*")
    second = site.publish("two")
    systemctl("start", TIMER)
    wait_for(lambda: show(JOB, "ActiveState") != "inactive")
    systemctl("stop", TIMER)
    wait_for(lambda: show(JOB, "ActiveState") != "activating")
    assert f"now serves {second}" in log.read_text()
    assert site.serves(second)
    pid = show(SERVICE, "MainPID")
    assert site.update().exits(0)["status"] == "current"
    assert show(SERVICE, "MainPID") == pid


@pytest.mark.services
def test_the_job_waits_for_a_pause_to_end_and_then_updates(site, start):
    log = start()
    second = site.publish("two")
    with pausing.pause_units([SERVICE]):
        pausing.stop_units()
        systemctl("start", "--no-block", JOB)
        wait_for(lambda: "Waiting for another run that pauses" in log.read_text(), 60)
        assert show(SERVICE, "ActiveState") == "inactive"
    wait_for(lambda: show(JOB, "ActiveState") != "activating")
    assert site.serves(second), log.read_text()


@pytest.mark.services
def test_a_build_that_starts_but_cannot_generate_leaves_the_old_one_serving(site, start):
    log = start()
    broken = site.publish("crash")
    assert run_job() == 9
    assert re.search(f"{broken}\\S+ is rolled back: its server dropped the request", log.read_text())
    assert site.serves(site.first)

    pid, held = show(SERVICE, "MainPID"), site.update().exits(0)
    assert (held["status"], held["build"], held["versions"]) == ("held", broken, [site.first])
    assert show(SERVICE, "MainPID") == pid
    assert site.update("--retry").exits(9)["status"] == "rolled-back"

    site.publish("quit")
    assert "its server did not load" in site.update().exits(9).error
    assert site.serves(site.first)
    mended = site.publish("two")
    assert site.update().exits(0)["previous"] == site.first
    assert site.serves(mended)


@pytest.mark.services
def test_a_run_that_is_stopped_or_killed_in_a_trial(site, start):
    def interrupt(how):
        site.hanging.unlink(missing_ok=True)
        command = [*BUILDTOOL, "update", site.place, "--prefix", "opt"]
        with process.spawn(command, output=subprocess.DEVNULL) as child:
            wait_for(site.hanging.exists)
            assert site.update().exits(9).error_id == "update-already-running"
            getattr(child, how)()
            child.wait()

    start()
    hanging = site.publish("hang")
    interrupt("terminate")
    assert site.serves(site.first)
    interrupt("kill")
    assert running() == hanging
    interrupt("kill")
    answer = site.update().exits(0)
    assert (answer["status"], answer["reason"]) == ("held", "two runs were killed while they tried it")
    assert site.serves(site.first)
    assert "did not answer /completion within 3 s" in site.update("--retry", "--timeout", 3).exits(9).error
    assert site.serves(site.first)


@pytest.mark.services
def test_only_a_verified_build_of_the_same_recipe_is_taken(site, start):
    start()
    pid, index = show(SERVICE, "MainPID"), Path(site.place, "index.json")
    site.publish("two", name="other")
    assert site.update().exits(0)["status"] == "current"

    # A build whose evidence is missing, as after --allow-unverified, which takes a machine that can't run it.
    path = Path(site.published("unverified", "two")["manifest"])
    path.write_text(json.dumps(json.loads(path.read_text()) | {"evidence": []}))
    for name in ("index.json", "SHA256SUMS"):
        path.with_name(name).unlink()
    site.cli("publish", "--from", "unverified", "--to", site.place, "--allow-unverified").exits(0)
    answer = site.update().exits(0)
    assert answer["status"] == "current"
    assert "its verdict is unverified" in answer.said
    index.write_text(index.read_text().replace('"verified": false', '"verified": true'))
    assert site.update().exits(9).error_id == "install-unverified"
    assert site.serves(site.first)
    assert show(SERVICE, "MainPID") == pid


@pytest.mark.services
def test_a_revert_arrives_and_no_bad_copy_of_the_index_undoes_it(site, start, web):
    def serve_files(**replaced):
        web.files = {f"/{path.name}": path.read_bytes() for path in Path(site.place).iterdir()}
        web.files |= {f"/{name}.json": content for name, content in replaced.items()}
        return site.cli("update", web.url, "--prefix", "opt")

    start()
    second = site.publish("two")
    outdated_index = Path(site.place, "index.json").read_bytes()
    assert serve_files().exits(0)["current"] == second
    site.publish("one")
    assert serve_files().exits(0)["status"] == "updated"
    assert site.serves(site.first)

    pid = show(SERVICE, "MainPID")
    assert serve_files(index=outdated_index).exits(0)["status"] == "current"
    for damaged in (b"", outdated_index[:900]):
        assert serve_files(index=damaged).exits(9).error_id == "index-damaged"
    assert show(SERVICE, "MainPID") == pid


@pytest.mark.services
def test_a_build_that_is_known_to_differ_is_said_and_replaced(site, start, home):
    start()
    series = Series(site.folder / "patches-switch")
    series.after_each_row("switch", 'if (getenv("SWITCH"))\n((uint32_t *)row)[1] ^= 1;')
    faulty = site.publish("switch")
    assert site.update().exits(0)["current"] == faulty
    site.cli("verify", "demo.yaml", "--variant", "SWITCH=1", "--no-blame").exits(7)

    alone = Path("alone")
    shutil.copytree(site.place, alone)
    index = json.loads((alone / "index.json").read_text())
    (alone / "index.json").write_text(json.dumps(index | {"builds": index["builds"][1:]}, indent=2))
    answer = site.cli("update", alone, "--prefix", "opt").exits(0)
    assert (answer["status"], answer["differs"], "is known to differ" in answer.said) == (
        "current",
        True,
        True,
    )

    answer = site.update().exits(0)
    assert (answer["status"], answer["differs"], "SWITCH=1" in answer.said) == ("updated", False, True)
    assert site.serves(site.first)
    assert site.update().exits(0)["status"] == "current"


@pytest.mark.services
def test_what_a_person_did_is_respected(site, start):
    start()
    second = site.publish("two")
    systemctl("stop", SERVICE)
    assert site.update().exits(0)["status"] == "stopped"
    assert "no usable other.service" in site.update("--service", "other").exits(9).error
    systemctl("start", SERVICE)
    site.cli("install", site.place, "--name", site.first, "--prefix", "apart").exits(0)
    assert site.cli("update", site.place, "--prefix", "apart").exits(9).error_id == "service-runs-other-build"
    assert site.update().exits(0)["current"] == second
    site.cli("rollback", "--prefix", "opt").exits(0)
    assert site.update().exits(0)["reason"] == "it was rolled back by hand"

    assert site.serves(site.first)
    assert site.cli("rollback", "--prefix", "opt", "--to", second).exits(0)["current"] == second
    site.cli("rollback", "--prefix", "opt").exits(0)

    for path in ("opt/services/llama-server/update.json", "opt/install.json"):
        Path(path).write_text("")
    answer = site.update().exits(0)
    assert (answer["current"], "update.json was damaged" in answer.said) == (second, True)


@pytest.mark.services
def test_old_versions_that_it_installed_are_deleted(site, start, monkeypatch):
    monkeypatch.setattr(updates, "_KEPT_VERSIONS", 2)
    start()
    names = []
    for title in ("two", "harmless", "three"):
        names.append(site.publish(title))
        answer = site.update().exits(0)
    assert answer["versions"] == sorted([site.first, *names[1:]])


@pytest.mark.compile
def test_an_old_version_that_holds_a_file_of_the_users_stays(cli, published):
    prefix = InstallPrefix.from_option(Path("opt"))
    first, second = (published("out", title) for title in ("one", "two"))
    cli("install", first["path"], "--prefix", "opt").exits(0)
    updates.record_download(prefix, second["name"])
    cli("install", second["path"], "--prefix", "opt").exits(0)
    Path("opt/current/model.gguf").write_text("mine")
    for name in ("a", "b", "c"):
        prefix.version_folder(name).mkdir()
        prefix.switch_to(name, remember=True)
    updates.prune_old_versions(prefix)
    assert (prefix.version_folder(second["name"]) / "model.gguf").read_text() == "mine"
    assert prefix.list_user_files(second["name"]) == ["model.gguf"]


@pytest.mark.services
def test_a_build_is_not_held_if_the_old_one_fails_too(site, start, tmp_path):
    start()
    site.publish("two")
    systemctl("stop", SERVICE)
    # Every release now fails, since another program has the port.
    occupant = socket.create_server(("127.0.0.1", site.port))
    systemctl("start", "--no-block", SERVICE)
    wait_for(lambda: show(SERVICE, "SubState") == "auto-restart")
    for _ in range(2):
        answer = site.update().exits(9)
        assert "the machine may be at fault" in answer.error
        assert answer["current"] == site.first
    occupant.close()


@pytest.mark.services
def test_a_cuda_build_that_generates_on_the_cpu_is_rolled_back(site, start, monkeypatch):
    def as_cuda(release):  # a stand-in, since a test can't take a card away from a build
        manifest = release.read_manifest()
        return manifest.replace(requires=manifest.requires.replace(cuda="13.0.0"))

    start()
    site.publish("two")
    monkeypatch.setattr(InstalledRelease, "read_build_manifest", as_cuda)
    assert site.update().exits(9)["reason"] == "its server answered without the GPU"
    assert site.serves(site.first)


@pytest.mark.parametrize(
    ("before", "between", "now", "failure"),
    [
        ((21000, {1: 20000}), (1000, {}), (20500, {2: 19500}), None),
        ((21000, {1: 20000}), (1000, {}), (1400, {2: 400}), "held only 400 MiB"),
        ((21000, {1: 20000}), (1000, {}), (21000, {3: 20000}), "without the GPU"),
        ((1000, {}), (1000, {}), (1400, {2: 400}), None),  # the old one had failed
        ((21000, {}), (1000, {}), (20500, {}), None),  # the driver names no process
        ((21000, {}), (1000, {}), (1400, {}), "held only 400 MiB"),
        ((0, {}), (0, {}), (0, {}), "without the GPU"),
    ],
)
def test_whether_a_server_is_on_the_gpu(before, between, now, failure):
    restart = health.RestartMemory([1], gpu.TotalGpuMemoryUse(*before), gpu.TotalGpuMemoryUse(*between))
    with pytest.raises(ServerFailure, match=failure) if failure else ExitStack():
        health.require_gpu([2], restart, gpu.TotalGpuMemoryUse(*now), is_comparable=True)
    if failure and "held only" in failure:
        health.require_gpu([2], restart, gpu.TotalGpuMemoryUse(*now), is_comparable=False)


@pytest.mark.services
@pytest.mark.parametrize("words", [(), ("--run-as", "daemon", "--schedule", "Sun 03:00")])
def test_the_units_pass_systemd_analyze(site, words):
    files = site.deploy(*words).exits(0)["files"]
    units = [path for path in files if not path.endswith(".sudoers")]
    assert [Path(path).name for path in units] == [SERVICE, JOB, TIMER]
    verify = [program("systemd-analyze"), "verify", "--man=no", *units]
    checked = subprocess.run(verify, capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")
    assert ("--system" in Path(units[1]).read_text()) == bool(words)


@pytest.mark.services
def test_a_system_unit_is_allowed_just_what_it_runs(site, tmp_path, monkeypatch):
    sudoers = Path(site.deploy("--run-as", "nobody", "--name", "a.b").exits(0)["files"][-1])
    run(program("/usr/sbin/visudo"), "--check", "--file", sudoers)
    sudo = tmp_path / "bin/sudo"  # a stand-in, since a test has no system manager of its own
    sudo.parent.mkdir()
    sudo.write_text(f'#!/bin/sh\nshift; echo "$@" >> {shlex.quote(str(tmp_path))}/asked\n')
    sudo.chmod(0o755)
    monkeypatch.setenv("PATH", str(sudo.parent))
    monkeypatch.setattr(os, "geteuid", lambda: 65534)
    SystemdService("a.b", is_system=True).restart()
    allowed = re.findall(r"NOPASSWD: /usr/bin/(.*)", sudoers.read_text())
    assert sorted(Path("asked").read_text().splitlines()) == sorted(allowed)


@pytest.mark.compile
def test_a_timer_that_could_not_work_is_refused(cli, site):
    def refusal(*words):
        return cli("deploy", "--prefix", "opt", "--out", "other", *words).exits(2).error

    site.deploy().exits(0)
    timer = ("--update-from", site.place)
    for schedule in ("every night", "daily\nExecStart=/bin/false"):
        assert "not a schedule" in refusal(*timer, "--schedule", schedule)
    assert "needs --update-from" in refusal("--schedule", "daily")
    assert "--kind systemd" in refusal(*timer, "--kind", "docker")
    assert "over TCP" in refusal(*timer, "--host", "a.sock")
    assert "names a single build" in refusal("--update-from", f"{site.place}/{site.first}.tar.gz")
    assert "line break" in refusal("--update-from", "a\nb")
    assert not Path("other").exists()
