"""Gathering what the report of a verification says."""

import re
import time
from collections.abc import Collection, Iterator

from buildtool import __version__, masking, text
from buildtool.targets.inputs import Inputs
from buildtool.targets.project import Project
from buildtool.verify.report import REPORT_VERSION, FileDiff, Line, Report
from buildtool.verify.summary import Summary
from buildtool.workflows.verify import Verification


def report(inputs: Inputs, verification: Verification) -> Report:
    summary, error = verification.summary(), verification.verdict.error
    targets = [checked.target for checked in verification.targets]
    evidence = [entry for checked in verification.targets for entry in checked.evidence]
    return Report(
        **dict(summary),
        format=REPORT_VERSION,
        buildtool=__version__,
        title=inputs.name,
        date=time.strftime("%Y-%m-%d"),
        failure=error.message if error else None,
        commit=targets[0].commit if targets else None,
        patches=targets[0].patches if targets else (),
        machine=max((entry.machine for entry in evidence), key=lambda each: len(each.cards), default=None),
        profiles=tuple({entry.profile.name: entry.profile for entry in evidence}.values()),
        diffs=diffs(inputs, summary),
    )


def diffs(inputs: Inputs, summary: Summary) -> tuple[FileDiff, ...]:
    """The whole series as one diff, with a mark on each line that some build did not run. A binary has none."""
    project = inputs.origin
    if not isinstance(project, Project):
        return ()
    old, new = project.series.base_tree, project.series.tree
    found = []
    for path in project.git.changes(old, new):
        missed = {each.line for reach in summary.reach for each in reach.missed if each.file == path}
        diff, _ = project.git.run("diff-tree", "-p", old, new, "--", f":(literal){path}")
        masked = masking.mask_diff(path, text.with_lf(diff.decode(errors="backslashreplace")))
        found.append(FileDiff(path=path, lines=tuple(_lines(masked, missed))))
    return tuple(found)


def _lines(diff: str, missed: Collection[int | None]) -> Iterator[Line]:
    number = None
    for line in diff.removesuffix("\n").split("\n"):
        if hunk := re.match(r"@@ -\S+ \+([0-9]+)", line):
            number = int(hunk[1])
        if number is None:
            continue
        if line.startswith((" ", "+")):
            yield Line(text=line, number=number, missed=number in missed)
            number += 1
        else:
            yield Line(text=line, number=None, missed=False)
