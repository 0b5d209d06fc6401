"""Running a case on the reference and on a candidate, each time on a fresh server.

The reference runs a case once. A candidate runs the basic case twice, and scenarios, which take longer, once.
After a difference both arms run again, to tell it from a race and to keep the floats that explain it.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from buildtool import events
from buildtool.errors import SmokeError
from buildtool.server import spill
from buildtool.server.server_build import ServerBuild
from buildtool.server.tap import TapCapture
from buildtool.state import store
from buildtool.system import diagnosis
from buildtool.verify.cases.record_replay import ReplayWorkload
from buildtool.verify.cases.request_session import Checkpoint, RequestSession, never_stop
from buildtool.verify.cases.server_case import ServerCase
from buildtool.verify.compare import compare_runs, floats_to_fetch, last_request_is_equal, runs_agree
from buildtool.verify.runners.conclude import CaseRuns
from buildtool.verify.runners.server_run import ServerRun, failed_request_name, run_case
from buildtool.verify.storage import reference_store

REFERENCE_FAILED_PREFIX = "the reference did not run: "


class ReferenceFailed(Exception):
    """The reference's server failed, which says nothing about the candidate."""

    def __init__(self, error: SmokeError) -> None:
        super().__init__(f"{REFERENCE_FAILED_PREFIX}{error.message}")
        self.error = error
        # The request or scenario on which the server failed, if that is known.
        self.request_name = failed_request_name(error)


class _StoredRunOutdated(Exception):
    """The reference no longer gives the output of its stored run."""


