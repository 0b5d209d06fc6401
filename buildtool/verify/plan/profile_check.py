"""What a plan is made from: profiles, each with the settings under which it is checked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from buildtool import store, text
from buildtool.models import types
from buildtool.recipe.schema import Verify
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server.profile import Profile
from buildtool.verify.evidence import ProfileFacts
from buildtool.verify.scenarios import Scenario

_ASSUMED_CONTEXT = 4096  # where neither the flags nor the model's header give one


@dataclass(frozen=True)
class ProfileOutline:
    """All that a plan needs to know of a profile. It can be had before the models are on this machine."""

    name: str
    flags: ServerFlags  # without those for access and logging
    has_draft: bool
    contents: tuple[str, ...]  # what identifies each file that the server reads
    trained_context: int | None = None
    model_bytes: int | None = None
    architectures: frozenset[str] = frozenset()
    tensor_types: frozenset[str] = frozenset()

    @classmethod
    def of_profile(cls, profile: Profile) -> Self:
        headers = [model.header for model in profile.models]
        return cls(
            name=profile.name,
            flags=profile.checked_flags,
            has_draft=profile.draft is not None,
            contents=ProfileFacts.of(profile).contents,
            trained_context=profile.target.header.number("context_length"),
            model_bytes=sum(shard.stat().st_size for header in headers for shard in header.shards),
            architectures=frozenset(header.architecture for header in headers),
            tensor_types=frozenset(
                types.name_of(tensor.type_id) for header in headers for tensor in header.tensors
            ),
        )

    @cached_property
    def identity(self) -> str:
        """A digest of the profile that is the same on every machine, whichever folders its files are in."""
        settings = text.public({"args": self.flags.args, "env": self.flags.env})
        return store.digest([self.name, settings, self.has_draft, self.contents])

    @property
    def speculates(self) -> bool:
        return self.has_draft or bool(self.flags.speculation)

    @property
    def slot_context(self) -> int:
        """The tokens that one slot holds, as the flags and the model give them."""
        if per_slot := self.flags.number("--kv-unified-per-slot"):
            return per_slot
        context = self.flags.number("--ctx-size") or self.trained_context or _ASSUMED_CONTEXT
        slots_share_it = any("no-" not in setting.name for setting in self.flags.of("--kv-unified"))
        if slots_share_it:
            return context
        return context // (self.flags.number("--parallel") or 1)


@dataclass(frozen=True, eq=False)
class ProfileCheck:
    """One profile under one recipe's settings."""

    outline: ProfileOutline
    load_profile: Callable[[], Profile]  # which fetches or makes its models
    settings: Verify
    why: str
    is_added: bool = False  # buildtool chose it, so it does not apply if the reference can't serve it
    switches: tuple[dict[str, str], ...] = ()  # the variants that come from patches, not from the recipe
    own_scenarios: tuple[Scenario, ...] = ()  # in place of the standard ones

    @classmethod
    def of_profile(
        cls,
        profile: Profile,
        settings: Verify,
        why: str,
        *,
        is_added: bool = False,
        switches: tuple[dict[str, str], ...] = (),
        own_scenarios: tuple[Scenario, ...] = (),
    ) -> Self:
        """Return the check of a profile whose models are at hand."""
        outline = ProfileOutline.of_profile(profile)
        return cls(outline, lambda: profile, settings, why, is_added, switches, own_scenarios)

    @cached_property
    def profile(self) -> Profile:
        return self.load_profile()

    @property
    def variants(self) -> list[dict[str, str]]:
        """The variables that the candidate gets in each of its runs. The first run gets none."""
        return [{}, *(variant.env for variant in self.settings.variants if variant.env)]
