"""The files that commands write from templates."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from buildtool.errors import UsageError

FOLDER = Path(__file__).with_name("templates")


def render(
    name: str,
    values: Mapping[str, object],
    *,
    filters: Mapping[str, Callable[..., Any]] | None = None,
    overrides: Path | None = None,
) -> str:
    """Fill in NAME.j2, from the folder `overrides` if it has one of that name."""
    import jinja2
    from jinja2.sandbox import SandboxedEnvironment

    from buildtool import text

    def read(wanted: str) -> str | None:
        found = (folder / wanted for folder in (overrides, FOLDER) if folder and (folder / wanted).is_file())
        return next((text.decode(path.read_bytes(), path) for path in found), None)

    environment = SandboxedEnvironment(
        loader=jinja2.FunctionLoader(read),
        undefined=jinja2.StrictUndefined,
        autoescape=name.endswith((".html", ".xml")),
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(filters or {})
    try:
        return environment.get_template(f"{name}.j2").render(values)
    except Exception as error:  # a template is a program, and can fail as any can
        if not (overrides and (overrides / f"{name}.j2").is_file()):
            raise
        line = f":{error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise UsageError(
            f"{overrides / name}.j2{line}: {error}.", f"Mend the template. It can use: {', '.join(values)}."
        ) from error
