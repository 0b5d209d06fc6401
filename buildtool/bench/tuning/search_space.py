"""The settings that `tune` may change, and the profile at each combination of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import psutil

from buildtool.bench import sweep_parsing, sweep_settings
from buildtool.bench.arms import Arm
from buildtool.bench.sweep_parsing import MODEL_SWEEP_NAMES, Sweep, SweepAxis, SweepValue
from buildtool.bench.sweep_settings import BinaryFlags
from buildtool.bench.tuning import profile_settings
from buildtool.bench.tuning.profile_settings import (
    CPU_EXPERTS_FLAG,
    GPU_LAYERS_FLAG,
    SERVER_DEFAULTS,
    flag_number,
    with_flag,
)
from buildtool.errors import UsageError
from buildtool.models import draft_compatibility
from buildtool.models.model_store import ModelFile
from buildtool.server import launch
from buildtool.server.profile import ServerProfile
from buildtool.verify.cases import basic_requests

_MICRO_BATCHES = (128, 256, 512, 1024, 2048, 4096)
_DRAFT_LENGTHS = (1, 2, 3, 4, 5, 7, 10, 15)
_DRAFT_LENGTH_FLAG = "--spec-draft-n-max"
_DRAFT_MICRO_BATCHES = (64, 256)
_DRAFT_MICRO_BATCH_FLAG = "--spec-draft-n-ubatch"
_AUTOMATIC_SLOTS = 4
_LOAD_MODE_FLAGS = ("--load-mode", "--no-mmap")
# The mode that differs from each in mapping the file, and in nothing else. For the rest it is `none`.
_OTHER_LOAD_MODES = {"none": "mmap", "dio": "mmap", "mlock": "mmap+mlock", "mmap+mlock": "mlock"}
_MOST_UNMAPPED_SHARE_OF_RAM = 0.5
# These are told by their identity from a sweep of the same flag that the user gives.
_DRAFT_MICRO_BATCH_SWEEP = Sweep("spec-draft-n-ubatch", ())
_LOAD_MODE_SWEEP = Sweep("load-mode", ())
_NO_MMAP_SWEEP = Sweep("no-mmap", ())
_ALL_LAYERS = 999


@dataclass(frozen=True)
class SearchDimension:
    """The choices for one setting, or for several that change together. An empty choice changes nothing."""

    choices: Sequence[Sequence[SweepValue]]
    start: int = 0  # the index of the choice that is nearest to the profile's own
    is_ordered: bool = False  # whether neighbouring choices are alike
    frees_memory: bool = False  # whether its first choice takes the least VRAM, and is hardly slower
    spends_memory: bool = False  # whether a later choice can turn freed VRAM into speed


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
    # Each choice leaves more on the CPU, and so needs less VRAM, than the one before.
    offload: SearchDimension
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

        return make_arm(self.origin, values)


def make_arm(origin: Arm, values: Sequence[SweepValue]) -> Arm:
    """Return the arm that has these values in place of the profile's own, and is named after them."""
    binary_flags = launch.read_known_flags(origin.build.binary)
    values = _keep_values_of_use(origin.profile, values, binary_flags)
    changes = [value for value in values if not _is_already_set(value, origin.profile, binary_flags)]
    profile, why_broken = sweep_settings.apply_values(origin.profile, changes, binary_flags)
    if _sets_any([sweep for sweep, _ in changes], CPU_EXPERTS_FLAG, binary_flags):
        profile = profile.with_flags(profile.flags.without("--cpu-moe"))
    if changes:
        profile = _make_consistent(profile, [sweep for sweep, _ in values], binary_flags)
    name = sweep_settings.describe_point(values) or origin.name
    return Arm(name, origin.build, profile, why_broken)


