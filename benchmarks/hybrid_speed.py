"""Measure the shipped patches against the unpatched pin on large hybrid models with a draft. Needs a GPU.

python benchmarks/hybrid_speed.py --work DIR [--as-card rtx3090] [--trace]

The arms take turns to start a server. In each turn they answer the same seeded requests, so they accept the same
drafts. The run fails if an arm's tokens differ from the reference's, or any bit of its probabilities in one more
answer at the greatest depth. A figure is the median of the server starts, with their range. The generated models
take 50 GB in the state folder.
"""

import argparse
import shlex
import statistics
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pynvml
from kernel_trace import Trace, trace_request
from seeded_conversations import Conversations, Timing
from step_floor import estimate_floor_ms

from buildtool.coverage import launches
from buildtool.models import fixtures
from buildtool.recipe import cuda_arch, loading
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import launch
from buildtool.server.server_build import SERVER_PROGRAM
from buildtool.targets.project_loading import open_project

RECIPE = Path(__file__).with_suffix(".yaml")
DEPTHS = {
    "qwen": (512, 100_000),
    "ornith": (512, 100_000),
    "bonsai": (512, 30_000),
    "two-streams": (100_000,),
}
LONGEST_FRESH_PROMPT = 4096  # a longer one is prefilled once, and each round continues it
TRACED_PROMPT_TOKENS = 4096  # for each stream, if its context has the room
TOP_KERNELS = 8
TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Profile:
    name: str
    target: Path
    draft: Path | None
    flags: tuple[str, ...]

    @property
    def streams(self) -> int:
        return ServerFlags.parse(self.flags).number("--parallel") or 1


@dataclass(frozen=True)
class Arm:
    name: str
    server: Path
    env: dict[str, str] = field(default_factory=dict)
    flags: tuple[str, ...] = ()


@dataclass
class Measurements:
    """What one server start gave at one depth."""

    prefills: list[Timing] = field(default_factory=list)
    decodes: list[Timing] = field(default_factory=list)
    prefill_trace: Trace | None = None
    decode_trace: Trace | None = None

    @property
    def prefill_rate(self) -> float:
        return statistics.median(1e3 * prefill.work / prefill.ms for prefill in self.prefills)

    @property
    def decode_rate(self) -> float:
        return statistics.median(1e3 * len(decode.tokens) / decode.ms for decode in self.decodes)

    @property
    def step_ms(self) -> float:
        return statistics.median(decode.ms / decode.work for decode in self.decodes)

    @property
    def outputs(self) -> list[tuple[tuple[int, ...], int]]:
        return [(timing.tokens, timing.work) for timing in self.prefills + self.decodes]


@dataclass(frozen=True)
class ServerStart:
    by_depth: dict[int, Measurements]
    peak_mib: int
    log_probabilities: list[float]

    def describe_difference(self, reference: "ServerStart") -> str | None:
        """Return what this start computed otherwise than the reference's, if anything."""
        for depth, measurements in self.by_depth.items():
            if measurements.outputs != reference.by_depth[depth].outputs:
                return f"other tokens at depth {depth:,}"
        return None if self.log_probabilities == reference.log_probabilities else "other probabilities"


@contextmanager
def vram_readings() -> Iterator[list[int]]:
    """The bytes in use on the first card, read 20 times a second while the block runs."""
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    done = threading.Event()
    readings = [pynvml.nvmlDeviceGetMemoryInfo(card).used]

    def watch() -> None:
        while not done.wait(0.05):
            readings.append(pynvml.nvmlDeviceGetMemoryInfo(card).used)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield readings
    finally:
        done.set()


def measure_depth(conversations: Conversations, depth: int, args: argparse.Namespace) -> Measurements:
    measurements = Measurements()
    for round_number in range(args.rounds):
        if round_number == 0 or depth <= LONGEST_FRESH_PROMPT:
            conversations.forget()
            measurements.prefills.append(conversations.prefill(depth))
        measurements.decodes.append(conversations.decode(args.tokens))
    return measurements


