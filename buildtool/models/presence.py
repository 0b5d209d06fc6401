"""Asking whether a recipe's model is on this machine, without downloading, converting or compiling anything."""

from collections.abc import Callable

from buildtool.models import convert, fixtures, gguf_header, hub
from buildtool.net import download
from buildtool.recipe.schema import Model
from buildtool.state import integrity


def find_slow_step(model: Model, tools: Callable[[], convert.ConversionTools] | None = None) -> str | None:
    """Return the slow step that a model still needs, as a participle such as "downloaded".

    It returns None if the model is here, or takes only a moment to make. Without `tools`, a model that needs
    converting counts as not converted yet.
    """
    if model.url:
        paths = download.download_paths(gguf_header.shard_names(model.url), model.sha256)
        return None if all(map(integrity.is_present, paths)) else "downloaded"
    if model.hf and model.hf.endswith(".gguf"):
        return None if hub.find_downloaded(model.hf, model.revision) else "downloaded"
    if model.hf:
        if tools:
            path = convert.converted_path(model, tools())
            if integrity.is_present(path):
                return None
        return "downloaded and converted"
    if model.fixture and fixtures.is_slow_to_obtain(fixtures.parse_fixture(model.fixture)):
        return "generated"
    return None
