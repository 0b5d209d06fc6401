"""Gathers the content of the reports that `verify --save` and `bench --save` write."""

import re
import time
from collections.abc import Collection, Iterator

from buildtool import __version__
from buildtool.formats import text_encoding
from buildtool.privacy import masking
from buildtool.targets.project import Project
from buildtool.targets.verify_request import VerifyRequest
from buildtool.verify.reporting.summary import VerifySummary
from buildtool.verify.reporting.verify_report import (
    REPORT_VERSION,
    ReportedDiffLine,
    ReportedFileDiff,
    VerifyReport,
)
from buildtool.workflows.steps.verification import Verification

# The group is the number of the hunk's first line in the patched file.
_HUNK_HEADER = re.compile(r"@@ -\S+ \+([0-9]+)")


def make_verify_report(request: VerifyRequest, verification: Verification) -> VerifyReport:
    """Return the report of a verification: its summary, with the machine, the profiles and the series' diff."""
    summary = verification.summarize()
    error = verification.verdict.error
    first_build = verification.builds[0].build if verification.builds else None
    machines = [entry.machine for entry in verification.evidence]
    profiles_by_name = {entry.profile.name: entry.profile for entry in verification.evidence}
    return VerifyReport(
        **dict(summary),
        format=REPORT_VERSION,
        buildtool=__version__,
        title=request.name,
        date=time.strftime("%Y-%m-%d"),
        failure=error.message if error else None,
        commit=first_build.commit if first_build else None,
        patches=first_build.patches if first_build else (),
        machine=max(machines, key=lambda machine: len(machine.cards), default=None),
        profiles=tuple(profiles_by_name.values()),
        diffs=diff_with_coverage(request, summary),
    )


def diff_with_coverage(request: VerifyRequest, summary: VerifySummary) -> tuple[ReportedFileDiff, ...]:
    """Return the whole series as one diff, with a mark on each line that some build did not run.

    The diff is empty for a binary or an archive, which has no source.
    """
    project = request.origin
    if not isinstance(project, Project):
        return ()
    base_tree = project.series.base_tree
    patched_tree = project.series.tree
    missed_code = [missed for reach in summary.reach for missed in reach.missed]
    file_diffs = []
    for path in project.git.changed_paths(base_tree, patched_tree):
        missed_lines = {missed.line for missed in missed_code if missed.file == path}
        raw_diff, _ = project.git.run("diff-tree", "-p", base_tree, patched_tree, "--", f":(literal){path}")
        masked_diff = masking.mask_diff(
            path, text_encoding.normalize_line_ends(raw_diff.decode(errors="backslashreplace"))
        )
        file_diffs.append(ReportedFileDiff(path=path, lines=tuple(_number_lines(masked_diff, missed_lines))))
    return tuple(file_diffs)


def _number_lines(diff_text: str, missed_lines: Collection[int | None]) -> Iterator[ReportedDiffLine]:
    """Yield the lines of a file's diff from its first hunk on. Those in the patched file get their number there."""
    number = None
    for line in diff_text.removesuffix("\n").split("\n"):
        if hunk_header := _HUNK_HEADER.match(line):
            number = int(hunk_header[1])
        if number is None:
            continue
        if line.startswith((" ", "+")):
            yield ReportedDiffLine(text=line, number=number, missed=number in missed_lines)
            number += 1
        else:
            yield ReportedDiffLine(text=line, number=None, missed=False)
