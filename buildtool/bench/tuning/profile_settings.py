"""What `tune` has to know of a profile's flags: its context, what lies on the host, and what must not shrink."""

from buildtool import events
from buildtool.bench.sweep_settings import BinaryFlags
from buildtool.server import launch
from buildtool.server.flags import accepts_flag
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild

GPU_LAYERS_FLAG = "-ngl"
CPU_EXPERTS_FLAG = "--n-cpu-moe"
SERVER_DEFAULTS = {"-ub": 512, "-b": 2048, CPU_EXPERTS_FLAG: 0}
# The flags that decide how much context each stream has.
CONTEXT_FLAGS = ("-c", "-np", "--kv-unified", "--kv-unified-per-slot")
# With any of these, the server takes inputs that must fit in one micro-batch: texts to embed or rank, and images.
_WHOLE_INPUT_FLAGS = ("--embeddings", "--rerank", "--pooling", "--attention", "--mmproj", "--mmproj-url")


def flag_number(profile: ServerProfile, flag: str) -> int | None:
    """Return a flag's value or the server's default for it. None means that it is not known as a number."""
    value = profile.flags.value(flag)
    if flag == CPU_EXPERTS_FLAG and profile.flags.settings_of("--cpu-moe"):
        return None
    if value is None:
        return SERVER_DEFAULTS.get(flag)
    return int(value) if value.isdecimal() else None


def with_flag(profile: ServerProfile, flag: str, value: object) -> ServerProfile:
    """Return the profile with one value of a flag in place of its own."""
    return profile.with_flags(profile.flags.without(flag).with_added([flag, str(value)]))


def find_whole_input_flag(profile: ServerProfile) -> str | None:
    """Return the flag under which a smaller micro-batch would refuse or shrink inputs, or None if there is none."""
    if profile.projector:
        return "--mmproj"
    settings = profile.flags.settings_of(*_WHOLE_INPUT_FLAGS)
    return settings[0].name if settings else None


def host_weight_bytes(profile: ServerProfile) -> float:
    """Return the most bytes of the target's layers that a CUDA build leaves in the host's memory."""
    header = profile.target.header
    model_bytes = sum(shard.stat().st_size for shard in header.shards)
    layer_count = header.architecture_number("block_count")
    if not layer_count or profile.flags.settings_of("--cpu-moe", "--override-tensor"):
        return model_bytes
    host_layers = flag_number(profile, CPU_EXPERTS_FLAG) or 0
    gpu_layers = flag_number(profile, GPU_LAYERS_FLAG)
    if gpu_layers is not None:
        host_layers = max(host_layers, layer_count + 1 - gpu_layers)
    return model_bytes * min(1, host_layers / layer_count)


def adapt_to_streams(profile: ServerProfile, build: ServerBuild, streams: int) -> ServerProfile:
    """Return the profile with a slot for each stream, and with a context that the server won't shrink."""
    binary_flags = launch.read_known_flags(build.binary)
    if streams > (flag_number(profile, "-np") or 1):
        events.note(f"Every trial has -np {streams}, for {streams} streams.")
        profile = _with_more_slots(profile, streams, binary_flags)
    sets_context = flag_number(profile, "-c") or flag_number(profile, "--kv-unified-per-slot")
    if build.cuda and accepts_flag(("--fit", "off"), binary_flags) and not sets_context:
        events.note(
            "The profile sets no context size, so every trial has the model's full context. `-- -c N` sets a size."
        )
        profile = with_flag(profile, "--fit", "off")
    return profile


def _with_more_slots(profile: ServerProfile, slots: int, binary_flags: BinaryFlags) -> ServerProfile:
    """Return the profile with this many slots, in which a lone request has as much context as before."""
    lone_context = context_per_stream(profile, 1)
    widened = with_flag(profile, "-np", slots)
    if profile.flags.is_switched_on("--kv-unified") is None and "--kv-unified" in binary_flags:
        return widened.with_flags(widened.flags.with_added(["--kv-unified"]))
    if lone_context and (context_per_stream(widened, 1) or 0) < lone_context:
        return with_flag(widened, "-c", lone_context * slots)
    return widened


def trained_context(profile: ServerProfile) -> int | None:
    """Return the tokens of context that the target was trained for, or None if its file doesn't say."""
    return profile.target.header.architecture_number("context_length")


def context_per_stream(profile: ServerProfile, streams: int) -> int | None:
    """Return the tokens of context that each stream has, or None if neither the flags nor the model say."""
    slot_limit = flag_number(profile, "--kv-unified-per-slot")
    total_context = flag_number(profile, "-c")
    if not total_context and slot_limit:
        return slot_limit
    total_context = total_context or trained_context(profile)
    if total_context is None:
        return None
    share = total_context // _count_context_shares(profile, streams)
    return min(share, slot_limit) if slot_limit else share


def with_context_per_stream(profile: ServerProfile, streams: int, context: int) -> ServerProfile:
    """Return the profile in which each stream has this many tokens of context, by the flags that it uses already."""
    if flag_number(profile, "--kv-unified-per-slot"):
        profile = with_flag(profile, "--kv-unified-per-slot", context)
        if not flag_number(profile, "-c"):
            return profile
    return with_flag(profile, "-c", context * _count_context_shares(profile, streams))


def _count_context_shares(profile: ServerProfile, streams: int) -> int:
    """Return among how many -c is divided: the streams in a unified cache, and else the slots."""
    slots = flag_number(profile, "-np")
    is_unified = profile.flags.is_switched_on("--kv-unified")
    if is_unified is None:
        is_unified = not slots
    return streams if is_unified else slots or 1
