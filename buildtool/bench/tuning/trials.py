"""Running the trials of `tune` within its budget, and saving each result as it comes.

A trial serves the request once with one combination of settings.
"""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from buildtool import events
from buildtool.bench import run_store, timed_server
from buildtool.bench.arms import Arm
from buildtool.bench.bench_prompts import BenchPrompt
from buildtool.bench.bench_report import BenchSettings
from buildtool.bench.context_depth import DepthPromptMaker
from buildtool.bench.run_store import SavedRuns
from buildtool.bench.timed_server import RequestsOverdue, StreamPrompts, TimedServer
from buildtool.bench.tuning import estimate
from buildtool.bench.tuning.budget import TuningBudget
from buildtool.bench.tuning.tuning_report import TrialStatus, TuningCandidate, TuningTrial
from buildtool.errors import SmokeError
from buildtool.formats.document import Document
from buildtool.privacy import redaction
from buildtool.server import flags
from buildtool.state import store
from buildtool.system import diagnosis

_TOO_SLOW_FACTOR = 2  # a trial is given up after this many times the best score, plus a second
_WARM_UP_DEPTH = 256  # enough tokens to page in most of the experts that are on the CPU
_WARM_UP_SEED = 2**32  # no measured prompt has this seed's filler


class BudgetSpent(Exception):
    """The budget has no room for another trial."""


class _SavedEstimate(Document):
    """An arm's estimated memory as it is saved, which is None if its server gave no estimate."""

    mib: float | None


@dataclass(frozen=True)
class TuningGoal:
    """The request that is to be served, and the VRAM that serving it may take."""

    settings: BenchSettings  # for its streams, tokens and timeout, and the rounds that confirm a winner
    prompt: BenchPrompt
    depth: int
    limit_mib: float | None


@dataclass(frozen=True)
class _TrialMeasurement:
    """How serving the request went. The fields are named as in a `TuningTrial`."""

    status: TrialStatus
    vram_mib: float | None = None
    score: float | None = None
    first_token_s: float | None = None
    reason: str | None = None
    decode_tps: float | None = None


class TriedArm(NamedTuple):
    """An arm with the trial that stands for it."""

    arm: Arm
    trial: TuningTrial


