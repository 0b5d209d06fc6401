"""Stored runs of a reference, so that the next version of a patch needs to run only the candidate.

A stored run can only ever confirm a candidate: after any difference, `ServerBaseline` runs the reference again.
"""

import base64
from pathlib import Path

from pydantic import ValidationError

from buildtool.formats.document import Document
from buildtool.server.environment import LoadedLibraries
from buildtool.server.server_build import ServerBuild
from buildtool.server.tap import TapCapture
from buildtool.state import store
from buildtool.state.versioned import read_versioned_json
from buildtool.verify.cases.record_replay import ReplayWorkload
from buildtool.verify.cases.request_session import Exchange, PlayedScenario
from buildtool.verify.cases.server_case import ServerCase
from buildtool.verify.runners.server_run import ServerRun
from buildtool.verify.storage import code_version
from buildtool.verify.storage.evidence import MachineFacts, ProfileFacts

_FORMAT = 2


class _StoredRun(Document):
    """The content of the file of a stored run."""

    format: int
    exchanges: tuple[Exchange, ...]
    played: tuple[PlayedScenario, ...]
    loaded: LoadedLibraries
    # The capture, in base64.
    records: str


def path_of_run(reference: ServerBuild, case: ServerCase) -> Path | None:
    """Return the file for a run, whose name digests everything that decides the run.

    Return None if that can't be known. Only running a bare binary shows which files it is made of.
    """
    if reference.files is None or isinstance(case.workload, ReplayWorkload):
        return None
    key = [
        _FORMAT,
        code_version.recording_code_digest(),
        [reference.files, reference.fingerprint],
        ProfileFacts.from_profile(case.profile).to_json(),
        MachineFacts.from_build(reference).to_json(),
        [override.add for override in case.overrides],
        case.workload.identity,
    ]
    return store.make_folder("references") / f"{store.digest_json(key)[:32]}.json"


def save_run(path: Path, run: ServerRun) -> None:
    """Write a run and its captured records to a file of the store."""
    stored_run = _StoredRun(
        format=_FORMAT,
        exchanges=run.exchanges,
        played=run.played_scenarios,
        loaded=run.loaded,
        records=base64.b64encode(run.capture.path.read_bytes()).decode(),
    )
    with store.atomic_write(path) as partial:
        partial.write_text(stored_run.model_dump_json())


def load_run(path: Path, capture: TapCapture) -> ServerRun | None:
    """Return a stored run, with its records written to `capture`, or None if the file is missing or damaged."""
    document = read_versioned_json(path, _FORMAT)
    if document is None:
        return None
    try:
        stored_run = _StoredRun.model_validate(document)
        records = base64.b64decode(stored_run.records, validate=True)
    except (ValidationError, ValueError):
        return None
    if not stored_run.exchanges:
        return None
    _, last_record_end = stored_run.exchanges[-1].span
    if last_record_end > len(records):
        return None

    # `gc` deletes the least recently used files first.
    path.touch()
    capture.path.write_bytes(records)
    return ServerRun(stored_run.exchanges, capture, stored_run.loaded, played_scenarios=stored_run.played)
