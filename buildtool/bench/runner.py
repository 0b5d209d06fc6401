"""Performing one run of a benchmark: a new server for an arm, and a sample for each depth, prompt and state."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from buildtool.bench import kernel_times, meter, sweep_settings, timed_server
from buildtool.bench.arms import Arm
from buildtool.bench.bench_prompts import WARM_UP_PROMPT, BenchPrompt
from buildtool.bench.bench_report import (
    BenchSample,
    BenchSettings,
    KernelPhase,
    KernelSample,
    MissedDepth,
    WidthSample,
)
from buildtool.bench.context_depth import DepthPromptMaker, FillTimes
from buildtool.bench.timed_server import ServerTimings, StreamPrompts, TimedReply, TimedServer
from buildtool.coverage import launches
from buildtool.errors import MachineError, SmokeError
from buildtool.formats.document import Document
from buildtool.privacy import redaction
from buildtool.server import flags, launch
from buildtool.state import store
from buildtool.verify.cases import basic_requests

_EXACT_METRICS_LIMIT = 10**6  # /metrics prints six digits, so a larger counter is rounded
_BATCHES_PER_WIDTH = 9
_WARM_UP_BATCHES = 3  # the first batches of a new shape build and capture its graph
# For a checkpoint, the server splits the last tokens off a batch.
_WHOLE_BATCHES = (flags.FlagOverride("checkpoints", ("--ctx-checkpoints",), ("--ctx-checkpoints", "0")),)


class ArmFailure(Document):
    """Why an arm could not be measured."""

    reason: str
    hint: str
    log: str | None

    @classmethod
    def from_error(cls, error: SmokeError) -> "ArmFailure":
        """Return an error's message, hint and log, with no secret in them."""
        log = str(error.log) if error.log else None
        return cls(reason=redaction.redact(error.message), hint=redaction.redact(error.hint), log=log)


class BenchRunOutcome(Document):
    """What one run measured, and what went wrong in it."""

    samples: tuple[BenchSample, ...] = ()
    widths: tuple[WidthSample, ...] = ()
    kernels: tuple[KernelSample, ...] = ()
    missed: tuple[MissedDepth, ...] = ()
    warnings: tuple[str, ...] = ()
    failure: ArmFailure | None = None  # of the arm as a whole


@dataclass(frozen=True)
class BenchRun:
    """One start of an arm's server in a round. With neither depths nor widths, the prompts are sent as they are."""

    arm: Arm
    round: int
    depths: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()
    times_kernels: bool = False  # tracing slows a server, so such a run measures nothing else


def perform_run(run: BenchRun, prompts: Sequence[BenchPrompt], settings: BenchSettings) -> BenchRunOutcome:
    """Start the arm's server, measure it, and stop it. A failure of the server is part of the outcome."""
    if run.widths:
        return _time_batch_widths(run, settings)
    if run.times_kernels:
        return _time_kernels(run, prompts[0], settings)
    return _time_prompts(run, prompts, settings)


def _time_prompts(run: BenchRun, prompts: Sequence[BenchPrompt], settings: BenchSettings) -> BenchRunOutcome:
    """Take a run's samples. A server that fails after it has loaded loses only the depths that were left."""
    name = run.arm.name
    samples: list[BenchSample] = []
    missed: list[MissedDepth] = []
    warnings = []
    has_loaded = False
    try:
        with timed_server.start(
            run.arm, settings, store.create_log(f"bench-{run.arm.profile.name}")
        ) as server:
            has_loaded = True
            if server.slot_count < settings.streams:
                warnings.append(
                    f"{name} has slots for {server.slot_count} of {settings.streams} streams, so some wait."
                )
            other_load = meter.OtherCpuLoad(server.pid)
            if run.depths:
                missed = _find_depths_beyond_context(server, run)
                # The depths are in rising order, so those that are too deep come last.
                reachable_depths = run.depths[: len(run.depths) - len(missed)]
                for samples_of_depth in _sample_depths(server, run, reachable_depths, prompts):
                    samples += samples_of_depth
            else:
                for prompt in prompts:
                    stream_prompts = server.encode_for_streams(prompt, settings.prompt_tokens)
                    samples += _sample_each_state(server, run, prompt.name, stream_prompts, None)
            if other_load.was_busy():
                warnings.append("The CPU was busy with other work.")
            warnings += server.gpu_meter.busy_warnings
    except SmokeError as error:
        failure = ArmFailure.from_error(error)
        if not (has_loaded and run.depths):
            return BenchRunOutcome(failure=failure)
        settled_depths = {sample.depth for sample in samples} | {miss.depth for miss in missed}
        for depth in run.depths:
            if depth not in settled_depths:
                missed.append(MissedDepth(arm=name, depth=depth, reason=failure.reason))
    warnings += _warn_of_doubtful_samples(run.arm, samples, settings)
    return BenchRunOutcome(samples=tuple(samples), missed=tuple(missed), warnings=tuple(warnings))


