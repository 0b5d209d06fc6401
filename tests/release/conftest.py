import pytest
from support import Series


@pytest.fixture
def published(cli, recipe, tmp_path):
    """Publishes the miniature project with a harmless patch of that title, and gives the artifact."""

    def publish(to="artifacts", title="harmless", *flags, **keys):
        folder = tmp_path / f"patches-{title}"
        if not folder.exists():
            Series(folder).harmless(title)
        return cli("publish", recipe(patches=[folder], **keys), "--to", to, *flags).exits(0)["artifacts"][0]

    return publish
