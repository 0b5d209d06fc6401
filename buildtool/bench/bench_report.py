"""The result of a benchmark, as its JSON holds it and as the tables, charts and files read it."""

import os
from typing import Literal

from buildtool.builder import compilers
from buildtool.formats.document import Document
from buildtool.system import gpu
from buildtool.verify.reporting.summary import VerifySummary

# Format 2 added the pair kind `profile`, runs with no warm state, and keys. Format 1 is read as it is.
RESULTS_VERSION = 2
ALL_PROMPTS = "all"  # in place of a prompt's name, in a comparison over every prompt
FRESH = "fresh"  # the state of a request whose prompt the server sees for the first time
WARM = "warm"  # the state of the request that repeats it

Number = int | float
PairKind = Literal["reference", "no-draft", "sweep", "variant", "profile"]
KernelPhase = Literal["decode", "prefill"]
KERNEL_PHASES: tuple[KernelPhase, ...] = ("decode", "prefill")
KernelDifference = Literal["code", "launches", "only before", "only after"]


class BenchSettings(Document):
    """The requests that a benchmark sends to every arm, and how many rounds it runs."""

    prompts: tuple[str, ...]  # by name
    rounds: int
    tokens: int
    prompt_tokens: int | None
    streams: int
    temperature: float  # for profiles that set none
    chat: bool
    timeout: Number
    force_temperature: bool = False  # whether `temperature` also overrules a profile's own
    depths: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()
    fresh_only: bool = False
    kernel_times: bool = False

    @property
    def states(self) -> tuple[str, ...]:
        """The states in which each prompt is sent, in order."""
        return (FRESH,) if self.fresh_only else (FRESH, WARM)


class BenchSample(Document):
    """The measurements of one request, or of the concurrent requests of all streams."""

    arm: str
    round: int
    prompt: str
    state: str
    prompt_tokens: int
    tokens: int
    drafted: int
    accepted: int
    seconds: float
    engine_tps: float | None
    end_to_end_tps: float
    ttft_ms: float
    prefill_tps: float | None
    acceptance: float | None
    mean_accepted_length: float | None
    output_hash: str
    metrics_agree: bool | None
    peak_vram_mib: float | None
    power_w: float | None
    sm_clock_mhz: float | None
    depth: int | None = None  # the tokens in a stream's context when it starts to generate
    cached_tokens: int = 0  # of `prompt_tokens`, those that an earlier request computed
    decode_tps: float | None = None  # of all streams, from the first token on
    last_prefill_tps: float | None = None  # over the tokens between the previous depth and this one

    @property
    def rate(self) -> float:
        """The figure that arms are compared by. Concurrent streams have no engine rate."""
        return self.engine_tps or self.end_to_end_tps


class Spread(Document):
    """The median and the range of one figure over the rounds."""

    median: Number
    min: Number
    max: Number


class BenchRow(Document):
    """An arm's samples for one prompt and state. Each `Spread` is of the sample's figure of that name."""

    arm: str
    prompt: str
    state: str
    engine_tps: Spread | None
    end_to_end_tps: Spread
    ttft_ms: Spread
    prefill_tps: Spread | None
    prompt_tokens: Spread
    tokens: Spread
    drafted: Spread
    accepted: Spread
    acceptance: Spread | None
    mean_accepted_length: Spread | None
    peak_vram_mib: Spread | None
    power_w: Spread | None
    sm_clock_mhz: Spread | None
    output_hashes: tuple[str, ...]
    depth: int | None = None
    decode_tps: Spread | None = None
    last_prefill_tps: Spread | None = None

    @property
    def rate(self) -> Spread:
        """The figure that arms are compared by, as in `BenchSample.rate`."""
        return self.engine_tps or self.end_to_end_tps


class ArmPair(Document):
    """Two arms that are compared, by their names, and the reason for comparing them."""

    arm: str
    against: str
    kind: PairKind


class PairedChange(Document):
    """A relative change in speed between two arms, from one ratio for each round.

    `delta` is the median ratio minus 1. `low` and `high` bound the 95% interval of the ratios' geometric mean,
    also minus 1, and are None if there were too few rounds.
    """

    delta: float
    low: float | None
    high: float | None
    rounds: int
    verdict: Literal["faster", "slower", "not separated"]


class ArmComparison(PairedChange, ArmPair):
    """The change in speed between a pair of arms, for one prompt or all, in one state and at one depth."""

    prompt: str
    state: str
    same_output: bool
    depth: int | None = None  # None over prompts of several lengths
    prefill: PairedChange | None = None

    @property
    def rate_change(self) -> PairedChange:
        """The change in the arms' rate, without the labels."""
        return PairedChange(**{name: getattr(self, name) for name in PairedChange.model_fields})


class PairedDifference(Document):
    """A figure of one arm less that of another, over some pairs of measurements.

    `low` and `high` bound the 95% interval of the mean, and are None if there were too few pairs.
    """

    mean: float
    median: float
    low: float | None
    high: float | None
    pairs: int
    verdict: Literal["higher", "lower", "not separated"]