def _find_depths_beyond_context(server: TimedServer, run: BenchRun) -> list[MissedDepth]:
    """Return the run's depths that leave a slot no room for the tokens to generate."""
    context_size = server.client.context_size()
    new_tokens = server.settings.tokens
    reason = (
        f"A slot's context of {context_size:,} tokens can't hold that depth and {new_tokens:,} more tokens."
    )
    too_deep = [depth for depth in run.depths if depth + new_tokens > context_size]
    return [MissedDepth(arm=run.arm.name, depth=depth, reason=reason) for depth in too_deep]


def _sample_depths(
    server: TimedServer, run: BenchRun, depths: Sequence[int], prompts: Sequence[BenchPrompt]
) -> Iterator[list[BenchSample]]:
    """Yield the samples of each depth.

    The prefix that a depth's prompts share is computed once, on top of the previous depth's prefix. It is sent
    as a request of its own, because a recurrent state can go back only to where a request ended.
    """
    settings = server.settings
    fill_times = FillTimes()
    prompt_makers = [
        DepthPromptMaker(server.client, seed, chat=settings.chat) for seed in range(settings.streams)
    ]
    for depth in depths:
        stream_prompts_by_name = {}
        for prompt in prompts:
            stream_prompts_by_name[prompt.name] = [
                maker.make_prompt(prompt.text, depth, settings.prompt_tokens) for maker in prompt_makers
            ]
        filler_only = [maker.make_prompt("", depth, 0) for maker in prompt_makers]
        prompts_of_each_stream = zip(filler_only, *stream_prompts_by_name.values(), strict=True)
        prefix_length = min(map(_common_prefix_length, prompts_of_each_stream))

        prefix_times = None
        if 2 * prefix_length >= depth and server.slot_count >= settings.streams:
            fill_times = _fill_context(server, [tokens[:prefix_length] for tokens in filler_only], fill_times)
            prefix_times = fill_times

        samples = []
        for prompt_name, stream_prompts in stream_prompts_by_name.items():
            samples += _sample_each_state(server, run, prompt_name, stream_prompts, prefix_times)
        yield samples


def _common_prefix_length(token_lists: Sequence[list[int]]) -> int:
    for position, tokens_at_position in enumerate(zip(*token_lists, strict=True)):
        if len(set(tokens_at_position)) > 1:
            return position
    return len(token_lists[0])


def _fill_context(server: TimedServer, prefixes: StreamPrompts, earlier_times: FillTimes) -> FillTimes:
    """Have each stream's slot compute its prefix, and return the fill times with that stretch added."""
    is_first_fill = earlier_times == FillTimes()
    if is_first_fill:
        server.evict_from_cache(prefixes)
    replies = server.send(prefixes, new_tokens=1, seed=0, reuse_cache=not is_first_fill, pin_slots=True)
    timings = replies[0].timings
    if len(replies) == 1 and timings.prompt_per_second:
        seconds = timings.prompt_n / timings.prompt_per_second
    else:
        seconds = timed_server.wall_seconds(replies)
    return earlier_times.with_request(_mean_cached_tokens(replies), len(prefixes[0]), seconds)


def _mean_cached_tokens(replies: Sequence[TimedReply]) -> int:
    return sum(reply.cached_tokens for reply in replies) // len(replies)


def _sample_each_state(
    server: TimedServer,
    run: BenchRun,
    prompt_name: str,
    stream_prompts: StreamPrompts,
    prefix_times: FillTimes | None,
) -> list[BenchSample]:
    """Send a prompt once for each state, and return the samples. With `prefix_times`, its prefix is cached already."""
    samples = []
    for state in server.settings.states:
        if not prefix_times:
            server.evict_from_cache(stream_prompts)
        metrics_before = server.client.read_metrics()
        replies = server.send(
            stream_prompts, new_tokens=server.settings.tokens, seed=run.round, reuse_cache=bool(prefix_times)
        )
        metrics_growth = {
            counter: value - metrics_before.get(counter, 0)
            for counter, value in server.client.read_metrics().items()
            if value < _EXACT_METRICS_LIMIT
        }
        sample = _make_sample(run, prompt_name, state, replies, metrics_growth, server.gpu_meter)
        if prefix_times:
            sample = _add_fill_time(sample, replies, prefix_times)
        samples.append(sample)
    return samples


