"""Parity: running a case on the reference and on a candidate, each time on a fresh server.

The reference runs a case once. A candidate runs the basic case twice, and scenarios, which take longer, once.
After a difference both arms run again, to tell it from a race and to keep the floats that explain it.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from buildtool import events, store
from buildtool.errors import SmokeError
from buildtool.server.tap import Capture
from buildtool.server.target import Target
from buildtool.verify import compare, reference_store, run
from buildtool.verify.case import Case
from buildtool.verify.outcome import Runs
from buildtool.verify.run import Run
from buildtool.verify.script import Replay
from buildtool.verify.session import Checkpoint, Session, carry_on


class ReferenceFailed(Exception):
    """The reference's server failed, which says nothing of the candidate."""

    def __init__(self, error: SmokeError) -> None:
        super().__init__(f"the reference did not run: {error.message}")
        self.error = error


class _Outdated(Exception):
    """The reference no longer gives what was stored of it."""


class Baseline:
    """The reference's run of one case. Any number of candidates can be compared with it."""

    def __init__(
        self, reference: Target, case: Case, folder: Path, timeout: float, checkpoint: Checkpoint
    ) -> None:
        self.target = reference
        self._case = replace(case, variant={})
        self._folder = folder
        self._timeout = timeout
        self._checkpoint = checkpoint
        self._numbers = itertools.count(1)
        self._file = reference_store.place(reference, case)
        self._first: Run | None = None
        self._second: Run | None = None  # made now, of all the requests or the first few
        self._is_stored = False
        self._failure: ReferenceFailed | None = None

    def first(self) -> Run:
        """Return the reference's run, from the store if it is there. Raises `ReferenceFailed`."""
        if self._failure:
            raise self._failure
        if self._first is None and self._file:
            self._first = reference_store.load(self._file, Capture(self._folder / "stored"))
            self._is_stored = self._first is not None
            if self._is_stored:
                events.note(f"Using the stored run of the reference on {self._case.title}.")
        if self._first is None:
            self._first = self._run_reference(self._case, checkpoint=self._checkpoint)
            if self._first.unreadable:
                self._file = None  # its records would not say so
            if self._file and self._first.exchanges:
                reference_store.save(self._file, self._first)
        return self._first

    def runs(self, candidate: Target, case: Case, *, bitwise: bool = True) -> Runs:
        """Run a candidate, and either arm again as needed. Raises `ReferenceFailed`, or the candidate's `SmokeError`.

        With `bitwise`, scenarios end at the first request that differs. The checkpoint can stop only
        each arm's first run, so a difference that was seen is always confirmed.
        """
        try:
            return self._runs(candidate, case, bitwise)
        except _Outdated:
            events.warn(
                f"The reference no longer gives its stored results on {self._case.title}; it is run anew."
            )
            self._first, self._second, self._is_stored = None, None, False
            return self._runs(candidate, case, bitwise)

    def _runs(self, candidate: Target, case: Case, bitwise: bool) -> Runs:
        recorded = self.first()

        def has_differed(session: Session) -> bool:
            return bitwise and not compare.last_request_is_equal(recorded, session)

        if not recorded.exchanges:
            return Runs(recorded, recorded)
        if not case.is_basic:
            case = replace(case, workload=Replay(recorded.exchanges, has_differed))
        may_change_kernels = candidate.cuda and bool(candidate.patches or not candidate.built)
        replayed = self._run(
            candidate, "candidate", case, list_kernels=may_change_kernels, checkpoint=self._checkpoint
        )
        expected = recorded.head(len(replayed.exchanges))
        differs = not compare.compare(expected, replayed).equal
        if not (differs or case.is_basic):
            return Runs(expected, replayed)
        if not case.is_basic:
            case = replace(case, workload=Replay(expected.exchanges))
        reference_floats, candidate_floats = compare.floats_to_fetch(expected, replayed)
        repeated = self._run(candidate, "candidate", case, candidate_floats)
        if replayed.loaded != repeated.loaded:
            raise _changed(candidate)
        if differs or not compare.agree(replayed, repeated):
            self._repeat_reference(expected, replace(case, variant={}), reference_floats)
        return Runs(expected, replayed, self._second, repeated)

    def _repeat_reference(self, first: Run, case: Case, keep: frozenset[str]) -> None:
        """Run the reference again, unless an earlier second run went as far and no floats are wanted."""
        if self._second and len(self._second.exchanges) >= len(first.exchanges) and not keep:
            return
        if self._second and not compare.agree(first, self._second):
            return  # one disagreement is final
        self._second = self._run_reference(case, keep)
        steady = first.loaded == self._second.loaded and compare.compare(first, self._second).equal
        if self._file and not steady:
            self._file.unlink(missing_ok=True)
        if self._is_stored and not steady:
            raise _Outdated
        if first.loaded != self._second.loaded:
            raise ReferenceFailed(_changed(self.target))

    def _run_reference(
        self, case: Case, keep: frozenset[str] = frozenset(), *, checkpoint: Checkpoint = carry_on
    ) -> Run:
        try:
            return self._run(self.target, "reference", case, keep, checkpoint=checkpoint)
        except SmokeError as error:
            if self._file:
                self._file.unlink(missing_ok=True)
            self._failure = ReferenceFailed(error)
            raise self._failure from error

    def _run(
        self,
        target: Target,
        arm: str,
        case: Case,
        keep: frozenset[str] = frozenset(),
        *,
        list_kernels: bool = False,
        checkpoint: Checkpoint = carry_on,
    ) -> Run:
        checkpoint()
        capture = Capture(self._folder / f"{arm}-{next(self._numbers)}", keep)
        with events.step(f"Run the {arm} on {case.title}") as advance:
            return run.run(
                target,
                case,
                capture,
                self._timeout,
                advance=advance,
                list_kernels=list_kernels,
                checkpoint=checkpoint,
            )


@contextmanager
def baseline(
    reference: Target, case: Case, timeout: float, checkpoint: Checkpoint = carry_on
) -> Iterator[Baseline]:
    """Give a baseline for a case's profile and workload, and keep its rows until the block ends."""
    with store.scratch("parity") as folder:
        yield Baseline(reference, case, folder, timeout, checkpoint)


def _changed(target: Target) -> SmokeError:
    return SmokeError(f"{target.binary} changed while it was being checked.", "Run again.")
