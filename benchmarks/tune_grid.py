"""Checks `tune` against a full grid, on a card: the 35B-A3B fixture under a limit that forces offload.

python benchmarks/tune_grid.py --binary BUILD/bin/llama-server --work DIR [--vram 18G]

It passes if the winner is within 3% of the grid's best after at most a third of the grid's trials, and stays within
the limit at full depth. One run of a point can be 10% off, so the winner and the grid's two fastest others run again
in turns, and their medians are compared. The server needs the kernels of these two models.
"""

import argparse
import itertools
import json
import math
import statistics
import subprocess
import sys
import time
from pathlib import Path

from buildtool.bench import bench_prompts, run_store, sweep_parsing
from buildtool.bench.arms import Arm
from buildtool.bench.bench_report import BenchSettings
from buildtool.bench.tuning import search_space
from buildtool.bench.tuning.budget import TuningBudget
from buildtool.bench.tuning.search_space import SearchPoint
from buildtool.bench.tuning.trials import TrialRunner, TuningGoal
from buildtool.bench.tuning.tuning_report import TuningReport
from buildtool.formats import byte_sizes
from buildtool.models import model_store
from buildtool.server.profile import ServerProfile
from buildtool.targets import resolve
from buildtool.targets.sweep_models import obtain_sweep_models

# An untrained draft is never right, so --spec-synth-len accepts three tokens a step on average.
FLAGS = (
    "-c 32768 -np 1 -ngl 99 -ngld all -fa on -ctk q8_0 -ctv q8_0 -ub 512 "
    "--spec-type draft-dflash --spec-draft-n-max 7 --spec-synth-len 3"
)
OFFLOADS = (0, 1, 2, 3, 5, 8)  # layers of experts, beyond the fewest that fit
TOKENS = 96
RIVALS, ROUNDS = 2, 3


def fewest_layers(origin: Arm, trials: TrialRunner, limit: float) -> int:
    """Return the layers of experts that must leave the card: what it takes whole, over the estimate for a layer."""
    one = origin.profile.with_flags(origin.profile.flags.with_added(["--n-cpu-moe", "1"]))
    whole, less = trials.try_arm(origin), trials.estimate_vram_mib(Arm("", origin.build, one))
    if not (whole.vram_mib and whole.estimate_mib and less):
        print("The server gives no estimate of VRAM, so the grid starts with no offload.")
        return 0
    if whole.vram_mib <= limit:
        sys.exit(f"The model takes {whole.vram_mib:,} MiB, so this limit forces no offload.")
    return int((whole.vram_mib - limit) // (whole.estimate_mib - less)) + 1


def run_grid(origin: Arm, sweeps: list[str], trials: TrialRunner) -> None:
    axes = [obtain_sweep_models(sweep_parsing.parse_axis(each), None) for each in sweeps]
    grid = search_space.make_search_space(origin, axes, dict, trials.goal.depth)
    # The most offload and the largest micro-batch come first, so that slow points are given up early.
    ranges = (reversed(range(len(each.choices))) for each in (grid.offload, *grid.others))
    for offload, *others in itertools.product(*ranges):
        trial = trials.try_arm(grid.arm_at(SearchPoint(offload, tuple(others))))
        print(trial.name, trial.status, trial.score, trial.vram_mib, flush=True)


def median_scores(finalists: list[Arm], trials: TrialRunner) -> list[float]:
    rounds = [
        [trials.repeat_trial(arm, number).score or math.inf for arm in finalists]
        for number in range(1, ROUNDS + 1)
    ]
    return [statistics.median(scores) for scores in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="keeps the grid's trials, to carry on from")
    parser.add_argument("--vram", default="18G")
    parser.add_argument("--depth", type=int, default=4096)
    parser.add_argument("--target", default="fixture:35b_a3b")
    parser.add_argument("--draft", default="fixture:35b_a3b_dflash2")
    parser.add_argument("flags", nargs="*", help="more of llama-server's, after --")
    given, start = parser.parse_args(), time.monotonic()
    limit, target = byte_sizes.parse_size(given.vram) / 2**20, resolve.resolve(given.binary)
    profile = ServerProfile(
        "grid",
        model_store.obtain_named_model(given.target),
        model_store.obtain_named_model(given.draft),
        (*FLAGS.split(), *given.flags),
    )
    (prompt,) = bench_prompts.load_prompts(["realistic"])
    settings = BenchSettings(
        prompts=(prompt.name,), rounds=1, tokens=TOKENS, prompt_tokens=None, streams=1, temperature=0, chat=True,
        timeout=300,
    )  # fmt: skip
    given.work.mkdir(parents=True, exist_ok=True)
    goal, stored = TuningGoal(settings, prompt, given.depth, limit), run_store.SavedRuns(given.work)
    fewest = fewest_layers(
        Arm("whole", target, profile), TrialRunner(goal, stored, TuningBudget.starting_now(10**6)), limit
    )
    profile = profile.with_flags(profile.flags.with_added(["--n-cpu-moe", str(fewest + 2)]))
    offloads = ",".join(str(fewest + more) for more in OFFLOADS)
    sweeps = [f"n-cpu-moe={offloads}", "ub=512,1024,2048", "spec-draft-n-max=3,7", f"draft={given.draft}"]
    # These stay as the server has them, so that the grid has three dimensions.
    sweeps += ["load-mode=auto", "spec-draft-n-ubatch=0"]

    words = ["--binary", given.binary, "--target", given.target, "--draft", given.draft, "--vram", given.vram]
    words += ["--depth", given.depth, "--tokens", TOKENS, "--fresh", "--json"]
    words += [f"--sweep={each}" for each in sweeps]
    command = [sys.executable, "-m", "buildtool", "tune", *map(str, words), "--", *profile.args]
    tuned = TuningReport.model_validate_json(
        subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    )
    assert tuned.best

    trials = TrialRunner(goal, stored, TuningBudget.starting_now(10**6))
    run_grid(Arm("the profile", target, profile), sweeps, trials)
    grid = list(trials.done.values())
    arm, winner = next(each for each in grid if sorted(each[1].args) == sorted(tuned.best.args))
    rivals = [other for other, _ in trials.fastest_first() if other != arm][:RIVALS]
    scores = median_scores([arm, *rivals], trials)
    checks = {
        "within 3% of the best": scores[0] < math.inf and scores[0] <= 1.03 * min(scores),
        "a third of the trials": 3 * len(tuned.trials) <= len(grid),
        "within the limit": all(each.vram_mib and each.vram_mib <= limit for each in (winner, tuned.best)),
    }
    figures = {
        "winner": winner.name,
        "winner_s": scores[0],
        "best_s": min(scores),
        "vram_mib": winner.vram_mib,
    }
    counts = {"trials": len(tuned.trials), "grid": len(grid), "seconds": round(time.monotonic() - start)}
    print(json.dumps(figures | counts | checks, indent=2))
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
