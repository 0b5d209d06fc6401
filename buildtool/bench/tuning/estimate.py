"""llama.cpp's own estimate of the memory that a profile needs, which the server logs before it loads weights."""

import re
import time
from dataclasses import dataclass

from buildtool.bench.arms import Arm
from buildtool.server import flags, launch
from buildtool.state import store

_OVERRIDES = (
    *flags.ACCESS_AND_LOGGING_OVERRIDES,
    flags.FlagOverride("memory fitting", ("--fit",), ("--fit", "on")),
)
_ESTIMATE_LINE = re.compile(rb"projected to use (\d+) MiB of (device|host) memory")
# A server that logs either of these will log no estimate any more.
_LATER_LINE = re.compile(rb"fitting params to free memory took|listening on")
_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.03


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory for weights, caches and compute buffers. Newer trees add a draft's, except for DFlash."""

    mib: int
    is_vram: bool  # without a card, the estimate is of the host's memory


def estimate_memory(arm: Arm) -> MemoryEstimate | None:
    """Start an arm's server, stop it as soon as it logs its estimate, and return that. None if it logs none."""
    binary = arm.build.binary
    binary_flags = launch.read_known_flags(binary)
    if not flags.accepts_flag(("--fit", "on"), binary_flags) or arm.broken:
        return None
    server_flags = flags.apply_overrides(arm.profile.flags, _OVERRIDES, binary_flags)
    args = [*arm.profile.model_args(), *server_flags.args]
    with store.scratch_folder("estimate") as scratch:
        log = scratch / "log"
        with launch.spawn_server(binary, args, server_flags.env, None, log, _TIMEOUT_SECONDS) as (server, _):
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while True:
                # This is asked first, so that the log of a server that has ended is read whole.
                has_ended = server.poll() is not None
                log_text = log.read_bytes()
                if match := _ESTIMATE_LINE.search(log_text):
                    server.kill()
                    return MemoryEstimate(mib=int(match[1]), is_vram=match[2] == b"device")
                if has_ended or _LATER_LINE.search(log_text) or time.monotonic() > deadline:
                    return None
                time.sleep(_POLL_SECONDS)
