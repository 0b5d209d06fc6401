"""Each kind of failure, with its exit code. The command line catches them in one place."""

from pathlib import Path
from typing import Any


class BuildtoolError(Exception):
    """A failure that the user is told of: what happened and why (`message`), and what to do next (`hint`).

    The `id` names the kind of failure for programs and tests. It stays the same when the wording changes.
    """

    exit_code = 1

    def __init__(
        self,
        message: str,
        hint: str,
        *,
        id: str,
        log: Path | None = None,
        data: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.id = id
        self.message = message
        self.hint = hint
        self.log = log
        self.data = data or {}  # the command's JSON keys, as far as they are known


class UsageError(BuildtoolError):
    """The command line, the recipe or another file of the user's is not valid."""

    exit_code = 2


class NotTextError(UsageError):
    """A file that should be text is not in a Unicode encoding."""


class SourceError(BuildtoolError):
    """The source of llama.cpp can't be fetched, or is not what the recipe pins."""

    exit_code = 3


class DamagedStoreError(BuildtoolError):
    """Git can't read its own store. The command line repairs that, and runs the command once more."""

    exit_code = 3


class PatchError(BuildtoolError):
    """A patch can't be read, or does not apply."""

    exit_code = 4


class BuildError(BuildtoolError):
    """Configuring or compiling failed."""

    exit_code = 5


class MachineError(BuildtoolError):
    """The machine lacks the disk, the memory or the toolkit to compile. No patch or commit is to blame."""

    exit_code = 5


class SmokeError(BuildtoolError):
    """A model file is unusable, or a server did not load it and generate."""

    exit_code = 6


class DiffersError(BuildtoolError):
    """The candidate's output differs from the reference's by more than is allowed."""

    exit_code = 7


class InconclusiveError(BuildtoolError):
    """The checks that ran are not enough to reach a verdict."""

    exit_code = 8


class PublishError(BuildtoolError):
    """Publishing or installing failed."""

    exit_code = 9


class SlowdownError(BuildtoolError):
    """A benchmark measured a larger slowdown than is allowed."""

    exit_code = 10
