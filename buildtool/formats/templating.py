"""Filling in the Jinja templates from which commands write their files."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import buildtool
from buildtool.errors import UsageError
from buildtool.formats import text_encoding

_SHIPPED_TEMPLATES = Path(buildtool.__file__).parent / "templates"


def render_template(
    name: str,
    values: Mapping[str, object],
    *,
    filters: Mapping[str, Callable[..., Any]] | None = None,
    overrides: Path | None = None,
) -> str:
    """Return the template NAME.j2 filled in. A template in the folder `overrides` replaces the shipped one."""
    import jinja2
    from jinja2.sandbox import SandboxedEnvironment

    def read_template(file_name: str) -> str | None:
        for folder in (overrides, _SHIPPED_TEMPLATES):
            if folder and (folder / file_name).is_file():
                path = folder / file_name
                return text_encoding.decode_text(path.read_bytes(), path)
        return None

    environment = SandboxedEnvironment(
        loader=jinja2.FunctionLoader(read_template),
        undefined=jinja2.StrictUndefined,
        autoescape=name.endswith((".html", ".xml")),
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(filters or {})
    try:
        return environment.get_template(f"{name}.j2").render(values)
    except Exception as error:
        # A template is a program, so it can raise anything. Only a failure of the user's own is a usage error.
        if not (overrides and (overrides / f"{name}.j2").is_file()):
            raise
        line = f":{error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise UsageError(
            f"{overrides / name}.j2{line}: {error}.",
            f"Fix the template. It can use: {', '.join(values)}.",
            id="template-failed",
        ) from error
