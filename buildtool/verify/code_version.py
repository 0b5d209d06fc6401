"""Digests of the parts of buildtool's own code that decide results.

Stored runs and outcomes are filed under them, so an edit to any other part, such as a help text, keeps them.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import buildtool
from buildtool import store

# How a server is started, what it is sent, and what is recorded of it.
_RECORDING = (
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
    "verify/operators.*",
    "verify/run.py",
    "verify/scenarios.py",
    "verify/script.py",
    "verify/session.py",
    "verify/stage.py",
    "verify/treetools.py",
    "verify/unlisted.py",
    "verify/workload.py",
)
# What is concluded from two recordings.
_COMPARING = (
    "coverage/launches.*",
    "verify/compare.py",
    "verify/execute.py",
    "verify/outcome.py",
    "verify/parity.py",
    "verify/rows.py",
    "verify/runners/*.py",
    "verify/smoke.py",
    "verify/unittests.py",
)


def of_recording() -> str:
    """Return a digest of the code that decides what a run of the reference holds."""
    return _digest(_RECORDING)


def of_comparing() -> str:
    """Return a digest of the code that decides a case's outcome."""
    return _digest((*_RECORDING, *_COMPARING))


@cache
def _digest(patterns: Sequence[str]) -> str:
    package = Path(buildtool.__file__).parent
    hashes = []
    for pattern in patterns:
        sources = sorted(package.glob(pattern))
        assert sources, f"No file of buildtool matches {pattern}."
        hashes += [store.sha256_afresh(path) for path in sources]
    return store.digest(hashes)[:16]
