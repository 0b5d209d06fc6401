"""What `tune` searches and what it claims. The server is a model of one, whose flags decide its time and VRAM."""

import itertools
from pathlib import Path

import pytest
from support import run

from buildtool.bench import bench_prompts, meter, paired_speed, sweep_parsing
from buildtool.bench.arms import Arm
from buildtool.bench.run_store import SavedRuns
from buildtool.bench.tuning import (
    estimate,
    findings,
    largest_context,
    profile_settings,
    search_space,
    trials,
    tuner,
)
from buildtool.bench.tuning.budget import TuningBudget
from buildtool.errors import UsageError
from buildtool.models import model_store
from buildtool.recipe.schema import Bench
from buildtool.server import flags, launch
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.system import gpu

HELP = "-c N\n-np N\n-b N\n-ub N\n-ngl N\n--fit MODE\n--kv-unified\n-ctk TYPE\n"
MORE_HELP = "--n-cpu-moe N\n--load-mode MODE\n--spec-draft-n-ubatch N\n"
BUILD = ServerBuild(Path("llama-server"), cuda=True)


def make_profile(args, *, target="dense", draft=None, env=None):
    target_file, draft_file = (
        name and model_store.obtain_named_model(f"fixture:{name}") for name in (target, draft)
    )
    return ServerProfile("chat", target_file, draft_file, tuple(args.split()), env or {})


class Machine:
    """A card of 10,000 MiB. A test sets `seconds` and `vram`, which take a server's flags and the depth."""

    def __init__(self, folder):
        self.folder = folder
        self.help = HELP
        self.seconds = lambda server_flags, depth: 1
        self.vram = lambda server_flags, depth: 1000
        self.is_full_fatal = False
        self.started = []

    def measure(self, arm, round_number, depth, max_seconds, log):
        self.started.append((arm.profile.flags, depth))
        vram = self.vram(arm.profile.flags, depth)
        if vram > 10_000:
            return trials._TrialMeasurement(
                *(["out-of-memory"] if self.is_full_fatal else ["over-limit", vram])
            )
        return trials._TrialMeasurement(
            "measured", vram, self.seconds(arm.profile.flags, depth), 0.5, decode_tps=50
        )

    def make_runner(self, budget):
        settings = paired_speed.default_settings(Bench(rounds=3), 60)
        goal = trials.TuningGoal(settings, bench_prompts.load_prompts([])[0], 3000, 10_000)
        return trials.TrialRunner(goal, SavedRuns(self.folder), TuningBudget.starting_now(budget))

    def tune(self, profile, *sweeps, budget=1000):
        axes = [sweep_parsing.parse_axis(sweep) for sweep in sweeps]
        space = search_space.make_search_space(Arm("the profile", BUILD, profile), axes, dict, 3000)
        return tuner.tune(space, self.make_runner(budget))

    def find_largest(self, profile, *sweeps, budget=1000):
        axes = [sweep_parsing.parse_axis(sweep) for sweep in sweeps]
        return largest_context.find_largest_context(
            Arm("the profile", BUILD, profile), axes, self.make_runner(budget)
        )


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.setattr(launch, "read_known_flags", lambda binary: flags.parse_help(machine.help))
    monkeypatch.setattr(trials.TrialRunner, "_start_and_measure", lambda self, *rest: machine.measure(*rest))
    monkeypatch.setattr(
        estimate,
        "estimate_memory",
        lambda arm: estimate.MemoryEstimate(machine.vram(arm.profile.flags, 0) - 300, True),
    )
    return machine


def test_a_lead_that_is_not_separated_is_no_winner(machine):
    noisy_seconds = itertools.cycle([0.6, 0.7, 1.5])
    machine.seconds = lambda server_flags, depth: (
        next(noisy_seconds) if server_flags.number("-ub") == 256 else 1
    )
    report, winner = machine.tune(make_profile("-ngl 99"), "ub=256,512")
    assert (report.verdict, report.has_winner, winner.name, report.best.name) == (
        "unknown",
        False,
        *["the profile"] * 2,
    )
    assert (report.confirmation.change.rounds, report.confirmation.change.delta > 0) == (9, True)
    assert findings.describe_fastest(report).startswith("It is not known whether ngl=99 ub=256 is faster")


