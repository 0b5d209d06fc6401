"""The results as files: JSON, CSV, Markdown and one HTML page."""

import csv
import io
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from buildtool import store, templating, text
from buildtool.bench import charts, tables
from buildtool.errors import UsageError


def _csv(document: dict[str, Any]) -> str:
    """A line for each request, and one for each arm that failed."""
    rows = []
    for group in document["groups"]:
        place = {key: group[key] for key in ("arch", "profile")}
        rows += [place | {"status": "measured"} | sample for sample in group["samples"]]
        rows += [
            place | {"status": "failed", "arm": arm["name"], "reason": arm["reason"]}
            for arm in group["arms"]
            if arm["status"] == "failed"
        ]
    out = io.StringIO()
    writer = csv.DictWriter(out, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def _markdown(document: dict[str, Any]) -> str:
    def plain(value: str) -> str:
        return re.sub(r"[\\`*|<\[~]|(?<!\w)_", r"\\\g<0>", " ".join(value.split()))

    def table(shown: tables.Table) -> str:
        lines = [
            map(plain, shown.headings),
            ["---"] * len(shown.headings),
            *(map(plain, r) for r in shown.rows),
        ]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines) if shown.rows else ""

    parts = [f"## Benchmark of {plain(document['title'])}", plain(tables.method(document))]
    parts += map(plain, tables.conclusions(document))
    for group in document["groups"]:
        parts += [f"### {plain(tables.title(group))}", table(tables.comparisons(group))]
        parts += [
            table(tables.figures(group, document["settings"]["streams"])),
            *map(plain, tables.remarks(group)),
        ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _html(document: dict[str, Any]) -> str:
    return templating.render("bench.html", {"document": document, "tables": tables, "charts": charts})


_WRITERS: dict[str, Callable[[dict[str, Any]], str]] = {
    ".json": lambda document: json.dumps(document, indent=2) + "\n",
    ".csv": _csv,
    ".md": _markdown,
    ".html": _html,
}


def check(path: Path) -> None:
    """Refuse before the run what could not be saved after it."""
    if path.suffix.lower() not in _WRITERS:
        raise UsageError(f"No format has the ending of {path}.", f"End the name with {', '.join(_WRITERS)}.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"Can't write {path}.", "Name a file in a writable folder.")


def save(document: dict[str, Any], path: Path) -> None:
    """These files get passed around, so they hold no secret and no folder of this machine."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with store.replacing(path) as partial:
        partial.write_text(_WRITERS[path.suffix.lower()](text.public(document)), encoding="utf-8")
