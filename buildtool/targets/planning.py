"""Gathers the arguments of `make_plan`: the profiles, the series' changes and the known differences."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from buildtool.changes.affected import AffectedParts
from buildtool.recipe.cuda_arch import Arch
from buildtool.recipe.schema import Variant, Verify
from buildtool.server.server_build import ServerBuild
from buildtool.source import proofs
from buildtool.source.proofs import Proof
from buildtool.system import gpu
from buildtool.targets import profiles, thin_checks
from buildtool.targets.added_checks import AddedChecks
from buildtool.targets.project import Project
from buildtool.targets.verify_request import VerifyRequest
from buildtool.verify import judge
from buildtool.verify.plan import repeats
from buildtool.verify.plan.build_pair import BuildPair
from buildtool.verify.plan.make import PlanRequest, make_plan
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.plan.verify_plan import VerifyPlan
from buildtool.verify.result_types import PlannedCase
from buildtool.verify.runners import unit_tests
from buildtool.verify.storage import evidence_store
from buildtool.verify.storage.evidence_store import StoredDifference

WHY_OWN_PROFILE = "The recipe serves this profile."
_WHY_COMMAND_LINE_PROFILE = "The command line names this profile."
_CASES_FROM_CHANGES = "the cases that the patches' changes add"


def gather_plan_request(
    request: VerifyRequest,
    pair: BuildPair,
    affected_parts: AffectedParts,
    to_repeat: Sequence[StoredDifference] = (),
) -> PlanRequest:
    """Return all that decides the plan of a pair. This downloads or generates every model that the plan names."""
    plan_request = _plan_request_for_profiles(request, pair.candidate)
    plan_request = replace(plan_request, changes=affected_parts, is_own_reference=pair.is_same_files)
    if not pair.is_same_files:
        plan_request = _with_cases_from_changes(plan_request, request, pair)
    repeated_checks = repeats.checks_to_repeat(to_repeat, plan_request.checks)
    stand_ins = thin_checks.make_stand_ins(plan_request.checks) if pair.candidate.cuda else ()
    return replace(plan_request, checks=[*plan_request.checks, *repeated_checks, *stand_ins])


def differences_to_repeat(request: VerifyRequest, pair: BuildPair) -> list[StoredDifference]:
    """Return the known differences that fail the candidate against this reference.

    Only a run of the whole recipe repeats their cases, so the list is empty for any other.
    """
    if not request.is_whole_recipe:
        return []
    requirement = request.recipe.verify.require
    to_repeat = []
    for difference in evidence_store.load_differences(pair.candidate):
        if judge.breaks_requirement(difference.result, requirement) and difference.applies_to_reference(
            pair.reference
        ):
            to_repeat.append(difference)
    return to_repeat


def plan_between_commits(request: VerifyRequest, build: ServerBuild) -> VerifyPlan:
    """Return the plan on which builds of two commits are compared: the profiles' cases, with no variant."""
    bitwise_request = request.with_verify_settings(variants=(), require="bitwise")
    return make_plan(_plan_request_for_profiles(bitwise_request, replace(build, proofs=())))


def cases_for_another_machine(request: VerifyRequest, pair: BuildPair) -> tuple[PlannedCase, ...]:
    """Return the cases that verify a build as an archive, on a machine that has no source.

    The variants that patches declare depend on that machine's card, so that machine adds them itself.
    """
    plan_request = _plan_request_for_profiles(request, pair.candidate)
    plan = make_plan(replace(plan_request, is_own_reference=pair.is_same_files))
    cases: list[PlannedCase] = []
    for group in plan.groups:
        if group.variant not in group.check.switches:
            cases += group.cases
    return tuple(cases)


def with_declared_switches(
    settings: Verify, environments: Sequence[dict[str, str]], patch_proofs: Sequence[Proof], *, cuda: bool
) -> tuple[Verify, tuple[dict[str, str], ...]]:
    """Make a variant of each switch that a patch declares and that no profile or variant sets.

    `environments` holds the variables of each profile. Return the settings with the new variants, and the
    variables of each new variant.
    """
    variant_envs = [{}, *(variant.env for variant in settings.variants)]
    tried_envs = [
        profile_env | variant_env for profile_env, variant_env in product(environments, variant_envs)
    ]
    switches = tuple(proofs.find_untried_switches(patch_proofs, tried_envs, cuda=cuda))
    new_variants = [Variant.model_construct(env=env) for env in switches]
    return settings.model_copy(update={"variants": (*settings.variants, *new_variants)}), switches


