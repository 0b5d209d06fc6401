"""Choosing the runner for a group of cases."""

from contextlib import AbstractContextManager, closing

from buildtool.verify.cases.server_case import ServerCase
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.result_types import CaseResult
from buildtool.verify.runners.basic_runner import BasicRunner
from buildtool.verify.runners.protocol import GroupOutcome, Runner, RunSetup
from buildtool.verify.runners.scenario_runner import (
    ScenarioRunner,
    make_recording_case,
    must_accept_at_random,
)
from buildtool.verify.runners.server_steps import make_basic_case
from buildtool.verify.runners.tree_test_runners import OperatorRunner, UnitTestRunner


def open_runner(
    setup: RunSetup, group: CaseGroup, basic_result: CaseResult | None
) -> AbstractContextManager[Runner]:
    """Return the runner for a group's first run, given the result of the basic case on the group's profile."""
    match group.kind:
        case "basic":
            return closing(BasicRunner(setup, group))
        case "scenarios":
            return closing(ScenarioRunner(setup, must_accept_at_random(setup, group, basic_result)))
        case "operators":
            return closing(OperatorRunner(setup, group))
        case "unit tests":
            return closing(UnitTestRunner(setup, group))


def open_runner_to_repeat(
    setup: RunSetup, group: CaseGroup, earlier_outcome: GroupOutcome
) -> AbstractContextManager[Runner]:
    """Return a runner that runs a group exactly as it was run for an earlier outcome."""
    if group.kind == "scenarios":
        return closing(ScenarioRunner(setup, earlier_outcome.accepts_at_random, earlier_outcome.dropped))
    if group.kind == "operators":
        return closing(OperatorRunner(setup, group, earlier_outcome.skipped_operator_cases))
    return open_runner(setup, group, None)


def case_to_repeat(setup: RunSetup, group: CaseGroup, earlier_outcome: GroupOutcome) -> ServerCase:
    """Return the case that both servers ran for an earlier outcome of the basic case or of scenarios."""
    if group.kind == "scenarios":
        return make_recording_case(setup, group, earlier_outcome.accepts_at_random, earlier_outcome.dropped)
    return make_basic_case(setup, group)
