"""The steps that the runner of the basic case and the runner of scenarios have in common."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from buildtool.errors import SmokeError
from buildtool.server import flags
from buildtool.server.server_build import ServerBuild
from buildtool.server.tap import TapCapture
from buildtool.source import proofs
from buildtool.state import store
from buildtool.verify.cases.basic_requests import BasicWorkload
from buildtool.verify.cases.server_case import ServerCase
from buildtool.verify.plan.profile_check import ProfileOutline
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.result_types import CaseOutcome, SmokeResult
from buildtool.verify.runners.protocol import GroupOutcome, RunSetup
from buildtool.verify.runners.server_run import failed_request_name, run_case


def make_basic_case(setup: RunSetup, group: CaseGroup) -> ServerCase:
    """Return the case that sends the basic requests on a group's profile, in the group's variant."""
    check = group.check
    variant_variables: set[str] = set()
    for variant in check.variants:
        variant_variables.update(variant)
    case = ServerCase(
        check.profile,
        BasicWorkload(check.settings.tokens, check.settings.long_prompt),
        variant=group.variant,
        proofs=setup.pair.candidate.proofs + proofs.read_variant_proofs(check.settings.variants),
        must_prove=group.variant not in check.switches,
        watched_variables=setup.patch_switches & variant_variables,
        # A profile that buildtool added need not fit, and is left out if it doesn't.
        reference_may_spill=not check.is_added,
    )
    return replace(case, overrides=case.overrides + _context_of_one_slot(check.outline))


def _context_of_one_slot(outline: ProfileOutline) -> tuple[flags.FlagOverride, ...]:
    """Return the override that gives the basic case's only slot no more context than each slot of the profile has.

    With the cells of all slots, its mask would take more VRAM than serving the profile does.
    """
    if outline.slot_context >= (outline.flags.number("--ctx-size") or outline.trained_context or 0):
        return ()
    if outline.flags.settings_of("--kv-unified-per-slot"):
        return ()
    return (flags.FlagOverride("context", ("--ctx-size",), ("-c", str(outline.slot_context))),)


def outcome_of_crash(candidate: ServerBuild, group: CaseGroup, error: SmokeError) -> GroupOutcome:
    """Return the outcome of a group in which the candidate's server failed.

    The scenario that the error names, or else the group's first case, is marked as crashed, and the others as not
    run.
    """
    scenario_name = failed_request_name(error)
    named_cases = [case for case in group.cases if case.name == scenario_name]
    crashed_case = named_cases[0] if named_cases else group.cases[0]
    case_outcomes = []
    for case in group.cases:
        if case is crashed_case:
            case_outcomes.append(CaseOutcome.for_case(case, "crashed", error.message))
        else:
            case_outcomes.append(CaseOutcome.for_case(case, "not run", "its server failed in another case"))
    smoke_result = SmokeResult.from_error(candidate.arch, group.check.outline.name, error)
    return GroupOutcome(cases=tuple(case_outcomes), smoke=smoke_result)


def run_on_side_build(setup: RunSetup, side_build: Path, case: ServerCase, env: Mapping[str, str]) -> None:
    """Run a case on the side build's server, with further environment variables. Raises `SmokeError`."""
    candidate = setup.pair.candidate
    counting_build = replace(candidate, binary=side_build / candidate.binary.name, files=None)
    counted_case = replace(case, variant={**case.variant, **env})
    with store.scratch_folder("side-build") as folder:
        capture = TapCapture(folder / "side-build")
        run_case(counting_build, counted_case, capture, setup.timeout, checkpoint=setup.checkpoint)