def _make_sample(
    run: BenchRun,
    prompt_name: str,
    state: str,
    replies: Sequence[TimedReply],
    metrics_growth: dict[str, float],
    gpu_meter: meter.GpuMeter,
) -> BenchSample:
    """Return the figures of concurrent requests, during which the counters of /metrics grew by `metrics_growth`."""
    start = min(reply.sent_at for reply in replies)
    end = max(reply.ended_at for reply in replies)
    generated = sum(reply.timings.predicted_n for reply in replies)
    drafted = sum(reply.timings.draft_n for reply in replies)
    accepted = sum(reply.timings.draft_n_accepted for reply in replies)
    draft_steps = metrics_growth.get("spec_decode_num_drafts_total")
    totals_by_counter = {
        "prompt_tokens_total": sum(reply.timings.prompt_n for reply in replies),
        "tokens_predicted_total": generated,
        "spec_decode_num_draft_tokens_total": drafted,
        "spec_decode_num_accepted_tokens_total": accepted,
    }
    # A slot's own clock also runs while it waits for the others, so concurrent streams have no engine rate.
    engine_timings = replies[0].timings if len(replies) == 1 else ServerTimings()
    return BenchSample(
        arm=run.arm.name,
        round=run.round,
        prompt=prompt_name,
        state=state,
        depth=max(reply.prompt_length for reply in replies),
        prompt_tokens=sum(reply.prompt_length for reply in replies),
        cached_tokens=sum(reply.cached_tokens for reply in replies),
        tokens=generated,
        drafted=drafted,
        accepted=accepted,
        seconds=end - start,
        engine_tps=engine_timings.predicted_per_second,
        decode_tps=timed_server.decode_rate(replies),
        end_to_end_tps=generated / (end - start),
        ttft_ms=1000 * sum(reply.seconds_to_first_token for reply in replies) / len(replies),
        prefill_tps=engine_timings.prompt_per_second,
        last_prefill_tps=None,
        acceptance=accepted / drafted if drafted else None,
        mean_accepted_length=1 + accepted / draft_steps if draft_steps else None,
        output_hash=_hash_output(replies),
        metrics_agree=_do_metrics_agree(totals_by_counter, metrics_growth),
        **asdict(gpu_meter.usage_between(start, end)),
    )


def _hash_output(replies: Sequence[TimedReply]) -> str:
    return store.digest_json([(reply.tokens, reply.text) for reply in replies])[:16]


def _do_metrics_agree(totals_by_counter: dict[str, int], metrics_growth: dict[str, float]) -> bool | None:
    """Return whether the counters of /metrics grew by the requests' totals, or None if none can be compared."""
    comparable = [counter for counter in totals_by_counter if counter in metrics_growth]
    if not comparable:
        return None
    return all(abs(metrics_growth[counter] - totals_by_counter[counter]) < 0.5 for counter in comparable)


def _add_fill_time(
    sample: BenchSample, replies: Sequence[TimedReply], prefix_times: FillTimes
) -> BenchSample:
    """Count in the time that the cached tokens took, so that the figures are those of the whole prompt."""
    fill_seconds = prefix_times.seconds_until(_mean_cached_tokens(replies))
    return sample.replace(
        seconds=sample.seconds + fill_seconds,
        end_to_end_tps=sample.tokens / (sample.seconds + fill_seconds),
        ttft_ms=sample.ttft_ms + 1000 * fill_seconds,
        prefill_tps=prefix_times.rate * len(replies),
        last_prefill_tps=prefix_times.last_rate * len(replies),
    )


def _warn_of_doubtful_samples(arm: Arm, samples: Sequence[BenchSample], settings: BenchSettings) -> list[str]:
    """Return a warning for each sign that the samples don't measure what was asked for."""
    doubts = []
    if any(sample.metrics_agree is False for sample in samples):
        doubts.append("the sums of its requests don't match /metrics")
    if any(sample.metrics_agree is None for sample in samples):
        doubts.append("some requests could not be checked against /metrics")
    if arm.profile.must_draft and samples and not any(sample.drafted for sample in samples):
        doubts.append("it drafted no token")
    if any(sample.tokens < settings.tokens * settings.streams for sample in samples):
        doubts.append("it generated fewer tokens than were asked for; its context may be too small")
    if any(sample.last_prefill_tps and 3 * sample.cached_tokens < sample.prompt_tokens for sample in samples):
        doubts.append("it could not keep a filled context, and computed it again")
    return [f"{arm.name}: {doubt}." for doubt in doubts]


