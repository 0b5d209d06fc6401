"""One arm's server while it is measured: starting it, warming it up, and timing streamed requests."""

import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool.bench import bench_prompts, meter
from buildtool.bench.arms import Arm
from buildtool.bench.bench_prompts import BenchPrompt
from buildtool.bench.bench_report import BenchSettings
from buildtool.bench.meter import GpuMeter
from buildtool.bench.sweep_settings import BENCH_OVERRIDES
from buildtool.errors import SmokeError
from buildtool.formats.document import Document, Json
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import environment, failure_cause, flags, kernel_needs, launch
from buildtool.server.client import ServerClient, ServerFailure, ServerRefusal, as_completion
from buildtool.server.profile import ServerProfile
from buildtool.system import gpu
from buildtool.verify.runners import server_run

_WARM_UP_TOKENS = 32
# With a unified cache, the first stream to start would empty the slots that the others have filled.
_KEEP_SLOTS = flags.FlagOverride("idle slots", add=("--no-cache-idle-slots",))

StreamPrompts = Sequence[list[int]]
"""The tokens of a prompt for each stream."""


class RequestsOverdue(Exception):
    """Requests were given up, since they took longer than the caller would wait."""


class ServerTimings(Document):
    """The `timings` that llama-server reports for one request."""

    prompt_n: int = 0
    predicted_n: int = 0
    draft_n: int = 0
    draft_n_accepted: int = 0
    prompt_per_second: float | None = None
    predicted_per_second: float | None = None


@dataclass(frozen=True)
class TimedReply:
    """The reply to one streamed request. Its moments are those of `time.perf_counter`."""

    sent_at: float
    first_token_at: float
    ended_at: float
    prompt_length: int  # in tokens
    tokens: list[int]  # empty if the server doesn't list them
    text: str
    timings: ServerTimings

    @property
    def cached_tokens(self) -> int:
        """The number of the prompt's tokens that the server did not compute again."""
        return max(0, self.prompt_length - self.timings.prompt_n)

    @property
    def seconds_to_first_token(self) -> float:
        """The seconds from sending the request until its first token arrived."""
        return self.first_token_at - self.sent_at


def wall_seconds(replies: Sequence[TimedReply]) -> float:
    """Return the seconds from the start of the first request to the end of the last reply."""
    return max(reply.ended_at for reply in replies) - min(reply.sent_at for reply in replies)


def decode_rate(replies: Sequence[TimedReply]) -> float | None:
    """Return the tokens a second that concurrent requests generated together, from the first token on.

    For a single request that is the server's own figure. None means that no time passed.
    """
    if len(replies) == 1 and replies[0].timings.predicted_per_second:
        return replies[0].timings.predicted_per_second
    seconds = max(reply.ended_at for reply in replies) - min(reply.first_token_at for reply in replies)
    later_tokens = sum(reply.timings.predicted_n - 1 for reply in replies)
    return later_tokens / seconds if seconds else None


def sampling_temperature(profile: ServerProfile, settings: BenchSettings) -> float:
    """Return the temperature that a profile is sampled at: its own, unless it has none or is overruled."""
    try:
        profile_temperature = float(profile.flags.value("--temp") or settings.temperature)
    except ValueError:
        # The server will refuse this value, and say so.
        return settings.temperature
    return settings.temperature if settings.force_temperature else profile_temperature


@dataclass(frozen=True)
class TimedServer:
    """A running server, to which requests are sent in concurrent streams and timed."""

    client: ServerClient
    pid: int
    gpu_meter: GpuMeter
    profile: ServerProfile
    settings: BenchSettings
    slot_count: int
    drafts_only_with_cache: bool = False  # servers before 2026 don't draft while the prompt cache is off
    endpoint: str = "/completion"

    def encode_for_streams(self, prompt: BenchPrompt, max_tokens: int | None) -> StreamPrompts:
        """Return each stream's tokens. They differ from the start, so that no stream profits from another."""
        stream_count = self.settings.streams
        stream_prompts = []
        if stream_count > 1:
            prefixes = [f"Request {number}. " for number in range(1, stream_count + 1)]
        else:
            prefixes = [""]
        for prefix in prefixes:
            prefixed = replace(prompt, text=prefix + prompt.text)
            stream_prompts.append(
                bench_prompts.encode_prompt(self.client, prefixed, max_tokens, chat=self.settings.chat)
            )
        return stream_prompts

    def evict_from_cache(self, stream_prompts: StreamPrompts) -> None:
        """Make sure that `send` computes these prompts from their first token."""
        if not self.drafts_only_with_cache:
            return
        # The cache has to stay on, so each slot gets a token with which none of the prompts starts.
        first_tokens = {tokens[0] for tokens in stream_prompts}
        other_token = min(set(range(len(first_tokens) + 1)) - first_tokens)
        body = {"n_predict": 1, "cache_prompt": False}
        self._send_concurrently([[other_token]] * len(stream_prompts), body, pin_slots=True)

    def send(
        self,
        stream_prompts: StreamPrompts,
        *,
        new_tokens: int,
        seed: int,
        reuse_cache: bool = False,
        pin_slots: bool = False,
        max_seconds: float | None = None,
    ) -> list[TimedReply]:
        """Send the prompts at once, and return their replies. Raises `RequestsOverdue` after `max_seconds`.

        With `pin_slots`, each stream goes to its own slot. `reuse_cache` implies that, and has each slot keep
        what it can of its last prompt.
        """
        use_cache = reuse_cache or self.drafts_only_with_cache
        body: Json = {"n_predict": new_tokens, "cache_prompt": use_cache}
        if self.settings.force_temperature or not self.profile.flags.settings_of("--temp"):
            body["temperature"] = self.settings.temperature
        if not self.profile.flags.settings_of("--seed"):
            body["seed"] = seed
        return self._send_concurrently(
            stream_prompts, body, pin_slots=pin_slots or use_cache, max_seconds=max_seconds
        )

    def _send_concurrently(
        self, stream_prompts: StreamPrompts, body: Json, *, pin_slots: bool, max_seconds: float | None = None
    ) -> list[TimedReply]:
        pool = futures.ThreadPoolExecutor(len(stream_prompts))
        try:
            requests = []
            for stream_index, tokens in enumerate(stream_prompts):
                slot = {"id_slot": stream_index % self.slot_count} if pin_slots else {}
                requests.append(pool.submit(_time_request, self.client, self.endpoint, tokens, body | slot))
            finished, unfinished = futures.wait(requests, max_seconds, futures.FIRST_EXCEPTION)
            if unfinished and not any(request.exception() for request in finished):
                raise RequestsOverdue
            return [request.result() for request in requests if request in finished]
        finally:
            # After a signal or a failure, the other requests end when the server is stopped.
            pool.shutdown(wait=False)