@dataclass
class TrialRunner:
    """The trials of one `tune` command. A method that has to start a server may raise `BudgetSpent`."""

    goal: TuningGoal
    saved_runs: SavedRuns
    budget: TuningBudget
    done: dict[str, TriedArm] = field(default_factory=dict)  # by the arm's digest, in the order of trying
    _at_other_depths: dict[tuple[str, int], TuningTrial] = field(default_factory=dict)  # by digest and depth
    _keys_run_now: set[object] = field(default_factory=set)  # those of the trials that this command has run

    @property
    def _has_run_trial(self) -> bool:
        """Whether the budget counts. It doesn't at first, so that every start of the command gets one trial further."""
        return bool(self._keys_run_now)

    def fastest_first(self) -> list[TriedArm]:
        """Return the arms that served the request, with their trials, fastest first."""
        served = [tried for tried in self.done.values() if tried.trial.score]
        return sorted(served, key=lambda tried: tried.trial.score or 0)

    def list_trials(self) -> list[TuningTrial]:
        """Return each arm's trial at the goal's depth, and then the trials at other depths."""
        return [*(tried.trial for tried in self.done.values()), *self._at_other_depths.values()]

    def estimate_vram_mib(self, arm: Arm) -> float | None:
        """Return llama.cpp's estimate of the MiB of VRAM that an arm's buffers take, or None if it gives none."""
        return self.estimate_memory_mib(arm) if arm.build.cuda else None

    def estimate_memory_mib(self, arm: Arm) -> float | None:
        """Return that estimate for a CUDA build, and the estimate of the host's memory for any other."""
        key = "estimate", run_store.digest_arm(arm)
        saved_estimate = self.saved_runs.read(key, _SavedEstimate)
        if saved_estimate is None:
            if self._is_out_of_time():
                raise BudgetSpent
            memory = estimate.estimate_memory(arm)
            mib = memory.mib if memory and memory.is_vram == arm.build.cuda else None
            saved_estimate = _SavedEstimate(mib=mib)
            self.saved_runs.write(key, saved_estimate)
        return saved_estimate.mib

    def describe_arm(self, arm: Arm) -> TuningCandidate:
        """Return an arm's models, flags and estimated VRAM, as the report lists them."""
        profile = arm.profile
        server_flags = flags.apply_overrides(profile.flags, flags.ACCESS_OVERRIDES)
        return TuningCandidate(
            name=arm.name,
            target=profile.target.header.path.name,
            draft=profile.draft.header.path.name if profile.draft else None,
            args=server_flags.args,
            env=server_flags.env,
            estimate_mib=self.estimate_vram_mib(arm),
        )

    def try_arm(self, arm: Arm, reserved_seconds: float = 0) -> TuningTrial:
        """Return an arm's trial. If it has none yet, one is run, provided that `reserved_seconds` would remain."""
        digest = run_store.digest_arm(arm)
        if digest not in self.done:
            max_seconds = None
            needed_seconds = reserved_seconds
            best = next((tried.trial for tried in self.fastest_first()), None)
            if best and best.score:
                max_seconds = _TOO_SLOW_FACTOR * best.score + 1
                needed_seconds += best.duration_s
            trial = self._load_or_run(
                arm, 0, self.goal.depth, max_seconds=max_seconds, needed_seconds=needed_seconds
            )
            self.done[digest] = TriedArm(arm, trial)
        return self.done[digest].trial

    def try_at_depth(self, arm: Arm, depth: int) -> TuningTrial:
        """Return an arm's trial with a prompt of another length. It is not given up for being slow."""
        key = run_store.digest_arm(arm), depth
        if key not in self._at_other_depths:
            self._at_other_depths[key] = self._load_or_run(arm, 0, depth, max_seconds=None, needed_seconds=0)
        return self._at_other_depths[key]

    def repeat_trial(self, arm: Arm, round_number: int) -> TuningTrial:
        """Return a further trial of an arm, with other filler text. If it fails, the arm counts as failed."""
        trial = self._load_or_run(arm, round_number, self.goal.depth, max_seconds=None, needed_seconds=0)
        if trial.score is None:
            self.done[run_store.digest_arm(arm)] = TriedArm(arm, trial)
        return trial

    def _is_out_of_time(self) -> bool:
        return self._has_run_trial and not self.budget.seconds_left()

    def _load_or_run(
        self, arm: Arm, round_number: int, depth: int, *, max_seconds: float | None, needed_seconds: float
    ) -> TuningTrial:
        """Return the saved trial of a round. If there is none, run it, provided that `needed_seconds` are left."""
        key: tuple[object, ...] = "trial", run_store.digest_arm(arm), round_number
        if depth != self.goal.depth:
            key += (depth,)
        saved_trial = self.saved_runs.read(key, TuningTrial)
        if saved_trial:
            if key not in self._keys_run_now:
                events.note("Carrying on from earlier trials; --fresh starts again.")
            return saved_trial
        if self._has_run_trial and self.budget.seconds_left() <= needed_seconds:
            raise BudgetSpent

        candidate = self.describe_arm(arm)
        start = time.monotonic()
        log = store.create_log(f"tune-{arm.profile.name}")
        measurement = self._start_and_measure(arm, round_number, depth, max_seconds, log)
        trial = TuningTrial(
            **dict(candidate),
            **vars(measurement),
            depth=depth,
            log=str(log),
            duration_s=time.monotonic() - start,
        )
        self.saved_runs.write(key, trial)
        self._keys_run_now.add(key)

        round_label = f"round {round_number}, " if round_number else ""
        result = f"{trial.score:.2f} s" if trial.score else trial.status
        events.detail(f"  {round_label}{trial.name}: {result}")
        return trial

    def _start_and_measure(
        self, arm: Arm, round_number: int, depth: int, max_seconds: float | None, log: Path
    ) -> _TrialMeasurement:
        """Start an arm's server and serve the request. A failure of the server is part of the result."""
        settings = self.goal.settings
        if self._has_run_trial:
            settings = settings.replace(timeout=min(settings.timeout, self.budget.seconds_left() + 1))
        try:
            with timed_server.start(arm, settings, log) as server:
                return self._measure(server, round_number, depth, max_seconds)
        except SmokeError as error:
            if self._is_out_of_time():
                raise BudgetSpent from error
            is_out_of_memory = diagnosis.diagnose(log.read_text(errors="replace")).id == "gpu-memory"
            status: TrialStatus = "out-of-memory" if is_out_of_memory else "failed"
            return _TrialMeasurement(status, reason=redaction.redact(error.message))

    def _measure(
        self, server: TimedServer, round_number: int, depth: int, max_seconds: float | None
    ) -> _TrialMeasurement:
        """Serve the request on a running server, and give it up after `max_seconds`."""
        settings = self.goal.settings
        if reason := self._why_request_cannot_fit(server, depth):
            return _TrialMeasurement("failed", reason=reason)
        if depth > 4 * _WARM_UP_DEPTH:
            filler = DepthPromptMaker(server.client, _WARM_UP_SEED, chat=False).make_prompt(
                "", _WARM_UP_DEPTH, 0
            )
            server.send([filler], new_tokens=1, seed=0)
        if over_limit := self._check_vram_limit(server, "once it was loaded"):
            return over_limit

        stream_prompts = self._make_prompts(server, round_number, depth)
        server.evict_from_cache(stream_prompts)
        time_limits = [max_seconds] if max_seconds else []
        if self._has_run_trial:
            time_limits.append(self.budget.seconds_left() + 0.01)
        try:
            replies = server.send(
                stream_prompts,
                new_tokens=settings.tokens,
                seed=round_number,
                max_seconds=min(time_limits, default=None),
            )
        except RequestsOverdue:
            if self._is_out_of_time():
                raise BudgetSpent from None
            reason = f"It was given up after {max_seconds:.1f} s."
            too_slow = _TrialMeasurement("too-slow", server.gpu_meter.peak_vram_mib(), reason=reason)
            if over_limit := self._check_vram_limit(server, "on the way"):
                return over_limit
            return too_slow

        if over_limit := self._check_vram_limit(server, "at full depth"):
            return over_limit
        peak_mib = server.gpu_meter.peak_vram_mib()
        if any(reply.timings.predicted_n < settings.tokens for reply in replies):
            return _TrialMeasurement(
                "failed", peak_mib, reason="It generated fewer tokens than were asked for."
            )
        return _TrialMeasurement(
            "measured",
            peak_mib,
            score=timed_server.wall_seconds(replies),
            first_token_s=max(reply.seconds_to_first_token for reply in replies),
            decode_tps=timed_server.decode_rate(replies),
        )

    def _why_request_cannot_fit(self, server: TimedServer, depth: int) -> str | None:
        """Return the reason if the server has too little context or too few slots for the request."""
        settings = self.goal.settings
        context_size = server.client.context_size()
        if context_size < depth + settings.tokens:
            return f"A slot's context of {context_size:,} tokens can't hold the request."
        if server.slot_count < settings.streams:
            return f"It has slots for {server.slot_count} of {settings.streams} streams."
        return None

    def _make_prompts(self, server: TimedServer, round_number: int, depth: int) -> StreamPrompts:
        """Return each stream's prompt. Every stream of every round has filler text of its own."""
        settings = self.goal.settings
        seeds = range(round_number * settings.streams, (round_number + 1) * settings.streams)
        prompt_makers = [DepthPromptMaker(server.client, seed, chat=settings.chat) for seed in seeds]
        return [maker.make_prompt(self.goal.prompt.text, depth) for maker in prompt_makers]

    def _check_vram_limit(self, server: TimedServer, when: str) -> _TrialMeasurement | None:
        """Return an `over-limit` result if the server has taken more VRAM than the goal allows, or else None."""
        peak_mib = server.gpu_meter.peak_vram_mib()
        limit_mib = self.goal.limit_mib
        if peak_mib and limit_mib is not None and peak_mib > limit_mib:
            return _TrialMeasurement("over-limit", peak_mib, reason=f"It took {peak_mib:,.0f} MiB {when}.")
        return None
