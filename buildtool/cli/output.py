"""Draws progress on standard error and results on standard output. No text is read as markup.

Secrets are redacted from everything that is printed. Rich is imported only when it is needed, since that is slow.
"""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import click

from buildtool.cli.progress import LogDisplay, TerminalDisplay
from buildtool.errors import BuildtoolError
from buildtool.events import ProgressCallback, ProgressListener, StageForecast
from buildtool.privacy.redaction import redact, redact_json

_COLUMN_GAP = 2
# A table in a file or a pipe may be this many characters wide.
_WIDTH_WITHOUT_TERMINAL = 400


class Output(ProgressListener):
    """Prints the notes, the progress and the result of one command."""

    def __init__(
        self,
        *,
        as_json: bool,
        server_flags: tuple[str, ...] = (),
        verbose: bool = False,
        program: str = "buildtool",
        complete_hints: Callable[[str], str] = str,
    ) -> None:
        self.as_json = as_json
        self.verbose = verbose
        # How the user starts buildtool, as a shell reads it.
        self.program = program
        # The words that followed `--` on the command line.
        self.server_flags = server_flags
        # Returns a message with the user's recipe and folders added to the commands that it suggests.
        self._complete_hints = complete_hints
        self._printed_messages: set[str] = set()
        display_class = TerminalDisplay if sys.stderr.isatty() else LogDisplay
        self._progress = display_class(self._print_to_stderr, verbose=verbose)

    def note(self, message: str) -> None:
        """Print a note on standard error, unless it has been printed before."""
        self._print_once(message)

    def detail(self, message: str) -> None:
        """Print a note as `note` does, but only with --verbose."""
        if self.verbose:
            self._print_once(message)

    def warn(self, message: str) -> None:
        """Print a warning on standard error, unless it has been printed before."""
        self._print_once(f"{click.style('warning:', fg='yellow')} {message}")

    def _print_once(self, message: str) -> None:
        if message not in self._printed_messages:
            self._printed_messages.add(message)
            self._print_to_stderr(self._complete_hints(message))

    def _print_to_stderr(self, message: str) -> None:
        with self._progress.making_room():
            click.echo(redact(message), file=sys.stderr)

    def step(self, title: str) -> AbstractContextManager[ProgressCallback]:
        """Return a context that shows the progress of a step, and yields the function that reports that progress."""
        return self._progress.show_step(title)

    def stage(self, title: str, forecast: StageForecast) -> AbstractContextManager[object]:
        """Return a context that shows a stage of a long job, with the time that is left of the whole job."""
        return self._progress.show_step(title, forecast)

    def say(self, line: str = "", **style: Any) -> None:
        """Print a line of the result for people, with click's `style`. With --json it goes to standard error."""
        line = redact(self._complete_hints(line))
        if style:
            line = click.style(line, **style)
        with self._progress.making_room():
            click.echo(line, err=self.as_json)

    def print_table(
        self, headings: Sequence[str], rows: Iterable[Sequence[object]], *, keys: int = 0
    ) -> None:
        """Print a table for people. A cell that is None is shown as a dash.

        `keys` is the number of leading columns that identify a row. If there are any, a table that is too wide
        for the terminal is printed in parts, each of which repeats those columns.
        """
        from rich import console, table, text

        stream = sys.stderr if self.as_json else sys.stdout
        terminal = console.Console(file=stream, width=None if stream.isatty() else _WIDTH_WITHOUT_TERMINAL)
        cell_rows = []
        for row in rows:
            cell_rows.append(["-" if cell is None else redact(str(cell)) for cell in row])
        widths = _narrowest_column_widths(headings, cell_rows)
        # With a fixed width, a heading of several words takes several lines.
        has_fixed_widths = keys > 0 and stream.isatty()

        for part_number, column_indexes in enumerate(_split_columns(widths, keys, terminal.width)):
            columns = [
                table.Column(
                    headings[index], overflow="fold", width=widths[index] if has_fixed_widths else None
                )
                for index in column_indexes
            ]
            part = table.Table(*columns, box=None, pad_edge=False)
            for cells in cell_rows:
                part.add_row(*(text.Text(cells[index]) for index in column_indexes))
            with self._progress.making_room():
                terminal.print(part, new_line_start=part_number > 0)

    def finish(self, json_result: dict[str, Any], error: BuildtoolError | None = None) -> None:
        """End the command: print its JSON object if --json is set, or raise `error`, which then carries the object."""
        if error:
            error.data = error.data | json_result
            raise error
        if self.as_json:
            click.echo(json.dumps(redact_json(json_result), indent=2))

    def print_failure(self, error: BuildtoolError) -> None:
        """Print an error's message, hint and log, and then the JSON object if --json is set."""
        message = redact(self._complete_hints(error.message))
        hint = redact(self._complete_hints(error.hint))
        self._print_to_stderr(f"{click.style('error:', fg='red', bold=True)} {message}")
        self._print_to_stderr(f"hint: {hint}")
        if error.log:
            self._print_to_stderr(f"log: {error.log}")
        log = str(error.log) if error.log else None
        details = {"id": error.id, "message": message, "hint": hint, "log": log}
        self.finish(error.data | {"error": details})


def _narrowest_column_widths(headings: Sequence[str], cell_rows: Sequence[Sequence[str]]) -> list[int]:
    """Return for each column the width of its longest cell, or of the longest word of its heading."""
    widths = []
    for index, heading in enumerate(headings):
        unbreakable_texts = heading.split() + [cells[index] for cells in cell_rows]
        widths.append(max(map(len, unbreakable_texts)))
    return widths


def _split_columns(widths: Sequence[int], key_count: int, terminal_width: int) -> list[list[int]]:
    """Return the column indexes of each part of a table. A table without key columns has only one part."""
    key_indexes = list(range(key_count))
    parts = [list(key_indexes)]
    for index in range(key_count, len(widths)):
        has_own_column = len(parts[-1]) > key_count
        width_with_column = sum(widths[column] + _COLUMN_GAP for column in (*parts[-1], index))
        if key_count and has_own_column and width_with_column > terminal_width:
            parts.append(list(key_indexes))
        parts[-1].append(index)
    return parts
