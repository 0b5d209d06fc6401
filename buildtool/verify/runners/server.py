"""What the runners of the basic case and of scenarios have in common."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from buildtool import store
from buildtool.errors import SmokeError
from buildtool.server.tap import Capture
from buildtool.server.target import Target
from buildtool.source import proofs
from buildtool.verify import run
from buildtool.verify.case import Case
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.results import CaseOutcome, SmokeResult
from buildtool.verify.runners.protocol import GroupOutcome, RunSetup
from buildtool.verify.workload import Workload


def basic_case(setup: RunSetup, group: CaseGroup) -> Case:
    """Return the basic requests on a group's profile, in its variant."""
    check = group.check
    varied = {name for variant in check.variants for name in variant}
    return Case(
        check.profile,
        Workload(check.settings.tokens, check.settings.long_prompt),
        variant=group.variant,
        proofs=setup.pair.candidate.proofs + proofs.of_variants(check.settings.variants),
        must_prove=group.variant not in check.switches,
        watched=setup.patch_switches & varied,
    )


def crashed(candidate: Target, group: CaseGroup, error: SmokeError) -> GroupOutcome:
    """Return the outcome of a group in which the candidate's server failed."""
    scenario = error.data.get("request")
    failed_case = next((case for case in group.cases if case.name == scenario), group.cases[0])
    cases = []
    for case in group.cases:
        if case is failed_case:
            cases.append(CaseOutcome.of_case(case, "crashed", error.message))
        else:
            cases.append(CaseOutcome.of_case(case, "not run", "its server failed in another case"))
    smoke = SmokeResult.of_error(candidate.arch, group.check.outline.name, error)
    return GroupOutcome(cases=tuple(cases), smoke=smoke)


def run_side_build(setup: RunSetup, side_build: Path, case: Case, env: Mapping[str, str]) -> None:
    """Run a case on the side build's server, with more variables. Raises `SmokeError`."""
    candidate = setup.pair.candidate
    counting = replace(candidate, binary=side_build / candidate.binary.name, files=None)
    counted_case = replace(case, variant={**case.variant, **env})
    with store.scratch("side-build") as folder:
        capture = Capture(folder / "side-build")
        run.run(counting, counted_case, capture, setup.timeout, checkpoint=setup.checkpoint)
