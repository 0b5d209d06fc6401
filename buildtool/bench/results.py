"""From samples to figures: a row for each arm, prompt and state, and the paired comparisons."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from buildtool import store
from buildtool.bench import stats
from buildtool.bench.arms import Arm, Pair, Plan
from buildtool.bench.runner import STATES, Measured, Settings
from buildtool.server import flags

RESULTS_VERSION = 1
ALL_PROMPTS = "all"
FIGURES = (
    "engine_tps",
    "end_to_end_tps",
    "ttft_ms",
    "prefill_tps",
    "prompt_tokens",
    "tokens",
    "drafted",
    "accepted",
    "acceptance",
    "mean_accepted_length",
    "peak_vram_mib",
    "power_w",
    "sm_clock_mhz",
)

Sample = dict[str, Any]


def rate(streams: int) -> str:
    """The figure that arms are compared by."""
    return "engine_tps" if streams == 1 else "end_to_end_tps"


def summarize(plan: Plan, measured: Measured, settings: Settings) -> dict[str, Any]:
    names = [prompt.name for prompt in settings.prompts]
    # An arm that failed in a later round is not trusted for the earlier ones.
    whole = [sample for sample in measured.samples if sample["arm"] not in measured.failures]
    cells: dict[tuple[str, str, str], list[Sample]] = {}
    for sample in whole:
        cells.setdefault((sample["arm"], sample["prompt"], sample["state"]), []).append(sample)
    places = product(names, STATES, (arm.name for arm in plan.arms if arm.name not in measured.failures))
    return {
        "arms": [_describe(arm, measured) for arm in plan.arms],
        "rows": [_row(cells[arm, prompt, state]) for prompt, state, arm in places],
        "comparisons": [
            comparison
            for pair in plan.pairs
            if not {pair.arm, pair.against} & measured.failures.keys()
            for comparison in _compare(pair, cells, names, rate(settings.streams))
        ],
        "pairs": [vars(pair) for pair in plan.pairs],
        "warnings": measured.warnings,
        "samples": measured.samples,
    }


def _describe(arm: Arm, measured: Measured) -> dict[str, Any]:
    setup, failure = arm.setup, measured.failures.get(arm.name)
    return {
        "name": arm.name,
        "status": "failed" if failure else "measured",
        "reason": failure and failure.message,
        "hint": failure and failure.hint,
        "log": str(failure.log) if failure and failure.log else None,
        "binary_sha256": store.sha256(arm.subject.binary),
        "target": setup.target.header.path.name,
        "draft": setup.draft.header.path.name if setup.draft else None,
        "args": flags.apply(setup.args, flags.ACCESS, ()),
        "env": setup.env,
    }


def _row(samples: Sequence[Sample]) -> dict[str, Any]:
    return (
        {key: samples[0][key] for key in ("arm", "prompt", "state")}
        | {key: stats.spread([sample[key] for sample in samples]) for key in FIGURES}
        | {"output_hashes": list(dict.fromkeys(sample["output_hash"] for sample in samples))}
    )


def _compare(
    pair: Pair, cells: dict[tuple[str, str, str], list[Sample]], prompts: Sequence[str], figure: str
) -> Iterator[dict[str, Any]]:
    """Each prompt apart; then all, with every round's ratios averaged, so that no fast prompt outweighs the rest."""
    for state in STATES:
        ratios, same = {}, {}
        for prompt in prompts:
            rounds = list(
                zip(cells[pair.arm, prompt, state], cells[pair.against, prompt, state], strict=True)
            )
            ratios[prompt] = [ours[figure] / theirs[figure] for ours, theirs in rounds]
            same[prompt] = all(ours["output_hash"] == theirs["output_hash"] for ours, theirs in rounds)
        if len(prompts) > 1:
            ratios[ALL_PROMPTS] = [
                statistics.geometric_mean(each) for each in zip(*ratios.values(), strict=True)
            ]
            same[ALL_PROMPTS] = all(same.values())
        for prompt, values in ratios.items():
            place = {"prompt": prompt, "state": state, "same_output": same[prompt]}
            yield vars(pair) | place | stats.paired(values)


def gate(groups: Sequence[dict[str, Any]], limit: float | None) -> dict[str, Any] | None:
    """Whether the candidate is within `limit` of the reference on every prompt."""
    if limit is None:
        return None
    found: dict[str, list[str]] = {"failed": [], "undecided": [], "held": []}
    for group in groups:
        failed = {arm["name"] for arm in group["arms"] if arm["status"] == "failed"}
        for pair in (pair for pair in group["pairs"] if pair["kind"] == "reference"):
            if broken := {pair["arm"], pair["against"]} & failed:
                found["undecided" if pair["against"] in failed else "failed"].append(
                    f"{max(broken)} did not run on profile {group['profile']}"
                )
        for each in (each for each in group["comparisons"] if each["kind"] == "reference"):
            slower = each["verdict"] == "slower" and each["delta"] < -limit
            within = each["low"] is not None and each["low"] >= -limit
            found["failed" if slower else "held" if within else "undecided"].append(
                f"{each['arm']} is at {each['delta']:+.1%} against {each['against']} on profile "
                f"{group['profile']} ({each['prompt']}, {each['state']})"
            )
    status = next((status for status, reasons in found.items() if reasons), "not applied")
    reason = {"held": None, "not applied": "no reference was measured"}.get(
        status, [*found.get(status, ()), ""][0]
    )
    return {"max_slowdown": limit, "status": status, "reason": reason}
