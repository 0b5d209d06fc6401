"""The settings that `tune` may change, and the profile at each combination of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from buildtool import events
from buildtool.bench import arms
from buildtool.bench.arms import Arm, Axis, Step, Sweep
from buildtool.errors import UsageError
from buildtool.models import fit
from buildtool.models.files import ModelFile
from buildtool.server import launch
from buildtool.server.flags import Flag, takes
from buildtool.server.profile import Profile
from buildtool.server.target import Target
from buildtool.verify import workload

_MICRO_BATCHES = (128, 256, 512, 1024, 2048, 4096)
_DRAFT_LENGTHS = (1, 2, 3, 4, 5, 7, 10, 15)
_LENGTH, _LAYERS, _EXPERTS = "--spec-draft-n-max", "-ngl", "--n-cpu-moe"
_DEFAULTS = {"-ub": 512, "-b": 2048, _EXPERTS: 0}  # llama-server's
_ALL_LAYERS = 999

Knows = Mapping[str, Flag]


@dataclass(frozen=True)
class Dimension:
    choices: Sequence[Sequence[Step]]
    start: int = 0  # the choice that is nearest to the profile's own
    is_ordered: bool = False  # whether neighbouring choices are alike


_FIXED = Dimension([[]])


@dataclass(frozen=True)
class Point:
    """A choice of each dimension, by its number."""

    offload: int
    others: tuple[int, ...]


@dataclass(frozen=True)
class Space:
    origin: Arm  # the profile as it is
    offload: Dimension  # each choice needs less VRAM than the one before
    others: tuple[Dimension, ...]

    @property
    def start(self) -> Point:
        return Point(self.offload.start, tuple(each.start for each in self.others))

    @property
    def size(self) -> int:
        return math.prod(len(each.choices) for each in (self.offload, *self.others))

    def at(self, point: Point) -> Arm:
        chosen = (each.choices[number] for each, number in zip(self.others, point.others, strict=True))
        steps = [*self.offload.choices[point.offload], *chain(*chosen)]
        own, knows = self.origin.profile, launch.known_flags(self.origin.target.binary)
        changes = [step for step in steps if not _is_own(step, own, knows)]
        profile, broken = arms.at_point(own, changes, knows)
        if any(arms.sets(sweep, _EXPERTS, knows) for sweep, _ in changes):
            profile = profile.with_flags(profile.flags.without("--cpu-moe"))
        if changes:
            profile = _consistent(profile, [sweep for sweep, _ in steps], knows)
        shown = [step for step in steps if profile.must_draft or not arms.sets(step[0], _LENGTH, knows)]
        return Arm(arms.describe(shown) or self.origin.name, self.origin.target, profile, broken)


def _number(profile: Profile, flag: str) -> int | None:
    """Return a flag's value, or the server's default for it."""
    value = profile.flags.value(flag)
    if flag == _EXPERTS and profile.flags.of("--cpu-moe"):
        return None
    if value is None:
        return _DEFAULTS.get(flag)
    return int(value) if value.isdecimal() else None


def _is_own(step: Step, profile: Profile, knows: Knows) -> bool:
    sweep, value = step
    if sweep.name in arms.MODELS:
        own = profile.target if sweep.name == "target" else profile.draft
        return value in sweep.models and sweep.models[value] == own
    flags = (name for name in (*_DEFAULTS, *knows) if name.lstrip("-") == sweep.name.lstrip("-"))
    flag = next(flags, sweep.name)
    return value in (profile.flags.value(flag), str(_number(profile, flag)))


def _with(profile: Profile, flag: str, value: object) -> Profile:
    return profile.with_flags(profile.flags.without(flag).adding([flag, str(value)]))


def _consistent(profile: Profile, sweeps: Sequence[Sweep], knows: Knows) -> Profile:
    """Move the settings that would cancel a chosen one, and drop those that can have no effect."""
    micro, batch = _number(profile, "-ub"), _number(profile, "-b")
    is_set = {flag: any(arms.sets(sweep, flag, knows) for sweep in sweeps) for flag in ("-ub", "-b")}
    if is_set["-ub"] and not is_set["-b"] and micro and batch and micro > batch and "-b" in knows:
        profile = _with(profile, "-b", micro)
    if not (profile.draft or profile.speculation):
        return arms.without_draft(profile, knows)
    if not profile.must_draft:
        return profile.with_flags(profile.flags.without(_LENGTH))
    length = _number(profile, _LENGTH)
    longest = fit.longest_draft(profile.draft.header) if profile.draft else None
    if length and longest and length > longest:
        profile, length = _with(profile, _LENGTH, longest), longest
    if length and (_number(profile, "--spec-draft-n-min") or 0) > length:
        profile = _with(profile, "--spec-draft-n-min", length)
    return profile


def for_streams(profile: Profile, target: Target, streams: int) -> Profile:
    """Return the profile with a slot for each stream, and with a context that the server won't shrink."""
    knows = launch.known_flags(target.binary)
    if streams > (_number(profile, "-np") or 1):
        events.note(f"Every trial has -np {streams}, for {streams} streams.")
        profile = _with(profile, "-np", streams)
    is_sized = _number(profile, "-c") or _number(profile, "--kv-unified-per-slot")
    if target.cuda and takes(("--fit", "off"), knows) and not is_sized:
        events.note("The profile sets no context, so every trial has the model's whole. `-- -c N` sets one.")
        profile = _with(profile, "--fit", "off")
    return profile


