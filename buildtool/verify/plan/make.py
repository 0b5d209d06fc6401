"""Making the plan. It is a pure function of its request, so every machine gets the same cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from buildtool.changes.affected import AffectedParts
from buildtool.privacy import redaction
from buildtool.state import store
from buildtool.verify.cases import basic_requests, overlap_scenarios, scenarios
from buildtool.verify.cases.scenarios import Scenario
from buildtool.verify.plan import features
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.plan.verify_plan import CaseGroup, GroupBatch, GroupKind, VerifyPlan
from buildtool.verify.result_types import BASIC, PlannedCase, SizeUnit


@dataclass(frozen=True)
class PlanRequest:
    """Everything that decides a plan."""

    arch: str | None
    # The recipe's profiles come first, then those that the changes and the known differences add.
    checks: Sequence[ProfileCheck]
    whole_recipe: bool
    changes: AffectedParts = field(default_factory=AffectedParts)
    # The names of the reference's unit tests that test the changed files.
    unit_tests: Sequence[str] = ()
    # Whether both arms are the same files.
    is_own_reference: bool = False
    # What is already known not to be checked.
    left_out: Sequence[str] = ()


@dataclass(frozen=True)
class _CaseTemplate:
    """A case before it has a variant and an id."""

    name: str
    # A JSON value that holds everything that decides the case's requests.
    identity: object
    size: int
    unit: SizeUnit
    why: str


def make_plan(request: PlanRequest) -> VerifyPlan:
    """Return the plan: the basic cases, then the cases that the changes add, then the recipe's own scenarios.

    Within each part, the profiles whose models use the changed code come first. Stand-ins come last of all,
    since the other cases show whether they are needed.
    """
    first_check = request.checks[0]
    stand_ins = [check for check in request.checks if check.stands_in_for]
    checks = [check for check in request.checks if not check.stands_in_for]
    checks.sort(key=lambda check: not _uses_changed_code(check, request.changes))

    batches = [_basic_batch(request, check) for check in checks]
    batches += _operator_test_batches(request, first_check)
    for check in checks:
        if check.is_added:
            batches += _scenario_batches(request, check)
    batches += _unit_test_batches(request, first_check)
    for check in checks:
        if not check.is_added:
            batches += _scenario_batches(request, check)
    batches += [_basic_batch(request, check) for check in stand_ins]
    for check in stand_ins:
        batches += _scenario_batches(request, check)
    return VerifyPlan(
        arch=request.arch,
        batches=tuple(batches),
        quick=first_check.settings.quick,
        whole_recipe=request.whole_recipe,
        left_out=tuple(dict.fromkeys(_describe_omissions(request))),
        patch_switches=request.changes.switches,
    )


def _uses_changed_code(check: ProfileCheck, changes: AffectedParts) -> bool:
    """Return whether a profile's models have an architecture or a tensor type whose own code is changed."""
    has_changed_architecture = not check.outline.architectures.isdisjoint(changes.architectures)
    has_changed_type = not check.outline.tensor_types.isdisjoint(changes.tensor_types)
    return has_changed_architecture or has_changed_type


def _basic_batch(request: PlanRequest, check: ProfileCheck) -> GroupBatch:
    """Return the batch that runs a profile's basic case in each of its variants."""
    settings = check.settings
    long_prompt = settings.long_prompt or basic_requests.default_long_prompt(check.outline.flags)
    size = min(long_prompt, check.outline.slot_context)
    template = _CaseTemplate(BASIC, [settings.tokens, settings.long_prompt], size, "tokens", check.why)
    return tuple(_make_group(request, "basic", check, variant, [template]) for variant in check.variants)


def _operator_test_batches(request: PlanRequest, check: ProfileCheck) -> Iterator[GroupBatch]:
    """Yield, for each device, a batch of the tree's tests of the changed operators.

    The tests are listed under one profile, and run in that profile's variants.
    """
    if check.settings.quick:
        return
    for device, operators in request.changes.operators.items():
        why = f"The series changes {', '.join(operators)}."
        template = _CaseTemplate(
            f"operators on {device}", [device, operators], len(operators), "operators", why
        )
        yield tuple(
            _make_group(request, "operators", check, variant, [template], tests=operators, device=device)
            for variant in check.variants
        )


def _unit_test_batches(request: PlanRequest, check: ProfileCheck) -> Iterator[GroupBatch]:
    """Yield a batch of the tree's unit tests of the changed files, under one profile like the operator tests."""
    tests = tuple(request.unit_tests)
    if not tests or check.settings.quick:
        return
    why = f"The series changes code that these test: {', '.join(tests)}."
    template = _CaseTemplate("unit tests", tests, len(tests), "tests", why)
    yield tuple(
        _make_group(request, "unit tests", check, variant, [template], tests=tests)
        for variant in check.variants
    )


