"""The plan of a check, and the groups and batches in which its cases are run."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, Self

from buildtool.verify.cases.feature_scenarios import FEATURE_NAMES
from buildtool.verify.cases.scenarios import Scenario
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.result_types import PlannedCase, PlanSummary

GroupKind = Literal["basic", "scenarios", "operators", "unit tests"]


@dataclass(frozen=True, eq=False)
class CaseGroup:
    """The cases that one process of the candidate runs in turn. They are completed together, or not at all."""

    kind: GroupKind
    check: ProfileCheck
    variant: dict[str, str]
    cases: tuple[PlannedCase, ...]
    # A group of scenarios has one scenario for each case.
    scenarios: tuple[Scenario, ...] = ()
    # A group of tests has the names of the operators, or of the unit tests.
    tests: tuple[str, ...] = ()
    # The device that runs the operator tests.
    device: str | None = None

    @property
    def id(self) -> str:
        """Return the id of the last case, which digests the cases before it."""
        return self.cases[-1].id

    @property
    def title(self) -> str:
        """Return a few words that name the group in messages."""
        if self.kind in ("basic", "scenarios"):
            words = [self.check.outline.name]
        else:
            words = [f"the {self.cases[0].name}"]
        words += [f"{name}={value}" for name, value in self.variant.items()]
        if self.kind == "scenarios":
            words.append("as deployed")
        return " ".join(words)


GroupBatch = tuple[CaseGroup, ...]
"""A batch has a group with the same cases for each variant. A group without a variant comes first.

The groups of a batch share one run of the reference.
"""


@dataclass(frozen=True)
class VerifyPlan:
    """The cases of one build, in the order in which they begin, and what was left out."""

    arch: str | None
    batches: tuple[GroupBatch, ...]
    quick: bool
    whole_recipe: bool
    # Each thing that is not checked, in a few words for the verdict's line.
    left_out: tuple[str, ...] = ()
    # The environment variables that the patches read with getenv.
    patch_switches: frozenset[str] = frozenset()

    @property
    def groups(self) -> list[CaseGroup]:
        """Return the groups of all batches."""
        groups: list[CaseGroup] = []
        for batch in self.batches:
            groups += batch
        return groups

    @property
    def cases(self) -> list[PlannedCase]:
        """Return every case. One that two checks ask for is listed once."""
        cases_by_id = {}
        for group in self.groups:
            for case in group.cases:
                cases_by_id[case.id] = case
        return list(cases_by_id.values())

    @property
    def checks(self) -> list[ProfileCheck]:
        """Return the profiles' checks, in the order of their first groups."""
        return list(dict.fromkeys(group.check for group in self.groups))

    def basic_group(self, check: ProfileCheck) -> CaseGroup:
        """Return the group in which a profile runs its basic case with no variant."""
        return next(group for group in self.groups if group.check is check and group.kind == "basic")

    def cut_down_to(self, group: CaseGroup) -> Self:
        """Return a plan with only this group and, before it, the basic case that the group builds on."""
        basic_group = self.basic_group(group.check)
        if group is basic_group:
            return replace(self, batches=((group,),))
        return replace(self, batches=((basic_group,), (group,)))

    def _features_not_shown(self, not_applicable_ids: Collection[str]) -> list[str]:
        """Return a few words for each feature that its scenario turned out not to use."""
        descriptions = []
        for group in self.groups:
            if group.variant:
                continue
            for case in group.cases:
                if case.name in FEATURE_NAMES and case.id in not_applicable_ids:
                    descriptions.append(f"{case.name} of profile {case.profile}")
        return descriptions

    def summary(self, not_applicable_ids: Collection[str] = ()) -> PlanSummary:
        """Return what evidence records of the plan, given the ids of the cases that turned out not to apply."""
        tried_variables: set[str] = set()
        for group in self.groups:
            tried_variables.update(group.variant)
            tried_variables.update(group.check.outline.flags.env)
        return PlanSummary(
            arch=self.arch,
            planned=tuple(case.id for case in self.cases),
            not_applicable=tuple(case.id for case in self.cases if case.id in not_applicable_ids),
            quick=self.quick,
            whole_recipe=self.whole_recipe,
            left_out=(*self.left_out, *self._features_not_shown(not_applicable_ids)),
            untried_switches=tuple(sorted(self.patch_switches - tried_variables)),
        )
