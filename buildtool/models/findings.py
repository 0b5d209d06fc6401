"""A statement about model files that is made without loading them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from buildtool.errors import SmokeError


@dataclass(frozen=True)
class ModelFinding:
    """A prediction of what llama-server will make of a model.

    The levels `ok` and `error` are certain. A `warning` is certain but harmless, and `unknown` marks what only
    loading the model can tell.
    """

    level: Literal["ok", "warning", "error", "unknown"]
    message: str
    hint: str = ""
    data: dict[str, Any] = field(default_factory=dict)  # keys for the command's JSON
    id: str = field(default="model-check-failed", kw_only=True)  # of the error that it is raised as

    def as_error(self) -> SmokeError:
        """Return the error to raise for this finding."""
        return SmokeError(self.message, self.hint, id=self.id, data=self.data)
