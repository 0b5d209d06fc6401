"""Choosing the runner of a group."""

from contextlib import AbstractContextManager, closing

from buildtool.verify.case import Case
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.results import CaseResult
from buildtool.verify.runners import scenarios, server
from buildtool.verify.runners.basic import BasicRunner
from buildtool.verify.runners.protocol import GroupOutcome, Runner, RunSetup
from buildtool.verify.runners.scenarios import ScenarioRunner
from buildtool.verify.runners.tree_tests import OperatorRunner, UnitTestRunner


def new_runner(setup: RunSetup, group: CaseGroup, basic: CaseResult | None) -> AbstractContextManager[Runner]:
    """Return the runner for a group's first run, given what the basic case of its profile showed."""
    match group.kind:
        case "basic":
            return closing(BasicRunner(setup, group))
        case "scenarios":
            return closing(ScenarioRunner(setup, scenarios.must_accept_at_random(setup, group, basic)))
        case "operators":
            return closing(OperatorRunner(setup, group))
        case "unit tests":
            return closing(UnitTestRunner(setup, group))


def runner_to_repeat(
    setup: RunSetup, group: CaseGroup, earlier: GroupOutcome
) -> AbstractContextManager[Runner]:
    """Return a runner that runs a group exactly as it was run for an earlier outcome."""
    if group.kind == "scenarios":
        return closing(ScenarioRunner(setup, earlier.accepts_at_random, earlier.dropped))
    return new_runner(setup, group, None)


def server_case(setup: RunSetup, group: CaseGroup, earlier: GroupOutcome) -> Case:
    """Return what both servers ran for the outcome of a basic case or of scenarios."""
    if group.kind == "scenarios":
        return scenarios.recording_case(setup, group, earlier.accepts_at_random, earlier.dropped)
    return server.basic_case(setup, group)