class ServerBaseline:
    """The reference's run of one case. Any number of candidates can be compared with it."""

    def __init__(
        self, reference: ServerBuild, case: ServerCase, folder: Path, timeout: float, checkpoint: Checkpoint
    ) -> None:
        self._reference = reference
        self._case = replace(case, variant={})
        self._folder = folder
        self._timeout = timeout
        self._checkpoint = checkpoint
        self._capture_numbers = itertools.count(1)
        self._store_file = reference_store.path_of_run(reference, case)
        self._first_run: ServerRun | None = None
        self._is_first_run_from_store = False
        # The second run never comes from the store. It may cover only the first few requests.
        self._second_run: ServerRun | None = None
        self._failure: ReferenceFailed | None = None
        self._spill_mib = 0

    def reference_run(self) -> ServerRun:
        """Return the reference's run. The first call loads it from the store, or else runs the reference.

        Raises `ReferenceFailed` if the reference's server fails, or has failed before.
        """
        if self._failure:
            raise self._failure
        if self._first_run is None:
            self._first_run = self._load_stored_run()
        if self._first_run is None:
            self._first_run = self._run_reference(self._case, checkpoint=self._checkpoint)
            self._store_run(self._first_run)
        return self._first_run

    def run_candidate(
        self, candidate: ServerBuild, case: ServerCase, *, stop_at_difference: bool = True
    ) -> CaseRuns:
        """Run a candidate, run either arm again as needed, and return all the runs.

        With `stop_at_difference`, scenarios end at the first request that differs. The checkpoint can stop
        only each arm's first run, so a difference that was seen is always confirmed.

        Raises `ReferenceFailed` if the reference's server fails, and `SmokeError` if the candidate's does.
        """
        try:
            return self._run_and_confirm(candidate, case, stop_at_difference)
        except _StoredRunOutdated:
            events.warn(
                f"The reference no longer gives its stored results on {self._case.title}, so it is run again."
            )
            self._first_run = None
            self._second_run = None
            self._is_first_run_from_store = False
            return self._run_and_confirm(candidate, case, stop_at_difference)

    def _load_stored_run(self) -> ServerRun | None:
        """Return the reference's run from the store, or None if the store has no such run."""
        if self._store_file is None:
            return None
        stored_run = reference_store.load_run(self._store_file, TapCapture(self._folder / "stored"))
        self._is_first_run_from_store = stored_run is not None
        if self._is_first_run_from_store:
            events.detail(f"Using the stored run of the reference on {self._case.title}.")
        return stored_run

    def _store_run(self, reference_run: ServerRun) -> None:
        """Put a fresh run of the reference in the store, if it can be used again."""
        # The stored records would not say that the tap missed some rows.
        if reference_run.why_unreadable:
            self._store_file = None
        if self._store_file and reference_run.exchanges:
            reference_store.save_run(self._store_file, reference_run)

    def _delete_stored_run(self) -> None:
        """Remove the reference's run from the store, if it is there."""
        if self._store_file:
            self._store_file.unlink(missing_ok=True)

    def _run_and_confirm(
        self, candidate: ServerBuild, case: ServerCase, stop_at_difference: bool
    ) -> CaseRuns:
        """Do the work of `run_candidate`. Raises `_StoredRunOutdated` if the reference contradicts the store."""
        whole_reference_run = self.reference_run()

        def should_stop(session: RequestSession) -> bool:
            return stop_at_difference and not last_request_is_equal(whole_reference_run, session)

        if not whole_reference_run.exchanges:
            return CaseRuns(whole_reference_run, whole_reference_run)
        if not case.is_basic:
            case = replace(case, workload=ReplayWorkload(whole_reference_run.exchanges, should_stop))
        candidate_run = self._run_candidate_first(candidate, case)
        reference_run = whole_reference_run.only_first(len(candidate_run.exchanges))
        differs = not compare_runs(reference_run, candidate_run).is_equal
        if not differs and not case.is_basic:
            return CaseRuns(reference_run, candidate_run)

        # The second runs go exactly as far as the candidate's first run went.
        if not case.is_basic:
            case = replace(case, workload=ReplayWorkload(reference_run.exchanges))
        reference_floats, candidate_floats = floats_to_fetch(reference_run, candidate_run)
        candidate_again = self._run_arm(candidate, "candidate", case, candidate_floats)
        if candidate_run.loaded != candidate_again.loaded:
            raise _changed_build_error(candidate)
        if differs or not runs_agree(candidate_run, candidate_again):
            self._repeat_reference(reference_run, replace(case, variant={}), reference_floats)
        return CaseRuns(reference_run, candidate_run, self._second_run, candidate_again)

    def _run_candidate_first(self, candidate: ServerBuild, case: ServerCase) -> ServerRun:
        """Run a candidate with the kernel tracer, unless it changes no kernel or fits the card only without."""
        may_change_kernels = candidate.cuda and bool(candidate.patches or not candidate.built)
        try:
            return self._run_arm(
                candidate, "candidate", case, list_kernels=may_change_kernels, checkpoint=self._checkpoint
            )
        except SmokeError as error:
            if not (may_change_kernels and diagnosis.describe_vram_shortage() in error.message):
                raise
        untraced_run = self._run_arm(candidate, "candidate", case, checkpoint=self._checkpoint)
        events.warn(f"The kernel tracer did not fit the card, so no kernel counts as run on {case.title}.")
        return untraced_run

    def _repeat_reference(
        self, first_run: ServerRun, case: ServerCase, floats_to_keep: frozenset[str]
    ) -> None:
        """Run the reference again, unless an earlier second run went as far and no floats are wanted.

        If the two runs disagree, the stored run is deleted. Raises `_StoredRunOutdated` if the first run came from
        the store, or else `ReferenceFailed` if the reference's files changed in between.
        """
        if self._second_run:
            went_as_far = len(self._second_run.exchanges) >= len(first_run.exchanges)
            if went_as_far and not floats_to_keep:
                return
            # One disagreement is final, so a further run must not replace it.
            if not runs_agree(first_run, self._second_run):
                return

        self._second_run = self._run_reference(case, floats_to_keep)
        loaded_same_files = first_run.loaded == self._second_run.loaded
        if loaded_same_files and compare_runs(first_run, self._second_run).is_equal:
            return
        self._delete_stored_run()
        if self._is_first_run_from_store:
            raise _StoredRunOutdated
        if not loaded_same_files:
            raise ReferenceFailed(_changed_build_error(self._reference))

    def _run_reference(
        self,
        case: ServerCase,
        floats_to_keep: frozenset[str] = frozenset(),
        *,
        checkpoint: Checkpoint = never_stop,
    ) -> ServerRun:
        """Run the reference, and return its run. A failure is remembered, and raised as `ReferenceFailed`."""
        while True:
            try:
                return self._run_arm(
                    self._reference,
                    "reference",
                    case,
                    floats_to_keep,
                    spill_mib=self._spill_mib,
                    checkpoint=checkpoint,
                )
            except SmokeError as error:
                if not self._spill_more(error):
                    self._delete_stored_run()
                    self._failure = ReferenceFailed(error)
                    raise self._failure from error

    def _spill_more(self, error: SmokeError) -> bool:
        """Give the reference more of the host's memory if it ran out of VRAM, and return whether that was done."""
        larger_steps = [step for step in spill.SPILL_STEPS_MIB if step > self._spill_mib]
        has_run_out = diagnosis.describe_vram_shortage() in error.message
        if not (has_run_out and larger_steps and self._case.reference_may_spill):
            return False
        self._spill_mib = larger_steps[0]
        events.note(
            f"The reference does not fit the card on {self._case.title}, "
            f"so it runs again with {self._spill_mib:,} MiB of its weights in the host's memory."
        )
        return True

    def _run_arm(
        self,
        build: ServerBuild,
        arm: str,
        case: ServerCase,
        floats_to_keep: frozenset[str] = frozenset(),
        *,
        list_kernels: bool = False,
        spill_mib: int = 0,
        checkpoint: Checkpoint = never_stop,
    ) -> ServerRun:
        """Run a case on one build, and return the run.

        `floats_to_keep` has the digests of the rows whose values are wanted.
        """
        checkpoint()
        capture = TapCapture(self._folder / f"{arm}-{next(self._capture_numbers)}", floats_to_keep)
        if spill_mib:
            capture = spill.with_spill(capture, spill_mib)
        with events.step(f"Run the {arm} on {case.title}") as advance:
            return run_case(
                build,
                case,
                capture,
                self._timeout,
                advance=advance,
                list_kernels=list_kernels,
                checkpoint=checkpoint,
            )


@contextmanager
def open_baseline(
    reference: ServerBuild, case: ServerCase, timeout: float, checkpoint: Checkpoint = never_stop
) -> Iterator[ServerBaseline]:
    """Yield a baseline for a case's profile and workload. Its captured rows are kept until the block ends."""
    with store.scratch_folder("parity") as folder:
        yield ServerBaseline(reference, case, folder, timeout, checkpoint)


def _changed_build_error(build: ServerBuild) -> SmokeError:
    """Return the error for a build that loaded different files in two of its runs."""
    return SmokeError(
        f"{build.binary} changed while it was being checked.",
        "Run the command again.",
        id="build-changed-during-check",
    )
