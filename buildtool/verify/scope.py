"""How much of their plans some checks have covered, for the verdict and its line."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from buildtool.verify.results import PlanSummary


@dataclass(frozen=True)
class Scope:
    planned: int = 0  # cases
    completed: int = 0
    not_applicable: int = 0  # of the completed ones
    cut_by_budget: int = 0  # of the planned ones, by release 0.1.0
    quick: bool = False
    left_out: tuple[str, ...] = ()

    def describe(self) -> list[str]:
        """Return the clauses that say how many cases ran, and what was left out."""
        clauses = []
        if self.planned:
            counted = f"{self.completed:,} of {self.planned:,} cases"
            if self.quick:
                counted += " of a quick plan"
            if self.not_applicable:
                counted += f", {self.not_applicable:,} of them not applicable"
            clauses.append(counted)
        if self.cut_by_budget:
            clauses.append(f"the time budget of buildtool 0.1.0 cut the other {self.cut_by_budget:,}")
        if self.left_out:
            clauses.append(f"not checked: {'; '.join(self.left_out)}")
        return clauses


def measure_scope(plans: Sequence[PlanSummary], completed: Collection[str], left_out: Sequence[str]) -> Scope:
    """Return the scope of the plans that say most about each arch."""
    arches = dict.fromkeys(plan.arch for plan in plans)
    shown = [plan for arch in arches for plan in _fullest([plan for plan in plans if plan.arch == arch])]
    planned = {case for plan in shown for case in plan.planned}
    not_applicable = {case for plan in shown for case in plan.not_applicable}
    cut_by_budget = sum(plan.cut_by_budget for plan in shown)
    return Scope(
        planned=len(planned) + cut_by_budget,
        completed=len(planned & {*completed, *not_applicable}),
        not_applicable=len(not_applicable),
        cut_by_budget=cut_by_budget,
        quick=any(plan.quick for plan in shown),
        left_out=tuple(dict.fromkeys([*(words for plan in shown for words in plan.left_out), *left_out])),
    )


def _fullest(plans: Sequence[PlanSummary]) -> Sequence[PlanSummary]:
    """Return the fullest plan of the whole recipe. Without one, plans of single profiles add up."""
    whole = [plan for plan in plans if plan.whole_recipe]
    if not whole:
        return plans

    def fullness(plan: PlanSummary) -> tuple[bool, bool, int, int]:
        return not plan.quick, not plan.cut_by_budget, len(plan.planned), -len(plan.left_out)

    return [max(whole, key=fullness)]
