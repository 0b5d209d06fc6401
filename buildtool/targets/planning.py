"""Gathering what `make_plan` is a function of: the profiles, the series' changes and the known differences."""

from collections.abc import Sequence
from dataclasses import replace

from buildtool import gpu
from buildtool.changes.affected import AffectedParts
from buildtool.recipe.schema import Variant, Verify
from buildtool.server.target import Target
from buildtool.source import proofs
from buildtool.source.proofs import Proof
from buildtool.targets import profiles
from buildtool.targets.added_checks import AddedChecks
from buildtool.targets.inputs import Inputs
from buildtool.targets.project import Project
from buildtool.verify import evidence_store, judge, unittests
from buildtool.verify.evidence_store import Difference
from buildtool.verify.pair import BuildPair
from buildtool.verify.plan import repeats
from buildtool.verify.plan.make import PlanRequest, make_plan
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.plan.verify_plan import VerifyPlan
from buildtool.verify.results import PlannedCase

OWN_PROFILE = "The recipe serves this profile."
NO_CASES_FROM_CHANGES = "the cases that the patches' changes add"


def plan_request(
    inputs: Inputs, pair: BuildPair, changes: AffectedParts, known: Sequence[Difference] = ()
) -> PlanRequest:
    """Return all that decides the plan of a pair. This fetches or generates every model that it names."""
    request = request_of_profiles(inputs, pair.candidate)
    request = replace(request, changes=changes, is_own_reference=pair.is_same_files)
    if not pair.is_same_files:
        request = _with_cases_from_changes(request, inputs, pair)
    return replace(request, checks=[*request.checks, *repeats.checks_to_repeat(known, request.checks)])


def differences_to_repeat(inputs: Inputs, pair: BuildPair) -> list[Difference]:
    """Return the known differences that fail a build beside this reference. Only a whole recipe repeats them."""
    if not inputs.is_whole_recipe:
        return []
    return [
        difference
        for difference in evidence_store.differences(pair.candidate)
        if judge.breaks(difference.result, inputs.recipe.verify.require)
        and difference.counts_beside(pair.reference)
    ]


def request_of_profiles(inputs: Inputs, candidate: Target) -> PlanRequest:
    """Return the request for the profiles' own cases, which need no source and no knowledge of the changes."""
    checks = _own_checks(inputs, inputs.recipe.verify, candidate)
    if inputs.published_settings:
        planned = {case.id for case in _cases(candidate, checks)}
        published = _own_checks(inputs, inputs.published_settings, candidate)
        checks += [
            check for check in published if any(case.id not in planned for case in _cases(candidate, [check]))
        ]
    left_out = [f"arch {name}, which no card here has" for name in _arches_without_a_card(candidate)]
    if not inputs.is_whole_recipe:
        left_out.append("any profile but the chosen ones")
    return PlanRequest(candidate.arch, checks, inputs.is_whole_recipe, left_out=left_out)


def plan_between_commits(inputs: Inputs, build: Target) -> VerifyPlan:
    """Return the plan on which builds of two commits are compared: the profiles' cases, with no variant."""
    bit_for_bit = inputs.with_settings(variants=(), require="bitwise")
    return make_plan(request_of_profiles(bit_for_bit, replace(build, proofs=())))


def cases_for_another_machine(inputs: Inputs, pair: BuildPair) -> tuple[PlannedCase, ...]:
    """Return the cases that verify a build as an archive, on a machine that has no source.

    The variants that patches declare depend on that machine's card, so it adds them itself.
    """
    request = replace(request_of_profiles(inputs, pair.candidate), is_own_reference=pair.is_same_files)
    groups = make_plan(request).groups
    return tuple(
        case for group in groups if group.variant not in group.check.switches for case in group.cases
    )


def with_declared_switches(
    settings: Verify, environments: Sequence[dict[str, str]], declared: Sequence[Proof], *, cuda: bool
) -> tuple[Verify, tuple[dict[str, str], ...]]:
    """Make a variant of each switch that a patch declares and that no profile or variant sets.

    Return the settings with those variants, and the variants' variables.
    """
    variants = [{}, *(variant.env for variant in settings.variants)]
    tried = [environment | variant for environment in environments for variant in variants]
    switches = tuple(proofs.unset_switches(declared, tried, cuda=cuda))
    added = [Variant.model_construct(env=env) for env in switches]
    return settings.model_copy(update={"variants": (*settings.variants, *added)}), switches


def _cases(candidate: Target, checks: Sequence[ProfileCheck]) -> list[PlannedCase]:
    return make_plan(PlanRequest(candidate.arch, checks, whole_recipe=False)).cases


def _own_checks(inputs: Inputs, asked: Verify, candidate: Target) -> list[ProfileCheck]:
    """Return a check of each profile, and of the built-in hybrids if the recipe has only the built-in profiles."""
    environments = [profile.env for profile in inputs.profiles]
    settings, switches = with_declared_switches(asked, environments, candidate.proofs, cuda=candidate.cuda)
    why = "The command line names this profile." if inputs.given else OWN_PROFILE
    checks = [
        ProfileCheck.of_profile(profile, settings, why, switches=switches) for profile in inputs.profiles
    ]
    if inputs.is_whole_recipe:
        for hybrid in profiles.hybrids(inputs.recipe, cuda=candidate.cuda):
            checks.append(
                ProfileCheck.of_profile(
                    hybrid, settings, profiles.WHY_HYBRIDS, is_added=True, switches=switches
                )
            )
    return checks


def _with_cases_from_changes(request: PlanRequest, inputs: Inputs, pair: BuildPair) -> PlanRequest:
    """Add the profiles and tests that the changes choose. They need both sources, and a recipe for the same bits."""
    project = inputs.origin
    candidate, reference = pair.candidate.built, pair.reference.built
    asks_for_them = inputs.is_whole_recipe and inputs.recipe.verify.require == "bitwise"
    if not (asks_for_them and isinstance(project, Project) and candidate and reference):
        only_choosing = replace(request.changes, operators={})
        return replace(request, changes=only_choosing, left_out=[*request.left_out, NO_CASES_FROM_CHANGES])
    added = AddedChecks(project.git, candidate, reference, request.changes, request.checks)
    checks = [*request.checks, *added.make()]
    return replace(
        request,
        checks=checks,
        unit_tests=unittests.tests_of_changes(project.git, reference, request.changes.files),
        left_out=[*request.left_out, *added.left_out],
    )


def _arches_without_a_card(candidate: Target) -> list[str]:
    """Return the arches of a build for several whose code none of this machine's cards runs."""
    if not candidate.cuda or candidate.arch is None or candidate.obstacle:
        return []
    names = {int(name.rstrip("af")): name for name in candidate.arch.split("+")}
    in_use = {max((sm for sm in names if sm <= card.sm), default=0) for card in gpu.cards()}
    return [name for sm, name in names.items() if sm not in in_use]
