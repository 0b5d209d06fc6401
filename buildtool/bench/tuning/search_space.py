"""The settings that `tune` may change, and the profile at each combination of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from buildtool import events
from buildtool.bench import sweep_parsing, sweep_settings
from buildtool.bench.arms import Arm
from buildtool.bench.sweep_parsing import MODEL_SWEEP_NAMES, Sweep, SweepAxis, SweepValue
from buildtool.bench.sweep_settings import BinaryFlags
from buildtool.errors import UsageError
from buildtool.models import draft_compatibility
from buildtool.models.model_store import ModelFile
from buildtool.server import launch
from buildtool.server.flags import accepts_flag
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.verify.cases import basic_requests

_MICRO_BATCHES = (128, 256, 512, 1024, 2048, 4096)
_DRAFT_LENGTHS = (1, 2, 3, 4, 5, 7, 10, 15)
_DRAFT_LENGTH_FLAG = "--spec-draft-n-max"
_GPU_LAYERS_FLAG = "-ngl"
_CPU_EXPERTS_FLAG = "--n-cpu-moe"
_SERVER_DEFAULTS = {"-ub": 512, "-b": 2048, _CPU_EXPERTS_FLAG: 0}
_ALL_LAYERS = 999


@dataclass(frozen=True)
class SearchDimension:
    """The choices for one setting, or for several that change together. An empty choice changes nothing."""

    choices: Sequence[Sequence[SweepValue]]
    start: int = 0  # the index of the choice that is nearest to the profile's own
    is_ordered: bool = False  # whether neighbouring choices are alike


_FIXED_DIMENSION = SearchDimension([[]])


@dataclass(frozen=True)
class SearchPoint:
    """A combination of settings, as the index of a choice in each dimension."""

    offload: int
    others: tuple[int, ...]


@dataclass(frozen=True)
class SearchSpace:
    """Every combination of settings that `tune` may try for a profile."""

    origin: Arm  # the profile as it is
    offload: (
        SearchDimension  # each choice leaves more on the CPU, and so needs less VRAM, than the one before
    )
    others: tuple[SearchDimension, ...]

    @property
    def start(self) -> SearchPoint:
        """The point that is nearest to the profile's own settings."""
        return SearchPoint(self.offload.start, tuple(dimension.start for dimension in self.others))

    @property
    def size(self) -> int:
        """The number of points in the full grid."""
        return math.prod(len(dimension.choices) for dimension in (self.offload, *self.others))

    def arm_at(self, point: SearchPoint) -> Arm:
        """Return the arm that has a point's settings, and is named after them."""
        values = list(self.offload.choices[point.offload])
        for dimension, choice_index in zip(self.others, point.others, strict=True):
            values += dimension.choices[choice_index]

        binary_flags = launch.read_known_flags(self.origin.build.binary)
        changes = [value for value in values if not _is_already_set(value, self.origin.profile, binary_flags)]
        profile, why_broken = sweep_settings.apply_values(self.origin.profile, changes, binary_flags)
        if _sets_any([sweep for sweep, _ in changes], _CPU_EXPERTS_FLAG, binary_flags):
            profile = profile.with_flags(profile.flags.without("--cpu-moe"))
        if changes:
            profile = _make_consistent(profile, [sweep for sweep, _ in values], binary_flags)

        # A draft length has no effect without a draft, so the name leaves it out.
        values_in_name = [
            (sweep, value)
            for sweep, value in values
            if profile.must_draft or not sweep_settings.sets_option(sweep, _DRAFT_LENGTH_FLAG, binary_flags)
        ]
        name = sweep_settings.describe_point(values_in_name) or self.origin.name
        return Arm(name, self.origin.build, profile, why_broken)


