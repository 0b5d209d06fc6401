"""Reading the prompts that the user gives in files."""

from pathlib import Path

from buildtool.errors import UsageError
from buildtool.formats import byte_sizes, text_encoding

MAX_PROMPT_BYTES = 32 * 2**20
PROMPT_FILE_DESCRIPTION = f"a text file of at most {byte_sizes.format_size(MAX_PROMPT_BYTES)}"


def read_prompt(path: Path, hint: str = f"Give {PROMPT_FILE_DESCRIPTION}.") -> str:
    """Return a file's text, without the white space at its end.

    Raises `UsageError` with the `hint` if the file is unreadable, too large, not text or empty.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_PROMPT_BYTES + 1)
    except OSError as error:
        message = f"Can't read the prompt {path}: {error.strerror}."
        raise UsageError(message, hint, id="prompt-unreadable") from error
    if len(content) > MAX_PROMPT_BYTES:
        raise UsageError(f"The prompt {path} is too large or not text.", hint, id="prompt-too-large")

    prompt = text_encoding.decode_text(content, f"The prompt {path}").rstrip()
    if not prompt:
        raise UsageError(f"The prompt {path} is empty.", hint, id="prompt-empty")
    if "\0" in prompt:
        raise UsageError(f"The prompt {path} is too large or not text.", hint, id="prompt-not-text")
    return prompt
