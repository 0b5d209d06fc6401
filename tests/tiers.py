"""Puts each test into exactly one tier, and keeps it from using what its tier doesn't allow."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

TIERS = ("unit", "compile", "services", "e2e", "slow")

# The tier of a test that has no marker of its own, by the longest entry with which its id begins.
DEFAULT_TIERS = {
    "": "unit",
    "tests/e2e/": "e2e",
    # The interface tests are never edited, not even to add a marker.
    "tests/interface/test_left_behind.py": "services",
    "tests/interface/test_promises.py::test_exit_codes_json_keys_and_template_variables": "compile",
    "tests/interface/test_promises.py::test_the_answers_for_a_registry": "services",
    "tests/interface/test_promises.py::test_the_answers_of_update": "services",
    "tests/interface/test_stored_files.py": "compile",
    "tests/interface/test_stored_files.py::test_the_base_that_a_registry_is_pinned_to": "services",
}

_COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++")
_NO_COMPILER = "A unit test must not start a compiler. Give this one the marker `compile`."
_ALLOWED_IN_EVERY_TIER = ("ccache", "openssl")

_running_tier = None


def marked_tiers(item):
    return sorted({marker.name for marker in item.iter_markers() if marker.name in TIERS})


def assign(item):
    """Give a test its default tier, unless it has a marker of its own."""
    if not marked_tiers(item):
        start = max((start for start in DEFAULT_TIERS if item.nodeid.startswith(start)), key=len)
        item.add_marker(DEFAULT_TIERS[start])


def require_services(name):
    """Fail if the running test's tier is to work without the program of this name."""
    if _running_tier in ("unit", "compile") and name not in _ALLOWED_IN_EVERY_TIER:
        pytest.fail(f"This test needs {name}. Give it the marker `services`.")


class Guard:
    """A pytest plugin. For a unit test it puts compilers first on PATH that only record that they were started."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._record = Path(self._folder.name, "started")
        for name in _COMPILERS:
            script = Path(self._folder.name, name)
            script.write_text(f"#!/bin/sh\necho '{_NO_COMPILER}'\n: >'{self._record}'\nexit 1\n")
            script.chmod(0o755)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        global _running_tier
        _running_tier = marked_tiers(item)[0]
        if _running_tier != "unit":
            return (yield)
        with self._without_compilers():
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if len(tiers := marked_tiers(item)) != 1:
            pytest.fail(f"A test belongs in one tier, and this one is in {' and '.join(tiers)}.")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        finally:  # The test may have expected a failure, and so have passed.
            if _running_tier == "unit" and self._record.exists():
                pytest.fail(_NO_COMPILER)

    def pytest_unconfigure(self):
        self._folder.cleanup()

    @contextmanager
    def _without_compilers(self):
        self._record.unlink(missing_ok=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", self._folder.name, prepend=os.pathsep)
            for name in ("CC", "CXX"):
                patch.delenv(name, raising=False)
            yield
