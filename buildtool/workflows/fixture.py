"""`fixture`: generates a small test model."""

from pathlib import Path

from buildtool.models import fixtures


def generate_fixture(name: str) -> Path:
    """Return the path of a test model such as `dense-q2_0`, which is generated unless it is stored."""
    return fixtures.obtain_fixture(fixtures.parse_fixture(name))
