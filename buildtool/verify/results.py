"""What a smoke test and a case find. The JSON of `verify` and the evidence in a manifest are made of these."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from buildtool.document import Document
from buildtool.errors import SmokeError
from buildtool.server.tap import Role

CaseVerdict = Literal["identical", "skipped", "inconclusive", "differs"]
Kind = Literal["logits only", "near-tie flip", "diverged"]  # from mildest to gravest
SizeUnit = Literal["tokens", "operators", "tests"]
Outcome = Literal[
    "identical",
    "skipped",
    "passed",
    "differs",
    "race",
    "crashed",
    "inconclusive",
    "not applicable",
    "not run",
]
_VERDICTS: dict[Outcome, CaseVerdict | Literal["passed", "not-run"]] = {
    "identical": "identical",
    "skipped": "skipped",
    "passed": "passed",
    "differs": "differs",
    "race": "differs",
    "crashed": "differs",
    "inconclusive": "inconclusive",
    "not applicable": "not-run",
    "not run": "not-run",
}
BASIC = "basic"  # the name of the case that every check begins with


class SmokeResult(Document):
    arch: str | None
    profile: str | None
    status: Literal["passed", "failed", "not-run"]
    # Of one that passed:
    tokens: int | None = None
    drafted: int | None = None
    accepted: int | None = None
    gpu_model_mib: float | None = None
    graph_replays: int | None = None
    # Of any other:
    reason: str | None = None
    hint: str | None = None
    log: Path | None = None

    @classmethod
    def of_error(cls, arch: str | None, profile: str | None, error: SmokeError) -> Self:
        """The result of a profile that failed; with no profile, of a build that was not run."""
        said = {"reason": error.message, "hint": error.hint, "log": error.log, **error.data}
        return cls(arch=arch, profile=profile, status="failed" if profile else "not-run", **said)

    def error(self) -> SmokeError:
        return SmokeError(str(self.reason), str(self.hint), log=self.log, data=self.model_extra)


@dataclass(frozen=True)
class RowDifference:
    """The first row that is not the same in both runs."""

    request: str
    model: Role
    step: int  # the output token that the row predicts, from 0
    column: int
    columns: int
    input_tokens: tuple[int | None, int | None]  # pairs are (reference, candidate)
    # Where both runs computed the same row. The first four need its floats, which a race may not give again.
    logits_differing: int | None = None
    first_token_id: int | None = None
    max_ulps: int | None = None
    max_abs: float | None = None
    top_tokens: tuple[int, int] | None = None
    margin: float | None = None  # between the reference's top two
    position: int | None = None  # in the sequence; None in evidence from 0.1.0


@dataclass(frozen=True)
class TokenDifference:
    request: str
    step: int
    tokens: tuple[int | None, int | None]
    near_tie: bool


@dataclass(frozen=True)
class AnswerDifference:
    """The first value of the API's answers that is not the same in both runs."""

    request: str
    path: str  # of the endpoint
    place: str  # in the answer
    values: tuple[str, str | None]  # as JSON; None where the candidate has none

    def __str__(self) -> str:
        ours, theirs = self.values
        return f"in an answer of {self.path}, {self.place} is {theirs or 'missing'}, not {ours}"


class Operand(Document):
    """A tensor that a node of the graph reads."""

    name: str
    kind: Literal["graph", "weight", "cache"]
    type: str
    shape: tuple[int, ...]


class Tensor(Document):
    """A node of the candidate's graph."""

    model: Role
    name: str
    operator: str | None  # None for an input of the graph, which the host fills
    layer: int | None
    shape: tuple[int, ...]  # in ggml's order, the innermost dimension first
    type: str
    buffer: str  # which names the device
    inputs: tuple[str, ...]  # those from the same graph
    stored_inputs: tuple[str, ...]  # weights and caches, which are not read
    operands: tuple[Operand, ...] = ()  # all its inputs, in the operator's order; 0.1.0 recorded none
    weight_type: str | None = None  # of the first operand that is a weight


class FirstTensor(Document):
    """Where in the graphs a difference arises.

    If it is `hidden`, reading every node ends the difference, and `tensor` is the first that differs when fewer
    are read, if any does. If it is `outside`, the rows differ and the graphs that they came from do not.
    """

    status: Literal["found", "hidden", "outside"]
    request: str | None = None
    graph: int | None = None  # among those of the run, from 0
    tensor: Tensor | None = None
    computed_with: tuple[str, ...] | None = (
        None  # if hidden, the operators since the last nodes seen to be equal
    )
    changed_code: tuple[
        str, ...
    ] = ()  # the changed functions of its operator, and its changed kernels that ran


class Drift(Document):
    """How far the target's logits are from the reference's, when both arms are made to follow its replies."""

    tokens: int
    depth: int  # the longest prompt
    mean_kl: float  # KL(reference || candidate) in nats, at temperature 1
    max_kl: float
    same_top_token: int  # at how many of the tokens
    max_abs: float  # the largest error of any logit


