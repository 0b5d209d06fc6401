"""What the reports of `verify` and `bench` share: tables, Markdown in which text stays text, and saving."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

from buildtool import backups
from buildtool.errors import UsageError


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, rows: Sequence[dict[str, str]]) -> Self:
        """A table of rows that are keyed by heading, without the columns that are empty."""
        headings = [name for name in dict.fromkeys(chain(*rows)) if any(row.get(name) for row in rows)]
        return cls(headings, [[row.get(name) or "-" for name in headings] for row in rows])


def markdown_text(value: str) -> str:
    return re.sub(r"[\\`*|<\[~]|(?<!\w)_", r"\\\g<0>", " ".join(value.split()))


def markdown_table(table: Table) -> str:
    if not table.rows:
        return ""
    lines = [table.headings, ["---"] * len(table.headings), *table.rows]
    return "\n".join(f"| {' | '.join(map(markdown_text, line))} |" for line in lines)


def check(path: Path, suffixes: Collection[str]) -> None:
    """Refuse before a run what could not be saved after it."""
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"No format has the ending of {path}.", f"End the name with {', '.join(suffixes)}.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"Can't write {path}.", "Name a file in a writable folder.")


def write(path: Path, content: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    backups.write_output(path, content.encode())
