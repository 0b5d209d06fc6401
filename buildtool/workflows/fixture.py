"""`fixture`: generates a small test model."""

from pathlib import Path

from buildtool.errors import UsageError
from buildtool.models import fixtures, gguf_header, model_store
from buildtool.models.fixtures import thin_copy


def generate_fixture(name: str | None, like: str | None, layers: int | None) -> Path:
    """Return the path of a test model, which is generated unless it is stored.

    The model has either a name, such as `dense-q2_0`, or is a thin copy of the GGUF file `like`.
    """
    if name and not like:
        full_name = name if layers is None else f"{name}+layers={layers}"
        return fixtures.obtain_fixture(fixtures.parse_fixture(full_name))
    if name or not like:
        raise UsageError(
            "`fixture` takes either a name or --like.",
            "Run `buildtool fixture 27b+layers=5`, or `buildtool fixture --like model.gguf`.",
            id="fixture-needs-name-or-like",
        )
    if like.startswith("fixture:"):
        original = model_store.obtain_named_model(like).header
    else:
        original = gguf_header.read_header(Path(like).expanduser().absolute(), needs_weights=False)
    return thin_copy.obtain_thin_copy(original, layers)