def _keep_values_of_use(
    origin: ServerProfile, values: Sequence[SweepValue], binary_flags: BinaryFlags
) -> list[SweepValue]:
    """Return the values without those that the others leave with no effect, or make unsafe."""
    profile, _ = sweep_settings.apply_values(origin, values, binary_flags)
    if _sets_any([sweep for sweep, _ in values], CPU_EXPERTS_FLAG, binary_flags):
        profile = profile.with_flags(profile.flags.without("--cpu-moe"))

    def is_of_use(sweep: Sweep, value: str) -> bool:
        if sweep is _DRAFT_MICRO_BATCH_SWEEP:
            # Without this flag, the draft has the target's micro-batch.
            is_same_as_unset = not origin.flags.settings_of(_DRAFT_MICRO_BATCH_FLAG) and int(value) >= (
                flag_number(profile, "-ub") or 0
            )
            return profile.must_draft and not is_same_as_unset
        if sweep is _LOAD_MODE_SWEEP or sweep is _NO_MMAP_SWEEP:
            # The load mode matters only for weights on the host, and unmapped weights can't be paged out.
            host_bytes = profile_settings.host_weight_bytes(profile)
            return 0 < host_bytes < _MOST_UNMAPPED_SHARE_OF_RAM * psutil.virtual_memory().total
        return profile.must_draft or not sweep_settings.sets_option(sweep, _DRAFT_LENGTH_FLAG, binary_flags)

    return [(sweep, value) for sweep, value in values if is_of_use(sweep, value)]


def make_search_space(
    origin: Arm,
    axes: Sequence[SweepAxis],
    find_drafts: Callable[[], Mapping[str, ModelFile]],
    prompt_tokens: int,
) -> SearchSpace:
    """Return the space of the user's sweeps, and of the usual values of each setting that those leave alone.

    `find_drafts` returns the models that could draft for the target, and is called only if the draft is searched.
    `prompt_tokens` counts all streams together.
    """
    profile = origin.profile
    binary_flags = launch.read_known_flags(origin.build.binary)
    sweeps = list(chain(*axes))
    swept_names = {sweep.name for sweep in sweeps}
    sweep_settings.refuse_overruled_settings(sweeps, (), binary_flags)
    refuse_smaller_micro_batch(profile, axes, binary_flags)

    def is_left_to_tune(flag: str) -> bool:
        return _is_left_to_tune(flag, sweeps, binary_flags)

    offload_axes = [axis for axis in axes if _is_offload_axis(axis, binary_flags)]
    offload = _FIXED_DIMENSION
    if offload_axes:
        offload = _swept_dimension(offload_axes[0], profile, binary_flags, is_offload=True)
    elif (
        origin.build.cuda
        and is_left_to_tune(GPU_LAYERS_FLAG)
        and not _sets_any(sweeps, CPU_EXPERTS_FLAG, binary_flags)
    ):
        offload = _offload_dimension(profile, binary_flags)

    others = [_swept_dimension(axis, profile, binary_flags) for axis in axes if axis not in offload_axes[:1]]
    if is_left_to_tune("-ub"):
        useful_sizes = [size for size in _MICRO_BATCHES if size < 2 * prompt_tokens]
        others.insert(0, _micro_batch_dimension(profile, useful_sizes))
    if origin.build.cuda and not any(_sets_any(sweeps, flag, binary_flags) for flag in _LOAD_MODE_FLAGS):
        # The load mode comes first, since it decides what offload costs.
        others.insert(0, _load_mode_dimension(profile, binary_flags))

    draft_dimension = _FIXED_DIMENSION
    if is_left_to_tune("--spec-type") and swept_names.isdisjoint(MODEL_SWEEP_NAMES):
        draft_dimension = _draft_dimension(profile, find_drafts())
    can_draft = profile.must_draft or "draft" in swept_names or len(draft_dimension.choices) > 1
    length_flag = _DRAFT_LENGTH_FLAG if _DRAFT_LENGTH_FLAG in binary_flags else "--draft-max"
    if can_draft and is_left_to_tune(length_flag):
        profile_length = flag_number(profile, length_flag) or 3
        others.append(_numeric_dimension(length_flag.lstrip("-"), _DRAFT_LENGTHS, profile_length))
    if origin.build.cuda and can_draft and is_left_to_tune(_DRAFT_MICRO_BATCH_FLAG):
        others.append(_draft_micro_batch_dimension(profile))

    # Every choice is applied once now, so that a wrong sweep is refused before the first trial.
    for dimension in (offload, *others):
        for choice in dimension.choices:
            sweep_settings.apply_values(profile, choice, binary_flags)
    return SearchSpace(origin, offload, (*others, draft_dimension))


