"""A plan, and the groups in which its cases are run."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, Self

from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.results import PlannedCase, PlanSummary
from buildtool.verify.scenarios import Scenario

GroupKind = Literal["basic", "scenarios", "operators", "unit tests"]


@dataclass(frozen=True, eq=False)
class CaseGroup:
    """Cases that one process of the candidate runs in turn. They are completed together, or not at all."""

    kind: GroupKind
    check: ProfileCheck
    variant: dict[str, str]
    cases: tuple[PlannedCase, ...]
    scenarios: tuple[Scenario, ...] = ()  # one for each case, in a group of scenarios
    tests: tuple[str, ...] = ()  # the operators, or the unit tests
    device: str | None = None  # that runs the operators

    @property
    def id(self) -> str:
        """The id of the last case, which digests those before it."""
        return self.cases[-1].id

    @property
    def title(self) -> str:
        """The group in a few words, for messages."""
        words = [self.check.outline.name, *(f"{name}={value}" for name, value in self.variant.items())]
        if self.kind == "scenarios":
            words.append("as deployed")
        elif self.kind != "basic":
            words[0] = f"the {self.cases[0].name}"
        return " ".join(words)


Batch = tuple[CaseGroup, ...]
"""The same cases in each variant, the one with no variant first. They share one run of the reference."""


@dataclass(frozen=True)
class VerifyPlan:
    """The cases of one build in the order in which they begin, and what was left out."""

    arch: str | None
    batches: tuple[Batch, ...]
    quick: bool
    whole_recipe: bool
    left_out: tuple[str, ...] = ()  # each in a few words, for the verdict's line
    patch_switches: frozenset[str] = frozenset()  # variables that the patches read with getenv

    @property
    def groups(self) -> list[CaseGroup]:
        return [group for batch in self.batches for group in batch]

    @property
    def cases(self) -> list[PlannedCase]:
        """Every case, once even if two checks ask for it."""
        return list({case.id: case for group in self.groups for case in group.cases}.values())

    @property
    def checks(self) -> list[ProfileCheck]:
        return list(dict.fromkeys(group.check for group in self.groups))

    def basic_group(self, check: ProfileCheck) -> CaseGroup:
        """Return the group in which a profile runs its basic case with no variant."""
        return next(group for group in self.groups if group.check is check and group.kind == "basic")

    def cut_down_to(self, group: CaseGroup) -> Self:
        """Return the plan with only one group, and the basic case of its profile that it builds on."""
        groups = dict.fromkeys((self.basic_group(group.check), group))
        return replace(self, batches=tuple((kept,) for kept in groups))

    def summary(self, not_applicable: Collection[str] = ()) -> PlanSummary:
        """Return what evidence records of the plan, given the ids of the cases that turned out not to apply."""
        tried = {name for group in self.groups for name in (*group.variant, *group.check.outline.flags.env)}
        return PlanSummary(
            arch=self.arch,
            planned=tuple(case.id for case in self.cases),
            not_applicable=tuple(case.id for case in self.cases if case.id in not_applicable),
            quick=self.quick,
            whole_recipe=self.whole_recipe,
            left_out=self.left_out,
            untried_switches=tuple(sorted(self.patch_switches - tried)),
        )
