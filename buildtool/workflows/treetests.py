"""Adding the tree's own operator tests and unit tests to the cases of a check."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from buildtool.builder.products import Built
from buildtool.changes.affected import AffectedParts
from buildtool.targets.project import Project
from buildtool.verify import operators, treetools, unittests
from buildtool.verify.budget import Budget
from buildtool.verify.check import Ran
from buildtool.verify.operators import Finding, OperatorRun
from buildtool.verify.results import CaseResult, ScenarioResult
from buildtool.verify.treetools import Unavailable
from buildtool.workflows import blame

Suite = operators.Suite | unittests.Suite
Baseline = operators.Baseline | unittests.Baseline


@dataclass(frozen=True)
class TreeTests:
    project: Project
    built: Built
    reference: Built
    fixes: int  # how many patches the reference has too
    find_culprit: bool

    def suites(self, changes: AffectedParts, timeout: float) -> Iterator[Suite]:
        """The tests of the changed operators on each device, and those of the changed files."""
        git, tree = self.project.git, self.reference.record.tree
        for device, names in changes.operators.items():
            yield operators.Suite(git, self.reference, device, names, timeout)
        units = unittests.Suite.of(git, self.reference, git.changes(tree, self.built.record.tree), timeout)
        if units.tests:
            yield units

    def added_to(self, ran: Ran, suite: Suite, budget: Budget) -> Ran:
        """Add a suite to the cases of a check, in each of its variants."""
        results = list(ran.evidence.results)
        try:
            baseline = self._baseline(suite, budget, len(results))
        except Unavailable as reason:
            listed = [_with_entry(result, suite, Finding(0), str(reason)) for result in results]
            return replace(ran, evidence=ran.evidence.replace(results=tuple(listed)))
        for index, result in enumerate(results):
            found = baseline.check(self.built, result.variant)
            results[index] = _with_entry(result, suite, found, baseline.describe())
            if found.difference:
                culprit = self._culprit(baseline, result.variant) if self.find_culprit else None
                results[index] = results[index].replace(
                    verdict="differs", reason=found.difference, passed=False, culprit=culprit
                )
                break
            if isinstance(baseline, operators.Baseline) and found.compared and not baseline.unsteady:
                compared = OperatorRun(baseline.suite, self.built, result.variant, found.launched)
                ran = replace(ran, operators=(*ran.operators, compared))
        return replace(ran, evidence=ran.evidence.replace(results=tuple(results)))

    def _baseline(self, suite: Suite, budget: Budget, variants: int) -> Baseline:
        if not budget.left():
            raise Unavailable("the budget ran out")
        if isinstance(suite, unittests.Suite):
            return unittests.Baseline(suite, budget)
        treetools.operator_tests(suite.git, self.built, self.reference)
        return operators.Baseline(suite, budget.left() / (2 + variants))

    def _culprit(self, baseline: Baseline, env: dict[str, str]) -> str | None:
        return blame.search(
            self.project, self.built, lambda prefix: bool(baseline.check(prefix, env).difference), self.fixes
        )


def _with_entry(result: CaseResult, suite: Suite, found: Finding, remark: str) -> CaseResult:
    entry = ScenarioResult(
        name=suite.name,
        arch=result.arch,
        profile=result.profile,
        variant=result.variant,
        depth=0,
        rows_compared=found.compared,
        verdict="not-run",
        reason=remark,
    )
    if found.difference:
        entry = entry.replace(verdict="differs", reason=found.difference)
    elif found.compared:
        entry = entry.replace(verdict="passed" if isinstance(suite, unittests.Suite) else "identical")
    return result.replace(cases=(*result.cases, entry))
