"""Measure the shipped patches against the unpatched pin on large hybrid models with a draft. Needs a GPU.

python benchmarks/hybrid_speed.py --work DIR [--as-card rtx3090] [--cupti /usr/local/cuda]

The arms take turns to start a server. In each turn they answer the same seeded requests, so they accept the same
drafts. The run fails if an arm's tokens differ from the reference's, or any bit of its probabilities in one more
answer at the greatest depth. A figure is the median of the server starts, with their range. The generated models
take 50 GB in the state folder.
"""

import argparse
import math
import random
import re
import shlex
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pynvml
import yaml

from buildtool.models import fixtures, ggml_types, gguf_header
from buildtool.recipe import cuda_arch
from buildtool.server import launch
from buildtool.server.client import ServerClient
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
TRACED_PROMPT_TOKENS = 4096  # for each stream
PROBED_TOKENS = 8
PROBABILITIES_PER_TOKEN = 100
TOP_KERNELS = 8
COPY_PREFIX = "copy_"  # kernel_times.c gives copies of memory a name that begins so
TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Profile:
    name: str
    target: Path
    draft: Path | None
    flags: tuple[str, ...]

    def value_of(self, flag: str, default: str) -> str:
        if flag not in self.flags:
            return default
        return self.flags[self.flags.index(flag) + 1]

    @property
    def streams(self) -> int:
        return int(self.value_of("-np", "1"))


@dataclass(frozen=True)
class Arm:
    name: str
    server: Path
    env: dict[str, str] = field(default_factory=dict)
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Timing:
    """One request. Its work is in passes through the target if it decodes, and in tokens if it prefills."""

    tokens: tuple[int, ...]  # generated, by all streams
    work: int
    ms: float


@dataclass(frozen=True)
class Trace:
    """The GPU's time for one unit of work. Time in which kernels or copies overlap counts for the earlier one."""

    kernel_ms: dict[str, float]
    launches: float
    wall_ms: float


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


class Conversations:
    """Seeded requests for each of a server's streams. One request holds them all, so their batches repeat exactly."""

    def __init__(self, client: ServerClient, streams: int, seed: str) -> None:
        self._client = client
        self._random = random.Random(seed)
        self._histories: list[list[int]] = [[] for _ in range(streams)]

    def forget(self) -> None:
        self._histories = [[] for _ in self._histories]

    def prefill(self, length: int) -> Timing:
        """Add this many tokens to each stream, timed by the clock on the wall."""
        started = time.perf_counter()
        answers = self._request(prompt_length=length, answer_length=1)
        elapsed_ms = 1e3 * (time.perf_counter() - started)
        prompt_tokens = sum(answer["timings"]["prompt_n"] for answer in answers)
        return Timing(_generated_tokens(answers), prompt_tokens, elapsed_ms)

    def decode(self, length: int) -> Timing:
        """Generate this many tokens in each stream, timed by the stream that takes longest."""
        answers = self._request(prompt_length=16, answer_length=length)
        timings = [answer["timings"] for answer in answers]
        steps = max(timing["predicted_n"] - 1 - timing.get("draft_n_accepted", 0) for timing in timings)
        return Timing(_generated_tokens(answers), steps, max(timing["predicted_ms"] for timing in timings))

    def probe(self) -> list[float]:
        """Return the likeliest tokens' log probabilities in one more answer. They depend on all that is cached.

        The logits tap would tell more, but it costs time for each token of a prompt even while it records nothing.
        """
        answers = self._request(
            prompt_length=16, answer_length=PROBED_TOKENS, n_probs=PROBABILITIES_PER_TOKEN
        )
        positions = [position for answer in answers for position in answer["completion_probabilities"]]
        log_probabilities = [token["logprob"] for position in positions for token in position["top_logprobs"]]
        if not log_probabilities:
            sys.exit("The server returned no probabilities to compare.")
        return log_probabilities

    def _request(self, prompt_length: int, answer_length: int, n_probs: int = 0) -> list[dict[str, Any]]:
        """Continue each stream, and return the server's answer for each."""
        prompts = [
            history + self._random.choices(range(300, 2000), k=prompt_length) for history in self._histories
        ]
        request = {
            "prompt": prompts,
            "n_predict": answer_length,
            "n_probs": n_probs,
            "seed": self._random.randrange(2**31),
            "ignore_eos": True,
            "return_tokens": True,
        }
        reply = self._client.call("/completion", request)
        answers = reply if isinstance(reply, list) else [reply]
        self._histories = [prompt + answer["tokens"] for prompt, answer in zip(prompts, answers, strict=True)]
        return answers


