"""Reading the user's own prompts."""

from pathlib import Path

from buildtool import text
from buildtool.errors import UsageError

MAX_BYTES = 32 * 2**20
ASKED_FOR = f"a text file of at most {text.show_size(MAX_BYTES)}"


def read(path: Path, hint: str = f"Give {ASKED_FOR}.") -> str:
    """Return a file's text, without the blank space at its end."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Can't read the prompt {path}: {error.strerror}.", hint) from error
    if len(content) > MAX_BYTES:
        raise UsageError(f"The prompt {path} is too large or not text.", hint)
    decoded = text.decode(content, f"The prompt {path}").rstrip()
    if not decoded or "\0" in decoded:
        raise UsageError(f"The prompt {path} is {'too large or not text' if decoded else 'empty'}.", hint)
    return decoded