def make_search_space(
    origin: Arm, axes: Sequence[SweepAxis], drafts: Mapping[str, ModelFile], prompt_tokens: int
) -> SearchSpace:
    """Return the space of the user's sweeps, and of the usual values of each setting that those leave alone.

    `drafts` are the models that could draft for the target, and `prompt_tokens` counts all streams together.
    """
    profile = origin.profile
    binary_flags = launch.read_known_flags(origin.build.binary)
    sweeps = list(chain(*axes))
    swept_names = {sweep.name for sweep in sweeps}
    sweep_settings.refuse_overruled_settings(sweeps, (), binary_flags)

    def is_left_to_tune(flag: str) -> bool:
        return flag in binary_flags and not _sets_any(sweeps, flag, binary_flags)

    offload_axes = [axis for axis in axes if _is_offload_axis(axis, binary_flags)]
    offload = _FIXED_DIMENSION
    if offload_axes:
        offload = _swept_dimension(offload_axes[0], profile, binary_flags, is_offload=True)
    elif (
        origin.build.cuda
        and is_left_to_tune(_GPU_LAYERS_FLAG)
        and not _sets_any(sweeps, _CPU_EXPERTS_FLAG, binary_flags)
    ):
        offload = _offload_dimension(profile, binary_flags)

    others = [_swept_dimension(axis, profile, binary_flags) for axis in axes if axis not in offload_axes[:1]]
    if is_left_to_tune("-ub"):
        useful_sizes = [size for size in _MICRO_BATCHES if size < 2 * prompt_tokens]
        others.insert(
            0, _numeric_dimension("ub", useful_sizes, basic_requests.micro_batch_size(profile.flags))
        )

    draft_dimension = _FIXED_DIMENSION
    if is_left_to_tune("--spec-type") and swept_names.isdisjoint(MODEL_SWEEP_NAMES):
        draft_dimension = _draft_dimension(profile, drafts)
    can_draft = profile.must_draft or "draft" in swept_names or len(draft_dimension.choices) > 1
    length_flag = _DRAFT_LENGTH_FLAG if _DRAFT_LENGTH_FLAG in binary_flags else "--draft-max"
    if can_draft and is_left_to_tune(length_flag):
        profile_length = _flag_number(profile, length_flag) or 3
        others.append(_numeric_dimension(length_flag.lstrip("-"), _DRAFT_LENGTHS, profile_length))

    # Every choice is applied once now, so that a wrong sweep is refused before the first trial.
    for dimension in (offload, *others):
        for choice in dimension.choices:
            sweep_settings.apply_values(profile, choice, binary_flags)
    return SearchSpace(origin, offload, (*others, draft_dimension))


def adapt_to_streams(profile: ServerProfile, build: ServerBuild, streams: int) -> ServerProfile:
    """Return the profile with a slot for each stream, and with a context that the server won't shrink."""
    binary_flags = launch.read_known_flags(build.binary)
    if streams > (_flag_number(profile, "-np") or 1):
        events.note(f"Every trial has -np {streams}, for {streams} streams.")
        profile = _with_flag(profile, "-np", streams)
    sets_context = _flag_number(profile, "-c") or _flag_number(profile, "--kv-unified-per-slot")
    if build.cuda and accepts_flag(("--fit", "off"), binary_flags) and not sets_context:
        events.note(
            "The profile sets no context size, so every trial has the model's full context. `-- -c N` sets a size."
        )
        profile = _with_flag(profile, "--fit", "off")
    return profile


def context_per_stream(profile: ServerProfile, streams: int) -> int | None:
    """Return the tokens of context that each stream has, or None if neither the flags nor the model say."""
    slots = _flag_number(profile, "-np")
    slot_limit = _flag_number(profile, "--kv-unified-per-slot")
    total_context = _flag_number(profile, "-c")
    if not total_context:
        if slot_limit:
            return slot_limit
        trained_context = profile.target.header.architecture_number("context_length")
        return None if trained_context is None else trained_context // streams

    is_unified = profile.flags.is_switched_on("--kv-unified")
    if is_unified is None:
        is_unified = not slots
    if is_unified:
        share = total_context // streams
    else:
        share = total_context // (slots or 1)
    return min(share, slot_limit) if slot_limit else share


