"""Saving a benchmark's report as a file: JSON, CSV, Markdown or one HTML page."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from buildtool.bench import charts, overview, tables
from buildtool.bench.bench_report import BenchGroup, BenchReport
from buildtool.formats import report_pages, templating
from buildtool.formats.document import Json
from buildtool.formats.report_pages import TextTable, escape_markdown, render_markdown_table
from buildtool.verify.reporting.verify_report import (
    ReportedFileDiff,
    make_parity_table,
    make_reach_table,
    render_markdown_diffs,
)

SUFFIXES = (".json", ".csv", ".md", ".html")


def is_for_people(path: Path) -> bool:
    """Return whether a file of this name gets a page to read, which can show diffs, and not data."""
    return path.suffix.lower() in (".md", ".html")


def save_report(report: BenchReport, path: Path, diffs: Sequence[ReportedFileDiff] = ()) -> None:
    """Write a report in the format that the file's suffix names, with no secret and no folder of this machine."""
    public_report = report.to_publishable()
    match path.suffix.lower():
        case ".md":
            content = _render_markdown(public_report, diffs)
        case ".html":
            content = _render_html(public_report, diffs)
        case ".csv":
            content = _render_csv(public_report)
        case _:
            content = public_report.to_text()
    report_pages.write_report(path, content)


def _render_csv(report: BenchReport) -> str:
    """Return a line for each sample, and a line for each arm that failed."""
    rows: list[Json] = []
    for group in report.groups:
        labels = {"arch": group.arch, "profile": group.profile}
        for sample in group.samples:
            rows.append(labels | {"status": "measured"} | sample.to_json())
        for arm in group.failed_arms:
            rows.append(labels | {"status": "failed", "arm": arm.name, "reason": arm.reason})

    columns: list[str] = []
    for row in rows:
        columns += [column for column in row if column not in columns]
    output = io.StringIO()
    writer = csv.DictWriter(output, columns, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({column: _escape_formula(cell) for column, cell in row.items()})
    return output.getvalue()


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r\n]", cell):
        return f"'{cell}"
    return cell


def _render_markdown(report: BenchReport, diffs: Sequence[ReportedFileDiff]) -> str:
    blocks = [f"## Benchmark of {escape_markdown(report.title)}", _markdown_bullets(tables.facts(report))]
    blocks += [
        escape_markdown(overview.describe_finding(report)),
        render_markdown_table(overview.make_table(report)),
    ]
    blocks += map(escape_markdown, tables.conclusions(report))
    for group in report.groups:
        blocks += _markdown_blocks_of_group(group, report.settings.streams)
    if report.parity:
        blocks += _markdown_section("Code that ran", make_reach_table(report.parity))
    blocks += [render_markdown_diffs(diffs), escape_markdown(tables.method(report))]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _markdown_blocks_of_group(group: BenchGroup, streams: int) -> list[str]:
    kernel_blocks = []
    for comparison in group.kernel_times:
        kernel_blocks += _markdown_section(tables.kernel_title(comparison), tables.kernels(comparison))
    return [
        f"### {escape_markdown(tables.title(group))}",
        *map(escape_markdown, tables.remarks(group)),
        *_markdown_section("Ranking", tables.ranking(group)),
        *_markdown_section("Speed by depth", tables.depths(group)),
        *_markdown_section("Speed by batch width", tables.widths(group)),
        *_markdown_section("Differences in acceptance", tables.acceptance_differences(group)),
        *kernel_blocks,
        "<details><summary>All figures and flags</summary>",
        render_markdown_table(tables.comparisons(group)),
        render_markdown_table(tables.acceptance(group)),
        render_markdown_table(tables.figures(group, streams)),
        _markdown_bullets((arm.name, tables.command(arm)) for arm in group.arms),
        "</details>",
    ]


def _markdown_section(title: str, table: TextTable) -> list[str]:
    """Return a title and its table, or nothing if the table has no rows."""
    return [f"**{escape_markdown(title)}**", render_markdown_table(table)] if table.rows else []


def _markdown_bullets(named_values: Iterable[tuple[str, str]]) -> str:
    return "\n".join(
        f"- **{escape_markdown(name)}:** {escape_markdown(value)}" for name, value in named_values
    )


def _render_html(report: BenchReport, diffs: Sequence[ReportedFileDiff]) -> str:
    evidence = [make_parity_table(report.parity), make_reach_table(report.parity)] if report.parity else []
    variables = {
        "document": report,
        "overview": overview,
        "tables": tables,
        "charts": charts,
        "evidence": evidence,
        "diffs": diffs,
    }
    return templating.render_template("bench.html", variables)
