"""The report of `verify --save`, to paste into a pull request: as JSON, Markdown or one HTML page."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from buildtool import pages, templating
from buildtool.coverage.report import Reach
from buildtool.document import Document
from buildtool.pages import Table
from buildtool.verify.evidence import Machine, ProfileFacts
from buildtool.verify.explain import words
from buildtool.verify.results import CaseOutcome, CaseResult
from buildtool.verify.summary import Summary

REPORT_VERSION = 1
_MOST_LINES = 600  # of the diff in Markdown: a pull request's comment holds 65,536 characters
_MOST_MISSED = 30  # listed for each patch


class Line(Document):
    text: str  # as in a unified diff
    number: int | None  # in the patched file
    missed: bool  # it was not seen to run


class FileDiff(Document):
    path: str
    lines: tuple[Line, ...]


class Report(Summary):
    format: int
    buildtool: str
    title: str
    date: str
    failure: str | None  # why it did not pass
    commit: str | None
    patches: tuple[str, ...]
    machine: Machine | None
    profiles: tuple[ProfileFacts, ...]
    diffs: tuple[FileDiff, ...]

    @property
    def headline(self) -> str:
        return f"{self.verdict}: {self.rows_compared:,} rows of logits compared; {self.reached}."


def parity_table(summary: Summary) -> Table:
    def cells(case: CaseResult) -> dict[str, str]:
        return {
            "arch": case.arch or "",
            "profile": case.profile,
            "variant": case.variant_name,
            "rows of logits": f"{case.rows_compared:,}",
            "differing": "" if case.rows_differing is None else str(case.rows_differing),
            "verdict": case.verdict,
            "reason": case.reason or "",
        }

    return Table.of([cells(case) for case in summary.results])


def reach_table(summary: Summary) -> Table:
    return Table.of(
        [{"patch": each.patch, "arch": each.arch or "", "reach": str(each)} for each in summary.reach]
    )


def _facts(report: Report) -> list[str]:
    lines = [report.failure] if report.failure else []
    if report.commit:
        lines.append(f"Commit: {report.commit}")
    if report.patches:
        lines.append(f"Patches: {', '.join(report.patches)}")
    if machine := report.machine:
        cards = [card.with_driver for card in machine.cards]
        lines.append(f"Machine: {', '.join([*cards, machine.cpu])}")
    for case in report.results:
        label = f"{case.profile} {case.variant_name}".strip()
        lines += [f"{label}: {'; '.join([heading, *details])}" for heading, details in words.of(case)]
    return lines


def _profile_table(report: Report) -> Table:
    def cells(profile: ProfileFacts) -> dict[str, str]:
        ran = [case for case in report.cases if case.profile == profile.name and not case.variant]
        return {
            "profile": profile.name,
            "models": ", ".join(f"{model.name} ({model.sha256[0][:12]})" for model in profile.models),
            "flags": " ".join([*(f"{name}={value}" for name, value in profile.env.items()), *profile.args]),
            "depth": f"{max((case.depth for case in ran), default=0):,}",
            "compared": ", ".join(dict.fromkeys(_case(case) for case in ran if case.verdict != "not-run")),
            "not run": ", ".join(dict.fromkeys(_case(case) for case in ran if case.verdict == "not-run")),
        }

    return Table.of([cells(profile) for profile in report.profiles])


def _case(case: CaseOutcome) -> str:
    return f"{case.name} ({case.reason})" if case.reason else case.name


def _missed(reach: Reach) -> list[str]:
    listed = [f"{reach.patch}: {each}" for each in reach.missed[:_MOST_MISSED]]
    if (more := len(reach.missed) - _MOST_MISSED) > 0:
        listed.append(f"{reach.patch}: and {more:,} more")
    return listed


def _tables(report: Report) -> list[Table]:
    return [
        table for table in (_profile_table(report), parity_table(report), reach_table(report)) if table.rows
    ]


def markdown_diffs(diffs: Sequence[FileDiff]) -> str:
    """The diff in a folded block. Files with lines that did not run come first, since a long one is cut."""
    lines = []
    for file in sorted(diffs, key=lambda file: not any(line.missed for line in file.lines)):
        lines.append(f"+++ {file.path}")
        lines += [f"!{line.text[1:]}" if line.missed else line.text for line in file.lines]
    if not lines:
        return ""
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES:,} more lines, which the HTML report has"]
    code = "\n".join(lines)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall(r"`*", code)))
    caption = "The diff. A line that starts with ! was not seen to run."
    return f"<details><summary>{caption}</summary>\n\n{fence}diff\n{code}\n{fence}\n\n</details>"


def _markdown(report: Report) -> str:
    def bullets(lines: Sequence[str]) -> str:
        return "\n".join(f"- {pages.markdown_text(line)}" for line in lines)

    parts = [
        f"## Parity of {pages.markdown_text(report.title)}",
        f"**{pages.markdown_text(report.headline)}**",
    ]
    parts += [bullets(_facts(report)), *map(pages.markdown_table, _tables(report))]
    if missed := [line for reach in report.reach for line in _missed(reach)]:
        parts.append(f"<details><summary>Not seen to run</summary>\n\n{bullets(missed)}\n\n</details>")
    parts += [markdown_diffs(report.diffs), f"buildtool {report.buildtool}, {report.date}"]
    return "\n\n".join(filter(None, parts)) + "\n"


def _html(report: Report) -> str:
    missed = [line for reach in report.reach for line in _missed(reach)]
    values = {"report": report, "facts": _facts(report), "tables": _tables(report), "missed": missed}
    return templating.render("verify.html", values | {"diffs": report.diffs})


WRITERS: dict[str, Callable[[Report], str]] = {".json": Report.to_text, ".md": _markdown, ".html": _html}


def save(report: Report, path: Path) -> None:
    """Write the format that the name ends in, with no secret and no folder of this machine."""
    public = report.replace(diffs=()).public().replace(diffs=report.diffs)  # code is masked already
    pages.write(path, WRITERS[path.suffix.lower()](public))