def _flag_number(profile: ServerProfile, flag: str) -> int | None:
    """Return a flag's value or the server's default for it. None means that it is not known as a number."""
    value = profile.flags.value(flag)
    if flag == _CPU_EXPERTS_FLAG and profile.flags.settings_of("--cpu-moe"):
        return None
    if value is None:
        return _SERVER_DEFAULTS.get(flag)
    return int(value) if value.isdecimal() else None


def _with_flag(profile: ServerProfile, flag: str, value: object) -> ServerProfile:
    return profile.with_flags(profile.flags.without(flag).with_added([flag, str(value)]))


def _sets_any(sweeps: Sequence[Sweep], flag: str, binary_flags: BinaryFlags) -> bool:
    """Return whether any of the sweeps changes the option of this flag."""
    return any(sweep_settings.sets_option(sweep, flag, binary_flags) for sweep in sweeps)


def _is_already_set(sweep_value: SweepValue, profile: ServerProfile, binary_flags: BinaryFlags) -> bool:
    """Return whether the profile has this value already, by a setting of its own or by the server's default."""
    sweep, value = sweep_value
    if sweep.name in MODEL_SWEEP_NAMES:
        profile_model = profile.target if sweep.name == "target" else profile.draft
        return value in sweep.models and sweep.models[value] == profile_model
    bare_name = sweep.name.lstrip("-")
    spellings = (name for name in (*_SERVER_DEFAULTS, *binary_flags) if name.lstrip("-") == bare_name)
    flag = next(spellings, sweep.name)
    return value in (profile.flags.value(flag), str(_flag_number(profile, flag)))


def _make_consistent(
    profile: ServerProfile, sweeps: Sequence[Sweep], binary_flags: BinaryFlags
) -> ServerProfile:
    """Adjust the settings that would cancel a swept value, and drop those that can have no effect."""
    micro_batch = _flag_number(profile, "-ub")
    batch = _flag_number(profile, "-b")
    sets_micro_batch_alone = _sets_any(sweeps, "-ub", binary_flags) and not _sets_any(
        sweeps, "-b", binary_flags
    )
    if sets_micro_batch_alone and micro_batch and batch and micro_batch > batch and "-b" in binary_flags:
        profile = _with_flag(profile, "-b", micro_batch)

    if not (profile.draft or profile.speculation):
        return sweep_settings.without_draft(profile, binary_flags)
    if not profile.must_draft:
        return profile.with_flags(profile.flags.without(_DRAFT_LENGTH_FLAG))

    draft_length = _flag_number(profile, _DRAFT_LENGTH_FLAG)
    max_length = draft_compatibility.max_draft_length(profile.draft.header) if profile.draft else None
    if draft_length and max_length and draft_length > max_length:
        draft_length = max_length
        profile = _with_flag(profile, _DRAFT_LENGTH_FLAG, draft_length)
    if draft_length and (_flag_number(profile, "--spec-draft-n-min") or 0) > draft_length:
        profile = _with_flag(profile, "--spec-draft-n-min", draft_length)
    return profile


def _numeric_dimension(name: str, usual_values: Sequence[int], profile_value: int) -> SearchDimension:
    """Return a flag's usual values and the profile's own in rising order. The search starts at the latter."""
    values = sorted({*usual_values, profile_value})
    sweep = Sweep(name, tuple(map(str, values)))
    return SearchDimension(sweep_parsing.list_points((sweep,)), values.index(profile_value), is_ordered=True)


def _draft_dimension(profile: ServerProfile, drafts: Mapping[str, ModelFile]) -> SearchDimension:
    """Return the ways to draft: the profile's own, then each other draft, the target's MTP head, and none."""
    names = [name for name, model in drafts.items() if model != profile.draft]
    if profile.target.header.mtp_layers and (profile.draft or not profile.must_draft):
        names.append("mtp")
    if profile.must_draft:
        names.append("none")
    sweep = Sweep("draft", tuple(names), drafts)
    return SearchDimension([[], *sweep_parsing.list_points((sweep,))])


