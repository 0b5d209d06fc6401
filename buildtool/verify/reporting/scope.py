"""Measuring how much of their plans some checks have covered, for the verdict and its line."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from buildtool.verify.result_types import PlanSummary


@dataclass(frozen=True)
class CheckedScope:
    """The counts of the planned and the completed cases behind a verdict, and what was not checked."""

    planned: int = 0
    completed: int = 0
    # These cases count among the completed cases.
    not_applicable: int = 0
    # These cases count among the planned cases. Release 0.1.0 skipped them for lack of time.
    cut_by_budget: int = 0
    quick: bool = False
    left_out: tuple[str, ...] = ()

    def describe(self) -> list[str]:
        """Return the clauses that say how many cases ran, and what was left out."""
        clauses = []
        if self.planned:
            counts = f"{self.completed:,} of {self.planned:,} cases"
            if self.quick:
                counts += " of a quick plan"
            if self.not_applicable:
                counts += f", {self.not_applicable:,} of them not applicable"
            clauses.append(counts)
        if self.cut_by_budget:
            clauses.append(f"the time budget of buildtool 0.1.0 cut the other {self.cut_by_budget:,}")
        if self.left_out:
            clauses.append(f"not checked: {'; '.join(self.left_out)}")
        return clauses


def measure_scope(
    plans: Sequence[PlanSummary], completed_ids: Collection[str], also_left_out: Sequence[str]
) -> CheckedScope:
    """Return the scope of the plans that say most about each arch."""
    counted_plans: list[PlanSummary] = []
    for arch in dict.fromkeys(plan.arch for plan in plans):
        counted_plans += _fullest_plans([plan for plan in plans if plan.arch == arch])

    planned_ids: set[str] = set()
    not_applicable_ids: set[str] = set()
    left_out: list[str] = []
    for plan in counted_plans:
        planned_ids.update(plan.planned)
        not_applicable_ids.update(plan.not_applicable)
        left_out += plan.left_out
    left_out += also_left_out

    covered_ids = not_applicable_ids.union(completed_ids)
    cut_by_budget = sum(plan.cut_by_budget for plan in counted_plans)
    return CheckedScope(
        planned=len(planned_ids) + cut_by_budget,
        completed=len(planned_ids & covered_ids),
        not_applicable=len(not_applicable_ids),
        cut_by_budget=cut_by_budget,
        quick=any(plan.quick for plan in counted_plans),
        left_out=tuple(dict.fromkeys(left_out)),
    )


def _fullest_plans(plans: Sequence[PlanSummary]) -> Sequence[PlanSummary]:
    """Return only the fullest plan of the whole recipe. Without such a plan, return all, since they add up."""
    whole_recipe_plans = [plan for plan in plans if plan.whole_recipe]
    if not whole_recipe_plans:
        return plans

    def fullness(plan: PlanSummary) -> tuple[bool, bool, int, int]:
        return not plan.quick, not plan.cut_by_budget, len(plan.planned), -len(plan.left_out)

    return [max(whole_recipe_plans, key=fullness)]