def test_more_rounds_settle_a_small_lead(machine):
    noisy_seconds = itertools.cycle([0.8, 0.9, 0.98])
    machine.seconds = lambda server_flags, depth: (
        next(noisy_seconds) if server_flags.number("-ub") == 256 else 1
    )
    report, _ = machine.tune(make_profile("-ngl 99"), "ub=256,512")
    assert (report.verdict, report.confirmation.change.rounds) == ("faster", 9)


def test_settings_that_fit_are_compared_with_the_first_that_did(machine):
    machine.help += "--n-cpu-moe N\n"
    machine.vram = lambda server_flags, depth: 10_500 - 1000 * (server_flags.number("--n-cpu-moe") or 0)
    machine.seconds = lambda server_flags, depth: 1 if server_flags.number("-ub") == 1024 else 2
    report, _ = machine.tune(make_profile("-ngl 99 -ub 512", target="moe"), "ub=512,1024")
    assert findings.describe_fastest(report) == (
        "The profile chat can't serve the request, and ngl=99 n-cpu-moe=1 ub=1024 serves it in 1.00 s. "
        "That is faster than the first settings that fit, ngl=99 n-cpu-moe=1 ub=512: "
        "+100.0% (+100.0% to +100.0%) over 3 paired rounds."
    )


def test_a_lead_over_the_first_fit_that_is_not_separated_is_not_claimed(machine):
    machine.help += "--n-cpu-moe N\n"
    noisy_seconds = itertools.cycle([0.6, 0.7, 1.5])
    machine.vram = lambda server_flags, depth: 10_500 - 1000 * (server_flags.number("--n-cpu-moe") or 0)
    machine.seconds = lambda server_flags, depth: (
        next(noisy_seconds) if server_flags.number("-ub") == 1024 else 1
    )
    report, _ = machine.tune(make_profile("-ngl 99 -ub 512", target="moe"), "ub=512,1024")
    assert report.confirmation.change.verdict == "not separated"
    assert findings.describe_fastest(report).endswith("ub=512 serves it in 1.00 s.")


def test_a_search_that_was_cut_short_claims_nothing(machine):
    cut_short, _ = machine.tune(make_profile("-ngl 99"), budget=0)
    assert (cut_short.verdict, len(cut_short.trials)) == ("unknown", 1)
    assert "not known" in findings.describe_fastest(cut_short)
    assert machine.tune(make_profile("-ngl 99"))[0].verdict == "unchanged"


def test_a_fast_trial_with_no_time_left_to_confirm_it_is_no_winner(machine):
    machine.seconds = lambda server_flags, depth: server_flags.number("-ub") or 512
    machine.tune(make_profile("-ngl 99"), "ub=256,512", budget=0)
    report, winner = machine.tune(make_profile("-ngl 99"), "ub=256,512", budget=0)
    assert (len(report.trials), report.verdict, winner.name) == (2, "unknown", "the profile")


@pytest.mark.parametrize(
    "flag", ["", "--embeddings", "--rerank", "--mmproj p.gguf", "--attention non-causal"]
)
def test_the_micro_batch_stays_as_large_as_the_inputs_that_are_served(machine, flag):
    machine.seconds = lambda server_flags, depth: server_flags.number("-ub")
    profile = make_profile(f"-c 4096 -ngl 99 -ub 1024 {flag}")
    assert machine.tune(profile)[1].profile.flags.number("-ub") == (1024 if flag else 128)
    machine.vram = lambda server_flags, depth: server_flags.number("-ub") + (server_flags.number("-c") or 0)
    assert machine.find_largest(profile)[1].profile.flags.number("-ub") == (1024 if flag else 128)


@pytest.mark.parametrize("sweep", ["ub=256,2048", "b=256"])
def test_a_sweep_may_not_refuse_such_inputs_either(machine, sweep):
    with pytest.raises(UsageError) as raised:
        machine.tune(make_profile("", env={"LLAMA_ARG_EMBEDDINGS": "1"}), sweep)
    assert raised.value.id == "tune-sweep-refuses-inputs"


