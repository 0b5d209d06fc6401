"""Small profiles that turn on images, adapters, control vectors, embeddings, reranking and a router.

They run the code of these features when a series changes it, whether or not the recipe's own profiles do.
"""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from buildtool.models import fixtures, model_store
from buildtool.models.fixtures import companions
from buildtool.models.fixtures.shapes import SHAPES
from buildtool.recipe.schema import Model
from buildtool.recipe.serverflags import join_as_csv
from buildtool.server.profile import ServerProfile
from buildtool.state import store
from buildtool.verify.cases.feature_scenarios import (
    ADAPTERS,
    IMAGE_SIZES,
    IMAGES,
    SAVED_SLOTS,
    vectors_scenario,
)
from buildtool.verify.cases.scenarios import Scenario

_PRESETS_FILE = "models.ini"
# The router's models cover the kinds of pooling that the other profiles lack.
_ROUTER_PRESETS = """\
[*]
ctx-size = 512
ubatch-size = 128

[chat]
temp = 0.7

[first-token]
embeddings = true
pooling = cls

[each-token]
embeddings = true
pooling = none
"""


@dataclass(frozen=True)
class FeatureCheck:
    """A profile on generated models that turns features on, with the scenarios that use them."""

    # The profile's name is this word after a prefix, such as `host-`.
    name: str
    # The target and the draft are names of fixtures.
    target: str
    args: str
    scenarios: tuple[Scenario, ...] = ()
    draft: str | None = None
    has_projector: bool = False
    # Whether it loads two plain adapters, an activated adapter and two control vectors.
    has_adapters: bool = False
    # Whether those adapters are all plain and of F32.
    has_f32_adapters: bool = False
    # A router has the fixture of each of its models, by the model's name.
    routed_fixtures: Mapping[str, str] = field(default_factory=dict)

    @property
    def flags(self) -> Iterator[str]:
        """Yield the names of the profile's flags, without generating its models."""
        yield from (word for word in self.args.split() if word.startswith("-"))
        if self.has_projector:
            yield "--mmproj"
        if self.routed_fixtures:
            yield "--models-preset"

    def make_profile(self, prefix: str) -> ServerProfile:
        """Return the profile, and generate those of its files that are missing."""
        target = model_store.obtain_model(Model(fixture=self.target))
        profile = ServerProfile(f"{prefix}-{self.name}", target, args=tuple(self.args.split()))
        if self.draft:
            profile = replace(profile, draft=model_store.obtain_model(Model(fixture=self.draft)))
        if self.has_projector:
            projector = model_store.obtain_model(Model(fixture=self.target, part="projector"))
            profile = replace(profile, projector=projector)
        if self.has_adapters:
            profile = profile.with_flags(
                profile.flags.with_added(_adapter_args(target, self.has_f32_adapters))
            )
        if self.routed_fixtures:
            folder = _obtain_router_folder(self.routed_fixtures)
            router_args = ("--models-dir", str(folder), "--models-preset", str(folder / _PRESETS_FILE))
            profile = profile.with_flags(profile.flags.with_added(router_args))
        return profile


