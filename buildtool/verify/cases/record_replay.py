"""Recording the requests that scenarios send to the reference, and sending the same requests to other builds.

Later requests depend on earlier replies, so only a recording gives two builds the same input.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from buildtool.verify.cases.request_session import Exchange, PlayedScenario, RequestSession
from buildtool.verify.cases.scenario_driver import ScenarioDriver, ScenarioNotShown
from buildtool.verify.cases.scenarios import Scenario


@dataclass(frozen=True)
class RecordingWorkload:
    """The workload that plays scenarios, one after the other."""

    scenarios: Sequence[Scenario]

    @property
    def identity(self) -> object:
        """Return a JSON value that holds everything that decides the requests."""
        return [[scenario.name, scenario.settings] for scenario in self.scenarios]

    def play(self, session: RequestSession) -> None:
        """Play each scenario, and note in the session how it went."""
        for scenario in self.scenarios:
            session.current_name = scenario.name
            try:
                remark = scenario.play(ScenarioDriver(scenario.name, session))
            except ScenarioNotShown as reason:
                session.played_scenarios.append(PlayedScenario(scenario.name, not_shown=str(reason)))
            else:
                session.played_scenarios.append(PlayedScenario(scenario.name, remark=remark))


@dataclass(frozen=True)
class ReplayWorkload:
    """The workload that sends the requests of an earlier run again."""

    exchanges: Sequence[Exchange]
    # This is asked before each request.
    should_stop: Callable[[RequestSession], bool] | None = None

    def play(self, session: RequestSession) -> None:
        """Send the requests in their order, until `should_stop` returns true."""
        requests = [exchanges[0].request for exchanges in self.exchanges_by_request()]
        for sent_count, request in enumerate(requests):
            if self.should_stop and self.should_stop(session):
                return
            session.advance(sent_count, len(requests))
            session.send(request)

    def exchanges_by_request(self) -> list[list[Exchange]]:
        """Return a list of exchanges for each request, with one exchange for each of the request's prompts."""
        # The prompts of one request are neighbours, and share its span.
        groups = itertools.groupby(self.exchanges, key=lambda exchange: (exchange.span, exchange.request))
        return [list(group) for _, group in groups]