def _time_request(client: ServerClient, endpoint: str, prompt: list[int], body: Json) -> TimedReply:
    """Send one streamed request, and note when its first and its last event arrive."""
    sent_at = time.perf_counter()
    first_token_at = None
    tokens: list[int] = []
    pieces = []
    request = {"prompt": prompt, "ignore_eos": True, "return_tokens": True} | body
    for event in map(as_completion, client.stream(endpoint, request)):
        now = time.perf_counter()
        if first_token_at is None and (event.get("tokens") or event.get("content") or event.get("stop")):
            first_token_at = now
        tokens += event.get("tokens") or ()
        pieces.append(event.get("content", ""))
        if event.get("stop") and first_token_at:
            timings = ServerTimings(**event.get("timings", {}))
            if timings.predicted_n:
                return TimedReply(sent_at, first_token_at, now, len(prompt), tokens, "".join(pieces), timings)
    raise ServerRefusal("ended a stream with no token or no timings")


@contextmanager
def start(arm: Arm, settings: BenchSettings, log: Path) -> Iterator[TimedServer]:
    """Yield an arm's server, warmed up. If it fails, here or in the block, `SmokeError` says why."""
    profile = arm.profile
    binary = arm.build.binary
    if arm.broken:
        raise SmokeError(arm.broken, "Check that model.", id="swept-model-unusable")
    kernel_needs.require_kernels(binary, profile, {})
    server_flags = _flags_for_measuring(arm, settings)
    args = [*profile.model_args(), *server_flags.args]
    # A binary from elsewhere has no known arch, and may have CUDA linked into it with no library to show that.
    may_use_cuda = arm.build.cuda or arm.build.arch is None
    try:
        with (
            meter.watch_gpus(profile, cuda=may_use_cuda) as gpu_meter,
            launch.start_server(binary, args, server_flags.env, None, log, settings.timeout) as launched,
        ):
            server_run.check_libraries(environment.read_loaded_libraries(launched.pid), arm.build, log)
            slot_count = launched.client.slot_count()
            server = TimedServer(launched.client, launched.pid, gpu_meter, profile, settings, slot_count)
            server = _warm_up(server)
            if arm.build.cuda:
                _require_gpu_in_use(gpu_meter, log)
            yield server
    except ServerFailure as failure:
        raise failure_cause.make_smoke_error(failure, log, profile) from failure


def _flags_for_measuring(arm: Arm, settings: BenchSettings) -> ServerFlags:
    """Return the profile's flags with the benchmark's overrides, spelled as the arm's binary takes them."""
    overrides = list(BENCH_OVERRIDES)
    if settings.depths and not arm.profile.flags.settings_of("--cache-idle-slots"):
        overrides.append(_KEEP_SLOTS)
    binary_flags = launch.read_known_flags(arm.build.binary)
    return flags.respell_for_binary(
        flags.apply_overrides(arm.profile.flags, overrides, binary_flags), binary_flags
    )


def _require_gpu_in_use(gpu_meter: GpuMeter, log: Path) -> None:
    """Raise `SmokeError` if a CUDA build's server surely takes no VRAM."""
    can_tell = gpu_meter.sees_memory or not gpu.list_cards()
    if can_tell and not gpu_meter.peak_vram_mib():
        raise SmokeError(
            "No GPU used: this CUDA build ran on the CPU.",
            "`buildtool smoke` says why.",
            id="no-gpu-used",
            log=log,
        )


def _warm_up(server: TimedServer) -> TimedServer:
    """Send a first request, and return the server with the endpoint and the cache setting under which it drafts."""
    stream_prompts = server.encode_for_streams(BenchPrompt("warm-up", bench_prompts.WARM_UP_PROMPT), None)
    new_tokens = min(server.settings.tokens, _WARM_UP_TOKENS)
    replies = server.send(stream_prompts, new_tokens=new_tokens, seed=0)

    # A server that lists no tokens counts its drafts only in the OpenAI API.
    speculates = server.profile.must_draft or server.profile.speculation
    if speculates and not any(reply.tokens or reply.timings.draft_n for reply in replies):
        server = replace(server, endpoint="/v1/completions")
        replies = server.send(stream_prompts, new_tokens=new_tokens, seed=0)
    if any(reply.timings.draft_n for reply in replies) or not server.profile.must_draft:
        return server

    # Nothing was drafted with the prompt cache off, so the draft is warmed up with the cache on.
    server.send(stream_prompts, new_tokens=new_tokens, seed=0, reuse_cache=True)
    return replace(server, drafts_only_with_cache=True)