def _generated_tokens(answers: list[dict[str, Any]]) -> tuple[int, ...]:
    return tuple(token for answer in answers for token in answer["tokens"])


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


def compile_tracer(cupti: Path, work: Path) -> Path:
    """Compile kernel_times.c and return the library. Exit if the folder `cupti` has no CUPTI."""
    if not (cupti / "include/cupti.h").exists():
        sys.exit(f"{cupti} has no include/cupti.h. Name the toolkit's folder, or its extras/CUPTI.")
    library = work / "kernel_times.so"
    source = RECIPE.with_name("kernel_times.c")
    includes = [f"-I{folder}/include" for folder in (cupti, cupti.parent.parent)]
    linking = [f"-L{cupti}/lib64", f"-Wl,-rpath,{cupti}/lib64", "-lcupti", "-pthread"]
    subprocess.run(["cc", "-shared", "-fPIC", *includes, source, "-o", library, *linking], check=True)
    return library


def trace_request(request: Callable[[], Timing], folder: Path) -> Trace:
    """Run one more request with every kernel recorded."""
    (folder / "record").touch()
    time.sleep(1)
    traced = request()
    (folder / "record").unlink()
    deadline = time.monotonic() + 60
    while not (folder / "kernels").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    lines = (folder / "kernels").read_text().splitlines()
    (folder / "kernels").rename(folder / f"kernels-{time.time_ns()}")

    kernels = sorted((int(start), int(end), name) for start, end, name in map(str.split, lines))
    busy_until = kernels[-1][1] - round(traced.ms * 1e6)
    timed = [kernel for kernel in kernels if kernel[0] >= busy_until]
    nanoseconds: Counter[str] = Counter()
    for start, end, name in timed:
        nanoseconds[function_name(name)] += max(0, end - max(start, busy_until))
        busy_until = max(busy_until, end)
    per_unit = {name: total / 1e6 / traced.work for name, total in nanoseconds.most_common()}
    launches = sum(not name.startswith(COPY_PREFIX) for _, _, name in timed)
    return Trace(per_unit, launches / traced.work, traced.ms / traced.work)


def function_name(mangled: str) -> str:
    """A kernel's name without its template arguments."""
    if prefix := re.match(r"_Z(\d+)", mangled):
        return mangled[prefix.end() :][: int(prefix[1])]
    return mangled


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
    is_traced = args.tracer and turn == args.starts - 1
    if is_traced:
        env |= {"CUDA_INJECTION64_PATH": str(args.tracer), "KERNEL_TIMES": str(folder)}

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
        if is_traced:
            deepest = by_depth[max(depths)]
            deepest.decode_trace = trace_request(lambda: conversations.decode(args.tokens), folder)
            deepest.prefill_trace = trace_request(lambda: conversations.prefill(TRACED_PROMPT_TOKENS), folder)
    return ServerStart(by_depth, peak_mib, log_probabilities)


def step_bytes(profile: Profile, depth: int) -> float:
    """The least that a step moves through VRAM: the weights that it uses, the KV caches and the states."""
    target = gguf_header.read_header(profile.target)
    width = profile.streams * (1 + int(profile.value_of("--spec-draft-n-max", "0")))
    cells = profile.streams * depth
    total = _weight_bytes(target, width) + cells * _cell_bytes(target, profile.value_of("-ctk", "f16"))
    recurrent_layers = sum(tensor.name.endswith(".ssm_a") for tensor in target.tensors)
    state_bytes = (
        4 * target.architecture_value("ssm.inner_size") * target.architecture_value("ssm.state_size")
    )
    total += (
        recurrent_layers * state_bytes * (profile.streams + width)
    )  # read once, and saved after each token
    if profile.draft:
        draft = gguf_header.read_header(profile.draft)
        output = next(tensor for tensor in target.tensors if tensor.name == "output.weight")
        total += (
            _weight_bytes(draft, width)
            + _tensor_bytes(output)
            + cells * _cell_bytes(draft, profile.value_of("-ctkd", "f16"))
        )
    return float(total)


