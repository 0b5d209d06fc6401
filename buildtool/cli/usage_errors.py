"""The error for options that are valid one by one, and wrong together."""

import click


class OptionsError(click.UsageError):
    """The options of a command don't go together. Unlike click's own errors, this has an id for the JSON."""

    def __init__(self, message: str, *, id: str) -> None:
        super().__init__(message)
        self.id = id