def start_server(
    profile: Profile, arm: Arm, depths: Sequence[int], turn: int, args: argparse.Namespace
) -> ServerStart:
    folder = args.work / f"{profile.name}-{arm.name}".replace(" ", "-")
    folder.mkdir(exist_ok=True)
    flags = ["-m", str(profile.target), *profile.flags, *arm.flags, "--fit", "off", "--cache-ram", "0"]
    if profile.draft:
        flags += ["-md", str(profile.draft)]
    env = dict(arm.env)
    timer = None
    if args.trace and turn == args.starts - 1:
        timer = launches.KernelTimer(Path(tempfile.mkdtemp(prefix="trace-", dir=folder)))
        env |= timer.environment()

    with (
        vram_readings() as readings,
        launch.start_server(arm.server, flags, env, None, folder / "server.log", TIMEOUT_SECONDS) as server,
    ):
        # The first requests load the kernels.
        warm_up = Conversations(server.client, profile.streams, "warm-up")
        warm_up.prefill(600)
        warm_up.decode(64)
        by_depth = {}
        for depth in sorted(depths):
            conversations = Conversations(server.client, profile.streams, f"{depth} {turn}")
            by_depth[depth] = measure_depth(conversations, depth, args)
        peak_mib = (max(readings) - readings[0]) // 2**20
        log_probabilities = conversations.probe()

        # Tracing takes VRAM and slows the server, so it comes last, at the greatest depth.
        if timer:
            deepest = by_depth[max(depths)]
            deepest.decode_trace = trace_request(lambda: conversations.decode(args.tokens), timer)
            prompt_length = min(TRACED_PROMPT_TOKENS, conversations.longest_next_prompt())
            deepest.prefill_trace = trace_request(lambda: conversations.prefill(prompt_length), timer)
    return ServerStart(by_depth, peak_mib, log_probabilities)


def median_and_range(values: Sequence[float], style: str) -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def describe_rates(rates: Sequence[float], reference_rates: Sequence[float]) -> str:
    """The speed-up of each server start is over the reference's start of the same turn."""
    speed_ups = [rate / reference for rate, reference in zip(rates, reference_rates, strict=True)]
    return f"{median_and_range(rates, ',.0f')} tok/s, x{median_and_range(speed_ups, '.2f')}"


def describe_kernels(trace: Trace, scale: int) -> str:
    largest = list(trace.kernel_ms.items())[:TOP_KERNELS]
    total = scale * sum(trace.kernel_ms.values())
    return f"kernels and copies {total:.2f} ms: " + ", ".join(
        f"{name} {scale * ms:.2f}" for name, ms in largest
    )


def report(
    profile: Profile, arm: Arm, starts: list[ServerStart], reference_starts: list[ServerStart]
) -> None:
    peaks = [start.peak_mib for start in starts]
    print(f"{profile.name}, {arm.name}: peak VRAM {median_and_range(peaks, ',.0f')} MiB")
    for depth in starts[0].by_depth:
        measured = [start.by_depth[depth] for start in starts]
        reference = [start.by_depth[depth] for start in reference_starts]
        prefill = describe_rates(
            [run.prefill_rate for run in measured], [run.prefill_rate for run in reference]
        )
        decode = describe_rates([run.decode_rate for run in measured], [run.decode_rate for run in reference])
        step_ms = statistics.median(run.step_ms for run in measured)
        floor_ms = estimate_floor_ms(profile.target, profile.draft, profile.flags, depth)
        print(f"  depth {depth:,}: prefill {prefill}")
        print(f"  depth {depth:,}: decode {decode}; step {step_ms:.2f} ms, floor {floor_ms:.2f} ms")
        if trace := measured[-1].decode_trace:
            idle = 1 - sum(trace.kernel_ms.values()) / step_ms
            print(
                f"    a step: GPU idle {idle:.0%}, {trace.launches:.0f} launches, {describe_kernels(trace, 1)}"
            )
        if trace := measured[-1].prefill_trace:
            idle = 1 - sum(trace.kernel_ms.values()) / trace.wall_ms
            print(
                f"    1,000 more tokens of a prompt: {1000 * trace.wall_ms:.0f} ms as traced, GPU idle {idle:.0%}, "
                f"{describe_kernels(trace, 1000)}"
            )
    sys.stdout.flush()


def report_progress(profile: Profile, arm: Arm, turn: int, start: ServerStart) -> None:
    for depth, measurements in start.by_depth.items():
        print(
            f"{profile.name}, {arm.name}, start {turn + 1}, depth {depth:,}: "
            f"prefill {measurements.prefill_rate:,.0f} tok/s, decode {measurements.decode_rate:,.1f} tok/s",
            file=sys.stderr,
        )


