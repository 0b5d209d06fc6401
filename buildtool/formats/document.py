"""The base class of values that are stored or printed as JSON."""

import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from buildtool.privacy import redaction

Json = dict[str, Any]
"""A JSON object on its way into or out of the program."""


class Document(BaseModel):
    """A frozen value that is written back as it was read: unknown keys are kept, and absent keys stay absent."""

    model_config = ConfigDict(frozen=True, extra="allow", populate_by_name=True, defer_build=True)

    def to_json(self) -> Json:
        """Return the document as a JSON object."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)

    def to_text(self) -> str:
        """Return the document as indented JSON text."""
        return json.dumps(self.to_json(), indent=2) + "\n"

    def replace(self, **changes: object) -> Self:
        """Return a copy with these fields changed. The new values are not validated."""
        return self.model_copy(update=changes)

    def to_publishable(self) -> Self:
        """Return a copy that can be published: it has no secret and no folder of this machine."""
        return self.model_validate(redaction.make_publishable(self.to_json()))