class AcceptanceRow(Document):
    """How much of an arm's draft was accepted for a fresh prompt, or the means of that over all prompts."""

    arm: str
    prompt: str
    depth: int | None  # None in a run without depths
    rate: float  # the share of the drafted tokens that were accepted
    mean_length: float | None  # the tokens for each verified draft, with the target's own
    texts: int  # how many distinct answers the figures are the mean of


class AcceptanceComparison(ArmPair):
    """The difference in acceptance between a pair of arms, for one prompt or all."""

    prompt: str
    depth: int | None
    paired_over: Literal["prompts", "rounds"]
    rate: PairedDifference
    mean_length: PairedDifference | None


class KernelUse(Document):
    """How often some kernels were launched in a request, and how long they ran."""

    launches: int
    ms: float


class KernelSample(Document):
    """The kernels of one request, by their symbols."""

    arm: str
    round: int
    phase: KernelPhase
    output_hash: str
    kernels: dict[str, KernelUse]


class KernelChange(Document):
    """The medians of one kernel, or of the sum of several, in the arms before and after."""

    name: str
    before: KernelUse
    after: KernelUse
    change: PairedChange | None  # in speed; None unless both arms launch it
    symbol: str | None = None  # None for a sum
    difference: KernelDifference | None = None


class KernelComparison(ArmPair):
    """The kernels that differ between a pair of arms in one phase. The arm `against` is the one before."""

    phase: KernelPhase
    same_output: bool  # if not, the arms did other work, and launch counts may differ for that reason
    kernels: tuple[KernelChange, ...]  # the largest change in time first
    differing: KernelChange  # their sum
    total: KernelChange  # the sum of all kernels


class MissedDepth(Document):
    """A depth that an arm did not reach."""

    arm: str
    depth: int
    reason: str


class ArmRank(Document):
    """An arm's place in a sweep, by the geometric mean over the prompts of its fresh rate."""

    place: int
    arm: str
    depth: int | None
    rate: float
    behind: PairedChange | None  # the change against the fastest arm; None for the fastest itself


class WidthSample(Document):
    """An arm's tokens a second in batches of one width, in one round."""

    arm: str
    round: int
    width: int
    tps: float


class WidthResult(Document):
    """An arm's tokens a second in batches of one width, and the change from its reference or first arm."""

    arm: str
    width: int
    tps: Spread
    against: str | None
    change: PairedChange | None


class ArmResult(Document):
    """The build, models and flags that an arm ran, and why it failed if it did."""

    name: str
    status: Literal["measured", "failed"]
    reason: str | None
    hint: str | None
    log: str | None
    binary_sha256: str
    target: str
    draft: str | None
    args: tuple[str, ...]
    env: dict[str, str]
    key: str | None = None  # of its build
    fingerprint: str | None = None
    commit: str | None = None
    patches: tuple[str, ...] = ()
    temperature: float | None = None


class BenchGroup(Document):
    """The results of all arms of one arch and profile."""

    arch: str | None
    profile: str
    arms: tuple[ArmResult, ...]
    rows: tuple[BenchRow, ...]
    comparisons: tuple[ArmComparison, ...]
    pairs: tuple[ArmPair, ...]
    warnings: tuple[str, ...]
    samples: tuple[BenchSample, ...]
    missed: tuple[MissedDepth, ...] = ()
    ranking: tuple[ArmRank, ...] = ()
    widths: tuple[WidthResult, ...] = ()
    acceptance: tuple[AcceptanceRow, ...] = ()
    acceptance_comparisons: tuple[AcceptanceComparison, ...] = ()
    kernel_times: tuple[KernelComparison, ...] = ()

    @property
    def failed_arms(self) -> list[ArmResult]:
        """The arms that could not be measured."""
        return [arm for arm in self.arms if arm.status == "failed"]


class SpeedGate(Document):
    """Whether the candidate stayed within the allowed slowdown against the reference."""

    max_slowdown: float
    status: Literal["failed", "undecided", "held", "not applied"]
    reason: str | None


class BenchMachine(Document):
    """The hardware that a benchmark ran on."""

    cpu: str
    cores: int
    cards: tuple[gpu.Card, ...]

    @classmethod
    def of_this_machine(cls) -> "BenchMachine":
        """Describe this machine, counting only the cores that this process may use."""
        cores = len(os.sched_getaffinity(0))
        return cls(cpu=compilers.describe_cpu()["name"], cores=cores, cards=gpu.list_cards())


class BenchReport(Document):
    """The whole result of one `bench` command."""

    format: int
    buildtool: str
    title: str
    date: str
    machine: BenchMachine
    settings: BenchSettings
    gate: SpeedGate | None
    parity: VerifySummary | None
    groups: tuple[BenchGroup, ...]
    time: str | None = None  # when it ended, in ISO 8601
    summary: str | None = None  # the finding in one sentence