def _tensor_bytes(tensor: gguf_header.GgufTensor) -> float:
    kind = ggml_types.BY_ID[tensor.type_id]
    return math.prod(tensor.shape) / kind.block * kind.size


def _tensors_in_use(model: gguf_header.GgufHeader) -> list[gguf_header.GgufTensor]:
    """Without the tables that are only looked up in, and the MTP block."""
    unused = ["token_embd", "selector_predecessor", "selector_successor"]
    if model.architecture_number("nextn_predict_layers"):
        unused.append(f"blk.{model.architecture_value('block_count') - 1}.")
    return [tensor for tensor in model.tensors if not tensor.name.startswith(tuple(unused))]


def _weight_bytes(model: gguf_header.GgufHeader, width: int) -> float:
    total = 0.0
    for tensor in _tensors_in_use(model):
        share = 1.0
        if "_exps." in tensor.name:  # the experts that `width` tokens choose, if they choose at random
            share = (
                1
                - (
                    1
                    - model.architecture_value("expert_used_count") / model.architecture_value("expert_count")
                )
                ** width
            )
        total += share * _tensor_bytes(tensor)
    return total


def _cell_bytes(model: gguf_header.GgufHeader, cache_type: str) -> float:
    kind = ggml_types.BY_NAME[cache_type.upper()]
    projections = ("attn_k.weight", "attn_v.weight")
    values = sum(tensor.shape[1] for tensor in _tensors_in_use(model) if tensor.name.endswith(projections))
    return values / kind.block * kind.size


def bytes_per_ms() -> float:
    """The first card's nominal memory bandwidth."""
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    megahertz = pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
    return float(2 * megahertz * 1e3 * pynvml.nvmlDeviceGetMemoryBusWidth(card) / 8)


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
        floor_ms = step_bytes(profile, depth) / bytes_per_ms()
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


def compare_arms(profile: Profile, arms: list[Arm], depths: Sequence[int], args: argparse.Namespace) -> None:
    starts: dict[str, list[ServerStart]] = {arm.name: [] for arm in arms}
    reference_starts = starts[arms[0].name]
    for turn in range(args.starts):
        first = turn % len(arms)  # the arms rotate, so that none always follows the same other
        for arm in arms[first:] + arms[:first]:
            starts[arm.name].append(start_server(profile, arm, depths, turn, args))
        for arm in arms:
            if difference := starts[arm.name][turn].describe_difference(reference_starts[turn]):
                sys.exit(f"{profile.name}: {arm.name} gave {difference} than the reference.")
    for arm in arms:
        report(profile, arm, starts[arm.name], reference_starts)


def load_profile(name: str, recipe_path: Path, *, with_draft: bool) -> Profile:
    recipe = yaml.safe_load(recipe_path.read_text())
    keys = recipe["profiles"][name]

    def model(role: str) -> Path:
        return fixtures.obtain_fixture(fixtures.parse_fixture(recipe["models"][keys[role]]["fixture"]))

    flags = shlex.split(keys["args"])
    if with_draft:
        return Profile(name, model("target"), model("draft"), tuple(flags))
    return Profile(
        f"{name} without a draft", model("target"), None, tuple(flags[: flags.index("--spec-type")])
    )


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
    parser.add_argument("--no-draft", action="store_true")
    parser.add_argument("--load-mode", action="append", default=[], help="another arm of the reference")
    parser.add_argument("--starts", type=int, default=3, help="server starts of each arm")
    parser.add_argument("--rounds", type=int, default=3, help="answers at each depth in a server start")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument(
        "--cupti", type=absolute, help="the folder with CUPTI's include and lib64, to trace kernels"
    )
    builds = parser.add_mutually_exclusive_group()
    builds.add_argument("--as-card", choices=cuda_arch.IMITATED_CARDS, help="take this card's code paths")
    builds.add_argument("--servers", type=absolute, nargs=2, help="reference and patched, in place of builds")
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    args.tracer = compile_tracer(args.cupti, args.work) if args.cupti else None
    pynvml.nvmlInit()
    arms = choose_arms(args)
    for name in args.profile or DEPTHS:
        profile = load_profile(name, args.recipe, with_draft=not args.no_draft)
        compare_arms(profile, arms, args.depth or DEPTHS[name], args)


if __name__ == "__main__":
    main()
