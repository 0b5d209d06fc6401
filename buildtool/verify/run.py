"""One run: a fresh server, a workload, and what must hold of any run for it to count."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool import diagnosis, events, gpu, store
from buildtool.builder import cuda
from buildtool.coverage import launches
from buildtool.errors import SmokeError
from buildtool.models import fit
from buildtool.server import environment, flags, launch, layout, loadfailure, needs
from buildtool.server.client import ServerFailure
from buildtool.server.environment import Loaded
from buildtool.server.profile import Profile
from buildtool.server.tap import Capture
from buildtool.server.target import Target
from buildtool.verify.case import Case
from buildtool.verify.session import Checkpoint, Exchange, Played, Session, carry_on

# OpenMP's threads otherwise spin for milliseconds at each barrier, and crawl if anything else wants a core.
_BRIEF_SPINNING = {"GOMP_SPINCOUNT": "500"}


@dataclass(frozen=True)
class Run:
    exchanges: tuple[Exchange, ...]
    capture: Capture
    loaded: Loaded
    log: Path | None = None  # None for a run from the store
    gpu_mib: float = 0  # of model weights
    graph_replays: int | None = None  # None for a CPU build
    played: tuple[Played, ...] = ()  # the scenarios, if this run recorded them
    launched: frozenset[str] = frozenset()  # the symbols of CUDA kernels, if they were listed
    unreadable: str | None = None  # why the tap can't have seen every row

    @property
    def drafted(self) -> int:
        return sum(exchange.reply.drafted for exchange in self.exchanges)

    @property
    def accepted(self) -> int:
        return sum(exchange.reply.accepted for exchange in self.exchanges)

    @property
    def generated(self) -> int:
        return sum(exchange.reply.generated for exchange in self.exchanges)

    @property
    def depth(self) -> int:
        """The length of the longest prompt."""
        return max((exchange.reply.prompt_tokens for exchange in self.exchanges), default=0)

    def head(self, count: int) -> "Run":
        """Return the run with only its first exchanges."""
        return replace(self, exchanges=self.exchanges[:count])

    def only(self, scenario: str) -> "Run":
        """Return the run with only one scenario's exchanges."""
        return replace(
            self, exchanges=tuple(each for each in self.exchanges if each.request.name == scenario)
        )

    def read_log(self) -> str:
        """What the server logged, without the first line, which is our own."""
        if self.log is None:
            return ""
        return self.log.read_text(errors="replace").partition("\n")[2]


def run(
    target: Target,
    case: Case,
    capture: Capture,
    timeout: float,
    *,
    advance: events.Advance = lambda done, total: None,
    list_kernels: bool = False,
    checkpoint: Checkpoint = carry_on,
) -> Run:
    """Run a case once on a fresh server.

    Raises `SmokeError` unless the server generated, drafted and used the GPU as it should. If it failed
    on a request, the error's data names that `request`.
    """
    checkpoint()
    profile, knows = case.profile, launch.known_flags(target.binary)
    given = flags.spelled(flags.overridden(profile.flags.under(case.variant), case.overrides, knows), knows)
    reading = layout.of(target)
    capture = replace(capture, layout=reading.layout, watched=case.watched)
    args, env = [*profile.model_args(), *given.args], given.env
    listing = capture.path.with_suffix(".kernels")
    tracer = launches.environment(listing) if list_kernels else {}
    needs.require(target.binary, profile, case.variant)
    log = store.new_log(f"server-{profile.name}-{capture.path.name}")
    session = None
    try:
        with launch.serve(
            target.binary, args, _BRIEF_SPINNING | env | tracer, capture, log, timeout
        ) as server:
            session = Session(profile, server.client, capture, advance, checkpoint)
            if (
                server.client.frees_slots_late()
            ):  # or timing would choose the next request's slot, and so its bits
                session.settle = server.settle
            case.workload.play(session)
            loaded = environment.loaded(server.pid)
    except ServerFailure as failure:
        error = loadfailure.as_error(failure, log, profile)
        if session and session.current and not case.is_basic:
            message, data = (
                f"In the scenario '{session.current}', {error.message}",
                {"request": session.current},
            )
            error = SmokeError(message, error.hint, log=log, data=error.data | data)
        raise error from failure
    text = log.read_text(errors="replace")
    replays = capture.graph_replays() if target.cuda else None
    exchanges, played = tuple(session.exchanges), tuple(session.played)
    found = Run(exchanges, capture, loaded, log, gpu_mib(text), replays, played, unreadable=reading.obstacle)
    check_libraries(loaded, target, log)
    if not profile.cpu_only:
        _check_gpu(found, target, text)
    _check_tokens(found)
    if case.is_basic:  # a scenario need not draft, or replay a graph
        _check_graphs(found, target, env, text)
        _check_drafting(found, profile, text)
    if tracer:
        return replace(found, launched=launches.read(listing))
    return found


