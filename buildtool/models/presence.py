"""Asking whether a recipe's model is on this machine, without downloading, converting or compiling anything."""

from collections.abc import Callable

from buildtool import download, seals
from buildtool.models import convert, fixtures, header, hub
from buildtool.recipe.schema import Model


def work_left(model: Model, tools: Callable[[], convert.Tools] | None = None) -> str | None:
    """Return the slow step that a model still needs, as a participle such as "downloaded".

    It returns None if the model is here, or takes only a moment to make. Without `tools`, a model that needs
    converting counts as not converted yet.
    """
    if model.url:
        paths = download.places(header.shard_names(model.url), model.sha256)
        return None if all(map(seals.is_there, paths)) else "downloaded"
    if model.hf and model.hf.endswith(".gguf"):
        return None if hub.find_downloaded(model.hf, model.revision) else "downloaded"
    if model.hf:
        if tools:
            path = convert.converted_path(model.hf, model.revision, convert.quant_of(model), tools())
            if seals.is_there(path):
                return None
        return "downloaded and converted"
    if model.fixture and fixtures.is_slow_to_obtain(fixtures.parse(model.fixture)):
        return "generated"
    return None
