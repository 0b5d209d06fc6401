"""The results as tables of text, which the terminal, Markdown and HTML all show."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from buildtool.bench import results


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _median(key: str, show: Callable[[float], str] = number) -> Callable[[dict[str, Any]], str]:
    return lambda row: show(row[key]["median"]) if row[key] else ""


def _without_empty_columns(headings: list[str], rows: list[list[str]]) -> Table:
    kept = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    return Table([headings[index] for index in kept], [[row[index] or "-" for index in kept] for row in rows])


def figures(group: dict[str, Any], streams: int) -> Table:
    """Medians over the rounds. An arm that failed has a row that says so."""
    main = results.rate(streams)
    columns: dict[str, Callable[[dict[str, Any]], str]] = {
        "prompt": lambda row: row["prompt"],
        "state": lambda row: row["state"],
        "arm": lambda row: row["arm"],
        "engine tok/s" if streams == 1 else "total tok/s": _median(main),
        "min-max": lambda row: f"{number(row[main]['min'])}-{number(row[main]['max'])}",
        "end-to-end tok/s": _median("end_to_end_tps") if streams == 1 else lambda row: "",
        "first token ms": _median("ttft_ms"),
        "prefill tok/s": _median("prefill_tps"),
        "accepted": lambda row: (
            f"{row['accepted']['median']:.0f}/{row['drafted']['median']:.0f}" if row["acceptance"] else ""
        ),
        "mean length": _median("mean_accepted_length", "{:.2f}".format),
        "VRAM MiB": lambda row: number(row["peak_vram_mib"]["max"]) if row["peak_vram_mib"] else "",
        "W": _median("power_w"),
        "output": lambda row: "varies" if row["output_hashes"][1:] else row["output_hashes"][0][:8],
    }
    rows = [[cell(row) for cell in columns.values()] for row in group["rows"]]
    failed = (["", "", arm["name"], "failed"] for arm in group["arms"] if arm["status"] == "failed")
    return _without_empty_columns(list(columns), rows + [row + [""] * (len(columns) - 4) for row in failed])


def comparisons(group: dict[str, Any]) -> Table:
    def row(each: dict[str, Any]) -> list[str]:
        interval = "" if each["low"] is None else f"{each['low']:+.1%} to {each['high']:+.1%}"
        place = [each[key] for key in ("arm", "against", "prompt", "state")]
        same = "same" if each["same_output"] else "differs"
        return [*place, f"{each['delta']:+.1%}", interval, each["verdict"], same]

    headings = ["arm", "against", "prompt", "state", "paired change", "95% interval", "verdict", "output"]
    return _without_empty_columns(headings, [row(each) for each in group["comparisons"]])


def parity(summary: dict[str, Any]) -> Table:
    def row(each: dict[str, Any]) -> list[str]:
        variant = " ".join(f"{name}={value}" for name, value in each["variant"].items())
        counts = [f"{each['rows_compared']:,}", str(each.get("rows_differing", ""))]
        return [each["arch"] or "", each["profile"], variant, *counts, each["verdict"], each["reason"] or ""]

    headings = ["arch", "profile", "variant", "rows of logits", "differing", "verdict", "reason"]
    return _without_empty_columns(headings, [row(each) for each in summary["results"]])


def title(group: dict[str, Any]) -> str:
    return f"Profile {group['profile']}" + (f", arch {group['arch']}" if group["arch"] else "")


def method(document: dict[str, Any]) -> str:
    settings, machine = document["settings"], document["machine"]
    cards = [f"{card['name']} (driver {card['driver']})" for card in machine["cards"]]
    streams = f" in each of {settings['streams']} streams" if settings["streams"] > 1 else ""
    return (
        f"{', '.join([*cards, machine['cpu']])}, {machine['cores']} cores. Medians of {settings['rounds']} "
        f"interleaved rounds, {settings['tokens']} tokens a request{streams}, temperature "
        f"{settings['temperature']:g}, no prompt cache. Fresh is the first time that a server sees a prompt, "
        "warm the second."
    )


def remarks(group: dict[str, Any]) -> list[str]:
    failed = [f"{arm['name']} failed: {arm['reason']}" for arm in group["arms"] if arm["status"] == "failed"]
    return failed + [f"Warning: {warning}" for warning in group["warnings"]]


def conclusions(document: dict[str, Any]) -> list[str]:
    checked, gate = document["parity"], document["gate"]
    lines = [
        f"Parity: {checked['verdict']}, {checked['rows_compared']:,} rows of logits compared."
        if checked
        else "Parity was not checked."
    ]
    if gate:
        reason = f": {gate['reason']}" if gate["reason"] else ""
        lines.append(f"The limit of {100 * gate['max_slowdown']:g}% on slowdown: {gate['status']}{reason}.")
    return lines
