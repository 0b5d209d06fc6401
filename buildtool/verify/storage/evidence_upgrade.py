"""Reading evidence of format 1, which was taken before checks had a plan.

A time budget then decided which cases ran, and a build passed on those cases. Such a build still passes, and
its verdict says how many of the cases were cut.
"""

from collections.abc import Sequence

from buildtool.state import store
from buildtool.verify.result_types import BASIC, PlanSummary
from buildtool.verify.storage.evidence import Evidence


def plans_of_format_1(evidence: Sequence[Evidence]) -> list[PlanSummary]:
    """Return a plan for each arch, which lists the cases that the arch's evidence of format 1 has completed."""
    evidence_by_arch: dict[str | None, list[Evidence]] = {}
    for entry in evidence:
        if entry.format == 1:
            evidence_by_arch.setdefault(entry.smoke.arch, []).append(entry)
    return [_plan_of_arch(arch, entries) for arch, entries in evidence_by_arch.items()]


def _plan_of_arch(arch: str | None, evidence: Sequence[Evidence]) -> PlanSummary:
    """Return the plan for one arch's evidence. The cases get ids that are made up from their names."""
    completed_ids: set[str] = set()
    not_applicable_ids: set[str] = set()
    cut_ids: set[str] = set()
    for entry in evidence:
        for result in entry.results:
            # The first release listed no cases, since it had only the basic case.
            completed_ids.add(store.digest_json([arch, result.profile, result.variant, BASIC]))
            for case in result.cases:
                case_id = store.digest_json([arch, case.profile, case.variant, case.name])
                if case.reason and "budget" in case.reason:
                    cut_ids.add(case_id)
                    continue
                completed_ids.add(case_id)
                if case.verdict == "not-run":
                    not_applicable_ids.add(case_id)
    return PlanSummary(
        arch=arch,
        planned=tuple(sorted(completed_ids)),
        not_applicable=tuple(sorted(not_applicable_ids)),
        quick=all(entry.settings.quick for entry in evidence),
        whole_recipe=True,
        cut_by_budget=len(cut_ids - completed_ids),
    )