class Comparison(Document):
    """How two runs of one workload compare. The defaults are those of runs that were not compared."""

    tokens_equal: bool | None
    kind: Kind | None = Field(None, alias="class")
    rows_compared: int
    rows_differing: int | None = None
    draft_rows_compared: int = 0
    drafted_equal: bool | None = None
    text_equal: bool | None = None
    spelling_equal: bool | None = None  # whether equal tokens always gave equal text
    first_row: RowDifference | None = None
    flips: tuple[TokenDifference, ...] = ()  # the first of each request
    first_answer: AnswerDifference | None = None

    @property
    def equal(self) -> bool:
        differs = self.kind or self.rows_differing or self.first_row or self.flips or self.first_answer
        return bool(self.tokens_equal and self.text_equal and self.drafted_equal and not differs)


class Arms(Document):
    """The sha256 of each file that the two servers had loaded, by its name."""

    reference: dict[str, str]
    candidate: dict[str, str]

    def own(self, arm: Literal["reference", "candidate"]) -> list[str]:
        """Return the hashes of an arm's own files, without the CUDA libraries."""
        loaded: dict[str, str] = getattr(self, arm)
        return sorted(sha256 for name, sha256 in loaded.items() if not name.startswith("libcu"))


class PlannedCase(Document):
    """One case of a plan: the basic case, a scenario or a suite of tests, on one profile in one variant."""

    id: str  # a digest of all that decides its requests, the cases before it on its server included
    name: str
    arch: str | None
    profile: str
    variant: dict[str, str]
    size: int
    unit: SizeUnit
    why: str


class CaseOutcome(Document):
    """What became of one case of a plan: an entry of the JSON's `cases`."""

    name: str
    arch: str | None
    profile: str
    variant: dict[str, str]
    depth: int  # the longest prompt that was compared
    rows_compared: int
    verdict: CaseVerdict | Literal["passed", "not-run"]  # unit tests pass, which says nothing of bits
    reason: str | None
    # Evidence of format 1 has none of these.
    id: str | None = None
    size: int | None = None
    unit: SizeUnit | None = None
    why: str | None = None
    outcome: Outcome | None = None

    @classmethod
    def of_case(
        cls, case: PlannedCase, outcome: Outcome, reason: str | None = None, *, depth: int = 0, rows: int = 0
    ) -> Self:
        return cls(
            **dict(case),
            outcome=outcome,
            verdict=_VERDICTS[outcome],
            reason=reason,
            depth=depth,
            rows_compared=rows,
        )

    @property
    def is_completed(self) -> bool:
        """Whether the case ran to its end, or was seen not to apply."""
        return self.outcome != "not run"


class PlanSummary(Document):
    """What a verdict needs to know of the plan of one build."""

    arch: str | None
    planned: tuple[str, ...]  # the id of every case
    not_applicable: tuple[str, ...] = ()  # the ids of those that turned out to show nothing
    quick: bool
    whole_recipe: bool
    left_out: tuple[str, ...] = ()  # each in a few words, for the verdict's line
    untried_switches: tuple[str, ...] = ()  # variables that the patches read, and no profile or variant sets
    cut_by_budget: int = 0  # cases that release 0.1.0 planned besides, and passed over for lack of time


class CaseResult(Comparison):
    """One profile in one variant, on the candidate and on its reference, summed over its `cases`."""

    arch: str | None
    profile: str
    variant: dict[str, str]
    verdict: CaseVerdict
    reason: str | None  # with `differs`, why the rows can't show how large the difference is
    steady: bool | None  # whether the candidate agreed with itself
    passed: bool = False  # what `judge.accepts` said under that run's requirement; the judge never reads it
    culprit: str | None = None
    # Explanations, which the judge never reads either:
    first_tensor: FirstTensor | None = None
    drift: tuple[Drift, ...] = ()  # of the basic case and of the scenarios, where they differ
    kernels: dict[str, Literal["all", "models"]] = Field(default_factory=dict)  # of each arm
    # Whether each proof's line was logged; None where it was not due.
    proofs: dict[str, bool | None] = Field(default_factory=dict)
    loaded: Arms | None = None
    cases: tuple[CaseOutcome, ...] = ()
    # Of the candidate's run:
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    long_prompt: int = 0
    launched: frozenset[str] = Field(frozenset(), exclude=True)  # the symbols of CUDA kernels
    batch_widths: tuple[int, ...] = ()
    graph_replays: int | None = None

    @property
    def variant_name(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.variant.items())

    @property
    def raced(self) -> bool:
        return self.verdict == "differs" and self.steady is False

    @property
    def outcome(self) -> Outcome:
        return "race" if self.raced else self.verdict
