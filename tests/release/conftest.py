import json

import pytest
from support import Series

from buildtool.release.services import systemd


@pytest.fixture(autouse=True)
def only_own_systemd(tmp_path, monkeypatch):
    """Hides the machine's systemd, so that a test reaches none but the one that it starts."""
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "run"))
    is_running = systemd.is_manager_running
    monkeypatch.setattr(
        systemd, "is_manager_running", lambda is_system: not is_system and is_running(is_system=False)
    )


@pytest.fixture(scope="session")
def archives():
    """The folder to which each recipe was published in this session, by the recipe's content."""
    return {}


@pytest.fixture
def published(cli, recipe, archives, request, tmp_path, tmp_path_factory):
    """Publishes the miniature project with a harmless patch of that title, and gives the artifact.

    Each recipe is built and verified once in a session, and its archive is then carried to `to`. A test of
    publishing itself, or one that needs the build in its state folder, has the marker `publishes_afresh`.
    """

    def publish(to="artifacts", title="harmless", **keys):
        folder = tmp_path / f"patches-{title}"
        if not folder.exists():
            Series(folder).harmless(title)
        path = recipe(patches=[folder], **keys)
        if request.node.get_closest_marker("publishes_afresh"):
            return cli("publish", path, "--to", to).exits(0)["artifacts"][0]
        content = json.dumps([keys, {patch.name: patch.read_text() for patch in sorted(folder.iterdir())}])
        if content not in archives:
            place = tmp_path_factory.mktemp("archive")
            cli("publish", path, "--to", place).exits(0)
            archives[content] = place
        return cli("publish", "--from", archives[content], "--to", to).exits(0)["artifacts"][0]

    return publish