def _time_batch_widths(run: BenchRun, settings: BenchSettings) -> BenchRunOutcome:
    """Time the target model alone on batches of each width, in an empty context."""
    name = run.arm.name
    binary_flags = launch.read_known_flags(run.arm.build.binary)
    profile = sweep_settings.without_draft(run.arm.profile, binary_flags)
    profile = profile.with_flags(flags.apply_overrides(profile.flags, _WHOLE_BATCHES, binary_flags))
    micro_batch = basic_requests.micro_batch_size(profile.flags)
    possible_widths = []
    warnings = []
    for width in run.widths:
        if width <= micro_batch:
            possible_widths.append(width)
        else:
            warnings.append(f"{name}: widths above its micro-batch of {micro_batch} tokens are not timed.")

    samples = []
    try:
        log = store.create_log(f"bench-{profile.name}")
        with timed_server.start(replace(run.arm, profile=profile), settings, log) as server:
            prompt_maker = DepthPromptMaker(server.client, 0, chat=False)
            for width in possible_widths:
                if rate := _measure_batch_rate(server, prompt_maker, width):
                    samples.append(WidthSample(arm=name, round=run.round, width=width, tps=rate))
    except SmokeError as error:
        warnings.append(f"{name}: its batch widths were not all timed: {redaction.redact(error.message)}")
    return BenchRunOutcome(widths=tuple(samples), warnings=tuple(warnings))


def _measure_batch_rate(server: TimedServer, prompt_maker: DepthPromptMaker, width: int) -> float:
    """Return the median tokens a second in batches of one width, or 0 if the server reports no rate."""
    tokens = prompt_maker.make_prompt(WARM_UP_PROMPT, width + _BATCHES_PER_WIDTH + 1, 0)
    rates = []
    for offset in range(_BATCHES_PER_WIDTH):
        # Each batch has other tokens, and so other experts.
        (reply,) = server.send([tokens[offset : offset + width]], new_tokens=1, seed=0)
        rates.append(reply.timings.prompt_per_second or 0)
    return statistics.median(rates[_WARM_UP_BATCHES:])


def _time_kernels(run: BenchRun, prompt: BenchPrompt, settings: BenchSettings) -> BenchRunOutcome:
    """Record every kernel while a server reads one prompt, at the greatest depth, and then while it answers."""
    name = run.arm.name
    samples = []
    with store.scratch_folder("kernel-times") as folder:
        timer = launches.KernelTimer(folder)
        profile = run.arm.profile.with_flags(run.arm.profile.flags.with_added(env=timer.environment()))
        try:
            log = store.create_log(f"bench-{profile.name}")
            with timed_server.start(replace(run.arm, profile=profile), settings, log) as server:
                stream_prompts = _encode_at_greatest_depth(server, prompt)
                # The second request only adds a token to the first, so that no recurrent state has to go back.
                prefixes = [tokens[:-1] or tokens for tokens in stream_prompts]
                server.evict_from_cache(prefixes)
                with timer.record() as kernel_launches:
                    replies = server.send(prefixes, new_tokens=1, seed=run.round, pin_slots=True)
                samples.append(_make_kernel_sample(run, "prefill", replies, kernel_launches))
                with timer.record() as kernel_launches:
                    replies = server.send(
                        stream_prompts, new_tokens=settings.tokens, seed=run.round, reuse_cache=True
                    )
                samples.append(_make_kernel_sample(run, "decode", replies, kernel_launches))
        except (MachineError, SmokeError) as error:
            reason = redaction.redact(f"{error.message} {error.hint}")
            return BenchRunOutcome(warnings=(f"{name}: its kernels were not timed: {reason}",))
    return BenchRunOutcome(kernels=tuple(samples))


def _make_kernel_sample(
    run: BenchRun,
    phase: KernelPhase,
    replies: Sequence[TimedReply],
    kernel_launches: Sequence[launches.KernelLaunch],
) -> KernelSample:
    return KernelSample(
        arm=run.arm.name,
        round=run.round,
        phase=phase,
        output_hash=_hash_output(replies),
        kernels=kernel_times.add_up_launches([launch for launch in kernel_launches if not launch.is_copy]),
    )


def _encode_at_greatest_depth(server: TimedServer, prompt: BenchPrompt) -> StreamPrompts:
    """Return each stream's tokens, at the greatest of the benchmark's depths that the server has room for."""
    settings = server.settings
    room = server.client.context_size() - settings.tokens
    depth = max((depth for depth in settings.depths if depth <= room), default=None)
    if depth is None:
        return server.encode_for_streams(prompt, settings.prompt_tokens)
    makers = [DepthPromptMaker(server.client, seed, chat=settings.chat) for seed in range(settings.streams)]
    return [maker.make_prompt(prompt.text, depth, settings.prompt_tokens) for maker in makers]
