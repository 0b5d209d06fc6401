"""Running both arms of a case again, on the requests that showed a difference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from buildtool import events
from buildtool.server.tap import Capture
from buildtool.server.target import Target
from buildtool.verify.case import Case
from buildtool.verify.parity import open_baseline
from buildtool.verify.run import ServerRun, run
from buildtool.verify.script import Replay
from buildtool.verify.session import Exchange

ArmName = Literal["reference", "candidate"]
ARM_NAMES: tuple[ArmName, ArmName] = ("reference", "candidate")


class Unexplained(Exception):
    """The further runs don't explain the difference. The message says why."""


@dataclass(frozen=True)
class CaseRerunner:
    """This runs a case that differed again, on either of the two builds."""

    reference: Target
    candidate: Target
    case: Case
    timeout: float

    def reference_exchanges(self) -> Sequence[Exchange]:
        """Return the case's requests, with the reference's replies. The reference is run unless its run is stored."""
        if isinstance(self.case.workload, Replay):
            return self.case.workload.exchanges
        with open_baseline(self.reference, self.case, self.timeout) as baseline:
            return baseline.reference_run().exchanges

    def build_of(self, arm: ArmName) -> Target:
        """Return the build that an arm stands for."""
        return self.reference if arm == "reference" else self.candidate

    def rerun(self, arm: ArmName, requests: Replay, capture: Capture, purpose: str) -> ServerRun:
        """Send the requests to a fresh server of one arm. The `purpose` is shown in the title of the step."""
        variant = self.case.variant if arm == "candidate" else {}
        case = replace(self.case, workload=requests, variant=variant)
        with events.step(f"Run the {arm} on {case.profile.name}, {purpose}") as advance:
            return run(self.build_of(arm), case, capture, self.timeout, advance=advance)
