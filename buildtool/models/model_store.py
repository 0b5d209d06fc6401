"""Turning a recipe's model entry into a checked file on disk."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from buildtool.errors import SmokeError
from buildtool.models import convert, fixtures, gguf_header, hub
from buildtool.models.fixtures import companions
from buildtool.models.gguf_header import GgufHeader
from buildtool.net import download
from buildtool.privacy.redaction import redact
from buildtool.recipe.schema import Model
from buildtool.state import store


@dataclass(frozen=True)
class ModelFile:
    """A GGUF model on this machine, whose header has been read."""

    header: GgufHeader
    place: str  # where the recipe says that it comes from, such as fixture:dense

    @property
    def is_generated(self) -> bool:
        """Whether this is a fixture, wherever it has been copied to."""
        return str(self.header.metadata.get("general.name")).startswith("buildtool fixture ")

    def shard_hashes(self) -> tuple[str, ...]:
        """Return the sha256 of each shard."""
        return tuple(store.cached_sha256(path) for path in self.header.shards)


def obtain_model(model: Model, tools: Callable[[], convert.ConversionTools] | None = None) -> ModelFile:
    """Return a model's file, after downloading, converting or generating it if that is needed.

    `tools` is called only if the model has to be converted. Raises `SmokeError` if the file is unusable.
    """
    if model.url:
        return ModelFile(_download_and_read(model.url, model.sha256), model.location)
    if model.hf and model.hf.endswith(".gguf"):
        owner, repo_name, file_name = model.hf.split("/", 2)
        path = hub.download_gguf(f"{owner}/{repo_name}", file_name, model.revision)
    elif model.hf and tools:
        path = convert.obtain_converted(model, tools())
    elif model.path:
        path = model.path
    else:
        path = fixtures.obtain_fixture(fixtures.parse_fixture(str(model.fixture)))
        if model.part == "projector":
            path = companions.obtain_companion(gguf_header.read_header(path), "projector")
    model_header = gguf_header.read_header(path)
    if model.sha256:
        _require_sha256(path, model.sha256)
    return ModelFile(model_header, model.location)


def obtain_named_model(name: str) -> ModelFile:
    """Return the model that a command line names, as a path or as fixture:NAME."""
    if name.startswith("fixture:"):
        return obtain_model(Model(fixture=name.removeprefix("fixture:") or "?"))
    return obtain_model(Model(path=Path(os.path.expanduser(name)).absolute()))


def _require_sha256(path: Path, expected: str) -> None:
    actual = store.cached_sha256(path)
    if actual != expected:
        raise SmokeError(
            f"{path} has the wrong sha256: {actual}, where the recipe says {expected}.",
            "Download the model again, or correct the recipe if this is the file that you mean.",
            id="model-checksum-mismatch",
        )


def _download_and_read(url: str, sha256: str | None) -> GgufHeader:
    try:
        paths = download.fetch_shards(gguf_header.shard_names(url), sha256)
    except download.DownloadError as error:
        raise SmokeError(
            f"Can't download {redact(url)}: {error}.",
            "Check the address, and run again to resume.",
            id="model-download-failed",
        ) from error
    try:
        return gguf_header.read_header(paths[0])
    except SmokeError:
        # A file that no checksum vouches for may be an error page, which must not be kept for good.
        unchecked_paths = paths[1:] if sha256 else paths
        for path in unchecked_paths:
            path.unlink()
        raise
