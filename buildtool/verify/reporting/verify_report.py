"""The report that `verify --save` writes for a pull request, as JSON, Markdown or one HTML page."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from buildtool.formats import report_pages, templating
from buildtool.formats.document import Document
from buildtool.formats.report_pages import TextTable
from buildtool.verify.explain import wording
from buildtool.verify.reporting.summary import VerifySummary
from buildtool.verify.result_types import CaseOutcome
from buildtool.verify.storage.evidence import MachineFacts, ProfileFacts

REPORT_VERSION = 1

# The diff in Markdown is cut to this many lines, since a comment on a pull request holds 65,536 characters.
_MOST_DIFF_LINES = 600
_MOST_MISSED_PER_PATCH = 30


class ReportedDiffLine(Document):
    """One line of a diff, with a mark that says whether it ran."""

    # The text is as in a unified diff, with the leading sign.
    text: str
    # The line's number in the patched file.
    number: int | None
    # Whether the line is changed code that was not seen to run.
    missed: bool


class ReportedFileDiff(Document):
    """The lines of one changed file's diff."""

    path: str
    lines: tuple[ReportedDiffLine, ...]


class VerifyReport(VerifySummary):
    """The report adds to the summary what was checked, on which machine, and the diff of the patches."""

    format: int
    buildtool: str
    title: str
    date: str
    # Why the build did not pass.
    failure: str | None
    commit: str | None
    patches: tuple[str, ...]
    machine: MachineFacts | None
    profiles: tuple[ProfileFacts, ...]
    diffs: tuple[ReportedFileDiff, ...]

    @property
    def headline(self) -> str:
        """Return one sentence with the verdict and how much was checked."""
        return f"{self.verdict}: {self.rows_compared:,} rows of logits compared; {self.reached}."


def make_parity_table(summary: VerifySummary) -> TextTable:
    """Return a table with the verdict of each profile in each variant."""
    rows = []
    for result in summary.results:
        row = {
            "arch": result.arch or "",
            "profile": result.profile,
            "variant": result.variant_name,
            "rows of logits": f"{result.rows_compared:,}",
            "differing": "" if result.rows_differing is None else str(result.rows_differing),
            "verdict": result.verdict,
            "reason": result.reason or "",
        }
        rows.append(row)
    return TextTable.from_rows(rows)


def make_reach_table(summary: VerifySummary) -> TextTable:
    """Return a table that says how much of each patch ran on each arch."""
    rows = [{"patch": reach.patch, "arch": reach.arch or "", "reach": str(reach)} for reach in summary.reach]
    return TextTable.from_rows(rows)


def _profile_table(report: VerifyReport) -> TextTable:
    """Return a table with each profile's models and flags, and its cases without a variant."""
    rows = []
    for profile in report.profiles:
        cases = [case for case in report.cases if case.profile == profile.name and not case.variant]
        compared_cases = [case for case in cases if case.verdict != "not-run"]
        cases_not_run = [case for case in cases if case.verdict == "not-run"]
        variables = [f"{name}={value}" for name, value in profile.env.items()]
        depth = max((case.depth for case in cases), default=0)
        row = {
            "profile": profile.name,
            "models": ", ".join(f"{model.name} ({model.sha256[0][:12]})" for model in profile.models),
            "flags": " ".join([*variables, *profile.args]),
            "depth": f"{depth:,}",
            "compared": _list_cases(compared_cases),
            "not run": _list_cases(cases_not_run),
        }
        rows.append(row)
    return TextTable.from_rows(rows)


def _list_cases(cases: Sequence[CaseOutcome]) -> str:
    """Return the names of some cases without repeats, each with its reason if it has any."""
    labels = [f"{case.name} ({case.reason})" if case.reason else case.name for case in cases]
    return ", ".join(dict.fromkeys(labels))


def _tables(report: VerifyReport) -> dict[str, TextTable]:
    """Return the report's tables by their titles, leaving out those that are empty."""
    tables = {
        "What was run": _profile_table(report),
        "Logits": make_parity_table(report),
        "How much of each patch ran": make_reach_table(report),
    }
    return {title: table for title, table in tables.items() if table.rows}