def _scenario_batches(request: PlanRequest, check: ProfileCheck) -> Iterator[GroupBatch]:
    """Yield a batch for each server on which a profile's scenarios are played."""
    variants = check.variants
    # A build can differ from itself only by a race, which the basic case looks for, or under a variant.
    if request.is_own_reference:
        variants = variants[1:]
    for server_scenarios in _scenarios_by_server(check, request.arch):
        if not server_scenarios or not variants:
            continue
        templates = [
            _CaseTemplate(scenario.name, scenario.identity, scenario.size, "tokens", scenario.why)
            for scenario in server_scenarios
        ]
        yield tuple(
            _make_group(
                request, "scenarios", check, variant, templates, group_scenarios=tuple(server_scenarios)
            )
            for variant in variants
        )


def _scenarios_by_server(check: ProfileCheck, arch: str | None) -> list[list[Scenario]]:
    """Return a profile's scenarios, as one list for each server."""
    outline = check.outline
    # Each model of a router has a profile of its own.
    if outline.is_router:
        return []
    shared_scenarios = features.user_prompt_scenarios(check)
    if check.settings.quick:
        return [shared_scenarios]
    if not check.own_scenarios:
        shared_scenarios += features.list_feature_scenarios(check)
    if not outline.generates:
        return [[*shared_scenarios, *check.own_scenarios]]

    context = outline.slot_context
    standard_scenarios = scenarios.make_standard_scenarios(
        context, basic_requests.micro_batch_size(outline.flags), check.settings.depth
    )
    if outline.flags.number("--parallel") == 1:
        standard_scenarios = [scenario for scenario in standard_scenarios if scenario.name != "slots"]
    elif check.is_thin:
        standard_scenarios.insert(0, scenarios.LONG_SLOTS)
    if check.own_scenarios:
        shared_scenarios += check.own_scenarios
    else:
        shared_scenarios += standard_scenarios
        shared_scenarios += overlap_scenarios.make_overlap_scenarios(
            outline.flags, context, check.settings.depth, on_cpu=arch == "cpu"
        )
    shared_scenarios += check.extra_scenarios

    # The `drafts` scenario has a server of its own, which may have to accept drafted tokens at random.
    if outline.uses_speculation:
        return [[scenarios.drafts_scenario(context)], shared_scenarios]
    return [shared_scenarios]


def _make_group(
    request: PlanRequest,
    kind: GroupKind,
    check: ProfileCheck,
    variant: dict[str, str],
    templates: Sequence[_CaseTemplate],
    *,
    group_scenarios: tuple[Scenario, ...] = (),
    tests: tuple[str, ...] = (),
    device: str | None = None,
) -> CaseGroup:
    """Return a group with a case for each template, in one variant."""
    case_id = store.digest_json(
        [request.arch, check.outline.identity, _variant_identity(check, variant), kind]
    )
    cases = []
    for template in templates:
        # A case depends on what its server did before, so each id digests the id before it.
        case_id = store.digest_json([case_id, template.identity])[:16]
        case = PlannedCase(
            id=case_id,
            name=template.name,
            arch=request.arch,
            profile=check.outline.name,
            variant=variant,
            size=template.size,
            unit=template.unit,
            why=template.why,
        )
        cases.append(case)
    return CaseGroup(kind, check, variant, tuple(cases), group_scenarios, tests, device)


def _variant_identity(check: ProfileCheck, variant: dict[str, str]) -> object:
    """Return a JSON value that identifies a variant on any machine."""
    public_variant = redaction.make_publishable({"env": variant})
    # Variants that differ only in a folder or a secret look the same in public, so they are numbered.
    lookalikes = [
        other for other in check.variants if redaction.make_publishable({"env": other}) == public_variant
    ]
    proof_lines = [declared.log for declared in check.settings.variants if declared.env == variant]
    proof_line = proof_lines[0] if proof_lines else None
    return [public_variant, lookalikes.index(variant), proof_line]


def _describe_omissions(request: PlanRequest) -> Iterator[str]:
    """Yield a few words for each thing that the plan doesn't check, although a user might assume that it does."""
    yield from request.left_out
    if request.is_own_reference and not request.checks[0].settings.quick:
        yield "scenarios, since the reference is the same files"
    for check in request.checks:
        if check.is_added:
            continue
        outline = check.outline
        for feature in features.list_unused_features(check):
            yield f"{feature} of profile {outline.name}"
        depth = check.settings.depth
        if depth and depth < scenarios.depth_goal(outline.slot_context, None) and not check.settings.quick:
            yield f"depths past {depth:,} tokens"
