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
        id: str = "",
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
    exit_code = 2


class NotTextError(UsageError):
    """A file that should be text is not in a Unicode encoding."""


class SourceError(BuildtoolError):
    exit_code = 3


class DamagedStoreError(BuildtoolError):
    """Git can't read its own store. The command line repairs that, and runs the command once more."""

    exit_code = 3


class PatchError(BuildtoolError):
    exit_code = 4


class BuildError(BuildtoolError):
    exit_code = 5


class MachineError(BuildtoolError):
    """The machine lacks the disk, the memory or the toolkit to compile. No patch or commit is to blame."""

    exit_code = 5


class SmokeError(BuildtoolError):
    """A model file is unusable, or a server did not load it and generate."""

    exit_code = 6


class DiffersError(BuildtoolError):
    exit_code = 7


class InconclusiveError(BuildtoolError):
    exit_code = 8


class PublishError(BuildtoolError):
    """Publishing or installing failed."""

    exit_code = 9


class SlowdownError(BuildtoolError):
    exit_code = 10