def gpu_mib(log: str) -> float:
    """Return the size of the weights that a log puts on GPUs, in either of the loaders' wordings."""
    buffer = r"\b(?:CUDA\d+\w*|Meta\(.*\)) model buffer|load_tensors: +CUDA(?:\d+|_Split) buffer"
    return sum(map(float, re.findall(rf"(?:{buffer}) size = +([\d.]+) MiB", log)))


def check_libraries(loaded: Loaded, target: Target, log: Path) -> None:
    """Raise `SmokeError` if a running server has loaded a file that is not the target's."""
    known = target.files or loaded.files
    changed = [name for name, sha256 in loaded.files.items() if known.get(name) != sha256]
    if wrong := [str(path) for path in loaded.foreign] or changed:
        raise SmokeError(
            f"{target.binary} loaded libraries that are not its own: {', '.join(wrong)}.",
            "Keep its libraries beside it and give it the run path $ORIGIN, as `buildtool build` does.",
            log=log,
        )


def _check_gpu(run: Run, target: Target, log: str) -> None:
    has_backend = any(name.startswith("libggml-cuda") for name in run.loaded.files)
    if not (target.cuda or has_backend or run.loaded.cuda):  # some trees have the back end in libggml
        return
    if not run.gpu_mib:
        reason = re.search(r"failed to initialize CUDA: (.*)", log)
        raise SmokeError(
            f"No GPU used: this CUDA build ran on the CPU{f' ({reason[1].strip()})' if reason else ''}.",
            diagnosis.diagnose(reason[0] if reason else "").fix
            or f"Check CUDA_VISIBLE_DEVICES, the driver, and -ngl and --device. Cards present: {gpu.describe()}.",
            log=run.log,
        )


def _cards_in_use(log: str) -> list[gpu.Card]:
    """The cards that the loader names, which CUDA_VISIBLE_DEVICES and --device have chosen; else all."""
    said = "\n".join(re.findall(r"(?:using device|- device \d+:) CUDA\d+ \((.*)", log))
    named = [card for card in gpu.cards() if re.search(rf"(?m)^{re.escape(card.name)}\b", said)]
    return named or list(gpu.cards())


def _check_graphs(run: Run, target: Target, env: Mapping[str, str], log: str) -> None:
    if not (target.graphs and run.gpu_mib) or "GGML_CUDA_DISABLE_GRAPHS" in env:
        return
    oldest = target.graphs_from or cuda.SM_WITH_GRAPHS_IN_EVERY_TREE
    if all(card.sm >= oldest for card in _cards_in_use(log)) and not run.graph_replays:
        raise SmokeError(
            "No CUDA graph was replayed, though the build asks for graphs.",
            "If this model can't use them, set build.cuda_graphs to false, "
            "or GGML_CUDA_DISABLE_GRAPHS in the profile's env.",
            log=run.log,
        )


def _check_tokens(run: Run) -> None:
    for exchange in run.exchanges:
        if not (exchange.reply.generated or exchange.request.call):
            raise SmokeError(
                f"No token was generated for the {exchange.request.name} request.",
                "Check the profile's flags; the context may be too small.",
                log=run.log,
                data={"request": exchange.request.name},
            )


def _check_drafting(run: Run, profile: Profile, log: str) -> None:
    if not profile.must_draft or run.drafted:
        return
    if run.unreadable and any(exchange.reply.unlisted for exchange in run.exchanges):
        return  # neither its answers nor its rows can tell
    said = re.search(
        r"^.*(?:vocab.* (?:must match|not compatible)|failed to initialize spec).*", log, re.MULTILINE
    )
    if said:
        cause, hint = f"the server said: {said[0].strip()}", "Use a draft that was made for this target."
    elif profile.draft and not profile.speculation:
        cause = "a draft model does nothing without --spec-type"
        hint = f"Add --spec-type {fit.usual_kind(profile.draft.header)} to the server's flags."
    else:
        cause, hint = "the server ran without speculation", "Check --spec-type and the draft's limits."
    raise SmokeError(f"No token drafted: {cause}.", hint, log=run.log)
