"""Adding to the evidence how much of each patch the compared cases reached."""

from collections.abc import Sequence
from dataclasses import replace

from buildtool import events, gpu, store
from buildtool.changes.change_set import Change, CoveragePlan, Trace
from buildtool.coverage import counters
from buildtool.coverage.report import Reach
from buildtool.errors import SmokeError
from buildtool.recipe.schema import Verify
from buildtool.server.tap import Capture
from buildtool.server.target import Target
from buildtool.verify import judge, run
from buildtool.verify.budget import Budget
from buildtool.verify.case import Case
from buildtool.verify.check import Ran
from buildtool.verify.operators import OperatorRun
from buildtool.verify.script import Replay

_BUDGET_SHARE = 4  # once the rule is met, counting goes on for a quarter of the budget
_LEAST_SECONDS = 120  # until it is met, for as long as the budget and at least this


def measure(
    target: Target, plan: CoveragePlan, ran: Sequence[Ran], settings: Verify, timeout: float
) -> list[Ran]:
    """Return the checks with reach in their evidence. Stored evidence has it already.

    The compared runs listed their own kernels. For host lines, the side build runs the same cases
    again, the basic ones first, for as long as that can show more.
    """
    unchanged = plan.unchanged_on([card.sm for card in gpu.cards()] if target.cuda else [])
    traces = []
    pending: list[tuple[int, Case | OperatorRun]] = []
    for number, each in enumerate(ran):
        pending += [(number, compared.case) for compared in each.compared]
        pending += [(number, tests) for tests in each.operators]
        launched = [
            *(one.result.launched for one in each.compared),
            *(one.launched for one in each.operators),
        ]
        traces.append(Trace(kernels=frozenset[str]().union(*launched) - unchanged))
    pending.sort(key=lambda item: _turn(item[1]))
    if_enough = Budget.of(0 if settings.quick else settings.budget / _BUDGET_SHARE)
    if_short = Budget.of(max(settings.budget, _LEAST_SECONDS))
    uncounted = set()
    while pending:
        unfinished = _unfinished(target, plan, sum(traces, Trace()))
        is_enough = all(judge.reaches(reach, settings.reach) for reach in unfinished)
        budget = if_enough if is_enough else if_short
        if is_enough and all(reach.needs_cuda for reach in unfinished):
            break
        if not budget.left() and (is_enough or not _is_basic(pending[0][1])):
            break
        number, case = pending.pop(0)
        traces[number] += _count_lines(target, plan, _within(case, budget), timeout)
        if not (budget.left() or _is_basic(case)):
            uncounted.add(number)
    uncounted |= {number for number, _ in pending}
    found = list(ran)
    for number, each in enumerate(ran):
        if not each.is_stored:
            reach = tuple(
                _reach(target, change, traces[number], at_least=number in uncounted)
                for change in plan.changes
            )
            found[number] = replace(each, evidence=each.evidence.replace(reach=reach))
    return found


def _turn(case: Case | OperatorRun) -> tuple[int, bool]:
    """Basic cases come first, then operator tests, then scenarios; and of each, every profile before any variant."""
    if isinstance(case, OperatorRun):
        return 1, bool(case.env)
    return 0 if case.is_basic else 2, bool(case.variant)


def _unfinished(target: Target, plan: CoveragePlan, trace: Trace) -> list[Reach]:
    """The patches of which another run could show more."""
    return [_reach(target, change, trace) for change in plan.changes if trace.can_grow(change)]


def _is_basic(case: Case | OperatorRun) -> bool:
    return isinstance(case, Case) and case.is_basic


def _within(case: Case | OperatorRun, budget: Budget) -> Case | OperatorRun:
    """The case, ending with the budget. Counters can make the CPU's kernels tens of times slower."""
    if isinstance(case, OperatorRun):
        return replace(case, env=case.env | {"BUILDTOOL_SECONDS": str(budget.left())})
    if isinstance(case.workload, Replay):
        return replace(case, workload=Replay(case.workload.exchanges, lambda *_: not budget.left()))
    return case


def _reach(target: Target, change: Change, trace: Trace, *, at_least: bool = False) -> Reach:
    for_cuda = any(proof.name == change.patch and proof.backend == "cuda" for proof in target.proofs)
    return Reach.of(target.arch, change, trace).replace(
        at_least=at_least and trace.can_grow(change), needs_cuda=for_cuda and not target.cuda
    )


def _count_lines(target: Target, plan: CoveragePlan, case: Case | OperatorRun, timeout: float) -> Trace:
    """Run a case on the side build. A run that fails shows nothing."""
    assert plan.side_build is not None
    if isinstance(case, OperatorRun):
        with store.scratch("counts") as counts, events.step("Count the lines that the operator tests run"):
            case.suite.run(case.built, case.env | counters.environment(counts), plan.side_build)
            return counters.trace(plan, counts)
    side = replace(target, binary=plan.side_build / target.binary.name, files=None)
    with store.scratch("counts") as counts, events.step(f"Count the lines that run on {case.title}"):
        counted = replace(case, variant=case.variant | counters.environment(counts))
        try:
            run.run(side, counted, Capture(counts / "side-build"), timeout)
        except SmokeError as error:
            store.raise_if_full()
            events.warn(
                f"The side build failed on {case.title}, so no line counts as run there. {error.message}"
            )
            return Trace()
        return counters.trace(plan, counts)