@pytest.mark.parametrize(
    "args", ["-c 8192", "-c 8192 -np 1", "-c 8192 -np 1 --no-kv-unified", "-c 16384 -np 2"]
)
def test_more_streams_leave_a_lone_request_its_context(machine, args):
    adapted = profile_settings.adapt_to_streams(make_profile(args), BUILD, 4)
    assert adapted.flags.number("-np") == 4
    assert profile_settings.context_per_stream(adapted, 1) >= 8192


@pytest.mark.parametrize(
    ("more_help", "args", "words"),
    [
        (MORE_HELP, "", ("--load-mode", "none")),
        (MORE_HELP, "--load-mode mmap+mlock", ("--load-mode", "mlock")),
        ("--n-cpu-moe N\n--mmap, --no-mmap\n", "", ("--no-mmap",)),
    ],
)
def test_experts_on_the_host_get_the_faster_load_mode(machine, more_help, args, words):
    machine.help += more_help
    machine.vram = lambda server_flags, depth: 10_500 - 400 * (server_flags.number("--n-cpu-moe") or 0)
    machine.seconds = lambda server_flags, depth: 1 if set(words) <= set(server_flags.args) else 2
    report, winner = machine.tune(make_profile(f"-ngl 99 --n-cpu-moe 2 {args}", target="moe"))
    assert (report.verdict, winner.profile.args[-len(words) :]) == ("faster", words)


def test_the_load_mode_is_left_alone_with_every_weight_on_the_card(machine):
    machine.help += MORE_HELP
    machine.tune(make_profile("-ngl 99", target="moe"), "n-cpu-moe=0")
    assert [server_flags for server_flags, _ in machine.started if server_flags.value("--load-mode")] == []


@pytest.mark.parametrize(("own_offload", "micro_batch"), [(0, 1024), (2, 512)])
def test_what_the_draft_frees_is_spent(machine, own_offload, micro_batch):
    """With no offload it buys a larger micro-batch, and else less offload. Alone, it makes a request slower."""
    machine.help += MORE_HELP

    def vram(server_flags, depth):
        draft_micro_batch = server_flags.number("--spec-draft-n-ubatch") or server_flags.number("-ub")
        buffers = server_flags.number("-ub") + 2 * draft_micro_batch
        return 8400 + buffers + 400 * (own_offload - (server_flags.number("--n-cpu-moe") or 0))

    def seconds(server_flags, depth):
        offload = (server_flags.number("--n-cpu-moe") or 0) + (server_flags.number("-ngl") != 99)
        return (
            1
            + 512 / server_flags.number("-ub")
            + 5 * offload
            + 0.1 * bool(server_flags.value("--spec-draft-n-ubatch"))
        )

    machine.vram = vram
    machine.seconds = seconds
    args = f"-ngl 99 -np 1 -ub 512 --n-cpu-moe {own_offload} --spec-type draft-simple"
    best = machine.tune(make_profile(args, target="moe", draft="draft"))[1].profile.flags
    assert [best.number(flag) for flag in ("--spec-draft-n-ubatch", "-ub", "--n-cpu-moe")] == [
        64,
        micro_batch,
        0,
    ]


def test_the_drafts_micro_batch_holds_the_blocks_of_every_slot(machine):
    machine.help += MORE_HELP
    arm = Arm("", BUILD, make_profile("-np 8 -ub 128", draft="draft"))
    assert [value for _, value in search_space.list_memory_savings(arm, [])] == ["128"]


