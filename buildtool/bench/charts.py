"""Where the marks of the page's charts go, in percent of a chart's width."""

from typing import Any

from buildtool.bench import results, tables


def rates(group: dict[str, Any], streams: int) -> dict[str, list[dict[str, Any]]]:
    """A chart of bars for each prompt and state, all on one scale from zero."""
    key = results.rate(streams)
    top = max((row[key]["max"] for row in group["rows"]), default=1)
    controls = {pair["against"] for pair in group["pairs"] if pair["kind"] in ("reference", "no-draft")}
    made: dict[str, list[dict[str, Any]]] = {}
    for row in group["rows"]:
        bar = {name: round(100 * value / top, 2) for name, value in row[key].items()}
        bar |= {
            "label": row["arm"],
            "value": tables.number(row[key]["median"]),
            "control": row["arm"] in controls,
        }
        made.setdefault(f"{row['prompt']}, {row['state']}", []).append(bar)
    return made


def changes(group: dict[str, Any]) -> list[dict[str, Any]]:
    """An interval for each comparison over all prompts, with no change in the middle."""
    shown = [each for each in group["comparisons"] if each["prompt"] == results.ALL_PROMPTS] or group[
        "comparisons"
    ]
    marks = [
        {key: each["delta"] if each[key] is None else each[key] for key in ("low", "delta", "high")}
        for each in shown
    ]
    reach = max([0.01, *(abs(value) for mark in marks for value in mark.values())])
    return [
        {key: round(50 + 48 * value / reach, 2) for key, value in mark.items()}
        | {
            "label": f"{each['arm']} against {each['against']}, {each['state']}",
            "value": f"{each['delta']:+.1%}",
            "verdict": each["verdict"],
        }
        for each, mark in zip(shown, marks, strict=True)
    ]
