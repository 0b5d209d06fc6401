"""Serving the request once with some settings, within the budget. Each result is stored as it comes."""

import time
from dataclasses import dataclass, field

from buildtool import diagnosis, events, store, text
from buildtool.bench import progress, session
from buildtool.bench.arms import Arm
from buildtool.bench.depth import Context
from buildtool.bench.progress import Progress
from buildtool.bench.prompts import Prompt
from buildtool.bench.report import Settings
from buildtool.bench.session import Overdue, Session
from buildtool.bench.tuning import estimate
from buildtool.bench.tuning.budget import Budget
from buildtool.bench.tuning.report import Candidate, Status, Trial
from buildtool.document import Document
from buildtool.errors import SmokeError
from buildtool.server import flags

_TOO_SLOW = 2  # times the best score, plus a second: a trial that takes longer is given up
_WARM_UP_DEPTH = 256  # enough to page in most of the experts that are on the CPU


class OutOfTime(Exception):
    """The budget has no room for another trial."""


class _Estimate(Document):
    mib: float | None


@dataclass(frozen=True)
class Goal:
    """The request that is to be served, and the limit on doing so."""

    settings: Settings  # for its streams, tokens and timeout, and the rounds that confirm a winner
    prompt: Prompt
    depth: int
    limit_mib: float | None


@dataclass(frozen=True)
class _Served:
    status: Status
    vram_mib: float | None = None
    score: float | None = None
    first_token_s: float | None = None
    reason: str | None = None


@dataclass
class Trials:
    goal: Goal
    stored: Progress
    budget: Budget
    done: dict[str, tuple[Arm, Trial]] = field(default_factory=dict)  # by the server's identity, in order
    _has_run: bool = False  # every start of the command gets at least one trial further

    def ranked(self) -> list[tuple[Arm, Trial]]:
        """Return the trials that served the request, fastest first."""
        return sorted(
            (each for each in self.done.values() if each[1].score), key=lambda each: each[1].score or 0
        )

    def estimate(self, arm: Arm) -> float | None:
        """Return the tree's estimate of the VRAM that an arm's buffers take."""
        if not arm.target.cuda:
            return None
        key = "estimate", progress.identity(arm)
        known = self.stored.read(key, _Estimate)
        if known is None:
            if self._has_run and not self.budget.left():
                raise OutOfTime
            found = estimate.projected(arm)
            known = _Estimate(mib=found.mib if found and found.is_vram else None)
            self.stored.write(key, known)
        return known.mib

    def describe(self, arm: Arm) -> Candidate:
        profile, given = arm.profile, flags.overridden(arm.profile.flags, flags.ACCESS)
        return Candidate(
            name=arm.name,
            target=profile.target.header.path.name,
            draft=profile.draft and profile.draft.header.path.name,
            args=given.args,
            env=given.env,
            estimate_mib=self.estimate(arm),
        )

    def first(self, arm: Arm, keep_seconds: float = 0) -> Trial:
        """Return the trial of these settings, which is run if it would leave that much of the budget."""
        identity = progress.identity(arm)
        if identity not in self.done:
            best = next((trial for _, trial in self.ranked()), None)
            patience = _TOO_SLOW * best.score + 1 if best and best.score else None
            needed = keep_seconds + (best.duration_s if best else 0)
            self.done[identity] = arm, self._trial(arm, 0, patience, needed)
        return self.done[identity][1]

    def again(self, arm: Arm, round_: int) -> Trial:
        """Return a further trial of these settings, with other filler. If it fails, they count as failed."""
        trial = self._trial(arm, round_, None, 0)
        if trial.score is None:
            self.done[progress.identity(arm)] = arm, trial
        return trial

    def _trial(self, arm: Arm, round_: int, patience: float | None, needed: float) -> Trial:
        key = "trial", progress.identity(arm), round_
        if known := self.stored.read(key, Trial):
            events.note("Carrying on from earlier trials; --fresh starts again.")
            return known
        if self._has_run and self.budget.left() <= needed:
            raise OutOfTime
        candidate, start = self.describe(arm), time.monotonic()
        log = store.new_log(f"tune-{arm.profile.name}")
        settings = self.goal.settings
        if self._has_run:
            settings = settings.replace(timeout=min(settings.timeout, self.budget.left() + 1))
        try:
            with session.start(arm, settings, log) as server:
                served = self._serve(server, round_, patience)
        except SmokeError as error:
            if self._has_run and not self.budget.left():
                raise OutOfTime from error
            is_memory = diagnosis.diagnose(log.read_text(errors="replace")).id == "gpu-memory"
            served = _Served("out-of-memory" if is_memory else "failed", reason=text.redact(error.message))
        trial = Trial(**dict(candidate), **vars(served), log=str(log), duration_s=time.monotonic() - start)
        self.stored.write(key, trial)
        self._has_run = True
        result = f"{trial.score:.2f} s" if trial.score else trial.status
        events.note(f"  {f'round {round_}, ' if round_ else ''}{trial.name}: {result}")
        return trial

    def _serve(self, server: Session, round_: int, patience: float | None) -> _Served:
        goal, settings = self.goal, self.goal.settings
        if (context := server.client.context_size()) < goal.depth + settings.tokens:
            return _Served("failed", reason=f"A slot's context of {context:,} tokens can't hold the request.")
        if server.slots < settings.streams:
            return _Served("failed", reason=f"It has slots for {server.slots} of {settings.streams} streams.")
        if goal.depth > 4 * _WARM_UP_DEPTH:
            server.send([Context(server.client, 2**32, chat=False).prompt("", _WARM_UP_DEPTH, 0)], 1, 0)
        if over := self._over_limit(server, "once it was loaded"):
            return over
        seeds = range(round_ * settings.streams, (round_ + 1) * settings.streams)
        contexts = [Context(server.client, seed, chat=settings.chat) for seed in seeds]
        encoded = [each.prompt(goal.prompt.text, goal.depth) for each in contexts]
        server.forget(encoded)
        limits = [patience, self.budget.left() + 0.01 if self._has_run else None]
        try:
            streams = server.send(
                encoded, settings.tokens, round_, patience=min(filter(None, limits), default=None)
            )
        except Overdue:
            if self._has_run and not self.budget.left():
                raise OutOfTime from None
            slow = _Served("too-slow", _peak(server), reason=f"It was given up after {patience:.1f} s.")
            return self._over_limit(server, "on the way") or slow
        if over := self._over_limit(server, "at full depth"):
            return over
        if any(each.timings.predicted_n < settings.tokens for each in streams):
            return _Served("failed", _peak(server), reason="It generated fewer tokens than were asked for.")
        first_token = max(each.first - each.start for each in streams)
        return _Served("measured", _peak(server), session.wall_seconds(streams), first_token)

    def _over_limit(self, server: Session, when: str) -> _Served | None:
        peak, limit = _peak(server), self.goal.limit_mib
        if peak and limit is not None and peak > limit:
            return _Served("over-limit", peak, reason=f"It took {peak:,.0f} MiB {when}.")
        return None


def _peak(server: Session) -> float | None:
    return server.gauge.between(0, 0).peak_vram_mib
