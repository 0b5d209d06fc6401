"""The inputs of a plan, which are profiles, each with the settings under which it is checked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from buildtool.models import ggml_types
from buildtool.privacy import redaction
from buildtool.recipe import router_presets
from buildtool.recipe.schema import Verify
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server.profile import ServerProfile
from buildtool.state import store
from buildtool.verify.cases.scenarios import Scenario
from buildtool.verify.storage.evidence import ProfileFacts

# This many tokens are assumed where neither the flags nor the model's header give a context size.
_ASSUMED_CONTEXT = 4096
_SMALL_MODEL_BYTES = 2**30


@dataclass(frozen=True)
class ProfileOutline:
    """All that a plan needs to know of a profile. It can be made before the models are downloaded."""

    name: str
    # The flags for access and logging are left out.
    flags: ServerFlags
    has_draft: bool
    # What identifies the content of each file that the server reads.
    contents: tuple[str, ...]
    trained_context: int | None = None
    model_bytes: int | None = None
    architectures: frozenset[str] = frozenset()
    tensor_types: frozenset[str] = frozenset()
    has_experts: bool = False
    # The kinds of input that the projector encodes.
    media: tuple[str, ...] = ()
    # This is false if the server only embeds or reranks.
    generates: bool = True
    # The names of those models of a router that it would download, or whose files depend on its folder.
    unreachable_models: tuple[str, ...] = ()

    @classmethod
    def from_profile(cls, profile: ServerProfile) -> Self:
        """Return the outline of a profile whose models are on this machine."""
        headers = [model.header for model in profile.models]
        for routed_profile in profile.routed_profiles:
            headers += [model.header for model in routed_profile.models]
        model_bytes = 0
        tensor_types: set[str] = set()
        for header in headers:
            model_bytes += sum(shard.stat().st_size for shard in header.shards)
            tensor_types.update(ggml_types.name_of(tensor.type_id) for tensor in header.tensors)
        return cls(
            name=profile.name,
            flags=profile.checked_flags,
            has_draft=profile.draft is not None,
            contents=ProfileFacts.from_profile(profile).contents,
            trained_context=profile.target.header.architecture_number("context_length"),
            model_bytes=model_bytes,
            architectures=frozenset(header.architecture for header in headers),
            tensor_types=frozenset(tensor_types),
            has_experts=any(header.architecture_number("expert_count") for header in headers),
            media=profile.media,
            generates=profile.generates,
            unreachable_models=tuple(
                model.name for model in profile.router_models if not model.is_on_this_machine
            ),
        )

    @cached_property
    def identity(self) -> str:
        """Return a digest of the profile that is the same on every machine, whichever folders its files are in."""
        settings = redaction.make_publishable({"args": self.flags.args, "env": self.flags.env})
        return store.digest_json([self.name, settings, self.has_draft, self.contents])

    @property
    def is_router(self) -> bool:
        """Return whether the server is a router, which starts a server for each of its models."""
        return router_presets.is_router(self.flags)

    @property
    def has_small_models(self) -> bool:
        """Return whether the models are known to be so small that several such servers fit a card."""
        return self.model_bytes is not None and self.model_bytes <= _SMALL_MODEL_BYTES

    @property
    def uses_speculation(self) -> bool:
        """Return whether the server drafts tokens, with or without a draft model."""
        return self.has_draft or bool(self.flags.speculation_types)

    @property
    def slot_context(self) -> int:
        """Return the number of tokens that one slot holds, as the flags and the model give it."""
        context_per_slot = self.flags.number("--kv-unified-per-slot")
        if context_per_slot:
            return context_per_slot
        context = self.flags.number("--ctx-size")
        if not context:
            context = self.trained_context or _ASSUMED_CONTEXT
        if self.flags.is_switched_on("--kv-unified"):
            return context
        slot_count = self.flags.number("--parallel") or 1
        return context // slot_count


@dataclass(frozen=True, eq=False)
class ProfileCheck:
    """One profile, with the settings under which it is checked. A check is equal only to itself."""

    outline: ProfileOutline
    # A function that returns the profile, and fetches or makes its models if they are missing.
    load_profile: Callable[[], ServerProfile]
    settings: Verify
    # Why the profile is in the plan.
    why: str
    # Whether buildtool added the profile to the user's. Such a profile is left out if the reference can't serve it.
    is_added: bool = False
    # Those of the variants that set a switch which a patch declares, and that the recipe doesn't list.
    switches: tuple[dict[str, str], ...] = ()
    # If there are any, these scenarios are played in place of the standard scenarios.
    own_scenarios: tuple[Scenario, ...] = ()
    # These scenarios are played after all the others.
    extra_scenarios: tuple[Scenario, ...] = ()
    # Whether its models are thin models. They are large, so `profile` is not used before a case has to run.
    is_thin: bool = False
    # The check of the user's profile that this is a thin copy of. It runs only if a switch doesn't fit there.
    stands_in_for: "ProfileCheck | None" = None

    @classmethod
    def from_profile(
        cls,
        profile: ServerProfile,
        settings: Verify,
        why: str,
        *,
        is_added: bool = False,
        switches: tuple[dict[str, str], ...] = (),
        own_scenarios: tuple[Scenario, ...] = (),
    ) -> Self:
        """Return the check of a profile whose models are on this machine."""
        outline = ProfileOutline.from_profile(profile)
        return cls(outline, lambda: profile, settings, why, is_added, switches, own_scenarios)

    @cached_property
    def profile(self) -> ServerProfile:
        """Return the profile. The first use may download or generate its models."""
        return self.load_profile()

    @property
    def variants(self) -> list[dict[str, str]]:
        """Return the environment variables that the candidate gets in each variant. The first variant has none."""
        variant_envs = [variant.env for variant in self.settings.variants if variant.env]
        return [{}, *variant_envs]
