"""Reading the prompts that the user gives in files."""

from pathlib import Path

from buildtool import text
from buildtool.errors import UsageError

MAX_BYTES = 32 * 2**20
ASKED_FOR = f"a text file of at most {text.show_size(MAX_BYTES)}"


def read(path: Path, hint: str = f"Give {ASKED_FOR}.") -> str:
    """Return a file's text, without the white space at its end.

    Raises `UsageError` with the `hint` if the file is unreadable, too large, not text or empty.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        message = f"Can't read the prompt {path}: {error.strerror}."
        raise UsageError(message, hint, id="prompt-unreadable") from error
    if len(content) > MAX_BYTES:
        raise UsageError(f"The prompt {path} is too large or not text.", hint, id="prompt-too-large")

    prompt = text.decode(content, f"The prompt {path}").rstrip()
    if not prompt:
        raise UsageError(f"The prompt {path} is empty.", hint, id="prompt-empty")
    if "\0" in prompt:
        raise UsageError(f"The prompt {path} is too large or not text.", hint, id="prompt-not-text")
    return prompt
