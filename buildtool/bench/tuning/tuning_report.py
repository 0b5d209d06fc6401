"""The result of `tune`, as its JSON holds it."""

from typing import Literal

from buildtool.bench.bench_report import BenchMachine, PairedChange
from buildtool.formats.document import Document

TUNING_VERSION = 1

TrialStatus = Literal["measured", "too-slow", "over-limit", "out-of-memory", "failed"]
TuningVerdict = Literal["faster", "larger", "fits", "unchanged", "unknown", "nothing fits"]
"""What was shown of other settings, compared with the profile. `fits` means that the profile itself does not."""


class TuningCandidate(Document):
    """One combination of models, flags and variables that `tune` considered."""

    name: str
    target: str
    draft: str | None
    args: tuple[str, ...]
    env: dict[str, str]
    estimate_mib: float | None  # llama.cpp's own estimate of VRAM, for its buffers alone


class TuningTrial(TuningCandidate):
    """The result of serving the request once with one combination of settings."""

    status: TrialStatus
    vram_mib: float | None  # at its peak
    score: float | None  # the seconds of the whole request, if it was served within the limit
    first_token_s: float | None
    reason: str | None
    log: str | None
    duration_s: float  # including the time to load the models
    depth: int | None = None  # the tokens of each prompt
    decode_tps: float | None = None  # of all streams, from the first token on

    @property
    def lacks_memory(self) -> bool:
        """Whether the settings need more VRAM than the limit allows or the card has."""
        return self.status in ("over-limit", "out-of-memory")


class TuningConfirmation(Document):
    """The fastest trial's paired rounds against the starting point."""

    trial: str
    against: str
    scores: tuple[tuple[float, float], ...]  # the seconds of `trial` and of `against`, in each round
    change: PairedChange  # in speed


class FittingContext(Document):
    """The most context that a stream can have under one combination of settings."""

    settings: str
    context: int
    trial: TuningTrial  # the request that filled it


class TuningReport(Document):
    """The whole result of one `tune` command."""

    format: int
    profile: str
    machine: BenchMachine
    vram_limit_mib: float | None
    depth: int
    streams: int
    tokens: int
    finished: bool  # False if the budget ran out first
    points: int  # how many combinations a full grid would have
    best: TuningTrial | None
    confirmation: TuningConfirmation | None
    trials: tuple[TuningTrial, ...]  # the profile itself is the first
    skipped: tuple[TuningCandidate, ...]  # not tried, because the estimate said that they would not fit
    written: str | None = None  # the name of the profile that was added
    serve_command: str | None = None  # the command that serves that profile
    verdict: TuningVerdict = "unknown"
    summary: str = ""  # the finding in one sentence
    # The rest is only for --largest-context. Contexts are those of one stream.
    context: int | None = None  # the profile's own
    trained_context: int | None = None
    largest_context: FittingContext | None = None
    contexts: tuple[FittingContext, ...] = ()  # for each combination that holds more than those before it

    @property
    def has_winner(self) -> bool:
        """Whether other settings than the profile's were shown to be better."""
        return self.verdict in ("faster", "larger", "fits")