def _offload_dimension(profile: ServerProfile, binary_flags: BinaryFlags) -> SearchDimension:
    """Return every step from all on the card to one layer on it.

    Experts leave the card first, since a token reads few of them. Whole layers go after that.
    """
    model_header = profile.target.header
    layer_count = model_header.architecture_number("block_count") or 0
    # If the profile has every layer on the card, its own spelling of that is kept.
    all_layers = profile.flags.value(_GPU_LAYERS_FLAG) or ""
    if not (all_layers == "all" or (all_layers.isdecimal() and int(all_layers) > layer_count)):
        all_layers = str(_ALL_LAYERS)

    gpu_layers = Sweep("ngl", ())
    cpu_experts = Sweep("n-cpu-moe", ())
    layer_values = [all_layers, *map(str, range(layer_count, 0, -1))]
    if _CPU_EXPERTS_FLAG in binary_flags and model_header.has_tensor(r"blk\.\d+\.ffn_\w+_(ch)?exps"):
        choices = [[(gpu_layers, all_layers), (cpu_experts, str(count))] for count in range(layer_count)]
        choices += [[(gpu_layers, value), (cpu_experts, str(layer_count))] for value in layer_values]
    else:
        choices = [[(gpu_layers, value)] for value in layer_values]
    return SearchDimension(
        choices, _find_profile_choice(choices, profile, binary_flags) or 0, is_ordered=True
    )


def _is_offload_axis(axis: SweepAxis, binary_flags: BinaryFlags) -> bool:
    """Return whether every sweep of an axis moves layers or experts between the card and the CPU."""
    return all(_offload_level(sweep, "0", binary_flags) is not None for sweep in axis)


def _offload_level(sweep: Sweep, value: str, binary_flags: BinaryFlags) -> int | None:
    """Return a number that grows as a value leaves more on the CPU, or None for a sweep of something else."""
    if sweep_settings.sets_option(sweep, _GPU_LAYERS_FLAG, binary_flags):
        return -int(value) if value.isdecimal() else -_ALL_LAYERS
    if sweep_settings.sets_option(sweep, _CPU_EXPERTS_FLAG, binary_flags):
        if not value.isdecimal():
            raise UsageError(
                f"--sweep {sweep.name}: '{value}' is not a number.",
                "Give numbers of layers.",
                id="sweep-layers-invalid",
            )
        return int(value)
    return None


def _swept_dimension(
    axis: SweepAxis, profile: ServerProfile, binary_flags: BinaryFlags, *, is_offload: bool = False
) -> SearchDimension:
    """Return the dimension of one of the user's sweeps, in order if its values have one."""

    def offload_levels(choice: Sequence[SweepValue]) -> list[int]:
        return [_offload_level(sweep, value, binary_flags) or 0 for sweep, value in choice]

    def first_number(choice: Sequence[SweepValue]) -> int:
        _, value = choice[0]
        return int(value)

    choices = sweep_parsing.list_points(axis)
    is_numeric = axis[0].name not in MODEL_SWEEP_NAMES and all(value.isdecimal() for value in axis[0].values)
    if is_offload:
        choices.sort(key=offload_levels)
    elif is_numeric:
        choices.sort(key=first_number)
    start = _find_profile_choice(choices, profile, binary_flags)
    if start is None:
        start = len(choices) // 2 if is_numeric else 0
    return SearchDimension(choices, start, is_ordered=is_offload or is_numeric)


def _find_profile_choice(
    choices: Sequence[Sequence[SweepValue]], profile: ServerProfile, binary_flags: BinaryFlags
) -> int | None:
    """Return the index of the first choice that would leave the profile as it is, or None if none would."""
    for index, choice in enumerate(choices):
        if all(_is_already_set(value, profile, binary_flags) for value in choice):
            return index
    return None
