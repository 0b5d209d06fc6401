"""The parts that the reports of `verify` and `bench` share: tables, escaping for Markdown, and saving."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

from buildtool.errors import UsageError
from buildtool.state import backups


@dataclass(frozen=True)
class TextTable:
    """A table of plain text, which can be shown in Markdown, in HTML or on the terminal."""

    headings: list[str]
    rows: list[list[str]]

    @classmethod
    def from_rows(cls, rows: Sequence[dict[str, str]]) -> Self:
        """Return the table of rows that are keyed by heading, without the columns that are empty."""
        headings = []
        for heading in dict.fromkeys(chain(*rows)):
            if any(row.get(heading) for row in rows):
                headings.append(heading)
        cells = []
        for row in rows:
            cells.append([row.get(heading) or "-" for heading in headings])
        return cls(headings, cells)


def escape_markdown(value: str) -> str:
    """Return text on one line, escaped so that Markdown shows it literally."""
    one_line = " ".join(value.split())
    return re.sub(r"[\\`*|<\[~]|(?<!\w)_", r"\\\g<0>", one_line)


def render_markdown_table(table: TextTable) -> str:
    """Return a table in Markdown, or an empty string if it has no rows."""
    if not table.rows:
        return ""
    separator = ["---"] * len(table.headings)
    lines = []
    for row in (table.headings, separator, *table.rows):
        cells = " | ".join(map(escape_markdown, row))
        lines.append(f"| {cells} |")
    return "\n".join(lines)


def check_report_path(path: Path, suffixes: Collection[str]) -> None:
    """Raise `UsageError` if a report could not be saved at `path`. Call this before a long run."""
    if path.suffix.lower() not in suffixes:
        raise UsageError(
            f"The extension of {path} is not that of a report format.",
            f"End the name with {', '.join(suffixes)}.",
            id="unknown-report-format",
        )
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(
            f"Can't write {path}.", "Name a file in a writable folder.", id="report-not-writable"
        )


def write_report(path: Path, content: str) -> None:
    """Save a report. A file of the user's that it replaces is backed up."""
    path.parent.mkdir(parents=True, exist_ok=True)
    backups.write_generated_file(path, content.encode())