def refuse_smaller_micro_batch(
    profile: ServerProfile, axes: Sequence[SweepAxis], binary_flags: BinaryFlags
) -> None:
    """Raise `UsageError` if a sweep would make the server refuse inputs that the profile serves."""
    whole_input_flag = profile_settings.find_whole_input_flag(profile)
    if not whole_input_flag:
        return
    own_size = basic_requests.micro_batch_size(profile.flags)
    for choice in chain.from_iterable(map(sweep_parsing.list_points, axes)):
        swept_profile, _ = sweep_settings.apply_values(profile, choice, binary_flags)
        if basic_requests.micro_batch_size(swept_profile.flags) < own_size:
            raise UsageError(
                f"Under {whole_input_flag} an input must fit in one micro-batch, and "
                f"{sweep_settings.describe_point(choice)} makes that smaller than the profile's {own_size} tokens.",
                "Sweep larger values. If no input is that long, start from a smaller size with `-- -ub N`.",
                id="tune-sweep-refuses-inputs",
            )


def list_memory_savings(arm: Arm, sweeps: Sequence[Sweep]) -> list[SweepValue]:
    """Return the smallest micro-batches of the target and the draft, as far as the sweeps leave those to `tune`."""
    binary_flags = launch.read_known_flags(arm.build.binary)
    dimensions = []
    if _is_left_to_tune("-ub", sweeps, binary_flags):
        dimensions.append(_micro_batch_dimension(arm.profile, _MICRO_BATCHES))
    if arm.profile.must_draft and _is_left_to_tune(_DRAFT_MICRO_BATCH_FLAG, sweeps, binary_flags):
        dimensions.append(_draft_micro_batch_dimension(arm.profile))
    return [value for dimension in dimensions if dimension.start > 0 for value in dimension.choices[0]]


def _is_left_to_tune(flag: str, sweeps: Sequence[Sweep], binary_flags: BinaryFlags) -> bool:
    """Return whether the server has a flag, and none of the user's sweeps sets it."""
    return flag in binary_flags and not _sets_any(sweeps, flag, binary_flags)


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
    spellings = (name for name in (*SERVER_DEFAULTS, *binary_flags) if name.lstrip("-") == bare_name)
    flag = next(spellings, sweep.name)
    return value in (profile.flags.value(flag), str(flag_number(profile, flag)))


def _make_consistent(
    profile: ServerProfile, sweeps: Sequence[Sweep], binary_flags: BinaryFlags
) -> ServerProfile:
    """Adjust the settings that would cancel a swept value, and drop those that can have no effect."""
    micro_batch = flag_number(profile, "-ub")
    batch = flag_number(profile, "-b")
    sets_micro_batch_alone = _sets_any(sweeps, "-ub", binary_flags) and not _sets_any(
        sweeps, "-b", binary_flags
    )
    if sets_micro_batch_alone and micro_batch and batch and micro_batch > batch and "-b" in binary_flags:
        profile = with_flag(profile, "-b", micro_batch)

    if not (profile.draft or profile.speculation):
        return sweep_settings.without_draft(profile, binary_flags)
    if not profile.must_draft:
        return profile.with_flags(profile.flags.without(_DRAFT_LENGTH_FLAG, _DRAFT_MICRO_BATCH_FLAG))

    draft_length = flag_number(profile, _DRAFT_LENGTH_FLAG)
    max_length = draft_compatibility.max_draft_length(profile.draft.header) if profile.draft else None
    if draft_length and max_length and draft_length > max_length:
        draft_length = max_length
        profile = with_flag(profile, _DRAFT_LENGTH_FLAG, draft_length)
    if draft_length and (flag_number(profile, "--spec-draft-n-min") or 0) > draft_length:
        profile = with_flag(profile, "--spec-draft-n-min", draft_length)
    return profile


def _numeric_dimension(name: str, usual_values: Sequence[int], profile_value: int) -> SearchDimension:
    """Return a flag's usual values and the profile's own in rising order. The search starts at the latter."""
    values = sorted({*usual_values, profile_value})
    sweep = Sweep(name, tuple(map(str, values)))
    return SearchDimension(sweep_parsing.list_points((sweep,)), values.index(profile_value), is_ordered=True)