def compare_arms(profile: Profile, arms: list[Arm], depths: Sequence[int], args: argparse.Namespace) -> None:
    starts: dict[str, list[ServerStart]] = {arm.name: [] for arm in arms}
    reference_starts = starts[arms[0].name]
    for turn in range(args.starts):
        first = turn % len(arms)  # the arms rotate, so that none always follows the same other
        for arm in arms[first:] + arms[:first]:
            start = start_server(profile, arm, depths, turn, args)
            report_progress(profile, arm, turn, start)
            starts[arm.name].append(start)
        for arm in arms:
            if difference := starts[arm.name][turn].describe_difference(reference_starts[turn]):
                sys.exit(f"{profile.name}: {arm.name} gave {difference} than the reference.")
    for arm in arms:
        report(profile, arm, starts[arm.name], reference_starts)


def load_profile(name: str, recipe_path: Path, *, with_draft: bool) -> Profile:
    recipe = loading.load_recipe(recipe_path).recipe
    declared = recipe.profiles[name]

    def generate(model_name: str | None) -> Path:
        fixture_name = model_name and recipe.models[model_name].fixture
        if not fixture_name:
            sys.exit(f"The profile {name} needs a fixture as its target, and another as its draft.")
        return fixtures.obtain_fixture(fixtures.parse_fixture(fixture_name))

    target = generate(declared.target)
    flags = tuple(declared.args)
    if with_draft:
        return Profile(name, target, generate(declared.draft), flags)
    return Profile(f"{name} without a draft", target, None, flags[: flags.index("--spec-type")])


def build_servers(recipe: Path, **choices: Any) -> tuple[Path, Path]:
    """Return the unpatched server and the patched one, for this machine's card. `choices` are fields of `Project`."""
    project = open_project(str(recipe), **choices)
    (arch,) = project.arches
    return project.build(arch, 0).bin_dir / SERVER_PROGRAM, project.build(arch).bin_dir / SERVER_PROGRAM


def choose_arms(args: argparse.Namespace) -> list[Arm]:
    """The reference comes first."""
    reference, patched = args.servers or build_servers(args.recipe, as_card=args.as_card)
    arms = [Arm("reference", reference), Arm("patched", patched)]
    for mode in args.load_mode:
        arms.append(Arm(f"reference with --load-mode {mode}", reference, flags=("--load-mode", mode)))
    for variant in args.variant:
        arms.append(Arm(variant, patched, dict(word.split("=", 1) for word in variant.split())))
    return arms


def absolute(text: str) -> Path:
    return Path(text).resolve()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=absolute, required=True, help="a folder for logs and traces")
    parser.add_argument("--recipe", type=absolute, default=RECIPE, help="in place of hybrid_speed.yaml")
    parser.add_argument("--profile", action="append", choices=DEPTHS, help="only these")
    parser.add_argument("--depth", action="append", type=int, help="in place of the profile's depths")
    parser.add_argument("--variant", action="append", default=[], help="another patched arm: 'A=0 B=0'")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more server flags for every arm")
    parser.add_argument("--no-draft", action="store_true")
    parser.add_argument("--load-mode", action="append", default=[], help="another arm of the reference")
    parser.add_argument("--starts", type=int, default=3, help="server starts of each arm")
    parser.add_argument("--rounds", type=int, default=3, help="answers at each depth in a server start")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--trace", action="store_true", help="also show where the card's time goes")
    builds = parser.add_mutually_exclusive_group()
    builds.add_argument("--as-card", choices=cuda_arch.IMITATED_CARDS, help="take this card's code paths")
    builds.add_argument("--servers", type=absolute, nargs=2, help="reference and patched, in place of builds")
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    if args.trace:
        launches.require_cupti()
    pynvml.nvmlInit()
    arms = choose_arms(args)
    for name in args.profile or DEPTHS:
        profile = load_profile(name, args.recipe, with_draft=not args.no_draft)
        profile = replace(profile, flags=(*profile.flags, *args.flags))
        compare_arms(profile, arms, args.depth or DEPTHS[name], args)


if __name__ == "__main__":
    main()
