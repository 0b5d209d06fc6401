"""The types that hold what smoke tests and cases find.

The JSON of `verify` and the evidence in a manifest are made of these types, so their field names are public.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from buildtool.errors import SmokeError
from buildtool.formats.document import Document
from buildtool.server.tap import ModelRole

# The name of the case that every check begins with.
BASIC = "basic"

# The values of these two types are in order from the mildest to the gravest.
CaseVerdict = Literal["identical", "skipped", "inconclusive", "differs"]
DifferenceKind = Literal["logits only", "near-tie flip", "diverged"]

SizeUnit = Literal["tokens", "operators", "tests"]
OutcomeKind = Literal[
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
_VERDICT_OF_OUTCOME: dict[OutcomeKind, CaseVerdict | Literal["passed", "not-run"]] = {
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


class SmokeResult(Document):
    """Whether a build's server loaded a profile's models and generated tokens."""

    arch: str | None
    profile: str | None
    status: Literal["passed", "failed", "not-run"]

    # Only a result that passed has these fields.
    tokens: int | None = None
    drafted: int | None = None
    accepted: int | None = None
    gpu_model_mib: float | None = None
    graph_replays: int | None = None

    # Only a result that did not pass has these fields.
    reason: str | None = None
    hint: str | None = None
    log: Path | None = None
    # The error's id is kept in memory only, for `as_error`.
    error_id: str | None = Field(default=None, exclude=True)

    @classmethod
    def from_error(cls, arch: str | None, profile: str | None, error: SmokeError) -> Self:
        """Return the result of a profile that failed or, with no profile, of a build that was not run.

        The error's own JSON keys become extra keys of the result.
        """
        details = {"reason": error.message, "hint": error.hint, "log": error.log, **error.data}
        status: Literal["failed", "not-run"] = "failed" if profile else "not-run"
        return cls(arch=arch, profile=profile, status=status, error_id=error.id, **details)

    def as_error(self) -> SmokeError:
        """Return the error that a result which did not pass stands for."""
        error_id = self.error_id or "smoke-test-not-passed"
        return SmokeError(str(self.reason), str(self.hint), id=error_id, log=self.log, data=self.model_extra)


@dataclass(frozen=True)
class RowDifference:
    """The first row that is not the same in both runs. Each pair is (reference, candidate)."""

    request: str
    model: ModelRole
    # The number of the output token that the row predicts, counted from 0.
    step: int
    # The row's place among the `columns` rows that its batch output for the sequence.
    column: int
    columns: int
    input_tokens: tuple[int | None, int | None]

    # These fields are set only where both runs computed the same row. The first four need the row's floats,
    # which a race may not give again.
    logits_differing: int | None = None
    first_token_id: int | None = None
    max_ulps: int | None = None
    max_abs: float | None = None
    top_tokens: tuple[int, int] | None = None
    # The distance between the reference's two largest logits.
    margin: float | None = None

    # The position in the sequence. Evidence from release 0.1.0 has none.
    position: int | None = None


@dataclass(frozen=True)
class TokenDifference:
    """The first token in which two replies differ. The pair is (reference, candidate)."""

    request: str
    step: int
    tokens: tuple[int | None, int | None]
    near_tie: bool


@dataclass(frozen=True)
class AnswerDifference:
    """The first value in the API's answers that is not the same in both runs."""

    request: str
    # The path of the endpoint.
    path: str
    # Where the value is in the answer.
    place: str
    # The reference's value and the candidate's value as JSON. The second is None if the candidate has none.
    values: tuple[str, str | None]

    def __str__(self) -> str:
        reference_value, candidate_value = self.values
        return f"in an answer of {self.path}, {self.place} is {candidate_value or 'missing'}, not {reference_value}"


class Operand(Document):
    """A tensor that a node of the graph reads."""

    name: str
    kind: Literal["graph", "weight", "cache"]
    type: str
    shape: tuple[int, ...]


class GraphTensor(Document):
    """A node of the candidate's compute graph."""

    model: ModelRole
    name: str
    # This is None for an input of the graph, which the host fills.
    operator: str | None
    layer: int | None
    # The shape is in ggml's order, with the innermost dimension first.
    shape: tuple[int, ...]
    type: str
    # The buffer's name tells the device.
    buffer: str
    # The names of the inputs that come from the same graph.
    inputs: tuple[str, ...]
    # The names of the inputs that are weights or caches, whose bytes are not read.
    stored_inputs: tuple[str, ...]
    # All the inputs, in the operator's order. Release 0.1.0 recorded none.
    operands: tuple[Operand, ...] = ()
    # The type of the first operand that is a weight.
    weight_type: str | None = None


class FirstTensor(Document):
    """Where in the compute graphs a difference arises.

    With the status `hidden`, the difference goes away when every node is read, and `tensor` is the first
    that differs when fewer nodes are read, if any does. With the status `outside`, the rows differ although
    the graphs that computed them do not.
    """

    status: Literal["found", "hidden", "outside"]
    request: str | None = None
    # The number of the graph among those of the run, counted from 0.
    graph: int | None = None
    tensor: GraphTensor | None = None
    # With the status `hidden`, these are the operators since the last nodes that were seen to be equal.
    computed_with: tuple[str, ...] | None = None
    # The changed functions of the tensor's operator, and those of its changed kernels that ran.
    changed_code: tuple[str, ...] = ()


class Drift(Document):
    """How far the target's logits are from the reference's, when both builds follow the reference's replies."""

    tokens: int
    # The number of tokens in the longest prompt.
    depth: int
    # The divergence is KL(reference || candidate) in nats, at temperature 1.
    mean_kl: float
    max_kl: float
    # The number of tokens at which both builds rank the same token first.
    same_top_token: int
    # The largest error of any logit.
    max_abs: float