def _micro_batch_dimension(profile: ServerProfile, usual_sizes: Sequence[int]) -> SearchDimension:
    """Return the sizes of the micro-batch. If inputs must fit in one, none is smaller than the profile's."""
    own_size = basic_requests.micro_batch_size(profile.flags)
    smallest = own_size if profile_settings.find_whole_input_flag(profile) else 0
    sizes = [size for size in usual_sizes if size >= smallest]
    return replace(_numeric_dimension("ub", sizes, own_size), spends_memory=True)


def _draft_micro_batch_dimension(profile: ServerProfile) -> SearchDimension:
    """Return the sizes of the draft's micro-batch in rising order, with the profile's own as an empty choice."""
    if profile_settings.find_whole_input_flag(profile):
        return _FIXED_DIMENSION
    # A block draft computes the blocks of all slots in one micro-batch, and a trial may not fill every slot.
    longest_draft = max(*_DRAFT_LENGTHS, flag_number(profile, _DRAFT_LENGTH_FLAG) or 0)
    smallest = (flag_number(profile, "-np") or _AUTOMATIC_SLOTS) * (longest_draft + 1)
    sizes = sorted({max(size, smallest) for size in _DRAFT_MICRO_BATCHES})
    own_size = flag_number(profile, _DRAFT_MICRO_BATCH_FLAG) or math.inf
    smaller = [[(_DRAFT_MICRO_BATCH_SWEEP, str(size))] for size in sizes if size < own_size]
    larger = [[(_DRAFT_MICRO_BATCH_SWEEP, str(size))] for size in sizes if size > own_size]
    return SearchDimension([*smaller, [], *larger], len(smaller), is_ordered=True, frees_memory=True)


def _load_mode_dimension(profile: ServerProfile, binary_flags: BinaryFlags) -> SearchDimension:
    """Return the profile's way to load weights, and the other: mapped from the file, or read into pinned memory."""
    if "--load-mode" in binary_flags:
        own_mode = profile.flags.value("--load-mode") or "auto"
        is_mapped = own_mode == "auto" or "mmap" in own_mode
        other_value = (_LOAD_MODE_SWEEP, _OTHER_LOAD_MODES.get(own_mode, "none"))
    elif "--no-mmap" in binary_flags:
        is_mapped = not profile.flags.settings_of("--no-mmap", "LLAMA_ARG_NO_MMAP")
        other_value = (_NO_MMAP_SWEEP, "on" if is_mapped else "off")
    else:
        return _FIXED_DIMENSION
    # If the profile leaves no weights on the host, both choices give its own flags. Starting from the pinned one
    # lets a later change that needs offload be judged with the faster uploads.
    start = 1 if is_mapped and not profile_settings.host_weight_bytes(profile) else 0
    return SearchDimension([[], [other_value]], start)


def _draft_dimension(profile: ServerProfile, drafts: Mapping[str, ModelFile]) -> SearchDimension:
    """Return the ways to draft: the profile's own, then each other draft, the target's MTP head, and none."""
    names = [name for name, model in drafts.items() if model != profile.draft]
    if profile.target.header.mtp_layers and (profile.draft or not profile.must_draft):
        names.append("mtp")
    # A trial sends only text to complete, so it can't show that images or embeddings work with another draft.
    if profile_settings.find_whole_input_flag(profile):
        names = []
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
    all_layers = profile.flags.value(GPU_LAYERS_FLAG) or ""
    if not (all_layers == "all" or (all_layers.isdecimal() and int(all_layers) > layer_count)):
        all_layers = str(_ALL_LAYERS)

    gpu_layers = Sweep("ngl", ())
    cpu_experts = Sweep("n-cpu-moe", ())
    layer_values = [all_layers, *map(str, range(layer_count, 0, -1))]
    if CPU_EXPERTS_FLAG in binary_flags and model_header.has_tensor(r"blk\.\d+\.ffn_\w+_(ch)?exps"):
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
    if sweep_settings.sets_option(sweep, GPU_LAYERS_FLAG, binary_flags):
        return -int(value) if value.isdecimal() else -_ALL_LAYERS
    if sweep_settings.sets_option(sweep, CPU_EXPERTS_FLAG, binary_flags):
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
