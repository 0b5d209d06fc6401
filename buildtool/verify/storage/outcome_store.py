"""Stored outcomes of cases that passed, so that a run carries on after a deadline or a kill.

An outcome is pending until a run of its plan comes to its end, and is settled from then on. `verify` takes only
pending outcomes, so that running it again checks the build again. The commands that merely need a verdict take
settled outcomes too.
"""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from buildtool.changes.change_set import Coverage
from buildtool.server import environment
from buildtool.server.server_build import ServerBuild
from buildtool.state import store
from buildtool.verify.plan.build_pair import BuildPair
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.runners.protocol import GroupOutcome
from buildtool.verify.storage import code_version
from buildtool.verify.storage.evidence import MachineFacts, ProfileFacts

_FORMAT = 1

_Stored = TypeVar("_Stored")


class OutcomeStore:
    """The stored outcomes of one candidate against one reference, on this machine."""

    def __init__(self, pair: BuildPair, *, take_settled: bool) -> None:
        builds = (pair.candidate, pair.reference)
        self._folder = _outcomes_folder(pair.candidate)
        self._take_settled = take_settled and pair.is_built_here
        self._can_identify_builds = all(_is_identifiable(build) for build in builds)
        self._conditions = [
            _FORMAT,
            code_version.comparing_code_digest(),
            [[build.fingerprint, build.files, build.key] for build in builds],
            [MachineFacts.from_build(build).to_json() for build in builds],
            pair.kind,
            pair.candidate.patches,
            repr(pair.candidate.proofs),
        ]
        self._used_paths: set[Path] = set()

    def load_outcome(self, group: CaseGroup) -> GroupOutcome | None:
        """Return a group's stored outcome, or None if it is missing or damaged."""
        return self._load(self._pending_path(group), TypeAdapter(GroupOutcome))

    def save_outcome(self, group: CaseGroup, outcome: GroupOutcome) -> None:
        """Store a group's outcome as pending."""
        self._save(self._pending_path(group), outcome.to_text().encode())

    def load_trace(self, group: CaseGroup, side_build: Path) -> Coverage | None:
        """Return the code that a side build was seen to run for a group, or None if it has not run that group."""
        return self._load(self._pending_path(group, side_build), TypeAdapter(Coverage))

    def save_trace(self, group: CaseGroup, side_build: Path, trace: Coverage) -> None:
        """Store as pending the code that a side build ran for a group."""
        self._save(self._pending_path(group, side_build), TypeAdapter(Coverage).dump_json(trace))

    def settle(self) -> None:
        """Mark everything that this run took or stored as part of a run that came to its end."""
        for pending_path in self._used_paths:
            with suppress(FileNotFoundError):
                pending_path.replace(_settled_path(pending_path))

    def _pending_path(self, group: CaseGroup, side_build: Path | None = None) -> Path:
        """Return the file of a group's pending outcome or, with a side build, of its pending trace."""
        check = group.check
        key = [
            self._conditions,
            [case.to_json() for case in group.cases],
            # The cases' ids already digest the flags of a thin profile, and what its models are made from.
            None if check.is_thin else ProfileFacts.from_profile(check.profile).to_json(),
            [variant.model_dump(mode="json") for variant in check.settings.variants if variant.log],
            [check.is_added, group.variant in check.switches],
            None if side_build is None else str(side_build),
        ]
        return self._folder / f"{store.digest_json(key)[:32]}.pending"

    def _load(self, pending_path: Path, adapter: TypeAdapter[_Stored]) -> _Stored | None:
        self._used_paths.add(pending_path)
        paths = [pending_path]
        if self._take_settled:
            paths.append(_settled_path(pending_path))
        for path in paths:
            with suppress(OSError, ValidationError):
                return adapter.validate_json(path.read_bytes())
        return None

    def _save(self, pending_path: Path, content: bytes) -> None:
        if not self._can_identify_builds:
            return
        self._used_paths.add(pending_path)
        _settled_path(pending_path).unlink(missing_ok=True)
        # This creates the folder if it is missing.
        store.make_folder(*self._folder.relative_to(store.home()).parts)
        with store.atomic_write(pending_path) as partial:
            partial.write_bytes(content)


def delete_outcomes(candidate: ServerBuild) -> None:
    """Delete every stored outcome of a build."""
    shutil.rmtree(_outcomes_folder(candidate), ignore_errors=True)


def _outcomes_folder(candidate: ServerBuild) -> Path:
    return store.home() / "evidence" / candidate.fingerprint / ".outcomes"


def _settled_path(pending_path: Path) -> Path:
    return pending_path.with_suffix(".json")


def _is_identifiable(build: ServerBuild) -> bool:
    """Return whether a build's fingerprint covers the code that it runs. That of a wrapper script does not."""
    if build.files is not None:
        return True
    with build.binary.open("rb") as program:
        is_elf = program.read(4) == b"\x7fELF"
    return is_elf and bool(environment.find_own_libraries(build.binary))
