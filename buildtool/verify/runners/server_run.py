"""Running one case on a fresh server, and checking what must hold of any run for it to count."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool import events
from buildtool.builder import cuda_compatibility
from buildtool.coverage import launches
from buildtool.errors import SmokeError
from buildtool.formats.document import Json
from buildtool.models import draft_compatibility
from buildtool.server import environment, failure_cause, flags, kernel_needs, launch, layout
from buildtool.server.client import ServerFailure
from buildtool.server.environment import LoadedLibraries
from buildtool.server.overlap import HoldFailure
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.server.tap import TapCapture
from buildtool.state import store
from buildtool.system import diagnosis, gpu
from buildtool.verify.cases.request_session import (
    Checkpoint,
    Exchange,
    PlayedScenario,
    RequestSession,
    never_stop,
)
from buildtool.verify.cases.server_case import ServerCase

# OpenMP's threads otherwise spin for milliseconds at each barrier, and crawl if anything else wants a core.
_BRIEF_SPINNING = {"GOMP_SPINCOUNT": "500"}


class FailedRequestError(SmokeError):
    """A server failed on one particular request. The requests of a scenario have the scenario's name."""

    def __init__(
        self,
        message: str,
        hint: str,
        *,
        id: str,
        request_name: str,
        log: Path | None,
        data: Json | None = None,
    ) -> None:
        json_keys = dict(data or {})
        json_keys["request"] = request_name
        super().__init__(message, hint, id=id, log=log, data=json_keys)
        self.request_name = request_name


def hold_failure_of(error: SmokeError) -> HoldFailure | None:
    """Return the failure to make requests overlap that caused an error of `run_case`, if that was its cause."""
    return error.__cause__ if isinstance(error.__cause__, HoldFailure) else None


def failed_request_name(error: SmokeError) -> str | None:
    """Return the name of the request or scenario on which a server failed, or None if the error has none."""
    if isinstance(error, FailedRequestError):
        return error.request_name
    return None


@dataclass(frozen=True)
class ServerRun:
    """What one server answered and computed between its start and its end."""

    exchanges: tuple[Exchange, ...]
    capture: TapCapture
    loaded: LoadedLibraries
    # A run from the store has no log.
    log: Path | None = None
    gpu_weights_mib: float = 0
    # This is None for a CPU build.
    graph_replays: int | None = None
    # Only the run that records scenarios has these.
    played_scenarios: tuple[PlayedScenario, ...] = ()
    # The symbols of the CUDA kernels that ran, if they were listed.
    launched: frozenset[str] = frozenset()
    # Why the tap can't have seen every row, if it can't.
    why_unreadable: str | None = None

    @property
    def drafted(self) -> int:
        """Return the number of drafted tokens in all replies."""
        return sum(exchange.reply.drafted for exchange in self.exchanges)

    @property
    def accepted(self) -> int:
        """Return the number of drafted tokens that the target accepted."""
        return sum(exchange.reply.accepted for exchange in self.exchanges)

    @property
    def generated(self) -> int:
        """Return the number of tokens in all replies."""
        return sum(exchange.reply.generated for exchange in self.exchanges)

    @property
    def depth(self) -> int:
        """Return the number of tokens in the longest prompt."""
        return max((exchange.reply.prompt_tokens for exchange in self.exchanges), default=0)

    def only_first(self, count: int) -> "ServerRun":
        """Return the run with only its first `count` exchanges."""
        return replace(self, exchanges=self.exchanges[:count])

    def only_scenario(self, name: str) -> "ServerRun":
        """Return the run with only the exchanges of one scenario."""
        exchanges = tuple(exchange for exchange in self.exchanges if exchange.request.name == name)
        return replace(self, exchanges=exchanges)

    def read_log(self) -> str:
        """Return what the server logged, without the first line, which buildtool wrote."""
        if self.log is None:
            return ""
        return self.log.read_text(errors="replace").partition("\n")[2]


