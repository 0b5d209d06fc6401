"""Reading JSON documents that give the version of their layout in a `format` key."""

import json
from pathlib import Path
from typing import Any

from buildtool.errors import BuildtoolError


def read_versioned_json(path: Path, version: int) -> dict[str, Any] | None:
    """Return the JSON object in a file, or None if the file is missing, damaged or of another format."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    if isinstance(document, dict) and document.get("format") == version:
        return document
    return None


def require_format(
    actual: int | str, version: int | str, what: str, error_class: type[BuildtoolError]
) -> None:
    """Raise `error_class` if the document called `what` has another format than the one this release reads."""
    if actual != version:
        raise error_class(
            f"{what} has format {actual}; this release reads {version}.",
            "Upgrade buildtool.",
            id="unsupported-format",
        )


def require_readable_format(actual: int, newest: int, what: str, error_class: type[BuildtoolError]) -> None:
    """Do what `require_format` does, for a document whose earlier formats are all still read."""
    if not 1 <= actual < newest:
        require_format(actual, newest, what, error_class)
