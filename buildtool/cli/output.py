"""Drawing progress on standard error and results on standard output. No text is read as markup."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from buildtool.errors import BuildtoolError
from buildtool.events import Advance, Listener
from buildtool.text import redact, redact_all


class Output(Listener):
    def __init__(self, *, as_json: bool, server_flags: tuple[str, ...] = ()) -> None:
        self.as_json = as_json
        self.server_flags = server_flags  # what followed `--`
        self._said: set[str] = set()

    def note(self, message: str) -> None:
        self._once(message)

    def warn(self, message: str) -> None:
        self._once(f"{click.style('warning:', fg='yellow')} {message}")

    def _once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._aside(message)

    def _aside(self, message: str) -> None:
        click.echo(redact(message), file=sys.stderr)

    @contextmanager
    def step(self, title: str) -> Iterator[Advance]:
        start = time.monotonic()
        with self._bar(title) if sys.stderr.isatty() else self._lines(title) as advance:
            yield advance
        if (seconds := time.monotonic() - start) >= 10 or sys.stderr.isatty():
            self._aside(f"{title}: done in {seconds:.1f} s")

    @contextmanager
    def _bar(self, title: str) -> Iterator[Advance]:
        from rich import console, progress

        columns = (
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
        )
        terminal = console.Console(file=sys.stderr)
        with progress.Progress(*columns, console=terminal, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(redact(title), total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)

    @contextmanager
    def _lines(self, title: str) -> Iterator[Advance]:
        """For a log or a pipe: a line when the step starts, and one every half minute."""
        self._aside(title)
        start = last = time.monotonic()

        def advance(done: int, total: int) -> None:
            nonlocal last
            if time.monotonic() - last >= 30:
                last = time.monotonic()
                left = (
                    f", about {(last - start) * (total - done) / done:,.0f} s left"
                    if 0 < done < total
                    else ""
                )
                self._aside(f"  {done:,} of {total:,}{left}")

        yield advance

    def say(self, line: str = "", **style: Any) -> None:
        """A line of the result for people. With --json it goes to standard error."""
        click.echo(click.style(redact(line), **style) if style else redact(line), err=self.as_json)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[object]], *, keys: int = 0) -> None:
        """With `keys`, a table too wide for the terminal comes in parts that each repeat that many columns."""
        from rich import console, table, text

        stream = sys.stderr if self.as_json else sys.stdout
        terminal = console.Console(file=stream, width=None if stream.isatty() else 400)
        cells = [["-" if cell is None else redact(str(cell)) for cell in row] for row in rows]
        widths = [
            max(map(len, [*name.split(), *(row[n] for row in cells)])) + 2 for n, name in enumerate(headings)
        ]
        parts = [list(range(keys))]
        for column in range(keys, len(headings)):
            if keys and parts[-1][keys:] and sum(widths[n] for n in (*parts[-1], column)) > terminal.width:
                parts.append(list(range(keys)))
            parts[-1].append(column)
        for part in parts:
            narrow = keys and stream.isatty()  # there a heading takes several lines
            columns = (
                table.Column(headings[n], overflow="fold", width=widths[n] - 2 if narrow else None)
                for n in part
            )
            drawn = table.Table(*columns, box=None, pad_edge=False)
            for row in cells:
                drawn.add_row(*(text.Text(row[n]) for n in part))
            terminal.print(drawn, new_line_start=part is not parts[0])

    def result(self, data: dict[str, Any], error: BuildtoolError | None = None) -> None:
        """End the command: with its JSON object, or with `error`, which then carries that object."""
        if error:
            error.data = error.data | data
            raise error
        if self.as_json:
            click.echo(json.dumps(redact_all(data), indent=2))

    def failure(self, error: BuildtoolError) -> None:
        message, hint = redact(error.message), redact(error.hint)
        self._aside(f"{click.style('error:', fg='red', bold=True)} {message}")
        self._aside(f"hint: {hint}")
        if error.log:
            self._aside(f"log: {error.log}")
        log = str(error.log) if error.log else None
        details = {"id": error.id, "message": message, "hint": hint, "log": log}
        self.result(error.data | {"error": details})
