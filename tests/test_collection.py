import sys

import pytest
from support import CHECKOUT, run

pytestmark = pytest.mark.compile


def test_pytest_collects_every_file_that_holds_a_test():
    """Pytest passes over folders with names such as build and dist, and files not named test_*."""
    holding = {
        str(path.relative_to(CHECKOUT))
        for path in (CHECKOUT / "tests").rglob("*.py")
        if any(line.lstrip().startswith("def test_") for line in path.read_text().splitlines())
    }
    listed = run(sys.executable, "-m", "pytest", "--collect-only", "--quiet", "-m", "", cwd=CHECKOUT)
    assert {line.partition("::")[0] for line in listed.splitlines() if "::" in line} == holding
