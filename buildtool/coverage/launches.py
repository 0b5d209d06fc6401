"""Listing and timing the CUDA kernels that a program launches, through CUPTI and launches.c."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from buildtool import events
from buildtool.builder import compilers
from buildtool.builder.readiness import MachineCheck
from buildtool.changes import kernel_code
from buildtool.coverage import cupti
from buildtool.errors import BuildError, MachineError
from buildtool.state import store
from buildtool.system import gpu, process

_TRACER_SOURCE = Path(__file__).with_name("launches.c")
# The driver loads the tracer when it is initialized. This makes no context, so it takes no VRAM.
_TRIAL_PROGRAM = "import ctypes; print('cuInit returned', ctypes.CDLL('libcuda.so.1').cuInit(0))"
_TRIAL_SECONDS = 120
_TIMER_SECONDS = 120  # the most that the tracer may take to start or to end a recording
_TIMER_POLL_SECONDS = 0.01


class KernelLaunch(NamedTuple):
    """One run of a kernel, or one copy of memory, with its times on CUPTI's clock."""

    start_ns: int
    end_ns: int
    card: int
    # A copy has words here, such as `copy to the card`.
    symbol: str

    @property
    def is_copy(self) -> bool:
        """Whether this is a copy of memory. No kernel's symbol has a space."""
        return " " in self.symbol


@dataclass(frozen=True)
class KernelTimer:
    """Has the tracer in a running program time its kernels, by means of files in an empty folder."""

    folder: Path

    def environment(self) -> dict[str, str]:
        """Return the variables that the program needs. Raises `MachineError` if CUPTI doesn't start."""
        variables = _tracer_variables(require_cupti(), self.folder / "launches")
        del variables["BUILDTOOL_KERNELS"]
        return variables | {"BUILDTOOL_KERNEL_TIMES": str(self.folder)}

    @contextmanager
    def record(self) -> Iterator[list[KernelLaunch]]:
        """Yield a list that, once the block has ended, holds the launches that the program made during it.

        Raises `MachineError` if the tracer fails, or records nothing.
        """
        kernel_launches: list[KernelLaunch] = []
        request = self.folder / "record"
        request.touch()
        try:
            self._wait_for(self.folder / "recording")
            yield kernel_launches
        finally:
            request.unlink()
        recorded = self.folder / "launches"
        self._wait_for(recorded)
        portable_symbol = cache(kernel_code.portable_symbol)
        with recorded.open(errors="replace") as lines:
            for line in lines:
                start, end, card, symbol = line.rstrip("\n").split(" ", 3)
                kernel_launches.append(KernelLaunch(int(start), int(end), int(card), portable_symbol(symbol)))
        recorded.unlink()
        if all(launch.is_copy for launch in kernel_launches):
            raise MachineError(
                "CUPTI recorded no kernel.",
                "Check that the profile puts layers on the card.",
                id="no-kernel-timed",
            )

    def _wait_for(self, path: Path) -> None:
        """Wait until the tracer has made a file. Raise `MachineError` if it reports a failure, or takes too long."""
        deadline = time.monotonic() + _TIMER_SECONDS
        while True:
            # This is asked first, since the tracer reports lost records before it makes the file.
            is_made = path.exists()
            if failure := _read_reported_failure(self.folder / "launches", _not_timed_error):
                raise failure
            if is_made:
                return
            if time.monotonic() > deadline:
                raise _not_timed_error(f"the tracer did not answer within {_TIMER_SECONDS} s", None)
            time.sleep(_TIMER_POLL_SECONDS)


def tracer_environment(listing: Path) -> dict[str, str]:
    """Return the variables with which a program lists its kernels in the file `listing`.

    If CUPTI doesn't start, it warns and returns no variables.
    """
    try:
        return _tracer_variables(require_cupti(), listing)
    except (BuildError, MachineError) as error:
        events.warn(f"{error.message} {error.hint}")
        return {}


def read_launched_kernels(listing: Path) -> frozenset[str]:
    """Return the symbols of the launched kernels. If the tracer did not run, it warns and returns none."""
    if failure := _read_reported_failure(listing):
        events.warn(f"{failure.message} {failure.hint}")
        return frozenset()
    if not listing.exists():
        events.warn("A program ran without the kernel tracer, so none of its kernels counts as run.")
        return frozenset()
    return frozenset(map(kernel_code.portable_symbol, listing.read_text().split()))


def require_cupti() -> Path:
    """Return the first CUPTI library that starts on this machine.

    Raises `MachineError`, with CUPTI's own error code and a hint, if none does.
    """
    failures = []
    try:
        for library in cupti.find_candidates():
            failure = _trial_failure(library)
            if failure is None:
                return library
            failures.append(failure)
    except MachineError as error:
        failures.append(error)
    raise failures[0]


def doctor_checks() -> list[MachineCheck]:
    """Return `doctor`'s check of CUPTI, if there is a card.

    A failure is only a warning, since building and serving need no CUPTI.
    """
    if not gpu.list_cards():
        return []
    try:
        return [MachineCheck("CUPTI", "ok", f"{require_cupti()} starts")]
    except (BuildError, MachineError) as error:
        return [MachineCheck("CUPTI", "warning", error.message, error.hint)]


def _tracer_variables(library: Path, listing: Path) -> dict[str, str]:
    """Compile the tracer if that is needed, and return the variables that have the driver load it."""
    tracer = compilers.compile_preload_library(
        _TRACER_SOURCE, store.cached_sha256(_TRACER_SOURCE), "the kernel tracer"
    )
    return {
        "CUDA_INJECTION64_PATH": str(tracer),
        "BUILDTOOL_CUPTI": str(library),
        "BUILDTOOL_KERNELS": str(listing),
        "BUILDTOOL_CUPTI_FAILURE": str(_failure_file(listing)),
    }


def _failure_file(listing: Path) -> Path:
    return listing.with_name(f"{listing.name}.failure")


@cache
def _trial_failure(library: Path) -> MachineError | None:
    """Have the driver start the tracer with this CUPTI, as in a server. Return the error, or None if it works."""
    with store.scratch_folder("cupti") as scratch:
        listing = scratch / "kernels"
        result = process.run_captured(
            [sys.executable, "-I", "-c", _TRIAL_PROGRAM],
            env=os.environ | _tracer_variables(library, listing),
            timeout=_TRIAL_SECONDS,
        )
        if failure := _read_reported_failure(listing):
            return failure
        if listing.exists():
            return None
    last_line = result.output.strip().rpartition("\n")[2] or process.describe_exit(result.code)
    return _not_started_error(f"the driver did not start {library} ({last_line})", None)


def _not_started_error(cause: str, code: int | None) -> MachineError:
    return MachineError(
        f"CUPTI doesn't start, so no kernel can be shown to run: {cause}.",
        cupti.hint_for_error(code),
        id="cupti-not-started",
    )


def _not_timed_error(cause: str, code: int | None) -> MachineError:
    hint = (
        cupti.hint_for_error(code) if code else "Leave more VRAM and disk space free, or time fewer --tokens."
    )
    return MachineError(f"CUPTI can't time the kernels: {cause}.", hint, id="cupti-timing-failed")


def _read_reported_failure(
    listing: Path, make_error: Callable[[str, int | None], MachineError] = _not_started_error
) -> MachineError | None:
    """Return the failure that launches.c wrote to its file, or None if it wrote none."""
    if not _failure_file(listing).exists():
        return None
    code, _, description = _failure_file(listing).read_text(errors="replace").strip().partition(" ")
    return make_error(description, int(code) if code.isdecimal() else None)
