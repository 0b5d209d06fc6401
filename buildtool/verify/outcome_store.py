"""Stored outcomes of cases that passed, so that a run carries on after a deadline or a kill.

An outcome is `pending` until a run of its plan comes to its end. `verify` takes only pending outcomes, so that
running it again checks the build again. The commands that merely need a verdict take the settled ones too.
"""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from buildtool import store
from buildtool.changes.change_set import Trace
from buildtool.server import environment
from buildtool.server.target import Target
from buildtool.verify import code_version
from buildtool.verify.evidence import Machine, ProfileFacts
from buildtool.verify.pair import BuildPair
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.runners.protocol import GroupOutcome

FORMAT = 1

Stored = TypeVar("Stored")


class OutcomeStore:
    """The outcomes of one candidate against one reference, on this machine."""

    def __init__(self, pair: BuildPair, *, take_settled: bool) -> None:
        self._folder = _folder(pair.candidate)
        self._take_settled = take_settled and pair.built_here
        self._can_identify_arms = all(map(_is_identifiable, (pair.candidate, pair.reference)))
        self._conditions = [
            FORMAT,
            code_version.of_comparing(),
            [[arm.fingerprint, arm.files, arm.key] for arm in (pair.candidate, pair.reference)],
            [Machine.of(arm).to_json() for arm in (pair.candidate, pair.reference)],
            pair.kind,
            pair.candidate.patches,
            repr(pair.candidate.proofs),
        ]
        self._used: set[Path] = set()

    def load_outcome(self, group: CaseGroup) -> GroupOutcome | None:
        return self._load(self._path(group), TypeAdapter(GroupOutcome))

    def save_outcome(self, group: CaseGroup, outcome: GroupOutcome) -> None:
        self._save(self._path(group), outcome.to_text().encode())

    def load_trace(self, group: CaseGroup, side_build: Path) -> Trace | None:
        """Return what a side build was seen to run for a group; None if it has not run that group."""
        return self._load(self._path(group, side_build), TypeAdapter(Trace))

    def save_trace(self, group: CaseGroup, side_build: Path, trace: Trace) -> None:
        self._save(self._path(group, side_build), TypeAdapter(Trace).dump_json(trace))

    def settle(self) -> None:
        """Mark all that this run took or stored as part of a run that came to its end."""
        for pending in self._used:
            with suppress(FileNotFoundError):
                pending.replace(pending.with_suffix(".json"))

    def _path(self, group: CaseGroup, side_build: Path | None = None) -> Path:
        check = group.check
        key = [
            self._conditions,
            [case.to_json() for case in group.cases],
            ProfileFacts.of(check.profile).to_json(),
            [variant.model_dump(mode="json") for variant in check.settings.variants if variant.log],
            [check.is_added, group.variant in check.switches],
            side_build and str(side_build),
        ]
        return self._folder / f"{store.digest(key)[:32]}.pending"

    def _load(self, pending: Path, adapter: TypeAdapter[Stored]) -> Stored | None:
        self._used.add(pending)
        paths = [pending, pending.with_suffix(".json")] if self._take_settled else [pending]
        for path in paths:
            with suppress(OSError, ValidationError):
                return adapter.validate_json(path.read_bytes())
        return None

    def _save(self, pending: Path, content: bytes) -> None:
        if not self._can_identify_arms:
            return
        self._used.add(pending)
        pending.with_suffix(".json").unlink(missing_ok=True)
        store.folder(*self._folder.relative_to(store.home()).parts)
        with store.replacing(pending) as partial:
            partial.write_bytes(content)


def forget(candidate: Target) -> None:
    """Delete every stored outcome of a build."""
    shutil.rmtree(_folder(candidate), ignore_errors=True)


def _folder(candidate: Target) -> Path:
    return store.home() / "evidence" / candidate.fingerprint / ".outcomes"


def _is_identifiable(arm: Target) -> bool:
    """Return whether an arm's fingerprint covers the code that it runs. That of a wrapper script does not."""
    if arm.files is not None:
        return True
    with arm.binary.open("rb") as program:
        is_executable_code = program.read(4) == b"\x7fELF"
    return is_executable_code and bool(environment.own_libraries(arm.binary))