def _plan_request_for_profiles(request: VerifyRequest, candidate: ServerBuild) -> PlanRequest:
    """Return the request for the profiles' own cases, which need no source and no knowledge of the changes."""
    checks = _profile_checks(request, request.recipe.verify, candidate)
    if request.published_settings:
        # An archive is verified only by the cases that it was published with, so add those that are missing.
        planned_ids = _case_ids(candidate, checks)
        for check in _profile_checks(request, request.published_settings, candidate):
            if _case_ids(candidate, [check]) - planned_ids:
                checks.append(check)

    left_out = [f"arch {name}, which no card here has" for name in _arches_without_a_card(candidate)]
    if not request.is_whole_recipe:
        left_out.append("any profile but the chosen ones")
    return PlanRequest(candidate.arch, checks, request.is_whole_recipe, left_out=left_out)


def _case_ids(candidate: ServerBuild, checks: Sequence[ProfileCheck]) -> set[str]:
    plan = make_plan(PlanRequest(candidate.arch, checks, whole_recipe=False))
    return {case.id for case in plan.cases}


def _profile_checks(request: VerifyRequest, settings: Verify, candidate: ServerBuild) -> list[ProfileCheck]:
    """Return a check of each profile, and of the built-in hybrids if the recipe has only the built-in profiles."""
    own_profiles = request.prepare_profiles()
    environments = [profile.env for profile in own_profiles]
    settings, switches = with_declared_switches(settings, environments, candidate.proofs, cuda=candidate.cuda)
    why = _WHY_COMMAND_LINE_PROFILE if request.command_line_profile else WHY_OWN_PROFILE
    checks = [
        ProfileCheck.from_profile(profile, settings, why, switches=switches) for profile in own_profiles
    ]
    for check in list(checks):
        checks += check_routed_profiles(check)
    if request.is_whole_recipe:
        for hybrid in profiles.prepare_hybrids(request.recipe, cuda=candidate.cuda):
            check = ProfileCheck.from_profile(
                hybrid, settings, profiles.WHY_HYBRIDS, is_added=True, switches=switches
            )
            checks.append(check)
    return checks


def check_routed_profiles(check: ProfileCheck) -> list[ProfileCheck]:
    """Return a check of each model of a router, served alone with the flags that the router gives it."""
    why = f"The router of profile {check.outline.name} serves this model."
    return [
        ProfileCheck.from_profile(profile, check.settings, why, switches=check.switches)
        for profile in check.profile.routed_profiles
    ]


def _with_cases_from_changes(
    plan_request: PlanRequest, request: VerifyRequest, pair: BuildPair
) -> PlanRequest:
    """Add the profiles and the tests that exercise what the patches change.

    That takes the sources of both builds, and a run of a whole recipe that requires identical bits.
    Otherwise the plan lists those cases as left out.
    """
    project = request.origin
    candidate = pair.candidate.built
    reference = pair.reference.built
    are_wanted = request.is_whole_recipe and request.recipe.verify.require == "bitwise"
    if not (are_wanted and isinstance(project, Project) and candidate and reference):
        return replace(
            plan_request,
            changes=replace(plan_request.changes, operators={}),
            left_out=[*plan_request.left_out, _CASES_FROM_CHANGES],
        )

    added = AddedChecks(project.git, candidate, reference, plan_request.changes, plan_request.checks)
    checks = [*plan_request.checks, *added.make_checks()]
    return replace(
        plan_request,
        checks=checks,
        unit_tests=unit_tests.find_tests_of_changes(project.git, reference, plan_request.changes.files),
        left_out=[*plan_request.left_out, *added.left_out],
    )


def _arches_without_a_card(candidate: ServerBuild) -> list[str]:
    """Return those arches of a build, such as 120 of `86+120`, whose code no card of this machine runs."""
    if not candidate.cuda or candidate.arch is None or candidate.why_cannot_run:
        return []
    if Arch.from_imitation_name(candidate.arch):
        return []
    names_by_sm = {int(name.rstrip("af")): name for name in candidate.arch.split("+")}
    used_sms = set()
    for card in gpu.list_cards():
        # A card runs the newest code that is not newer than the card.
        runnable_sms = [sm for sm in names_by_sm if sm <= card.sm]
        used_sms.add(max(runnable_sms, default=0))
    return [name for sm, name in names_by_sm.items() if sm not in used_sms]
