"""Digests of the parts of buildtool's own code that decide results.

Stored runs and outcomes are filed under these digests. They therefore survive an edit to any other part of
buildtool, such as a help text.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import buildtool
from buildtool.state import store

# This code decides how a server is started, what it is sent, and what is recorded of it.
_RECORDING_SOURCES = (
    "models/roles.py",
    "recipe/router_presets.py",
    "recipe/serverflags.py",
    "recipe/serveroptions.*",
    "server/answers.py",
    "server/batch.c",
    "server/blake2b.h",
    "server/client.py",
    "server/environment.py",
    "server/flags.py",
    "server/hold.*",
    "server/launch.py",
    "server/layout.py",
    "server/overlap.py",
    "server/profile.py",
    "server/real_answer.py",
    "server/spill.*",
    "server/tap.*",
    "verify/cases/api_scenarios.py",
    "verify/cases/basic_requests.py",
    "verify/cases/feature_scenarios.py",
    "verify/cases/overlap_scenarios.py",
    "verify/cases/pictures.py",
    "verify/cases/record_replay.py",
    "verify/cases/request_session.py",
    "verify/cases/router_requests.py",
    "verify/cases/scenario_driver.py",
    "verify/cases/scenarios.py",
    "verify/cases/server_case.py",
    "verify/cases/unlisted_tokens.py",
    "verify/runners/operator_tests.py",
    "verify/runners/operators.cpp",
    "verify/runners/server_run.py",
    "verify/runners/tree_programs.py",
)
# This code decides what is concluded from two recordings.
_COMPARING_SOURCES = (
    "changes/kernel_code.py",
    "coverage/launches.*",
    "source/proofs.py",
    "verify/compare.py",
    "verify/execute.py",
    "verify/judge.py",
    "verify/result_types.py",
    "verify/runners/*.py",
)


def recording_code_digest() -> str:
    """Return a digest of the code that decides what a run of the reference holds."""
    return _digest_sources(_RECORDING_SOURCES)


def comparing_code_digest() -> str:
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
        hashes += [store.compute_sha256(path) for path in sources]
    return store.digest_json(hashes)[:16]
