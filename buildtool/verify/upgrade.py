"""Reading evidence of format 1, which was taken before checks had a plan.

A time budget then decided which cases ran, and a build passed on those. It still does, and its
verdict says how many of the cases were cut.
"""

from collections.abc import Sequence

from buildtool import store
from buildtool.verify.evidence import Evidence
from buildtool.verify.results import BASIC, PlanSummary


def plans_of_format_1(evidence: Sequence[Evidence]) -> list[PlanSummary]:
    """Return a plan for each arch, of the cases that its evidence of format 1 has completed."""
    older = [entry for entry in evidence if entry.format == 1]
    arches = dict.fromkeys(entry.smoke.arch for entry in older)
    return [_plan(arch, [entry for entry in older if entry.smoke.arch == arch]) for arch in arches]


def _plan(arch: str | None, evidence: Sequence[Evidence]) -> PlanSummary:
    completed: set[str] = set()
    not_applicable: set[str] = set()
    cut: set[str] = set()
    for result in (result for entry in evidence for result in entry.results):
        # The first release listed no cases, since it had only the basic one.
        completed.add(store.digest([arch, result.profile, result.variant, BASIC]))
        for case in result.cases:
            case_id = store.digest([arch, case.profile, case.variant, case.name])
            if "budget" in (case.reason or ""):
                cut.add(case_id)
                continue
            completed.add(case_id)
            if case.verdict == "not-run":
                not_applicable.add(case_id)
    return PlanSummary(
        arch=arch,
        planned=tuple(sorted(completed)),
        not_applicable=tuple(sorted(not_applicable)),
        quick=all(entry.settings.quick for entry in evidence),
        whole_recipe=True,
        cut_by_budget=len(cut - completed),
    )
