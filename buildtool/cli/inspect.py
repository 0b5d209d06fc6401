"""The options and the output of `buildtool inspect`."""

from typing import Any

import click

from buildtool.cli.output import Output
from buildtool.formats import byte_sizes
from buildtool.models.findings import ModelFinding
from buildtool.workflows.inspect import inspect_model

_LEVELS_BY_HEADING = {"Certain:": ("ok", "warning", "error"), "Only a load can tell:": ("unknown",)}


@click.command("inspect")
@click.argument("gguf")
@click.option("--draft", metavar="GGUF", help="Also say whether this draft model fits it.")
@click.option(
    "--against", metavar="RECIPE", help="Also say whether this recipe's patched llama.cpp supports the files."
)
@click.pass_obj
def command(output: Output, gguf: str, draft: str | None, against: str | None) -> None:
    """Say what a GGUF file is and whether it will load, compiling nothing."""
    inspection = inspect_model(gguf, draft, against)

    for description in inspection.descriptions:
        _print_description(output, description)
    _print_findings(output, inspection.findings)
    error = inspection.error
    json_result = inspection.descriptions[0] | {
        "draft": inspection.descriptions[1] if draft else None,
        "passed": error is None,
        "findings": [
            {"level": finding.level, "message": finding.message, "hint": finding.hint}
            for finding in inspection.findings
        ],
    }
    output.finish(json_result, error)


def _print_description(output: Output, description: dict[str, Any]) -> None:
    output.say(description["path"], bold=True)
    type_counts = ", ".join(f"{count} {type_name}" for type_name, count in description["types"].items())
    readable = description | {"types": type_counts, "bytes": byte_sizes.format_size(description["bytes"])}
    for key, value in readable.items():
        if key != "path" and value is not None:
            output.say(f"  {key.replace('_', ' '):<15}{value}")


def _print_findings(output: Output, model_findings: list[ModelFinding]) -> None:
    for heading, levels in _LEVELS_BY_HEADING.items():
        lines = [f"  {finding.message}" for finding in model_findings if finding.level in levels]
        if lines:
            output.say("\n".join([heading, *lines]))
