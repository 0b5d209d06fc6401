import gc
import json
import os
import shutil
import socket
import threading
import time

import pytest
import registries
import tiers
from shared_work import SharedWork
from support import MINI, Answer, Repo, Series, Web, program, write_recipe

from buildtool.cli import main


def pytest_configure(config):
    config.pluginmanager.register(tiers.Guard())
    gc.set_threshold(100_000)  # as the program itself does


def pytest_collection_finish():
    gc.freeze()  # or the collector goes through all imported modules again and again


def pytest_itemcollected(item):
    tiers.assign(item)


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(autouse=True)
def home(shared_home, tmp_path, monkeypatch):
    """One state folder for the session, as a user has, and no way off this machine."""
    connect = socket.socket.connect

    def loopback_only(self, address):
        assert self.family == socket.AF_UNIX or address[0] == "127.0.0.1", address
        connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", loopback_only)
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("BUILDTOOL_HOME", str(shared_home))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    for name in ("GITHUB_TOKEN", "GH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(shared_home / "evidence", ignore_errors=True)  # a difference would follow its build here
    return shared_home


@pytest.fixture(scope="session")
def shared_work(tmp_path_factory):
    folder_of_run = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder_of_run = folder_of_run.parent
    folder = folder_of_run / "shared-work"
    folder.mkdir(exist_ok=True)
    return SharedWork(folder)


@pytest.fixture(autouse=True)
def share_work(request, monkeypatch):
    """The tests without real llama.cpp share some work. Those of the models' generator must really run it."""
    is_of_generator = request.node.nodeid.startswith("tests/models/")
    if tiers.marked_tiers(request.node) in (["unit"], ["compile"], ["services"]) and not is_of_generator:
        request.getfixturevalue("shared_work").install(monkeypatch)


@pytest.fixture
def tmp_path(tmp_path):
    """A folder with no neighbours, since `patch` searches beside a project for other recipes."""
    (tmp_path / "t").mkdir()
    return tmp_path / "t"


@pytest.fixture(scope="session")
def used_home(mini, tmp_path_factory):
    """A state folder in which the miniature project was built and run once. Tests only copy from it."""
    folder = tmp_path_factory.mktemp("used")
    source = {"repo": mini.path, "commit": mini.first}
    path = write_recipe(folder / "recipe.yaml", source=source, build={"arch": "cpu"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BUILDTOOL_HOME", str(folder / "home"))
        patch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
        assert main.run(["smoke", str(path)]) == 0
    return folder / "home"


@pytest.fixture
def fresh_home(home, tmp_path, monkeypatch):
    monkeypatch.setenv("BUILDTOOL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def copy_models(used_home):
    """Copies the default fixture models and the tap into a state folder, which then need not make them."""

    def copy(state):
        for name in ("fixtures", "tap", "seals", "memo"):
            shutil.copytree(used_home / name, state / name, dirs_exist_ok=True)

    return copy


@pytest.fixture
def clock(monkeypatch):
    """Makes `time.sleep` return at once, and moves `time.monotonic` on by as much as was to be slept."""
    slept, monotonic = [], time.monotonic
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(slept))


@pytest.fixture(autouse=True)
def retry_pauses(monkeypatch):
    """The pauses between attempts at a request, which are listed here instead of being waited for."""
    pauses = []
    monkeypatch.setattr("buildtool.net.retrying.sleep", pauses.append)
    return pauses


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr("buildtool.system.gpu.list_cards", lambda: ())


@pytest.fixture
def cli(capfd):
    """Runs a command. It is verbose unless `quiet` is set, so that a test can tell which steps ran."""

    def call(*words, quiet=False):
        capfd.readouterr()
        code = main.run(["--json", *([] if quiet else ["--verbose"]), *map(str, words)])
        out, said = capfd.readouterr()
        return Answer(code, json.loads(out), said)

    return call


@pytest.fixture(scope="session")
def mini(tmp_path_factory):
    return Repo(tmp_path_factory.mktemp("mini") / "repo", MINI)


@pytest.fixture
def patches(tmp_path):
    return Series(tmp_path / "patches")


@pytest.fixture
def recipe(mini, patches, tmp_path):
    """Writes a CPU recipe for the miniature project with the `patches` fixture's series.

    Its checks leave out the scenarios, unless `verify.quick` says otherwise.
    """

    def write(name="demo", *, build=None, **keys):
        keys["verify"] = {"quick": True, **keys.get("verify", {})}
        keys.setdefault("source", {"repo": mini.path, "commit": mini.first})
        keys.setdefault("patches", [patches.folder] if any(patches.folder.iterdir()) else [])
        return write_recipe(tmp_path / f"{name}.yaml", build={"arch": "cpu", **(build or {})}, **keys)

    return write


@pytest.fixture
def configure(tmp_path):
    """Writes the user's configuration."""
    return lambda **keys: write_recipe(tmp_path / "config/buildtool/config.yaml", **keys)


@pytest.fixture(params=["ccache", "sccache"])
def engine(request, configure):
    if request.param == "ccache":
        program("ccache")
    configure(cache={"engine": request.param})
    return request.param


@pytest.fixture
def web():
    with Web() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with registries.registry(tmp_path_factory.mktemp("registry")) as started:
        yield started


@pytest.fixture(scope="session")
def base(registry, tmp_path_factory):
    return registries.Base(tmp_path_factory.mktemp("base")).push(f"{registry.host}/base:latest")


@pytest.fixture
def repository(registry, base, tmp_path, monkeypatch):
    """A new place in the registry, with no login, and with `base` as the default base."""
    tiers.require_services("docker-registry")  # which an earlier test may have started
    monkeypatch.setattr("buildtool.release.oci.base_images.DEFAULT_BASE_IMAGE", base)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    return f"oci://{registry.host}/{os.urandom(4).hex()}"