# A micro-batch is narrower than the first image, and the images and adapters meet both kinds of draft.
_IMAGES = FeatureCheck(
    "images",
    "tiny_hybrid",
    "-c 2048 -np 2 -ub 32 -t 1 --jinja --slot-save-path . --spec-type draft-dflash --spec-draft-n-max 3",
    (IMAGES, SAVED_SLOTS),
    draft="tiny_dflash2",
    has_projector=True,
)
_IMAGE_SIZES = FeatureCheck(
    "image-sizes",
    "tiny",
    "-c 1024 -np 1 -ub 32 -t 1 --jinja --image-min-tokens 8 --image-max-tokens 20",
    (IMAGE_SIZES,),
    has_projector=True,
)
_ADAPTERS = FeatureCheck(
    "adapters",
    "tiny_hybrid",
    "-c 1024 -np 1 -ub 32 -t 1 --jinja --spec-type draft-mtp --spec-draft-n-max 2",
    (ADAPTERS, IMAGES),
    has_projector=True,
    has_adapters=True,
)
# This calls only kernels that the thin models call, so a build with pruned kernels can run it.
_DENSE_ADAPTERS = FeatureCheck(
    "dense-adapters",
    "hybrid+layers=2",
    "-c 1024 -np 1 -ub 32 -t 1 --spec-type draft-mtp --spec-draft-n-max 2",
    (ADAPTERS,),
    has_adapters=True,
    has_f32_adapters=True,
)
# This model has no M-RoPE, and pools its last token, so that it can embed an input in parts.
_LANGUAGE_MODEL_VECTORS = FeatureCheck(
    "vectors",
    "tiny",
    "-c 1024 -np 2 -ub 64 -t 1 --jinja --embeddings --pooling last",
    (vectors_scenario("embedding", 512, None), IMAGES, ADAPTERS),
    has_projector=True,
    has_adapters=True,
)
_ENCODER = FeatureCheck(
    "encoder",
    "encoder",
    "-c 1024 -np 4 -ub 128 -t 1 --embeddings",
    (vectors_scenario("embedding", 256, None),),
)
_RERANKER = FeatureCheck(
    "reranker", "encoder", "-c 512 -np 2 -ub 128 -t 1 --rerank", (vectors_scenario("reranking", 256, None),)
)
_ROUTER = FeatureCheck(
    "router",
    "tiny",
    "-t 1 --models-max 2",
    routed_fixtures={"chat": "tiny", "first-token": "encoder", "each-token": "encoder"},
)
FOR_HOST_CODE = (_IMAGES, _IMAGE_SIZES, _ADAPTERS, _LANGUAGE_MODEL_VECTORS, _ENCODER, _RERANKER, _ROUTER)
# The other profiles launch no kind of kernel that these don't.
FOR_DEVICE_CODE = (_IMAGES, _ADAPTERS, _DENSE_ADAPTERS, _ENCODER)

_FIXTURES_BY_ARCHITECTURE = {
    "llama": "biased_draft-q8_0",
    "qwen3": "tiny",
    "qwen3moe": "moe+layers=2",
    "qwen35": "hybrid+layers=2",
    "qwen35moe": "tiny_hybrid",
}


def checks_of_architecture(architecture: str) -> tuple[FeatureCheck, ...]:
    """Return the checks that use the features on one architecture. There are none if no fixture has it."""
    if architecture == SHAPES["encoder"].architecture:
        return (_ENCODER, _RERANKER)
    if architecture == SHAPES["tiny_dflash2"].architecture:
        return (_IMAGES,)
    if architecture not in _FIXTURES_BY_ARCHITECTURE:
        return ()
    target = _FIXTURES_BY_ARCHITECTURE[architecture]
    return (replace(_LANGUAGE_MODEL_VECTORS, name=f"features-{architecture}", target=target),)


def _adapter_args(target: model_store.ModelFile, is_f32: bool) -> list[str]:
    """Return the flags that load a fixture's adapters and control vectors, each in a way of its own."""

    def obtain(kind: companions.CompanionKind, seed: int) -> Path:
        if is_f32 and kind != "control_vector":
            kind = "f32_adapter"
        return companions.obtain_companion(target.header, kind, seed)

    scaled_adapters = [f"{obtain('adapter', 1)}:0.25", f"{obtain('activated_adapter', 2)}:0"]
    return [
        *("--lora", join_as_csv([str(obtain("adapter", 0))])),
        *("--lora-scaled", join_as_csv(scaled_adapters)),
        *("--control-vector", join_as_csv([str(obtain("control_vector", 0))])),
        *("--control-vector-scaled", join_as_csv([f"{obtain('control_vector', 1)}:-0.5"])),
    ]


def _obtain_router_folder(fixtures_by_name: Mapping[str, str]) -> Path:
    """Return a folder of the store that has the presets, and a copy of each model's fixture."""
    key = store.digest_json([dict(fixtures_by_name), _ROUTER_PRESETS])[:24]
    folder = store.mark_in_use(store.make_folder("fixtures", "routers", key))
    with store.atomic_write(folder / _PRESETS_FILE) as partial:
        partial.write_text(_ROUTER_PRESETS)
    for name, fixture_name in fixtures_by_name.items():
        with store.atomic_write(folder / f"{name}.gguf") as partial:
            shutil.copyfile(fixtures.obtain_fixture(fixtures.parse_fixture(fixture_name)), partial)
    return folder