@pytest.mark.parametrize("is_full_fatal", [False, True])
def test_the_largest_context_is_one_that_was_filled(machine, is_full_fatal):
    """A token of context takes 1 MiB on loading, and a tenth more when it is filled."""
    machine.is_full_fatal = is_full_fatal
    machine.vram = lambda server_flags, depth: (
        server_flags.number("-c") + server_flags.number("-ub") + depth // 10
    )
    machine.seconds = lambda server_flags, depth: 1 + 128 / server_flags.number("-ub")
    report, winner = machine.find_largest(make_profile("-c 4096 -np 1 -ub 1024"))
    assert [(each.settings, each.context) for each in report.contexts] == [
        ("the profile", 8192 - 256),
        ("ub=128", 8960),
    ]
    assert (report.verdict, report.best.depth, winner.profile.flags.value("--fit")) == (
        "larger",
        8960 - 288,
        "off",
    )
    assert (report.confirmation.change.verdict, report.confirmation.change.delta) == ("slower", 1.125 / 2 - 1)
    assert findings.describe_largest_context(report).startswith(
        "The largest context that fits is 8,960 tokens with ub=128, in place of 4,096;"
    )
    assert sum(depth > 3000 for _, depth in machine.started) == (10 if is_full_fatal else 8)


def test_a_context_that_fails_for_another_reason_is_not_called_too_large(machine, monkeypatch):
    measure = machine.measure
    timed_out = trials._TrialMeasurement("failed", reason="It did not answer within 600 s.")
    monkeypatch.setattr(machine, "measure", lambda *words: timed_out if words[2] > 8000 else measure(*words))
    report, _ = machine.find_largest(make_profile("-c 4096 -np 1"))
    assert findings.describe_largest_context(report).startswith(
        "A larger context failed with no sign of lacking VRAM"
    )


@pytest.mark.parametrize(
    ("context", "other_mib", "budget", "verdict", "largest"),
    [
        (16384, -10_000, 1000, "unchanged", 16384),
        (16384, 0, 1000, "fits", 9984),
        (4096, 10_000, 1000, "nothing fits", None),
        (4096, 0, 0, "unknown", None),
    ],
)
def test_other_answers_about_the_context(machine, context, other_mib, budget, verdict, largest):
    machine.vram = lambda server_flags, depth: server_flags.number("-c") + other_mib
    report, _ = machine.find_largest(make_profile(f"-c {context} -np 1"), budget=budget)
    assert (report.verdict, report.largest_context and report.largest_context.context) == (verdict, largest)


@pytest.mark.parametrize(
    "args", ["", "-c 512", "-c 512 -np 4", "-c 512 -np 4 -kvu", "--kv-unified-per-slot 512 -np 2 -kvu"]
)
def test_a_context_is_set_by_the_profiles_own_flags(args):
    assert (
        profile_settings.context_per_stream(
            profile_settings.with_context_per_stream(make_profile(args), 2, 999), 2
        )
        == 999
    )


# As with real cards, CUDA numbers these three in another order than NVML.
DRIVER = """
#include <stdlib.h>
#include <string.h>
static const char *visible(void) { return getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2"; }
int cuInit(int flags) { return *visible() ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = (strlen(visible()) + 1) / 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = visible()[2 * index] - '0'; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0, 16); uuid[15] = 2 - device; return 0; }
"""


@pytest.mark.compile
def test_only_the_cards_that_the_server_sees_count(tmp_path, monkeypatch):
    Path("driver.c").write_text(DRIVER)
    run("gcc", "-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(gpu, "_list_visible_uuids", gpu._list_visible_uuids.__wrapped__)
    cards = [
        gpu.CardMemoryUse(
            "card", free_mib, 24_000, (), uuid=f"GPU-00000000-0000-0000-0000-00000000000{number}"
        )
        for number, free_mib in enumerate((100, 2000, 9000))
    ]
    monkeypatch.setattr(gpu, "read_memory_per_card", lambda: tuple(cards))
    runner = Machine(tmp_path).make_runner(0)

    def usable_mib(args="", **env):
        return tuner.usable_vram_mib(Arm("", BUILD, make_profile(args, env=env)), runner)

    assert usable_mib() == 10_000
    assert usable_mib("--device CUDA1,CUDA2") == 2100
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert usable_mib() == 9000
    assert usable_mib(CUDA_VISIBLE_DEVICES="1") == 2000
    assert usable_mib("-sm none -mg 1", CUDA_VISIBLE_DEVICES="0,2") == 100
    assert meter.read_cards_of(make_profile("", env={"CUDA_VISIBLE_DEVICES": ""})) == ()
