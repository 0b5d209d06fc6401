"""Running both arms of a case again, on the requests that showed a difference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from buildtool import events
from buildtool.server.server_build import ServerBuild
from buildtool.server.tap import TapCapture
from buildtool.verify.cases.record_replay import ReplayWorkload
from buildtool.verify.cases.request_session import Exchange
from buildtool.verify.cases.server_case import ServerCase
from buildtool.verify.runners.server_baseline import open_baseline
from buildtool.verify.runners.server_run import ServerRun, run_case

ArmName = Literal["reference", "candidate"]
ARM_NAMES: tuple[ArmName, ArmName] = ("reference", "candidate")


class UnexplainedDifference(Exception):
    """The further runs don't explain the difference. The message says why."""


@dataclass(frozen=True)
class CaseRerunner:
    """Runs a case that differed again, on either of the two builds."""

    reference: ServerBuild
    candidate: ServerBuild
    case: ServerCase
    timeout: float

    def reference_exchanges(self) -> Sequence[Exchange]:
        """Return the case's requests, with the reference's replies. The reference is run unless its run is stored."""
        if isinstance(self.case.workload, ReplayWorkload):
            return self.case.workload.exchanges
        with open_baseline(self.reference, self.case, self.timeout) as baseline:
            return baseline.reference_run().exchanges

    def build_of(self, arm: ArmName) -> ServerBuild:
        """Return the build that an arm stands for."""
        return self.reference if arm == "reference" else self.candidate

    def rerun(self, arm: ArmName, requests: ReplayWorkload, capture: TapCapture, purpose: str) -> ServerRun:
        """Send the requests to a fresh server of one arm. The `purpose` is shown in the title of the step."""
        variant = self.case.variant if arm == "candidate" else {}
        case = replace(self.case, workload=requests, variant=variant)
        with events.step(f"Run the {arm} on {case.profile.name}, {purpose}") as advance:
            return run_case(self.build_of(arm), case, capture, self.timeout, advance=advance)
