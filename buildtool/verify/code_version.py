"""Digests of the parts of buildtool's own code that decide results.

Stored runs and outcomes are filed under these digests. They therefore survive an edit to any other part of
buildtool, such as a help text.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import buildtool
from buildtool import store

# This code decides how a server is started, what it is sent, and what is recorded of it.
_RECORDING_SOURCES = (
    "recipe/serverflags.py",
    "recipe/serveroptions.*",
    "server/answers.py",
    "server/batch.c",
    "server/blake2b.h",
    "server/client.py",
    "server/environment.py",
    "server/flags.py",
    "server/launch.py",
    "server/layout.py",
    "server/profile.py",
    "server/tap.*",
    "verify/api.py",
    "verify/operators.py",
    "verify/run.py",
    "verify/runners/operators.cpp",
    "verify/scenarios.py",
    "verify/script.py",
    "verify/session.py",
    "verify/stage.py",
    "verify/treetools.py",
    "verify/unlisted.py",
    "verify/workload.py",
)
# This code decides what is concluded from two recordings.
_COMPARING_SOURCES = (
    "coverage/launches.*",
    "verify/compare.py",
    "verify/execute.py",
    "verify/outcome.py",
    "verify/parity.py",
    "verify/rows.py",
    "verify/runners/basic.py",
    "verify/runners/choose.py",
    "verify/runners/protocol.py",
    "verify/runners/scenarios.py",
    "verify/runners/server.py",
    "verify/runners/tree_tests.py",
    "verify/smoke.py",
    "verify/unittests.py",
)


def of_recording() -> str:
    """Return a digest of the code that decides what a run of the reference holds."""
    return _digest_sources(_RECORDING_SOURCES)


def of_comparing() -> str:
    """Return a digest of the code that decides a case's outcome."""
    return _digest_sources((*_RECORDING_SOURCES, *_COMPARING_SOURCES))


@cache
def _digest_sources(patterns: Sequence[str]) -> str:
    """Return a digest of the files of the buildtool package that match the glob patterns."""
    package = Path(buildtool.__file__).parent
    hashes = []
    for pattern in patterns:
        sources = sorted(package.glob(pattern))
        assert sources, f"No file of buildtool matches {pattern}."
        hashes += [store.sha256_afresh(path) for path in sources]
    return store.digest(hashes)[:16]
