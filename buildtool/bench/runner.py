"""One run: a fresh server for an arm, and a sample for each depth, prompt and state."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from buildtool import store, text
from buildtool.bench import arms, meter, session
from buildtool.bench.arms import Arm
from buildtool.bench.depth import Context, FillTimes
from buildtool.bench.prompts import WARM_UP, Prompt
from buildtool.bench.report import Missed, Sample, Settings, WidthSample
from buildtool.bench.session import Prompts, Session, Streamed, Timings
from buildtool.document import Document
from buildtool.errors import SmokeError
from buildtool.server import flags, launch
from buildtool.verify import workload

STATES = ("fresh", "warm")  # the first time that a server sees a prompt, and the second
_EXACT = 10**6  # /metrics prints six digits
_WIDTH_REPEATS, _WIDTH_WARM_UPS = 9, 3  # a new shape's first batches build and capture its graph
# For a checkpoint, the server splits the last tokens off a batch.
_WHOLE_BATCHES = (flags.Override("checkpoints", ("--ctx-checkpoints",), ("--ctx-checkpoints", "0")),)


class Failure(Document):
    reason: str
    hint: str
    log: str | None

    @classmethod
    def of(cls, error: SmokeError) -> "Failure":
        log = str(error.log) if error.log else None
        return cls(reason=text.redact(error.message), hint=text.redact(error.hint), log=log)


class Outcome(Document):
    """What one run gave."""

    samples: tuple[Sample, ...] = ()
    widths: tuple[WidthSample, ...] = ()
    missed: tuple[Missed, ...] = ()
    warnings: tuple[str, ...] = ()
    failure: Failure | None = None  # of the arm as a whole


@dataclass(frozen=True)
class Run:
    arm: Arm
    round: int
    depths: tuple[int, ...] = ()  # with none, and no widths, the prompts are sent as they are
    widths: tuple[int, ...] = ()


def perform(run: Run, chosen: Sequence[Prompt], settings: Settings) -> Outcome:
    if run.widths:
        return _time_widths(run, settings)
    name, warnings = run.arm.name, []
    samples: list[Sample] = []
    missed: list[Missed] = []
    is_loaded = False
    try:
        with session.start(run.arm, settings, store.new_log(f"bench-{run.arm.profile.name}")) as server:
            is_loaded = True
            if server.slots < settings.streams:
                warnings.append(
                    f"{name} has slots for {server.slots} of {settings.streams} streams, so some wait."
                )
            others = meter.OtherLoad(server.pid)
            if run.depths:
                missed = _too_deep(server, run)
                for of_depth in _at_depths(server, run, run.depths[: len(run.depths) - len(missed)], chosen):
                    samples += of_depth
            else:
                for prompt in chosen:
                    encoded = server.encode(prompt, settings.prompt_tokens)
                    samples += _fresh_and_warm(server, run, prompt.name, encoded, None)
            if others.was_busy():
                warnings.append("The CPU was busy with other work.")
            warnings += server.gauge.busy
    except SmokeError as error:
        failure = Failure.of(error)
        if not (is_loaded and run.depths):
            return Outcome(failure=failure)
        settled = {sample.depth for sample in samples} | {each.depth for each in missed}
        missed += [Missed(arm=name, depth=n, reason=failure.reason) for n in run.depths if n not in settled]
    warnings += _doubts(run.arm, samples, settings)
    return Outcome(samples=tuple(samples), missed=tuple(missed), warnings=tuple(warnings))


def _too_deep(server: Session, run: Run) -> list[Missed]:
    context, tokens = server.client.context_size(), server.settings.tokens
    reason = f"A slot's context of {context:,} tokens can't hold that and {tokens:,} more."
    return [Missed(arm=run.arm.name, depth=n, reason=reason) for n in run.depths if n + tokens > context]


def _at_depths(
    server: Session, run: Run, depths: Sequence[int], chosen: Sequence[Prompt]
) -> Iterator[list[Sample]]:
    """Yield the samples of each depth. What its prompts share is computed once, on top of the last depth's.

    That part is sent by itself, because a recurrent state can go back only to where a request ended.
    """
    settings, times = server.settings, FillTimes()
    contexts = [Context(server.client, stream, chat=settings.chat) for stream in range(settings.streams)]
    for depth in depths:
        encoded = {
            prompt.name: [each.prompt(prompt.text, depth, settings.prompt_tokens) for each in contexts]
            for prompt in chosen
        }
        unasked = [each.prompt("", depth, 0) for each in contexts]
        shared = min(map(_shared_length, zip(unasked, *encoded.values(), strict=True)))
        filled = None
        if 2 * shared >= depth and server.slots >= settings.streams:
            filled = times = _fill(server, [tokens[:shared] for tokens in unasked], times)
        yield [
            sample
            for name, prompts in encoded.items()
            for sample in _fresh_and_warm(server, run, name, prompts, filled)
        ]


def _shared_length(prompts: Prompts) -> int:
    columns = enumerate(zip(*prompts, strict=True))
    return next((place for place, tokens in columns if len(set(tokens)) > 1), len(prompts[0]))


def _fill(server: Session, encoded: Prompts, times: FillTimes) -> FillTimes:
    is_first = times == FillTimes()
    if is_first:
        server.forget(encoded)
    streams = server.send(encoded, 1, 0, reuse=not is_first, pin=True)
    seconds, timings = session.wall_seconds(streams), streams[0].timings
    if len(streams) == 1 and timings.prompt_per_second:
        seconds = timings.prompt_n / timings.prompt_per_second
    return times.extended(_cached(streams), len(encoded[0]), seconds)


def _cached(streams: Sequence[Streamed]) -> int:
    return sum(each.cached for each in streams) // len(streams)


def _fresh_and_warm(
    server: Session, run: Run, prompt: str, encoded: Prompts, filled: FillTimes | None
) -> list[Sample]:
    samples = []
    for state in STATES:
        if not filled:
            server.forget(encoded)
        before = server.client.metrics()
        streams = server.send(encoded, server.settings.tokens, run.round, reuse=bool(filled))
        after = server.client.metrics()
        grown = {name: value - before.get(name, 0) for name, value in after.items() if value < _EXACT}
        sample = _sample(run, prompt, state, streams, grown, server.gauge)
        samples.append(_with_fill(sample, streams, filled) if filled else sample)
    return samples


def _sample(
    run: Run,
    prompt: str,
    state: str,
    streams: Sequence[Streamed],
    grown: dict[str, float],
    gauge: meter.Meter,
) -> Sample:
    """`grown` is how much each counter of /metrics grew during the requests."""
    start, end = min(each.start for each in streams), max(each.end for each in streams)
    totals = {
        "prompt_tokens_total": sum(each.timings.prompt_n for each in streams),
        "tokens_predicted_total": sum(each.timings.predicted_n for each in streams),
        "spec_decode_num_draft_tokens_total": sum(each.timings.draft_n for each in streams),
        "spec_decode_num_accepted_tokens_total": sum(each.timings.draft_n_accepted for each in streams),
    }
    _, tokens, drafted, accepted = totals.values()
    agree = [abs(grown[counter] - total) < 0.5 for counter, total in totals.items() if counter in grown]
    # A slot's own clock also runs while it waits for the others, so concurrent streams have no engine rate.
    alone = streams[0].timings if len(streams) == 1 else Timings()
    decoding = end - min(each.first for each in streams)
    steps = grown.get("spec_decode_num_drafts_total")
    return Sample(
        arm=run.arm.name,
        round=run.round,
        prompt=prompt,
        state=state,
        depth=max(each.length for each in streams),
        prompt_tokens=sum(each.length for each in streams),
        cached_tokens=sum(each.cached for each in streams),
        tokens=tokens,
        drafted=drafted,
        accepted=accepted,
        seconds=end - start,
        engine_tps=alone.predicted_per_second,
        decode_tps=alone.predicted_per_second or ((tokens - len(streams)) / decoding if decoding else None),
        end_to_end_tps=tokens / (end - start),
        ttft_ms=1000 * sum(each.first - each.start for each in streams) / len(streams),
        prefill_tps=alone.prompt_per_second,
        last_prefill_tps=None,
        acceptance=accepted / drafted if drafted else None,
        mean_accepted_length=1 + accepted / steps if steps else None,
        output_hash=store.digest([each.output for each in streams])[:16],
        metrics_agree=all(agree) if agree else None,
        **asdict(gauge.between(start, end)),
    )


def _with_fill(sample: Sample, streams: Sequence[Streamed], filled: FillTimes) -> Sample:
    """Count in the time that the cached tokens took, so that the figures are those of the whole prompt."""
    earlier = filled.until(_cached(streams))
    return sample.replace(
        seconds=sample.seconds + earlier,
        end_to_end_tps=sample.tokens / (sample.seconds + earlier),
        ttft_ms=sample.ttft_ms + 1000 * earlier,
        prefill_tps=filled.rate * len(streams),
        last_prefill_tps=filled.last_rate * len(streams),
    )


def _doubts(arm: Arm, samples: Sequence[Sample], settings: Settings) -> list[str]:
    agreement = {sample.metrics_agree for sample in samples}
    is_short = any(sample.tokens < settings.tokens * settings.streams for sample in samples)
    is_undrafted = bool(samples) and not any(sample.drafted for sample in samples)
    is_recomputed = any(
        each.last_prefill_tps and 3 * each.cached_tokens < each.prompt_tokens for each in samples
    )
    doubts = {
        "the sums of its requests don't match /metrics": False in agreement,
        "some requests could not be checked against /metrics": None in agreement,
        "it drafted no token": arm.profile.must_draft and is_undrafted,
        "it generated fewer tokens than were asked for; its context may be too small": is_short,
        "it could not keep a filled context, and computed it again": is_recomputed,
    }
    return [f"{arm.name}: {doubt}." for doubt, holds in doubts.items() if holds]


def _time_widths(run: Run, settings: Settings) -> Outcome:
    """Time the target alone on one batch of each width, in an empty context."""
    knows, name = launch.known_flags(run.arm.target.binary), run.arm.name
    profile = arms.without_draft(run.arm.profile, knows)
    profile = profile.with_flags(flags.overridden(profile.flags, _WHOLE_BATCHES, knows))
    widest = workload.micro_batch(profile.flags)
    warnings = [
        f"{name}: no batch is wider than its micro-batch, {widest}." for n in run.widths if n > widest
    ]
    samples = []
    try:
        log = store.new_log(f"bench-{profile.name}")
        with session.start(replace(run.arm, profile=profile), settings, log) as server:
            context = Context(server.client, 0, chat=False)
            for width in (each for each in run.widths if each <= widest):
                tokens = context.prompt(WARM_UP, width + _WIDTH_REPEATS + 1, 0)
                # Each batch has other tokens, and so other experts.
                replies = [server.send([tokens[n : n + width]], 1, 0)[0] for n in range(_WIDTH_REPEATS)]
                rates = [each.timings.prompt_per_second or 0 for each in replies[_WIDTH_WARM_UPS:]]
                if rate := statistics.median(rates):
                    samples.append(WidthSample(arm=name, round=run.round, width=width, tps=rate))
    except SmokeError as error:
        warnings.append(f"{name}: its batch widths were not all timed: {text.redact(error.message)}")
    return Outcome(widths=tuple(samples), warnings=tuple(warnings))
