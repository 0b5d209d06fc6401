"""From a recipe's model entry to a checked file on disk."""

from dataclasses import dataclass

from buildtool import store
from buildtool.errors import SmokeError
from buildtool.models import fixtures, header
from buildtool.models.header import Header
from buildtool.recipe.schema import Model


@dataclass(frozen=True)
class ModelFile:
    header: Header

    def summary(self) -> dict[str, str | list[str]]:
        """Its name and the hash of each shard."""
        return {"name": self.header.path.name, "sha256": [store.sha256(path) for path in self.header.shards]}


def obtain(model: Model) -> ModelFile:
    path = model.path or fixtures.obtain(fixtures.parse(str(model.fixture)))
    found = header.read(path)
    if model.sha256 and (actual := store.sha256(path)) != model.sha256:
        raise SmokeError(
            f"{path} has the wrong sha256: {actual}, where the recipe says {model.sha256}.",
            "Download the model again, or correct the recipe if this is the file that you mean.",
        )
    return ModelFile(found)