def _fact_lines(report: VerifyReport) -> list[str]:
    """Return the lines above the tables: the failure, what was built and the machine."""
    lines = []
    if report.failure:
        lines.append(report.failure)
    if report.commit:
        lines.append(f"Commit: {report.commit}")
    if report.patches:
        lines.append(f"Patches: {', '.join(report.patches)}")
    if report.machine:
        cards = [card.name_with_driver for card in report.machine.cards]
        lines.append(f"Machine: {', '.join([*cards, report.machine.cpu])}")
    return lines


def _explanations(report: VerifyReport) -> list[wording.Explanation]:
    """Return the explanations of all differences, each with its profile and variant before its heading."""
    explanations = []
    for result in report.results:
        label = f"{result.profile} {result.variant_name}".strip()
        for heading, details in wording.describe_explanations(result):
            explanations.append((f"{label}: {heading}", details))
    return explanations


def _missed_code_lines(report: VerifyReport) -> list[str]:
    """Return a line for each piece of changed code that was not seen to run, up to a limit for each patch."""
    lines = []
    for reach in report.reach:
        lines += [f"{reach.patch}: {missed}" for missed in reach.missed[:_MOST_MISSED_PER_PATCH]]
        unlisted_count = len(reach.missed) - _MOST_MISSED_PER_PATCH
        if unlisted_count > 0:
            lines.append(f"{reach.patch}: and {unlisted_count:,} more")
    return lines


def render_markdown_diffs(diffs: Sequence[ReportedFileDiff]) -> str:
    """Return the diffs as a folded block of Markdown, or an empty text if there are none."""

    def has_run_fully(diff: ReportedFileDiff) -> bool:
        return not any(line.missed for line in diff.lines)

    # Files with lines that did not run come first, since a long diff is cut.
    lines = []
    for diff in sorted(diffs, key=has_run_fully):
        lines.append(f"+++ {diff.path}")
        lines += [f"!{line.text[1:]}" if line.missed else line.text for line in diff.lines]
    if not lines:
        return ""
    cut_count = len(lines) - _MOST_DIFF_LINES
    if cut_count > 0:
        lines[_MOST_DIFF_LINES:] = [f"and {cut_count:,} more lines, which the HTML report has"]

    code = "\n".join(lines)
    # The fence must be longer than any run of backticks in the code.
    most_backticks = max(len(backticks) for backticks in re.findall(r"`*", code))
    fence = "`" * max(3, most_backticks + 1)
    caption = "The diff. A line that starts with ! was not seen to run."
    return f"<details><summary>{caption}</summary>\n\n{fence}diff\n{code}\n{fence}\n\n</details>"


def _markdown_bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {report_pages.escape_markdown(line)}" for line in lines)


def _render_markdown(report: VerifyReport) -> str:
    """Return the report as Markdown."""
    explanation_lines = ["; ".join([heading, *details]) for heading, details in _explanations(report)]
    blocks = [
        f"## Parity of {report_pages.escape_markdown(report.title)}",
        f"**{report_pages.escape_markdown(report.headline)}**",
        _markdown_bullets([*_fact_lines(report), *explanation_lines]),
    ]
    blocks += [report_pages.render_markdown_table(table) for table in _tables(report).values()]
    missed_lines = _missed_code_lines(report)
    if missed_lines:
        bullets = _markdown_bullets(missed_lines)
        blocks.append(f"<details><summary>Not seen to run</summary>\n\n{bullets}\n\n</details>")
    blocks.append(render_markdown_diffs(report.diffs))
    blocks.append(f"buildtool {report.buildtool}, {report.date}")
    return "\n\n".join(block for block in blocks if block) + "\n"


def _render_html(report: VerifyReport) -> str:
    """Return the report as one HTML page."""
    values = {
        "report": report,
        "facts": _fact_lines(report),
        "explanations": _explanations(report),
        "tables": _tables(report),
        "missed": _missed_code_lines(report),
        "diffs": report.diffs,
    }
    return templating.render_template("verify.html", values)


RENDERERS_BY_SUFFIX: dict[str, Callable[[VerifyReport], str]] = {
    ".json": VerifyReport.to_text,
    ".md": _render_markdown,
    ".html": _render_html,
}


def save_verify_report(report: VerifyReport, path: Path) -> None:
    """Write the report in the format that the file's suffix names, with no secret and no folder of this machine."""
    # The code in the diffs is masked already, so it is not masked a second time.
    public_report = report.replace(diffs=()).to_publishable().replace(diffs=report.diffs)
    render = RENDERERS_BY_SUFFIX[path.suffix.lower()]
    report_pages.write_report(path, render(public_report))
