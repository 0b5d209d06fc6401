"""Recording the requests that scenarios send to the reference, and sending the same ones to other builds.

Later requests depend on earlier replies, so only a recording gives two builds the same input.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from buildtool.verify.scenarios import Scenario
from buildtool.verify.session import Exchange, Played, Session
from buildtool.verify.stage import NotShown, Stage


@dataclass(frozen=True)
class Recording:
    """The workload that plays scenarios, one after the other."""

    scenarios: Sequence[Scenario]

    @property
    def identity(self) -> object:
        """What decides the requests."""
        return [[scenario.name, scenario.settings] for scenario in self.scenarios]

    def play(self, session: Session) -> None:
        for scenario in self.scenarios:
            session.current = scenario.name
            try:
                remark = scenario.play(Stage(scenario.name, session))
            except NotShown as reason:
                session.played.append(Played(scenario.name, not_shown=str(reason)))
            else:
                session.played.append(Played(scenario.name, remark=remark))


@dataclass(frozen=True)
class Replay:
    """The workload that sends the requests of an earlier run again."""

    exchanges: Sequence[Exchange]
    stop: Callable[[Session], bool] | None = None  # asked before each request

    def play(self, session: Session) -> None:
        # The prompts of one request are neighbours, and share its span.
        groups = itertools.groupby(self.exchanges, key=lambda exchange: (exchange.span, exchange.request))
        firsts = [next(group) for _, group in groups]
        for number, exchange in enumerate(firsts):
            if self.stop and self.stop(session):
                return
            session.advance(number, len(firsts))
            session.send(exchange.request)
