"""The manifest: what a published binary is, and why it can be trusted."""

import re
from pathlib import PurePath
from typing import Any

from buildtool import __version__, store
from buildtool.build import options
from buildtool.build.products import Built
from buildtool.recipe import paths
from buildtool.source.series import Series
from buildtool.text import redact

MANIFEST_VERSION = 1
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIALS?)($|_)")
_PATH = re.compile(r"(?:(?<![\w.:/*$-])|(?<=-[IL]))/[^\s;:,\"']*/[^\s;:,\"']*")


def create(
    recipe: str, pin: dict[str, str], series: Series, built: Built, evidence: list[dict[str, Any]]
) -> dict[str, Any]:
    record = built.record
    cuda = record["toolchain"]["cuda"]
    device = f"cuda{cuda.rpartition('.')[0]}-sm{built.arch}" if cuda else "cpu"
    native = "-native" if options.is_true(record["options"]["GGML_NATIVE"]) else ""
    label = re.sub(r"[^\w.+-]+", "-", recipe, flags=re.ASCII).strip("-.") or "recipe"
    places = {key: pin[key] for key in ("repo", "archive") if key in pin}
    local = {
        key: "(local)"
        for key, place in places.items()
        if not paths.is_url(place) or place.startswith("file:")
    }
    body = {
        "buildtool": __version__,
        "recipe": recipe,
        "source": pin | local | series.summary(),
        "build": {"key": built.key, "arch": str(built.arch)}
        | {key: record.get(key) for key in ("programs", "options", "toolchain", "kernels")},
        "needs": record["runtime"],
        "files": built.files,
        "links": record["links"],
        "evidence": evidence,
    }
    cut = "-models" if record.get("kernels") else ""
    name = f"{label}-{series.base.commit[:9]}-{device}{native}{cut}-{built.key[:8]}"
    return {"format": MANIFEST_VERSION, "name": name, **_public(body)}


def _public(value: Any) -> Any:
    """The value with no secret and no folder of this machine."""
    if isinstance(value, dict):
        return {key: "***" if _SECRET_NAME.search(key) else _public(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_public(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith("/"):
        return PurePath(value).name
    return _PATH.sub(lambda path: PurePath(path[0]).name, redact(value).replace(str(store.home()), "/state"))