class RunComparison(Document):
    """How two runs of the same requests compare. The defaults are those of runs that were not compared."""

    tokens_equal: bool | None
    kind: DifferenceKind | None = Field(None, alias="class")
    rows_compared: int
    rows_differing: int | None = None
    draft_rows_compared: int = 0
    drafted_equal: bool | None = None
    text_equal: bool | None = None
    # Whether equal tokens always gave equal text.
    spelling_equal: bool | None = None
    first_row: RowDifference | None = None
    # The first differing token of each reply that has any.
    flips: tuple[TokenDifference, ...] = ()
    first_answer: AnswerDifference | None = None

    @property
    def is_equal(self) -> bool:
        """Return whether the runs were compared, and no difference of any kind was found."""
        differences = [self.kind, self.rows_differing, self.first_row, self.flips, self.first_answer]
        if any(differences):
            return False
        return all([self.tokens_equal, self.text_equal, self.drafted_equal])


class LoadedByArm(Document):
    """The sha256 of each file that the two servers had loaded, by the file's name."""

    reference: dict[str, str]
    candidate: dict[str, str]

    def own_hashes(self, arm: Literal["reference", "candidate"]) -> list[str]:
        """Return the sorted hashes of an arm's own files, without the CUDA libraries."""
        hashes_by_name: dict[str, str] = getattr(self, arm)
        return sorted(sha256 for name, sha256 in hashes_by_name.items() if not name.startswith("libcu"))


class PlannedCase(Document):
    """One case of a plan: the basic case, a scenario or a suite of tests, on one profile in one variant."""

    # The id digests everything that decides the case's requests, including the earlier cases on its server.
    id: str
    name: str
    arch: str | None
    profile: str
    variant: dict[str, str]
    size: int
    unit: SizeUnit
    why: str


class CaseOutcome(Document):
    """What became of one case of a plan. It is an entry of `cases` in the JSON."""

    name: str
    arch: str | None
    profile: str
    variant: dict[str, str]
    # The number of tokens in the longest prompt that was compared.
    depth: int
    rows_compared: int
    # Unit tests get the verdict `passed`, which says nothing about bits.
    verdict: CaseVerdict | Literal["passed", "not-run"]
    reason: str | None

    # Evidence of format 1 has none of these fields.
    id: str | None = None
    size: int | None = None
    unit: SizeUnit | None = None
    why: str | None = None
    outcome: OutcomeKind | None = None

    @classmethod
    def for_case(
        cls,
        case: PlannedCase,
        outcome: OutcomeKind,
        reason: str | None = None,
        *,
        depth: int = 0,
        rows_compared: int = 0,
    ) -> Self:
        """Return the outcome of a planned case, with the verdict that follows from the kind of outcome."""
        return cls(
            **dict(case),
            outcome=outcome,
            verdict=_VERDICT_OF_OUTCOME[outcome],
            reason=reason,
            depth=depth,
            rows_compared=rows_compared,
        )

    @property
    def is_completed(self) -> bool:
        """Return whether the case ran to its end, or was seen not to apply."""
        return self.outcome != "not run"


class PlanSummary(Document):
    """What a verdict needs to know about the plan of one build."""

    arch: str | None
    # The id of every case.
    planned: tuple[str, ...]
    # The ids of the cases that turned out to show nothing.
    not_applicable: tuple[str, ...] = ()
    quick: bool
    whole_recipe: bool
    # Each thing that is not checked, in a few words for the verdict's line.
    left_out: tuple[str, ...] = ()
    # The environment variables that the patches read, and that no profile or variant sets.
    untried_switches: tuple[str, ...] = ()
    # The number of further cases that release 0.1.0 planned, and skipped for lack of time.
    cut_by_budget: int = 0


class CaseResult(RunComparison):
    """How the candidate compares with its reference on one profile in one variant, summed over its `cases`."""

    arch: str | None
    profile: str
    variant: dict[str, str]
    verdict: CaseVerdict
    # With the verdict `differs`, the reason says why the rows can't show how large the difference is.
    reason: str | None
    # Whether the candidate agreed with itself.
    steady: bool | None
    # What `judge.accepts_result` said under the requirement of that run. The judge never reads this field.
    passed: bool = False
    # The patch that is to blame for a difference.
    culprit: str | None = None

    # These two fields explain a difference, and the judge never reads them either.
    first_tensor: FirstTensor | None = None
    # The basic case and the scenarios each have an entry if they differ.
    drift: tuple[Drift, ...] = ()

    # The CUDA kernels that each arm was compiled with.
    kernels: dict[str, Literal["all", "models"]] = Field(default_factory=dict)
    # Whether each proof's line was logged, or None where it was not due.
    proofs: dict[str, bool | None] = Field(default_factory=dict)
    loaded: LoadedByArm | None = None
    cases: tuple[CaseOutcome, ...] = ()

    # The remaining fields describe the candidate's run.
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    # The number of tokens in the last prompt, which in the basic case is the long one.
    long_prompt: int = 0
    # The symbols of the CUDA kernels that ran.
    launched: frozenset[str] = Field(frozenset(), exclude=True)
    batch_widths: tuple[int, ...] = ()
    graph_replays: int | None = None

    @property
    def variant_name(self) -> str:
        """Return the variant as `NAME=value` words, or an empty string if there is no variant."""
        return " ".join(f"{name}={value}" for name, value in self.variant.items())

    @property
    def is_race(self) -> bool:
        """Return whether the candidate differed from itself."""
        return self.verdict == "differs" and self.steady is False

    @property
    def outcome(self) -> OutcomeKind:
        """Return the verdict as a kind of outcome, which tells a race from other differences."""
        return "race" if self.is_race else self.verdict
