"""Stored runs of a reference, so that the next version of a patch runs one side only.

A stored run can only ever confirm a candidate: on any difference `parity` runs the reference again.
"""

import base64
from pathlib import Path

from pydantic import ValidationError

from buildtool import store
from buildtool.document import Document
from buildtool.server.environment import Loaded
from buildtool.server.tap import Capture
from buildtool.server.target import Target
from buildtool.verify import code_version
from buildtool.verify.case import Case
from buildtool.verify.evidence import Machine, ProfileFacts
from buildtool.verify.run import Run
from buildtool.verify.script import Replay
from buildtool.verify.session import Exchange, Played

FORMAT = 2


class _Stored(Document):
    format: int
    exchanges: tuple[Exchange, ...]
    played: tuple[Played, ...]
    loaded: Loaded
    records: str  # the capture, in base64


def place(reference: Target, case: Case) -> Path | None:
    """Return the file for a run, named by everything that decides it; None if that can't be known.

    Only running a bare binary shows which files it is made of.
    """
    if reference.files is None or isinstance(case.workload, Replay):
        return None
    key = [
        FORMAT,
        code_version.of_recording(),
        [reference.files, reference.fingerprint],
        ProfileFacts.of(case.profile).to_json(),
        Machine.of(reference).to_json(),
        [override.add for override in case.overrides],
        case.workload.identity,
    ]
    return store.folder("references") / f"{store.digest(key)[:32]}.json"


def save(path: Path, run: Run) -> None:
    records = base64.b64encode(run.capture.path.read_bytes()).decode()
    stored = _Stored(
        format=FORMAT, exchanges=run.exchanges, played=run.played, loaded=run.loaded, records=records
    )
    with store.replacing(path) as partial:
        partial.write_text(stored.model_dump_json())


def load(path: Path, capture: Capture) -> Run | None:
    """Return a stored run, with its records written to `capture`; None if it is missing or damaged."""
    try:
        stored = _Stored.model_validate_json(path.read_bytes())
        records = base64.b64decode(stored.records, validate=True)
    except (OSError, ValidationError, ValueError):
        return None
    if not stored.exchanges or stored.exchanges[-1].span[1] > len(records):
        return None
    path.touch()  # `gc` takes the least recently used first
    capture.path.write_bytes(records)
    return Run(stored.exchanges, capture, stored.loaded, played=stored.played)
