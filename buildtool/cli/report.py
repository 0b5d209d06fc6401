"""The results of checks, for people."""

from typing import Any

from buildtool.cli.output import Output

_COLOURS = {"identical": "green", "skipped": "yellow", "inconclusive": "yellow", "differs": "red"}


def smoke(output: Output, results: list[dict[str, Any]]) -> None:
    def row(result: dict[str, Any]) -> list[object]:
        drafts = f"{result['accepted']} of {result['drafted']}" if result.get("drafted") else None
        on_gpu = f"{result['gpu_model_mib']:.0f} MiB" if result.get("gpu_model_mib") else None
        status = "built, not run" if result["status"] == "not-run" else result["status"]
        return [
            result["arch"],
            result["profile"],
            status,
            result.get("tokens"),
            drafts,
            on_gpu,
            result.get("graph_replays"),
        ]

    output.table(
        ("arch", "profile", "smoke", "tokens", "drafts accepted", "on GPU", "graph replays"),
        map(row, results),
    )
    for result in [result for result in results if result["status"] == "failed"][
        1:
    ]:  # the first is the error
        output.say(f"{result['profile']}: {result['reason']}")


def verification(output: Output, summary: dict[str, Any]) -> None:
    def row(result: dict[str, Any]) -> list[object]:
        equal = [_equal(result.get(key)) for key in ("tokens_equal", "drafted_equal", "text_equal")]
        equal[1] = equal[1] if result.get("drafted") else None
        counts = [result["rows_compared"], result.get("rows_differing")]
        return [
            result["arch"],
            result["profile"],
            _variant(result) or None,
            *counts,
            *equal,
            result["verdict"],
        ]

    smoke(output, summary["smoke"])
    if summary["results"]:
        output.say()
        headings = ("arch", "profile", "variant", "rows", "differing", "tokens", "drafts", "text", "verdict")
        output.table(headings, map(row, summary["results"]))
        output.say()
        output.say(f"Overridden in both arms: {', '.join(summary['overridden'])}.")
    if any("all" not in result["kernels"].values() for result in summary["results"]):
        output.say("Both arms have only the kernels for their models, so the cut itself is not compared.")
    for result in summary["results"]:
        if result["verdict"] != "identical":
            _explain(output, result)
    for arch, names in summary["no_effect"].items():
        if names:
            output.say(f"No effect on the build for {arch}: {', '.join(names)}.")
    for proof in summary["proofs"]:
        output.say(
            f"Code of {proof['name']} on {proof['arch']}: {proof['status'].replace('missing', 'no sign that it ran')}."
        )
    if summary["culprit"]:
        output.say(f"Culprit: {summary['culprit']}")
    relaxed = summary["passed"] and summary["verdict"] == "differs"
    ending = f", and passed under require: {summary['require']}" if relaxed else ""
    line = f"{summary['verdict']}: {summary['rows_compared']:,} rows of logits compared{ending}"
    output.say(line, fg=_COLOURS[summary["verdict"]], bold=True)


def _equal(value: bool | None) -> str | None:
    return None if value is None else "equal" if value else "differ"


def _variant(result: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in result["variant"].items())


def _explain(output: Output, result: dict[str, Any]) -> None:
    label = f"{result['profile']} {_variant(result)}".strip()
    output.say(f"{label}: {'; '.join(filter(None, (result.get('class'), result['reason'])))}")
    if row := result.get("first_row"):
        column = f"{row['model']} column {row['column'] + 1} of {row['columns']}"
        output.say(f"  first at step {row['step']} of the {row['request']} request, {column}")
        if row["max_ulps"] is None:
            output.say("  the batches differ there: input token {} against {}".format(*row["input_tokens"]))
        else:
            size = "" if row["max_abs"] is None else f" ({row['max_abs']:.3g})"
            margin = "" if row["margin"] is None else f", margin over the second {row['margin']:.3g}"
            output.say(
                f"  logits changed: {row['logits_differing']}, from token id {row['first_token_id']}, "
                f"by up to {row['max_ulps']:,} ULP{size}"
            )
            output.say("  top token {} against {}".format(*row["top_tokens"]) + margin)
    for flip in result.get("flips", ()):
        tie = ", a near tie" if flip["near_tie"] else ""
        output.say(
            f"  {flip['request']}: output token {flip['step']} is {flip['tokens'][1]}, not {flip['tokens'][0]}{tie}"
        )