def run_case(
    build: ServerBuild,
    case: ServerCase,
    capture: TapCapture,
    timeout: float,
    *,
    advance: events.ProgressCallback = lambda done, total: None,
    list_kernels: bool = False,
    checkpoint: Checkpoint = never_stop,
) -> ServerRun:
    """Run a case once on a fresh server, and return what was recorded.

    Raises `SmokeError` unless the server generated, drafted and used the GPU as it should. The error is
    a `FailedRequestError` if the server failed in a scenario, or generated nothing for a request.
    """
    checkpoint()
    profile = case.profile
    supported_flags = launch.read_known_flags(build.binary)
    case_flags = flags.apply_overrides(
        profile.flags.with_variant(case.variant), case.overrides, supported_flags
    )
    spelled_flags = flags.respell_for_binary(case_flags, supported_flags)
    batch_layout = layout.detect_batch_layout(build)
    capture = replace(capture, layout=batch_layout.layout, watched=case.watched_variables)
    args = [*profile.serving_args(), *spelled_flags.args]
    kernel_listing = capture.path.with_suffix(".kernels")
    tracer_env = launches.tracer_environment(kernel_listing) if list_kernels else {}
    env = _BRIEF_SPINNING | spelled_flags.env | tracer_env
    if profile.is_router or profile.answer_kind != "generation":
        env["BUILDTOOL_TAP_VECTORS"] = "1"
    kernel_needs.require_kernels(build.binary, profile, case.variant)

    log = store.create_log(f"server-{profile.name}-{capture.path.name}")
    session = None
    try:
        with launch.start_server(build.binary, args, env, capture, log, timeout) as server:
            session = RequestSession(profile, server.client, capture, advance, checkpoint)
            # Without the wait, timing would choose the next request's slot, and with it that request's bits.
            if server.client.frees_slots_late():
                session.after_answer = server.wait_until_idle
            case.workload.play(session)
            loaded = environment.read_loaded_libraries(server.pid)
    except ServerFailure as failure:
        raise _failure_as_error(failure, case, session, log) from failure

    log_text = log.read_text(errors="replace")
    server_run = ServerRun(
        exchanges=tuple(session.exchanges),
        capture=capture,
        loaded=loaded,
        log=log,
        gpu_weights_mib=_gpu_weights_mib(log_text),
        graph_replays=capture.count_graph_replays() if build.cuda else None,
        played_scenarios=tuple(session.played_scenarios),
        why_unreadable=batch_layout.obstacle,
    )
    check_libraries(loaded, build, log)
    if not profile.cpu_only:
        _check_gpu_was_used(server_run, build, log_text)
    _check_tokens_were_generated(server_run)
    # A scenario need not draft, or replay a graph. Nor need a router's models, or one that only embeds or reranks.
    if case.is_basic and profile.generates and not profile.is_router:
        _check_graphs_were_replayed(server_run, build, spelled_flags.env, log_text)
        _check_tokens_were_drafted(server_run, profile, log_text)
    if tracer_env:
        return replace(server_run, launched=launches.read_launched_kernels(kernel_listing))
    return server_run


def _failure_as_error(
    failure: ServerFailure, case: ServerCase, session: RequestSession | None, log: Path
) -> SmokeError:
    """Return the error for a server that failed. It names the scenario, if one was under way."""
    error = failure_cause.make_smoke_error(failure, log, case.profile)
    if session is None or not session.current_name or case.is_basic:
        return error
    return FailedRequestError(
        f"In the scenario '{session.current_name}', {error.message}",
        error.hint,
        id="server-failed-in-scenario",
        request_name=session.current_name,
        log=log,
        data=error.data,
    )


def _gpu_weights_mib(log_text: str) -> float:
    """Return how many MiB of weights a server's log says were put on GPUs. Old and new wordings are both read."""
    buffer = r"\b(?:CUDA\d+\w*|Meta\(.*\)) model buffer|load_tensors: +CUDA(?:\d+|_Split) buffer"
    sizes = re.findall(rf"(?:{buffer}) size = +([\d.]+) MiB", log_text)
    return sum(float(size) for size in sizes)


def check_libraries(loaded: LoadedLibraries, build: ServerBuild, log: Path) -> None:
    """Raise `SmokeError` if a running server has loaded a file that is not part of its build."""
    wrong_files = [str(path) for path in loaded.foreign]
    if not wrong_files and build.files:
        wrong_files = [name for name, sha256 in loaded.files.items() if build.files.get(name) != sha256]
    if wrong_files:
        raise SmokeError(
            f"{build.binary} loaded libraries that are not its own: {', '.join(wrong_files)}.",
            "Keep its libraries beside it and give it the run path $ORIGIN, as `buildtool build` does.",
            id="foreign-libraries-loaded",
            log=log,
        )


