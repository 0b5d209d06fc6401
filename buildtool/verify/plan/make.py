"""Making the plan. It is a pure function of its request, so every machine gets the same cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from buildtool import store, text
from buildtool.changes.affected import AffectedParts
from buildtool.verify import scenarios, workload
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.plan.verify_plan import Batch, CaseGroup, GroupKind, VerifyPlan
from buildtool.verify.results import BASIC, PlannedCase, SizeUnit
from buildtool.verify.scenarios import Scenario

# What a profile can turn on and no case uses, by its flag.
_UNUSED_FEATURES = {
    "--mmproj": "images",
    "--embedding": "embeddings",
    "--rerank": "reranking",
    "--slot-save-path": "saved slots",
    "--lora-init-without-apply": "adapters that a request applies",
}


@dataclass(frozen=True)
class PlanRequest:
    """All that decides a plan."""

    arch: str | None
    # The recipe's profiles first, then those that the changes and the known differences add.
    checks: Sequence[ProfileCheck]
    whole_recipe: bool
    changes: AffectedParts = field(default_factory=AffectedParts)
    unit_tests: Sequence[str] = ()  # those of the reference's tests that are about the changed files
    is_own_reference: bool = False  # whether both arms are the same files
    left_out: Sequence[str] = ()  # what is already known not to be checked


@dataclass(frozen=True)
class _Step:
    """A case before it has a variant and an id."""

    name: str
    identity: object  # what decides its requests
    size: int
    unit: SizeUnit
    why: str


def make_plan(request: PlanRequest) -> VerifyPlan:
    """Return every case to run: the basic cases, what the changes add, and then the long scenarios.

    Profiles whose models use the changed code come first.
    """
    first = request.checks[0]
    checks = sorted(request.checks, key=lambda check: not _uses_changed_code(check, request.changes))
    batches = [_basic(request, check) for check in checks]
    batches += _operator_tests(request, first)
    batches += [batch for check in checks if check.is_added for batch in _scenario_batches(request, check)]
    batches += _unit_tests(request, first)
    batches += [
        batch for check in checks if not check.is_added for batch in _scenario_batches(request, check)
    ]
    return VerifyPlan(
        arch=request.arch,
        batches=tuple(batches),
        quick=first.settings.quick,
        whole_recipe=request.whole_recipe,
        left_out=tuple(dict.fromkeys(_omissions(request))),
        patch_switches=request.changes.switches,
    )


def _uses_changed_code(check: ProfileCheck, changes: AffectedParts) -> bool:
    """Return whether a profile's models have an architecture or a tensor type whose own code is changed."""
    outline = check.outline
    has_architecture = not outline.architectures.isdisjoint(changes.architectures)
    return has_architecture or not outline.tensor_types.isdisjoint(changes.tensor_types)


def _basic(request: PlanRequest, check: ProfileCheck) -> Batch:
    settings = check.settings
    long_prompt = settings.long_prompt or workload.default_long_prompt(check.outline.flags)
    size = min(long_prompt, check.outline.slot_context)
    step = _Step(BASIC, [settings.tokens, settings.long_prompt], size, "tokens", check.why)
    return tuple(_group(request, "basic", check, variant, [step]) for variant in check.variants)


def _operator_tests(request: PlanRequest, check: ProfileCheck) -> Iterator[Batch]:
    """Yield the tree's tests of the changed operators. They are listed under one profile, and run in its variants."""
    if check.settings.quick:
        return
    for device, operators in request.changes.operators.items():
        why = f"The series changes {', '.join(operators)}."
        step = _Step(f"operators on {device}", [device, operators], len(operators), "operators", why)
        yield tuple(
            _group(request, "operators", check, variant, [step], tests=operators, device=device)
            for variant in check.variants
        )


def _unit_tests(request: PlanRequest, check: ProfileCheck) -> Iterator[Batch]:
    """Yield the tree's unit tests of the changed files, under one profile like the operator tests."""
    tests = tuple(request.unit_tests)
    if tests and not check.settings.quick:
        why = f"The series changes code that these test: {', '.join(tests)}."
        step = _Step("unit tests", tests, len(tests), "tests", why)
        yield tuple(
            _group(request, "unit tests", check, variant, [step], tests=tests) for variant in check.variants
        )


def _scenario_batches(request: PlanRequest, check: ProfileCheck) -> Iterator[Batch]:
    # A build can differ from itself only by a race, which the basic case looks for, or under a variant.
    variants = check.variants[1:] if request.is_own_reference else check.variants
    for on_one_server in _scenarios_by_server(check):
        steps = [
            _Step(scenario.name, scenario.identity, scenario.size, "tokens", scenario.why)
            for scenario in on_one_server
        ]
        if steps and variants:
            yield tuple(
                _group(request, "scenarios", check, variant, steps, played=tuple(on_one_server))
                for variant in variants
            )


def _scenarios_by_server(check: ProfileCheck) -> list[list[Scenario]]:
    """Return a profile's scenarios. `drafts` has a server of its own, which may have to accept at random."""
    outline = check.outline
    shared = scenarios.own_prompts(check.settings)
    if check.settings.quick:
        return [shared]
    context = outline.slot_context
    standard = scenarios.standard(context, workload.micro_batch(outline.flags), check.settings.depth)
    if outline.flags.number("--parallel") == 1:
        standard = [scenario for scenario in standard if scenario.name != "slots"]
    shared += check.own_scenarios or standard
    if outline.speculates:
        return [[scenarios.drafts(context)], shared]
    return [shared]


def _group(
    request: PlanRequest,
    kind: GroupKind,
    check: ProfileCheck,
    variant: dict[str, str],
    steps: Sequence[_Step],
    *,
    played: tuple[Scenario, ...] = (),
    tests: tuple[str, ...] = (),
    device: str | None = None,
) -> CaseGroup:
    """Give each step an id. A case depends on what its server did before, so each id digests the one before it."""
    case_id = store.digest([request.arch, check.outline.identity, _variant_identity(check, variant), kind])
    cases = []
    for step in steps:
        case_id = store.digest([case_id, step.identity])[:16]
        case = PlannedCase(
            id=case_id,
            name=step.name,
            arch=request.arch,
            profile=check.outline.name,
            variant=variant,
            size=step.size,
            unit=step.unit,
            why=step.why,
        )
        cases.append(case)
    return CaseGroup(kind, check, variant, tuple(cases), played, tests, device)


def _variant_identity(check: ProfileCheck, variant: dict[str, str]) -> object:
    """Return what identifies a variant on any machine. Those that differ only in a folder or a secret are numbered."""
    public = text.public({"env": variant})
    alike = [other for other in check.variants if text.public({"env": other}) == public]
    proof_line = next((asked.log for asked in check.settings.variants if asked.env == variant), None)
    return [public, alike.index(variant), proof_line]


def _omissions(request: PlanRequest) -> Iterator[str]:
    """Yield, in a few words each, what a reader could take for checked and is not."""
    yield from request.left_out
    if request.is_own_reference and not request.checks[0].settings.quick:
        yield "scenarios, since the reference is the same files"
    for check in request.checks:
        if check.is_added:
            continue
        outline, depth = check.outline, check.settings.depth
        for flag, feature in _UNUSED_FEATURES.items():
            if outline.flags.of(flag):
                yield f"{feature} of profile {outline.name}"
        if depth and depth < scenarios.depth_goal(outline.slot_context, None) and not check.settings.quick:
            yield f"depths past {depth:,} tokens"