def room(profile: Profile, streams: int) -> int | None:
    """Return the tokens of context that each stream has, if the flags or the model say."""
    slots, per_slot = _number(profile, "-np"), _number(profile, "--kv-unified-per-slot")
    whole, trained = _number(profile, "-c"), profile.target.header.number("context_length")
    if not whole:
        return per_slot or (trained and trained // streams)
    switches = [each for each in profile.flags.of("--kv-unified") if not each.is_variable]
    is_unified = "-no-" not in switches[-1].name if switches else not slots
    share = whole // (streams if is_unified else slots or 1)
    return min(share, per_slot or share)


def of(origin: Arm, axes: Sequence[Axis], drafts: Mapping[str, ModelFile], tokens: int) -> Space:
    """Return the user's sweeps, and the usual values of each setting that those leave alone.

    `drafts` are the models that could draft for the target, and `tokens` those of all the prompts together.
    """
    profile, knows = origin.profile, launch.known_flags(origin.target.binary)
    sweeps = list(chain(*axes))
    arms.require_effect(sweeps, (), knows)

    def is_free(*flags: str) -> bool:
        return flags[0] in knows and not any(
            arms.sets(each, flag, knows) for each in sweeps for flag in flags
        )

    offloads = [axis for axis in axes if all(_offload_level(each, "0", knows) is not None for each in axis)]
    offload = _FIXED
    if offloads:
        offload = _of_user(offloads[0], profile, knows, is_offload=True)
    elif origin.target.cuda and is_free(_LAYERS, _EXPERTS):
        offload = _offload(profile, knows)
    others = [_of_user(axis, profile, knows) for axis in axes if axis not in offloads[:1]]
    if is_free("-ub"):
        own = workload.micro_batch(profile.flags)
        others.insert(0, _ladder("ub", [each for each in _MICRO_BATCHES if each < 2 * tokens], own))
    names = {each.name for each in sweeps}
    choice = _drafts(profile, drafts) if is_free("--spec-type") and not names & set(arms.MODELS) else _FIXED
    can_draft = profile.must_draft or "draft" in names or len(choice.choices) > 1
    length = _LENGTH if _LENGTH in knows else "--draft-max"
    if can_draft and is_free(length):
        others.append(_ladder(length.lstrip("-"), _DRAFT_LENGTHS, _number(profile, length) or 3))
    space = Space(origin, offload, (*others, choice))
    for dimension in (offload, *others):  # so that a wrong sweep is refused before the first trial
        for steps in dimension.choices:
            arms.at_point(profile, steps, knows)
    return space


def _ladder(name: str, usual: Sequence[int], own: int) -> Dimension:
    values = sorted({*usual, own})
    return Dimension(arms.steps((Sweep(name, tuple(map(str, values))),)), values.index(own), is_ordered=True)


def _drafts(profile: Profile, drafts: Mapping[str, ModelFile]) -> Dimension:
    """The profile's own way of drafting, then each other draft, the target's MTP head, and none."""
    names = [name for name, model in drafts.items() if model != profile.draft]
    if profile.target.header.mtp_layers and (profile.draft or not profile.must_draft):
        names.append("mtp")
    if profile.must_draft:
        names.append("none")
    return Dimension([[], *arms.steps((Sweep("draft", tuple(names), drafts),))])


def _offload(profile: Profile, knows: Knows) -> Dimension:
    """Experts leave the card first, since a token reads few of them. Whole layers go after that."""
    header = profile.target.header
    count = header.number("block_count") or 0
    own = profile.flags.value(_LAYERS) or ""
    every = own if own == "all" or (own.isdecimal() and int(own) > count) else str(_ALL_LAYERS)
    layers, experts = Sweep("ngl", ()), Sweep("n-cpu-moe", ())
    choices = [[(layers, value)] for value in (every, *map(str, range(count, 0, -1)))]
    if _EXPERTS in knows and header.has(r"blk\.\d+\.ffn_\w+_(ch)?exps"):
        partly = [[(layers, every), (experts, str(number))] for number in range(count)]
        choices = partly + [[*steps, (experts, str(count))] for steps in choices]
    return Dimension(choices, _own_choice(choices, profile, knows) or 0, is_ordered=True)


def _offload_level(sweep: Sweep, value: str, knows: Knows) -> int | None:
    """Return a number that grows as a value leaves more on the CPU; None for a sweep of something else."""
    if arms.sets(sweep, _LAYERS, knows):
        return -int(value) if value.isdecimal() else -_ALL_LAYERS
    if arms.sets(sweep, _EXPERTS, knows):
        if not value.isdecimal():
            raise UsageError(f"--sweep {sweep.name}: '{value}' is not a number.", "Give numbers of layers.")
        return int(value)
    return None


def _of_user(axis: Axis, profile: Profile, knows: Knows, *, is_offload: bool = False) -> Dimension:
    choices = arms.steps(axis)
    is_numeric = axis[0].name not in arms.MODELS and all(value.isdecimal() for value in axis[0].values)
    if is_offload:
        choices.sort(key=lambda steps: [_offload_level(sweep, value, knows) or 0 for sweep, value in steps])
    elif is_numeric:
        choices.sort(key=lambda steps: int(steps[0][1]))
    start = _own_choice(choices, profile, knows)
    if start is None:
        start = len(choices) // 2 if is_numeric else 0
    return Dimension(choices, start, is_offload or is_numeric)


def _own_choice(choices: Sequence[Sequence[Step]], profile: Profile, knows: Knows) -> int | None:
    own = (n for n, steps in enumerate(choices) if all(_is_own(step, profile, knows) for step in steps))
    return next(own, None)