def _check_gpu_was_used(server_run: ServerRun, build: ServerBuild, log_text: str) -> None:
    """Raise `SmokeError` if a CUDA build put no weights on a GPU."""
    has_cuda_library = any(name.startswith("libggml-cuda") for name in server_run.loaded.files)
    # Some trees have the CUDA back end in libggml, so the CUDA runtime counts as a sign too.
    is_cuda_build = build.cuda or has_cuda_library or server_run.loaded.cuda
    if not is_cuda_build or server_run.gpu_weights_mib:
        return

    failure_line = ""
    reason = ""
    init_failure = re.search(r"failed to initialize CUDA: (.*)", log_text)
    if init_failure:
        failure_line = init_failure[0]
        reason = f" ({init_failure[1].strip()})"
    hint = diagnosis.diagnose(failure_line).fix
    if not hint:
        hint = f"Check CUDA_VISIBLE_DEVICES, the driver, and -ngl and --device. Cards present: {gpu.describe_cards()}."
    message = f"No GPU used: this CUDA build ran on the CPU{reason}."
    raise SmokeError(message, hint, id="no-gpu-used", log=server_run.log)


def _cards_in_use(log_text: str) -> list[gpu.Card]:
    """Return the cards that the loader names in the log, or all cards if it names none.

    The loader names those that CUDA_VISIBLE_DEVICES and --device have chosen.
    """
    device_lines = "\n".join(re.findall(r"(?:using device|- device \d+:) CUDA\d+ \((.*)", log_text))
    named_cards = [
        card for card in gpu.list_cards() if re.search(rf"(?m)^{re.escape(card.name)}\b", device_lines)
    ]
    if named_cards:
        return named_cards
    return list(gpu.list_cards())


def _check_graphs_were_replayed(
    server_run: ServerRun, build: ServerBuild, env: Mapping[str, str], log_text: str
) -> None:
    """Raise `SmokeError` if the build and the cards support CUDA graphs, and yet none was replayed."""
    if not build.graphs or not server_run.gpu_weights_mib or "GGML_CUDA_DISABLE_GRAPHS" in env:
        return
    oldest_sm = build.graphs_from or cuda_compatibility.SM_WITH_GRAPHS_IN_EVERY_TREE
    cards_support_graphs = all(card.sm >= oldest_sm for card in _cards_in_use(log_text))
    if cards_support_graphs and not server_run.graph_replays:
        raise SmokeError(
            "No CUDA graph was replayed, though the build asks for graphs.",
            "If this model can't use them, set build.cuda_graphs to false, "
            "or GGML_CUDA_DISABLE_GRAPHS in the profile's env.",
            id="no-cuda-graph-replayed",
            log=server_run.log,
        )


def _check_tokens_were_generated(server_run: ServerRun) -> None:
    """Raise `FailedRequestError` for the first completion request whose reply has no token."""
    for exchange in server_run.exchanges:
        if not (exchange.reply.generated or exchange.request.call or exchange.reply.was_abandoned):
            raise FailedRequestError(
                f"No token was generated for the {exchange.request.name} request.",
                "Check the profile's flags; the context may be too small.",
                id="no-token-generated",
                request_name=exchange.request.name,
                log=server_run.log,
            )


def _check_tokens_were_drafted(server_run: ServerRun, profile: ServerProfile, log_text: str) -> None:
    """Raise `SmokeError` if a profile that must speculate drafted no token."""
    if not profile.must_draft or server_run.drafted:
        return
    # Neither the answers nor the rows of such a server can tell whether it drafted.
    if server_run.why_unreadable and any(exchange.reply.unlisted for exchange in server_run.exchanges):
        return

    complaint = re.search(
        r"^.*(?:vocab.* (?:must match|not compatible)|failed to initialize spec).*", log_text, re.MULTILINE
    )
    if complaint:
        cause = f"the server said: {complaint[0].strip()}"
        hint = "Use a draft that was made for this target."
    elif profile.draft and not profile.speculation:
        cause = "a draft model does nothing without --spec-type"
        hint = f"Add --spec-type {draft_compatibility.usual_spec_type(profile.draft.header)} to the server's flags."
    else:
        cause = "the server ran without speculation"
        hint = "Check --spec-type and the draft's limits."
    raise SmokeError(f"No token drafted: {cause}.", hint, id="no-token-drafted", log=server_run.log)
